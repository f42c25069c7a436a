"""An HTTP/1.1 client over TLS that sends a request at most once (MG1-011).

It follows no redirect, and takes no proxy, certificate or key log from the environment. The caller
bounds the time, with a cancel scope.
"""

import contextlib
import functools
import os
import re
import socket
import ssl
import time
import zlib
from collections.abc import AsyncIterator, Callable, Mapping
from urllib.parse import urlsplit

import anyio
import h11

from ecl_sidecar.wire import tcp

_MAX_HEAD_BYTES = 64 << 10
_CHUNK_BYTES = 1 << 16
_MAX_IDLE_SECONDS = 300
_CROSSING_SECONDS = 0.5
"""A request written this shortly before the server's idle time-out could cross its close."""
_LEAD_SECONDS = 0.25
"""How long before its write a request usually asks whether a connection is open."""
_ZLIB_ENCODINGS = ("gzip", "x-gzip", "deflate")
_MAX_IDLE = 16
_UNKNOWN_AUTHORITY = (2, 18, 19, 20, 21)  # OpenSSL's X509_V_ERR codes for a missing issuer
_SYSTEM_ANCHORS = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)

Headers = Mapping[str, str]
LastCheck = Callable[[], None]


class Failure(Exception):
    """A failed request. Its text follows a subject, "The server", and never quotes the server."""


class NotSent(Failure):
    """No byte of the request was written."""


class UntrustedCertificate(NotSent):
    """The certificate is not valid for the host under the trust anchors."""


class UnknownAuthority(UntrustedCertificate):
    """No trust anchor vouches for the certificate."""


class ProxyFailure(NotSent):
    """The proxy opened no tunnel. `status` is its answer, or 0 if it gave none."""

    def __init__(self, why: str, status: int = 0) -> None:
        super().__init__(f"could not be reached, because the proxy {why}")
        self.status = status


class AddressNotAllowed(NotSent):
    """The host has no address that the caller allows."""

    def __init__(self) -> None:
        super().__init__("is on a private network or on this machine")


class NoResponse(Failure):
    """The request may have been sent, and no whole answer came."""


class TooLarge(NoResponse):
    """The answer is over a limit."""


@functools.lru_cache(maxsize=32)
def _tls_context(anchors: str | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # an anchor need not be a root
    context.set_alpn_protocols(["http/1.1"])
    if anchors:
        context.load_verify_locations(cadata=anchors)
    elif bundle := next(filter(os.path.isfile, _SYSTEM_ANCHORS), None):
        context.load_verify_locations(bundle)
    return context


def _seconds_suspended() -> float:
    """A machine that sleeps misses the server's close, so its connections only seem open."""
    return time.clock_gettime(time.CLOCK_BOOTTIME) - time.monotonic()


class _Connection:
    """One open socket. It is no anyio stream, which would yield between last check and write."""

    def __init__(self, sock: socket.socket, address: str) -> None:
        sock.setblocking(False)
        self.socket, self.address = sock, address
        self.idle_limit: float = _MAX_IDLE_SECONDS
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


class Response:
    """The answer to a request that was written. Use it in `with`, and call `read_head` first."""

    def __init__(
        self,
        connection: _Connection,
        parser: h11.Connection,
        reuse: Callable[[_Connection], None],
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
        head_bytes = _MAX_HEAD_BYTES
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
            self._connection.idle_limit = min(int(announced[1]), _MAX_IDLE_SECONDS)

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


class Client:
    """A pool of connections for requests to one URL, which may be plain `http` only on loopback.

    `anchors` holds the trusted certificates as PEM text; without it, the system's apply.
    `allow_address` is asked about each IP address of the host before it is dialled.
    `proxy` is the URL of an HTTP proxy, with any password. No request asks for compression, but
    with `decompress` an answer may have it.
    """

    def __init__(
        self,
        url: str,
        anchors: str | None = None,
        max_idle: int = _MAX_IDLE,
        *,
        allow_address: Callable[[str], bool] | None = None,
        proxy: str | None = None,
        decompress: bool = False,
    ) -> None:
        self._allow_address, self.proxy = allow_address, proxy
        self._encodings = _ZLIB_ENCODINGS if decompress else ()
        self._url, self._anchors, self._max_idle = urlsplit(url), anchors, max_idle
        self._idle: list[_Connection] = []
        self._closed = False

    def set_path(self, url: str) -> None:
        """Takes the path and query of `url`. The host stays."""
        new = urlsplit(url)
        self._url = self._url._replace(path=new.path, query=new.query)

    def is_connected(self, lead: float = _LEAD_SECONDS) -> bool:
        """Whether an open connection is waiting for a request."""
        while self._idle and self._idle[-1].is_stale(lead):
            self._idle.pop().close()
        return bool(self._idle)

    async def connect(self) -> None:
        """Opens a connection ahead of need, unless one is waiting. Raises `NotSent`."""
        if not self.is_connected():
            self._reuse(await self._open())

    async def send(
        self,
        method: str,
        headers: Headers,
        body: bytes | None = None,
        last_check: LastCheck | None = None,
    ) -> Response:
        """Writes one request. Raises `NotSent`, `NoResponse`, or what `last_check` raises.

        `last_check` runs on an open connection, and nothing else runs before the first byte.
        """
        parser = h11.Connection(h11.CLIENT, max_incomplete_event_size=_MAX_HEAD_BYTES)
        data = self._serialize(parser, method, headers, body)
        connection = self._idle.pop() if self.is_connected(lead=0) else await self._open()
        try:
            if last_check:
                last_check()
        except BaseException:
            self._keep_idle(connection)  # the server's idle timer has not started again
            raise
        try:
            await connection.write(data)
        except BaseException as error:
            connection.close()
            if isinstance(error, OSError):
                raise NoResponse("dropped the connection in the middle of the request") from None
            raise
        return Response(connection, parser, self._reuse, self._encodings)

    @contextlib.asynccontextmanager
    async def stream(
        self, method: str, headers: Headers, body: bytes | None = None
    ) -> AsyncIterator[Response]:
        """Sends a request, and gives its response once the status and headers have arrived."""
        with await self.send(method, headers, body) as response:
            await response.read_head()
            yield response

    def close(self) -> None:
        """Closes the idle connections now, and each busy one when its response is closed."""
        self._closed = True
        while self._idle:
            self._idle.pop().close()

    def _reuse(self, connection: _Connection) -> None:
        connection.mark_idle()
        self._keep_idle(connection)

    def _keep_idle(self, connection: _Connection) -> None:
        if self._closed or len(self._idle) >= self._max_idle:
            connection.close()
        else:
            self._idle.append(connection)

    def _serialize(
        self, parser: h11.Connection, method: str, headers: Headers, body: bytes | None
    ) -> bytes:
        url = self._url
        own = {"host": url.netloc, "accept-encoding": "identity"}
        if body is not None:
            own["content-length"] = str(len(body))
        given = {name.lower(): value for name, value in headers.items()}
        fields = list((own | {"user-agent": "ecl-sidecar"} | given | own).items())
        target = (url.path or "/") + (f"?{url.query}" if url.query else "")
        try:
            head = parser.send(h11.Request(method=method, target=target, headers=fields))
        except (h11.LocalProtocolError, UnicodeError):  # its text could reveal a credential
            raise NotSent("cannot be sent a header or URL with such characters") from None
        parts = (head, parser.send(h11.Data(body or b"")), parser.send(h11.EndOfMessage()))
        return b"".join(part or b"" for part in parts)

    async def _open(self) -> _Connection:
        try:
            # A limiter of its own, so that a slow host never holds up other work in threads.
            return await anyio.to_thread.run_sync(
                self._dial, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1)
            )
        except ssl.SSLCertVerificationError as error:
            why = error.verify_message.rstrip(".")
            unknown = error.verify_code in _UNKNOWN_AUTHORITY
            kind = UnknownAuthority if unknown else UntrustedCertificate
            raise kind(f"has a certificate that is not trusted ({why})") from None
        except ssl.SSLError as error:
            raise NotSent(f"did not complete a TLS handshake ({error.reason})") from None
        except OSError as error:
            raise NotSent(f"could not be reached ({error.strerror or 'no answer'})") from None
        except (ValueError, h11.LocalProtocolError):
            raise NotSent("has a URL with an invalid host or port") from None

    def _dial(self) -> _Connection:
        url, secure = self._url, self._url.scheme == "https"
        if not url.hostname or not (secure or is_loopback(url.geturl())):
            raise NotSent("has a URL that does not start with https://")
        connect = self._connect_by_proxy if self.proxy else self._connect_directly
        sock, address = connect(url.hostname, url.port or (443 if secure else 80))
        if not secure:
            return _Connection(sock, address)
        with sock:
            secured = _tls_context(self._anchors).wrap_socket(sock, server_hostname=url.hostname)
        return _Connection(secured, address)

    def _connect_directly(self, host: str, port: int) -> tuple[socket.socket, str]:
        """Dials the very addresses that were allowed, so that DNS rebinding cannot change them."""
        if not (allowed := list(filter(self._allow_address, tcp.resolve(host)))):
            raise AddressNotAllowed
        sock = tcp.race(allowed, port)
        return sock, sock.getpeername()[0]

    def _connect_by_proxy(self, host: str, port: int) -> tuple[socket.socket, str]:
        """The proxy picks the address, so all that the host is known to have must be allowed."""
        known: list[str] = []
        if self._allow_address:
            with contextlib.suppress(socket.gaierror):  # behind a proxy, there may be no DNS
                known = tcp.resolve(host)
            if not all(map(self._allow_address, known)):
                raise AddressNotAllowed
        try:
            return tcp.tunnel(self.proxy or "", host, port), next(iter(known), "")
        except tcp.TunnelRefused as refusal:
            why = f"answered HTTP {refusal.status}" if refusal.status else "did not answer in HTTP"
            raise ProxyFailure(why, refusal.status) from None
        except OSError as error:
            raise ProxyFailure(f"failed ({error.strerror or 'no answer'})") from None


def is_loopback(url: str) -> bool:
    return urlsplit(url).hostname in ("127.0.0.1", "::1", "localhost")
