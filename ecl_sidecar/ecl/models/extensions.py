"""The values of registered extensions."""

from typing import Annotated, Literal

from msgspec import UNSET, Meta, field, structs

from ecl_sidecar.ecl.models.common import (
    SHA256,
    Amount,
    Digest,
    Label,
    Maybe,
    Model,
    Outcome,
    PinnedResource,
    Registered,
    Resource,
    Timestamp,
    Token,
    ToolName,
    Uri,
    distinct,
    require,
    size,
)

McpRevision = Literal["2026-07-28"]


class OutcomeReason(Model):
    code: Registered


class ApprovalRecord(Model):
    presented: PinnedResource
    presented_at: Timestamp
    minimum_review_seconds: Annotated[int, Meta(ge=0, le=86_400)]


class ControlChange(Model):
    control: Uri
    change: Literal["disable", "bypass", "auto_approve", "modify", "restore"]
    change_digest: Digest
    requested_by: Uri
    approved_by: Annotated[list[Uri], size(1, 16)]
    effective_at: Timestamp
    expires_at: Maybe[Timestamp] = UNSET

    def __post_init__(self) -> None:
        distinct(self.approved_by)


class VersionedResource(PinnedResource, kw_only=True):
    version: Token = field()


class RuntimeConfiguration(Model):
    configuration: VersionedResource


class BudgetResult(Model):
    budget_id: Uri
    outcome: Literal["authorized", "exhausted", "denied"]
    remaining: Maybe[Amount] = UNSET
    unit: Maybe[Registered] = UNSET


class WitnessResult(Model):
    outcome: Literal[
        "satisfied",
        "required_before_release",
        "unsatisfied",
        "stale",
        "contradictory",
        "unavailable",
    ]
    reference: Resource
    source: Maybe[Uri] = UNSET
    observed_at: Maybe[Timestamp] = UNSET

    def __post_init__(self) -> None:
        require(self.reference.digest or self.outcome != "satisfied", "The witness has no digest")


class QuorumResult(Model):
    rule: Uri
    outcome: Literal["met", "not_met"]
    checkers: Maybe[Annotated[list[Uri], size(1, 64)]] = UNSET

    def __post_init__(self) -> None:
        distinct(self.checkers)


class CommitObligation(Model):
    commit_mode: Registered
    deadline: Maybe[Timestamp] = UNSET


class Coupling(Model):
    witness_requirement: Maybe[Uri] = UNSET
    witness_reference: Maybe[PinnedResource] = UNSET
    capability_manifest: Maybe[PinnedResource] = UNSET
    budget_class: Maybe[Uri] = UNSET
    quorum_rule: Maybe[Uri] = UNSET
    budget_result: Maybe[BudgetResult] = UNSET
    witness_result: Maybe[WitnessResult] = UNSET
    quorum_result: Maybe[QuorumResult] = UNSET
    commit_obligation: Maybe[CommitObligation] = UNSET
    blocker_reason: Maybe[Registered] = UNSET

    def __post_init__(self) -> None:
        require(any(structs.astuple(self)), "The object is empty")


class Input(Model):
    input: Uri
    input_class: Literal["verifiable", "actor_supplied", "judgment"] = field(name="class")
    required: bool
    status: Literal["available", "unavailable", "late", "malformed"]
    effect: Literal["supports", "restricts", "none"]
    source: Uri
    reference: Maybe[Resource] = UNSET
    derived_from: Maybe[Annotated[list[Uri], size(0, 64)]] = UNSET
    obtained_at: Maybe[Timestamp] = UNSET
    value_at: Maybe[Timestamp] = UNSET

    def __post_init__(self) -> None:
        if self.derived_from:
            distinct(self.derived_from)
        if self.status == "available" and not (self.reference and self.reference.digest):
            raise ValueError("An available input has no digest")


class DecisionBasis(Model):
    register: PinnedResource
    inputs: Annotated[list[Input], size(0, 64)]
    verifiable_only_outcome: Maybe[Outcome] = UNSET
    received_at: Maybe[Timestamp] = UNSET


class ReviewedTool(Model):
    """What a mapping and the binding of a call both name."""

    mapping_id: Uri
    server_id: Uri
    server_name: Label
    server_version: Label
    tool: ToolName
    tool_definition_digest: Digest

    def reviewed(self) -> tuple[str, str, str, str, str, Digest]:
        """These members in order, to compare a binding with its mapping or build one from it."""
        server = self.server_id, self.server_name, self.server_version
        return self.mapping_id, *server, self.tool, self.tool_definition_digest


class CallBinding(ReviewedTool):
    """What ties a decision request to one call. A terminal event adds what came of the call."""

    mcp_revision: McpRevision
    method: str
    params_digest: Digest
    input_responses_digest: Maybe[Digest] = UNSET
    request_state_digest: Maybe[Digest] = UNSET
    response_digest: Maybe[Digest] = UNSET
    forward_completed_at: Maybe[Timestamp] = UNSET
    released_after_valid_until: Maybe[bool] = UNSET
    recovered_at: Maybe[Timestamp] = UNSET


class McpBinding(CallBinding):
    """The registered binding, which knows only two methods."""

    method: Literal["tools/call", "tasks/update"]


class UnaskedBinding(Model):
    """Names a call that was refused before any decision was asked for."""

    text_digest: Digest
    params_digest: Maybe[Digest] = UNSET
    call_digest: Maybe[Digest] = UNSET


class Proof(Model):
    kind: Uri
    reference: Uri
    digest: Digest
    issuer: Uri
    obtained_at: Timestamp

    def __post_init__(self) -> None:
        require((self.digest.algorithm, len(self.digest.value)) == (SHA256, 64), "Not SHA-256")


class DischargeEntry(Model):
    obligation_id: Uri
    type: Registered
    result: Literal["satisfied"]
    proof: Proof
    checked_at: Timestamp
    fresh_until: Maybe[Timestamp] = UNSET


class Discharge(Model):
    obligations: Annotated[list[DischargeEntry], size(1, 256)]
