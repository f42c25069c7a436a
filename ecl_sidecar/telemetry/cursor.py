"""How far the export has come. The archive is its queue, so this is all that it stores."""

from typing import Literal

import msgspec

from ecl_sidecar.evidence.queries import Queries
from ecl_sidecar.files import replace_file

_FILE_NAME = "telemetry-cursor.json"


class Cursor(msgspec.Struct, frozen=True):
    """The last entry that was delivered."""

    format: Literal[1] = 1
    position: int = 0
    link: str = ""
    problem: str | None = None
    """Why the next ones are not."""
    lost: str | None = None
    """The last time that records could never be delivered, and why."""


def read_cursor(queries: Queries) -> Cursor:
    """One that is damaged, or that the chain does not pass through, starts again. That is safe."""
    try:
        cursor = msgspec.json.decode(queries.path.with_name(_FILE_NAME).read_bytes(), type=Cursor)
    except (FileNotFoundError, msgspec.DecodeError):
        return Cursor()
    return (
        cursor if not cursor.position or queries.holds(cursor.position, cursor.link) else Cursor()
    )


def write_cursor(queries: Queries, cursor: Cursor) -> None:
    replace_file(queries.path.with_name(_FILE_NAME), msgspec.json.encode(cursor), 0o600)
