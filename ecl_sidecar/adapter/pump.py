"""The pump: it runs an adapter between the launcher's pipes and a local server's."""

import os
import select
import sys
import threading
from collections import deque

import msgspec

from ecl_sidecar import linux
from ecl_sidecar.adapter.factory import create_adapter
from ecl_sidecar.adapter.interface import NO_INPUT, Output, Settings
from ecl_sidecar.adapter.translate import encode
from ecl_sidecar.wire import mcp, rpc
from ecl_sidecar.wire.lines import PIPE_BYTES, Lines, wide_pipe
from ecl_sidecar.wire.rpc import Oversize

_SPARE_BYTES = 1 << 20
_QUIET_MILLISECONDS = 1000


def interpose(settings: bytes, stdin: int, stdout: int) -> tuple[int, int, threading.Thread]:
    """Takes over the launcher's pipes. Returns the server's own, and the thread to start."""
    (server_stdin, to_server), (from_server, server_stdout) = wide_pipe(), wide_pipe()
    pump = Pump(msgspec.json.decode(settings, type=Settings), stdin, stdout, from_server, to_server)
    return server_stdin, server_stdout, threading.Thread(target=pump.run)


class _Side:
    """The two pipes to one party, and the bytes that wait for room in the outgoing one."""

    def __init__(self, reader: int, writer: int, max_bytes: int) -> None:
        self.reader, self.writer = reader, writer
        """Each is -1 once it has been closed."""
        self.lines, self.backlog = Lines(max_bytes), bytearray()
        self.in_line = False
        """Part of a line has been passed on, so a whole one has to wait for its end."""
        self._after_line = b""
        os.set_blocking(writer, False)

    def read(self) -> bytes:
        """The end of the stream ends its last line."""
        if not (chunk := os.read(self.reader, PIPE_BYTES)):
            self.close_reader()
        return chunk or b"\n"

    def queue(self, line: bytes) -> None:
        if self.in_line:
            self._after_line += line + b"\n"
        elif self.writer >= 0:
            self.backlog += line
            self.backlog += b"\n"

    def pass_on(self, piece: bytes) -> None:
        """Queues a piece of the other party's stream as it is."""
        if self._after_line and b"\n" in piece:
            piece, self._after_line = piece.replace(b"\n", b"\n" + self._after_line, 1), b""
        self.in_line = not piece.endswith(b"\n")
        if self.writer >= 0:
            self.backlog += piece

    def flush(self) -> None:
        try:
            if self.backlog:
                del self.backlog[: os.write(self.writer, self.backlog)]
        except BlockingIOError:
            pass
        except BrokenPipeError:
            self.close_writer()

    def close_reader(self) -> None:
        if self.reader >= 0:
            os.close(self.reader)
        self.reader = -1

    def close_writer(self) -> None:
        if self.writer >= 0:
            os.close(self.writer)
        self.writer, self.backlog = -1, bytearray()


class Pump:
    """Never blocks on a write, so a server that writes before it reads cannot deadlock it.

    While the server is not reading, the gateway's lines are held untranslated, so that a call can
    still be cancelled. Past one message's worth it stops reading a party, which bounds its memory.
    A pipe that one party closes is closed to the other too, as if they were joined.
    """

    def __init__(
        self, settings: Settings, stdin: int, stdout: int, from_server: int, to_server: int
    ) -> None:
        self._adapter, self._max_bytes = create_adapter(settings), settings.max_bytes
        self._gateway = _Side(stdin, stdout, sys.maxsize)  # the gateway has applied its own limit
        self._server = _Side(from_server, to_server, settings.max_bytes)
        self._held: deque[bytes] = deque()
        self._held_bytes = 0
        self._held_much = False

    def run(self) -> None:
        """Returns when the server's output has ended and been passed on, or the gateway is gone."""
        gateway, server = self._gateway, self._server
        try:
            while gateway.writer >= 0 and (server.reader >= 0 or gateway.backlog):
                self._step()
                if server.writer < 0:
                    gateway.close_reader()
                elif gateway.reader < 0 and not (server.backlog or self._held):
                    server.close_writer()
        finally:
            for side in (gateway, server):
                side.close_reader()
                side.close_writer()

    def _step(self) -> None:
        gateway, server, poll = self._gateway, self._server, select.poll()
        # A backlog in the other direction stops reading only if it is more than one message, which
        # takes a flood of requests that the adapter answers itself.
        most = self._max_bytes + _SPARE_BYTES
        for side, is_full in ((gateway, self._held_bytes > most), (server, bool(gateway.backlog))):
            if side.reader >= 0 and not is_full and len(side.backlog) <= most:
                poll.register(side.reader, select.POLLIN)
            if side.writer >= 0:
                poll.register(side.writer, select.POLLOUT if side.backlog else 0)
        ready = dict(poll.poll(_QUIET_MILLISECONDS if self._held_much else None))
        if not ready:
            self._held_much = False
            linux.return_freed_memory()
        for side, take in ((gateway, self._from_gateway), (server, self._from_server)):
            if side.reader in ready:
                take(side.read())
            if ready.get(side.writer, 0) & select.POLLERR:
                side.close_writer()
        waiting = self._held_bytes + len(server.backlog) + len(gateway.backlog)
        self._held_much |= waiting > PIPE_BYTES
        server.flush()
        while self._held and not server.backlog:
            self._held_bytes -= len(self._held[0])
            prepared = self._adapter.from_gateway(self._held.popleft())
            self._queue(Output(prepared.to_server))
            self._queue(prepared.commit())
            server.flush()
        gateway.flush()

    def _from_gateway(self, chunk: bytes) -> None:
        lines = self._gateway.lines
        lines.feed(chunk)
        while lines.ready:
            line = lines.ready.popleft()
            if isinstance(line, bytes) and not (self._held and self._withdraw(line)):
                self._held.append(line)
                self._held_bytes += len(line)

    def _withdraw(self, line: bytes) -> bool:
        """Whether the line cancels a request that is still held, which is then dropped."""
        target = rpc.heading(line).cancels
        for at, held in enumerate(self._held if target is not None else ()):
            if rpc.heading(held).id == target:
                self._held_bytes -= len(held)
                del self._held[at]
                if at and self._held[at - 1] == NO_INPUT:
                    self._held_bytes -= len(NO_INPUT)
                    del self._held[at - 1]
                # The gateway reserves the id of a cancelled call until it sees an answer.
                self._gateway.queue(encode(rpc.error(target, mcp.INTERNAL_ERROR, "Cancelled.")))
                return True
        return False

    def _from_server(self, chunk: bytes) -> None:
        """What the adapter need not see flows on as it comes, for the gateway to split."""
        gateway, lines = self._gateway, self._server.lines
        if self._adapter.is_transparent() and not lines.in_line:
            return gateway.pass_on(chunk)
        if gateway.in_line:
            end = chunk.find(b"\n") + 1 or len(chunk)
            gateway.pass_on(chunk[:end])
            chunk = chunk[end:]
        lines.feed(chunk)
        while lines.ready:
            self._queue(self._adapter.from_server(lines.ready.popleft()))
        return None

    def _queue(self, out: Output) -> None:
        for line in out.to_server:
            self._server.queue(line)
        for item, _, _ in out.to_gateway:
            if isinstance(item, bytes):
                self._gateway.queue(item)
            elif isinstance(item, Oversize):  # padded, so that it is over the gateway's limit too
                self._gateway.queue(item.head.ljust(self._max_bytes + 1) + item.tail)
