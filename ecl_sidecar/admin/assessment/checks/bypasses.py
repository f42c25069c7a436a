"""Ways round the gateway that the agent already has: servers of its own, and copies of secrets."""

import contextlib
import os
import re
from collections.abc import Container, Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import psutil

from ecl_sidecar.admin.assessment.checks.claim import disclosed, to_disclose
from ecl_sidecar.admin.assessment.checks.privileges import processes_of
from ecl_sidecar.admin.assessment.subject import Faults, Subject, Unchecked
from ecl_sidecar.admin.packages.loaded_code import RUNNER
from ecl_sidecar.admin.wrap.configs import Configs, find_configs, known_projects, scan_configs
from ecl_sidecar.admin.wrap.entries import Definition, ServerEntry
from ecl_sidecar.admin.wrap.secret_copies import copies
from ecl_sidecar.admin.wrap.undo import read_ledger
from ecl_sidecar.admin.wrap.user import User
from ecl_sidecar.claim.model import split_share
from ecl_sidecar.errors import Problem
from ecl_sidecar.keystore.secrets import Secrets
from ecl_sidecar.paths import Layout
from ecl_sidecar.text import brief

_RUNNER = re.compile(rf"{RUNNER}|-.*|\w+=.*")
_ANYONES_NAME = re.compile(r"(index|main|__main__|server|cli|app)(\.\w+)?")
_PACKAGE = re.compile(r".*/node_modules/((?:@[^/]+/)?[^/.][^/]*)")


def direct_path(name: str) -> str:
    """The disclosure for a server that the agent reaches without the gateway."""
    return f"direct:{name}"


def _entries(subject: Subject) -> Iterator[ServerEntry]:
    """Ends in `Unchecked` if a config could not be read."""
    scan = scan_configs(User(subject.agent), _configs(subject))
    yield from scan.entries
    if scan.errors:
        raise Unchecked(" ".join(scan.errors))


def _projects(subject: Subject) -> list[Path]:
    shares = (share for server in subject.claim.servers.values() for share in server.share)
    shared = (Path(split_share(share)[0]) for share in shares)
    return [Path.cwd(), *shared, *known_projects(User(subject.agent))]


def _configs(subject: Subject) -> Configs:
    """With those that were named to `wrap`, wherever they are."""
    user = User(subject.agent)
    named = read_ledger(subject.instance).configs().items()
    still_there = {path: client for path, client in named if user.exists(path)}
    return still_there | find_configs(user, _projects(subject))


def configs_are_wrapped(subject: Subject) -> Faults:
    """A disabled entry counts, since the agent can switch it on."""
    for entry in _entries(subject):
        path, where = direct_path(entry.name), f"{entry.path} ({entry.client.name})"
        if not (_leads_here(subject, entry.definition) or disclosed(subject.claim, path)):
            wrap = subject.instance.command("wrap", str(entry.path))
            yield Problem(
                f"{where} reaches {brief(entry.name)} without this gateway.",
                f"Run `{wrap}`, remove it, or {to_disclose(path)}.",
            )


def _leads_here(subject: Subject, entry: Definition) -> bool:
    """`connect` to another gateway, such as a trial, is a way round this one."""
    words = [part for word in entry.args for part in word.split("=", 1)]
    home = dict(pairwise(words)).get("--home") or entry.env.get("ECL_SIDECAR_HOME")
    layout = Layout.under(home) if home else Layout.of_system(subject.agent.name)
    return entry.connects_to is not None and layout.config == subject.instance.layout.config


def configs_hold_no_secret(subject: Subject) -> Faults:
    """Nor their backups, nor the shell's files. No disclosure excuses a second credential."""
    user, secrets = User(subject.agent), _brokered(subject)
    files = [*_configs(subject), *read_ledger(subject.instance).env_files()]
    files += (folder / ".env" for folder in _projects(subject))
    for path, names in copies(user, files, secrets.items()).items():
        yield Problem(
            f"{path} holds the secret {', '.join(names)}.",
            "Delete it there. Then replace the secret, since the agent could read it.",
        )
    served = _served(subject)
    served |= {_host(each.url): name for name, each in subject.claim.servers.items() if each.url}
    for entry in _entries(subject):
        url, command = entry.definition.url, [entry.definition.command, *entry.definition.args]
        reaches = _host(url) if url else what_runs(command)
        if server := entry.definition.connects_to or served.get(reaches or ""):
            for name in entry.definition.credential_names():
                yield Problem(
                    f"{entry.path} gives the agent {brief(name)}, a secret of {brief(server)}.",
                    "Delete it there, and revoke it unless it is the one in the broker.",
                )


def _host(url: str) -> str:
    return "//" + re.split("[/?#]", url.partition("//")[2])[0].rpartition("@")[2].lower()


def what_runs(command: Sequence[str], folder: str = "/") -> str | None:
    """The package, module or script behind a command, whichever runner starts it."""
    word = next((each for each in command if not _RUNNER.fullmatch(os.path.basename(each))), None)
    if not word or not word.isprintable():
        return None
    if not os.path.isfile(path := os.path.realpath(os.path.join(folder, word))):
        return _plain(os.path.basename(word) if word.startswith("/") else word)
    if package := _PACKAGE.match(path):
        return _plain(package[1])
    return path if _ANYONES_NAME.fullmatch(name := os.path.basename(path)) else _plain(name)


def _plain(name: str) -> str:
    """Without a version or extras, and spelt one way."""
    return re.split(r"(?<=.)[@=<>~\[]", name)[0].lower().replace("_", "-")


def _served(subject: Subject, skipped: Container[str] = ()) -> dict[str, str]:
    """The local servers' names, by what they run."""
    lock = subject.lock
    return {
        runs: name
        for name, server in lock.claim.servers.items()
        for runs in (
            what_runs(lock.servers[name].launch.command),
            _plain(server.npm or server.pypi or ""),
        )
        if runs and name not in skipped
    }


def no_copy_runs(subject: Subject) -> Faults:
    agent, claim, running = subject.agent, subject.claim, {}
    served = _served(subject, [n for n in claim.servers if disclosed(claim, direct_path(n))])
    for process in processes_of(agent):
        with contextlib.suppress(psutil.NoSuchProcess):
            try:
                runs = what_runs(process.cmdline(), process.cwd())
            except psutil.AccessDenied:
                raise Unchecked(f"The process {process.pid} cannot be looked into.") from None
            if runs and runs in served:
                running[served[runs]] = process.pid
    for name, pid in running.items():
        yield Problem(
            f"A copy of {name} runs as {agent.name}, as process {pid}.",
            f"Restart the agent once its config is wrapped, or {to_disclose(direct_path(name))}.",
        )


def _brokered(subject: Subject) -> dict[str, str]:
    """Each secret's value, under a label that can be shown."""
    store, found = Secrets(subject.instance), {}
    declared = [(each.name, name) for each in subject.lock.launches() for name in each.secrets]
    for server, variable in dict.fromkeys((*declared, *store.names())):
        with contextlib.suppress(Problem):  # reported as a secret that is not set
            found[f"{variable} of {server}"] = store.get(server, variable)
    return found


def no_process_holds_a_secret(subject: Subject) -> Faults:
    agent, secrets, holders = subject.agent, _brokered(subject), dict[str, int]()
    for process in processes_of(agent) if secrets else ():
        with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
            try:
                text = "\0".join((*process.cmdline(), *process.environ().values()))
            except psutil.AccessDenied:
                raise Unchecked(f"The process {process.pid} cannot be looked into.") from None
            holders |= {name: process.pid for name, value in secrets.items() if value in text}
    for name, pid in holders.items():
        yield Problem(
            f"The secret {name} is in the environment or command of {agent.name}'s process {pid}.",
            "Remove it from where it is set, such as a shell profile. Then replace the secret.",
        )
