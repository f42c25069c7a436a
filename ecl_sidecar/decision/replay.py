"""Remembering what may be used only once, for as long as it could be used at all."""

import heapq


class Once:
    def __init__(self) -> None:
        self._used: set[str] = set()
        self._ends: list[tuple[int, str]] = []

    def __contains__(self, name: str) -> bool:
        return name in self._used

    def use(self, name: str, now: int, until: int) -> bool:
        """False if it was used before."""
        while self._ends and self._ends[0][0] < now:
            self._used.discard(heapq.heappop(self._ends)[1])
        if name in self._used:
            return False
        self._used.add(name)
        heapq.heappush(self._ends, (until, name))
        return True
