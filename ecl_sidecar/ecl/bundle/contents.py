"""What a bundle holds, as far as the stages have established it."""

from dataclasses import dataclass, field

from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.findings import Finding
from ecl_sidecar.ecl.report import Dependency
from ecl_sidecar.ecl.signing import Signed
from ecl_sidecar.ecl.trust import Key


@dataclass(slots=True, eq=False)
class Held:
    """One envelope of the bundle."""

    envelope: Json
    signed: Signed
    is_observation: bool
    keys: list[Key] = field(default_factory=list)
    """Every key that signed it. Empty until it is known to be historically valid."""


@dataclass(slots=True)
class History:
    """One request, with its response and the authority and execution events of its attempt."""

    request: Signed
    response: Signed | None = None
    events: list[Json] = field(default_factory=list)

    def of_type(self, event_type: str) -> list[Json]:
        return [record for record in self.events if record["event_type"] == event_type]

    def in_state(self, state: str) -> list[Json]:
        return [record for record in self.events if record["event"]["state"] == state]


@dataclass(slots=True)
class Contents:
    held: list[Held] = field(default_factory=list)
    by_id: dict[str, Held] = field(default_factory=dict)
    """Empty until every object is known to satisfy its schema and its own rules."""
    histories: dict[str, History] = field(default_factory=dict)
    """By the identifier of the request."""
    dependencies: list[Dependency] = field(default_factory=list)
    distrusted_now: list[Finding] = field(default_factory=list)

    def absent_predecessors(self, payload: Json) -> list[str]:
        listed = payload["workflow"]["causal_predecessors"]
        return [one["id"] for one in listed if one["id"] not in self.by_id]
