"""The uses of each authorization, counted in this one instance (MG1-005)."""

import threading
from collections import deque

from ecl_sidecar.ecl.canonical import Json


class Uses:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        """Orders steps 1 and 5 of MG1-014 with every other use. Hold it for the methods below."""
        self._counts: dict[str, int] = {}
        self._expiries: deque[tuple[int, str]] = deque()

    def count(self, authorization: Json) -> int:
        return self._counts.get(authorization["authorization_id"], 0)

    def consume(self, authorization: Json, now: int, valid_until: int) -> bool:
        while self._expiries and self._expiries[0][0] <= now:
            self._counts.pop(self._expiries.popleft()[1], None)
        single = authorization["use_policy"] == "single_use"
        identifier, used = authorization["authorization_id"], self.count(authorization)
        if used >= (1 if single else authorization.get("max_uses", 1)):
            return False
        if identifier not in self._counts:
            self._expiries.append((valid_until, identifier))
        self._counts[identifier] = used + 1
        return True

    def restore(self, authorization: Json) -> None:
        if self.count(authorization):
            self._counts[authorization["authorization_id"]] -= 1
