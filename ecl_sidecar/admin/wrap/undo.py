"""What `unwrap` needs. It holds secrets, so it is encrypted and only the owner can open it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import msgspec

from ecl_sidecar.admin.wrap import clients
from ecl_sidecar.admin.wrap.documents import Document, Key, at, shared_start
from ecl_sidecar.errors import Problem
from ecl_sidecar.files import replace_file
from ecl_sidecar.instance import Instance
from ecl_sidecar.keystore.encryption import seal, unseal
from ecl_sidecar.keystore.secrets import Secrets

_FILE = "wrapped.sealed"
_LABEL = b"ecl-sidecar wrapped entries\n"


class Rewrite(msgspec.Struct, frozen=True):
    """One entry that was made to run `connect`."""

    path: str
    toml: bool
    key: Key
    server: str
    taken: dict[str, Any]
    put: dict[str, Any]
    old_text: str
    new_text: str

    @property
    def dialect(self) -> clients.Client:
        """At least enough of one to find the entries."""
        usual = clients.CODEX if self.toml else clients.CLAUDE_CODE
        named = clients.client_of(Path(self.path))
        return named if named and named.toml == self.toml else usual

    def undone(self, document: Document, key: Key) -> Document:
        """To the very character if that part of the file is as it was left."""
        for text in self._candidates(document.text):
            try:
                after = Document(document.path, text, self.toml)
            except Problem:
                continue
            if document.becomes(after, key, {*self.put, *self.taken}, self.taken):
                return after
        added = at(document.data, key).get("env") or {}
        taken = self.taken | ({"env": (self.taken.get("env") or {}) | added} if added else {})
        return document.edited(key, {*self.put, *taken}, taken)

    def _candidates(self, text: str) -> Iterator[str]:
        start = -1
        for _ in range(64):
            if (start := text.find(self.new_text, start + 1)) < 0:
                return
            yield text[:start] + self.old_text + text[start + len(self.new_text) :]


def difference(old: str, new: str) -> tuple[str, str]:
    """The lines that differ, after one that does not."""
    before, after = old.splitlines(keepends=True), new.splitlines(keepends=True)
    start = max(0, shared_start(before, after) - 1)
    before, after = before[start:], after[start:]
    same = shared_start(before[:0:-1], after[:0:-1])
    return "".join(before[: len(before) - same]), "".join(after[: len(after) - same])


class Added(msgspec.Struct, frozen=True):
    """What came into the gateway with a server."""

    secrets: dict[str, str]
    disclosures: list[str]


class MovedLine(msgspec.Struct, frozen=True):
    path: str
    server: str
    name: str
    line: str


class Blank(msgspec.Struct, frozen=True):
    """What stands in a backup, a log or a comment where `text`, a secret, was."""

    path: str
    server: str
    mark: str
    text: str

    def filled(self, text: str) -> str:
        return text.replace(self.mark, self.text)


class Ledger(msgspec.Struct):
    format: Literal[1] = 1
    rewrites: list[Rewrite] = []
    servers: dict[str, Added] = {}
    lines: list[MovedLine] = []
    blanks: list[Blank] = []

    def configs(self) -> dict[Path, clients.Client]:
        return {Path(each.path): each.dialect for each in self.rewrites}

    def env_files(self) -> list[Path]:
        return [Path(each.path) for each in self.lines]


def read_ledger(instance: Instance) -> Ledger:
    path = instance.config / _FILE
    if not path.exists():
        return Ledger()
    try:
        plain = unseal(Secrets(instance).key(), _LABEL, path.read_bytes())
        return msgspec.json.decode(plain, type=Ledger)
    except ValueError:
        raise Problem(
            f"{path} is damaged or from a later release.",
            "Restore it from a backup, or delete it and give up `unwrap` for earlier entries.",
        ) from None


def write_ledger(instance: Instance, ledger: Ledger) -> None:
    sealed = seal(Secrets(instance).key(), _LABEL, msgspec.json.encode(ledger))
    replace_file(instance.config / _FILE, sealed, 0o600)
