"""Rate limits over a sliding minute. Every call spends budget, even one that is refused."""

from collections import defaultdict, deque

from ecl_sidecar.ecl.timestamps import SECOND

_MINUTE = 60 * SECOND


class RateLimiter:
    """Counts calls against budgets, each named by what it limits, such as `the server git`."""

    def __init__(self) -> None:
        self._calls: defaultdict[str, deque[int]] = defaultdict(deque)

    def left(self, budget: str, limit: int, now: int) -> int:
        calls = self._calls[budget]
        while calls and (calls[0] <= now - _MINUTE or len(calls) > limit):
            calls.popleft()
        return limit - len(calls)

    def spend(self, limits: dict[str, int], now: int) -> str | None:
        """Returns the first budget that this call goes over."""
        exceeded = [name for name, limit in limits.items() if self.left(name, limit, now) == 0]
        for name in limits:
            self._calls[name].append(now)
        return exceeded[0] if exceeded else None
