"""Lines of bounded length over non-blocking descriptors."""

import asyncio
import os
import select
from collections.abc import Awaitable, Callable

from ecl_sidecar.wire.lines import Lines as Lines
from ecl_sidecar.wire.rpc import Oversize

_CHUNK = 1 << 16
_AHEAD_CHUNKS = 8
"""More than a socket holds."""


class NotWritten(Exception):
    """The other end is gone, and no byte of the line went out."""


class PartlyWritten(Exception):
    """The other end went away in the middle of a line."""


class Channel:
    """Owns a descriptor to read and one to write, which may be the same socket."""

    def __init__(self, reader: int, writer: int, max_bytes: int) -> None:
        self._reader, self._writer = reader, writer
        os.set_blocking(reader, False)
        os.set_blocking(writer, False)
        self.lines = Lines(max_bytes)
        self.on_dropped: Callable[[int], Awaitable[None]] | None = None
        """Told of bytes that make no line, and may delay the next read."""
        self._loop = asyncio.get_running_loop()
        self._turn = asyncio.Lock()
        self._readable: asyncio.Future[None] | None = None
        self._writable: asyncio.Future[None] | None = None
        self._eager = False
        """The last line was there without a wait."""
        self._unfinished: memoryview | None = None
        self._watching = self._ended = self._broken = self._closed = False

    async def receive(self) -> bytes | Oversize:
        """The next line. Raises EOFError when there will be no more."""
        if self.lines.ready or self._eager:
            await asyncio.sleep(0)  # a flood on one channel must not starve the others
        self._eager = True
        while not self.lines.ready:
            if self._ended:
                raise EOFError
            if self._read():
                if self.lines.dropped and self.on_dropped:
                    dropped, self.lines.dropped = self.lines.dropped, 0
                    await self.on_dropped(dropped)
                if not self.lines.ready:
                    await asyncio.sleep(0)
                continue
            if not self._watching:
                self._watching = True
                self._loop.add_reader(self._reader, self._became_readable)
            self._readable = self._loop.create_future()
            await self._readable
            self._eager = False
        return self.lines.ready.popleft()

    def read_ahead(self) -> None:
        """Adds what has arrived to `lines.ready`, unless lines already wait there in bulk."""
        waiting = sum(map(len, self.lines.ready)) // _CHUNK
        for _ in range(_AHEAD_CHUNKS - waiting):
            if self._ended or not self._read():
                break
            _wake(self._readable)

    def _read(self) -> bool:
        """Tried before every wait, because the loop reports a reset socket only once."""
        try:
            chunk = os.read(self._reader, self.lines.read_size(_CHUNK))
        except BlockingIOError:
            return False
        except OSError:
            chunk = b""
        self.lines.feed(chunk or b"\n")
        if not chunk:
            self._ended = True
            self._stop_watching()
        return True

    def _became_readable(self) -> None:
        # The loop keeps watching between lines, which saves two system calls for each of them.
        if self._readable is None or self._readable.done():
            self._stop_watching()  # nobody is taking lines, so the sender has to wait
        _wake(self._readable)

    def _stop_watching(self) -> None:
        if self._watching:
            self._watching = False
            self._loop.remove_reader(self._reader)

    async def send(self, line: bytes, last_check: Callable[[], None] | None = None) -> None:
        """Writes one line. `last_check` runs just before its first byte goes, and may raise.

        If the wait is cancelled in the middle of the line, its rest goes before the next one.
        """
        rest = memoryview(line + b"\n")
        async with self._turn:
            try:
                while rest:
                    if self._broken:
                        raise BrokenPipeError
                    try:
                        if earlier := self._unfinished:
                            self._unfinished = earlier[os.write(self._writer, earlier) :] or None
                            continue
                        if last_check and len(rest) > len(line):
                            last_check()
                        rest = rest[os.write(self._writer, rest) :]
                    except BlockingIOError:
                        await self._room()
            except OSError:
                self._broken |= len(rest) <= len(line)
                raise (NotWritten if len(rest) > len(line) else PartlyWritten) from None
            finally:
                if 0 < len(rest) <= len(line):
                    self._unfinished = rest

    def is_idle(self) -> bool:
        return not self._turn.locked()

    async def idle(self) -> None:
        """Waits until the lines that are queued now have gone."""
        async with self._turn:
            pass

    async def _room(self) -> None:
        self._writable = self._loop.create_future()
        self._loop.add_writer(self._writer, _wake, self._writable)
        try:
            await self._writable
        finally:
            if not self._closed:
                self._loop.remove_writer(self._writer)

    @property
    def broken(self) -> bool:
        """Nothing more can be sent."""
        return self._broken

    def hung_up(self) -> bool:
        """Whether the other end has closed altogether, not just finished sending."""
        if self._closed:
            return True
        poll = select.poll()
        poll.register(self._reader, select.POLLHUP)
        return bool(poll.poll(0))

    def close(self) -> None:
        if self._closed:
            return
        self._stop_watching()
        self._loop.remove_writer(self._writer)
        self._ended = self._broken = self._closed = True
        for descriptor in {self._reader, self._writer}:
            os.close(descriptor)
        _wake(self._readable)
        _wake(self._writable)


def _wake(waiter: asyncio.Future[None] | None) -> None:
    if waiter is not None and not waiter.done():
        waiter.set_result(None)
