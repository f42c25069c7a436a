"""The release order of MG1-014: the only way by which a call reaches a server."""

import math
from collections.abc import Awaitable, Callable
from typing import NamedTuple, Protocol

from ecl_sidecar.decision.uses import UseCounter
from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.dcmp import pre_release_obligations
from ecl_sidecar.ecl.events import Attempt
from ecl_sidecar.ecl.refusals import CLOCK_REGRESSED, EXPIRED, REPLAY, Cause, Refusal
from ecl_sidecar.ecl.signing import Signed
from ecl_sidecar.ecl.timestamps import MILLISECOND, instant, timestamp
from ecl_sidecar.evidence.store import Unavailable
from ecl_sidecar.gateway.pipeline.exchange import Exchange

_AGAIN = "It is safe to make the call again."


class Prover(Protocol):
    """Discharges the pre-release obligations of one admit (MG1-013). Both methods raise -31010."""

    def check_declared(self, obligations: list[Json], response: Signed) -> None:
        """Whether the claim declares a way to prove each. It asks nobody."""

    async def discharge(self, obligations: list[Json], exchange: Exchange) -> list[Json]:
        """One entry for each obligation. The proofs are added to the exchange."""


class Reading(NamedTuple):
    monotonic: int
    wall: int


def unusable(why: str, reason: str = EXPIRED, advice: str = _AGAIN) -> Refusal:
    return Refusal(Cause.AUTHORIZATION_UNUSABLE, why, advice, reason)


def unproven(why: str, detail: str = "") -> Refusal:
    return Refusal(Cause.OBLIGATION_UNPROVEN, why, "Tell the user.", detail=detail)


def unrecorded(error: Unavailable) -> Refusal:
    why = f"The gateway cannot write its evidence ({error})."
    return Refusal(Cause.EVIDENCE_UNAVAILABLE, why, "Tell the user, and try again later.")


class Release:
    """`veto` raises if the call was withdrawn or the gateway halted since the decision."""

    def __init__(
        self,
        exchange: Exchange,
        attempt: Attempt,
        admit: Signed,
        uses: UseCounter,
        prover: Prover,
        veto: Callable[[], None],
    ) -> None:
        self._exchange, self._attempt, self._admit = exchange, attempt, admit
        self._uses, self._prover, self._veto, self._clock = uses, prover, veto, exchange.clock
        self._authorization = admit.payload.authorization
        self._valid_from = instant(self._authorization["valid_from"])
        self._valid_until = instant(self._authorization["valid_until"])
        self._guard_ms = exchange.policy.limits.release_guard_ms
        self._guard = self._guard_ms * MILLISECOND
        self._undischarged = pre_release_obligations(admit.payload)
        self._fresh_until = math.inf
        self._final = Reading(0, 0)
        self.began = False
        """The last check passed, so some of the request may have been written."""
        self.late = False

    async def run(self, write: Callable[[Callable[[], None]], Awaitable[None]]) -> None:
        """Raises `Refusal` unless `write` was allowed. `write` gets the last check to make."""
        if self._undischarged:
            self._prover.check_declared(self._undischarged, self._admit)
        try:
            await self._steps()
        except Unavailable as error:  # MG1-017
            if self._attempt.authority:
                with self._uses.lock:
                    self._uses.restore(self._authorization)
            raise self._first_cause(unrecorded(error)) from None
        except Refusal as refusal:
            raise self._first_cause(refusal) from None
        await write(self._last_check)
        self.late = self._latest() >= self._valid_until  # MG1-015
        self._exchange.record["forwarded"] = {"forwarded_at": timestamp(self._final.wall)}

    async def _steps(self) -> None:
        exchange, attempt = self._exchange, self._attempt
        exchange.record["release_guard_milliseconds"] = self._guard_ms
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
        discharge = await self._discharge() if self._undischarged else None

        # 5. The final observation.
        self._veto()
        with self._uses.lock:
            final = self._final = self._read_clocks()
            self._check_proofs(final.wall + self._guard)
            drift = (final.wall - first.wall) - (final.monotonic - first.monotonic)
            if final.wall < first.wall or abs(drift) > self._guard:
                raise unusable("The machine's clock jumped during the call.", CLOCK_REGRESSED)
            self._check_window(final.wall)

        # 6. Record the release. Only then may the request be written.
        exchange.add("released", attempt.released(final.wall, self._guard_ms, discharge))
        try:
            await exchange.commit("released", or_forget=True)
        except Unavailable:
            attempt.last = prepared
            raise

    def _consume(self) -> tuple[Reading, int]:
        """The first reading of the clocks, and the uses before this one."""
        with self._uses.lock:
            first = self._read_clocks()
            prior = self._exchange.record["prior_uses"] = self._uses.count(self._authorization)
            self._check_window(first.wall)
            if not self._uses.consume(self._authorization, first.wall, self._valid_until):
                raise unusable("The call's authorization was already used.", REPLAY)
        return first, prior

    async def _discharge(self) -> Json:
        entries = await self._prover.discharge(self._undischarged, self._exchange)
        ends = [instant(each["fresh_until"]) for each in entries if "fresh_until" in each]
        self._fresh_until = min(ends, default=math.inf)
        self._exchange.record["obligation_discharge"] = discharge = {"obligations": entries}
        self._undischarged = []
        await self._exchange.commit("discharged")
        return discharge

    def _last_check(self) -> None:
        self._veto()
        latest = self._latest()
        self._check_proofs(latest)
        if latest - self._final.wall > self._guard:
            raise unusable("The write to the server would not begin within the release guard.")
        if latest >= self._valid_until:
            raise unusable("The call's authorization ran out before the write.")
        self.began = True

    def _read_clocks(self) -> Reading:
        """Monotonic first, so that a pause between the two can only shorten the window."""
        return Reading(self._clock.monotonic(), self._clock.wall())

    def _latest(self) -> int:
        """The final observation, plus the time since by the monotonic clock."""
        return self._final.wall + self._clock.monotonic() - self._final.monotonic

    def _check_window(self, now: int) -> None:
        if now < self._valid_from or now + self._guard >= self._valid_until:
            raise unusable("The call's authorization is not valid for long enough.")

    def _check_proofs(self, until: int) -> None:
        if until >= self._fresh_until:
            raise unproven("A proof that the decision asks for went stale before the release.")

    def _first_cause(self, refusal: Refusal) -> Refusal:
        """MG1-006: an obligation not yet discharged comes before any other cause here."""
        if self._undischarged and refusal.cause is not Cause.OBLIGATION_UNPROVEN:
            return unproven("An obligation of the decision was not proven.", refusal.why)
        return refusal
