"""The SQLite archive of finished exchanges and control changes."""

import contextlib
import functools
import hashlib
import os
import sqlite3
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import msgspec
import orjson
import zstandard

from ecl_sidecar.ecl.canonical import Json, verbatim
from ecl_sidecar.ecl.signing import Signer
from ecl_sidecar.evidence import schema
from ecl_sidecar.evidence.chain import (
    HANDOVER,
    PRUNED,
    START,
    is_prunable,
    next_link,
    sign_head,
    signed_head,
)
from ecl_sidecar.evidence.checkpoint import Checkpoint
from ecl_sidecar.evidence.disk import give_way
from ecl_sidecar.evidence.schema import FILE_NAME
from ecl_sidecar.evidence.state import RESTRICTIONS
from ecl_sidecar.evidence.summary import Summary, control_summary
from ecl_sidecar.files import flush_folder

_ROWS_AT_ONCE = 64
_PRUNED_AT_ONCE = 1 << 20
"""In bytes. Overwriting them takes as much room in the log, on a disk that may be nearly full."""


class Item(NamedTuple):
    """An exchange, whose body is its journal's lines, or a control change, whose body is JSON."""

    summary: Summary
    body: bytes


class Archive:
    """The archive's one writer. Its methods block, and one thread at a time may call them."""

    def __init__(self, evidence: Path) -> None:
        self.path = evidence / FILE_NAME
        if not self.path.exists():
            os.close(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600))
            flush_folder(evidence)
        self._compressor = zstandard.ZstdCompressor(level=1)
        self._db = sqlite3.connect(
            self.path, isolation_level=None, check_same_thread=False, cached_statements=16
        )
        try:
            version = schema.stored_format(self._db)
            if version == 0:  # so that pruning gives the room back
                self._db.execute("PRAGMA auto_vacuum = FULL")
            self._db.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON;"
                "PRAGMA cache_size = -1024;"  # in KiB: enough for one batch
            )
            if version == 0:
                self._db.executescript(schema.TABLES)
            # A writer that was killed may have left a commit which is visible but not yet durable.
            with contextlib.suppress(FileNotFoundError), open(f"{self.path}-wal", "rb") as wal:
                os.fsync(wal.fileno())
        except BaseException:
            self._db.close()
            raise

    def has(self, identifier: str) -> bool:
        found = self._db.execute("SELECT 1 FROM entries WHERE id = ?", (identifier,)).fetchall()
        return bool(found)

    def state(self) -> dict[str, Json]:
        return schema.stored_state(self._db)

    def checkpoint(self, beyond: int = 0) -> Checkpoint | None:
        """Of the last entry, if the chain is longer than `beyond`."""
        query = "SELECT position, link FROM entries WHERE position > ? ORDER BY 1 DESC LIMIT 1"
        for length, link in self._db.execute(query, (beyond,)).fetchall():
            wanted = " OR ".join(f"name GLOB '{pattern}'" for pattern in RESTRICTIONS)
            return Checkpoint(1, length, link.hex(), dict(schema.stored_state(self._db, wanted)))
        return None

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
        by_id: dict[str, Item] = {}
        for item in items:
            by_id.setdefault(item.summary.id, item)
        query = "SELECT id FROM entries WHERE id IN (SELECT value FROM json_each(?))"
        for (known,) in self._db.execute(query, (verbatim(list(by_id)).decode(),)).fetchall():
            del by_id[known]
        if not (items := list(by_id.values())):
            return
        # The chain goes on from its head, so entries cut from its end leave a gap for good.
        length, link = 0, START
        if stored := self._db.execute("SELECT signed FROM head").fetchone():
            signed = orjson.loads(stored[0])
            length, link = signed["head"]["length"], bytes.fromhex(signed["head"]["link"])
            if signed != sign_head(signer, signed["head"]):
                # Signing on from a head that is not ours would vouch for whatever it covers.
                why = f"The chain goes on from entry {length} under the key in use."
                handover = control_summary(HANDOVER, why, at)
                handover.previous_head = signed
                items.insert(0, Item(handover, b"{}"))
        for start in range(0, len(items), _ROWS_AT_ONCE):
            link = self._insert(length + start, link, items[start : start + _ROWS_AT_ONCE])
        head = verbatim(signed_head(signer, length + len(items), link, at)).decode()
        self._db.execute("INSERT OR REPLACE INTO head VALUES (1, ?)", (head,))

    def _insert(self, length: int, link: bytes, items: Sequence[Item]) -> bytes:
        """Uses few statements, because each one contends with the calls for the interpreter."""
        entries, bodies = [], []
        number_of = functools.cache(functools.partial(schema.subject_number, self._db))
        for position, (summary, body) in enumerate(items, length + 1):
            text, body_digest = msgspec.json.encode(summary), hashlib.sha256(body).digest()
            link, at = next_link(link, text, body_digest), summary.at
            subject = number_of(summary.subject)
            entries.append((position, summary.id, text.decode(), body_digest, link, at, subject))
            prunable_at = at if is_prunable(summary.kind, summary.outcome) else None
            bodies.append((position, prunable_at, self._compressor.compress(body)))
            schema.apply_changes(self._db, summary.sets)
            give_way()
        for table, rows in (("entries", entries), ("bodies", bodies)):
            places = ",".join([f"({','.join('?' * len(rows[0]))})"] * len(rows))
            self._db.execute(f"INSERT INTO {table} VALUES {places}", list(chain(*rows)))
        return link

    def first_dated(self, since: str, until: str) -> int:
        """The first position with a time in that span, or else the one after the last."""
        query = (
            "SELECT coalesce((SELECT min(+position) FROM entries WHERE at BETWEEN ? AND ?),"
            " (SELECT max(position) FROM entries) + 1, 1)"
        )
        return int(self._db.execute(query, (since, until)).fetchall()[0][0])

    def has_prunable(self, before: str, below: int) -> bool:
        query = "SELECT 1 FROM bodies WHERE prunable_at < ? AND +position < ? LIMIT 1"
        return bool(self._db.execute(query, (before, below)).fetchall())

    def spared(self, before: str, below: int) -> set[str]:
        """The ids that are dated before that time, but are not below that position."""
        query = "SELECT id FROM entries WHERE +at < ? AND position >= ?"
        return {name for (name,) in self._db.execute(query, (before, below)).fetchall()}

    def drop_bodies(self, before: str, below: int) -> bool:
        """Overwrites a few of those dated before that time and below that position.

        False once there are none. One that was entered after the last pruning waits for the next.
        """
        query = (
            "SELECT position, length(zstd) FROM bodies WHERE prunable_at < ? AND +position < ?"
            " AND +position < (SELECT max(position) FROM entries WHERE subject ="
            " (SELECT subject FROM subjects WHERE kind = 'control' AND outcome = ?)) LIMIT 500"
        )
        with self.transaction() as db:
            room, old = _PRUNED_AT_ONCE, db.execute(query, (before, below, PRUNED)).fetchall()
            for position, size in old:
                db.execute("DELETE FROM bodies WHERE position = ?", (position,))
                if (room := room - size) <= 0:
                    break
        self._db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        return bool(old)

    def was_pruned(self, identifier: str) -> bool:
        query = (
            "SELECT 1 FROM entries LEFT JOIN bodies USING (position) WHERE id = ? AND zstd ISNULL"
        )
        return bool(self._db.execute(query, (identifier,)).fetchall())

    def truncate_wal(self) -> bool:
        """The write-ahead log may still hold what was overwritten. False if a reader needs it."""
        return not self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()[0][0]

    def close(self) -> None:
        self._db.close()
