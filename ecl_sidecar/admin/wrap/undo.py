"""The undo log: what `unwrap` needs to reverse `wrap`. It holds secrets, so it is encrypted."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import msgspec

from ecl_sidecar.admin.wrap import clients
from ecl_sidecar.admin.wrap.documents import Document, Key, at, common_prefix_length
from ecl_sidecar.errors import Problem
from ecl_sidecar.files import replace_file
from ecl_sidecar.instance import Instance
from ecl_sidecar.keystore.encryption import seal, unseal
from ecl_sidecar.keystore.secrets import Secrets
from ecl_sidecar.text import brief, visible

_FILE = "wrapped.sealed"
_LABEL = b"ecl-sidecar wrapped entries\n"


class WrappedEntry(msgspec.Struct, frozen=True):
    """One entry that was made to run `connect`."""

    path: str
    toml: bool
    key: Key
    server: str
    taken: dict[str, Any]
    put: dict[str, Any]
    old_text: str
    new_text: str
    client_id: str = ""
    cwd: str = ""

    @property
    def title(self) -> str:
        project = self.key[1:2] if self.key[0] == "projects" else ()
        project_and_name = " / ".join(project + self.key[-1:])
        return visible(f"{brief(project_and_name, 200)} ({self.path})")

    @property
    def client(self) -> clients.Client:
        """Release 0.1.0 stored none, but any client with the same syntax finds its entries."""
        usual = clients.CLIENTS["codex" if self.toml else "claude-code"]
        named = clients.CLIENTS.get(self.client_id) or clients.client_of(Path(self.path))
        return named if named and named.toml == self.toml else usual

    def undone(self, document: Document, key: Key) -> Document:
        """The document with this entry restored, exactly so if its lines are still unchanged."""
        for text in self._candidates(document.text):
            try:
                after = Document(document.path, text, self.toml)
            except Problem:
                continue
            if document.differs_only_by(after, key, {*self.put, *self.taken}, self.taken):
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


def changed_lines(old: str, new: str) -> tuple[str, str]:
    """The old and the new form of the lines that differ, after one line of context."""
    before, after = old.splitlines(keepends=True), new.splitlines(keepends=True)
    start = max(0, common_prefix_length(before, after) - 1)
    before, after = before[start:], after[start:]
    same = common_prefix_length(before[:0:-1], after[:0:-1])
    return "".join(before[: len(before) - same]), "".join(after[: len(after) - same])


class AddedServer(msgspec.Struct, frozen=True):
    """The secrets and disclosures that `wrap` added with a server."""

    secrets: dict[str, str]
    disclosures: list[str]


class MovedLine(msgspec.Struct, frozen=True):
    """A line of an `envFile` whose secret went to the broker."""

    path: str
    server: str
    name: str
    line: str


class ScrubbedCopy(msgspec.Struct, frozen=True):
    """A secret, `text`, that was replaced with `mark` in a backup, a log or a comment."""

    path: str
    server: str
    mark: str
    text: str

    def restore(self, text: str) -> str:
        return text.replace(self.mark, self.text)


class UndoLog(msgspec.Struct, rename={"entries": "rewrites", "scrubbed": "blanks"}):
    """All that `wrap` has changed and `unwrap` has not yet restored."""

    format: Literal[1] = 1
    entries: list[WrappedEntry] = []
    servers: dict[str, AddedServer] = {}
    lines: list[MovedLine] = []
    scrubbed: list[ScrubbedCopy] = []

    def configs(self) -> dict[Path, clients.Client]:
        return {Path(each.path): each.client for each in self.entries}

    def env_files(self) -> list[Path]:
        return [Path(each.path) for each in self.lines]

    @classmethod
    def load(cls, instance: Instance) -> "UndoLog":
        path = instance.config / _FILE
        if not path.exists():
            return cls()
        try:
            plain = unseal(Secrets(instance).key(), _LABEL, path.read_bytes())
            return msgspec.json.decode(plain, type=cls)
        except ValueError:
            raise Problem(
                f"{path} is damaged or from a later release.",
                "Restore it from a backup, or delete it and give up `unwrap` for earlier entries.",
            ) from None

    def save(self, instance: Instance) -> None:
        sealed = seal(Secrets(instance).key(), _LABEL, msgspec.json.encode(self))
        replace_file(instance.config / _FILE, sealed, 0o600)
