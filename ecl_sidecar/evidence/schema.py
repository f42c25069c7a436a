"""The archive's tables, and the statements that its writer and its readers share."""

import sqlite3

import msgspec

from ecl_sidecar.ecl.canonical import Json, verbatim
from ecl_sidecar.errors import Problem
from ecl_sidecar.evidence.state import Changes, ControlState

FORMAT = 1
FILE_NAME = "archive.sqlite"

TABLES = f"""
BEGIN;
CREATE TABLE entries (
    position INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    summary TEXT NOT NULL,
    body_digest BLOB NOT NULL,
    link BLOB NOT NULL,
    at TEXT NOT NULL,
    subject INTEGER NOT NULL
) STRICT;
CREATE INDEX by_time ON entries (at);
CREATE INDEX by_subject ON entries (subject);
CREATE TABLE subjects (
    subject INTEGER PRIMARY KEY,
    kind TEXT, server TEXT, tool TEXT, outcome TEXT, read_back TEXT,
    UNIQUE (kind, server, tool, outcome, read_back)
) STRICT;
CREATE TABLE bodies (position INTEGER PRIMARY KEY, prunable_at TEXT, zstd BLOB NOT NULL) STRICT;
CREATE INDEX by_age ON bodies (prunable_at) WHERE prunable_at NOT NULL;
CREATE TABLE head (only INTEGER PRIMARY KEY CHECK (only = 1), signed TEXT NOT NULL) STRICT;
CREATE TABLE state (name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID, STRICT;
PRAGMA user_version = {FORMAT};
COMMIT;
"""

_DAMAGE = (
    sqlite3.SQLITE_CORRUPT,
    sqlite3.SQLITE_NOTADB,
    sqlite3.SQLITE_ERROR,  # such as a table that is gone
    sqlite3.SQLITE_CONSTRAINT,
)


def is_damage(error: sqlite3.Error) -> bool:
    """Whether the file's content is at fault, and not its disk or a lock."""
    return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF in _DAMAGE


def stored_format(db: sqlite3.Connection) -> int:
    """0 for a file that has no tables yet."""
    if (version := db.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
        raise Problem("The archive is from a later release.", "Upgrade ecl-sidecar.")
    return int(version)


def stored_state(db: sqlite3.Connection, condition: str = "1") -> dict[str, Json]:
    try:
        rows = db.execute(f"SELECT name, value FROM state WHERE {condition}").fetchall()
        state = {name: msgspec.json.decode(value, type=Json) for name, value in rows}
        ControlState().apply(dict(state))
    except (ValueError, RecursionError):
        raise sqlite3.DatabaseError("its halts and approvals cannot be read") from None
    return state


def apply_changes(db: sqlite3.Connection, changes: Changes) -> None:
    for name, value in changes.items():
        db.execute("DELETE FROM state WHERE name = ?", (name,))
        if value is not None:
            db.execute("INSERT INTO state VALUES (?, ?)", (name, verbatim(value).decode()))


def subject_number(db: sqlite3.Connection, subject: tuple[str, ...]) -> int | None:
    columns = "(kind, server, tool, outcome, read_back)"
    query = f"SELECT subject FROM subjects WHERE {columns} = (?, ?, ?, ?, ?)"
    if known := db.execute(query, subject).fetchall():
        return int(known[0][0])
    return db.execute(f"INSERT INTO subjects {columns} VALUES (?, ?, ?, ?, ?)", subject).lastrowid
