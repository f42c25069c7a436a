"""The limit on a local server's output, so that a flood slows only the server that sends it."""

from collections.abc import Callable

import anyio

_LINE_BYTES = 4 << 10
"""What a line counts for beyond its length, since each one is parsed."""
_LARGE_BYTES = 64 << 10
_BURST_SECONDS, _REPORT_SECONDS, _MAX_FREE_LINES = 4, 60, 256


class OutputMeter:
    """A token bucket. Answers are free, because the agent's own limits pace the requests."""

    def __init__(self, mib_per_second: int, on_limit: Callable[[str], None]) -> None:
        self._mib, self._on_limit = mib_per_second, on_limit
        self._paid_at = self._next_report = 0.0
        self._free_lines = [0, 0]  # small and large, so that progress cannot use up an answer's
        self._lifted = anyio.Event()

    def expect_answer(self) -> None:
        self._free_lines = [min(count + 1, _MAX_FREE_LINES) for count in self._free_lines]

    async def charge_line(self, size: int) -> None:
        if self._free_lines[size > _LARGE_BYTES]:
            self._free_lines[size > _LARGE_BYTES] -= 1
        else:
            await self.charge(size + _LINE_BYTES)

    async def charge(self, size: int) -> None:
        """Waits while the server is over its rate. Its pipe then fills, and it has to wait too."""
        now = anyio.current_time()
        self._paid_at = max(self._paid_at, now - _BURST_SECONDS) + size / (self._mib << 20)
        if self._paid_at > now + 0.01 and not self._lifted.is_set():
            if now >= self._next_report:
                self._next_report = now + _REPORT_SECONDS
                key = "`limits.output_mib_per_second`"
                self._on_limit(f"It was slowed to {self._mib} MiB of output a second ({key}).")
            with anyio.move_on_after(self._paid_at - now):
                await self._lifted.wait()

    def lift(self) -> None:
        """The server has ended or been let go, and what is left must not delay that."""
        self._lifted.set()
