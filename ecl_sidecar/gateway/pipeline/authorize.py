"""Step 3: getting a verified decision on one bound call (MG1-005, MG1-007)."""

from typing import NamedTuple

import msgspec

from ecl_sidecar.claim.model import DecisionService
from ecl_sidecar.claim.register import CONTROLS
from ecl_sidecar.decision import verdict as reasons
from ecl_sidecar.decision.engine import Circumstances
from ecl_sidecar.decision.http_binding import wait_out_skew, with_approval
from ecl_sidecar.decision.numbers import TOO_MANY
from ecl_sidecar.decision.policy import Policy
from ecl_sidecar.decision.remote import NoAnswer
from ecl_sidecar.decision.verdict import Unlisted, Verdict
from ecl_sidecar.ecl.attempt import Attempt
from ecl_sidecar.ecl.builders import continuation
from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.dcmp import verify_response
from ecl_sidecar.ecl.extensions import EARLIER_APPROVALS
from ecl_sidecar.ecl.findings import RESPONSE_INVALID, Invalid
from ecl_sidecar.ecl.models.common import Extension
from ecl_sidecar.ecl.models.dcmp import DecisionResponse
from ecl_sidecar.ecl.refusals import CAUSE_OF_OUTCOME, Cause, Refusal
from ecl_sidecar.ecl.signing import Signed
from ecl_sidecar.ecl.trust import DECISION_RESPONSE
from ecl_sidecar.evidence.entries import NoDecision
from ecl_sidecar.evidence.state import RememberedAnswer
from ecl_sidecar.evidence.store import Unavailable
from ecl_sidecar.gateway.context import Gateway
from ecl_sidecar.gateway.pending import Pending, is_in_force
from ecl_sidecar.gateway.pipeline.bind import BoundCall, Callee, how_to_waive_schema
from ecl_sidecar.gateway.pipeline.exchange import Exchange, evidence_unavailable
from ecl_sidecar.text import brief
from ecl_sidecar.upstream.session import ServerSession
from ecl_sidecar.upstream.stdio import StdioTransport

_ENVELOPE_OVERHEAD = 6000
_LATER = "Wait a minute before the next call."
_STOP = "Do not retry or work around it; tell the user."
_EXPLANATIONS = {
    reasons.QUOTA_EXHAUSTED: ("A limit on the number of calls was reached.", _LATER),
    reasons.HALTED: ("The operator has halted all calls.", _STOP),
    reasons.STOPPING: ("The gateway is stopping.", "Try again in a moment."),
    reasons.NO_AUTHORITY: ("The operator did not approve this call.", _STOP),
    reasons.OUT_OF_SCOPE: ("A server's roots are set by the operator alone.", _STOP),
}


class Decision(NamedTuple):
    """An attempt, and the verified response to its request."""

    attempt: Attempt
    response: Signed[DecisionResponse]
    unlisted: tuple[Unlisted, ...] = ()
    """The values that made a bound ask."""

    @property
    def reason(self) -> str | None:
        return next((each.code for each in self.response.payload.reasons), None)

    @property
    def grounds(self) -> str:
        """What decided, for the operator."""
        texts = (each.detail or each.code for each in self.response.payload.reasons)
        return next(texts, "the decision gives no reason")


async def decide(
    gateway: Gateway,
    exchange: Exchange,
    bound: BoundCall,
    callee: Callee,
    over_limit: Verdict | None,
    answered: Pending | None,
) -> Decision:
    """`answered` is the challenge that this attempt continues. Raises -31004 or -31005."""
    policy, state, now = exchange.policy, gateway.store.state, gateway.clock.wall()
    if len(bound.arguments.canonical) * 4 // 3 + _ENVELOPE_OVERHEAD > policy.limits.decision_bytes:
        why = "The arguments are too large for a decision (the limit `decision_bytes`)."
        raise Refusal(Cause.DECISION_UNAVAILABLE, why, "Send the content in smaller parts.")
    request = exchange.build_request(bound.action, bound.constraints, bound.binding)
    service = None if bound.mapped.builtin else policy.lock.claim.decision
    if answered and answered.answer:
        for earlier in (answered.request, answered.response, answered.terminal, answered.answer):
            if earlier:
                exchange.add("earlier", earlier)
        request = continuation(request, answered.request, answered.response, answered.answer)
        if service and answered.approved:
            request = with_approval(request, answered.request, answered.answer)
    attempt = exchange.begin_attempt(request)

    def remembered(value: Unlisted) -> RememberedAnswer | None:
        name, tool = exchange.connection.server, bound.mapped.mapping.tool
        found = state.remembered.get(value.answer_id(name, tool))
        return found if found and is_in_force(found, bound.server, bound.mapped, now) else None

    transport = callee.transport if isinstance(callee, ServerSession) else None
    timed = state.timed_approvals.get(bound.mapped.mapping.mapping_id)
    known = Circumstances(
        caller=exchange.connection.caller,
        stop=gateway.stop_verdict() or over_limit,
        unknown_outcome=bound.effect in state.unknown_outcomes,
        timed_approval=timed
        if timed and is_in_force(timed, bound.server, bound.mapped, now)
        else None,
        answer=answered.answer if answered else None,
        remembered=remembered,
        shown=answered.question.unlisted if answered else (),
        linked_paths=transport.linked_paths if isinstance(transport, StdioTransport) else None,
    )
    verdict = await policy.point.judge(attempt.request.payload, known)
    if verdict.outcome == "challenge" and not can_wait(gateway, exchange, bound):
        why = "no more calls can wait for approval (`pending_approvals`, or their size)"
        verdict = Verdict("deny", reasons.QUOTA_EXHAUSTED, why, CONTROLS)
    try:
        if service and verdict.outcome == "admit":  # so a service can never widen the local claim
            response = await _ask_decision_service(gateway, exchange, attempt, service)
        else:  # the embedded point's answer gets no more trust than any other
            envelope = policy.point.respond(attempt.request, known, verdict).envelope()
            issuer, now = policy.point.principal, gateway.clock.wall()
            response = verify_response(
                envelope, attempt.request, policy.trust, issuer=issuer, at=now
            )
    except NoAnswer as error:
        exchange.record_no_decision(NoDecision("unavailable"))
        raise Refusal(
            Cause.DECISION_UNAVAILABLE,
            "The decision service gave no decision.",
            "Try again later, and tell the user if it lasts.",
            detail=f"The decision service {error}.",
        ) from None
    except Invalid as invalid:  # DHB1-008: the answer itself stays out of the evidence
        exchange.record_no_decision(NoDecision("invalid", invalid.id))
        why = "The decision on this call failed verification."
        detail = f"{why} {brief(invalid.detail, 400)}"
        raise Refusal(Cause.DECISION_INVALID, why, "Tell the user.", invalid.id, detail) from None
    attempt.answered(response)
    exchange.add("decision_response", response)
    if verdict.approvals:  # in the gateway's own event, since a service's response knows of none
        value = {"approvals": list(msgspec.to_builtins(verdict.approvals))}
        attempt.grounds = [Extension(EARLIER_APPROVALS.id, 1, False, value)]
    return Decision(attempt, response, verdict.unlisted)


async def _ask_decision_service(
    gateway: Gateway, exchange: Exchange, attempt: Attempt, service: DecisionService
) -> Signed[DecisionResponse]:
    """DHB1-007: one request, which is on disk before it leaves. Raises `NoAnswer` or `Invalid`."""
    request, clock, trust = attempt.request, gateway.clock, exchange.policy.trust
    try:
        await exchange.commit("asking")
        envelope = await ask_service(
            gateway, exchange, "decision", request.envelope(), service.timeout_seconds
        )
    except Unavailable as error:
        raise evidence_unavailable(error) from None
    except Invalid as invalid:
        raise Invalid(RESPONSE_INVALID, invalid.detail) from None
    response = verify_response(envelope, request, trust, issuer=service.principal, at=clock.wall())
    await wait_out_skew(clock, response.payload.time)
    # Each of these would leave a bundle that does not verify.
    if response.payload.time > clock.wall():
        raise Invalid(RESPONSE_INVALID, "The service's clock is ahead.")
    if response.id.startswith(gateway.instance.urn) and response.id != f"{request.id}:response":
        raise Invalid(RESPONSE_INVALID, "Its id is one of the gateway's own.")
    try:
        trust = gateway.policies.current().trust  # a key may have been revoked meanwhile
        trust.acceptable_keys(response.signatures, purpose=DECISION_RESPONSE, at=clock.wall())
    except Invalid as invalid:
        raise Invalid(RESPONSE_INVALID, invalid.detail) from None
    return response


async def ask_service(
    gateway: Gateway, exchange: Exchange, name: str, question: Json, seconds: int
) -> Json:
    """The envelope from a service of the lock. Raises `NoAnswer` or `Invalid`."""
    with exchange.call.waiting(seconds):
        return await gateway.backends.service(exchange.policy.lock.services[name]).ask(question)
    withdrawn = exchange.call.withdrawn
    raise NoAnswer("was not waited for" if withdrawn else f"gave no answer in {seconds} s")


def can_wait(gateway: Gateway, exchange: Exchange, bound: BoundCall) -> bool:
    """Whether the call already waits for approval, or there is room for it to."""
    approvals, now = gateway.approvals, gateway.clock.wall()
    most = exchange.policy.limits.pending_approvals
    return approvals.of_call(bound.fingerprint, now) is not None or approvals.has_room(
        exchange.connection.server, exchange.call.weight(), most, now
    )


def refusal_for(decision: Decision, policy: Policy, bound: BoundCall) -> Refusal:
    """-31001 to -31003. The agent learns the kind of cause, never the text of a rule."""
    outcome, reason = decision.response.payload.outcome, decision.reason
    embedded = decision.response.payload.author == policy.point.principal
    why, advice = "The operator's policy does not allow this call.", _STOP
    if outcome == "challenge" and embedded:
        why, advice = "This call needs an approval of its own.", "To ask, make the call again."
    elif outcome != "deny":
        why, advice = "The decision on this call waits for someone's review.", "Tell the user."
    elif reason == reasons.SCHEMA_INVALID:
        place = f": {decision.grounds}" if embedded else ""
        why = f"The arguments do not fit the tool's input schema{place}."
        advice = "Correct them, then call again."
        can_waive = embedded and not bound.mapped.builtin and decision.grounds != TOO_MANY
        if can_waive and bound.mapped.controls.check_schema is False:
            advice += (
                " Despite `check_schema = false`, the schema holds for what a bound or rule reads,"
                " and for the undeclared arguments of such a tool."
            )
        elif can_waive:
            advice += f" If the server takes them as they are, {how_to_waive_schema(bound.server)}"
    elif reason in _EXPLANATIONS and embedded:
        why, advice = _EXPLANATIONS[reason]
    return Refusal(CAUSE_OF_OUTCOME[outcome], why, advice, reason, decision.grounds)
