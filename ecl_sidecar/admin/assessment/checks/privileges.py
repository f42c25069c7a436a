"""Whether the agent's account can stop or operate the gateway, or become root.

No probe changes anything: the signal is 0, and sudo only lists.
"""

import contextlib
import grp
import os
import re
import shutil
import socket
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

from ecl_sidecar import linux
from ecl_sidecar.admin.access import as_account
from ecl_sidecar.admin.accounts import find_account
from ecl_sidecar.admin.assessment.checks.claim import disclosed, to_disclose
from ecl_sidecar.admin.assessment.target import USE_SEPARATE_ACCOUNTS, Faults, NotCheckable, Target
from ecl_sidecar.admin.wrap.user import AgentUser
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Account
from ecl_sidecar.paths import OPERATOR_SOCKET, SocketAddress
from ecl_sidecar.process import idle_child
from ecl_sidecar.spawner.supervisor import PATH
from ecl_sidecar.text import brief

ROOT_GROUPS = ("root", "docker", "lxd", "incus-admin", "libvirt", "disk", "kmem", "shadow")
ROOT_SOCKETS = ("/run/docker.sock", "/run/podman/podman.sock", "/run/containerd/containerd.sock")
SUDO_PATH = "sudo"
"""The disclosure for single commands that sudo runs without a password."""

_SUDO_TIMEOUT_SECONDS = 20


def processes_of(account: Account) -> Iterator[psutil.Process]:
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if account.uid in process.uids():
                yield process


def launchers(gateway: Account) -> Iterator[tuple[psutil.Process, list[str]]]:
    """The running launchers, each with its command."""
    for process in processes_of(gateway):
        with contextlib.suppress(psutil.Error):
            if "serve" in (command := process.cmdline()):
                yield process, command


def accounts_are_separate(target: Target) -> Faults:
    instance = target.instance
    if instance.same_account:
        yield Problem("The gateway runs under the agent's own account.", USE_SEPARATE_ACCOUNTS)
        return
    of_servers = filter(None, (launch.account for launch in target.lock.launches()))
    taken, groups = {0: "root"}, _groups(instance.agent)
    for account in (instance.agent, instance.gateway, *of_servers):
        if (now := find_account(account.name)) is None or now.uid != account.uid:
            yield Problem(
                f"The account {account.name} has gone, or no longer has the id {account.uid}.",
                "Restore it: whoever gets that id gets its rights.",
            )
        elif (other := taken.setdefault(account.uid, account.name)) != account.name:
            yield Problem(f"{account.name} has the id of {other}.", "Give it one of its own.")
        elif account != instance.agent and account.gid in groups:
            yield _in_group(instance.agent, account.gid, f"the group of {account.name}")


def _groups(account: Account) -> set[int]:
    """A process keeps a group that its account has left."""
    groups = set(os.getgrouplist(account.name, account.gid))
    for process in processes_of(account):
        with contextlib.suppress(OSError, psutil.Error):
            if set(process.uids()) == {account.uid}:
                status = Path(f"/proc/{process.pid}/status").read_bytes()
                groups.update(map(int, status.partition(b"\nGroups:")[2].split(b"\n")[0].split()))
    return groups


def _in_group(agent: Account, gid: int, what: str) -> Problem:
    name = str(gid)
    with contextlib.suppress(KeyError):
        name = grp.getgrgid(gid).gr_name
    return Problem(
        f"{agent.name}, or one of its processes, is in {name}, {what}.",
        f"Run `sudo gpasswd -d {agent.name} {name}`, and log that user out.",
    )


def _memberships(agent: Account, names: Iterable[str]) -> Iterator[int]:
    groups = _groups(agent)
    for name in names:
        with contextlib.suppress(KeyError):
            if (gid := grp.getgrnam(name).gr_gid) in groups:
                yield gid


def has_no_root_group(target: Target) -> Faults:
    """A socket that was opened with `chmod 666` gives what its group does."""
    agent = target.agent
    if held := list(_memberships(agent, ROOT_GROUPS)):
        yield from (_in_group(agent, gid, "a group that leads to root") for gid in held)
        return
    for path in (s for s in ROOT_SOCKETS if AgentUser(agent).can_write(Path(s))):
        yield Problem(
            f"{agent.name} may use {path}, which leads to root.",
            f"Run `sudo chmod o= {path}`, and remove any ACL that names the account.",
        )


def has_no_passwordless_sudo(target: Target) -> Faults:
    agent = target.agent
    listing = _sudo_listing(agent)
    rules = [line.strip() for line in listing.splitlines() if line.strip().startswith("(")]
    exempt = re.findall(r'exempt_group="?([^\s,"]+)', listing)
    unasked = "!authenticate" in listing or bool(exempt and [*_memberships(agent, exempt)])
    free = [rule for rule in rules if "NOPASSWD:" in rule or unasked]
    if everything := [
        rule for rule in free if re.search(r"[:,)] ALL(,|\Z)", _passwordless_part(rule))
    ]:
        yield Problem(
            f"sudo runs anything for {agent.name} without a password: {brief(everything[0])}.",
            "Remove NOPASSWD, !authenticate or exempt_group with `sudo visudo`;"
            " also see /etc/sudoers.d.",
        )
    elif free and not disclosed(target.claim, SUDO_PATH):
        yield Problem(
            f"sudo runs some commands for {agent.name} without a password: {brief(free[0], 200)}.",
            f"Remove that with `sudo visudo`. If none leads to root, {to_disclose(SUDO_PATH)}.",
        )
    elif free:
        raise NotCheckable("Whether the disclosed sudo commands lead to root is yours to judge.")


def _passwordless_part(rule: str) -> str:
    """A rule without the commands that a PASSWD tag covers."""
    return re.sub(r"(, )?\bPASSWD:.*?(?=NOPASSWD:|\Z)", "", rule)


def _sudo_listing(agent: Account) -> str:
    if (sudo := shutil.which("sudo", path=PATH)) is None:
        return ""

    def listing(*options: str) -> str | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            done = subprocess.run(
                [sudo, "-n", "-l", *options],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                cwd="/",
                env={"LC_ALL": "C"},
                start_new_session=True,
                timeout=_SUDO_TIMEOUT_SECONDS,
            )
            text = done.stdout.decode(errors="replace")
            return text if re.search("may run the|is not allowed to run", text) else None
        return None

    # -k ignores a password typed lately. Where even a listing needs one, root can still ask.
    found = as_account(agent, lambda: listing("-k"), str | None) or listing("-U", agent.name)
    if found is None:
        raise NotCheckable(f"sudo did not list the rules of {agent.name}.")
    return found


def cannot_signal_the_gateway(target: Target) -> Faults:
    """While none runs, a process under its account stands in for the launcher."""
    agent, gateway = target.agent, target.instance.gateway
    fix = f"Stop it, and let systemd run it: `{target.instance.command('install')}`."
    running, above = [], []
    for launcher, _ in launchers(gateway):
        with contextlib.suppress(psutil.Error):
            parents = launcher.parents()
            running += [launcher.pid, *(spawner.pid for spawner in parents[:1])]
            above += [each.pid for each in parents[1:] if agent.uid in each.uids()]
    with idle_child(lambda: linux.drop_privileges(gateway.uid, gateway.gid)) as stand_in:
        targets = running or [stand_in]
        reached = as_account(agent, lambda: list(filter(_can_signal, targets)), list[int])
    if reached:
        yield Problem(f"{agent.name} can signal the gateway's process {reached[0]}.", fix)
    elif above:
        yield Problem(f"The gateway was started from {agent.name}'s process {above[0]}.", fix)


def _can_signal(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except (PermissionError, ProcessLookupError):
        return False
    return True


def is_no_operator(target: Target) -> Faults:
    agent, instance = target.agent, target.instance
    if (gid := instance.operator_gid()) is not None and gid in _groups(agent):
        yield _in_group(agent, gid, "so it can approve its own calls")

    def opens() -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            try:
                with SocketAddress(instance.layout.run, OPERATOR_SOCKET) as address:
                    probe.connect(address)
            except (PermissionError, FileNotFoundError):
                return False
            except (ConnectionRefusedError, BlockingIOError):  # permitted, though nobody answered
                pass
        return True

    if as_account(agent, opens, bool):
        yield Problem(
            f"{agent.name} can connect to {instance.run / OPERATOR_SOCKET}.",
            "Give it to root, with mode 600, or 660 and the operators' group.",
        )
