"""Replay protection for approvals and proofs."""

import heapq


class ReplayCache:
    """Remembers each name that was used, until it would have expired anyway."""

    def __init__(self) -> None:
        self._used: set[str] = set()
        self._expiries: list[tuple[int, str]] = []

    def __contains__(self, name: str) -> bool:
        return name in self._used

    def use(self, name: str, now: int, until: int) -> bool:
        """False if it was used before."""
        while self._expiries and self._expiries[0][0] < now:
            self._used.discard(heapq.heappop(self._expiries)[1])
        if name in self._used:
            return False
        self._used.add(name)
        heapq.heappush(self._expiries, (until, name))
        return True
