"""The SQLite archive of finished exchanges and control changes."""

import contextlib
import hashlib
import os
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import orjson
import zstandard

from ecl_sidecar.ecl.canonical import Json, verbatim
from ecl_sidecar.ecl.signing import Signer
from ecl_sidecar.errors import Problem
from ecl_sidecar.evidence.chain import START, next_link, signed_head
from ecl_sidecar.files import flush_folder

FORMAT = 1
FILE_NAME = "archive.sqlite"

_TABLES = f"""
BEGIN;
CREATE TABLE entries (
    position INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    summary TEXT NOT NULL,
    body_digest BLOB NOT NULL,
    link BLOB NOT NULL
);
CREATE TABLE bodies (position INTEGER PRIMARY KEY, zstd BLOB NOT NULL);
CREATE TABLE head (only INTEGER PRIMARY KEY CHECK (only = 1), signed TEXT NOT NULL);
CREATE TABLE state (name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class Item(NamedTuple):
    """An exchange, whose body is its journal's lines, or a control change, whose body is JSON.

    The summary is what `log` shows: `id`, `kind`, `at`, `outcome`, `why` and, where they apply,
    `server`, `method`, `tool`, `code`, `ms` and `by`. Under `sets` it may change the state that
    outlives a restart: each name gets a value, or goes if that is null.
    """

    summary: Json
    body: bytes


class Archive:
    """The one writer. Its methods block, and one thread at a time may call them."""

    def __init__(self, evidence: Path) -> None:
        self.path = evidence / FILE_NAME
        if not self.path.exists():
            os.close(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600))
            flush_folder(evidence)
        self._compressor = zstandard.ZstdCompressor(level=1)
        self._db = sqlite3.connect(self.path, isolation_level=None, check_same_thread=False)
        try:
            version = self._db.execute("PRAGMA user_version").fetchone()[0]
            if version > FORMAT:
                raise Problem(f"{self.path} is from a later release.", "Upgrade ecl-sidecar.")
            self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
            if version == 0:
                self._db.executescript(_TABLES)
        except sqlite3.Error as error:
            raise Problem(
                f"The archive {self.path} cannot be opened: {error}.",
                "Make room on its disk, or restore it from a backup.",
            ) from None

    def has(self, identifier: str) -> bool:
        found = self._db.execute("SELECT 1 FROM entries WHERE id = ?", (identifier,)).fetchall()
        return bool(found)

    def state(self) -> dict[str, Json]:
        rows = self._db.execute("SELECT name, value FROM state")
        return {name: orjson.loads(value) for name, value in rows}

    @contextlib.contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """Durable when the block ends."""
        self._db.execute("BEGIN IMMEDIATE")
        try:
            yield self._db
            self._db.execute("COMMIT")
        finally:
            if self._db.in_transaction:
                self._db.execute("ROLLBACK")

    def add(self, items: Sequence[Item], signer: Signer, at: int) -> None:
        with self.transaction():
            self.append(items, signer, at)

    def append(self, items: Sequence[Item], signer: Signer, at: int) -> None:
        """Within a transaction. An item that is already there is left as it is (MG1-016)."""
        db = self._db
        # The chain goes on from its head, so entries cut from its end leave a gap for good.
        stored = db.execute("SELECT signed FROM head").fetchone()
        empty: Json = {"length": 0, "link": START.hex()}
        head = orjson.loads(stored[0])["head"] if stored else empty
        length, link = head["length"], bytes.fromhex(head["link"])
        for summary, body in items:
            text, body_digest = verbatim(summary), hashlib.sha256(body).digest()
            longer = next_link(link, text, body_digest)
            row = (length + 1, summary["id"], text.decode(), body_digest, longer)
            insert = "INSERT INTO entries VALUES (?, ?, ?, ?, ?) ON CONFLICT (id) DO NOTHING"
            if not db.execute(insert, row).rowcount:
                continue
            length, link = length + 1, longer
            db.execute(
                "INSERT INTO bodies VALUES (?, ?)", (length, self._compressor.compress(body))
            )
            for name, value in summary.get("sets", {}).items():
                db.execute("DELETE FROM state WHERE name = ?", (name,))
                if value is not None:
                    db.execute("INSERT INTO state VALUES (?, ?)", (name, verbatim(value).decode()))
        if length > head["length"]:
            signed = verbatim(signed_head(signer, length, link, at)).decode()
            db.execute("INSERT OR REPLACE INTO head VALUES (1, ?)", (signed,))

    def close(self) -> None:
        self._db.close()
