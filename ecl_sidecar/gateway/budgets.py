"""Limits that all connections share: call rates, and back-pressure on floods."""

import asyncio

import anyio

from ecl_sidecar.claim.model import MIB, Limits
from ecl_sidecar.clock import Clock
from ecl_sidecar.decision.policy import Policy
from ecl_sidecar.decision.rate_limits import RateLimiter
from ecl_sidecar.decision.verdict import QUOTA_EXHAUSTED, Verdict, deny
from ecl_sidecar.gateway.request import Request

LARGE_BYTES = 64 << 10
_MOST_OPEN_BYTES = 128 * MIB
_POLL_SECONDS = 0.05


class TokenBucket:
    """A whole period's worth may go at once. After that, those who wait share the rate evenly."""

    def __init__(self, period_seconds: int, closed: anyio.Event) -> None:
        self._period, self._closed = period_seconds, closed
        self._spent, self._at, self._waiters = 0.0, 0.0, 0

    def try_take(self, amount: int, limit: int) -> bool:
        """False if less was left, in which case it takes what there was."""
        now = asyncio.get_running_loop().time()
        spent = max(0.0, self._spent - (now - self._at) * limit / self._period) + amount
        self._spent, self._at = min(spent, limit), now
        return spent <= limit

    async def wait(self, amount: int, limit: int, turn: anyio.Lock) -> None:
        """Waits as long as the amount takes to refill. `turn` is the connection's own."""
        async with turn:
            self._waiters += 1
            try:
                with anyio.move_on_after(self._waiters * amount * self._period / limit):
                    await self._closed.wait()
            finally:
                self._waiters -= 1


class Budgets:
    """The buckets slow a flood down, so that neither refusals nor large calls fill the disk."""

    def __init__(self, clock: Clock) -> None:
        self._clock, self._closed = clock, anyio.Event()
        self.rates = RateLimiter()
        self.refusals = TokenBucket(60, self._closed)
        self.evidence_bytes = TokenBucket(3600, self._closed)
        self.open_bytes = 0  # of the calls that all the connections hold
        self.waiting_bytes = 0  # of the messages in all their inboxes
        self.had_large_message = asyncio.Event()

    @property
    def closed(self) -> bool:
        return self._closed.is_set()

    def close(self) -> None:
        """Ends every wait, so that a flood cannot hold up a stop."""
        self._closed.set()

    async def make_room(self, size: int, limits: Limits, turn: anyio.Lock) -> None:
        """A large message waits before it is parsed, or each new connection would get a burst."""
        limit = limits.evidence_mib_per_hour * MIB
        if not self.evidence_bytes.try_take(size, limit):
            await self.evidence_bytes.wait(size, limit, turn)
            if self.closed:  # the wait was cut short, so the message stays unread
                await anyio.sleep_forever()
        while self.open_bytes + size > _MOST_OPEN_BYTES:
            await anyio.sleep(_POLL_SECONDS)

    def spend(self, policy: Policy, server: str, call: Request, calls: int) -> Verdict | None:
        """The denial that is due if the call goes over a limit. `calls` counts its connection's."""
        limits = rate_limits(policy, server, call.name)
        if limits and (budget := self.rates.spend(limits, self._clock.monotonic())):
            return deny(QUOTA_EXHAUSTED, f"`calls_per_minute` of {budget} is used up")
        cap = policy.limits.calls_per_connection
        if cap and calls > cap:
            return deny(QUOTA_EXHAUSTED, "`calls_per_connection` is used up")
        return None


def rate_limits(policy: Policy, server: str, tool: str | None) -> dict[str, int]:
    """Calls a minute, by the name of each budget that applies."""
    limits = {"the gateway": policy.limits.calls_per_minute}
    if declared := policy.lock.claim.servers.get(server):
        limits[f"the server {server}"] = declared.calls_per_minute
        if tool is not None and (own := (declared.tools | declared.methods).get(tool)):
            limits[f"{tool} of {server}"] = own.calls_per_minute
    return {name: limit for name, limit in limits.items() if limit}
