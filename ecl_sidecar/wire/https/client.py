"""Opening connections to one server, and writing requests to them."""

import contextlib
import functools
import os
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Mapping
from urllib.parse import urlsplit

import anyio
import h11

from ecl_sidecar.wire import tcp
from ecl_sidecar.wire.https.connection import Connection
from ecl_sidecar.wire.https.failures import (
    AddressNotAllowed,
    NoResponse,
    NotSent,
    ProxyFailure,
    UnknownAuthority,
    UntrustedCertificate,
)
from ecl_sidecar.wire.https.response import MAX_HEAD_BYTES, Response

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
        self._idle: list[Connection] = []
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
        parser = h11.Connection(h11.CLIENT, max_incomplete_event_size=MAX_HEAD_BYTES)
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

    def _reuse(self, connection: Connection) -> None:
        connection.mark_idle()
        self._keep_idle(connection)

    def _keep_idle(self, connection: Connection) -> None:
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

    async def _open(self) -> Connection:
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

    def _dial(self) -> Connection:
        url, secure = self._url, self._url.scheme == "https"
        if not url.hostname or not (secure or is_loopback(url.geturl())):
            raise NotSent("has a URL that does not start with https://")
        connect = self._connect_by_proxy if self.proxy else self._connect_directly
        sock, address = connect(url.hostname, url.port or (443 if secure else 80))
        if not secure:
            return Connection(sock, address)
        with sock:
            secured = _tls_context(self._anchors).wrap_socket(sock, server_hostname=url.hostname)
        return Connection(secured, address)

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
