"""Step 5: the answer to a written call, its output controls, and its terminal event (MG1-010)."""

import secrets

from msgspec import UNSET

from ecl_sidecar.ecl.canonical import Content, Json, content
from ecl_sidecar.ecl.models.common import Digest, Maybe
from ecl_sidecar.ecl.models.ebmp import TerminalState
from ecl_sidecar.ecl.record.responses import as_returned, terminal_state
from ecl_sidecar.ecl.refusals import Cause, Refusal
from ecl_sidecar.ecl.timestamps import timestamp
from ecl_sidecar.gateway.context import Gateway, Task
from ecl_sidecar.gateway.pipeline.authorize import Decision
from ecl_sidecar.gateway.pipeline.bind import BoundCall, Callee
from ecl_sidecar.gateway.pipeline.exchange import Exchange
from ecl_sidecar.gateway.pipeline.readback import with_remark
from ecl_sidecar.gateway.pipeline.release import Sent
from ecl_sidecar.gateway.request import RECORDED_METHODS, STOPPED
from ecl_sidecar.output import stage as output
from ecl_sidecar.text import brief
from ecl_sidecar.upstream.transport import Declined
from ecl_sidecar.wire import mcp, rpc


class Recorder:
    """Ends the exchange of a written call, by `record_answer` or by `record_unknown`."""

    def __init__(
        self, gateway: Gateway, exchange: Exchange, bound: BoundCall, admit: Decision, sent: Sent
    ) -> None:
        self._gateway, self._exchange, self._bound = gateway, exchange, bound
        self._admit, self._sent = admit, sent
        self._completed_at: str | None = None
        self._salt = ""

    async def wait_for_answer(self, callee: Callee) -> Json | None:
        """The server's response. Without one, the reply's `failure` says why."""
        call, reply, seconds = self._exchange.call, self._sent.reply, self._sent.answer_seconds
        await call.wait_for(reply.done, seconds)
        call.may_report = False
        self._admit.attempt.signer = self._gateway.store.signer  # its key may have been revoked
        if not reply.is_settled:
            reply.failure = call.withdrawn or f"The server gave no answer in {seconds} s."
            callee.abandon(reply, reply.failure)
        if reply.arrived:  # MG1-015
            self._completed_at = timestamp(self._gateway.clock.wall())
        self._exchange.record_forward(timestamp(self._sent.forwarded_at), self._completed_at)
        if self._bound.effect in self._gateway.store.state.unknown_outcomes:
            self._exchange.clear_unknown_outcome(self._bound.effect)
        return reply.response

    async def apply_output_controls(self, response: Json, remark: str) -> Content:
        """They are a stage of the server, so the evidence binds what they give."""
        exchange, bound, mapped = self._exchange, self._bound, self._bound.mapped
        if exchange.reads_back:
            exchange.call.unshaped, mapped = response, output.unattended(mapped)
        call = exchange.call.message
        launch = bound.server.launch.in_project(bound.constraints.get("project", ()))
        stage = output.Stage(self._gateway.instance, launch, mapped, call, exchange.id)
        checker = exchange.policy.point.checkers[exchange.connection.server]
        hint = exchange.connection.upstream.project.why_no_repository(bound.server.launch)
        response = await stage.apply(response, checker, hint)
        if stage.salt:
            self._salt = stage.salt
            exchange.record_salt(stage.salt)
        if stage.quarantined:
            exchange.quarantine(stage.quarantined, mapped.mapping.tool)
        if rpc.member(response, "result", "resultType") == "task":
            task = Task(mapped.mapping.tool, bound.action.target.uri)
            exchange.connection.remember_task(response["result"].get("taskId"), task)
        return content(with_remark(response, remark, exchange.call.method) if remark else response)

    async def record_answer(self, response: Json, answer: Content) -> Json:
        """`response` is the server's own, and `answer` what the output controls made of it."""
        state, why = terminal_state(answer.value), self._admit.grounds
        if state != "succeeded" and not self._sent.reply.withheld:
            why = f"{why}; {_explain(response, state)}"
        if self._sent.reply.masked:
            why = f"{why}; {self._sent.reply.masked}"
        residual = "The server has not finished the call." if state == "unknown" else ""
        self._exchange.record_server_response(answer)
        self._end(state, why, residual, response_digest=Digest.of(answer.canonical))
        returned = as_returned(answer.value)
        return await self._exchange.finish(returned, is_servers=returned is answer.value)

    async def record_unknown(self, failure: str) -> Json:
        """-31009: the call was sent, and no usable answer came."""
        call, advice = self._exchange.call, "Find out what it did before you make it again."
        error = Refusal(Cause.FORWARD_FAILED, failure, advice)
        residual = f"{failure} Whether the server acted is not known."
        self._end("unknown", brief(failure, 400), residual, error.reason)
        # A client that cancels knows that it did. Otherwise a person should look.
        if call.method in RECORDED_METHODS and call.withdrawn in ("", STOPPED):
            self._exchange.flag_unknown_outcome()
        return await self._exchange.finish_with_error(error)

    async def record_declined(self, why: str) -> Json:
        """-31009 for a call that the server turned away, so its repeat needs no person.

        The record format has only the state `unknown` for a sent call without an MCP answer.
        """
        error = Refusal(Cause.FORWARD_FAILED, why, Declined.AGENT_ADVICE + self._servers_reason())
        error.fate = mcp.NOT_RUN
        residual = f"{why} That the server did not act rests on its HTTP status alone."
        self._end("unknown", brief(f"turned away: {why}", 400), residual, error.reason)
        return await self._exchange.finish_with_error(error)

    def _servers_reason(self) -> str:
        """Its own words, masked, if the agent may get any text of this tool's as it comes.

        Those of a 401 are left out, since they often show a part of the credential.
        """
        lost, controls = self._sent.reply.lost, self._bound.mapped.controls
        if not lost or lost.may_recover or lost.detail[:1] in ("", "<"):  # "<" opens a web page
            return ""
        if output.is_guarded(controls) or output.is_trimmed(controls):
            return ""
        return f" The rest of this message is the server's own text: {brief(lost.detail, 500)}"

    def _end(
        self,
        state: TerminalState,
        why: str,
        residual: str,
        reason: str | None = None,
        response_digest: Maybe[Digest] = UNSET,
    ) -> None:
        wire = self._sent.reply.wire  # what an adapted remote server really got and gave
        if wire and self._sent.reply.masked and not self._salt:  # or a secret could be guessed
            self._salt = secrets.token_hex(16)
            self._exchange.record_salt(self._salt)
        terminal = self._admit.attempt.terminal(
            self._gateway.clock.wall(),
            state,
            reason=reason,
            residual=residual,
            response_digest=response_digest,
            forward_completed_at=self._completed_at or UNSET,
            released_after_valid_until=self._sent.late or UNSET,
            more=[wire.extension(self._salt)] if wire else [],
        )
        self._exchange.end_attempt(terminal, why)


def _explain(response: Json, state: str) -> str:
    if state != terminal_state(response):
        return "it ran, and the gateway marked its answer as an error"
    if state == "failed":
        return "the server reported an error"
    is_task = response["result"].get("resultType") == "task"
    return "the server made it a task" if is_task else "the server asked for input"
