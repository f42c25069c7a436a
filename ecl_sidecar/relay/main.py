"""`connect`: carries lines between the agent's standard streams and the launcher's socket."""

import _thread
import contextlib
import os
import signal
import socket
import sys

from ecl_sidecar.errors import Problem
from ecl_sidecar.paths import Layout, current_user, locate
from ecl_sidecar.relay.dial import dial
from ecl_sidecar.relay.pending import Output
from ecl_sidecar.relay.translator import Translator

_PIECE = 80 << 20
"""Above every limit of the gateway. A longer line is passed on in pieces of this size."""
_BUFFER = 1 << 18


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
        self._state, self._printing, self._sending, self._linked, self._resumed = (
            _thread.allocate_lock() for _ in range(5)
        )
        self._resumed.acquire()
        self._failed = False

    def run(self) -> int:
        with open(0, "rb", _BUFFER, closefd=False) as agent:
            while line := agent.readline(_PIECE):
                self._from_agent(_text(line))
        if link := self._link:
            with self._sending, contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_WR)
        with self._linked:  # until the gateway has given the answers that it owes
            return int(self._failed)

    def _from_agent(self, line: str) -> None:
        with self._state:
            out, link = self._translator.from_agent(line), self._link
            if out.to_gateway and link is None:
                link = self._connect(out)
        self._print(out.to_agent)
        if link and out.to_gateway:
            self._send(link, out.to_gateway)
        if link and out.pause:
            self._resumed.acquire()

    def _connect(self, out: Output) -> socket.socket | None:
        try:
            link = self._link = dial(self._layout, self._name)
        except (Problem, OSError, ValueError) as problem:
            self._failed = True
            print(f"ecl-sidecar: {problem}", file=sys.stderr)
            out.to_agent += self._translator.gateway_lost(str(problem), sent=False).to_agent
            return None
        self._failed = False
        out.to_gateway += self._translator.gateway_found().to_gateway
        self._linked.acquire()
        _thread.start_new_thread(self._from_gateway, (link,))
        return link

    def _from_gateway(self, link: socket.socket) -> None:
        try:
            with (
                contextlib.suppress(OSError),
                open(link.fileno(), "rb", _BUFFER, closefd=False) as lines,
            ):
                while (line := lines.readline()).endswith(b"\n"):
                    with self._state:
                        out = self._translator.from_gateway(_text(line))
                    self._print(out.to_agent)
                    if out.to_gateway:  # in a new thread, since this one must keep reading
                        _thread.start_new_thread(self._send, (link, out.to_gateway, out.resume))
        finally:
            with self._state:
                self._link = None
                out = self._translator.gateway_lost("The gateway closed the connection.", sent=True)
            self._print(out.to_agent)
            with self._sending:
                link.close()
            self._linked.release()
            if out.resume:
                self._resumed.release()

    def _send(self, link: socket.socket, lines: list[str], resume: bool = False) -> None:
        with self._sending, contextlib.suppress(OSError):  # the reader then answers what is open
            link.sendall(_data(lines))
        if resume:
            self._resumed.release()

    def _print(self, lines: list[str]) -> None:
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
    os._exit(_Relay(locate(home, current_user()), name).run())
