"""Edits `claim.toml` for the operator, and keeps their comments and layout."""

import contextlib
import re
import tomllib
from typing import Any, get_args
from urllib.parse import urlsplit

import msgspec
import tomlkit
from tomlkit.items import InlineTable

from ecl_sidecar.claim.launch import split_share
from ecl_sidecar.claim.model import Bound, Claim, Grant, Server, Tool
from ecl_sidecar.claim.parser import parse_claim, read_text
from ecl_sidecar.errors import Problem
from ecl_sidecar.files import replace_file
from ecl_sidecar.instance import Instance

EMPTY = """\
# What the agent may use. The gateway obeys this file only once `ecl-sidecar review` has signed it.
format = 1
"""
NETWORK_PATH = "network"
"""The disclosure for what both a server and the agent's own account can reach over a network."""
_END = ""


class _Comments:
    """The comments and blank lines above each table, held apart while the tables are edited.

    tomlkit counts them as the end of the table before, and would move or drop them with that one.
    """

    def __init__(self, text: str) -> None:
        self._above: dict[str, str] = {}
        kept: list[str] = []
        run: list[str] = []
        for line in [*_lines(text), _END]:
            if line != _END and line.strip()[:1] in ("", "#"):
                run.append(line)
                continue
            if line == _END or line.lstrip().startswith("["):
                # Comments that follow a table's keys and end in a blank line are that table's.
                start = next((n for n, each in enumerate(run) if not each.strip()), 0)
                self._above[line], run = "".join(run[start:]), run[:start]
            kept += [*run, line]
            run = []
        self.rest = "".join(kept)
        if self.restore(self.rest) != text or tomllib.loads(self.rest) != tomllib.loads(text):
            self._above, self.rest = {}, text  # those lines were inside a string

    def restore(self, text: str) -> str:
        lines = [*_lines(text), _END]
        present, above, orphans = set(lines), {}, ""
        for header, comments in self._above.items():
            if header in present:
                above[header], orphans = orphans + comments, ""
            elif comments.strip():
                orphans += comments
        return "".join(above.get(line, "") + line for line in lines)


def _lines(text: str) -> list[str]:
    return re.findall(r".*\n|.+", text)


class Draft:
    """The claim with changes that reach the disk only at `save`."""

    def __init__(self, instance: Instance) -> None:
        self._path = instance.claim_file
        self._saved = read_text(self._path)
        parse_claim(self._saved, str(self._path))
        self._newline = "\r\n" if "\r\n" in self._saved else "\n"
        self._comments = _Comments(self._saved.replace("\r\n", "\n").removesuffix("\n") + "\n")
        self._document = tomlkit.parse(self._comments.rest)
        self._unchanged = self._text()

    def _text(self) -> str:
        text = self._comments.restore(self._document.as_string())
        with contextlib.suppress(ValueError):
            if tomllib.loads(text) == self._document.unwrap():
                return text.replace("\n", self._newline)
        raise Problem(
            f"{self._path} is laid out in a way that cannot be edited safely.",
            "Give each server a [servers.NAME] table of its own.",
        )

    @property
    def claim(self) -> Claim:
        return parse_claim(self._text(), str(self._path))

    def set(self, *key: str, value: Any) -> None:
        # A header after a top-level `servers.a.npm = …` would take in the keys that follow.
        inline = any(k and k.key == key[0] and k.is_dotted() for k, _ in self._document.body)
        table: Any = self._document
        for name in key[:-1]:
            if name not in table:
                inline = inline or isinstance(table, InlineTable)
                table[name] = tomlkit.inline_table() if inline else tomlkit.table(name == "servers")
            table = table[name]
        table[key[-1]] = value

    def _get(self, *key: str) -> Any:
        found: Any = self._document
        for name in key:
            found = found.get(name) if isinstance(found, dict) else None
        return found

    def drop(self, *key: str) -> None:
        """A table that this leaves empty goes too."""
        if self._get(*key) is not None:
            del self._get(*key[:-1])[key[-1]]
            if key[:-1] and not self._get(*key[:-1]):
                self.drop(*key[:-1])

    def grant(self, server: str, tool: str, grant: Grant | None, table: str = "tools") -> None:
        key = ["servers", server, table, tool]
        key += ["grant"] if isinstance(self._get(*key), dict) else []
        if grant:
            self.set(*key, value=grant)
        else:
            self.drop(*key)

    def control(self, server: str, tool: str, controls: Tool) -> None:
        """Writes a tool's grant. With bounds, they replace its whole entry."""
        if not controls.bounds():
            return self.grant(server, tool, controls.grant)
        defaults, given = msgspec.to_builtins(Tool()), msgspec.to_builtins(controls)
        entry = tomlkit.inline_table()
        entry.update({key: value for key, value in given.items() if value != defaults.get(key)})
        return self.set("servers", server, "tools", tool, value=entry)

    def drop_bounds(self, server: str, tool: str, table: str = "tools") -> None:
        for key in (*get_args(Bound), "optional", "otherwise"):
            self.drop("servers", server, table, tool, key)

    def save(self) -> None:
        text, was = self._text(), self._path.stat()
        if text == self._unchanged:
            return
        if read_text(self._path) != self._saved:
            raise Problem(f"{self._path} was edited meanwhile.", "Run the command again.")
        replace_file(self._path, text.encode(), was.st_mode & 0o777, was.st_uid, was.st_gid)
        self._saved = self._unchanged = text


def declare_server(draft: Draft, name: str, settings: dict[str, Any]) -> None:
    for key, value in settings.items():
        draft.set("servers", name, key, value=value)
    disclose(draft, name)


def disclose(draft: Draft, name: str) -> None:
    """A shared folder or a network is a path round the gateway, so it is disclosed (MG1-001)."""
    claim = draft.claim
    for path, why in open_paths(claim.servers[name]).items():
        if path not in claim.disclosures:
            draft.set("disclosures", path, value=why)


def open_paths(server: Server) -> dict[str, str]:
    why = "The agent's account can use this folder directly, as well as through a server."
    paths = {folder: why for folder, _ in map(split_share, server.share + server.projects)}
    if server.url or server.network != "none":
        why = "The agent's account has a network of its own, without the servers' credentials."
        paths[NETWORK_PATH] = why
    if (url := urlsplit(server.url or "")).scheme == "http":
        why = "Any account on this machine can call this server directly, or take its port."
        paths[f"http://{url.netloc}"] = why
    if "DISPLAY" in server.env:
        paths["display"] = "A server on the user's display can watch and drive its other windows."
    return paths
