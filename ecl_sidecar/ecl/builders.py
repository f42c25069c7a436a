"""Building the DCMP-2 messages and EBMP-2 events that the gateway and a decision point sign."""

from typing import TypeVar

from msgspec import UNSET
from msgspec.structs import replace

from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.dcmp import RESPONDS_TO
from ecl_sidecar.ecl.extensions import DECISION_BASIS
from ecl_sidecar.ecl.models import dcmp
from ecl_sidecar.ecl.models.common import (
    Extension,
    Maybe,
    Outcome,
    Payload,
    PolicyReference,
    Predecessor,
    Principal,
    Reason,
    Workflow,
)
from ecl_sidecar.ecl.models.dcmp import DecisionRequest, DecisionResponse
from ecl_sidecar.ecl.models.ebmp import AnyBody, Event, EventType, Intervention
from ecl_sidecar.ecl.models.extensions import DecisionBasis
from ecl_sidecar.ecl.signing import Signed, Signer
from ecl_sidecar.ecl.timestamps import SECOND, timestamp

FOLLOWS = "ecl.relation.follows.v1"

Body = TypeVar("Body", bound=AnyBody)


def workflow_after(*predecessors: Signed[Payload], relation: str = FOLLOWS) -> Workflow:
    """The workflow context of an object that comes next in its first predecessor's attempt."""
    first = predecessors[0].payload.workflow
    latest, links = first.sequence, []
    for each in predecessors:
        latest = max(latest, each.payload.workflow.sequence)
        links.append(Predecessor(each.id, each.digest, relation))
    return Workflow(first.workflow_id, first.root_trace_id, first.attempt, latest + 1, links)


def decision_request(
    signer: Signer,
    urn: str,
    *,
    actor: Principal,
    action: dcmp.Action,
    constraints: Json,
    extensions: list[Extension],
    at: int,
    validity_seconds: int,
) -> DecisionRequest:
    """Asks for one use of `action`. Every identifier, the action's too, derives from `urn`."""
    return DecisionRequest(
        protocol="DCMP-2",
        schema_version="2.0",
        message_type="decision_request",
        message_id=f"{urn}:request",
        workflow=Workflow(urn, urn, attempt=1, sequence=1, causal_predecessors=[]),
        issuer=signer.principal,
        issued_at=timestamp(at),
        expires_at=timestamp(at + validity_seconds * SECOND),
        actor=actor,
        action=replace(action, action_id=f"{urn}:action"),
        constraints=constraints,
        authority_request=dcmp.AuthorityRequest(
            signer.principal.id, validity_seconds, "single_use"
        ),
        extensions=extensions,
        integrity_policy=signer.integrity_policies["DCMP-2"],
    )


def continuation(
    request: DecisionRequest,
    asked: Signed[DecisionRequest],
    challenge: Signed[DecisionResponse],
    answer: Signed[Event[Intervention]],
) -> DecisionRequest:
    """`request` as the next attempt of one that was challenged, and then approved or rejected."""
    workflow = workflow_after(challenge, answer)
    approved = answer.payload.event.operation == "approve"  # DCMP2-056
    return replace(
        request,
        workflow=replace(workflow, attempt=workflow.attempt + 1),
        action=replace(request.action, action_id=asked.payload.action.action_id),
        continues=dcmp.Continues(asked.id, challenge.id, answer.id) if approved else UNSET,
    )


def decision_response(
    signer: Signer,
    request: Signed[DecisionRequest],
    outcome: Outcome,
    *,
    policy: PolicyReference,
    reasons: list[Reason],
    obligations: list[dcmp.Obligation],
    basis: DecisionBasis,
    at: int,
    lifetime_seconds: int,
) -> DecisionResponse:
    """The answer to exactly one request (DCMP2-044 to DCMP2-050)."""
    now, end = timestamp(at), timestamp(at + lifetime_seconds * SECOND)
    stem, asked = request.id, request.payload.authority_request
    authorization: Maybe[dcmp.Authorization] = UNSET
    if outcome == "admit":
        authorization = dcmp.Authorization(
            authorization_id=f"{stem}:authorization",
            audience=asked.audience,
            scope_digest=request.scope_digest,
            valid_from=now,
            valid_until=end,
            use_policy=asked.use_policy,
            max_uses=1,
        )
    return DecisionResponse(
        protocol="DCMP-2",
        schema_version="2.0",
        message_type="decision_response",
        message_id=f"{stem}:response",
        workflow=workflow_after(request, relation=RESPONDS_TO),
        issuer=signer.principal,
        issued_at=now,
        evaluated_at=now,
        expires_at=end,
        request_id=stem,
        decision_id=f"{stem}:decision",
        outcome=outcome,
        policy=policy,
        reasons=reasons,
        obligations=obligations,
        safe_state="ecl.state.restricted.v1",
        authorization=authorization,
        challenge_id=f"{stem}:challenge" if outcome == "challenge" else UNSET,
        extensions=[DECISION_BASIS.entry(basis, critical=True)],
        integrity_policy=signer.integrity_policies["DCMP-2"],
    )


def event_record(
    signer: Signer,
    object_id: str,
    workflow: Workflow,
    event_type: EventType,
    body: Body,
    at: int,
    extensions: list[Extension],
) -> Signed[Event[Body]]:
    record = Event(
        protocol="EBMP-2",
        schema_version="2.0",
        object_type="event_record",
        object_id=object_id,
        workflow=workflow,
        producer=signer.principal,
        observed_at=timestamp(at),
        event_type=event_type,
        event=body,
        extensions=extensions,
        integrity_policy=signer.integrity_policies["EBMP-2"],
    )
    return signer.sign(record)
