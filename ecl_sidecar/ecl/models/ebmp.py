"""EBMP-2 events and manifests."""

from typing import Annotated, Generic, Literal, TypeGuard, TypeVar, get_args

from msgspec import UNSET

from ecl_sidecar.ecl.models.common import (
    Count,
    Digest,
    Digits,
    Guard,
    Maybe,
    Model,
    Outcome,
    Payload,
    PinnedResource,
    PolicyReference,
    Principal,
    Reason,
    Registered,
    Resource,
    Timestamp,
    Token,
    Uri,
    distinct,
    require,
    size,
)

EventType = Literal[
    "request_received",
    "decision_recorded",
    "authority_issued",
    "authority_consumed",
    "release_prepared",
    "execution_released",
    "execution_observed",
    "execution_terminal",
    "human_intervention",
    "verification",
    "safe_state_transition",
    "fleet_transition",
    "lifecycle_transition",
]
NonReleaseState = Literal["denied", "held", "challenged", "expired_before_release"]
UnknownState = Literal["partially_succeeded", "timed_out", "cancelled", "unknown"]
TerminalState = Literal[
    NonReleaseState, UnknownState, "succeeded", "failed", "rolled_back", "compensated"
]
ExecutionState = Literal[TerminalState, "not_started", "prepared", "released", "running"]
NON_RELEASE_STATES: frozenset[str] = frozenset(get_args(NonReleaseState))


class Body(Model, tag_field="kind", tag=str.lower):
    """The `event` member. Its `kind` is the name of the class, unless a tag is given."""


class RequestReceived(Body, tag="request"):
    request: Resource


class DecisionRecorded(Body, tag="decision"):
    decision: Resource
    outcome: Outcome
    policy: PolicyReference
    reasons: Maybe[Annotated[list[Reason], size(0, 64)]] = UNSET


class Authority(Body):
    authorization_id: Uri
    state: Literal["issued", "active", "consumed", "revoked", "expired", "superseded"]
    authority: Maybe[Resource] = UNSET
    use_count: Maybe[Count] = UNSET


class Execution(Body):
    action_id: Uri
    attempt_id: Uri
    state: ExecutionState
    decision: Maybe[Resource] = UNSET
    authority: Maybe[Resource] = UNSET
    target: Maybe[Resource] = UNSET
    operation: Maybe[Token] = UNSET
    parameters_digest: Maybe[Digest] = UNSET
    result: Maybe[Resource] = UNSET
    side_effects: Maybe[Annotated[list[Resource], size(0, 1024)]] = UNSET
    residual_state: Maybe[Annotated[str, size(0, 4096)]] = UNSET
    release_guard_ms: Maybe[Guard] = UNSET


class Intervention(Body):
    intervention_id: Uri
    actor: Principal
    operation: Literal["approve", "reject", "cancel", "quarantine", "halt", "release", "override"]
    target_id: Uri
    authority: Resource
    issued_at: Timestamp
    expires_at: Timestamp
    reason: Reason


class Verification(Body):
    verifier: Principal
    subject: Resource
    decision: Literal["pass", "fail", "indeterminate"]
    rules: Annotated[list[Registered], size(1, 4096)]
    findings: Annotated[list[Reason], size(0, 4096)]
    registry_snapshot: PinnedResource
    evidence_boundary: Annotated[str, size(1, 4096)]

    def __post_init__(self) -> None:
        distinct(self.rules)


class StateChange(Body, tag="state"):
    scope: Uri
    prior_state: Registered
    new_state: Registered
    trigger: Reason
    frontiers: Maybe[Annotated[dict[str, Count], size(0, 64)]] = UNSET


class Lifecycle(Body):
    subject: Resource
    operation: Literal[
        "seal",
        "verify",
        "verification_fail",
        "retain",
        "export",
        "redact",
        "supersede",
        "revoke",
        "legal_hold",
        "release_hold",
        "destroy",
    ]
    policy: PolicyReference
    prior_digest: Digest
    derived_artifact: Maybe[Resource] = UNSET
    redaction_manifest: Maybe[Resource] = UNSET
    destruction_proof: Maybe[Resource] = UNSET


class Ticks(Model):
    clock_id: Uri
    ticks: Digits
    unit: Literal["nanosecond", "microsecond", "millisecond"]


class Evidence(Payload, kw_only=True):
    protocol: Literal["EBMP-2"]
    object_type: str
    object_id: Uri
    producer: Principal
    observed_at: Timestamp
    monotonic_observation: Maybe[Ticks] = UNSET

    def heading(self) -> tuple[str, str, Principal, str]:
        return self.object_type, self.object_id, self.producer, self.observed_at


AnyBody = (
    RequestReceived
    | DecisionRecorded
    | Authority
    | Execution
    | Intervention
    | Verification
    | StateChange
    | Lifecycle
)
B = TypeVar("B", bound=AnyBody, covariant=True)


class Event(Evidence, Generic[B], kw_only=True):
    """An event record, generic in its body."""

    object_type: Literal["event_record"]
    event_type: EventType
    event: B

    def __post_init__(self) -> None:
        guarded = isinstance(self.event, Execution) and self.event.release_guard_ms is not UNSET
        require(
            guarded == (self.event_type == "execution_released"),
            "A release, and no other event, has `release_guard_ms`",
        )


AnyEvent = Event[AnyBody]
Identifiers = Annotated[list[Uri], size(0, 1_000_000)]


def is_event(payload: object, body: type[B]) -> TypeGuard[Event[B]]:
    return isinstance(payload, Event) and isinstance(payload.event, body)


class Closure(Model):
    status: Literal["complete", "incomplete", "indeterminate"]
    terminal_action_ids: Identifiers
    open_action_ids: Identifiers
    unresolved_predecessor_ids: Identifiers

    def __post_init__(self) -> None:
        distinct(self.terminal_action_ids, self.open_action_ids, self.unresolved_predecessor_ids)


class Manifest(Evidence, kw_only=True):
    object_type: Literal["bundle_manifest"]
    bundle_profile: Registered
    records: Annotated[list[Resource], size(1, 1_000_000)]
    closure: Closure
    registry_snapshot: Maybe[Resource] = UNSET
    trust_bundle: Maybe[Resource] = UNSET


BY_TYPE: dict[str, type[Payload]] = {"event_record": Event, "bundle_manifest": Manifest}
