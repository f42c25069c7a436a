"""DCMP-2 messages."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from ecl_sidecar.ecl.models.common import (
    ABSENT,
    Amount,
    Closed,
    Digest,
    Outcome,
    Payload,
    Policy,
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
    message_id: Uri
    issuer: Principal
    issued_at: Timestamp
    expires_at: Timestamp = ABSENT


class Debit(Closed):
    budget_id: Uri
    amount: Amount
    unit: Registered = ABSENT


class Action(Closed):
    action_id: Uri
    action_class: Registered
    operation: Token
    target: Resource
    parameters_digest: Digest
    risk_class: Registered
    required_evidence_profile: Registered
    parameters: Any = ABSENT
    budget_debit: Debit = ABSENT
    irreversibility_class: Registered = ABSENT
    commit_mode: Registered = ABSENT


class AuthorityRequest(Closed):
    audience: Uri
    requested_validity_seconds: Annotated[int, Meta(ge=1, le=86_400)]
    use_policy: UsePolicy
    max_uses: Uses = ABSENT


class Continues(Closed):
    request_id: Uri
    response_id: Uri
    approval_id: Uri


class Request(Message, kw_only=True):
    message_type: Literal["decision_request"]
    expires_at: Timestamp
    actor: Principal
    action: Action
    constraints: Annotated[dict[str, Any], size(0, 128)]
    authority_request: AuthorityRequest
    subject: Principal = ABSENT
    delegation_chain: Annotated[list[Resource], size(0, 32)] = ABSENT
    continues: Continues = ABSENT


class Obligation(Closed):
    id: Uri
    type: Registered
    value: Any
    satisfaction: Literal["before_release", "during_execution", "after_execution"]
    evidence_profile: Registered = ABSENT


class Authorization(Closed):
    authorization_id: Uri
    audience: Uri
    scope_digest: Digest
    valid_from: Timestamp
    valid_until: Timestamp
    use_policy: UsePolicy
    max_uses: Uses = ABSENT
    token_reference: Resource = ABSENT


class Response(Message):
    message_type: Literal["decision_response"]
    request_id: Uri
    decision_id: Uri
    outcome: Outcome
    evaluated_at: Timestamp
    policy: Policy
    reasons: Annotated[list[Reason], size(0, 64)]
    obligations: Annotated[list[Obligation], size(0, 128)]
    safe_state: Registered
    authorization: Authorization = ABSENT
    challenge_id: Uri = ABSENT

    def __post_init__(self) -> None:
        authorizes = self.authorization is not ABSENT
        require(authorizes == (self.outcome == "admit"), "An admit alone has an authorization")
        require(self.challenge_id or self.outcome != "challenge", "A challenge needs its id")


class Challenge(Message):
    message_type: Literal["challenge"]
    challenge_id: Uri
    request_id: Uri
    requirements: Annotated[list[Obligation], size(1, 64)]
    deadline: Timestamp
    on_timeout: Literal["deny", "hold", "restricted_mode", "emergency_halt"]


class ChallengeResponse(Message):
    message_type: Literal["challenge_response"]
    challenge_id: Uri
    request_id: Uri
    evidence: Annotated[list[Resource], size(1, 128)]


class ControlAuthority(Closed):
    plane: Literal["ordinary", "emergency"]
    grant: Resource


class Control(Message):
    message_type: Literal["control"]
    control_id: Uri
    operation: Literal["cancel", "revoke", "supersede", "quarantine", "halt"]
    target_id: Uri
    effective_at: Timestamp
    authority: ControlAuthority
    reason: Reason
    replacement_id: Uri = ABSENT
    safe_state: Registered = ABSENT

    def __post_init__(self) -> None:
        require(self.replacement_id or self.operation != "supersede", "No replacement is named")


BY_TYPE: dict[str, type[Payload]] = {
    "decision_request": Request,
    "decision_response": Response,
    "challenge": Challenge,
    "challenge_response": ChallengeResponse,
    "control": Control,
}
