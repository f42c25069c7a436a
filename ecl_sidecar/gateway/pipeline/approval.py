"""Keeping a challenged call open while the operator looks at it."""

import anyio
from msgspec import to_builtins

from ecl_sidecar.decision.approvals import Pending, reviewed_as, weight_of
from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.events import Attempt
from ecl_sidecar.ecl.refusals import Cause, Refusal
from ecl_sidecar.ecl.signing import Signed
from ecl_sidecar.ecl.timestamps import SECOND, instant
from ecl_sidecar.evidence.store import Unavailable
from ecl_sidecar.gateway.context import Gateway, Session
from ecl_sidecar.gateway.pipeline.authorize import grounds, has_room
from ecl_sidecar.gateway.pipeline.bind import Bound
from ecl_sidecar.gateway.pipeline.exchange import Exchange
from ecl_sidecar.wire import rpc

_PROGRESS_SECONDS = 5


def take_answer(gateway: Gateway, exchange: Exchange, bound: Bound) -> Pending | None:
    """The operator's answer to an earlier copy of this call. No other call can have it after."""
    pending = gateway.approvals.of_call(bound.fingerprint, gateway.clock.wall())
    if pending is None:
        return None
    asked = pending.request.payload
    validity = asked["authority_request"]["requested_validity_seconds"]
    if (
        pending.reviewed_as != reviewed_as(bound.server, bound.mapped)
        or validity != exchange.policy.limits.authorization_seconds
    ):  # a review has changed what was asked
        gateway.approvals.withdraw(pending)
    elif pending.answer and gateway.approvals.withdraw(pending):
        return pending
    return None


async def ask_operator(
    gateway: Gateway,
    session: Session,
    exchange: Exchange,
    bound: Bound,
    attempt: Attempt,
    challenge: Signed,
) -> None:
    """Returns when the call is to be decided afresh. Raises -31003 if it is left waiting."""
    call, why = exchange.call, grounds(challenge)
    reason = challenge.payload["reasons"][0]["code"]
    terminal = exchange.end_attempt(attempt.terminal(gateway.clock.wall(), "challenged"), why)
    try:
        await exchange.commit("challenged")
    except Unavailable as error:
        told = f"This call needs approval, and the request cannot be recorded ({error})."
        raise Refusal(Cause.CHALLENGED, told, "Tell the user.", reason) from None
    if gateway.store.state.halt or gateway.stopping or not has_room(gateway, exchange, bound):
        return  # since the challenge
    now = gateway.clock.wall()
    if (pending := gateway.approvals.of_call(bound.fingerprint, now)) is None:
        shown = about(session, exchange, bound, why)
        longest = exchange.policy.limits.approval_seconds * SECOND
        deadline = min(instant(challenge.payload["expires_at"]), now + longest)
        objects = attempt.request, challenge, terminal
        pending = Pending(exchange.id, bound.fingerprint, shown, *objects, deadline)
        pending.weight = weight_of(call.line)
        pending.reviewed_as = reviewed_as(bound.server, bound.mapped)
        gateway.approvals.add(pending)
    await wait_for_answer(session, exchange, pending)
    if call.withdrawn or session.gone():
        if not (pending.waiters or pending.announced):
            gateway.approvals.withdraw(pending)
        told = f"This call needed approval. {call.withdrawn}"
        raise Refusal(Cause.CHALLENGED, told, "", reason, f"{why}. {call.withdrawn}")
    if pending in gateway.approvals.current(gateway.clock.wall()) and pending.answer is None:
        pending.announced = True
        raise Refusal(
            Cause.CHALLENGED,
            "This call is pending: it waits for the operator's approval.",
            "Tell the user. Once it is approved, make the same call with the same arguments.",
            reason,
            f"{why}, and no answer came in time",
        )


def about(session: Session, exchange: Exchange, bound: Bound, why: str) -> Json:
    """What the operator is shown."""
    return {
        "server": session.server,
        "method": exchange.call.method,
        "mapping": to_builtins(bound.mapped.mapping),
        "grant": bound.mapped.controls.grant,
        "params": {name: value for name, value in exchange.call.params.items() if name != "_meta"},
        "why": why,
    }


async def wait_for_answer(session: Session, exchange: Exchange, pending: Pending) -> None:
    call = exchange.call
    pending.waiters += 1
    with call.waiting(exchange.policy.limits.approval_wait_seconds):
        while not pending.ended.is_set():
            if call.progress_token is not None:
                # Small steps, because the server's own progress must go on rising from here.
                call.progress = round((call.progress or 0) + 0.001, 3)
                params = {"progressToken": call.progress_token, "progress": call.progress}
                params["message"] = "Waiting for the operator's approval"
                session.tell(rpc.notification("notifications/progress", params))
            with anyio.move_on_after(_PROGRESS_SECONDS):
                await pending.ended.wait()
    pending.waiters -= 1
