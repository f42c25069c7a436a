"""Changing `claim.toml` for the operator while keeping their comments and layout."""

from typing import Any

import tomlkit
from tomlkit.items import InlineTable

from ecl_sidecar.claim.instance import Instance
from ecl_sidecar.claim.model import Claim, Server, split_share
from ecl_sidecar.claim.reading import parse_claim, read_text
from ecl_sidecar.files import replace_file

EMPTY = """\
# What the agent may use. The gateway obeys this file only once `ecl-sidecar review` has signed it.
format = 1
"""
NETWORK_PATH = "network"
"""The disclosure for what both a server and the agent's own account can reach over a network."""


class Draft:
    """The claim with changes that reach the disk only at `save`."""

    def __init__(self, instance: Instance) -> None:
        self._path = instance.claim_file
        self._saved = read_text(self._path)
        parse_claim(self._saved, str(self._path))
        self._document = tomlkit.parse(self._saved)

    @property
    def claim(self) -> Claim:
        return parse_claim(self._document.as_string(), str(self._path))

    def set(self, *key: str, value: Any) -> None:
        table: Any = self._document
        for name in key[:-1]:
            if name not in table:
                inline = isinstance(table, InlineTable)
                table[name] = tomlkit.inline_table() if inline else tomlkit.table(name == "servers")
            table = table[name]
        table[key[-1]] = value

    def drop(self, table: str, name: str) -> None:
        self._document.get(table, {}).pop(name, None)

    def grant(self, server: str, tool: str, grant: str) -> None:
        tools = self._document["servers"][server].get("tools", {})
        in_table = ["grant"] if isinstance(tools.get(tool), dict) else []
        self.set("servers", server, "tools", tool, *in_table, value=grant)

    def save(self) -> None:
        text, was = self._document.as_string(), self._path.stat()
        if text != self._saved:
            replace_file(self._path, text.encode(), was.st_mode & 0o777, was.st_uid, was.st_gid)
            self._saved = text


def declare_server(draft: Draft, name: str, settings: dict[str, Any]) -> None:
    """A shared folder or a network is a path round the gateway, so it is disclosed (MG1-001)."""
    for key, value in settings.items():
        draft.set("servers", name, key, value=value)
    claim = draft.claim
    for path, why in open_paths(claim.servers[name]).items():
        if path not in claim.disclosures:
            draft.set("disclosures", path, value=why)


def open_paths(server: Server) -> dict[str, str]:
    why = "The agent's account can use this folder directly, as well as through a server."
    paths = {folder: why for folder, _ in map(split_share, server.share)}
    if server.url or server.network != "none":
        why = "The agent's account has a network of its own, without the servers' credentials."
        paths[NETWORK_PATH] = why
    return paths
