"""Step 4: the release order of MG1-014, which is the only way by which a call reaches a server."""

import math
from typing import NamedTuple

from ecl_sidecar.decision.policy import Policy
from ecl_sidecar.ecl.dcmp import pre_release_obligations
from ecl_sidecar.ecl.findings import CLOCK_REGRESSED, EXPIRED
from ecl_sidecar.ecl.models.extensions import Discharge
from ecl_sidecar.ecl.refusals import REPLAY, Cause, Refusal
from ecl_sidecar.ecl.timestamps import MILLISECOND, instant
from ecl_sidecar.evidence.store import Unavailable
from ecl_sidecar.gateway.context import Gateway
from ecl_sidecar.gateway.pipeline.authorize import Decision
from ecl_sidecar.gateway.pipeline.bind import BoundCall, Callee
from ecl_sidecar.gateway.pipeline.exchange import Exchange, evidence_unavailable
from ecl_sidecar.gateway.pipeline.obligations import Prover, unproven
from ecl_sidecar.gateway.request import ABANDONED
from ecl_sidecar.output.stage import is_guarded
from ecl_sidecar.upstream.session import Reply
from ecl_sidecar.wire.channel import NotWritten

_AGAIN = "It is safe to make the call again."


class Sent(NamedTuple):
    """A call that was written, in whole or in part."""

    reply: Reply
    forwarded_at: int
    """The final observation (MG1-015)."""
    late: bool
    """The write returned after the authorization had ended."""
    answer_seconds: int


class _Reading(NamedTuple):
    monotonic: int
    wall: int


def _unusable(why: str, reason: str = EXPIRED, advice: str = _AGAIN) -> Refusal:
    return Refusal(Cause.AUTHORIZATION_UNUSABLE, why, advice, reason)


class Release:
    """The release of one admitted call."""

    def __init__(
        self, gateway: Gateway, exchange: Exchange, bound: BoundCall, admit: Decision
    ) -> None:
        if not (authorization := admit.response.payload.authorization):
            raise ValueError("only an admit can be released")
        self._gateway, self._uses, self._clock = gateway, gateway.uses, gateway.clock
        self._exchange, self._bound, self._admit = exchange, bound, admit
        self._authorization = authorization
        self._valid_from = instant(authorization.valid_from)
        self._valid_until = instant(authorization.valid_until)
        self._guard_ms = exchange.policy.limits.release_guard_ms
        self._guard = self._guard_ms * MILLISECOND
        self._undischarged = pre_release_obligations(admit.response.payload)
        self._fresh_until = math.inf
        self._final = _Reading(0, 0)
        self._write_began = False

    async def run(self, callee: Callee) -> Sent:
        """Raises -31010, -31011 or -31006 if nothing was written."""
        call, limits = self._exchange.call, self._exchange.policy.limits
        if not callee.is_ready():  # waiting here, not after the final observation, spares the guard
            with call.waiting(limits.authorization_seconds):
                await callee.ready()
        prover = Prover(self._gateway, self._exchange, self._bound, self._admit)
        prover.check_declared(self._undischarged)
        try:
            await self._steps(prover)
        except Unavailable as error:  # MG1-017
            if self._admit.attempt.authority:
                with self._uses.lock:
                    self._uses.restore(self._authorization)
            raise self._first_cause(evidence_unavailable(error)) from None
        except Refusal as refusal:
            raise self._first_cause(refusal) from None
        seconds = self._bound.mapped.controls.call_seconds or limits.call_seconds
        reply = await self._write(callee, seconds)
        return Sent(reply, self._final.wall, self._latest() >= self._valid_until, seconds)

    async def _steps(self, prover: Prover) -> None:
        """The six steps of MG1-014, under its own numbers."""
        exchange, attempt = self._exchange, self._admit.attempt
        exchange.record_release_guard(self._guard_ms)
        exchange.check_can_open()

        # 1. Consume one use.
        try:
            first, prior = self._consume()
        except Refusal:
            await exchange.commit("decided")  # MG1-006: a journal that fails is the earlier cause
            raise

        # 2 and 3. Record the consumption and the attempt.
        exchange.add("consumed", attempt.consumed(first.wall, prior + 1))
        exchange.add("prepared", prepared := attempt.prepared(max(first.wall, self._clock.wall())))
        await exchange.commit("prepared")

        # 4. Discharge the obligations.
        discharge = await self._discharge(prover) if self._undischarged else None

        # 5. The final observation.
        self._check_still_wanted()
        with self._uses.lock:
            final = self._final = self._read_clocks()
            self._check_proofs(final.wall + self._guard)
            drift = (final.wall - first.wall) - (final.monotonic - first.monotonic)
            if final.wall < first.wall or abs(drift) > self._guard:
                raise _unusable("The machine's clock jumped during the call.", CLOCK_REGRESSED)
            self._check_window(final.wall)

        # 6. Record the release. Only then may the request be written.
        exchange.add("released", attempt.released(final.wall, self._guard_ms, discharge))
        try:
            await exchange.commit("released", or_forget=True)
        except Unavailable:
            attempt.last = prepared
            raise

    def _consume(self) -> tuple[_Reading, int]:
        """Returns the first reading of the clocks, and the uses before this one."""
        with self._uses.lock:
            first = self._read_clocks()
            self._exchange.record_prior_uses(prior := self._uses.count(self._authorization))
            self._check_window(first.wall)
            if not self._uses.consume(self._authorization, first.wall, self._valid_until):
                raise _unusable("The call's authorization was already used.", REPLAY)
        return first, prior

    async def _discharge(self, prover: Prover) -> Discharge:
        discharge = await prover.discharge(self._undischarged)
        ends = [instant(each.fresh_until) for each in discharge.obligations if each.fresh_until]
        self._fresh_until, self._undischarged = min(ends, default=math.inf), []
        self._exchange.record_discharge(discharge)
        await self._exchange.commit("discharged")
        return discharge

    async def _write(self, callee: Callee, seconds: int) -> Reply:
        call = self._exchange.call
        interactive = not (is_guarded(self._bound.mapped.controls) or self._exchange.reads_back)
        try:
            # A line that has been begun must be finished, or the server would misread the next.
            with call.waiting(seconds, too_late=lambda: self._write_began):
                reply = await callee.forward(call.message, call.line, self._last_check, interactive)
                call.may_report = interactive
                return reply
        except NotWritten as error:
            raise _unusable(str(error) or "The server ended just before the write.") from None
        if not self._write_began:
            raise _unusable(call.withdrawn or "The server is not reading its input.")
        reply = Reply(call.id)
        reply.settle(None, "The server stopped reading in the middle of the call.", arrived=False)
        return reply

    def _last_check(self) -> None:
        """The transport runs this when its connection is open, just before the first byte."""
        self._check_still_wanted()
        latest = self._latest()
        self._check_proofs(latest)
        if latest - self._final.wall > self._guard:
            raise _unusable("The write to the server would not begin within the release guard.")
        if latest >= self._valid_until:
            raise _unusable("The call's authorization ran out before the write.")
        self._write_began = True

    def _check_still_wanted(self) -> None:
        """A halt, a cancellation or a review since the decision stops the call."""
        exchange, latest = self._exchange, self._gateway.policies.latest
        if self._gateway.store.is_halted():
            raise _unusable("The operator has halted all calls.", advice="Tell the user.")
        if exchange.connection.is_gone() or exchange.call.withdrawn:  # the first may set the second
            raise _unusable(exchange.call.withdrawn or ABANDONED, advice="")
        server, policy = exchange.connection.server, exchange.policy
        if latest is not policy and _basis(latest, server) != _basis(policy, server):
            raise _unusable("A review or a revocation has changed what the decision rested on.")

    def _read_clocks(self) -> _Reading:
        """Monotonic first, so that a pause between the two can only shorten the window."""
        return _Reading(self._clock.monotonic(), self._clock.wall())

    def _latest(self) -> int:
        """The final observation, plus the time since by the monotonic clock."""
        return self._final.wall + self._clock.monotonic() - self._final.monotonic

    def _check_window(self, now: int) -> None:
        if now < self._valid_from or now + self._guard >= self._valid_until:
            raise _unusable("The call's authorization is not valid for long enough.")

    def _check_proofs(self, until: int) -> None:
        if until >= self._fresh_until:
            raise unproven("A proof that the decision asks for went stale before the release.")

    def _first_cause(self, refusal: Refusal) -> Refusal:
        """MG1-006: an obligation not yet discharged comes before any other cause here."""
        if self._undischarged and refusal.cause is not Cause.OBLIGATION_UNPROVEN:
            return unproven("An obligation of the decision was not proven.", refusal.why)
        return refusal


def _basis(policy: Policy, server: str) -> tuple[object, ...]:
    """What must not change between an admit for that server and its release."""
    lock, claim = policy.lock, policy.lock.claim
    parties = claim.decision, claim.obligations, lock.services, policy.trust.document.revocations
    return lock.servers.get(server), claim.servers.get(server), lock.rules, parties
