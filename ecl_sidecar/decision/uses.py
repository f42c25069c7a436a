"""The uses of each authorization, counted in this one instance (MG1-005)."""

import threading
from collections import deque

from ecl_sidecar.ecl.models.dcmp import Authorization
from ecl_sidecar.ecl.timestamps import SECOND


def _key(authorization: Authorization) -> int:
    """A hash saves memory. Ids that collide share a count, which can only refuse a call."""
    return hash(authorization.authorization_id)


class UseCounter:
    """Counts the uses of each authorization until it expires."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        """Orders steps 1 and 5 of MG1-014 with every other use. Hold it for the methods below."""
        self._counts: dict[int, int] = {}
        self._expiries: deque[tuple[int, list[int]]] = deque()
        """A time, and authorizations that have all ended by then."""

    def count(self, authorization: Authorization) -> int:
        return self._counts.get(_key(authorization), 0)

    def consume(self, authorization: Authorization, now: int, valid_until: int) -> bool:
        while self._expiries and self._expiries[0][0] <= now:
            for key in self._expiries.popleft()[1]:
                del self._counts[key]
        single = authorization.use_policy == "single_use"
        key, used = _key(authorization), self.count(authorization)
        if used >= (1 if single else authorization.max_uses or 1):
            return False
        if key not in self._counts:
            if not self._expiries or self._expiries[-1][0] < valid_until:
                self._expiries.append((valid_until + SECOND, []))
            self._expiries[-1][1].append(key)
        self._counts[key] = used + 1
        return True

    def restore(self, authorization: Authorization) -> None:
        if self.count(authorization):
            self._counts[_key(authorization)] -= 1
