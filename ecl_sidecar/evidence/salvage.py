"""Copying what can still be read out of a damaged archive.

SQLite gives up on all that lies below a bad page, which for the first page is everything. So this
reads each leaf page by itself (SQLite's "Database File Format", sections 1.6, 2.1 and 4.1). It
vouches for nothing: the chain's digests show whether a row is whole.
"""

import contextlib
import functools
import hashlib
import os
import sqlite3
import struct
from collections.abc import Iterator
from pathlib import Path

import msgspec
import zstandard

from ecl_sidecar.evidence import schema
from ecl_sidecar.evidence.chain import START, is_prunable, next_link
from ecl_sidecar.evidence.entries import Damaged, History
from ecl_sidecar.evidence.state import pruned_before
from ecl_sidecar.evidence.summary import read_summary

PAGE, _TABLE_LEAF = 4096, 13
_WAL_HEADER, _FRAME_HEADER = 32, 24
_FIXED_SIZES = (0, 1, 2, 3, 4, 6, 8, 8, 0, 0)
_UNREADABLE = (ValueError, LookupError, RecursionError, struct.error, zstandard.ZstdError, Damaged)


def salvage(path: Path) -> sqlite3.Connection:
    """An archive in a temporary file, with the rows that were found. The original is only read."""
    db = sqlite3.connect("", check_same_thread=False)
    db.executescript(schema.TABLES + "CREATE TABLE found (position INTEGER PRIMARY KEY, a, b, c);")
    for position, columns in _rows(_Pages(path)):
        match columns:
            case [None, str(), str(summary), bytes(digest), bytes(link), str(), None]:
                row = position, summary, digest, link
                db.execute("INSERT OR IGNORE INTO found VALUES (?, ?, ?, ?)", row)
            case [None, str() | None as at, bytes(zstd)]:
                db.execute("INSERT OR IGNORE INTO bodies VALUES (?, ?, ?)", (position, at, zstd))
            case [None, str(head)]:
                db.execute("INSERT OR IGNORE INTO head VALUES (1, ?)", (head,))
    link = START
    query = "SELECT position FROM found UNION SELECT position FROM bodies ORDER BY 1"
    for (position,) in db.execute(query):
        with contextlib.suppress(*_UNREADABLE, sqlite3.IntegrityError):
            link = _enter(db, position, link)
    before = pruned_before(schema.stored_state(db))
    query = "SELECT position, summary FROM entries LEFT JOIN bodies USING (position)"
    for position, text in db.execute(f"{query} WHERE zstd ISNULL").fetchall():
        each = read_summary(text)
        if each.at >= before or not is_prunable(each.kind, each.outcome):  # lost, not pruned
            db.execute("INSERT INTO bodies VALUES (?, NULL, x'')", (position,))
    db.commit()
    return db


def _enter(db: sqlite3.Connection, position: int, previous: bytes) -> bytes:
    """Returns its link. A call whose entry is lost gets it again from its body."""
    row = db.execute("SELECT a, b, c FROM found WHERE position = ?", (position,)).fetchone()
    if row is None:
        [zstd] = db.execute("SELECT zstd FROM bodies WHERE position = ?", (position,)).fetchone()
        body = zstandard.decompress(zstd)
        name = msgspec.json.decode(body.partition(b"\n")[0], type=dict)["exchange"]
        made = msgspec.json.encode(History.of(name, body).note.summary(name))
        digest = hashlib.sha256(body).digest()
        row = made.decode(), digest, next_link(previous, made, digest)
    text, digest, link = row
    summary = read_summary(text)
    subject = schema.subject_number(db, summary.subject)
    values = position, summary.id, text, digest, link, summary.at, subject
    db.execute("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?, ?)", values)
    schema.apply_changes(db, summary.sets)
    return bytes(link)


@functools.cache
def _opened(path: Path, inode: int) -> int:
    """Never closed, since that would drop the locks which this process's SQLite holds on it."""
    return os.open(path, os.O_RDONLY)


class _Pages:
    """The archive's pages, each as of the last commit in its write-ahead log."""

    def __init__(self, path: Path) -> None:
        self.count, self._file, self._wal = 0, -1, b""
        self._frames: dict[int, int] = {}
        with contextlib.suppress(FileNotFoundError):
            self._file = _opened(path, path.stat().st_ino)
            self.count = os.fstat(self._file).st_size // PAGE
        with contextlib.suppress(FileNotFoundError):
            self._wal = Path(f"{path}-wal").read_bytes()
        uncommitted = {}
        for at in range(_WAL_HEADER, len(self._wal) - PAGE, _FRAME_HEADER + PAGE):
            if self._wal[at + 8 : at + 16] == self._wal[16:24]:  # the salt of this log
                number, count = struct.unpack_from(">II", self._wal, at)
                uncommitted[number] = at + _FRAME_HEADER
                if count:
                    self.count, self._frames, uncommitted = count, self._frames | uncommitted, {}

    def read(self, number: int) -> bytes:
        """Zeros stand for a page that the disk cannot give."""
        page = b""
        if at := self._frames.get(number):
            page = self._wal[at : at + PAGE]
        else:
            with contextlib.suppress(OSError):
                page = os.pread(self._file, PAGE, (number - 1) * PAGE)
        return page.ljust(PAGE, b"\0")


def _rows(pages: _Pages) -> Iterator[tuple[int, list[str | bytes | None]]]:
    """The row id and the columns of every row of every table. A number is given as None."""
    for number in range(2, pages.count + 1):
        if (page := pages.read(number))[0] == _TABLE_LEAF:
            for cell in range(int.from_bytes(page[3:5])):
                with contextlib.suppress(*_UNREADABLE):
                    size, at = _varint(page, *struct.unpack_from(">H", page, 8 + 2 * cell))
                    row_id, at = _varint(page, at)
                    yield row_id, _columns(_payload(pages, page, at, size))


def _payload(pages: _Pages, page: bytes, at: int, size: int) -> bytes:
    most, least = PAGE - 35, (PAGE - 12) * 32 // 255 - 23
    if size <= most:
        return page[at : at + size]
    local = least + (size - least) % (PAGE - 4)
    end = at + (local if local <= most else least)
    data, following, seen = bytearray(page[at:end]), int.from_bytes(page[end : end + 4]), {0}
    while len(data) < size and following not in seen:
        seen.add(following)
        page = pages.read(following)
        data += page[4:]
        following = int.from_bytes(page[:4])
    return bytes(data[:size])


def _columns(record: bytes) -> list[str | bytes | None]:
    columns: list[str | bytes | None] = []
    start, at = _varint(record, 0)
    header_end = start
    while at < header_end:
        kind, at = _varint(record, at)
        size = (kind - 12) // 2 if kind >= 12 else _FIXED_SIZES[kind]
        value, start = record[start : start + size], start + size
        columns.append(None if kind < 12 else value.decode() if kind % 2 else value)
    return columns


def _varint(data: bytes, start: int) -> tuple[int, int]:
    """Its value and its end. No number in an archive needs the ninth byte."""
    value = 0
    for at in range(start, start + 8):
        value = value << 7 | data[at] & 127
        if data[at] < 128:
            return value, at + 1
    raise ValueError("the number is too long")
