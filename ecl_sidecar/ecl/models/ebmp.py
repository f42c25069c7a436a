"""EBMP-2 events and manifests."""

from typing import Annotated, Literal

from ecl_sidecar.ecl.models.common import (
    ABSENT,
    Closed,
    Count,
    Digest,
    Guard,
    Outcome,
    Payload,
    PinnedResource,
    Policy,
    Principal,
    Reason,
    Registered,
    Resource,
    Text,
    Timestamp,
    Token,
    Uri,
    distinct,
    require,
    size,
)

KINDS = {
    "request_received": "request",
    "decision_recorded": "decision",
    "authority_issued": "authority",
    "authority_consumed": "authority",
    "release_prepared": "execution",
    "execution_released": "execution",
    "execution_observed": "execution",
    "execution_terminal": "execution",
    "human_intervention": "intervention",
    "verification": "verification",
    "safe_state_transition": "state",
    "fleet_transition": "state",
    "lifecycle_transition": "lifecycle",
}
NON_RELEASE_STATES = frozenset({"denied", "held", "challenged", "expired_before_release"})
UNCERTAIN_STATES = frozenset({"partially_succeeded", "timed_out", "cancelled", "unknown"})
TERMINAL_STATES = (
    NON_RELEASE_STATES | UNCERTAIN_STATES | {"succeeded", "failed", "rolled_back", "compensated"}
)
_EXECUTION_STATES = TERMINAL_STATES | {"not_started", "prepared", "released", "running"}


class Body(Closed, tag_field="kind", tag=str.lower):
    """The `event` member. Its `kind` is the name of the class."""


class Request(Body):
    request: Resource


class Decision(Body):
    decision: Resource
    outcome: Outcome
    policy: Policy
    reasons: Annotated[list[Reason], size(0, 64)] = ABSENT


class Authority(Body):
    authorization_id: Uri
    state: Literal["issued", "active", "consumed", "revoked", "expired", "superseded"]
    authority: Resource = ABSENT
    use_count: Count = ABSENT


class Execution(Body):
    action_id: Uri
    attempt_id: Uri
    state: str
    decision: Resource = ABSENT
    authority: Resource = ABSENT
    target: Resource = ABSENT
    operation: Token = ABSENT
    parameters_digest: Digest = ABSENT
    result: Resource = ABSENT
    side_effects: Annotated[list[Resource], size(0, 1024)] = ABSENT
    residual_state: Annotated[str, size(0, 4096)] = ABSENT
    release_guard_ms: Guard = ABSENT

    def __post_init__(self) -> None:
        require(self.state in _EXECUTION_STATES, "Not an execution state")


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


class State(Body):
    scope: Uri
    prior_state: Registered
    new_state: Registered
    trigger: Reason
    frontiers: Annotated[dict[str, Count], size(0, 64)] = ABSENT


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
    policy: Policy
    prior_digest: Digest
    derived_artifact: Resource = ABSENT
    redaction_manifest: Resource = ABSENT
    destruction_proof: Resource = ABSENT


class Digits(Text, form=r"0|[1-9]\d*", most=64): ...


class Ticks(Closed):
    clock_id: Uri
    ticks: Digits
    unit: Literal["nanosecond", "microsecond", "millisecond"]


class Evidence(Payload, kw_only=True):
    protocol: Literal["EBMP-2"]
    object_id: Uri
    producer: Principal
    observed_at: Timestamp
    monotonic_observation: Ticks = ABSENT


class Event(Evidence):
    object_type: Literal["event_record"]
    event_type: str
    event: (
        Request | Decision | Authority | Execution | Intervention | Verification | State | Lifecycle
    )

    def __post_init__(self) -> None:
        require(self.event_type in KINDS, "Not an event type")
        guarded = isinstance(self.event, Execution) and self.event.release_guard_ms is not ABSENT
        require(
            guarded == (self.event_type == "execution_released"),
            "A release, and no other event, has `release_guard_ms`",
        )


Identifiers = Annotated[list[Uri], size(0, 1_000_000)]


class Closure(Closed):
    status: Literal["complete", "incomplete", "indeterminate"]
    terminal_action_ids: Identifiers
    open_action_ids: Identifiers
    unresolved_predecessor_ids: Identifiers

    def __post_init__(self) -> None:
        distinct(self.terminal_action_ids, self.open_action_ids, self.unresolved_predecessor_ids)


class Manifest(Evidence):
    object_type: Literal["bundle_manifest"]
    bundle_profile: Registered
    records: Annotated[list[Resource], size(1, 1_000_000)]
    closure: Closure
    registry_snapshot: Resource = ABSENT
    trust_bundle: Resource = ABSENT


BY_TYPE: dict[str, type[Payload]] = {"event_record": Event, "bundle_manifest": Manifest}
