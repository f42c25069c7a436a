"""Getting a verified decision on one bound call (MG1-005, MG1-007)."""

from ecl_sidecar.claim.lock import Lock, LockedServer, Mapped
from ecl_sidecar.claim.model import DecisionService
from ecl_sidecar.claim.register import APPROVAL, CONTROLS
from ecl_sidecar.decision import verdict as reasons
from ecl_sidecar.decision.approvals import Pending, reviewed_as, weight_of
from ecl_sidecar.decision.engine import Circumstances
from ecl_sidecar.decision.http_binding import wait_out_skew, with_approval
from ecl_sidecar.decision.remote import NoAnswer, client_for
from ecl_sidecar.decision.verdict import Verdict, deny
from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.dcmp import verify_response
from ecl_sidecar.ecl.events import Attempt
from ecl_sidecar.ecl.extensions import DECISION_BASIS, extension
from ecl_sidecar.ecl.findings import RESPONSE_INVALID, Invalid
from ecl_sidecar.ecl.messages import continuation
from ecl_sidecar.ecl.models import parse_as, to_json
from ecl_sidecar.ecl.models.common import PinnedResource
from ecl_sidecar.ecl.models.dcmp import DecisionRequest
from ecl_sidecar.ecl.refusals import CAUSE_OF_OUTCOME, Cause, Refusal
from ecl_sidecar.ecl.signing import Signed
from ecl_sidecar.ecl.timestamps import instant
from ecl_sidecar.ecl.trust import DECISION_RESPONSE, TrustPolicy
from ecl_sidecar.evidence.state import TimedApproval
from ecl_sidecar.evidence.store import Unavailable
from ecl_sidecar.gateway.context import Gateway, Session
from ecl_sidecar.gateway.pipeline.bind import Bound
from ecl_sidecar.gateway.pipeline.exchange import Exchange
from ecl_sidecar.gateway.pipeline.release import unrecorded
from ecl_sidecar.text import brief

_ENVELOPE_OVERHEAD = 6000
_LATER = "Wait a minute before the next call."
_STOP = "Do not retry or work around it; tell the user."
_TOLD = {
    reasons.QUOTA_EXHAUSTED: ("A limit on the number of calls was reached.", _LATER),
    reasons.HALTED: ("The operator has halted all calls.", _STOP),
    reasons.STOPPING: ("The gateway is stopping.", "Try again in a moment."),
    reasons.NO_AUTHORITY: ("The operator did not approve this call.", _STOP),
    reasons.OUT_OF_SCOPE: ("A server's roots are set by the operator alone.", _STOP),
}


async def decide(
    gateway: Gateway,
    session: Session,
    exchange: Exchange,
    bound: Bound,
    over_limit: Verdict | None,
    answered: Pending | None,
) -> tuple[Attempt, Signed]:
    """`answered` is the challenge that this attempt continues. Raises -31004 or -31005."""
    policy, now = exchange.policy, gateway.clock.wall()
    if len(bound.arguments.canonical) * 4 // 3 + _ENVELOPE_OVERHEAD > policy.limits.decision_bytes:
        why = "The arguments are too large for a decision (the limit `decision_bytes`)."
        raise Refusal(Cause.DECISION_UNAVAILABLE, why, "Send the content in smaller parts.")
    request = exchange.request(bound.action, bound.constraints, bound.binding)
    service = None if bound.mapped.builtin else policy.lock.claim.decision
    if answered and answered.answer:
        history = (answered.request, answered.response, answered.terminal, answered.answer)
        for earlier in filter(None, history):
            exchange.add("earlier", earlier)
        request = continuation(request, answered.request, answered.response, answered.answer)
        if service and answered.approved:
            signing = {"integrity_policy": policy.signer.integrity_policies["DCMP-2"]}
            request = with_approval(
                parse_as(to_json(request | signing), DecisionRequest, "request"),
                answered.request,
                answered.answer,
            )
    attempt = exchange.begin_attempt(request)

    state = gateway.store.state
    standing = state.timed_approvals.get(bound.mapped.mapping.mapping_id)
    if standing and not in_force(standing, bound.server, bound.mapped, now):
        standing = None
    known = Circumstances(
        caller=parse_as(to_json(session.caller), PinnedResource, "caller"),
        stop=_stop(gateway) or over_limit,
        unknown_outcome=bound.fingerprint in state.unknown_outcomes,
        timed_approval=standing,
        answer=answered.answer if answered else None,
    )
    verdict = await policy.point.judge(attempt.request.payload, known)
    if service and verdict.outcome == "admit":  # so a service can never widen the local claim
        return attempt, await _from_service(gateway, exchange, attempt, service)
    if verdict.outcome == "challenge" and not has_room(gateway, exchange, bound):
        why = "no more calls can wait for approval (`pending_approvals`, or their size)"
        verdict = Verdict("deny", reasons.QUOTA_EXHAUSTED, why, CONTROLS)
    envelope = policy.point.respond(attempt.request, known, verdict).envelope()
    return attempt, accept(exchange, attempt, envelope, policy.point.principal)


async def ask_service(
    gateway: Gateway, exchange: Exchange, name: str, question: Json, seconds: int
) -> Json:
    """The envelope from a service of the lock. Raises `NoAnswer` or `Invalid`."""
    launch, call = exchange.policy.lock.services[name], exchange.call
    with call.waiting(seconds):
        return await client_for(gateway.service_clients, launch, gateway.fetch_secrets).ask(
            question
        )
    raise NoAnswer("was not waited for" if call.withdrawn else f"gave no answer in {seconds} s")


async def _from_service(
    gateway: Gateway, exchange: Exchange, attempt: Attempt, service: DecisionService
) -> Signed:
    """DHB1-007. The request is on disk before it leaves."""
    try:
        await exchange.commit("asking")
    except Unavailable as error:
        raise unrecorded(error) from None
    try:
        question = attempt.request.envelope()
        envelope = await ask_service(
            gateway, exchange, "decision", question, service.timeout_seconds
        )
    except NoAnswer as error:
        exchange.record["decision"] = {"status": "unavailable"}
        raise Refusal(
            Cause.DECISION_UNAVAILABLE,
            "The decision service gave no decision.",
            "Try again later, and tell the user if it lasts.",
            detail=f"The decision service {error}.",
        ) from None
    except Invalid as invalid:
        raise _invalid(exchange, Invalid(RESPONSE_INVALID, invalid.detail)) from None
    response = _verified(exchange, attempt, envelope, service.principal)
    await wait_out_skew(gateway.clock, issued := instant(response.payload["issued_at"]))
    # Each of these would leave a bundle that does not verify.
    if issued > gateway.clock.wall():
        raise _invalid(exchange, Invalid(RESPONSE_INVALID, "The service's clock is ahead."))
    if response.id.startswith(gateway.instance.urn) and response.id != (
        f"{attempt.request.id}:response"
    ):
        raise _invalid(exchange, Invalid(RESPONSE_INVALID, "Its id is one of the gateway's own."))
    try:
        trust, now = gateway.policies.current().trust, gateway.clock.wall()  # as revoked since
        trust.acceptable_keys(response.signatures, purpose=DECISION_RESPONSE, at=now)
    except Invalid as invalid:
        raise _invalid(exchange, Invalid(RESPONSE_INVALID, invalid.detail)) from None
    return _recorded(exchange, attempt, response)


def accept(exchange: Exchange, attempt: Attempt, envelope: Json, issuer: str) -> Signed:
    """The embedded point's answer gets no more trust than any other."""
    return _recorded(exchange, attempt, _verified(exchange, attempt, envelope, issuer))


def _verified(exchange: Exchange, attempt: Attempt, envelope: Json, issuer: str) -> Signed:
    trust, now = exchange.policy.trust, exchange.clock.wall()
    try:
        return verify_response(envelope, attempt.request, trust, issuer=issuer, at=now)
    except Invalid as invalid:
        raise _invalid(exchange, invalid) from None


def _recorded(exchange: Exchange, attempt: Attempt, response: Signed) -> Signed:
    attempt.answered(response)
    exchange.add("decision_response", response)
    return response


def _invalid(exchange: Exchange, invalid: Invalid) -> Refusal:
    """DHB1-008: the answer itself stays out of the evidence."""
    exchange.record["decision"] = {"status": "invalid", "error": invalid.id}
    why = "The decision on this call failed verification."
    detail = f"{why} {brief(invalid.detail, 400)}"
    return Refusal(Cause.DECISION_INVALID, why, "Tell the user.", invalid.id, detail)


def is_for_operator(gateway: Gateway, exchange: Exchange, bound: Bound, response: Signed) -> bool:
    """Whether it is a challenge from a decision point that takes this operator's approval."""
    payload = response.payload
    if payload["outcome"] != "challenge" or not (payload["reasons"] and "expires_at" in payload):
        return False
    inputs = {each["input"] for each in extension(payload, DECISION_BASIS)["inputs"]}
    return APPROVAL.uri in inputs and has_room(gateway, exchange, bound)


def has_room(gateway: Gateway, exchange: Exchange, bound: Bound) -> bool:
    approvals, now = gateway.approvals, gateway.clock.wall()
    return approvals.of_call(bound.fingerprint, now) is not None or approvals.has_room(
        weight_of(exchange.call.line), exchange.policy.limits.pending_approvals, now
    )


def _stop(gateway: Gateway) -> Verdict | None:
    if halt := gateway.store.state.halt:
        return deny(reasons.HALTED, f"{halt.by} halted the gateway")
    return deny(reasons.STOPPING, "the gateway is stopping") if gateway.stopping else None


def in_force(standing: TimedApproval, server: LockedServer, mapped: Mapped, now: int) -> bool:
    """An approval for a time is of the tool and the server as they were reviewed then."""
    same: bool = standing.reviewed_as == reviewed_as(server, mapped)
    return same and now < instant(standing.until)


def rests_on(lock: Lock, trust: TrustPolicy, server: str) -> tuple[object, ...]:
    """What must not change between an admit for that server and its release."""
    claim = lock.claim
    parties = claim.decision, claim.obligations, lock.services, trust.document["revocations"]
    return lock.servers.get(server), claim.servers.get(server), lock.rules, parties


def grounds(response: Signed) -> str:
    """What decided, for the operator."""
    first: Json = next(iter(response.payload["reasons"]), {})
    text: str = first.get("detail") or first.get("code") or "the decision gives no reason"
    return text


def refusal_for(response: Signed, embedded: bool) -> Refusal:
    """The agent learns the kind of cause, never the text of a rule."""
    reason = next((each["code"] for each in response.payload["reasons"]), None)
    outcome = response.payload["outcome"]
    why, advice = "The operator's policy does not allow this call.", _STOP
    if outcome == "challenge" and embedded:
        why, advice = "This call needs an approval of its own.", "To ask, make the call again."
    elif outcome != "deny":
        why, advice = "The decision on this call waits for someone's review.", "Tell the user."
    elif reason == reasons.SCHEMA_INVALID:
        place = f": {grounds(response)}" if embedded else ""
        why = f"The arguments do not fit the tool's input schema{place}."
        advice = "Correct them, then call again."
    elif reason in _TOLD and embedded:
        why, advice = _TOLD[reason]
    return Refusal(CAUSE_OF_OUTCOME[outcome], why, advice, reason, grounds(response))
