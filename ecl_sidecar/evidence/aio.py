"""Flushing many files at once, through the kernel's asynchronous I/O.

The kernel then merges their requests to the device, and no thread competes for the interpreter.
"""

import contextlib
import errno
from collections.abc import Iterator, Sequence
from typing import Any

from caio import linux_aio, linux_aio_asyncio

from ecl_sidecar.evidence.disk import Disk

_MOST_AT_ONCE = 128


class ConcurrentDisk(Disk):
    """A `Disk` whose flushes overlap, if AIO works. For one event loop and one other thread."""

    def __init__(self) -> None:
        self._on_loop: Any = None
        self._in_thread: Any = None
        with contextlib.suppress(OSError, SystemError):  # a container may forbid it
            self._in_thread = linux_aio.Context(_MOST_AT_ONCE)
            self._on_loop = linux_aio_asyncio.AsyncioContext(_MOST_AT_ONCE)  # type: ignore[no-untyped-call]

    async def flush_soon(self, descriptor: int) -> None:
        if self._on_loop is None:
            await super().flush_soon(descriptor)
        else:
            with _as_os_error():
                await self._on_loop.fdsync(descriptor)

    def flush_all(self, descriptors: Sequence[int]) -> None:
        if self._in_thread is None:
            return super().flush_all(descriptors)
        with _as_os_error():
            flushes: list[Any] = list(map(linux_aio.Operation.fdsync, descriptors[:_MOST_AT_ONCE]))
            del flushes[self._in_thread.submit(*flushes) :]
            while due := sum(not each.completed for each in flushes):
                self._in_thread.process_events(_MOST_AT_ONCE, due, 1)
            for each in flushes:
                each.get_value()
        return super().flush_all(descriptors[len(flushes) :])


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except SystemError as error:  # how the library reports a flush that failed
        raise OSError(errno.EIO, str(error)) from None
