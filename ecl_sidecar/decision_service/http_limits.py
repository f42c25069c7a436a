"""What the decision service needs of HTTP that uvicorn has no setting for."""

import asyncio
import contextlib
import re
import select
import socket
import ssl
import sys

import anyio
from uvicorn import Server
from uvicorn.protocols.http.h11_impl import H11Protocol

_HEADERS_SECONDS = 5
_IDLE_SECONDS, _RECHECK_SECONDS = 1, 0.02
_LENGTH_REQUIRED = (
    b"HTTP/1.1 411 Length Required\r\ncontent-type: application/json\r\ncontent-length: 27\r\n"
    b'connection: close\r\n\r\n{"error":"length-required"}'
)


class LimitedProtocol(H11Protocol):
    """uvicorn's HTTP/1.1, with a deadline for the first headers and 411 for bad framing."""

    idle_since: float | None = None

    def data_received(self, data: bytes) -> None:
        self.idle_since = None
        super().data_received(data)

    def on_response_complete(self) -> None:
        self.idle_since = self.loop.time()
        super().on_response_complete()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.loop.call_later(_HEADERS_SECONDS, self._end_if_silent)

    def _end_if_silent(self) -> None:
        """A first request without a credential closes the connection, so no stranger keeps one."""
        if self.cycle is None:
            self.transport.abort()

    def send_400_response(self, msg: str) -> None:
        """Called while the parser's error is handled. DHB1-006 gives bad framing its own status."""
        if re.search("Content-Length|Transfer-Encoding", str(sys.exception())):
            self.transport.write(_LENGTH_REQUIRED)
            self.transport.close()
        else:
            super().send_400_response(msg)


class ConnectionLimit:
    """Accepts up to `most` connections, counted from before TLS. Later ones wait in the backlog.

    Those that have yet to show a credential get half at most, so strangers cannot displace all
    the desktops.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._handshakes: set[asyncio.Task[None]] = set()
        self._open: set[LimitedProtocol] = set()

    def is_full(self) -> bool:
        return len(self._open) + len(self._handshakes) >= self._most

    async def accept(self, server: Server, listener: socket.socket, tls: ssl.SSLContext) -> None:
        loop, state = asyncio.get_running_loop(), server.server_state
        self._open = state.connections  # type: ignore[assignment]

        async def shake_hands(connection: socket.socket) -> None:
            with contextlib.suppress(OSError):
                await loop.connect_accepted_socket(
                    lambda: LimitedProtocol(server.config, state, {}),
                    connection,
                    ssl=tls,
                    ssl_handshake_timeout=_HEADERS_SECONDS,
                    ssl_shutdown_timeout=_IDLE_SECONDS,
                )

        listener.setblocking(False)
        (waiting := select.poll()).register(listener)
        while True:
            await anyio.wait_readable(listener)
            try:
                while self._make_room(loop.time()):
                    task = loop.create_task(shake_hands(listener.accept()[0]))
                    self._handshakes.add(task)
                    task.add_done_callback(self._handshakes.discard)
                    if not waiting.poll(0):
                        break
                else:
                    await anyio.sleep(_RECHECK_SECONDS)
            except OSError:  # out of descriptors, or the caller has gone
                await anyio.sleep(_RECHECK_SECONDS)

    def _make_room(self, now: float) -> bool:
        """At the limit it closes the connection that has been idle longest, if one is."""
        if 2 * (len(self._handshakes) + sum(e.cycle is None for e in self._open)) >= self._most:
            return False
        if self.is_full():
            idlest = min(self._open, key=lambda each: each.idle_since or now)
            if (idlest.idle_since or now) + _IDLE_SECONDS > now:
                return False
            self._open.discard(idlest)
            idlest.transport.abort()
        return True
