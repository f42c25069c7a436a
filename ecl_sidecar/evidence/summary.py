"""The line that the log keeps of an exchange or a control change: ids and outcomes, no bodies."""

from typing import Annotated

import msgspec

from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.timestamps import instant, timestamp
from ecl_sidecar.evidence.journal import new_id
from ecl_sidecar.evidence.state import Changes

Time = Annotated[str, msgspec.Meta(pattern=r"^[0-9-]{10}T[0-9:]{8}\.[0-9]{6}Z\Z")]


class Summary(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """One entry of the chain, less its body. `kind` is `call` or `control`."""

    id: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-z-]{1,64}\Z")]
    kind: str
    at: Time
    server: str | None = None
    method: str | None = None
    outcome: str
    why: str = ""
    tool: str | None = None
    code: int | None = None
    ms: int | None = None
    by: str | None = None
    connection: str | None = None
    related: str | None = None
    read_back: str | None = None
    recovered: bool = False
    sets: Changes = {}
    previous_head: Json | None = None

    def __post_init__(self) -> None:
        instant(self.at)

    @property
    def subject(self) -> tuple[str, ...]:
        """What the archive files it under, so that a filter need not read every entry."""
        return self.kind, self.server or "", self.tool or "", self.outcome, self.read_back or ""


class LogRow(Summary, kw_only=True):
    """A summary as `log` lists it."""

    position: int = 0
    needs_a_look: bool = False


read_summary = msgspec.json.Decoder(Summary).decode
"""Raises ValueError."""


def control_summary(outcome: str, why: str, at: int) -> Summary:
    return Summary(id=new_id(), kind="control", at=timestamp(at), outcome=outcome, why=why)
