"""Reading the archive beside its writer."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
import orjson
import zstandard

from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.errors import Problem
from ecl_sidecar.text import brief

PAGE_BYTES = 1 << 20
PAGE_ROWS = 1000


class Filter(msgspec.Struct, frozen=True, kw_only=True):
    """`since` and `until` are ECL timestamps, and `after` is a position in the chain."""

    server: str | None = None
    tool: str | None = None
    outcome: str | None = None
    kind: str | None = None
    since: str | None = None
    until: str | None = None
    after: int = 0
    last: int = 50


class Stored(msgspec.Struct, frozen=True, array_like=True):
    """One entry exactly as the archive holds it. A body that was pruned is None."""

    position: int
    id: str
    summary: str
    body_digest: bytes
    link: bytes
    zstd: bytes | None

    def body(self) -> bytes | None:
        return None if self.zstd is None else zstandard.decompress(self.zstd)


class Queries(NamedTuple):
    """Each method blocks, and opens its own connection."""

    path: Path

    @contextlib.contextmanager
    def _reading(self) -> Iterator[sqlite3.Connection]:
        try:
            with contextlib.closing(
                sqlite3.connect(f"{self.path.as_uri()}?mode=ro", uri=True)
            ) as db:
                yield db
        except sqlite3.Error as error:
            raise Problem(f"The archive cannot be read: {error}.", "Check its disk.") from None

    def summaries(self, wanted: Filter) -> list[Json]:
        """The last entries that match, oldest first."""
        tests = {
            "json_extract(summary, '$.server') = ?": wanted.server,
            "json_extract(summary, '$.tool') = ?": wanted.tool,
            "json_extract(summary, '$.outcome') = ?": wanted.outcome,
            "json_extract(summary, '$.kind') = ?": wanted.kind,
            "json_extract(summary, '$.at') >= ?": wanted.since,
            "json_extract(summary, '$.at') < ?": wanted.until,
            "position > ?": wanted.after,
        }
        tests = {test: value for test, value in tests.items() if value is not None}
        query = f"SELECT position, summary FROM entries WHERE {' AND '.join(tests)}"
        with self._reading() as db:
            rows = db.execute(
                f"{query} ORDER BY position DESC LIMIT ?", (*tests.values(), wanted.last)
            ).fetchall()
        return [{"position": position} | orjson.loads(text) for position, text in reversed(rows)]

    def find(self, prefix: str) -> Stored:
        """The one entry whose id starts so."""
        found = self._stored("id >= ? AND id < ? LIMIT 2", prefix, prefix + "~")
        if len(found) == 1:
            return found[0]
        if found:
            raise Problem(f"More than one id starts with {brief(prefix)}.", "Give more of it.")
        raise Problem(f"No id starts with {brief(prefix)}.", "`ecl-sidecar log` lists them.")

    def page(self, after: int) -> list[Stored]:
        """The next entries in the order of the chain; empty at its end."""
        return self._stored("position > ? ORDER BY position LIMIT ?", after, PAGE_ROWS)

    def head(self) -> Json | None:
        with self._reading() as db:
            row = db.execute("SELECT signed FROM head").fetchone()
        signed: Json | None = orjson.loads(row[0]) if row else None
        return signed

    def _stored(self, condition: str, *values: object) -> list[Stored]:
        query = (
            "SELECT position, id, summary, body_digest, link, zstd"
            f" FROM entries LEFT JOIN bodies USING (position) WHERE {condition}"
        )
        found, size = [], 0
        with self._reading() as db:
            for row in db.execute(query, values):
                found.append(Stored(*row))
                size += len(row[-1] or b"")
                if size > PAGE_BYTES and len(found) > 1:
                    break
        return found
