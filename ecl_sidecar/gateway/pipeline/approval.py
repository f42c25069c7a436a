"""Keeping a challenged call open while the operator looks at it."""

from collections.abc import Iterator

import anyio

from ecl_sidecar.claim import adaptation
from ecl_sidecar.claim.register import APPROVAL
from ecl_sidecar.decision.verdict import REPEAT_OF_UNKNOWN
from ecl_sidecar.ecl.extensions import DECISION_BASIS
from ecl_sidecar.ecl.refusals import Cause, Refusal
from ecl_sidecar.ecl.timestamps import SECOND, instant
from ecl_sidecar.evidence.store import Unavailable
from ecl_sidecar.gateway.context import Gateway
from ecl_sidecar.gateway.pending import Pending, Question, reviewed_as
from ecl_sidecar.gateway.pipeline.authorize import Decision, can_wait
from ecl_sidecar.gateway.pipeline.bind import BoundCall
from ecl_sidecar.gateway.pipeline.exchange import Exchange
from ecl_sidecar.wire import rpc

_PROGRESS_SECONDS = 5


def take_answer(gateway: Gateway, exchange: Exchange, bound: BoundCall) -> Pending | None:
    """The operator's answer to an earlier copy of this call. No other call can have it after."""
    pending = gateway.approvals.of_call(bound.fingerprint, gateway.clock.wall())
    if pending is None:
        return None
    validity = pending.request.payload.authority_request.requested_validity_seconds
    if (
        pending.reviewed_as != reviewed_as(bound.server, bound.mapped)
        or validity != exchange.policy.limits.authorization_seconds
    ):  # a review has changed what was asked
        gateway.approvals.withdraw(pending)
    elif pending.answer and gateway.approvals.withdraw(pending):
        return pending
    return None


def can_ask(gateway: Gateway, exchange: Exchange, bound: BoundCall, decision: Decision) -> bool:
    """Whether it is a challenge from a decision point that takes this operator's approval."""
    response = decision.response.payload
    if response.outcome != "challenge" or not (response.reasons and response.expires_at):
        return False
    inputs = basis.inputs if (basis := DECISION_BASIS.of(response)) else []
    takes_approval = any(each.input == APPROVAL.uri for each in inputs)
    return takes_approval and can_wait(gateway, exchange, bound)


async def ask_operator(
    gateway: Gateway, exchange: Exchange, bound: BoundCall, challenge: Decision
) -> None:
    """Returns when the call is to be decided afresh. Raises -31003 if it is left waiting."""
    call, approvals, why = exchange.call, gateway.approvals, challenge.grounds
    terminal = challenge.attempt.terminal(gateway.clock.wall(), "challenged")
    exchange.end_attempt(terminal, why)
    try:
        await exchange.commit("challenged")
    except Unavailable as error:
        told = f"This call needs approval, and the request cannot be recorded ({error})."
        raise Refusal(Cause.CHALLENGED, told, "Tell the user.", challenge.reason) from None
    if gateway.stop_verdict() or not can_wait(gateway, exchange, bound):
        return  # that changed during the flush, and the next attempt denies the call
    now = gateway.clock.wall()
    if (pending := approvals.of_call(bound.fingerprint, now)) is None:
        longest = exchange.policy.limits.approval_seconds * SECOND
        deadline = min(instant(challenge.response.payload.expires_at or ""), now + longest)
        pending = new_pending(exchange, bound, challenge, why, deadline)
        pending.terminal, pending.reviewed_as = terminal, reviewed_as(bound.server, bound.mapped)
        approvals.add(pending)
    await wait_for_answer(exchange, pending)
    if call.withdrawn or exchange.connection.is_gone():
        if not (pending.waiters or pending.announced):
            approvals.withdraw(pending)
        told = f"This call needed approval. {call.withdrawn}"
        raise Refusal(Cause.CHALLENGED, told, "", challenge.reason, f"{why}. {call.withdrawn}")
    if pending in approvals.current(gateway.clock.wall()) and pending.answer is None:
        pending.announced, short, run = True, pending.id[:8], gateway.instance.command
        raise Refusal(
            Cause.CHALLENGED,
            f"This call is pending: it waits for the operator's approval, as request {short}.",
            f"Ask the user to answer it in `{run('watch')}`, or run `{run('approve', short)}`."
            " Do not run either yourself."
            " Once it is approved, make the same call with the same arguments.",
            challenge.reason,
            f"{why}, and no answer came in time",
        )


def new_pending(
    exchange: Exchange, bound: BoundCall, decision: Decision, why: str, deadline: int
) -> Pending:
    call, tool, grant = exchange.call, bound.mapped.mapping.tool, bound.mapped.controls.grant
    params = {name: value for name, value in call.params.items() if name != "_meta"}
    if call.is_tool_call:
        params = adaptation.decoded(params, adaptation.positions(bound.mapped))
    server, facts = exchange.connection.server, tuple(_facts(exchange, bound, decision))
    unlisted = decision.unlisted if decision.response.payload.outcome == "challenge" else ()
    question = Question(server, call.method, tool, grant, params, why, facts, unlisted)
    messages = decision.attempt.request, decision.response
    return Pending(exchange.id, bound.fingerprint, question, *messages, deadline, call.weight())


def _facts(exchange: Exchange, bound: BoundCall, decision: Decision) -> Iterator[str]:
    """The target, the outcome and the verifiable inputs, in words (ECL1N-0174)."""
    response, policy = decision.response.payload, exchange.policy
    pid = exchange.connection.caller.uri.rpartition(":")[2]
    repeats = decision.reason == REPEAT_OF_UNKNOWN
    yield f"target: {bound.action.target.uri}"
    yield f"caller: the agent's account, process {pid}"
    yield from (f"project: {each}" for each in bound.constraints.get("project", ()))
    yield (
        f"outcome: {response.outcome}; grant `{bound.mapped.controls.grant}` in lock"
        f" {policy.lock.version}; no halt or limit{'; repeats an unknown outcome' * repeats}"
    )
    if response.author != policy.point.principal:
        basis = DECISION_BASIS.of(response)
        yield f"decided by: {response.author}"
        for each in basis.inputs if basis else ():
            if each.input_class == "verifiable" and each.reference:
                yield f"its input {each.input}: {each.reference.uri}"


async def wait_for_answer(exchange: Exchange, pending: Pending) -> None:
    """Reports progress meanwhile, which keeps some clients from timing out."""
    call = exchange.call
    pending.waiters += 1
    with call.waiting(exchange.policy.limits.approval_wait_seconds):
        while not pending.ended.is_set():
            if call.progress_token is not None:
                # Small steps, because the server's own progress must go on rising from here.
                call.progress = round((call.progress or 0) + 0.001, 3)
                params = {"progressToken": call.progress_token, "progress": call.progress}
                params["message"] = "Waiting for the operator's approval"
                exchange.connection.notify(rpc.notification("notifications/progress", params))
            with anyio.move_on_after(_PROGRESS_SECONDS):
                await pending.ended.wait()
    pending.waiters -= 1
