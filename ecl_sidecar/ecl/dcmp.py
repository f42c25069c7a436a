"""The DCMP-2 rules that bind a decision response to one exact request."""

from ecl_sidecar.ecl import basis
from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.envelope import open_envelope
from ecl_sidecar.ecl.extensions import COUPLING, DECISION_BASIS
from ecl_sidecar.ecl.findings import (
    AUDIENCE_MISMATCH,
    DIGEST_MISMATCH,
    EXPIRED,
    INTEGRITY_INVALID,
    REQUEST_BINDING_INVALID,
    RESPONSE_INVALID,
    REVOKED,
    SCOPE_MISMATCH,
    SIGNATURE_POLICY_INVALID,
    THRESHOLD_NOT_MET,
    Finding,
    Invalid,
)
from ecl_sidecar.ecl.models.common import Payload
from ecl_sidecar.ecl.models.dcmp import DecisionRequest, DecisionResponse, Obligation
from ecl_sidecar.ecl.models.extensions import WitnessResult
from ecl_sidecar.ecl.signing import Signed
from ecl_sidecar.ecl.timestamps import SECOND, instant
from ecl_sidecar.ecl.trust import DECISION_RESPONSE, TrustPolicy

RESPONDS_TO = "ecl.relation.responds-to.v1"
APPROVAL_OBLIGATION = "ecl.obligation.approval-record.v1"
WITNESS_OBLIGATION = "ecl.obligation.verify-witness.v1"
OBLIGATION_OF_VERIFIER = {"approval": APPROVAL_OBLIGATION, "witness": WITNESS_OBLIGATION}

_INTEGRITY = (INTEGRITY_INVALID, SIGNATURE_POLICY_INVALID, THRESHOLD_NOT_MET, REVOKED, EXPIRED)


def verify_response(
    envelope: Json, request: Signed[DecisionRequest], trust: TrustPolicy, *, issuer: str, at: int
) -> Signed[DecisionResponse]:
    """The response of `issuer` to the request (MG1-005, MG1-007).

    Raises `Invalid` with one of the three reasons that the error table gives -31005.
    """
    try:
        opened = open_envelope(envelope, trust, purpose=DECISION_RESPONSE)
        # The signer chose the response's own time, so its keys must be acceptable now as well.
        trust.acceptable_keys(opened.signatures, purpose=DECISION_RESPONSE, at=at)
    except Invalid as invalid:
        reason = INTEGRITY_INVALID if invalid.id in _INTEGRITY else RESPONSE_INVALID
        raise Invalid(reason, invalid.detail) from None
    if opened.payload.author != issuer:
        raise Invalid(INTEGRITY_INVALID, f"The response is not from {issuer}.")
    if (signed := opened.of_type(DecisionResponse)) is None:
        raise Invalid(RESPONSE_INVALID, "The message is not a decision response.")
    response, asked = signed.payload, request.payload
    if unbound := binding_finding(response, request):
        raise Invalid(REQUEST_BINDING_INVALID, unbound.detail)
    if response.workflow.sequence <= asked.workflow.sequence:  # DCMP2-029
        raise Invalid(REQUEST_BINDING_INVALID, "The response is not sequenced after the request.")
    if problem := basis_problem(response, asked) or repeated_obligation(response):
        raise Invalid(RESPONSE_INVALID, problem)
    return signed


def basis_problem(response: DecisionResponse, request: DecisionRequest) -> str | None:
    """What MG1-007 asks of the decision basis beyond the response's own rules."""
    if sum(entry.id == DECISION_BASIS.id for entry in response.extensions) > 1:
        return "The response records more than one decision basis."
    if not DECISION_BASIS.find(response):
        return "The response records no decision basis."
    return basis.request_problem(response, request)


def repeated_obligation(response: DecisionResponse) -> str | None:
    """MG1-014."""
    listed = response.obligations
    if response.outcome == "admit" and len({one.id for one in listed}) < len(listed):
        return "The admit names an obligation twice."
    return None


def deferred_witness(response: DecisionResponse) -> WitnessResult | None:
    coupling = COUPLING.of(response)
    witness = coupling and coupling.witness_result
    return witness if witness and witness.outcome == "required_before_release" else None


def pre_release_obligations(response: DecisionResponse) -> list[Obligation]:
    """One obligation for each entry that the discharge needs (MG1-013, EBMP2-070).

    A deferred witness comes last, with its URI as both `id` and `value`. It needs an entry even
    when another obligation names the same witness, and then the two share a proof.
    """
    pending = [one for one in response.obligations if one.satisfaction == "before_release"]
    if witness := deferred_witness(response):
        uri = witness.reference.uri
        if not any(one.id == uri and one.type == WITNESS_OBLIGATION for one in pending):
            pending.append(Obligation(uri, WITNESS_OBLIGATION, uri, "before_release"))
    return pending


def same_attempt(one: Payload, other: Payload) -> bool:
    ours, theirs = one.workflow, other.workflow
    same_workflow = ours.workflow_id == theirs.workflow_id
    return same_workflow and (ours.root_trace_id, ours.attempt) == (
        theirs.root_trace_id,
        theirs.attempt,
    )


def binding_finding(response: DecisionResponse, request: Signed[DecisionRequest]) -> Finding | None:
    """The first of DCMP2-044 to DCMP2-050 that a response fails."""
    asked, granted = request.payload, response.authorization
    if granted and granted.scope_digest != request.scope_digest:  # 044
        return Finding(SCOPE_MISMATCH, "The authorization is for another action.")
    if response.request_id != request.id or not same_attempt(response, asked):  # 045
        return Finding(REQUEST_BINDING_INVALID, "The response answers another request or attempt.")
    answered = [
        (predecessor.id, predecessor.digest)
        for predecessor in response.workflow.causal_predecessors
        if predecessor.relation == RESPONDS_TO
    ]
    if answered != [(request.id, request.digest)]:  # 046
        return Finding(DIGEST_MISMATCH, "The response does not name the request by its digest.")
    issued = instant(response.issued_at)
    if issued < instant(asked.issued_at):  # 047, with no allowance for skew
        return Finding(REQUEST_BINDING_INVALID, "The response was issued before the request.")
    if not granted:
        return None
    wanted = asked.authority_request
    if granted.audience != wanted.audience:  # 048
        return Finding(AUDIENCE_MISMATCH, "The authorization is for another audience.")
    if granted.use_policy != wanted.use_policy:
        return Finding(REQUEST_BINDING_INVALID, "The authorization has another use policy.")
    latest = issued + wanted.requested_validity_seconds * SECOND
    if response.expires_at:
        latest = min(latest, instant(response.expires_at))
    if not issued <= instant(granted.valid_from) < instant(granted.valid_until) <= latest:  # 049
        return Finding(REQUEST_BINDING_INVALID, "The authorization's window is out of bounds.")
    uses, asked_uses = granted.max_uses, wanted.max_uses
    reusable = granted.use_policy == "single_use" and uses and uses > 1
    if reusable or (asked_uses and (not uses or uses > asked_uses)):  # 050
        return Finding(REQUEST_BINDING_INVALID, "The authorization allows more uses than asked.")
    return None
