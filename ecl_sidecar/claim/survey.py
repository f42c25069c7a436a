"""What a review learned of a server."""

import msgspec

from ecl_sidecar.claim.lock import Era


class Survey(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    era: Era
    name: str
    version: str
    instructions: str | None = None
    features: tuple[str, ...] = ()
    tools: dict[str, str]
    """Each definition in its RFC 8785 form."""
    listed: dict[str, str] = {}
    """And with the server's own order and digits."""


class Failure(msgspec.Struct, frozen=True, tag=True):
    cause: str
    fix: str
    detail: str
