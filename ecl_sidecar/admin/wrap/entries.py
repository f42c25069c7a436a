"""The server entries of one agent config, parsed into typed data."""

import json
import os
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec

from ecl_sidecar.admin.wrap import clients
from ecl_sidecar.admin.wrap.clients import Client
from ecl_sidecar.admin.wrap.documents import Document, Key, at
from ecl_sidecar.credentials import has_credential_syntax, is_credential, is_credential_name
from ecl_sidecar.errors import Problem
from ecl_sidecar.text import brief, visible

MAX_ENTRY_BYTES = 256 << 10
MOVED_MEMBERS = {
    **{name: name for name in ("command", "args", "cwd", "env", "env_vars", "env_http_headers")},
    **{name: name for name in ("bearer_token", "bearer_token_env_var")},
    **dict.fromkeys(("serverUrl", "url", "httpUrl"), "url"),
    **dict.fromkeys(("headers", "http_headers"), "headers"),
    "envFile": "env_file",
}
"""The members that the gateway takes over, each with its field in `Definition`. Others stay."""
TRANSPORT_MEMBERS = ("type", "transport")
_SIGN_IN_MEMBERS = (
    "headersHelper",
    "http_headers_helper",
    "oauth",
    "auth",
    "authProviderType",
    "client_id",
)
_SHAPES: dict[type, str] = {str: "text", list: "a list of texts", dict: "a table of texts"}


class Definition(msgspec.Struct):
    """How an entry starts or reaches its server, with the client's variables not yet expanded."""

    command: str = ""
    args: list[str] = []
    cwd: str = ""
    env: dict[str, str] = {}
    env_vars: list[str] = []
    env_file: str = ""
    url: str = ""
    headers: dict[str, str] = {}
    env_http_headers: dict[str, str] = {}
    bearer_token: str = ""
    bearer_token_env_var: str = ""
    transport: str = ""
    sign_in_member: str = ""
    defect: str = ""
    """Why a member could not be read. The other members are filled in all the same."""

    @classmethod
    def parse(cls, members: dict[str, Any], client: Client) -> "Definition":
        found = cls(
            transport=str(members.get("type") or members.get("transport") or "").lower(),
            sign_in_member=next((name for name in _SIGN_IN_MEMBERS if members.get(name)), ""),
        )
        if client.command_is_list and isinstance(words := members.get("command"), list) and words:
            members = members | {"command": words[0], "args": words[1:]}
        if client.id == "zed" and isinstance(table := members.get("command"), dict):  # its old form
            members = members | table | {"command": table.get("path")}
        elif client.id == "zed" and "settings" in members and not {"command", "url"} & {*members}:
            found.defect = "An extension of Zed starts it. `wrap` needs a `command` or a `url`."
        if isinstance(names := members.get("env_vars"), list):  # Codex takes tables there too
            names = [each.get("name") if isinstance(each, dict) else each for each in names]
            members = members | {"env_vars": names}
        if isinstance(options := members.get("requestOptions"), dict) and [*options] == ["headers"]:
            members = members | {"requestOptions": options["headers"]}
        elif options:
            found.defect = "The gateway takes only `headers` from `requestOptions`."
        for name, field in (MOVED_MEMBERS | client.members).items():
            if not field or (value := members.get(name)) is None:
                continue
            earlier = getattr(found, field)
            try:
                value = _as_texts(value, type(earlier))
                merged = earlier | value if isinstance(value, dict) else value or earlier
                setattr(found, field, merged)
            except ValueError as error:
                found.defect = f"`{name}` {error}."
        if len(repr(found)) > MAX_ENTRY_BYTES:
            found.defect = f"The entry is larger than {MAX_ENTRY_BYTES >> 10} KiB."
        return found

    def credential_names(self) -> list[str]:
        """The variables and headers that clearly hold a credential, or have the client add one."""
        pairs = (*self.env.items(), *self.headers.items())
        return [name for name, value in pairs if is_credential(name, value)]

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


def _as_texts(value: Any, shape: type) -> Any:
    """A number or boolean inside a list or table becomes text, as clients make it."""

    def text(item: Any) -> str:
        if not isinstance(item, str | int | float):
            raise ValueError(f"must be {_SHAPES[shape]}")
        if isinstance(item, str) and re.search("[\0\ud800-\udfff]", item):
            raise ValueError("holds a character that no program can be given")
        return item if isinstance(item, str) else json.dumps(item)

    if not isinstance(value, shape):
        raise ValueError(f"must be {_SHAPES[shape]}")
    if isinstance(value, dict):
        return {text(name): text(item) for name, item in value.items() if item is not None}
    return [*map(text, value)] if isinstance(value, list) else text(value)


class ServerEntry(msgspec.Struct, frozen=True):
    """One server in one config."""

    path: Path
    client: Client
    key: Key
    definition: Definition
    original: dict[str, Any]
    """The members that `wrap` may replace, exactly as written, for `unwrap` to restore."""
    project: Path | None
    disabled: bool
    plain_credentials: list[str]
    """The names under which it holds a credential itself, and not through a variable."""

    @property
    def name(self) -> str:
        return self.key[-1]

    @property
    def title(self) -> str:
        scope = f", project {brief(self.key[1], 200)}" if self.key[:-2][:1] == ("projects",) else ""
        return visible(f"{brief(self.name)} ({self.client.name}, {self.path}{scope})")


def replaceable_members(members: Any, client: Client) -> dict[str, Any]:
    pairs = members.items() if isinstance(members, dict) else ()
    names = (*MOVED_MEMBERS, *client.members, *TRANSPORT_MEMBERS)
    return {name: value for name, value in pairs if name in names}


def _plain_credentials(members: dict[str, Any], entry: Definition, client: Client) -> Iterator[str]:
    """Looks in every table of the entry, since an editor's extension has tables of its own."""

    def literal(text: str) -> str:
        return re.sub(client.variable_syntax, "", text)

    def pairs(table: dict[str, Any]) -> Iterator[tuple[str, str]]:
        for name, value in table.items():
            if isinstance(value, dict) and name != "env_http_headers":
                yield from pairs(value)
            elif isinstance(value, str) and table is not members:
                yield name, value

    words = [part for word in entry.args for part in re.split(r"(?<=\w)=", word, maxsplit=1)]
    named = [
        (name, value)
        for name, value in pairwise(words)
        if re.fullmatch(r"--?(?!-?no-)[\w-]+|[A-Z_]+", name) and is_credential_name(name)
        if not value.startswith("-") and (name.startswith("-") or name not in entry.args)
    ]
    named += [("url", entry.url), ("bearer_token", entry.bearer_token), *pairs(members)]
    for name, value in named:
        has_variable = literal(value) != value
        if has_credential_syntax(literal(value)) if has_variable else is_credential(name, value):
            yield name
    if any(has_credential_syntax(literal(word)) for word in (entry.command, *entry.args)):
        yield "its command"


def parse_entries(document: Document, client: Client, home: Path) -> Iterator[ServerEntry]:
    """Yields every entry that can be read before it raises for a table that cannot."""
    path, data, malformed = document.path, document.data, None
    project = clients.project_of(path, client)
    scopes: dict[Key, Path | None] = {(): None if project == home else project}
    if client.id in ("claude-code", "continue") and isinstance(data.get("projects"), dict):
        scopes |= {("projects", folder): Path(folder) for folder in data["projects"]}
    for scope, project in scopes.items():
        lists = at(data, (*scope, "disabledMcpServers")), at(data, ("mcp", "excluded"))
        excluded = {str(name) for each in lists if isinstance(each, list) for name in each}
        for table in ((*scope, *each) for each in _tables(document, client)):
            servers = at(data, table) or {}
            if not isinstance(servers, dict):
                malformed = malformed if client.is_plugin and plugin_paths(servers) else table[-1]
                continue
            for name, value in servers.items():
                if _is_server(members := value if isinstance(value, dict) else {}, client):
                    yield _entry(path, client, (*table, name), members, project, name in excluded)
    if client.id == "continue" and {"command", "url"} & data.keys():
        yield (entry := _entry(path, client, (path.stem,), data, None, False))
        entry.definition.defect = "`wrap` needs it to be under `mcpServers`, with a name."
    if malformed:
        raise Problem(f"{path}: `{malformed}` does not hold servers by name.", "Correct it.")


def plugin_paths(value: Any) -> list[str]:
    """A plugin's manifest may name the files that hold its servers."""
    paths = value if isinstance(value, list) else [value]
    return paths if all(isinstance(each, str) for each in paths) else []


def _tables(document: Document, client: Client) -> tuple[Key, ...]:
    """A plugin's own file of servers may have them at the top."""
    is_bare = document.path.name != "plugin.json" and "mcpServers" not in document.data
    return ((),) if client.id == "claude-plugin" and is_bare else client.tables


def _is_server(members: dict[str, Any], client: Client) -> bool:
    if client.builtin_types is None:
        return True
    return isinstance(kind := members.get("type"), str) and kind not in client.builtin_types


def _entry(
    path: Path, client: Client, key: Key, members: dict[str, Any], project: Path | None, off: bool
) -> ServerEntry:
    definition = Definition.parse(members, client)
    original = {} if definition.defect else replaceable_members(members, client)
    disabled = off or members.get("disabled") is True or members.get("enabled") is False
    credentials = list(dict.fromkeys(_plain_credentials(members, definition, client)))
    return ServerEntry(path, client, key, definition, original, project, disabled, credentials)
