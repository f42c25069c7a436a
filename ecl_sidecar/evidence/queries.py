"""Reading the archive beside its writer."""

import contextlib
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
import orjson
import zstandard

from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.errors import Problem
from ecl_sidecar.evidence.chain import Entry, has_its_body
from ecl_sidecar.evidence.summary import LogRow, Summary, read_summary
from ecl_sidecar.text import brief

PAGE_BYTES = 1 << 20
PAGE_ROWS = 1000
FIRST, LAST = -(2**63), 2**63 - 1
"""Positions before and after any that the archive can hold."""

_VERIFY = "`ecl-sidecar verify` says more."


class Filter(msgspec.Struct, frozen=True, kw_only=True):
    """`since` and `until` are ECL timestamps; `after` and `before` are positions in the chain."""

    server: str | None = None
    tool: str | None = None
    outcome: str | None = None
    kind: str | None = None
    since: str | None = None
    until: str | None = None
    after: int = 0
    before: int = LAST
    last: int = 50

    def matches(self, summary: Summary) -> bool:
        return (
            self.server in (None, summary.server)
            and self.tool in (None, summary.tool)
            and self.kind in (None, summary.kind)
            and (self.outcome is None or self.outcome in (summary.outcome, summary.read_back))
            and (self.since is None or summary.at >= self.since)
            and (self.until is None or summary.at < self.until)
        )


class Ends(msgspec.Struct, frozen=True):
    """The signed head, the last position and the state, all at one instant."""

    head: Json | None
    last: int
    state: dict[str, Json]


class Stored(msgspec.Struct, frozen=True, array_like=True):
    """One entry exactly as the archive holds it. A body that was pruned is None."""

    position: int
    id: str
    summary: str
    body_digest: bytes
    link: bytes
    filed: tuple[str | None, ...]
    """The time and subject under which a filter finds it."""
    zstd: bytes | None

    def entry(self) -> Entry:
        try:
            body = None if self.zstd is None else zstandard.decompress(self.zstd)
        except (zstandard.ZstdError, MemoryError):
            body = self.zstd  # which fails its digest
        return Entry(self.position, self.summary, self.body_digest, self.link, body)

    def body(self) -> bytes | None:
        entry = self.entry()
        if entry.body is not None and not has_its_body(entry):
            raise Problem(f"The content of {brief(self.id)} is damaged.", _VERIFY)
        return entry.body

    def is_filed(self) -> bool:
        try:
            summary = read_summary(self.summary)
            return (summary.id, summary.at, *summary.subject) == (self.id, *self.filed)
        except (ValueError, RecursionError):
            return False


class Queries(NamedTuple):
    """Read-only queries of the archive. Each method blocks, and opens its own connection."""

    path: Path

    @contextlib.contextmanager
    def _reading(self) -> Iterator[sqlite3.Connection]:
        try:
            with contextlib.closing(
                sqlite3.connect(f"{self.path.as_uri()}?mode=ro", uri=True)
            ) as db:
                db.execute("BEGIN")
                yield db
        except sqlite3.Error as error:
            raise Problem(f"The archive cannot be read: {error}.", "Check its disk.") from None

    def summaries(self, wanted: Filter) -> list[LogRow]:
        """The last entries that match, oldest first."""
        values = msgspec.structs.asdict(wanted)

        def given(**tests: str) -> list[str]:
            return [test for name, test in tests.items() if values[name] is not None]

        times = given(since="at >= :since", until="at < :until")
        subjects = given(
            kind="kind = :kind",
            server="server = :server",
            tool="tool = :tool",
            outcome=":outcome IN (outcome, read_back)",
        )
        source, tests = "entries NOT INDEXED", ["position > :after", "position < :before", *times]
        if subjects:
            source = "entries INDEXED BY by_subject"
            tests.append(
                f"subject IN (SELECT subject FROM subjects WHERE {' AND '.join(subjects)})"
            )
        with self._reading() as db:
            if times and not wanted.after:  # entries are nearly in order of time, but not quite
                span = "SELECT min(position), max(position) FROM entries INDEXED BY by_time"
                first, last = db.execute(f"{span} WHERE {' AND '.join(times)}", values).fetchone()
                if first is None:
                    return []
                values |= {"after": first - 1, "before": min(wanted.before, last + 1)}
            chosen = f"SELECT position FROM {source} WHERE {' AND '.join(tests)}"
            rows = db.execute(
                "SELECT position, summary FROM entries WHERE position IN"
                f" ({chosen} ORDER BY position DESC LIMIT :last) ORDER BY position",
                values,
            )
            return [_log_row(position, text) for position, text in rows]

    def find(self, prefix: str) -> Stored:
        """The one entry whose id starts so."""
        found = self._stored("id >= ? AND id < ? LIMIT 2", prefix, prefix + "~")
        if len(found) == 1:
            _log_row(found[0].position, found[0].summary)
            return found[0]
        if found:
            raise Problem(f"More than one id starts with `{brief(prefix)}`.", "Give more of it.")
        raise Problem(f"No id starts with `{brief(prefix)}`.", "`ecl-sidecar log` lists them.")

    def page(self, after: int) -> list[Stored]:
        """The next entries in the order of the chain; empty at its end."""
        return self._stored("position > ? ORDER BY position LIMIT ?", after, PAGE_ROWS)

    def head(self) -> Json | None:
        with self._reading() as db:
            return _head(db)

    def ends(self) -> Ends:
        with self._reading() as db:
            last = db.execute("SELECT max(position) FROM entries").fetchone()[0] or 0
            return Ends(_head(db), last, stored_state(db))

    def _stored(self, condition: str, *values: object) -> list[Stored]:
        query = (
            "SELECT position, id, summary, body_digest, link, zstd,"
            " entries.at, kind, server, tool, outcome, read_back FROM entries"
            " LEFT JOIN bodies USING (position) LEFT JOIN subjects USING (subject)"
            f" WHERE {condition}"
        )
        found, size = [], 0
        with self._reading() as db:
            for position, name, summary, digest, link, zstd, *filed in db.execute(query, values):
                found.append(Stored(position, name, summary, digest, link, tuple(filed), zstd))
                size += len(zstd or b"")
                if size > PAGE_BYTES and len(found) > 1:
                    break
        return found


def stored_state(db: sqlite3.Connection) -> dict[str, Json]:
    try:
        rows = db.execute("SELECT name, value FROM state")
        return {name: msgspec.json.decode(value, type=Json) for name, value in rows}
    except (ValueError, RecursionError, sqlite3.DatabaseError):
        raise damaged_state() from None


def damaged_state() -> Problem:
    cause = "The halts and approvals in the archive are damaged."
    return Problem(cause, "Restore it from a backup.")


def only_match(ids: Iterable[str], prefix: str, what: str, fix: str) -> str:
    """The one id that starts with what the operator typed."""
    found = [each for each in ids if prefix and each.startswith(prefix)]
    if len(found) != 1:
        count = "More than one" if found else "No"
        raise Problem(f"{count} {what} has the id {brief(prefix)}.", fix)
    return found[0]


def _log_row(position: int, text: str) -> LogRow:
    try:
        row = msgspec.json.decode(text, type=LogRow)
    except (ValueError, RecursionError):
        raise Problem(f"Entry {position} of the archive is damaged.", _VERIFY) from None
    row.position = position
    return row


def _head(db: sqlite3.Connection) -> Json | None:
    row = db.execute("SELECT signed FROM head").fetchone()
    with contextlib.suppress(orjson.JSONDecodeError):
        if row and isinstance(signed := orjson.loads(row[0]), dict):
            return signed
    return None
