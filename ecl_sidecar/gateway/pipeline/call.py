"""The pipeline for one governed call: bind, authorize, release, record.

This is the profile's sequence. Each step's rules are in the module of its name. Steps 1 to 4 stop
the call by raising `Refusal`, and they run in the order that MG1-006 gives to the causes.
"""

from ecl_sidecar.decision.verdict import Verdict
from ecl_sidecar.ecl.canonical import Json, Unreadable
from ecl_sidecar.ecl.refusals import Refusal
from ecl_sidecar.gateway.context import ConnectionState, Gateway
from ecl_sidecar.gateway.pipeline import approval, authorize, bind
from ecl_sidecar.gateway.pipeline.exchange import Exchange
from ecl_sidecar.gateway.pipeline.readback import ReadBackCheck
from ecl_sidecar.gateway.pipeline.record import Recorder
from ecl_sidecar.gateway.pipeline.release import Release
from ecl_sidecar.gateway.request import Request


async def handle_call(
    gateway: Gateway, connection: ConnectionState, call: Request, reads_back: str | None = None
) -> Json:
    """Returns the response for the agent. Its evidence is durable by then, if the disk allows.

    `reads_back` is set when the gateway makes the call itself, to confirm that exchange's write.
    """
    await gateway.store.wait_for_backlog()
    exchange = Exchange(gateway, connection, call, reads_back)
    connection.calls += 1  # every call spends budget, even one that is then refused
    over_limit = gateway.budgets.spend(exchange.policy, connection.server, call, connection.calls)
    try:
        bound, callee, decision = await _bind_and_authorize(gateway, exchange, over_limit)

        # 4. Release: prove the obligations, and write the call (MG1-013 to MG1-015).
        sent = await Release(gateway, exchange, bound, decision).run(callee)
    except Refusal as refusal:
        return await exchange.refuse(refusal)  # MG1-006, MG1-010

    # 5. Record. The call was written, so whatever happens now it gets a terminal event (MG1-010).
    recorder = Recorder(gateway, exchange, bound, decision, sent)
    if (response := await recorder.wait_for_answer(callee)) is None:
        record = recorder.record_declined if sent.reply.declined else recorder.record_unknown
        return await record(sent.reply.failure)
    try:
        remark = ""
        if contract := bound.mapped.controls.read_back:
            check = ReadBackCheck(exchange, contract, response)
            seen = None
            if check.read:  # a governed call of its own
                seen = await handle_call(gateway, connection, check.read, exchange.id)
            remark = check.record(decision.attempt, seen)
        answer = await recorder.apply_output_controls(response, remark)
    except Unreadable as error:
        return await recorder.record_unknown(f"The server's answer cannot be used: {error}.")
    return await recorder.record_answer(response, answer)


async def _bind_and_authorize(
    gateway: Gateway, exchange: Exchange, over_limit: Verdict | None
) -> tuple[bind.BoundCall, bind.Callee, authorize.Decision]:
    """Each pass of the loop works from one snapshot of the policy, `exchange.policy`."""
    may_ask_operator = not exchange.reads_back
    while True:
        # 1. Bind the call to its reviewed mapping (MG1-002 to MG1-004): -31007.
        bound = bind.bind_call(gateway, exchange)

        # 2. Compare the server as it is now with its review (MG1-008): -31008.
        callee = await bind.compare_with_review(gateway, exchange, bound)
        if gateway.policies.latest is not exchange.policy:  # a review came during the listing
            exchange.start_over(gateway.policies.latest)
            continue
        if isinstance(callee, Refusal):
            raise callee

        # 3. Get a verified decision (MG1-005, MG1-007): -31004, -31005, then -31001 to -31003.
        answered = None if over_limit else approval.take_answer(gateway, exchange, bound)
        decision = await authorize.decide(gateway, exchange, bound, callee, over_limit, answered)
        if decision.response.payload.outcome == "admit":
            return bound, callee, decision
        if not (may_ask_operator and approval.can_ask(gateway, exchange, bound, decision)):
            raise authorize.refusal_for(decision, exchange.policy, bound)

        # A challenge waits for the operator once. All is then checked afresh (DCMP2-057).
        await approval.ask_operator(gateway, exchange, bound, decision)
        exchange.start_over(gateway.policies.current())
        may_ask_operator = False
