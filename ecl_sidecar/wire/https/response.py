"""Reading an HTTP/1.1 response within limits, compressed or not."""

import re
import zlib
from collections.abc import Callable

import anyio
import h11

from ecl_sidecar.wire.https.connection import MAX_IDLE_SECONDS, Connection
from ecl_sidecar.wire.https.failures import NoResponse, TooLarge

MAX_HEAD_BYTES = 64 << 10
_CHUNK_BYTES = 1 << 16


class Response:
    """The answer to a request that was written. Use it in `with`, and call `read_head` first."""

    def __init__(
        self,
        connection: Connection,
        parser: h11.Connection,
        reuse: Callable[[Connection], None],
        encodings: tuple[str, ...],
    ) -> None:
        self._encodings = encodings
        self._connection, self._parser, self._reuse = connection, parser, reuse
        self._closed = False
        self.address = connection.address
        """The server's IP address. Behind a proxy it may be unknown, and is then empty."""
        self.status = 0
        self.headers: dict[str, str] = {}
        """Names are in lower case. The values of a repeated header are joined by commas."""
        self.body = b""
        self.decompressed_bytes = 0
        self._decompressor = zlib.decompressobj(zlib.MAX_WBITS | 32)  # gzip or zlib framing

    @property
    def media_type(self) -> str:
        return self.headers.get("content-type", "").partition(";")[0].strip().lower()

    async def read_head(self) -> None:
        """Waits for the status and headers."""
        head_bytes = MAX_HEAD_BYTES
        while not isinstance(event := self._parse(), h11.Response):
            if event is h11.NEED_DATA:
                if head_bytes <= 0:
                    raise TooLarge("sent headers that are over the limit")
                head_bytes -= await self._feed(min(head_bytes, _CHUNK_BYTES))
        self.status = event.status_code
        values: dict[str, list[str]] = {}
        for name, value in event.headers:
            values.setdefault(name.decode(), []).append(value.decode("latin-1"))
        self.headers = {name: ", ".join(each) for name, each in values.items()}
        if announced := re.search(r"timeout=([0-9]{1,9})", self.headers.get("keep-alive", "")):
            self._connection.idle_limit = min(int(announced[1]), MAX_IDLE_SECONDS)

    async def read_chunk(self) -> bytes:
        """The next part of the body, decompressed, or nothing at its end."""
        encoding = self.headers.get("content-encoding", "").lower()
        if encoding in ("", "identity"):
            return await self._read_raw()
        if encoding not in self._encodings:
            raise NoResponse("compressed its answer in a way that it was not asked to")
        try:
            return await self._decompress()
        except zlib.error:
            raise NoResponse("sent a compressed answer that is damaged") from None

    async def _decompress(self) -> bytes:
        """Gives a bounded part at a time, so that a bomb meets the reader's limit early."""
        await anyio.lowlevel.checkpoint()
        data = self._decompressor.unconsumed_tail
        while True:
            if self._decompressor.eof:
                if not (data := self._decompressor.unused_data or await self._read_raw()):
                    return b""
                self._decompressor = zlib.decompressobj(zlib.MAX_WBITS | 32)  # gzip's next member
            if chunk := self._decompressor.decompress(data, _CHUNK_BYTES):
                self.decompressed_bytes += len(chunk)
                return chunk
            if not self._decompressor.eof and not (data := await self._read_raw()):
                raise NoResponse("ended its compressed answer too early")

    async def _read_raw(self) -> bytes:
        while self._parser.their_state is h11.SEND_BODY:
            event = self._parse()
            if event is h11.NEED_DATA:
                await self._feed(_CHUNK_BYTES)
            elif isinstance(event, h11.Data) and event.data:
                return bytes(event.data)
        return b""

    async def read(self, max_bytes: int) -> bytes:
        """The whole body, which is also kept as `body`."""
        body = bytearray()  # a list of tiny chunks would take many times their size
        declared = int(self.headers.get("content-length", 0))
        while max(len(body), declared) <= max_bytes:
            if not (chunk := await self.read_chunk()):
                self.body = bytes(body)
                return self.body
            body += chunk
        raise TooLarge(f"sent an answer of more than {max_bytes} bytes")

    def _parse(self) -> object:
        try:
            return self._parser.next_event()
        except h11.RemoteProtocolError:
            if self._parser.trailing_data[1]:
                raise NoResponse("closed the connection before it had answered") from None
            raise NoResponse("sent something that is not HTTP/1.1") from None

    async def _feed(self, max_bytes: int) -> int:
        try:
            data = await self._connection.read(max_bytes)
        except (OSError, anyio.ClosedResourceError):
            raise NoResponse("dropped the connection before it had answered") from None
        self._parser.receive_data(data)
        return len(data)

    def close(self) -> None:
        """Keeps the connection for another request only if the answer was read to its end."""
        if self._closed:
            return
        self._closed, parser = True, self._parser
        if parser.our_state is parser.their_state is h11.DONE and not any(parser.trailing_data):
            self._reuse(self._connection)
        else:
            self._connection.close()

    def __enter__(self) -> "Response":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
