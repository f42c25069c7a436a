"""The objects of a bundle, as the stages of verification pass them on."""

from dataclasses import dataclass, field

from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.findings import Finding
from ecl_sidecar.ecl.models.common import Payload
from ecl_sidecar.ecl.models.dcmp import DecisionRequest, DecisionResponse
from ecl_sidecar.ecl.models.ebmp import Authority, Event, EventType, Execution, is_event
from ecl_sidecar.ecl.models.integrity import Envelope
from ecl_sidecar.ecl.report import Dependency
from ecl_sidecar.ecl.signing import Signed
from ecl_sidecar.ecl.trust import Key


@dataclass(slots=True, eq=False)
class BundleObject:
    """One signed object of a bundle, with its envelope."""

    received: Json
    envelope: Envelope
    signed: Signed[Payload]
    is_observation: bool
    keys: list[Key] = field(default_factory=list)
    """Every key that signed it. Empty until it is known to be historically valid."""
    attested: dict[str, int] = field(default_factory=dict)
    """The trusted time of each signature that has one, by the identifier of its key."""

    @property
    def has_trusted_time(self) -> bool:
        return len(self.attested) == len(self.signed.signatures)


@dataclass(slots=True)
class AttemptHistory:
    """One request, with its response and the authority and execution events of its attempt."""

    request: Signed[DecisionRequest]
    response: Signed[DecisionResponse] | None = None
    events: list[Event[Authority | Execution]] = field(default_factory=list)

    def executions(self, event_type: EventType) -> list[Event[Execution]]:
        return [
            one for one in self.events if is_event(one, Execution) and one.event_type == event_type
        ]

    def reached(self, state: str) -> bool:
        return any(record.event.state == state for record in self.events)


@dataclass(slots=True)
class BundleContents:
    """The objects of a bundle, and what the stages have found out about them so far."""

    objects: list[BundleObject] = field(default_factory=list)
    by_id: dict[str, BundleObject] = field(default_factory=dict)
    """Empty until every object is known to satisfy its schema and its own rules."""
    histories: dict[str, AttemptHistory] = field(default_factory=dict)
    """By the identifier of the request."""
    dependencies: list[Dependency] = field(default_factory=list)
    distrusted_now: list[Finding] = field(default_factory=list)

    def absent_predecessors(self, payload: Payload) -> list[str]:
        listed = payload.workflow.causal_predecessors
        return [one.id for one in listed if one.id not in self.by_id]


def continued_ids(payload: Payload) -> tuple[str, ...]:
    """The request, challenge and approval that a continuation names."""
    link = isinstance(payload, DecisionRequest) and payload.continues
    return (link.request_id, link.response_id, link.approval_id) if link else ()
