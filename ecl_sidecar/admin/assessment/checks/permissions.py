"""What the agent's account can read or change, asked of the kernel as that account."""

import os
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

import ecl_sidecar
from ecl_sidecar.admin.access import first_changeable, first_readable
from ecl_sidecar.admin.assessment.checks.privileges import launchers
from ecl_sidecar.admin.assessment.target import USE_SEPARATE_ACCOUNTS, Faults, Target
from ecl_sidecar.admin.install import units
from ecl_sidecar.admin.packages.loaded_code import loaded_by
from ecl_sidecar.admin.packages.programs import code_of
from ecl_sidecar.errors import Problem
from ecl_sidecar.keystore import keys

_ROOT_ONLY = "Give it to root, and take away the write permission of its group and of others."


def _changeable(target: Target, what: str, paths: Iterable[object], fix: str) -> Faults:
    agent = target.agent
    if found := first_changeable(agent, map(str, paths)):
        yield Problem(f"{agent.name} can change {what} through {found}.", fix)


def _readable(target: Target, what: str, path: Path, then: str = "") -> Faults:
    if found := first_readable(target.agent, [str(path)]):
        fix = f"Close {path} to that account: check its owner, mode and ACL. {then}"
        yield Problem(f"{target.agent.name} can read {what}: {found}.", fix.strip())


def gateway_files_are_fixed(target: Target) -> Faults:
    instance, claim = target.instance, target.claim
    named = [instance.config / claim.rules] if claim.rules else []
    folders = (instance.config, instance.state, instance.run, *named)
    yield from _changeable(target, "the gateway's files", folders, _ROOT_ONLY)


def units_are_fixed(target: Target) -> Faults:
    """The folder counts even with no unit in it: whoever can add one can become root."""
    files = units.unit_files(target.instance) or [units.UNIT_FOLDER]
    yield from _changeable(target, "systemd's units", files, _ROOT_ONLY)


def gateway_code_is_fixed(target: Target) -> Faults:
    """Without a service, `serve` is taken to be run from the installation that runs this."""
    commands = (command[:2] for _, command in launchers(target.instance.gateway))
    running = sorted({path for words in commands for word in words for path in code_of((word,))})
    if code := units.service_code(target.instance):
        code += [units.PROGRAM, *map(Path, running)]  # the first is what sudo runs
        yield from _changeable(target, "the gateway's code", code, _ROOT_ONLY)
        return
    libraries = (sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    own = [os.path.dirname(ecl_sidecar.__file__), sys.executable, *libraries]
    own += [sys.prefix] if sys.prefix != sys.base_prefix else []
    fix = f"Run `{target.instance.command('install')}`, which makes a copy that root owns."
    yield from _changeable(target, "the gateway's code", own + running, fix)


def server_code_is_fixed(target: Target) -> Faults:
    fix = "Install it with --npm or --pypi, or copy it to a folder that only root can change."
    agent, clean = target.agent, set[str]()
    for name, server in target.lock.servers.items():
        if (launch := server.launch).command:
            declared = target.lock.claim.servers[name]
            code = {*loaded_by(launch), *(() if declared.copy else declared.code)}
            if found := first_changeable(agent, sorted(code - clean)):
                yield Problem(f"{agent.name} can change the code of {name} through {found}.", fix)
            else:
                clean |= code  # servers often share an interpreter


def keys_are_closed(target: Target) -> Faults:
    then = f"Then run `{target.instance.command('keys', 'rotate')}`, and revoke the old keys."
    yield from _readable(target, "a key", target.instance.keys, then)


def secrets_are_closed(target: Target) -> Faults:
    instance = target.instance
    if instance.same_account:
        yield Problem("The agent's account can read every secret and key.", USE_SEPARATE_ACCOUNTS)
        return
    yield from _readable(target, "a secret", instance.secrets, "Then replace the secrets.")
    yield from _readable(target, "a server's own files", instance.server_homes)


def evidence_is_closed(target: Target) -> Faults:
    yield from _readable(target, "evidence", target.instance.evidence)


def launcher_has_only_its_keys(target: Target) -> Faults:
    """The launcher reads hostile messages, so it must not sign a lock or open the store."""
    instance, agent = target.instance, target.agent
    closed = [*instance.keys.glob(f"{keys.REVIEW.name}-*.pem"), instance.keys / "secrets.key"]
    if found := first_readable(instance.gateway, map(str, closed)):
        yield Problem(
            f"The launcher, which reads what {agent.name} sends, can read {found}.",
            "Give it to root, with mode 600.",
        )
