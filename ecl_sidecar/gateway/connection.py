"""One agent connection: its messages, its calls in flight, and its own server process."""

import asyncio
import contextlib
import logging

import anyio
from anyio.abc import TaskGroup

from ecl_sidecar.claim.lock import LockedServer
from ecl_sidecar.claim.model import MIB
from ecl_sidecar.decision.policy import Policy
from ecl_sidecar.ecl.canonical import Json, verbatim
from ecl_sidecar.ecl.models.common import PinnedResource
from ecl_sidecar.ecl.refusals import CODES
from ecl_sidecar.ecl.timestamps import timestamp
from ecl_sidecar.evidence.journal import new_id
from ecl_sidecar.gateway import discovery
from ecl_sidecar.gateway.budgets import LARGE_BYTES
from ecl_sidecar.gateway.context import ConnectionState, Gateway
from ecl_sidecar.gateway.inbox import Inbox
from ecl_sidecar.gateway.notifications import MOST_SUBSCRIPTIONS, Subscriptions
from ecl_sidecar.gateway.pipeline.bind import unknown_server
from ecl_sidecar.gateway.pipeline.call import handle_call
from ecl_sidecar.gateway.request import (
    ABANDONED,
    CANCELLED,
    STOPPED,
    Malformed,
    Request,
    read_message,
)
from ecl_sidecar.gateway.screening import screen
from ecl_sidecar.text import brief
from ecl_sidecar.upstream.late_tools import LateTools
from ecl_sidecar.upstream.listing import Listing, differences
from ecl_sidecar.upstream.project import Project
from ecl_sidecar.upstream.server import Upstream
from ecl_sidecar.upstream.transport import ServerFault
from ecl_sidecar.wire import mcp, rpc
from ecl_sidecar.wire.channel import Channel, NotWritten, PartlyWritten

_READ_AHEAD = 4
"""Times `calls_in_flight`: how many requests may have been parsed. Others wait in the inbox."""
_OPEN_BYTES = 48 * MIB
_EXCHANGE_BYTES = 2048
_POLL_SECONDS = 0.2
_MOST_RELISTINGS = 8
"""Between two calls, since some servers announce a change whenever they are listed."""

log = logging.getLogger(__name__)


class Connection:
    """Reads an agent's messages, answers those that need no decision, and runs each call."""

    def __init__(
        self,
        gateway: Gateway,
        channel: Channel,
        name: str,
        caller: PinnedResource,
        tasks: TaskGroup,
    ) -> None:
        self._gateway, self._channel, self._name, self._tasks = gateway, channel, name, tasks
        self._budgets = gateway.budgets
        self._upstream = Upstream(
            gateway.backends.connect,
            tasks,
            self._on_server_notification,
            self._on_listing,
            self._pace,
            gateway.clock,
        )
        self._inbox = Inbox(channel, self._budgets, self._cancel)
        self._subscriptions = Subscriptions()
        self._policy = gateway.policies.current()
        self._slots = asyncio.Semaphore(self._policy.limits.calls_in_flight)
        self._throttle_turn = anyio.Lock()
        self._open: dict[str | int, Request] = {}
        self._held: dict[Request, asyncio.Task[None]] = {}
        """Open calls, and answered ones that are being throttled. No scope cancels their tasks."""
        self._held_bytes = self._unsent_bytes = 0
        self._room = asyncio.Event()
        self._compared: Listing | None = None
        self._relistings = 0
        self._has_spoken = False
        self.state = ConnectionState(
            id=new_id()[:12],
            server=name,
            since=timestamp(gateway.clock.wall()),
            caller=caller,
            upstream=self._upstream,
            notify=self._notify,
            is_gone=self._is_gone,
            on_policy_change=self._policy_changed,
        )

    @property
    def busy(self) -> bool:
        return bool(self._open)

    async def serve(self) -> None:
        """Returns when the agent has gone. The calls that it left end soon after."""
        self._gateway.connections.add(self.state)
        try:
            async with anyio.create_task_group() as reading:
                reading.start_soon(self._take_turns, reading.cancel_scope)
                await self._inbox.fill(self._send)
                # One that has only finished sending, as `echo … | connect` does, gets its answers.
                while not self._channel.hung_up():
                    await anyio.sleep(_POLL_SECONDS)
                reading.cancel_scope.cancel()
        finally:
            self._inbox.clear()
            self._gateway.connections.discard(self.state)
            self.withdraw_all(ABANDONED)
            self._channel.close()
            self._upstream.close()

    async def calls_ended(self) -> None:
        """Waits out the throttling too, or a flood could escape it by connecting again."""
        while self._open or (self._held and not self._budgets.closed):
            await self._wait_for_room()

    def withdraw_all(self, why: str = STOPPED) -> None:
        for call in self._held:
            call.withdraw(why)

    def hang_up(self) -> None:
        self._channel.close()

    async def _wait_for_room(self) -> None:
        self._room.clear()
        with anyio.move_on_after(_POLL_SECONDS):
            await self._room.wait()

    def _is_gone(self) -> bool:
        self._inbox.catch_up()
        return self._channel.hung_up()

    async def _take_turns(self, serving: anyio.CancelScope) -> None:
        while waiting := await self._inbox.first():
            await self._read(waiting.line)
            if waiting.cancelled and waiting.id is not None:
                self._cancel(waiting.id)
            self._inbox.remove_first()
            del waiting  # so that an idle connection does not keep its last request in memory
            most = _READ_AHEAD * self._policy.limits.calls_in_flight
            while len(self._held) >= most or self._held_bytes > _OPEN_BYTES:
                await self._wait_for_room()
        while self._open:
            await self._wait_for_room()
        serving.cancel()

    async def _read(self, line: bytes | rpc.Oversize) -> None:
        if isinstance(line, bytes) and len(line) > LARGE_BYTES:
            await self._budgets.make_room(len(line), self._policy.limits, self._throttle_turn)
        if not self._has_spoken:  # only the first line can name a project, so it never changes
            self._has_spoken = True
            instance, masker = self._gateway.instance, self._gateway.known_secrets.latest
            if project := Project.named_in(line, instance, masker):
                self._upstream.project = project
                return None
        try:
            call = read_message(line)
            if not isinstance(call, Request):  # MG1-002: only a cancellation has any effect
                return None
            subscribed = call.id in self._subscriptions.granted
            if call.id in self._open or subscribed or self._upstream.holds(call.id):
                why = "The id is that of a request which the server may still answer."
                raise Malformed(call.id, mcp.INVALID_REQUEST, why)
            call = await screen(call, self._gateway.known_secrets)
        except Malformed as malformed:
            return await self._send(malformed.response)
        if call.method in discovery.UNDECIDED and not call.flaw:
            policy = self._gateway.policies.current()
            if (server := policy.lock.servers.get(self._name)) is None:
                refusal = unknown_server(self._gateway, self._name)
                return await self._send(refusal.response(call.id, None))
            if call.method not in discovery.LISTS:
                return await self._answer_at_once(call, server, policy)
        self._open[call.id] = call
        self._held[call] = asyncio.create_task(self._run(call))
        self._held_bytes += len(call.line)
        self._budgets.open_bytes += len(call.line)
        return None

    def _cancel(self, identifier: str | int) -> None:
        if identifier in self._open:
            self._open[identifier].withdraw(CANCELLED)
        elif identifier in self._subscriptions.granted:
            self._subscriptions.unsubscribe(identifier)
            self._upstream.listen(self._subscriptions.wanted_of_server())
        else:
            self._upstream.cancel_input(identifier, CANCELLED)

    async def _answer_at_once(self, call: Request, server: LockedServer, policy: Policy) -> None:
        if call.method != discovery.LISTEN:
            # Reviewed text may hold a value that has since been made a secret.
            answer = rpc.result(call.id, discovery.from_the_lock(call, server))
            await self._send(self._gateway.known_secrets.latest.message(answer).message)
            if call.method == "tools/list" and server.runs and not self._upstream.session:
                self._upstream.refresh_soon(server, policy.limits)  # ready for the first call
        elif len(self._subscriptions.granted) >= MOST_SUBSCRIPTIONS:
            why = f"ecl-sidecar: A connection can hold {MOST_SUBSCRIPTIONS} subscriptions."
            await self._send(rpc.error(call.id, mcp.INVALID_REQUEST, why))
        else:
            await self._send(self._subscriptions.subscribe(call, server))
            self._upstream.listen(wanted := self._subscriptions.wanted_of_server())
            if "resourceSubscriptions" in wanted:
                self._upstream.refresh_soon(server, policy.limits)

    async def _run(self, call: Request) -> None:
        try:
            async with self._slots:
                response = await self._response(call)
                line = verbatim(response)
                if len(call.line) + len(line) > LARGE_BYTES:
                    self._budgets.had_large_message.set()
                if call.withdrawn != CANCELLED:
                    self._unsent_bytes += len(line)
                    await self._send_line(line)
                    self._unsent_bytes -= len(line)
                del self._open[call.id]
                self._room.set()
                refused = rpc.member(response, "error", "code") in CODES or bool(call.refusal)
                uncounted = len(call.line) if len(call.line) <= LARGE_BYTES else 0
                await self._throttle(refused, uncounted + len(line))
        finally:
            del self._held[call]
            self._held_bytes -= len(call.line)
            self._budgets.open_bytes -= len(call.line)
            self._room.set()

    async def _response(self, call: Request) -> Json:
        try:
            server, limits = self._policy.lock.servers.get(self._name), self._policy.limits
            if call.method in discovery.LISTS and server and not call.flaw:
                return await discovery.forward_list(call, server, limits, self._upstream)
            self._relistings = 0
            if server and server.runs and call.is_tool_call and call.name not in server.tools:
                self._relist(server)
            return await handle_call(self._gateway, self.state, call)
        except Exception:  # its journal stays, and the next start settles it
            log.exception("a call on %s failed inside the gateway", self._name)
            why = "ecl-sidecar: The gateway failed on this call, which may have run. Tell the user."
            return rpc.error(call.id, mcp.INTERNAL_ERROR, why)

    async def _throttle(self, refused: bool, size: int) -> None:
        """A call keeps its slot while it waits, which slows only the connection at fault."""
        budgets, limits = self._budgets, self._policy.limits
        bytes_per_hour = limits.evidence_mib_per_hour * MIB
        costs = [(budgets.evidence_bytes, size + _EXCHANGE_BYTES, bytes_per_hour)]
        if refused:
            costs.append((budgets.refusals, 1, limits.refusals_per_minute))
        for bucket, amount, limit in costs:
            if not bucket.try_take(amount, limit):
                self._held_bytes += size
                await bucket.wait(amount, limit, self._throttle_turn)
                self._held_bytes -= size

    async def _pace(self) -> None:
        """Stops reading from the server while the agent is far behind."""
        if self._unsent_bytes > self._policy.limits.message_bytes:
            await self._channel.idle()

    async def _send(self, message: Json) -> None:
        await self._send_line(verbatim(message))

    async def _send_line(self, line: bytes) -> None:
        with contextlib.suppress(NotWritten, PartlyWritten):
            await self._channel.send(line)

    def _notify(self, message: Json) -> None:
        if self._channel.is_idle():
            self._tasks.start_soon(self._send, message)

    async def _on_server_notification(self, message: Json) -> None:
        if server := self._policy.lock.servers.get(self._name):
            if message["method"] == "notifications/tools/list_changed" and not server.launch.remote:
                self._relist(server)
            for notice in list(self._subscriptions.for_agent(message, server, self._open.values())):
                await self._send(notice)

    def _relist(self, server: LockedServer) -> None:
        """The server may have a new tool, which a review can offer only once it has been seen."""
        self._relistings += 1
        if self._relistings <= _MOST_RELISTINGS:
            self._upstream.expire_listing()
            self._upstream.refresh_soon(server, self._policy.limits)

    def _on_listing(self, listing: Listing | ServerFault) -> None:
        """Keeps what `status` says of the server up to date."""
        server = self._policy.lock.servers.get(self._name)
        if isinstance(listing, ServerFault):
            problem, self._compared = f"{listing} {brief(listing.detail[-400:], 400)}".strip(), None
        elif server and not (self._compared and self._compared.same_as(listing)):
            problem, self._compared = differences(listing, server), listing
            if problem and (late := self._upstream.late_tools(listing, server)):
                add = LateTools(self._gateway.instance, server.launch).add
                self._tasks.start_soon(anyio.to_thread.run_sync, add, listing.version, late)
        else:
            return
        if problem and self._gateway.backends.problems.get(self._name) != problem:
            logged = listing if isinstance(listing, ServerFault) else problem  # without its stderr
            log.warning("server %s: %s", self._name, logged)
        self._gateway.backends.problems[self._name] = problem

    def _policy_changed(self, policy: Policy) -> None:
        before, after = (each.lock.servers.get(self._name) for each in (self._policy, policy))
        self._policy, self._compared = policy, None
        self._channel.lines.max_bytes = policy.limits.message_bytes
        if after is None or (before and before.launch != after.launch):
            self._upstream.release_server()
        if before != after:
            self._tasks.start_soon(self._send, rpc.notification(mcp.TOOLS_REVIEWED, {}))
            for notice in self._subscriptions.list_changed("notifications/tools/list_changed"):
                self._tasks.start_soon(self._send, notice)
