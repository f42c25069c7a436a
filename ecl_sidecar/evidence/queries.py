"""Reading the archive beside its writer."""

import contextlib
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import msgspec
import orjson
import zstandard

from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.timestamps import timestamp
from ecl_sidecar.errors import Problem
from ecl_sidecar.evidence.chain import Entry, has_its_body
from ecl_sidecar.evidence.salvage import PAGE, salvage
from ecl_sidecar.evidence.schema import is_damage, stored_format, stored_state
from ecl_sidecar.evidence.summary import LogRow, Summary, read_summary
from ecl_sidecar.text import brief
from ecl_sidecar.wire import rpc

PAGE_BYTES = 1 << 20
PAGE_ROWS = 1000
FIRST, LAST = -(2**63), 2**63 - 1
"""Positions before and after any that the archive can hold."""

_VERIFY = "`ecl-sidecar verify` says more."
_CHECK_SECONDS, _MOST_NAMED = 3600, 20

T = TypeVar("T")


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


class Damage(msgspec.Struct, frozen=True):
    """What a reading of the whole archive found wrong."""

    fault: str | None = None
    """In the file's structure, as SQLite puts it."""
    unreadable: list[tuple[int, int]] = []
    """The first and last position of each run of entries that are lost, wholly or in part."""

    def describe(self) -> str | None:
        if not self.unreadable:
            return (
                self.fault
                and f"it is damaged ({self.fault}), but the entries left in it can be read"
            )
        runs = [f"{a}" if a == b else f"{a} to {b}" for a, b in self.unreadable[:_MOST_NAMED]]
        more = " and more" * (len(self.unreadable) > _MOST_NAMED)
        return f"it is damaged, and these entries cannot be read in full: {', '.join(runs)}{more}"


class Queries:
    """Read-only queries of the archive. Each method blocks, and opens its own connection.

    A query that meets damage is answered from a copy of what can be salvaged.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.only_salvage = path, False
        self._copying = threading.Lock()
        self._copy: tuple[object, sqlite3.Connection] | None = None
        self.fault: str | None = None
        """The last damage that a query met."""
        self._checked: tuple[float, Damage] | None = None

    def forget(self) -> None:
        """For when someone else has changed the file."""
        self.only_salvage, self.fault, self._checked, self._copy = False, None, None, None

    def _stamp(self) -> list[tuple[int, int]]:
        """The size and time of the file and of its write-ahead log."""
        found = [(0, 0), (0, 0)]
        for index, path in enumerate((self.path, Path(f"{self.path}-wal"))):
            with contextlib.suppress(FileNotFoundError):
                found[index] = (status := path.stat()).st_size, status.st_mtime_ns
        return found

    @contextlib.contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        uri = f"{self.path.as_uri()}?mode=ro"
        db = sqlite3.connect(uri, uri=True)
        try:
            try:
                stored_format(db)
            except sqlite3.OperationalError as error:
                if is_damage(error) or error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY:
                    raise
                # No index file can be made for the log, so there is no writer: keep it in memory.
                db.close()
                how = "vfs=unix-none" if self._stamp()[1][0] else "immutable=1"
                db = sqlite3.connect(f"{uri}&{how}", uri=True)
                db.execute("PRAGMA locking_mode = EXCLUSIVE")
                stored_format(db)
            db.execute("BEGIN")
            yield db
        finally:
            db.close()

    def _read(self, query: Callable[[sqlite3.Connection], T], *, any_copy: bool = False) -> T:
        """With `any_copy`, a copy from before the last write will do if the query finds a row."""
        try:
            stamp = self._stamp()
            if stamp[0][0] >= PAGE and not self.only_salvage:  # SQLite drops an empty file's log
                try:
                    with self._connected() as db:
                        return query(db)
                except sqlite3.Error as error:
                    bad_block = getattr(error, "sqlite_errorname", "") == "SQLITE_IOERR_READ"
                    if not (is_damage(error) or bad_block):
                        raise
                    self.fault = brief(str(error), 200)
            with self._copying:
                if (copy := self._copy) and any_copy and (found := query(copy[1])):
                    return found
                if copy is None or copy[0] != stamp:
                    copy = self._copy = stamp, salvage(self.path)
                return query(copy[1])
        except (sqlite3.Error, OSError) as error:
            raise Problem(f"The archive cannot be read: {error}.", "Check its disk.") from None

    def holds(self, length: int, link: str) -> bool:
        """Whether the chain passes through that head."""
        query = "SELECT 1 FROM entries WHERE position = ? AND lower(hex(link)) = ?"
        if self._read(lambda db: db.execute(query, (length, link)).fetchall()):
            return True
        return bool(rpc.member(self.head(), "head", "link") == link)

    def lacking(self, ids: Iterable[str]) -> list[str]:
        """Those of the ids that no entry has."""
        query, wanted = "SELECT 1 FROM entries WHERE id = ?", sorted(ids)
        return self._read(lambda db: [i for i in wanted if not db.execute(query, (i,)).fetchall()])

    def check(self) -> Damage:
        """Reads the whole archive, at most once an hour unless a query has met new damage."""
        at, found = self._checked or (0, None)
        if found and found.fault == self.fault and time.monotonic() < at + _CHECK_SECONDS:
            return found
        said = self._read(lambda db: db.execute("PRAGMA quick_check(1)").fetchone()[0])
        if said != "ok":
            self.fault = brief(said.splitlines()[-1], 200)
        runs: list[tuple[int, int]] = []

        def lost(first: int, last: int) -> None:
            if first <= last:
                runs.append((runs.pop()[0] if runs and runs[-1][1] == first - 1 else first, last))

        after, length = 0, rpc.member(self.head(), "head", "length")
        while page := self.page(after):
            for each in page:
                whole = each.is_filed() and (each.zstd is None or has_its_body(each.entry()))
                lost(after + 1, each.position - whole)
                after = each.position
        lost(after + 1, length if isinstance(length, int) else 0)
        self._checked = time.monotonic(), (found := Damage(self.fault, runs))
        return found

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

        def search(db: sqlite3.Connection) -> list[LogRow]:
            if times and not wanted.after:  # entries are nearly in order of time, but not quite
                span = "SELECT min(position), max(position) FROM entries INDEXED BY by_time"
                first, last = db.execute(f"{span} WHERE {' AND '.join(times)}", values).fetchone()
                if first is None:
                    return []
                values.update(after=first - 1, before=min(wanted.before, last + 1))
            chosen = f"SELECT position FROM {source} WHERE {' AND '.join(tests)}"
            rows = db.execute(
                "SELECT position, summary FROM entries WHERE position IN"
                f" ({chosen} ORDER BY position DESC LIMIT :last) ORDER BY position",
                values,
            )
            return [self._log_row(position, text) for position, text in rows]

        return self._read(search)

    def find(self, prefix: str) -> Stored:
        """The one entry whose id starts so."""
        found = self._stored("id >= ? AND id < ? LIMIT 2", prefix, prefix + "~")
        if len(found) == 1:
            if not (row := self._log_row(found[0].position, found[0].summary)).kind:
                raise Problem(row.why, _VERIFY)
            return found[0]
        if found:
            raise Problem(f"More than one id starts with `{brief(prefix)}`.", "Give more of it.")
        doubt = "The archive is not whole: see `status`." * bool(self.fault or self.only_salvage)
        fix = doubt or "`ecl-sidecar log` lists them."
        raise Problem(f"No id starts with `{brief(prefix)}`.", fix)

    def page(self, after: int) -> list[Stored]:
        """The next entries in the order of the chain; empty at its end."""
        return self._stored("position > ? ORDER BY position LIMIT ?", after, PAGE_ROWS)

    def head(self) -> Json | None:
        return self._read(_head)

    def ends(self) -> Ends:
        def ends(db: sqlite3.Connection) -> Ends:
            last = db.execute("SELECT max(position) FROM entries").fetchone()[0] or 0
            return Ends(_head(db), last, stored_state(db))

        return self._read(ends)

    def _log_row(self, position: int, text: str) -> LogRow:
        """An entry that cannot be read gets a row that says so, and has no kind."""
        try:
            row = msgspec.json.decode(text, type=LogRow)
        except (ValueError, RecursionError):
            self.fault = why = f"Entry {position} of the archive is damaged."
            row = LogRow(id="-", kind="", at=timestamp(0), outcome="damaged", why=why)
        row.position = position
        return row

    def _stored(self, condition: str, *values: object) -> list[Stored]:
        query = (
            "SELECT position, id, summary, body_digest, link, zstd,"
            " entries.at, kind, server, tool, outcome, read_back FROM entries"
            " LEFT JOIN bodies USING (position) LEFT JOIN subjects USING (subject)"
            f" WHERE {condition}"
        )

        def rows(db: sqlite3.Connection) -> list[Stored]:
            found, size = [], 0
            for position, name, summary, digest, link, zstd, *filed in db.execute(query, values):
                found.append(Stored(position, name, summary, digest, link, tuple(filed), zstd))
                size += len(zstd or b"")
                if size > PAGE_BYTES and len(found) > 1:
                    break
            return found

        return self._read(rows, any_copy=True)


def only_match(ids: Iterable[str], prefix: str, what: str, fix: str) -> str:
    """The one id that starts with what the operator typed."""
    found = [each for each in ids if prefix and each.startswith(prefix)]
    if len(found) != 1:
        count = "More than one" if found else "No"
        raise Problem(f"{count} {what} has the id {brief(prefix)}.", fix)
    return found[0]


def _head(db: sqlite3.Connection) -> Json | None:
    row = db.execute("SELECT signed FROM head").fetchone()
    with contextlib.suppress(orjson.JSONDecodeError):
        if row and isinstance(signed := orjson.loads(row[0]), dict):
            return signed
    return None
