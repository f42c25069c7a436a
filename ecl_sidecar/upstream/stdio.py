"""A server process that the spawner started, reached over pipes."""

import contextlib
import os
import signal
import socket

import anyio
import msgspec
from anyio.abc import TaskGroup

from ecl_sidecar.adapter.interface import Settings
from ecl_sidecar.claim.launch import Launch
from ecl_sidecar.ecl.canonical import Content, Json
from ecl_sidecar.egress.proxy import Egress, Outlet
from ecl_sidecar.output.masker import ServerMasker
from ecl_sidecar.spawner.messages import SupervisorMessage
from ecl_sidecar.upstream.transport import LastCheck, ServerFault
from ecl_sidecar.wire.channel import Channel
from ecl_sidecar.wire.lines import wide_pipe
from ecl_sidecar.wire.rpc import Oversize

_STDERR_KEPT, _STDERR_SHOWN = 128 << 10, 2000


class SupervisorLink:
    """The launcher's end of a socket to a server's supervisor. Closing it ends the server."""

    def __init__(
        self,
        spawner: socket.socket,
        launch: Launch,
        stdio: list[int],
        adapter: Settings | None = None,
    ) -> None:
        self.socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.socket.setblocking(False)
        self.network: list[socket.socket] = []
        """Where the server's connections and lookups arrive, if they are to be relayed."""
        with theirs:
            if adapter:  # the supervisor reads it once it has given up root
                self.socket.send(msgspec.json.encode(adapter))
            socket.send_fds(spawner, [launch.fingerprint().encode()], [*stdio, theirs.fileno()])

    async def report(self) -> SupervisorMessage:
        """The supervisor's next report; empty once it has gone."""
        await anyio.wait_readable(self.socket)
        text, descriptors, _, _ = socket.recv_fds(self.socket, 1 << 20, 2)
        self.network += [socket.socket(fileno=each) for each in descriptors]
        return msgspec.json.decode(text or b"{}", type=SupervisorMessage)

    async def started(self) -> dict[str, str]:
        """Waits for the start. Only for a remote server does it give the secrets."""
        report = await self.report()
        if report.secrets is None:
            raise ServerFault(report.cause or "The spawner gave no answer.", report.fix)
        return report.secrets


async def fetch_secrets(spawner: socket.socket, launch: Launch) -> dict[str, str]:
    """For a remote service, which has secrets and no process."""
    with open(os.devnull) as nothing:
        supervisor = SupervisorLink(spawner, launch, [nothing.fileno()] * 3)
    with supervisor.socket:
        return await supervisor.started()


class StdioTransport:
    """A `Transport` to a local server, which also serves its network connections."""

    def __init__(self, channel: Channel, supervisor: SupervisorLink, masker: ServerMasker) -> None:
        self._channel, self._supervisor = channel, supervisor
        self.masker = masker
        self.tools: dict[str, Content] = {}
        self._stderr = b""
        self._stderr_done = anyio.Event()
        self._relaying = anyio.CancelScope()

    @classmethod
    async def start(
        cls,
        spawner: socket.socket,
        launch: Launch,
        settings: Settings,
        tasks: TaskGroup,
        egress: Egress,
        masker: ServerMasker,
    ) -> "StdioTransport":
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            stdin, stdout, stderr = wide_pipe(), wide_pipe(), os.pipe()
            for kept, given in (stdin[::-1], stdout, stderr):
                ours.callback(os.close, kept)
                theirs.callback(os.close, given)
            adapter = settings if settings.needs_adapter else None
            supervisor = SupervisorLink(spawner, launch, [stdin[0], stdout[1], stderr[1]], adapter)
            ours.enter_context(supervisor.socket)
            theirs.close()
            await supervisor.started()
            ours.pop_all()
        process = cls(Channel(stdout[0], stdin[1], settings.max_bytes), supervisor, masker)
        tasks.start_soon(process._drain, stderr[0])
        if len(supervisor.network) == 2:
            tasks.start_soon(process._relay, Outlet(egress, launch, masker))
        return process

    async def _relay(self, outlet: Outlet) -> None:
        connections, lookups = self._supervisor.network
        with connections, lookups, self._relaying:
            await outlet.serve(connections, lookups)

    async def _drain(self, stderr: int) -> None:
        """A server freezes if its stderr fills. The pause keeps a flood from taking the CPU."""
        try:
            while True:
                await anyio.wait_readable(stderr)
                if not (chunk := os.read(stderr, 1 << 16)):
                    return
                self._stderr = self._stderr[-_STDERR_KEPT:] + chunk
                await anyio.sleep(0.002)
        finally:
            os.close(stderr)
            self._stderr_done.set()

    def is_ready(self) -> bool:
        return self._channel.is_idle()

    async def ready(self) -> None:
        await self._channel.idle()

    async def send(self, message: Json, line: bytes, last_check: LastCheck | None = None) -> None:
        try:
            await self._channel.send(line, last_check)
        finally:
            if self._channel.broken:
                self.hang_up()

    async def receive(self) -> bytes | Oversize:
        return await self._channel.receive()

    def hang_up(self) -> None:
        self._channel.close()
        self._relaying.cancel()
        with contextlib.suppress(OSError):
            self._supervisor.socket.shutdown(socket.SHUT_WR)

    async def ending(self) -> tuple[str, str]:
        self.hang_up()
        status = None
        with self._supervisor.socket, anyio.move_on_after(1):
            status = (await self._supervisor.report()).status
            await self._stderr_done.wait()
        try:
            masker = await self.masker.current()
        except ServerFault:
            return _exit_reason(status), ""
        text = masker.text(self._stderr.decode(errors="replace"))
        if len(self._stderr) > _STDERR_KEPT:  # the cut at the front may have split a secret
            text = text[masker.longest :]
        return _exit_reason(status), text[-_STDERR_SHOWN:].strip()


def _exit_reason(status: int | None) -> str:
    if status is None:
        return "closed its output"
    return f"exited with status {status}" if status >= 0 else f"died ({signal.strsignal(-status)})"
