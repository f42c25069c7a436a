"""The profile's sequence for one governed request: map, compare, decide, release, record."""

from typing import Protocol

from msgspec import to_builtins

from ecl_sidecar.claim.register import server_uri
from ecl_sidecar.decision.verdict import Verdict
from ecl_sidecar.ecl.canonical import Json, Unreadable, content
from ecl_sidecar.ecl.events import Attempt
from ecl_sidecar.ecl.record.responses import as_returned, terminal_state
from ecl_sidecar.ecl.refusals import Cause, Refusal
from ecl_sidecar.ecl.signing import Signed
from ecl_sidecar.ecl.timestamps import timestamp
from ecl_sidecar.evidence.state import set_unknown_outcome
from ecl_sidecar.gateway import budgets
from ecl_sidecar.gateway.builtin_server import Builtin
from ecl_sidecar.gateway.context import Gateway, Session
from ecl_sidecar.gateway.pipeline import approval, authorize, bind, readback
from ecl_sidecar.gateway.pipeline.bind import Bound, Task
from ecl_sidecar.gateway.pipeline.exchange import Exchange
from ecl_sidecar.gateway.pipeline.obligations import Proofs
from ecl_sidecar.gateway.pipeline.release import Release, unusable
from ecl_sidecar.gateway.request import ABANDONED, STOPPED, Call
from ecl_sidecar.output import stage as output
from ecl_sidecar.text import brief
from ecl_sidecar.upstream.listing import UNREPORTED
from ecl_sidecar.upstream.session import Reply
from ecl_sidecar.upstream.transport import LastCheck, ServerFault
from ecl_sidecar.wire import rpc
from ecl_sidecar.wire.channel import NotWritten

_MOST_TASKS, _LONGEST_TASK_ID = 10_000, 4096


class Callee(Protocol):
    """A running server, or the gateway's own tools."""

    def is_ready(self) -> bool: ...
    async def ready(self) -> None: ...
    async def forward(self, call: Json, line: bytes, check: LastCheck, ask: bool, /) -> Reply: ...
    def abandon(self, reply: Reply, reason: str) -> None: ...


def unknown_server(gateway: Gateway, name: str) -> Refusal:
    if problem := gateway.policies.current().problem:
        return bind.not_mapped(problem.cause, f"Tell the user. {problem.fix}")
    add = gateway.instance.command("add", name, "--", "COMMAND")
    return bind.not_mapped(
        f"The gateway has no reviewed server named `{name}`.",
        f"Ask the user to run `{add}`, or `{gateway.instance.command('status')}` to list them.",
    )


async def govern(gateway: Gateway, session: Session, call: Call, related: str = "") -> Json:
    """The response for the agent. Its evidence is durable by then, if the disk allows."""
    await gateway.store.wait_for_backlog()
    return await _Passage(gateway, session, call, related).run()


class _Passage:
    def __init__(self, gateway: Gateway, session: Session, call: Call, related: str) -> None:
        self._gateway, self._session, self._call = gateway, session, call
        policy = gateway.policies.current()
        self._exchange = Exchange(gateway.instance, gateway.store, gateway.clock, policy, call)
        self._exchange.note |= {"server": session.server, "connection": session.id}
        if related:
            self._exchange.note["related"] = related
        self._on_behalf = bool(related)
        self._lock = policy.lock
        """The one that the call was last mapped under."""

    async def run(self) -> Json:
        exchange, call = self._exchange, self._call
        tool = call.params.get("name") if call.method == "tools/call" else call.method
        over_limit = budgets.spend(self._gateway, self._session, exchange.policy, tool)
        try:
            bound, callee, attempt, admit = await self._admitted(over_limit)
            release, reply = await self._release(bound, callee, attempt, admit)
        except Refusal as refusal:
            return await exchange.refuse(refusal)
        exchange.note["why"] = authorize.grounds(admit)
        return await self._conclude(bound, callee, attempt, release, reply)

    async def _admitted(self, over_limit: Verdict | None) -> tuple[Bound, Callee, Attempt, Signed]:
        """After the operator answers, everything is checked and decided afresh (DCMP2-057)."""
        gateway, session, exchange = self._gateway, self._session, self._exchange
        for may_wait in (not self._on_behalf, False):
            bound, callee = await self._compared()
            answered = None if over_limit else approval.take_answer(gateway, exchange, bound)
            attempt, response = await authorize.decide(
                gateway, session, exchange, bound, over_limit, answered
            )
            outcome = response.payload["outcome"]
            if outcome == "admit":
                return bound, callee, attempt, response
            embedded = response.payload["issuer"]["id"] == exchange.policy.point.principal
            if not (may_wait and authorize.is_for_operator(gateway, exchange, bound, response)):
                break
            await approval.ask_operator(gateway, session, exchange, bound, attempt, response)
            exchange.policy = gateway.policies.current()
            exchange.attempt = exchange.terminal = None
        raise authorize.refusal_for(response, embedded)

    async def _compared(self) -> tuple[Bound, Callee]:
        """A listing can wait behind a long call, and a review made meanwhile counts."""
        while True:
            bound = self._bind()
            try:
                callee = await self._reviewed_callee(bound)
            except Refusal:
                if self._gateway.policies.latest.lock is self._lock:
                    raise
            else:
                if self._gateway.policies.latest.lock is self._lock:
                    return bound, callee
            self._exchange.policy = self._gateway.policies.latest

    def _bind(self) -> Bound:
        exchange, call, name = self._exchange, self._call, self._session.server
        if self._lock is not exchange.policy.lock:  # nothing of the earlier one may stay
            self._lock = exchange.policy.lock
            exchange.record |= {"mapping": None, "tool_definition": None}
        server = exchange.policy.lock.servers.get(name)
        unknown = {"id": server_uri(name), "name": UNREPORTED, "version": UNREPORTED}
        exchange.record["server"] = to_builtins(server.identity) if server else unknown
        if call.method == "tools/call" and isinstance(tool := call.params.get("name"), str):
            exchange.note["tool"] = tool[:128]
        if server is None:
            raise unknown_server(self._gateway, name)
        if call.refusal:
            raise bind.not_mapped(*call.refusal)
        if exchange.whole is None:
            why = f"No decision can be bound to this request: {call.flaw}."
            raise bind.not_mapped(why, "Correct it, then call again.")
        if member := bind.disguised_member(call.params):
            why = f"Some servers would read another member of `params` as `{member}`."
            raise bind.not_mapped(why, "Leave it out.")
        task_id = call.params.get("taskId") if call.method in bind.TASK_METHODS else None
        task = self._session.tasks.get(task_id) if isinstance(task_id, str) else None
        mapped = bind.find_mapping(call, server, task, self._review)
        exchange.mapped_as(to_builtins(mapped.mapping))
        if task:
            exchange.note["tool"] = task.tool
        bound = bind.bind(call, exchange.whole, server, mapped, task)
        exchange.note["fingerprint"] = bound.fingerprint
        return bound

    def _review(self) -> str:
        return self._gateway.instance.command("review", self._session.server)

    async def _reviewed_callee(self, bound: Bound) -> Callee:
        """MG1-008: the server as it is now must be the server that was reviewed."""
        exchange, upstream = self._exchange, self._session.upstream
        if bound.mapped.builtin:
            exchange.record["tool_definition"] = Builtin.definition(bound.mapped).held()
            return Builtin(self._gateway, self._session, exchange.policy)
        try:
            server, limits = bound.server, exchange.policy.limits
            callee, listing = upstream.current(server) or await upstream.refresh_tools(
                server, limits
            )
        except ServerFault as fault:
            exchange.record["tool_definition"] = None
            raise Refusal(
                Cause.UNREVIEWED_CHANGE,
                f"The server's tools could not be compared with their review. {fault.cause}",
                f"Tell the user. {fault.fix or f'`{self._review()}` shows more.'}",
            ) from None
        identity = {"name": listing.name, "version": listing.version}
        exchange.record["server"] = to_builtins(bound.server.identity) | identity
        definition = listing.tools.get(bound.mapped.mapping.tool)
        exchange.record["tool_definition"] = definition and definition.held()
        bind.check_pins(bound, listing, self._review)
        return callee

    def _veto(self) -> None:
        if self._gateway.store.state.halt:
            raise unusable("The operator has halted all calls.", advice="Tell the user.")
        if why := self._call.withdrawn or (self._session.gone() and ABANDONED):
            raise unusable(why, advice="")
        now, name = self._gateway.policies.latest, self._session.server
        if now.lock is not self._lock and (
            authorize.rests_on(now.lock, now.trust, name)
            != authorize.rests_on(self._lock, self._exchange.policy.trust, name)
        ):
            raise unusable("A review or a revocation has changed what the decision rested on.")

    async def _release(
        self, bound: Bound, callee: Callee, attempt: Attempt, admit: Signed
    ) -> tuple[Release, Reply]:
        call, gateway = self._call, self._gateway
        proofs = Proofs(gateway, self._session, self._exchange, bound, attempt, admit)
        release = Release(self._exchange, attempt, admit, gateway.uses, proofs, self._veto)
        reply = Reply(call.id)
        may_ask = not (output.is_guarded(bound.mapped.controls) or self._on_behalf)

        async def write(last_check: LastCheck) -> None:
            nonlocal reply
            try:
                # Half a line would end the server, and with it the other calls that it has.
                with call.waiting(self._seconds(bound), too_late=lambda: release.began):
                    reply = await callee.forward(call.message, call.line, last_check, may_ask)
                    call.may_report = may_ask
                    return
            except NotWritten as error:
                raise unusable(str(error) or "The server ended just before the write.") from None
            if not release.began:
                raise unusable(call.withdrawn or "The server is not reading its input.")
            reply.settle(None, "The server stopped reading in the middle of the call.", False)

        if not callee.is_ready():  # waiting here, not after the final observation, spares the guard
            with call.waiting(self._exchange.policy.limits.authorization_seconds):
                await callee.ready()
        await release.run(write)
        return release, reply

    def _seconds(self, bound: Bound) -> int:
        return bound.mapped.controls.call_seconds or self._exchange.policy.limits.call_seconds

    async def _conclude(
        self, bound: Bound, callee: Callee, attempt: Attempt, release: Release, reply: Reply
    ) -> Json:
        """The call was written, so whatever happens now it gets a terminal event (MG1-010)."""
        exchange, call = self._exchange, self._call
        with call.waiting(self._seconds(bound)):
            await reply.done.wait()
        call.may_report = False
        attempt.signer = self._gateway.store.signer  # its key may have been revoked meanwhile
        failure = reply.failure
        if not reply.done.is_set():
            failure = call.withdrawn or f"The server gave no answer in {self._seconds(bound)} s."
            callee.abandon(reply, failure)
        observed: Json = {"released_after_valid_until": True} if release.late else {}
        if reply.arrived:  # MG1-015
            observed["forward_completed_at"] = timestamp(exchange.clock.wall())
            exchange.record["forwarded"]["forward_completed_at"] = observed["forward_completed_at"]
        if bound.fingerprint in self._gateway.store.state.unknown_outcomes:
            exchange.note["sets"] = set_unknown_outcome(bound.fingerprint, None)
        if reply.response is not None:
            try:
                answer = content(await self._shaped(bound, attempt, reply.response))
            except Unreadable as error:
                failure = f"The server's answer cannot be used: {error}."
            else:
                exchange.record["server_response"] = answer.held()
                observed["response_digest"] = answer.digest
                state = terminal_state(answer.value)
                residual = "The server has not finished the call." if state == "unknown" else ""
                at = exchange.clock.wall()
                terminal = attempt.terminal(at, state, residual=residual, **observed)
                why = exchange.note["why"] if reply.withheld else self._why(reply.response, state)
                exchange.end_attempt(terminal, f"{why}; {reply.masked}" if reply.masked else why)
                returned = as_returned(answer.value)
                return await exchange.finish(returned, returned=returned is not answer.value)
        return await self._unanswered(attempt, failure, observed)

    def _why(self, response: Json, state: str) -> str:
        why: str = self._exchange.note["why"]
        if state == "succeeded":
            return why
        if state != terminal_state(response):
            return f"{why}; it ran, and the gateway marked its answer as an error"
        if state == "failed":
            return f"{why}; the server reported an error"
        is_task = response["result"]["resultType"] == "task"
        return f"{why}; the server {'made it a task' if is_task else 'asked for input'}"

    async def _shaped(self, bound: Bound, attempt: Attempt, response: Json) -> Json:
        """Output controls are a stage of the server, so the evidence binds what they give."""
        exchange, session = self._exchange, self._session
        mapped, controls = bound.mapped, bound.mapped.controls
        if self._on_behalf:
            self._call.unshaped, mapped = response, output.unattended(mapped)
        remark = ""
        if controls.read_back:
            remark = await readback.confirm(
                lambda read: govern(self._gateway, session, read, exchange.id),
                exchange,
                attempt,
                controls.read_back,
                response,
            )
        stage = output.Stage(bound.server, mapped, self._call.message, exchange.id)
        response = await stage.apply(response, exchange.policy.point.checkers[session.server])
        if stage.salt:
            exchange.note["digest_salt"] = stage.salt
        if stage.quarantined:
            about = {"server": session.server, "tool": bound.mapped.mapping.tool}
            exchange.keep_in_quarantine(stage.quarantined, about)
        task_id = rpc.member(response, "result", "taskId")
        is_task = rpc.member(response, "result", "resultType") == "task"
        if is_task and isinstance(task_id, str) and len(task_id) <= _LONGEST_TASK_ID:
            target = bound.action["target"]["uri"]
            session.tasks.setdefault(task_id, Task(bound.mapped.mapping.tool, target))
            if len(session.tasks) > _MOST_TASKS:
                del session.tasks[next(iter(session.tasks))]
        return readback.with_remark(response, remark, self._call.method) if remark else response

    async def _unanswered(self, attempt: Attempt, failure: str, observed: Json) -> Json:
        exchange, call = self._exchange, self._call
        refusal = Refusal(
            Cause.FORWARD_FAILED, failure, "Find out what it did before you make it again."
        )
        residual = f"{failure} Whether the server acted is not known."
        terminal = attempt.terminal(
            exchange.clock.wall(), "unknown", reason=refusal.reason, residual=residual, **observed
        )
        exchange.end_attempt(terminal, brief(failure, 400))
        exchange.note["code"] = refusal.cause.code
        # A client that cancels knows that it did. Otherwise a person should look.
        if call.method in bind.RECORDED_METHODS and call.withdrawn in ("", STOPPED):
            exchange.note["uncertain"] = True
        return await exchange.finish(refusal.response(call.id, attempt.request.id), returned=True)
