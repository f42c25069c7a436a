"""What local servers last wrote to standard error, held in the launcher's memory alone."""

import os
import time
from collections import deque

from ecl_sidecar.output.masker import ServerMasker

_BYTES_KEPT, _CHUNK_COST, _PROCESSES_KEPT = 128 << 10, 64, 4


class StderrLog:
    """The end of one process's standard error. It can be read only through the masker.

    `recent` is shared by the server's processes, and holds the logs of the last few that wrote.
    """

    def __init__(self, masker: ServerMasker, recent: list["StderrLog"]) -> None:
        self._masker, self._recent = masker, recent
        self._chunks: deque[tuple[int, bytes]] = deque()
        self._size, self._is_cut = 0, False
        self.started_at = time.time_ns()
        self.ended_at: int | None = None

    def add(self, chunk: bytes) -> None:
        while self._size > _BYTES_KEPT:
            self._size -= len(self._chunks.popleft()[1]) + _CHUNK_COST
            self._is_cut = True
        self._chunks.append((time.time_ns(), chunk))
        self._size += len(chunk) + _CHUNK_COST
        self._recent[:] = [*(e for e in self._recent if e is not self), self][-_PROCESSES_KEPT:]

    async def text(self, until: int | None = None) -> str:
        """Either cut may split a secret, and neither shows a part of it. Raises `ServerFault`."""
        masker = await self._masker.current()

        def masked(end: int | None) -> str:
            chunks = (chunk for at, chunk in self._chunks if end is None or at <= end)
            return masker.text(b"".join(chunks).decode(errors="replace"))

        text = masked(None)
        if until is not None:
            text = os.path.commonprefix([text, masked(until)])  # noqa: RUF071
        return text[masker.longest :] if self._is_cut else text
