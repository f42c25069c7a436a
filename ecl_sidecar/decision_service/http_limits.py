"""What the decision service needs of HTTP that uvicorn has no setting for."""

import asyncio
import re
import sys

from uvicorn.protocols.http.h11_impl import H11Protocol

_HEADERS_SECONDS = 5
_LENGTH_REQUIRED = (
    b"HTTP/1.1 411 Length Required\r\ncontent-type: application/json\r\ncontent-length: 27\r\n"
    b'connection: close\r\n\r\n{"error":"length-required"}'
)


class LimitedProtocol(H11Protocol):
    """uvicorn's HTTP/1.1, with a deadline for the first headers and 411 for bad framing."""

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
