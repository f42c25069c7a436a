"""DCMP-2 messages."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, field

from ecl_sidecar.ecl.models.common import (
    Amount,
    Digest,
    Maybe,
    Model,
    Outcome,
    Payload,
    PolicyReference,
    Principal,
    Reason,
    Registered,
    Resource,
    Timestamp,
    Token,
    Uri,
    require,
    size,
)

UsePolicy = Literal["single_use", "bounded_multi_use"]
Uses = Annotated[int, Meta(ge=1, le=1_000_000)]


class Message(Payload, kw_only=True):
    protocol: Literal["DCMP-2"]
    message_type: str
    message_id: Uri
    issuer: Principal
    issued_at: Timestamp
    expires_at: Maybe[Timestamp] = UNSET

    def heading(self) -> tuple[str, str, Principal, str]:
        return self.message_type, self.message_id, self.issuer, self.issued_at


class Debit(Model):
    budget_id: Uri
    amount: Amount
    unit: Maybe[Registered] = UNSET


class Action(Model):
    action_id: Uri
    action_class: Registered
    operation: Token
    target: Resource
    parameters_digest: Digest
    risk_class: Registered
    required_evidence_profile: Registered
    parameters: Any = UNSET
    budget_debit: Maybe[Debit] = UNSET
    irreversibility_class: Maybe[Registered] = UNSET
    commit_mode: Maybe[Registered] = UNSET


class AuthorityRequest(Model):
    audience: Uri
    requested_validity_seconds: Annotated[int, Meta(ge=1, le=86_400)]
    use_policy: UsePolicy
    max_uses: Maybe[Uses] = UNSET


class Continues(Model):
    request_id: Uri
    response_id: Uri
    approval_id: Uri


class DecisionRequest(Message, kw_only=True):
    message_type: Literal["decision_request"]
    expires_at: Timestamp = field()
    actor: Principal
    action: Action
    constraints: Annotated[dict[str, Any], size(0, 128)]
    authority_request: AuthorityRequest
    subject: Maybe[Principal] = UNSET
    delegation_chain: Maybe[Annotated[list[Resource], size(0, 32)]] = UNSET
    continues: Maybe[Continues] = UNSET


class Obligation(Model):
    id: Uri
    type: Registered
    value: Any
    satisfaction: Literal["before_release", "during_execution", "after_execution"]
    evidence_profile: Maybe[Registered] = UNSET


class Authorization(Model):
    authorization_id: Uri
    audience: Uri
    scope_digest: Digest
    valid_from: Timestamp
    valid_until: Timestamp
    use_policy: UsePolicy
    max_uses: Maybe[Uses] = UNSET
    token_reference: Maybe[Resource] = UNSET


class DecisionResponse(Message, kw_only=True):
    message_type: Literal["decision_response"]
    request_id: Uri
    decision_id: Uri
    outcome: Outcome
    evaluated_at: Timestamp
    policy: PolicyReference
    reasons: Annotated[list[Reason], size(0, 64)]
    obligations: Annotated[list[Obligation], size(0, 128)]
    safe_state: Registered
    authorization: Maybe[Authorization] = UNSET
    challenge_id: Maybe[Uri] = UNSET

    def __post_init__(self) -> None:
        authorizes = self.authorization is not UNSET
        require(authorizes == (self.outcome == "admit"), "An admit alone has an authorization")
        require(self.challenge_id or self.outcome != "challenge", "A challenge needs its id")


class Challenge(Message, kw_only=True):
    message_type: Literal["challenge"]
    challenge_id: Uri
    request_id: Uri
    requirements: Annotated[list[Obligation], size(1, 64)]
    deadline: Timestamp
    on_timeout: Literal["deny", "hold", "restricted_mode", "emergency_halt"]


class ChallengeResponse(Message, kw_only=True):
    message_type: Literal["challenge_response"]
    challenge_id: Uri
    request_id: Uri
    evidence: Annotated[list[Resource], size(1, 128)]


class ControlAuthority(Model):
    plane: Literal["ordinary", "emergency"]
    grant: Resource


class Control(Message, kw_only=True):
    message_type: Literal["control"]
    control_id: Uri
    operation: Literal["cancel", "revoke", "supersede", "quarantine", "halt"]
    target_id: Uri
    effective_at: Timestamp
    authority: ControlAuthority
    reason: Reason
    replacement_id: Maybe[Uri] = UNSET
    safe_state: Maybe[Registered] = UNSET

    def __post_init__(self) -> None:
        require(self.replacement_id or self.operation != "supersede", "No replacement is named")


BY_TYPE: dict[str, type[Payload]] = {
    "decision_request": DecisionRequest,
    "decision_response": DecisionResponse,
    "challenge": Challenge,
    "challenge_response": ChallengeResponse,
    "control": Control,
}
