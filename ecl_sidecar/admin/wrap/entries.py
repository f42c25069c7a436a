"""The servers that a user's agents are set to use."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ecl_sidecar.admin.wrap import clients
from ecl_sidecar.admin.wrap import credentials as secrecy
from ecl_sidecar.admin.wrap.clients import Client
from ecl_sidecar.admin.wrap.documents import Document, Key, at
from ecl_sidecar.admin.wrap.user import User
from ecl_sidecar.errors import Problem

URL_KEYS = ("httpUrl", "url", "serverUrl")


@dataclass(frozen=True)
class Entry:
    """One server in one config, as written. With `problem`, a config that could not be read."""

    path: Path
    dialect: Client
    key: Key = ()
    members: dict[str, Any] = field(default_factory=dict, repr=False)
    project: Path | None = None
    disabled: bool = False
    problem: Problem | None = None

    @property
    def client(self) -> str:
        return self.dialect.name

    @property
    def name(self) -> str:
        return self.key[-1] if self.key else ""

    @property
    def command(self) -> str:
        return str(self.members.get("command") or "")

    @property
    def args(self) -> list[str]:
        words = self.members.get("args")
        return [str(word) for word in words] if isinstance(words, list) else []

    @property
    def env(self) -> dict[str, str]:
        values = self.members.get("env")
        return {k: str(v) for k, v in values.items()} if isinstance(values, dict) else {}

    @property
    def url(self) -> str:
        return next((str(self.members[key]) for key in URL_KEYS if self.members.get(key)), "")

    def credentials(self) -> list[str]:
        """The variables and headers that plainly hold one, or have the client supply one."""
        tables = (self.members.get(name) for name in ("env", "headers", "http_headers"))
        return [
            name
            for table in tables
            for name, value in (table.items() if isinstance(table, dict) else ())
            if isinstance(value, str) and secrecy.is_plainly_secret(name, value)
        ]

    @property
    def connects_to(self) -> str | None:
        """The gateway's name for the server, if the entry runs `connect` and nothing else."""
        program, words = os.path.basename(self.command), self.args
        for start in ["-m", "ecl_sidecar"], ["-I", "-m", "ecl_sidecar"]:
            if program.startswith("python") and words[: len(start)] == start:
                program, words = "ecl-sidecar", words[len(start) :]
        rest, remaining = [], iter(words)
        for word in remaining:
            if word in ("--home", "--for"):
                next(remaining, None)
            elif not word.startswith(("--home=", "--for=")):
                rest.append(word)
        ours = program == "ecl-sidecar" and len(rest) == 2 and rest[0] == "connect"
        return rest[1] if ours and not self.url else None

    @property
    def wrapped(self) -> bool:
        return self.connects_to is not None


def config_files(user: User, folders: Iterable[Path] | None = None) -> dict[Path, Client]:
    """The user's own, and those of these projects or else the current folder, each named once."""
    projects = [Path.cwd()] if folders is None else list(folders)
    dialects = [*clients.BY_OPTION.values(), clients.VS_CODE_PORTABLE]

    def search() -> list[tuple[str, int]]:
        files = clients.usual_files(user.home, user.environment)
        for folder in projects:
            files |= clients.project_files(folder)
        found: dict[str, tuple[str, int]] = {}
        for path, client in files.items():
            if os.path.lexists(path):
                found.setdefault(os.path.realpath(path), (str(path), dialects.index(client)))
        return list(found.values())

    return {Path(path): dialects[number] for path, number in user.does(search)}


def entries_of(user: User, files: dict[Path, Client]) -> list[Entry]:
    entries: list[Entry] = []
    for path, client in files.items():
        try:
            entries += _entries(Document(path, user.read(path), client.toml), client, user.home)
        except Problem as problem:
            entries.append(Entry(path, client, problem=problem))
    return entries


def _entries(document: Document, client: Client, home: Path) -> Iterator[Entry]:
    path, data = document.path, document.data
    project = clients.project_of(path, client)
    scopes: dict[Key, Path | None] = {(): None if project == home else project}
    if client == clients.CLAUDE_CODE and isinstance(data.get("projects"), dict):
        scopes |= {("projects", folder): Path(folder) for folder in data["projects"]}
    for scope, project in scopes.items():
        lists = at(data, (*scope, "disabledMcpServers")), at(data, ("mcp", "excluded"))
        off = {str(name) for each in lists if isinstance(each, list) for name in each}
        for table in ((*scope, *each) for each in clients.SERVER_TABLES):
            servers = at(data, table) or {}
            if not isinstance(servers, dict):
                cause = f"{path}: `{table[-1]}` does not hold servers by name."
                yield Entry(path, client, problem=Problem(cause, "Correct it."))
                continue
            for name, value in servers.items():
                members = value if isinstance(value, dict) else {}
                disabled = members.get("disabled") is True or members.get("enabled") is False
                yield Entry(path, client, (*table, name), members, project, disabled or name in off)
