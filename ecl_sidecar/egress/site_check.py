"""Reads which site a connection asks for, since many sites can share one address."""

import contextlib
import functools
import re
import ssl
from collections.abc import Callable

import h11

_MAX_HEAD = 64 << 10
_TLS_HANDSHAKE = b"\x16\x03"
_HTTP = re.compile(rb"\s*+[!-~]++\s++\S++\s++HTTP/1")
_PERHAPS_HTTP = re.compile(rb"\s*+(?:[A-Z-]++(?: [^\0\r\n]*+)?)?\Z")
_SSH = b"SSH-2.0-"


class WrongSite(Exception):
    """The connection names a site that is not listed, or none where it must."""

    def __init__(self, name: str | None = None) -> None:
        self.name = name


class _Hello(ssl.SSLObject):
    asked: str | None = None
    was_read = False


@functools.cache
def _hello_reader() -> ssl.SSLContext:
    """It has no certificate, and gives up as soon as it has read the name."""

    def note(hello: object, name: str | None, _: object) -> int:
        assert isinstance(hello, _Hello)
        hello.asked, hello.was_read = name, True
        return ssl.ALERT_DESCRIPTION_ACCESS_DENIED

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.sslobject_class, context.sni_callback = _Hello, note
    return context


class SiteCheck:
    """Holds back what a server sends until its TLS server name, or each HTTP `Host`, has passed.

    On a port other than the web's, a protocol that names no site passes too.
    """

    def __init__(self, is_listed: Callable[[str], bool], is_web_port: bool) -> None:
        self._is_listed, self._is_web_port = is_listed, is_web_port
        self._held, self._incoming = bytearray(), ssl.MemoryBIO()
        self._read: Callable[[bytes], int] | None = self._read_start
        """Takes the new bytes, and says how many must stay held. None once all may pass."""
        self._upgrading = False

    def passed(self, data: bytes) -> bytes:
        """The bytes that may now be sent on. `data` is empty at the end. Raises `WrongSite`."""
        if self._read is None:
            return data
        if self._held and not data:
            raise WrongSite
        self._held += data
        if (kept := self._read(data)) > _MAX_HEAD:
            raise WrongSite
        ready = bytes(self._held[: len(self._held) - kept])
        del self._held[: len(ready)]
        return ready

    def _require(self, name: str | None) -> None:
        if not (name and self._is_listed(name.lower().removesuffix("."))):
            raise WrongSite(name)

    def _read_start(self, _: bytes) -> int:
        start = bytes(self._held)
        if start == _TLS_HANDSHAKE[:1]:
            return 1
        if start.startswith(_TLS_HANDSHAKE):
            self._hello = _hello_reader().wrap_bio(self._incoming, ssl.MemoryBIO(), True)
            self._read = self._read_hello
        elif _HTTP.match(start) or (self._is_web_port and not _SSH.startswith(start[:8])):
            self._http = h11.Connection(h11.SERVER, _MAX_HEAD)
            self._read = self._read_http
        elif _PERHAPS_HTTP.match(start) or (self._is_web_port and b"\n" not in start):
            return len(start)
        else:
            self._read = None
            return 0
        return self._read(start)

    def _read_hello(self, data: bytes) -> int:
        self._incoming.write(data)
        with contextlib.suppress(ssl.SSLError):
            try:
                self._hello.do_handshake()
            except ssl.SSLWantReadError:
                return len(self._held)
        assert isinstance(self._hello, _Hello)
        if self._hello.asked or self._is_web_port or not self._hello.was_read:
            self._require(self._hello.asked)
        self._read = None
        return 0

    def _read_http(self, data: bytes) -> int:
        while data:
            # A request cannot start as a WebSocket frame does, so a refused upgrade hides none.
            if self._upgrading and self._http.their_state is h11.IDLE:
                self._upgrading = False
                if data[0] in (0x01, 0x02) or data[0] >= 0x80:
                    self._read = None
                    return 0
            self._http.receive_data(data)
            try:
                while not isinstance(event := self._http.next_event(), h11.EndOfMessage):
                    if event is h11.NEED_DATA:
                        return len(self._http.trailing_data[0])
                    if isinstance(event, h11.Request):
                        self._check_request(event)
            except h11.RemoteProtocolError:
                raise WrongSite from None
            data, self._http = self._http.trailing_data[0], h11.Connection(h11.SERVER, _MAX_HEAD)
        return 0

    def _check_request(self, request: h11.Request) -> None:
        headers = dict(request.headers)
        hosts = [headers.get(b"host", b"")]
        if request.target[:1] not in b"/*":  # a whole URL counts for more than `Host`
            hosts.append(request.target.split(b"://", 1)[-1].partition(b"/")[0])
        for host in hosts:
            found = re.fullmatch(rb"([\w.-]+)(:\d*)?", host)
            self._require(found[1].decode() if found else None)
        self._upgrading = b"upgrade" in headers
