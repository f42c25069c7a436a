"""The evidence of one call, gathered in memory and made durable at each `commit` (MG1-016)."""

import contextlib
import logging

from msgspec import UNSET

from ecl_sidecar.claim.register import EVIDENCE_PROFILE
from ecl_sidecar.decision.policy import Policy
from ecl_sidecar.ecl.attempt import NOT_WRITTEN, STATE_OF_OUTCOME, Attempt
from ecl_sidecar.ecl.builders import decision_request
from ecl_sidecar.ecl.canonical import Content, Json, Unreadable, content
from ecl_sidecar.ecl.extensions import UNASKED_BINDING
from ecl_sidecar.ecl.findings import EXPIRED
from ecl_sidecar.ecl.models.common import Digest, Extension, Payload, Resource
from ecl_sidecar.ecl.models.dcmp import Action, DecisionRequest
from ecl_sidecar.ecl.models.ebmp import Event, Execution, TerminalState
from ecl_sidecar.ecl.models.extensions import Discharge, UnaskedBinding
from ecl_sidecar.ecl.models.record import Mapping, Server
from ecl_sidecar.ecl.refusals import Cause, Refusal
from ecl_sidecar.ecl.signing import Signed
from ecl_sidecar.ecl.timestamps import MILLISECOND, timestamp
from ecl_sidecar.evidence import entries, state
from ecl_sidecar.evidence.store import Unavailable
from ecl_sidecar.gateway.context import ConnectionState, Gateway, Task
from ecl_sidecar.gateway.request import RECORDED_METHODS, Request
from ecl_sidecar.text import brief
from ecl_sidecar.wire import mcp

_MOST_REWRITTEN = 10_000
"""A number that is not a plain integer is slow to canonicalize, which blocks every other call."""

log = logging.getLogger(__name__)


def evidence_unavailable(error: Unavailable) -> Refusal:
    why = f"The gateway cannot write its evidence ({error})."
    return Refusal(Cause.EVIDENCE_UNAVAILABLE, why, "Tell the user, and try again later.")


class Exchange:
    """One call's evidence. Its methods add to the next entry of the journal, and only they do."""

    def __init__(
        self, gateway: Gateway, connection: ConnectionState, call: Request, reads_back: str | None
    ) -> None:
        self._instance, self._store, self.clock = gateway.instance, gateway.store, gateway.clock
        self.connection, self.call, self.reads_back = connection, call, reads_back
        self._policy = gateway.policies.current()
        self._journal = self._store.begin()
        self.id = self._journal.id
        self._began, received = self.clock.monotonic(), timestamp(self.clock.wall())
        self._attempts = 0
        self._attempt: Attempt | None = None
        self._attempt_ended = False
        self._added: set[str] = set()
        self._signed: entries.Roles = []
        self._record = entries.RecordMembers(mcp_revision=mcp.REVISION, received_at=received)
        self._committed = entries.Note()
        self._note = entries.Note(
            received, brief(call.method), connection.server, connection.id, reads_back
        )
        if call.is_tool_call and call.name is not None:
            self._note.tool = call.name[:128]
        self.content = self._read_call()
        """The call in RFC 8785 form, unless it has none."""
        self._record.call = (
            self.content.held() if self.content else {"text_digest": Digest.of(call.line)}
        )
        if not (self.content and 0 < len(call.method) <= 256):
            self._note.unpublishable = True

    def _read_call(self) -> Content | None:
        try:
            return None if self.call.flaw else content(self.call.message, _MOST_REWRITTEN)
        except Unreadable as error:
            self.call.flaw = str(error)
            return None

    @property
    def policy(self) -> Policy:
        """The one snapshot under which the current attempt is bound, decided and released."""
        return self._policy

    def start_over(self, policy: Policy) -> None:
        """Prepares for another attempt. Nothing that an earlier policy mapped stays."""
        if policy is not self._policy:
            self._record.mapping = self._record.tool_definition = None
        self._policy, self._attempt, self._attempt_ended = policy, None, False

    def record_server(self, identity: Server) -> None:
        self._record.server = identity

    def record_mapping(self, mapping: Mapping, task: Task | None) -> None:
        # A record holds numbers rounded, so with a mapping such a call could look decidable.
        if self.content and self.content.exact:
            self._record.mapping = mapping
        if task:
            self._note.tool = task.tool
        if self._record.mapping and self.call.method not in RECORDED_METHODS:
            self._note.unpublishable = True

    def record_fingerprint(self, fingerprint: str) -> None:
        self._note.fingerprint = fingerprint

    def record_tool_definition(self, definition: Content | None) -> None:
        self._record.tool_definition = definition and definition.held()

    def record_no_decision(self, decision: entries.NoDecision) -> None:
        self._record.decision = decision

    def record_release_guard(self, milliseconds: int) -> None:
        self._record.release_guard_milliseconds = milliseconds

    def record_prior_uses(self, count: int) -> None:
        self._record.prior_uses = count

    def record_discharge(self, discharge: Discharge) -> None:
        self._record.obligation_discharge = discharge

    def record_forward(self, at: str, completed_at: str | None) -> None:
        self._record.forwarded = entries.Forwarded(at, completed_at)

    def record_server_response(self, response: Content) -> None:
        self._record.server_response = response.held()

    def record_salt(self, salt: str) -> None:
        self._note.digest_salt = salt

    def record_read_back(self, outcome: str, event: Signed[Payload]) -> None:
        self._note.read_back = outcome
        self.add("read_back", event)

    def flag_unknown_outcome(self) -> None:
        self._note.unknown_outcome = True

    def clear_unknown_outcome(self, fingerprint: str) -> None:
        self._note.sets = (self._note.sets or {}) | state.set_unknown_outcome(fingerprint, None)

    def quarantine(self, response: Content, tool: str) -> None:
        """The response goes in the journal, but in neither the record nor the log."""
        data, now, server = response.canonical, timestamp(self.clock.wall()), self.connection.server
        held = state.QuarantinedResult(server, tool, self.id, now, Digest.of(data).value, len(data))
        self._note.quarantined = data.decode()
        self._note.sets = (self._note.sets or {}) | state.start_quarantine(held)

    def build_request(
        self, action: Action, constraints: Json, binding: Extension
    ) -> DecisionRequest:
        """An unsigned decision request for the next attempt."""
        self._attempts += 1
        return decision_request(
            self._policy.signer,
            f"{self._instance.urn}:{self.id}:{self._attempts}",
            actor=self._instance.actor,
            action=action,
            constraints=constraints,
            extensions=[binding],
            at=self.clock.wall(),
            validity_seconds=self._policy.limits.authorization_seconds,
        )

    def begin_attempt(
        self, request: DecisionRequest, role: entries.Role = "decision_request"
    ) -> Attempt:
        self._attempt = Attempt(self._policy.signer, self._policy.signer.sign(request))
        self.add(role, self._attempt.request)
        return self._attempt

    def add(self, role: entries.Role, signed: Signed[Payload]) -> None:
        if signed.id not in self._added:
            self._added.add(signed.id)
            self._signed.append((role, signed))

    def end_attempt(self, terminal: Signed[Event[Execution]], why: str) -> None:
        self.add("terminal", terminal)
        self._attempt_ended = True
        self._note.outcome, self._note.why = terminal.payload.event.state, why

    def check_can_open(self) -> None:
        """Raises `Unavailable` if it is already known that the journal cannot be opened."""
        self._store.check_can_open(self._journal)

    async def commit(self, kind: str, *, or_forget: bool = False) -> None:
        """Raises `Unavailable`. The entry then goes with the next one, unless `or_forget`."""
        lines, note = self._journal.lines, self._note
        lines.append(
            entries.entry_line(self.id, len(lines), kind, self._record, self._signed, note)
        )
        self._committed = self._committed.updated(note)
        self._record, self._signed, self._note = entries.RecordMembers(), [], entries.Note()
        try:
            await self._store.flush(self._journal)
        except Unavailable:
            if or_forget:
                self._journal.retract()
            raise

    async def refuse(self, refusal: Refusal) -> Json:
        """Ends an exchange whose call was not written, in the state that MG1-010 gives."""
        why = self._note.why = refusal.detail or refusal.why
        if not self._attempt_ended:
            attempt = self._attempt or self._unasked_attempt()
            outcome = attempt.response.payload.outcome if attempt.response else None
            ended: TerminalState = "denied"
            reason, residual = refusal.reason, ""
            if attempt.authority:  # EBMP2-053
                ended, residual = "cancelled", f"{NOT_WRITTEN} {refusal.why}"
            elif refusal.cause is Cause.AUTHORIZATION_UNUSABLE and reason == EXPIRED:
                ended = "expired_before_release"
            elif outcome in STATE_OF_OUTCOME:
                ended, reason = STATE_OF_OUTCOME[outcome], None
            at = self.clock.wall()
            self.end_attempt(attempt.terminal(at, ended, reason=reason, residual=residual), why)
        return await self.finish_with_error(refusal)

    def _unasked_attempt(self) -> Attempt:
        """An event must belong to a request, so one is signed that no decision point is sent."""
        action = Action(
            action_id="",
            action_class="ecl.action.ai-proposed-operation.v1",
            operation="unasked",
            target=Resource(uri=f"{self._instance.urn}:gateway"),
            parameters_digest=Digest.of(b"{}"),
            risk_class="ecl.risk.high.v1",
            required_evidence_profile=EVIDENCE_PROFILE,
        )
        binding = UnaskedBinding(
            text_digest=Digest.of(self.call.line),
            params_digest=Digest.of_json(self.call.params) if self.content else UNSET,
            call_digest=Digest.of(self.content.canonical) if self.content else UNSET,
        )
        request = self.build_request(action, {}, UNASKED_BINDING.entry(binding))
        attempt, self._attempt = self.begin_attempt(request, "unasked"), None  # no error names it
        return attempt

    async def finish_with_error(self, error: Refusal) -> Json:
        request_id = self._attempt.request.id if self._attempt else None
        response = self.call.with_revisions(error.response(self.call.id, request_id))
        self._note.code = response["error"]["code"]
        return await self.finish(response)

    async def finish(self, response: Json, *, is_servers: bool = False) -> Json:
        """Commits the terminal entry. The server's own response is not held a second time."""
        if not is_servers:  # the id of a call with no RFC 8785 form may have none either
            held = response if self.content else response | {"id": None}
            self._record.returned = content(held).held()
        self._record.returned_at = timestamp(self.clock.wall())
        self._note.ms = (self.clock.monotonic() - self._began) // MILLISECOND
        journaled = False
        with contextlib.suppress(Unavailable):  # MG1-017: the answer goes back all the same
            await self.commit("terminal")
            journaled = True
        summary = self._committed.summary(self.id)
        self._store.finish(self._journal, summary)
        if not (journaled or self._store.problem):  # MG1-016: from memory, before the answer
            await self._store.maintain()
        if summary.code:
            log.info("exchange %s: %s (%d)", self.id, summary.outcome, summary.code)
        return response
