"""Checks for ways round the gateway: servers that are not wrapped, and copies of secrets."""

import contextlib
import os
import re
from collections.abc import Container, Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import psutil

from ecl_sidecar.admin.assessment.checks.claim import disclosed, to_disclose
from ecl_sidecar.admin.assessment.checks.privileges import processes_of
from ecl_sidecar.admin.assessment.target import Faults, NotCheckable, Target
from ecl_sidecar.admin.packages.known_servers import IN_NODE_MODULES, package_name
from ecl_sidecar.admin.packages.loaded_code import RUNNER
from ecl_sidecar.admin.wrap.configs import Configs, find_configs, known_projects, scan_configs
from ecl_sidecar.admin.wrap.entries import Definition, ServerEntry
from ecl_sidecar.admin.wrap.secret_copies import Secret, SecretMatcher, find_copies
from ecl_sidecar.admin.wrap.undo import UndoLog
from ecl_sidecar.admin.wrap.user import AgentUser
from ecl_sidecar.claim.launch import split_share
from ecl_sidecar.errors import Problem
from ecl_sidecar.keystore.secrets import Secrets
from ecl_sidecar.paths import Layout
from ecl_sidecar.text import brief

_MAX_LISTED = 50
_RUNNER = re.compile(rf"{RUNNER}|-.*|\w+=.*")
_GENERIC_NAME = re.compile(r"(index|main|__main__|server|cli|app)(\.\w+)?")


def direct_path(name: str) -> str:
    """The disclosure for a server that the agent reaches without the gateway."""
    return f"direct:{name}"


def _entries(target: Target) -> Iterator[ServerEntry]:
    """Raises `NotCheckable` at the end if a config could not be read."""
    scan = scan_configs(AgentUser(target.agent), _configs(target))
    yield from scan.entries
    if scan.errors:
        raise NotCheckable(" ".join(scan.errors))


def _projects(target: Target) -> list[Path]:
    shares = (share for server in target.claim.servers.values() for share in server.share)
    shared = (Path(split_share(share)[0]) for share in shares)
    return [Path.cwd(), *shared, *known_projects(AgentUser(target.agent))]


def _configs(target: Target) -> Configs:
    """The usual configs, and any other that was named to `wrap`."""
    user = AgentUser(target.agent)
    named = UndoLog.load(target.instance).configs().items()
    still_there = {path: client for path, client in named if user.exists(path)}
    return still_there | find_configs(user, _projects(target))


def configs_are_wrapped(target: Target) -> Faults:
    """A disabled entry counts, since the agent can switch it on."""
    for entry in _entries(target):
        path, where = direct_path(entry.name), f"{entry.path} ({entry.client.name})"
        if not (
            _connects_to_this_gateway(target, entry.definition) or disclosed(target.claim, path)
        ):
            wrap = target.instance.command("wrap", str(entry.path))
            yield Problem(
                f"{where} reaches {brief(entry.name)} without this gateway.",
                f"Run `{wrap}`, remove it, or {to_disclose(path)}.",
            )


def _connects_to_this_gateway(target: Target, entry: Definition) -> bool:
    """`connect` to another gateway, such as a trial, is a way round this one."""
    words = [part for word in entry.args for part in word.split("=", 1)]
    home = dict(pairwise(words)).get("--home") or entry.env.get("ECL_SIDECAR_HOME")
    layout = Layout.under(home) if home else Layout.of_system(target.agent.name)
    return entry.connects_to is not None and layout.config == target.instance.layout.config


def configs_hold_no_secret(target: Target) -> Faults:
    """Also searches every other known place. No disclosure excuses a credential."""
    user, secrets = AgentUser(target.agent), _brokered(target)
    files = [*_configs(target), *UndoLog.load(target.instance).env_files()]
    files += (folder / ".env" for folder in _projects(target))
    copies = find_copies(user, files, secrets)
    for path, names in copies.found[:_MAX_LISTED]:
        yield Problem(
            f"{path} holds the secret {', '.join(names)}.",
            "Delete it there. Then replace the secret, since the agent could read it.",
        )
    if more := len(copies.found[_MAX_LISTED:]):
        yield Problem(f"{more} more files hold a secret.", "Replace the secrets.")
    served = _servers_by_program(target)
    served |= {_host(each.url): name for name, each in target.claim.servers.items() if each.url}
    for entry in _entries(target):
        url, command = entry.definition.url, [entry.definition.command, *entry.definition.args]
        reaches = _host(url) if url else program_of(command)
        if server := entry.definition.connects_to or served.get(reaches or ""):
            for name in dict.fromkeys(
                entry.definition.credential_names() + entry.plain_credentials
            ):
                yield Problem(
                    f"{entry.path} gives the agent {brief(name)}, a secret of {brief(server)}.",
                    "Delete it there, and revoke it unless it is the one in the broker.",
                )
        elif held := ", ".join(map(brief, entry.plain_credentials)):
            yield Problem(
                f"{entry.title} is not wrapped, and holds a credential in {held}.",
                f"Run `{target.instance.command('wrap', str(entry.path))}`, or remove it.",
            )
    if copies.unsearched:
        raise NotCheckable(copies.shortfall)


def _host(url: str) -> str:
    return "//" + re.split("[/?#]", url.partition("//")[2])[0].rpartition("@")[2].lower()


def program_of(command: Sequence[str], folder: str = "/") -> str | None:
    """The package, module or script behind a command, whichever runner starts it."""
    word = next((each for each in command if not _RUNNER.fullmatch(os.path.basename(each))), None)
    if not word or not word.isprintable():
        return None
    if not os.path.isfile(path := os.path.realpath(os.path.join(folder, word))):
        return package_name(os.path.basename(word) if word.startswith("/") else word)
    if package := IN_NODE_MODULES.match(path):
        return package_name(package[1])
    return path if _GENERIC_NAME.fullmatch(name := os.path.basename(path)) else package_name(name)


def _servers_by_program(target: Target, skipped: Container[str] = ()) -> dict[str, str]:
    """The local servers' names, by what they run."""
    lock = target.lock
    return {
        runs: name
        for name, server in lock.claim.servers.items()
        for runs in (
            program_of(lock.servers[name].launch.command),
            package_name(server.npm or server.pypi or ""),
        )
        if runs and name not in skipped
    }


def no_copy_runs(target: Target) -> Faults:
    agent, claim, running = target.agent, target.claim, {}
    served = _servers_by_program(
        target, [n for n in claim.servers if disclosed(claim, direct_path(n))]
    )
    for process in processes_of(agent):
        with contextlib.suppress(psutil.NoSuchProcess):
            try:
                runs = program_of(process.cmdline(), process.cwd())
            except psutil.AccessDenied:
                raise NotCheckable(f"The process {process.pid} cannot be inspected.") from None
            if runs and runs in served:
                running[served[runs]] = process.pid
    for name, pid in running.items():
        yield Problem(
            f"A copy of {name} runs as {agent.name}, as process {pid}.",
            f"Restart the agent once its config is wrapped, or {to_disclose(direct_path(name))}.",
        )


def _brokered(target: Target) -> list[Secret]:
    store, found = Secrets(target.instance), []
    declared = [(each.name, name) for each in target.lock.launches() for name in each.secrets]
    for server, variable in dict.fromkeys((*declared, *store.names())):
        with contextlib.suppress(Problem):  # reported as a secret that is not set
            found.append(Secret(server, variable, store.get(server, variable)))
    return found


def no_process_holds_a_secret(target: Target) -> Faults:
    agent, secrets, holders = target.agent, _brokered(target), dict[str, int]()
    matcher = SecretMatcher(secrets)
    for process in processes_of(agent) if secrets else ():
        with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
            try:
                text = "\0".join((*process.cmdline(), *map("=".join, process.environ().items())))
            except psutil.AccessDenied:
                raise NotCheckable(f"The process {process.pid} cannot be inspected.") from None
            holders |= dict.fromkeys(sorted(matcher.labels_in(os.fsencode(text))), process.pid)
    for name, pid in holders.items():
        yield Problem(
            f"The secret {name} is in the environment or command of {agent.name}'s process {pid}.",
            "Remove it from where it is set, such as a shell profile. Then replace the secret.",
        )
