"""The values of registered extensions."""

from typing import Annotated, Literal

from msgspec import Meta, field, structs

from ecl_sidecar.ecl.models.common import (
    ABSENT,
    Amount,
    Closed,
    Digest,
    Label,
    Outcome,
    PinnedResource,
    Registered,
    Resource,
    Text,
    Timestamp,
    Token,
    ToolName,
    Uri,
    distinct,
    require,
    size,
)

McpRevision = Literal["2026-07-28"]


class OutcomeReason(Closed):
    code: Registered


class ApprovalRecord(Closed):
    presented: PinnedResource
    presented_at: Timestamp
    minimum_review_seconds: Annotated[int, Meta(ge=0, le=86_400)]


class ControlChange(Closed):
    control: Uri
    change: Literal["disable", "bypass", "auto_approve", "modify", "restore"]
    change_digest: Digest
    requested_by: Uri
    approved_by: Annotated[list[Uri], size(1, 16)]
    effective_at: Timestamp
    expires_at: Timestamp = ABSENT

    def __post_init__(self) -> None:
        distinct(self.approved_by)


class VersionedResource(PinnedResource, kw_only=True):
    version: Token


class RuntimeConfiguration(Closed):
    configuration: VersionedResource


class BudgetResult(Closed):
    budget_id: Uri
    outcome: Literal["authorized", "exhausted", "denied"]
    remaining: Amount = ABSENT
    unit: Registered = ABSENT


class WitnessResult(Closed):
    outcome: Literal[
        "satisfied",
        "required_before_release",
        "unsatisfied",
        "stale",
        "contradictory",
        "unavailable",
    ]
    reference: Resource
    source: Uri = ABSENT
    observed_at: Timestamp = ABSENT

    def __post_init__(self) -> None:
        require(self.reference.digest or self.outcome != "satisfied", "The witness has no digest")


class QuorumResult(Closed):
    rule: Uri
    outcome: Literal["met", "not_met"]
    checkers: Annotated[list[Uri], size(1, 64)] = ABSENT

    def __post_init__(self) -> None:
        distinct(self.checkers)


class CommitObligation(Closed):
    commit_mode: Registered
    deadline: Timestamp = ABSENT


class Coupling(Closed):
    witness_requirement: Uri = ABSENT
    witness_reference: PinnedResource = ABSENT
    capability_manifest: PinnedResource = ABSENT
    budget_class: Uri = ABSENT
    quorum_rule: Uri = ABSENT
    budget_result: BudgetResult = ABSENT
    witness_result: WitnessResult = ABSENT
    quorum_result: QuorumResult = ABSENT
    commit_obligation: CommitObligation = ABSENT
    blocker_reason: Registered = ABSENT

    def __post_init__(self) -> None:
        require(any(structs.astuple(self)), "The object is empty")


class Input(Closed):
    input: Uri
    input_class: Literal["verifiable", "actor_supplied", "judgment"] = field(name="class")
    required: bool
    status: Literal["available", "unavailable", "late", "malformed"]
    effect: Literal["supports", "restricts", "none"]
    source: Uri
    reference: Resource = ABSENT
    derived_from: Annotated[list[Uri], size(0, 64)] = ABSENT
    obtained_at: Timestamp = ABSENT
    value_at: Timestamp = ABSENT

    def __post_init__(self) -> None:
        distinct(self.derived_from)
        if self.status == "available":
            require(self.reference and self.reference.digest, "An available input has no digest")


class DecisionBasis(Closed):
    register: PinnedResource
    inputs: Annotated[list[Input], size(0, 64)]
    verifiable_only_outcome: Outcome = ABSENT
    received_at: Timestamp = ABSENT


class ReviewedTool(Closed):
    """What a mapping and the binding of a call both name."""

    mapping_id: Uri
    server_id: Uri
    server_name: Label
    server_version: Label
    tool: ToolName
    tool_definition_digest: Digest


class McpBinding(ReviewedTool):
    mcp_revision: McpRevision
    method: Literal["tools/call", "tasks/update"]
    params_digest: Digest
    input_responses_digest: Digest = ABSENT
    request_state_digest: Digest = ABSENT
    response_digest: Digest = ABSENT
    forward_completed_at: Timestamp = ABSENT
    released_after_valid_until: bool = ABSENT
    recovered_at: Timestamp = ABSENT


class Sha256Value(Text, form="[0-9a-f]{64}", most=64): ...


class Sha256(Closed):
    algorithm: Literal["ecl.digest.sha-256.v1"]
    value: Sha256Value


class Proof(Closed):
    kind: Uri
    reference: Uri
    digest: Sha256
    issuer: Uri
    obtained_at: Timestamp


class DischargeEntry(Closed):
    obligation_id: Uri
    type: Registered
    result: Literal["satisfied"]
    proof: Proof
    checked_at: Timestamp
    fresh_until: Timestamp = ABSENT


class Discharge(Closed):
    obligations: Annotated[list[DischargeEntry], size(1, 256)]
