"""The evidence of one request, gathered in memory and made durable at each `commit`."""

import contextlib
import logging

import msgspec

from ecl_sidecar.claim.register import EVIDENCE_PROFILE
from ecl_sidecar.clock import Clock
from ecl_sidecar.decision.policy import Policy
from ecl_sidecar.ecl.canonical import Content, Json, Unreadable, content, digest, digest_of
from ecl_sidecar.ecl.events import NOT_WRITTEN, STATE_OF_OUTCOME, Attempt
from ecl_sidecar.ecl.messages import METHOD_BINDING, decision_request, extension
from ecl_sidecar.ecl.refusals import EXPIRED, Cause, Refusal
from ecl_sidecar.ecl.signing import Signed
from ecl_sidecar.ecl.timestamps import MILLISECOND, timestamp
from ecl_sidecar.evidence.entries import Note, RecordMembers, Role, Roles, entry_line
from ecl_sidecar.evidence.state import QuarantinedResult, start_quarantine
from ecl_sidecar.evidence.store import Store, Unavailable
from ecl_sidecar.gateway.pipeline.bind import RECORDED_METHODS
from ecl_sidecar.gateway.request import Call
from ecl_sidecar.instance import Instance
from ecl_sidecar.text import brief
from ecl_sidecar.wire import mcp

_MOST_REWRITTEN = 10_000
"""Each such number is slow to write, a call is written many times, and no other runs meanwhile."""

log = logging.getLogger(__name__)


class Exchange:
    """`record`, `signed` and `note` collect what the next entry of the journal will hold."""

    def __init__(
        self, instance: Instance, store: Store, clock: Clock, policy: Policy, call: Call
    ) -> None:
        self._instance, self._store, self.clock = instance, store, clock
        self.policy, self.call = policy, call
        self._journal = store.begin()
        self.id = self._journal.id
        self._began, received = clock.monotonic(), timestamp(clock.wall())
        self._attempts = 0
        self._noted = Note()
        self._held: set[str] = set()
        self.attempt: Attempt | None = None
        self.terminal: Signed | None = None
        self.signed: Roles = []
        self.note: Json = {"at": received, "method": brief(call.method)}
        self.record: Json = {"mcp_revision": mcp.REVISION, "received_at": received}
        self.whole = self._hold_call()

    def _hold_call(self) -> Content | None:
        call, whole = self.call, None
        if not call.flaw:
            try:
                whole = content(call.message, _MOST_REWRITTEN)
            except Unreadable as error:
                call.flaw = str(error)
        exact = whole is not None and whole.exact
        self.record["call"] = (
            whole.held() if whole and exact else {"text_digest": digest(call.line)}
        )
        if not exact or not 0 < len(call.method) <= 256:
            self.note["unpublishable"] = True
        return whole

    def mapped_as(self, mapping: Json) -> None:
        self.record["mapping"] = mapping
        if self.call.method not in RECORDED_METHODS:  # the published format knows no others
            self.note["unpublishable"] = True

    def request(self, action: Json, constraints: Json, binding: Json) -> Json:
        """An unsigned decision request for the next attempt."""
        self._attempts += 1
        return decision_request(
            f"{self._instance.urn}:{self.id}:{self._attempts}",
            issuer=self.policy.signer.principal,
            actor=self._instance.actor,
            action=action,
            constraints=constraints,
            extensions=[binding],
            at=self.clock.wall(),
            validity_seconds=self.policy.limits.authorization_seconds,
        )

    def begin_attempt(self, request: Json, role: Role = "decision_request") -> Attempt:
        self.attempt = Attempt(self.policy.signer, self.policy.signer.sign(request))
        self.terminal = None
        self.add(role, self.attempt.request)
        return self.attempt

    def add(self, role: Role, signed: Signed) -> None:
        if signed.id not in self._held:
            self._held.add(signed.id)
            self.signed.append((role, signed))

    def end_attempt(self, terminal: Signed, why: str) -> Signed:
        self.terminal = terminal
        self.add("terminal", terminal)
        self.note |= {"outcome": terminal.payload["event"]["state"], "why": why}
        return terminal

    def keep_in_quarantine(self, response: Content, about: Json) -> None:
        """It goes in the journal, but in neither the record nor the log."""
        self.note["quarantined"] = response.canonical.decode()
        about = about | {"id": self.id, "at": timestamp(self.clock.wall())}
        about |= {"digest": response.digest["value"], "bytes": len(response.canonical)}
        self.note.setdefault("sets", {}).update(start_quarantine(QuarantinedResult(**about)))

    def check_can_open(self) -> None:
        """Raises `Unavailable`."""
        self._store.check_can_open(self._journal)

    async def commit(self, kind: str, *, or_forget: bool = False) -> None:
        """Raises `Unavailable`. The entry then goes with the next one, unless `or_forget`."""
        lines = self._journal.lines
        note, record = msgspec.convert(self.note, Note), RecordMembers(**self.record)
        lines.append(entry_line(self.id, len(lines), kind, record, self.signed, note))
        self._noted = self._noted.updated(note)
        self.record, self.signed, self.note = {}, [], {}
        try:
            await self._store.flush(self._journal)
        except Unavailable:
            if or_forget:
                self._journal.retract()
            raise

    async def refuse(self, refusal: Refusal) -> Json:
        """Ends an exchange whose request was not written."""
        answered = self.attempt and self.attempt.response
        response = refusal.response(self.call.id, self.attempt.request.id if self.attempt else None)
        why = refusal.detail or refusal.why
        if self.terminal is None:
            attempt = self.attempt or self._unasked()
            outcome = answered.payload["outcome"] if answered else None
            state, reason, residual = "denied", refusal.reason, ""
            if attempt.authority:  # EBMP2-053
                state, residual = "cancelled", f"{NOT_WRITTEN} {refusal.why}"
            elif refusal.cause is Cause.AUTHORIZATION_UNUSABLE and reason == EXPIRED:
                state = "expired_before_release"
            elif outcome in STATE_OF_OUTCOME:
                state, reason = STATE_OF_OUTCOME[outcome], None
            at = self.clock.wall()
            self.end_attempt(attempt.terminal(at, state, reason=reason, residual=residual), why)
        self.note |= {"why": why, "code": refusal.cause.code}
        return await self.finish(response, returned=True)

    def _unasked(self) -> Attempt:
        """An event must belong to a request, so one is signed that no decision point is sent."""
        call, nothing = self.call, digest(b"{}")
        action = {
            "action_class": "ecl.action.ai-proposed-operation.v1",
            "operation": "unasked",
            "target": {"uri": f"{self._instance.urn}:gateway"},
            "parameters_digest": nothing,
            "risk_class": "ecl.risk.high.v1",
            "required_evidence_profile": EVIDENCE_PROFILE,
        }
        held = {"text_digest": digest(call.line)}
        if self.whole and self.whole.exact:
            held["params_digest"] = digest_of(call.params)
            held["call_digest"] = self.whole.digest
        request = self.request(action, {}, extension(METHOD_BINDING, held))
        return self.begin_attempt(request, "unasked")

    async def finish(self, response: Json, *, returned: bool) -> Json:
        """`returned` is false when the response is the server's, which the record holds already."""
        if returned:
            # An id that RFC 8785 would round cannot be held, here or in the call.
            exact = self.whole and self.whole.exact
            self.record["returned"] = content(response if exact else response | {"id": None}).held()
        self.record["returned_at"] = timestamp(self.clock.wall())
        self.note["ms"] = (self.clock.monotonic() - self._began) // MILLISECOND
        journaled = False
        with contextlib.suppress(Unavailable):  # MG1-017: the answer goes back all the same
            await self.commit("terminal")
            journaled = True
        line = self._noted.summary(self.id)
        self._store.finish(self._journal, line)
        if not (journaled or self._store.problem):  # MG1-016: from memory, before the answer
            await self._store.maintain()
        if line.code:
            log.info("exchange %s: %s (%d)", self.id, line.outcome, line.code)
        return response
