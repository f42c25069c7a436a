"""The machine's clocks, as an object that a test can replace."""

import time


class Clock:
    """Both readings are in nanoseconds."""

    def wall(self) -> int:
        """Cut to the microsecond, so that the time compared is the time recorded."""
        return time.time_ns() // 1000 * 1000

    def monotonic(self) -> int:
        """Keeps counting while a laptop sleeps, which CLOCK_MONOTONIC does not."""
        return time.clock_gettime_ns(time.CLOCK_BOOTTIME)
