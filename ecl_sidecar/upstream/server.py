"""One connection's server: started when needed, started again when it dies, and listed."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import replace

from ecl_sidecar.adapter.interface import Settings
from ecl_sidecar.claim.adaptation import adapted_tools, unchecked_tools
from ecl_sidecar.claim.lock import UNPINNED, Era, Launch, LockedServer
from ecl_sidecar.claim.model import Limits
from ecl_sidecar.clock import Clock
from ecl_sidecar.ecl.canonical import Content, Json, verbatim
from ecl_sidecar.ecl.timestamps import SECOND
from ecl_sidecar.upstream.listing import Listing, contradicts, in_reviewed_order, list_tools
from ecl_sidecar.upstream.project import Project
from ecl_sidecar.upstream.session import Notify, Pace, ServerSession
from ecl_sidecar.upstream.stdio import StdioTransport
from ecl_sidecar.upstream.transport import Connect, Declined, ServerFault

_FAILURES_BEFORE_PAUSE, _LONGEST_PAUSE = 3, 30
_LATE_SECONDS, _LATE_POLL_SECONDS = 5, 0.25
"""How long after its start a server is given to list a tool that is known to come late."""

ListedServer = tuple[ServerSession, Listing]


async def start_session(
    connect: Connect,
    launch: Launch,
    era: Era,
    limits: Limits,
    tasks: TaskGroup,
    notify: Notify,
    numbers: bool = False,
    project: Sequence[str] = (),
    reviewed: LockedServer | None = None,
) -> ServerSession:
    given = launch
    if launch.projects:
        given = replace(launch.in_project(project), reviewed_as=launch.fingerprint())
    settings = Settings(limits.message_bytes, era == "legacy", given.root_list(), numbers)
    if reviewed:  # a survey goes without these, to learn whether the adapter is needed at all
        settings = replace(settings, open_objects=True, unchecked=unchecked_tools(reviewed))
    try:
        transport = await connect(given, settings, tasks)
    except OSError as error:
        raise ServerFault(f"The server could not be started: {error.strerror}.") from None
    return ServerSession(transport, launch, settings.legacy, tasks, notify)


def _adapters(server: LockedServer) -> tuple[object, ...]:
    numbers = bool(adapted_tools(server)), unchecked_tools(server)
    return server.era, numbers, bool(server.offered_apps)


def _has_stale_share(session: ServerSession) -> bool:
    """Such a server is replaced, so that the call works on the folder that has the path now."""
    return isinstance(session.transport, StdioTransport) and session.transport.has_stale_share()


def _reuse_seconds(listing: Listing, server: LockedServer, limits: Limits) -> float:
    """A remote listing costs a round trip and a rate-limited request, whatever its `ttlMs`."""
    if server.launch.remote:
        return limits.remote_listing_seconds()
    return min(listing.ttl_ms / 1000, limits.tool_list_seconds)


class _Refresh:
    """One refresh of the tool list, shared by the calls that arrived before it began."""

    def __init__(self) -> None:
        self.done = asyncio.Event()
        self.outcome: ListedServer | ServerFault = ServerFault("The connection is closing.")


class Upstream:
    """One connection's server: its current session, and its latest tool list.

    `on_listing` is called with every listing, and with every failure to get one.
    """

    def __init__(
        self,
        connect: Connect,
        tasks: TaskGroup,
        notify: Notify,
        on_listing: Callable[[Listing | ServerFault], None],
        pace: Pace,
        clock: Clock,
    ) -> None:
        self._connect, self._tasks, self._notify, self._on_listing = (
            connect,
            tasks,
            notify,
            on_listing,
        )
        self._pace, self._clock = pace, clock
        self.project = Project()
        self.session: ServerSession | None = None
        self._checked_against: LockedServer | None = None
        self._listing: Listing | None = None
        self._ordered_by: LockedServer | None = None
        self._first_tools: dict[str, Content] | None = None
        self._fresh_until, self._changes_seen, self._started_at = 0.0, 0, 0.0
        self._next: tuple[_Refresh, LockedServer, Limits] | None = None
        self._asked = asyncio.Event()
        self._refreshing = self._subscribing = self._closed = False
        self._fault, self._failures, self._paused_until = ServerFault(""), 0, 0.0
        self._wanted: Json = {}

    def current(self, server: LockedServer) -> ListedServer | None:
        """The last listing, if it is of this session and lock, and may still be reused."""
        session = self.session
        if (
            session
            and self._listing
            and session.usable
            and session.launch is server.launch
            and session.tools_changed == self._changes_seen
            and self._clock.monotonic() < self._fresh_until
            and not _has_stale_share(session)
        ):
            return session, self._listing
        return None

    def refresh_soon(self, server: LockedServer, limits: Limits) -> _Refresh:
        self._next = (self._next[0] if self._next else _Refresh(), server, limits)
        self._asked.set()
        if not self._refreshing:
            self._refreshing = True
            self._tasks.start_soon(self._run_refreshes)
        return self._next[0]

    async def refresh_tools(self, server: LockedServer, limits: Limits) -> ListedServer:
        """The running server, with a tool list that was asked for after this was called."""
        pending = self.refresh_soon(server, limits)
        await pending.done.wait()
        if isinstance(outcome := pending.outcome, ServerFault):  # each waiter raises its own copy
            kind = Declined if isinstance(outcome, Declined) else ServerFault
            raise kind(outcome.cause, outcome.fix, outcome.detail)
        return outcome

    async def await_tool(self, name: str, server: LockedServer, limits: Limits) -> ListedServer:
        """A listing that has this tool, if the server has only just started and soon lists it."""
        while True:
            self.expire_listing()
            listed = await self.refresh_tools(server, limits)
            if name in listed[1].tools or anyio.current_time() > self._started_at + _LATE_SECONDS:
                return listed
            await anyio.sleep(_LATE_POLL_SECONDS)

    def late_tools(self, listing: Listing, server: LockedServer) -> dict[str, str]:
        """The definitions in it that a review, which sees a new session, would miss."""
        first = self._first_tools or ()
        found = {
            name: verbatim(tool.value)
            for name, tool in listing.tools.items()
            if (server.tools[name].late if name in server.tools else name not in first)
        }
        masker = self.session and self.session.transport.masker.latest
        return {
            n: text.decode() for n, text in found.items() if masker and not masker.holds_mask(text)
        }

    def began_as_reviewed(self, name: str, server: LockedServer) -> bool:
        """Whether this session first listed the tool as reviewed, so that a new one may too.

        A current remote server has no sessions, and shows a review what it shows a call.
        """
        if server.launch.remote and server.era != "legacy":
            return False
        first = (self._first_tools or {}).get(name)
        return first is not None and first.canonical.decode() == server.tools[name].definition

    async def _run_refreshes(self) -> None:
        """Stays until the connection closes, since most servers are listed before every call."""
        while self._next or not self._closed:
            if self._next is None:
                self._asked.clear()
                await self._asked.wait()
                continue
            (this, server, limits), self._next = self._next, None
            try:
                if not self._closed:
                    this.outcome = self.current(server) or await self._refresh(server, limits)
            except ServerFault as fault:
                this.outcome = fault
                if not self._closed:
                    self._on_listing(fault)
            finally:
                this.done.set()
        self._refreshing = False

    async def _refresh(self, server: LockedServer, limits: Limits) -> ListedServer:
        session = self.session
        if session and _has_stale_share(session):
            session.retire()
        checked = self._checked_against
        adapted_alike = checked is server or (checked and _adapters(checked) == _adapters(server))
        if session and session.usable and session.launch == server.launch and adapted_alike:
            session.launch = server.launch  # the same, from a newer lock
            try:
                # A server that takes one request at a time lists its tools after the call it is on.
                listed = await self._list(session, server, limits, limits.call_seconds)
                if not self._may_be_outdated(listed[1], server):
                    return listed
            except ServerFault:
                if session.alive or self._closed:
                    raise
        if session:
            session.retire()
        if anyio.current_time() < self._paused_until:
            raise self._fault
        try:
            listed = await self._start(server, limits)
        except ServerFault as fault:
            # A pause would outlast the cure of a server that declines, which says what to do.
            self._fault = fault
            self._failures = 0 if isinstance(fault, Declined) else self._failures + 1
            if self._failures >= _FAILURES_BEFORE_PAUSE:  # a crash loop must not become a fork loop
                pause = min(2 ** (self._failures - _FAILURES_BEFORE_PAUSE), _LONGEST_PAUSE)
                self._paused_until = anyio.current_time() + pause
            if self.session:
                self.session.transport.hang_up()
                self.session = None
            raise
        self._failures = 0
        return listed

    def _may_be_outdated(self, listing: Listing, server: LockedServer) -> bool:
        """Whether a new session might agree with the review where this one does not.

        A process keeps the code that it started with, and an older remote server's session keeps
        the identity, and often the tools, that it began with.
        """
        checked, self._checked_against = self._checked_against, server
        if server.launch.remote and server.era != "legacy":
            return False
        if server.launch.remote and not listing.has_identity(server):
            return True
        return checked is not server and checked != server and contradicts(listing, server)

    async def _start(self, server: LockedServer, limits: Limits) -> ListedServer:
        self.session, self._checked_against = None, server
        numbers = bool(adapted_tools(server))
        with anyio.move_on_after(limits.start_seconds):
            session = self.session = await start_session(
                self._connect,
                server.launch,
                server.era,
                limits,
                self._tasks,
                self._notify,
                numbers,
                self.project.folders(server.launch),
                server,
            )
            session.pace, session.busy_seconds = self._pace, limits.call_seconds
            session.apps, self._first_tools = bool(server.offered_apps), None
            if self._closed:
                raise ServerFault("The connection is closing.")
            await session.open()
            if self._wanted or server.launch.remote:
                await session.listen(self._wanted)
            return await self._list(session, server, limits, limits.start_seconds + 1)
        raise ServerFault(
            f"The server did not start within {limits.start_seconds} s.",
            "If it needs longer, raise `limits.start_seconds` in the claim and review that.",
        )

    async def _list(
        self, session: ServerSession, server: LockedServer, limits: Limits, seconds: int
    ) -> ListedServer:
        # The event loop's clock stops while a laptop sleeps, when no change can be announced.
        asked_at, changes = self._clock.monotonic(), session.tools_changed
        self._fresh_until = 0.0
        with anyio.move_on_after(seconds):
            listing = await list_tools(session, before := self._listing)
            if not (before and listing.tools is before.tools and server is self._ordered_by):
                listing, self._ordered_by = in_reviewed_order(listing, server), server
            if self._first_tools is None:
                self._first_tools, self._started_at = listing.tools, anyio.current_time()
            if server.identity.version == UNPINNED:
                listing = listing._replace(version=UNPINNED)
            self._listing = listing
            self._fresh_until = asked_at + _reuse_seconds(listing, server, limits) * SECOND
            self._changes_seen = changes
            self._on_listing(listing)
            return session, listing
        raise ServerFault(  # nothing tells a stuck server from a busy one, so it is left to run
            f"The server is busy: it did not list its tools within {seconds} s.",
            "Call again later. If it is stuck, reconnecting the client starts it afresh.",
        )

    def listen(self, wanted: Json) -> None:
        """Holds for this process and for any that replaces it."""
        if wanted != self._wanted:
            self._wanted = wanted
            if not self._subscribing:
                self._subscribing = True
                self._tasks.start_soon(self._subscribe)

    async def _subscribe(self) -> None:
        """If the server is slow to take subscriptions, all but the latest are skipped."""
        passed = None
        while passed is not self._wanted and self.session and self.session.usable:
            passed = self._wanted
            with contextlib.suppress(ServerFault):
                await self.session.listen(passed)
        self._subscribing = False

    def expire_listing(self) -> None:
        """A call was refused on it, and the server may be mended without announcing so."""
        self._fresh_until = 0.0

    def holds(self, identifier: str | int) -> bool:
        return self.session is not None and self.session.alive and self.session.holds(identifier)

    def cancel_input(self, identifier: str | int, reason: str) -> None:
        if self.session:
            self.session.cancel_input(identifier, reason)

    def release_server(self) -> None:
        """Ends the session once it is idle, because the lock has changed or dropped its server."""
        if self.session:
            self.session.retire()

    def close(self) -> None:
        self._closed = True
        self._asked.set()
        if self.session:
            self.session.transport.hang_up()
