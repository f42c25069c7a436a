"""One connection's server: started when needed, started again when it dies, and listed."""

import contextlib
from collections.abc import Callable

import anyio
from anyio.abc import TaskGroup

from ecl_sidecar.adapter.interface import Settings
from ecl_sidecar.claim.lock import Era, Launch, LockedServer
from ecl_sidecar.claim.model import Limits
from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.upstream.listing import Listing, list_tools
from ecl_sidecar.upstream.session import Notify, Pace, Peer
from ecl_sidecar.upstream.transport import Connect, ServerFault

_FREE_FAILURES, _LONGEST_PAUSE = 3, 30

Sight = tuple[Peer, Listing]


async def start_peer(
    connect: Connect, launch: Launch, era: Era, limits: Limits, tasks: TaskGroup, notify: Notify
) -> Peer:
    settings = Settings(limits.message_bytes, era == "legacy", launch.root_list())
    try:
        transport = await connect(launch, settings, tasks)
    except OSError as error:
        raise ServerFault(f"The server could not be started: {error.strerror}.") from None
    return Peer(transport, launch, settings.legacy, tasks, notify)


class _Round:
    """One look at the server, shared by the calls that arrived before it began."""

    def __init__(self) -> None:
        self.done = anyio.Event()
        self.outcome: Sight | ServerFault = ServerFault("The connection is closing.")


class Upstream:
    """`seen` hears of every listing and every failure to get one."""

    def __init__(
        self,
        connect: Connect,
        tasks: TaskGroup,
        notify: Notify,
        seen: Callable[[Listing | ServerFault], None],
        pace: Pace,
    ) -> None:
        self._connect, self._tasks, self._notify, self._seen = connect, tasks, notify, seen
        self._pace = pace
        self.peer: Peer | None = None
        self._listing: Listing | None = None
        self._fresh_until, self._changes_seen = 0.0, 0
        self._next: tuple[_Round, LockedServer, Limits] | None = None
        self._looking = self._subscribing = self._closed = False
        self._fault, self._failures, self._paused_until = ServerFault(""), 0, 0.0
        self._wanted: Json = {}

    def current(self, server: LockedServer) -> Sight | None:
        """The last listing, while the server's own `ttlMs`, capped by the claim, still holds."""
        peer = self.peer
        if (
            peer
            and self._listing
            and peer.usable
            and peer.launch is server.launch
            and peer.tools_changed == self._changes_seen
            and anyio.current_time() < self._fresh_until
        ):
            return peer, self._listing
        return None

    def look_soon(self, server: LockedServer, limits: Limits) -> _Round:
        self._next = (self._next[0] if self._next else _Round(), server, limits)
        if not self._looking:
            self._looking = True
            self._tasks.start_soon(self._look_while_asked)
        return self._next[0]

    async def look(self, server: LockedServer, limits: Limits) -> Sight:
        """The running server, with a tool list that was asked for after this was called."""
        pending = self.look_soon(server, limits)
        await pending.done.wait()
        if isinstance(pending.outcome, ServerFault):
            raise ServerFault(pending.outcome.cause, pending.outcome.fix, pending.outcome.detail)
        return pending.outcome

    async def _look_while_asked(self) -> None:
        while self._next:
            (this, server, limits), self._next = self._next, None
            try:
                if not self._closed:
                    this.outcome = self.current(server) or await self._look(server, limits)
            except ServerFault as fault:
                this.outcome = fault
                if not self._closed:
                    self._seen(fault)
            finally:
                this.done.set()
        self._looking = False

    async def _look(self, server: LockedServer, limits: Limits) -> Sight:
        peer = self.peer
        if peer and peer.usable and peer.launch == server.launch:
            peer.launch = server.launch  # the same, from a newer lock
            try:
                # A server that takes one request at a time lists its tools after the call it is on.
                seconds = limits.call_seconds if peer.busy else limits.start_seconds
                return await self._list(peer, limits, seconds)
            except ServerFault:
                if peer.alive or self._closed:
                    raise
        elif peer:
            peer.retire()
        if anyio.current_time() < self._paused_until:
            raise self._fault
        try:
            sight = await self._start(server, limits)
        except ServerFault as fault:
            self._fault, self._failures = fault, self._failures + 1
            if self._failures >= _FREE_FAILURES:  # a crash loop must not become a fork loop
                pause = min(2 ** (self._failures - _FREE_FAILURES), _LONGEST_PAUSE)
                self._paused_until = anyio.current_time() + pause
            if self.peer:
                self.peer.transport.hang_up()
                self.peer = None
            raise
        self._failures = 0
        return sight

    async def _start(self, server: LockedServer, limits: Limits) -> Sight:
        self.peer = None
        with anyio.move_on_after(limits.start_seconds):
            peer = self.peer = await start_peer(
                self._connect, server.launch, server.era, limits, self._tasks, self._notify
            )
            peer.pace = self._pace
            if self._closed:
                raise ServerFault("The connection is closing.")
            await peer.open()
            if self._wanted:
                await peer.listen(self._wanted)
            return await self._list(peer, limits, limits.start_seconds + 1)
        raise ServerFault(f"The server did not start within {limits.start_seconds} s.")

    async def _list(self, peer: Peer, limits: Limits, seconds: int) -> Sight:
        asked_at, changes = anyio.current_time(), peer.tools_changed
        self._fresh_until = 0.0
        with anyio.move_on_after(seconds):
            listing = self._listing = await list_tools(peer, self._listing)
            self._fresh_until = (
                asked_at + min(listing.ttl_ms, limits.tool_list_seconds * 1000) / 1000
            )
            self._changes_seen = changes
            self._seen(listing)
            return peer, listing
        peer.retire()  # it is stuck; the next call gets a new one
        raise ServerFault(f"The server did not list its tools within {seconds} s.")

    def listen(self, wanted: Json) -> None:
        """Holds for this process and for any that replaces it."""
        if wanted != self._wanted:
            self._wanted = wanted
            if not self._subscribing:
                self._subscribing = True
                self._tasks.start_soon(self._subscribe)

    async def _subscribe(self) -> None:
        """Only the latest wish waits for a server that is slow to take it."""
        passed = None
        while passed is not self._wanted and self.peer and self.peer.usable:
            passed = self._wanted
            with contextlib.suppress(ServerFault):
                await self.peer.listen(passed)
        self._subscribing = False

    def holds(self, identifier: str | int) -> bool:
        return self.peer is not None and self.peer.alive and self.peer.holds(identifier)

    def release_server(self) -> None:
        """The lock no longer names it."""
        if self.peer:
            self.peer.retire()

    def close(self) -> None:
        self._closed = True
        if self.peer:
            self.peer.transport.hang_up()
