"""`connect`: carries lines between the agent's standard streams and the launcher's socket."""

import _thread
import contextlib
import os
import signal
import socket
import sys
import time

from ecl_sidecar.errors import Problem
from ecl_sidecar.paths import LOCK_FILE, Layout, current_user, locate
from ecl_sidecar.relay.dial import dial
from ecl_sidecar.relay.pending import Output
from ecl_sidecar.relay.translator import Translator

_PIECE = 80 << 20
"""Above every limit of the gateway. A longer line is passed on in pieces of this size."""
_BUFFER = 1 << 18
_REUSED_BYTES = 2 << 20
_WATCH_SECONDS = 0.5


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def _data(lines: list[str]) -> bytes:
    return "".join(lines).encode("utf-8", "surrogateescape")


class _Relay:
    """The I/O of `connect`: one thread reads the agent, and another the launcher."""

    def __init__(self, layout: Layout, name: str) -> None:
        self._layout, self._name = layout, name
        self._translator = Translator()
        self._link: socket.socket | None = None
        self._state, self._printing, self._sending, self._linked = (
            _thread.allocate_lock() for _ in range(4)
        )
        self._outbox: list[str] = []
        """Both threads add to it, so that no cancellation can overtake its own call."""
        self._lost_at: object = None
        """While there is no link: the version of the lock when the last one ended."""
        self._failed = self._finished = False

    def run(self) -> int:
        """What arrives together is passed on together, as a burst of cancellations must be."""
        pieces, size = [], 0
        buffer = memoryview(bytearray(_BUFFER))  # `os.read` would map that much anew each time
        while chunk := bytes(buffer[: os.readv(0, [buffer])]):
            pieces.append(chunk)
            size += len(chunk)
            if b"\n" in chunk:
                *lines, rest = b"".join(pieces).split(b"\n")
                pieces, size = [rest], len(rest)
                self._from_agent([_text(line) + "\n" for line in lines])
                del lines
            elif size >= _PIECE:
                self._from_agent([_text(b"".join(pieces))])
                pieces, size = [], 0
        self._from_agent([_text(b"".join(pieces)) + "\n"] if size else [])
        self._finished = True
        self._send()
        with self._linked:  # until the gateway has given the answers that it owes
            return int(self._failed)

    def _from_agent(self, lines: list[str]) -> None:
        out = Output()
        with self._state:
            for line in lines:
                self._translator.from_agent(line, out)
            if out.to_gateway and self._link is None:
                try:
                    self._connect(out)
                except (Problem, OSError, ValueError) as problem:
                    self._failed, out.to_gateway = True, []
                    print(f"ecl-sidecar: {problem}", file=sys.stderr)
                    out.to_agent += self._translator.gateway_lost(str(problem), False).to_agent
            self._outbox += out.to_gateway
        self._print(out.to_agent)
        self._send()

    def _connect(self, out: Output) -> None:
        link = self._link = dial(self._layout, self._name)
        found = self._translator.gateway_found(self._lost_at not in (None, self._lock_version()))
        self._failed, self._lost_at = False, None
        out.to_gateway += found.to_gateway
        out.to_agent += found.to_agent
        self._linked.acquire()
        _thread.start_new_thread(self._from_gateway, (link,))

    def _from_gateway(self, link: socket.socket) -> None:
        try:
            with (
                contextlib.suppress(OSError),
                open(link.fileno(), "rb", _BUFFER, closefd=False) as lines,
            ):
                while (line := lines.readline()).endswith(b"\n"):
                    with self._state:
                        out = self._translator.from_gateway(_text(line))
                        self._outbox += out.to_gateway
                    self._print(out.to_agent)
                    if out.to_gateway or self._finished:  # this thread must keep reading
                        _thread.start_new_thread(self._send, ())
        finally:
            with self._state:
                self._link, self._outbox = None, []
                version = self._lost_at = self._lock_version()
                out = self._translator.gateway_lost("The gateway closed the connection.", sent=True)
            self._print(out.to_agent)
            self._linked.release()
            with self._sending:
                link.close()
        self._await_review(version)

    def _lock_version(self) -> tuple[int, ...]:
        with contextlib.suppress(OSError):
            found = os.stat(os.path.join(self._layout.config, LOCK_FILE))
            return found.st_ino, found.st_ctime_ns
        return ()

    def _await_review(self, version: object) -> None:
        """Links again only after a review, since a link would start a gateway that was stopped."""
        while self._lost_at is version:
            time.sleep(_WATCH_SECONDS)
            out = Output()
            with self._state, contextlib.suppress(Problem, OSError, ValueError):
                is_news = self._lost_at is version and self._lock_version() != version
                if is_news and self._translator.is_subscribed and not self._finished:
                    self._connect(out)
                    self._outbox += out.to_gateway
            self._print(out.to_agent)
            self._send()

    def _send(self) -> None:
        with self._sending:
            with self._state:
                link, lines, self._outbox = self._link, self._outbox, []
                is_last = self._finished and not self._translator.held
            try:
                if link and lines:
                    link.sendall(_data(lines))
                if link and is_last:
                    link.shutdown(socket.SHUT_WR)
            except OSError:  # the reader then answers what is open
                pass

    def _print(self, lines: list[str]) -> None:
        if not lines:
            return
        rest = memoryview(_data(lines))
        with self._printing:
            try:
                while rest:
                    rest = rest[os.write(1, rest) :]
            except OSError:  # the agent has gone
                os._exit(0)


def connect(name: str, home: str | None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    for descriptor in (0, 1):
        os.set_blocking(descriptor, True)
    # Once it has freed a block this large, glibc reuses smaller ones and does not map each anew.
    bytes(_REUSED_BYTES)
    os._exit(_Relay(locate(home, current_user()), name).run())
