"""ECL timestamps. An instant is an integer count of nanoseconds since 1970, in UTC."""

import time
from datetime import datetime
from functools import lru_cache

MILLISECOND = 1_000_000
SECOND = 1_000_000_000


@lru_cache(maxsize=64)
def _second_text(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))


@lru_cache(maxsize=64)
def _second_of(text: str) -> int:
    return int(datetime.fromisoformat(text + "Z").timestamp())


def timestamp(at: int) -> str:
    """RFC 3339 in UTC, to the microsecond."""
    second, rest = divmod(at, SECOND)
    return f"{_second_text(second)}.{rest // 1000:06}Z"


@lru_cache(maxsize=256)
def instant(text: str) -> int:
    """The instant of a timestamp of the ECL form. Raises ValueError if the date does not exist."""
    return _second_of(text[:19]) * SECOND + int(text[20:-1].ljust(9, "0"))
