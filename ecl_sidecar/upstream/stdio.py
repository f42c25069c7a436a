"""A server process that the spawner started, reached over pipes."""

import contextlib
import os
import signal
import socket
import time
from collections.abc import Callable
from pathlib import PurePosixPath

import anyio
import msgspec
from anyio.abc import TaskGroup

from ecl_sidecar.adapter.interface import Settings
from ecl_sidecar.claim.launch import Launch, ServerLimits, split_share
from ecl_sidecar.ecl.canonical import Content, Json
from ecl_sidecar.egress.proxy import EgressLimits, EgressProxy
from ecl_sidecar.output.masker import ServerMasker
from ecl_sidecar.spawner.messages import SupervisorMessage
from ecl_sidecar.upstream.output_meter import OutputMeter
from ecl_sidecar.upstream.stderr_log import StderrLog
from ecl_sidecar.upstream.transport import LastCheck, ServerFault
from ecl_sidecar.wire.channel import Channel, NotWritten, PartlyWritten
from ecl_sidecar.wire.lines import wide_pipe
from ecl_sidecar.wire.rpc import Oversize

_STDERR_SHOWN = 2000
_PATH_CHECK_SECONDS = 5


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
        self.descriptors: list[int] = []
        """The server's `mountinfo` if it has shares, then its sockets if it is to be proxied."""
        with theirs:
            if adapter:  # the supervisor reads it once it has given up root
                self.socket.send(msgspec.json.encode(adapter))
            socket.send_fds(spawner, [launch.request()], [*stdio, theirs.fileno()])

    async def report(self) -> SupervisorMessage:
        """The supervisor's next report; empty once it has gone."""
        await anyio.wait_readable(self.socket)
        text, descriptors, _, _ = socket.recv_fds(self.socket, 1 << 20, 3)
        self.descriptors += descriptors
        return msgspec.json.decode(text or b"{}", type=SupervisorMessage)

    async def started(self, on_limit: Callable[[str], None] | None = None) -> SupervisorMessage:
        report = await self.report()
        if report.limit and on_limit:
            on_limit(report.limit)
        if report.secrets is None:
            raise ServerFault(report.cause or "The spawner gave no answer.", report.fix)
        return report


async def fetch_secrets(spawner: socket.socket, launch: Launch) -> dict[str, str]:
    """For a remote service, which has secrets and no process."""
    with open(os.devnull) as nothing:
        supervisor = SupervisorLink(spawner, launch, [nothing.fileno()] * 3)
    with supervisor.socket:
        return (await supervisor.started()).secrets or {}


class _Shares:
    """The mounts of a server's shared folders. A mount follows its folder, not the path to it.

    The server's `mountinfo` tells where each folder is now, and gives no access to its files.
    """

    def __init__(self, mountinfo: int, mounts: tuple[str, ...]) -> None:
        self._mountinfo = mountinfo
        self._lines = [f"\n{each} ".encode("latin-1") for each in mounts]

    def have_changed(self) -> bool:
        text = b"\n"
        while chunk := os.pread(self._mountinfo, 1 << 16, len(text) - 1):
            text += chunk
        return not all(line in text for line in self._lines)

    def close(self) -> None:
        os.close(self._mountinfo)


def _starting_folders(launch: Launch) -> set[str]:
    """The shared folders from which a server might read a relative path."""
    shares = [split_share(each)[0] for each in launch.share]
    named = [*shares, *launch.roots, *launch.command, launch.cwd or ""]
    return {each for each in named if any(f"{each}/".startswith(f"{s}/") for s in shares)}


def _readings(path: str, folder: str, starts: set[str]) -> list[tuple[str, str]]:
    """A path that is not absolute must be what it says, wherever the server starts from."""
    if path.startswith("/"):
        return [(path, folder)]
    found = {f"{start}/{path}" for start in starts}
    if path.startswith("~/"):  # the home is some folder above a share
        for start in starts:
            below = (f"{home}{path[1:]}" for home in PurePosixPath(start).parents)
            found.update(each for each in below if each.startswith(f"{start}/"))
    return [(each, each) for each in found]


class StdioTransport:
    """A `Transport` to a local server, which also serves its network connections."""

    def __init__(
        self,
        channel: Channel,
        supervisor: SupervisorLink,
        masker: ServerMasker,
        limits: ServerLimits,
        on_limit: Callable[[str], None],
        stderr: StderrLog,
    ) -> None:
        self._channel, self._supervisor, self._on_limit = channel, supervisor, on_limit
        self._meter = OutputMeter(limits.output_mib_per_second, on_limit)
        channel.on_dropped = self._meter.charge
        self._shares: _Shares | None = None
        self._starts: set[str] = set()
        self._status: int | None = None
        self._limit, self._ended = "", anyio.Event()
        self.masker = masker
        self.tools: dict[str, Content] = {}
        self._stderr = stderr
        self._stderr_done = anyio.Event()
        self._relaying = anyio.CancelScope()

    @classmethod
    async def start(
        cls,
        spawner: socket.socket,
        launch: Launch,
        settings: Settings,
        tasks: TaskGroup,
        egress: EgressLimits,
        masker: ServerMasker,
        on_limit: Callable[[str], None],
        recent: list[StderrLog],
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
            started = await supervisor.started(on_limit)
            ours.pop_all()
        channel = Channel(stdout[0], stdin[1], settings.max_bytes)
        limits = launch.limits or ServerLimits()
        process = cls(channel, supervisor, masker, limits, on_limit, StderrLog(masker, recent))
        process._starts = _starting_folders(launch)
        if started.share_mounts:
            process._shares = _Shares(supervisor.descriptors.pop(0), started.share_mounts)
        tasks.start_soon(process._drain, stderr[0])
        tasks.start_soon(process._follow)
        if supervisor.descriptors:
            tasks.start_soon(process._relay, EgressProxy(egress, launch, masker))
        return process

    def has_stale_share(self) -> bool:
        """Whether a shared folder was moved or deleted, so that its path now means another."""
        return self._shares is not None and self._shares.have_changed()

    async def linked_paths(self, pairs: list[tuple[str, str]]) -> set[str] | None:
        """The paths that a link leads out of their folders. None if the supervisor did not say."""
        asked = [(pair[0], each) for pair in pairs for each in _readings(*pair, self._starts)]
        with contextlib.ExitStack() as stack, anyio.move_on_after(_PATH_CHECK_SECONDS):
            stack.enter_context(contextlib.suppress(OSError, EOFError, NotWritten, PartlyWritten))
            ours, theirs = socket.socketpair()
            channel = Channel(descriptor := ours.detach(), descriptor, len(asked) + 1)
            stack.callback(channel.close)
            with theirs:
                socket.send_fds(self._supervisor.socket, [b"?"], [theirs.fileno()])
            await channel.send(msgspec.json.encode([each for _, each in asked]))
            if isinstance(marks := await channel.receive(), bytes):
                return {path for at, (path, _) in enumerate(asked) if marks[at : at + 1] != b"y"}
        return None

    async def _follow(self) -> None:
        """Reads the supervisor's reports, up to that of the server's end."""
        try:
            with self._supervisor.socket:
                while (report := await self._supervisor.report()).limit:
                    self._limit = report.limit
                    self._on_limit(report.limit)
                self._status = report.status
        finally:
            self._meter.lift()
            self._ended.set()
            if shares := self._shares:
                self._shares = None
                shares.close()

    async def _relay(self, proxy: EgressProxy) -> None:
        connections, lookups = (socket.socket(fileno=each) for each in self._supervisor.descriptors)
        with connections, lookups, self._relaying:
            await proxy.serve(connections, lookups)

    async def _drain(self, stderr: int) -> None:
        """A server freezes if its stderr fills. The pause gathers small writes into one read."""
        try:
            while True:
                await anyio.wait_readable(stderr)
                if not (chunk := os.read(stderr, 1 << 16)):
                    return
                self._stderr.add(chunk)
                await anyio.sleep(0.002)
                await self._meter.charge(len(chunk))
        finally:
            os.close(stderr)
            self._stderr.ended_at = time.time_ns()
            self._stderr_done.set()

    def is_ready(self) -> bool:
        return self._channel.is_idle()

    async def ready(self) -> None:
        await self._channel.idle()

    async def send(self, message: Json, line: bytes, last_check: LastCheck | None = None) -> None:
        self._meter.expect_answer()
        try:
            await self._channel.send(line, last_check)
        finally:
            if self._channel.broken:
                self.hang_up()

    async def receive(self) -> bytes | Oversize:
        line = await self._channel.receive()
        await self._meter.charge_line(len(line) if isinstance(line, bytes) else 0)
        return line

    def hang_up(self) -> None:
        self._channel.close()
        self._meter.lift()
        self._relaying.cancel()
        with contextlib.suppress(OSError):
            self._supervisor.socket.shutdown(socket.SHUT_WR)

    async def ending(self) -> tuple[str, str]:
        self.hang_up()
        with anyio.move_on_after(1):
            await self._ended.wait()
            await self._stderr_done.wait()
        reason = f"{_exit_reason(self._status)}. {self._limit}".rstrip(". ")
        try:
            return reason, (await self._stderr.text())[-_STDERR_SHOWN:].strip()
        except ServerFault:
            return reason, ""


def _exit_reason(status: int | None) -> str:
    if status is None:
        return "closed its output"
    return f"exited with status {status}" if status >= 0 else f"died ({signal.strsignal(-status)})"
