"""One open socket to a server, and whether it can still take a request."""

import socket
import ssl
import time

import anyio

MAX_IDLE_SECONDS = 300
_CROSSING_SECONDS = 0.5
"""A request written this shortly before the server's idle time-out could cross its close."""


def _seconds_suspended() -> float:
    """A machine that sleeps misses the server's close, so its connections only seem open."""
    return time.clock_gettime(time.CLOCK_BOOTTIME) - time.monotonic()


class Connection:
    """One open socket. It is no anyio stream, which would yield between last check and write."""

    def __init__(self, sock: socket.socket, address: str) -> None:
        sock.setblocking(False)
        self.socket, self.address = sock, address
        self.idle_limit: float = MAX_IDLE_SECONDS
        self.mark_idle()

    def mark_idle(self) -> None:
        self._idle_since, self._slept = time.monotonic(), _seconds_suspended()

    def is_stale(self, lead: float) -> bool:
        """Whether it is closed, has unasked data, or may be closed under a request `lead` s on."""
        try:
            self.socket.recv(1)
        except (BlockingIOError, ssl.SSLWantReadError):
            idle, margin = time.monotonic() - self._idle_since, _CROSSING_SECONDS + lead
            # Few servers announce their idle time-out, and most have a multiple of five seconds.
            closing = idle + margin > self.idle_limit or idle % 5 + margin > 5
            return closing or _seconds_suspended() - self._slept > 1
        except OSError:
            pass
        return True

    async def write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[self.socket.send(rest) :]
            except (BlockingIOError, ssl.SSLWantWriteError):
                await anyio.wait_writable(self.socket)
            except ssl.SSLWantReadError:
                await anyio.wait_readable(self.socket)

    async def read(self, max_bytes: int) -> bytes:
        await anyio.lowlevel.checkpoint()  # a flood on one connection must not starve the others
        while True:
            try:
                return self.socket.recv(max_bytes)
            except (BlockingIOError, ssl.SSLWantReadError):
                await anyio.wait_readable(self.socket)
            except ssl.SSLWantWriteError:
                await anyio.wait_writable(self.socket)

    def close(self) -> None:
        if self.socket.fileno() >= 0:
            anyio.notify_closing(self.socket)
            self.socket.close()
