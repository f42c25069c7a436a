"""Opens a TCP connection, directly or through an HTTP proxy. It blocks, so it runs in a thread."""

import base64
import contextlib
import itertools
import os
import selectors
import socket
import time
from collections.abc import Sequence
from urllib.parse import unquote_to_bytes, urlsplit

import h11

CONNECT_SECONDS = 8
_STAGGER_SECONDS = 0.25  # RFC 8305, section 5
_MAX_PROXY_HEAD_BYTES = 16 << 10


class TunnelRefused(Exception):
    """The proxy answered CONNECT with an error, or with no HTTP, which is `status` 0."""

    def __init__(self, status: int) -> None:
        self.status = status


def resolve(host: str) -> list[str]:
    """The host's IP addresses in the system's order, with IPv6 and IPv4 taking turns."""
    families: dict[int, list[str]] = {}
    for family, *_, (address, *_) in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM):
        families.setdefault(family, []).append(str(address))
    rounds = itertools.zip_longest(*families.values())
    return list(filter(None, itertools.chain.from_iterable(rounds)))


def race(addresses: Sequence[str], port: int) -> socket.socket:
    """Happy Eyeballs (RFC 8305): an address that is slow to answer does not hold up the next."""
    untried, deadline = list(addresses), time.monotonic() + CONNECT_SECONDS
    failure: OSError = TimeoutError()
    with selectors.PollSelector() as attempts:
        try:
            while untried or attempts.get_map():
                if (left := deadline - time.monotonic()) <= 0:
                    raise TimeoutError
                try:
                    if untried:
                        attempts.register(_begin(untried.pop(0), port), selectors.EVENT_WRITE)
                    for key, _ in attempts.select(_STAGGER_SECONDS if untried else left):
                        return _finish(attempts.unregister(key.fd).fd)
                except OSError as error:
                    failure = error
            raise failure
        finally:
            for descriptor in attempts.get_map().values():
                os.close(descriptor.fd)


def _begin(address: str, port: int) -> int:
    """The descriptor of a socket that has started to connect."""
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as sock:
        sock.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            sock.connect((address, port))
        return sock.detach()


def _finish(descriptor: int) -> socket.socket:
    sock = socket.socket(fileno=descriptor)
    if code := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
        sock.close()
        raise OSError(code, os.strerror(code))
    sock.settimeout(CONNECT_SECONDS)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Probes keep a NAT from forgetting an idle connection, and find one that has died in silence.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 15)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 15)
    return sock


def tunnel(proxy_url: str, host: str, port: int) -> socket.socket:
    """A connection to `host` through the proxy's CONNECT. The proxy looks the host up."""
    proxy = urlsplit(proxy_url)
    target = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    headers = [("host", target), ("user-agent", "ecl-sidecar")]
    if proxy.username is not None:
        pair = unquote_to_bytes(f"{proxy.username}:{proxy.password or ''}")
        headers.append(("proxy-authorization", f"Basic {base64.b64encode(pair).decode()}"))
    parser = h11.Connection(h11.CLIENT)
    request = parser.send(h11.Request(method="CONNECT", target=target, headers=headers))
    sock = race(resolve(proxy.hostname or ""), proxy.port or 80)
    try:
        sock.sendall(request)
        if (status := _read_status(sock, parser)) // 100 != 2:
            raise TunnelRefused(status)
    except BaseException:
        sock.close()
        raise
    return sock


def _read_status(sock: socket.socket, parser: h11.Connection) -> int:
    received = 0
    with contextlib.suppress(h11.RemoteProtocolError):
        while received < _MAX_PROXY_HEAD_BYTES:
            if isinstance(event := parser.next_event(), h11.Response):
                return event.status_code
            if event is h11.NEED_DATA:
                parser.receive_data(data := sock.recv(_MAX_PROXY_HEAD_BYTES))
                received += len(data) or _MAX_PROXY_HEAD_BYTES
    return 0
