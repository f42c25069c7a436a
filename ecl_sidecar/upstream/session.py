"""The session: the gateway's MCP conversation with one running server, in revision 2026-07-28."""

import asyncio
import contextlib
import itertools
import re
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
from anyio.abc import TaskGroup

from ecl_sidecar.adapter.interface import NO_INPUT
from ecl_sidecar.claim.lock import Launch
from ecl_sidecar.ecl.canonical import Ambiguous, Json, Unreadable, parse, verbatim
from ecl_sidecar.ecl.models import to_json
from ecl_sidecar.ecl.models.common import Digest
from ecl_sidecar.output.masker import Masked
from ecl_sidecar.upstream.adapted import AdaptedTransport, Wire
from ecl_sidecar.upstream.transport import Declined, LastCheck, Lost, ServerFault, Transport
from ecl_sidecar.wire import mcp, rpc
from ecl_sidecar.wire.channel import NotWritten, PartlyWritten

GATEWAY_INFO = {"name": "ecl-sidecar", "version": "1"}
_MOST_ABANDONED, _LONGEST_ABANDONED = 10_000, 1024
_QUEUE_BYTES, _TASK_BYTES = 1 << 20, 4096
_RELISTEN_SECONDS, _MAX_RELISTEN_SECONDS, _STEADY_SECONDS = 2, 300, 20
_LARGE_BYTES = 128 << 10
_ESCAPES = re.compile(
    rb"\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(\\ud[89a-f][0-9a-f]{2})|\\.", re.IGNORECASE
)

Notify = Callable[[Json], Awaitable[None]]
Pace = Callable[[], Awaitable[None]]
"""Awaited after each large message, so that answers come no faster than the agent takes them."""


class Refused(ServerFault):
    """The server answered one of the gateway's own requests with an error."""

    def __init__(self, method: str, error: Json) -> None:
        cause = f"The server answered {method} with error {error['code']}."
        super().__init__(cause, detail=error["message"][:2000])
        self.error = error


class Reply:
    """The place for the answer to one request: a response, or else why there is none."""

    def __init__(self, identifier: str | int) -> None:
        self.id = identifier
        self.response: Json | None = None
        self.masked = ""
        """What masking did to the response, for the log."""
        self.withheld = False
        """The response is the masker's error, in place of the server's own."""
        self.failure = ""
        self.arrived = False
        self.lost: Lost | None = None
        self.wire: Wire | None = None
        """Only for a remote server behind the adapter, whose own messages differ from these."""
        self.is_settled = False
        self.done = asyncio.Event()
        """Set when it is settled, or no longer waited for."""

    @property
    def declined(self) -> bool:
        """Whether the server turned the request away before it acted on it."""
        return self.lost is not None and self.lost.declined

    def settle(self, response: Json | None, failure: str = "", arrived: bool = True) -> None:
        self.response, self.failure, self.arrived = response, failure, arrived
        self.is_settled = True
        self.done.set()


class ServerSession:
    """Sends requests to one server, and matches its answers to them.

    An answer is handed on as it arrived, except that secrets are masked and half a surrogate pair
    is replaced. `legacy` says that the other end is the adapter.
    """

    def __init__(
        self, transport: Transport, launch: Launch, legacy: bool, tasks: TaskGroup, notify: Notify
    ) -> None:
        self.transport, self.launch, self._legacy = transport, launch, legacy
        self._tasks, self._on_notification = tasks, notify
        self._own_ids = (f"ecl-sidecar-{secrets.token_hex(4)}-{n}" for n in itertools.count())
        self.pending: dict[str | int, Reply] = {}
        self._abandoned: set[str | int] = set()
        self._queued_bytes = 0
        self._listening: Reply | None = None
        self._retiring = self._winding_down = self._may_be_working = False
        self.busy_seconds = 0
        """How long a retired server may go on with a call that was abandoned."""
        self.pace: Pace | None = None
        self.apps = False
        """Whether the server is offered MCP Apps."""
        self.alive = True
        self._exit_reason = self.stderr_tail = ""
        self.ended = anyio.Event()
        self.tools_changed = 0
        """Counts the signs that a tool list obtained earlier is out of date."""
        tasks.start_soon(self._read_all)

    def _capabilities(self) -> Json:
        """The gateway's choice, whatever the agent declares, so a review sees what a call will."""
        chosen: Json = {"elicitation": {"form": {}, "url": {}}}
        if self.launch.roots or self.launch.projects:
            chosen["roots"] = {}
        if self.launch.sampling:
            chosen["sampling"] = {}
        if self.apps:
            chosen["extensions"] = mcp.APPS_CLIENT
        return chosen

    async def open(self) -> None:
        """The adapter shakes hands with a legacy server when it is first asked to describe it."""
        versions = (await self.describe()).get("supportedVersions") if self._legacy else None
        if self._legacy and versions != [mcp.REVISION]:
            cause = "The server speaks no MCP revision that the gateway knows."
            raise ServerFault(cause, detail=f"It answered with {versions!r:.80}.")

    async def describe(self) -> Json:
        """The server's `capabilities` and `instructions`."""
        return await self.request("server/discover", {})

    async def request(self, method: str, params: Json, first: bool = True) -> Json:
        """Makes a request of the gateway's own, which is never a call, and returns its result."""
        reply = await self._begin(method, params)
        try:
            await reply.done.wait()
        finally:
            self.abandon(reply, "The gateway stopped waiting.")
        if first and reply.lost and reply.lost.may_recover:
            return await self.request(method, params, first=False)
        if reply.response is None:
            detail = reply.lost.detail if reply.lost else self.stderr_tail
            raise (Declined if reply.declined else ServerFault)(reply.failure, detail=detail)
        if "error" in reply.response:
            handshake = self._legacy and method == "server/discover"
            raise Refused("initialize" if handshake else method, reply.response["error"])
        result: Json = reply.response["result"]
        return result

    async def _begin(self, method: str, params: Json) -> Reply:
        meta = {
            mcp.PROTOCOL_VERSION: mcp.REVISION,
            mcp.CLIENT_INFO: GATEWAY_INFO,
            mcp.CLIENT_CAPABILITIES: self._capabilities(),
        }
        message = rpc.request(next(self._own_ids), method, params | {"_meta": meta})
        reply = Reply(message["id"])
        try:
            await self._send(reply, message, verbatim(message), None)
        except NotWritten as error:
            if not str(error):
                await self.ended.wait()
            reply.settle(None, str(error) or f"The server {self._exit_reason}.", arrived=False)
        return reply

    def is_ready(self) -> bool:
        return self.transport.is_ready()

    async def ready(self) -> None:
        await self.transport.ready()

    async def forward(self, call: Json, line: bytes, last_check: LastCheck, may_ask: bool) -> Reply:
        """Writes an agent's call as it came. Raises `NotWritten`, or what `last_check` raises."""
        reply = Reply(call["id"])
        if isinstance(self.transport, AdaptedTransport):
            reply.wire = self.transport.watch(reply.id)
        if self._legacy and not may_ask:
            line = b"%b\n%b" % (NO_INPUT, line)
        await self._send(reply, call, line, last_check)
        return reply

    async def _send(
        self, reply: Reply, message: Json, line: bytes, check: LastCheck | None
    ) -> None:
        def expect() -> None:
            if not self.alive:
                raise NotWritten
            if check:
                check()
            self.pending[reply.id] = reply  # not sooner, or an answer could precede the call

        try:
            await self.transport.send(message, line, expect)
        except PartlyWritten:
            self._fail(reply.id, "The server stopped reading in the middle of the call.", False)
        except asyncio.CancelledError:  # the cancellation follows whatever is left of the line
            self.abandon(reply, "The gateway stopped waiting.")
            raise
        except BaseException:
            self.pending.pop(reply.id, None)
            raise

    def holds(self, identifier: str | int) -> bool:
        """Whether an answer under this id may still come, and be taken for a later call's."""
        return identifier in self._abandoned or identifier in self.pending

    def _reserve(self, identifier: str | int) -> None:
        """Reserves an id. Only a restart frees them all, so too many of them cause one."""
        self._abandoned.add(identifier)
        if len(self._abandoned) > _MOST_ABANDONED or len(str(identifier)) > _LONGEST_ABANDONED:
            self._retiring = True

    def abandon(self, reply: Reply, reason: str) -> None:
        """Stops waiting for an answer, and tells the server so."""
        if self.pending.get(reply.id) is not reply:
            return
        del self.pending[reply.id]
        self._may_be_working |= reply is not self._listening
        self._reserve(reply.id)
        self._cancel(reply.id, reason)
        self._close_if_retired()

    def cancel_input(self, identifier: str | int, reason: str) -> None:
        """No input will come for a request that asked for it. Only a legacy server waits."""
        if self._legacy and identifier not in self.pending and self._queued_bytes < _QUEUE_BYTES:
            self._cancel(identifier, reason)

    def _cancel(self, identifier: str | int, reason: str) -> None:
        params = {"requestId": identifier, "reason": reason}
        self._send_soon(rpc.notification("notifications/cancelled", params))

    def _send_soon(self, message: Json) -> None:
        """Queues a message that nothing waits for."""

        async def send() -> None:
            with contextlib.suppress(NotWritten, PartlyWritten):
                await self.transport.send(message, line)
            self._queued_bytes -= len(line) + _TASK_BYTES

        if self.alive:
            line = verbatim(message)
            self._queued_bytes += len(line) + _TASK_BYTES
            self._tasks.start_soon(send)

    async def _refuse(self, identifier: object, code: int, why: str) -> None:
        """Answers a request of the server's, which this revision does not allow.

        Reading goes on meanwhile, since the server may be stuck writing. A flood has to wait.
        """
        response = rpc.error(identifier, code, why)
        if self._queued_bytes < _QUEUE_BYTES:
            self._send_soon(response)
        else:
            with contextlib.suppress(NotWritten, PartlyWritten):
                await self.transport.send(response, verbatim(response))

    async def listen(self, wanted: Json, pause: int = 0) -> None:
        """Asks for these notifications, in place of any asked for before.

        A remote server is also asked for changes to its tools, which end a listing's reuse.
        """
        if self.launch.remote:
            wanted = wanted | {"toolsListChanged": True}
        if self._listening:
            self.abandon(self._listening, "The subscription changed.")
            self._listening.done.set()
        self._listening = await self._begin("subscriptions/listen", {"notifications": wanted})
        if self.launch.remote:
            self._tasks.start_soon(self._listen_again, self._listening, wanted, pause)

    async def _listen_again(self, reply: Reply, wanted: Json, pause: int) -> None:
        """Over HTTP a subscription ends with its connection, while the server lives on."""
        began = anyio.current_time()
        await reply.done.wait()
        # One that keeps failing must not use up the server's rate limit.
        pause = 0 if anyio.current_time() - began > _STEADY_SECONDS else pause
        pause = min(pause * 2, _MAX_RELISTEN_SECONDS) or _RELISTEN_SECONDS
        with anyio.move_on_after(pause):
            await self.ended.wait()
        if self.usable and self._listening is reply and "error" not in (reply.response or {}):
            await self.listen(wanted, pause)

    def retire(self) -> None:
        """Lets the server go once it has answered the calls that it has."""
        self._retiring = True
        self._close_if_retired()

    @property
    def usable(self) -> bool:
        return self.alive and not self._retiring

    @property
    def busy(self) -> bool:
        return any(reply is not self._listening for reply in self.pending.values())

    def _close_if_retired(self) -> None:
        if self._retiring and not (self.busy or self._winding_down):
            self._winding_down = True
            if self._may_be_working and self.alive:
                self._tasks.start_soon(self._close_when_free)
            else:
                self.transport.hang_up()

    async def _close_when_free(self) -> None:
        """A cancelled call may never be answered. Any other answer shows that it has ended."""
        with anyio.move_on_after(self.busy_seconds), contextlib.suppress(ServerFault):
            await self.request("tools/list", {})
        self._winding_down = self._may_be_working = False
        self._close_if_retired()

    async def _read_all(self) -> None:
        try:
            while True:
                line = await self.transport.receive()
                large = isinstance(line, bytes) and len(line) > _LARGE_BYTES
                await self._read(line)
                del line  # so that an idle session does not keep its last answer in memory
                if large and self.pace:
                    await self.pace()
        except EOFError:
            pass
        finally:
            self.alive = False
            with anyio.CancelScope(shield=True):
                self._exit_reason, self.stderr_tail = await self.transport.ending()
            for identifier in list(self.pending):
                self._fail(identifier, f"The server {self._exit_reason}.", arrived=False)
            self.ended.set()

    async def _read(self, line: bytes | rpc.Oversize | Lost) -> None:
        if isinstance(line, Lost):
            return self._lost(line)
        try:
            if isinstance(line, rpc.Oversize):
                raise Unreadable("it is larger than the limit `message_bytes`")
            message = _parse_mending_surrogates(line)
        except Unreadable as error:
            return await self._unreadable(rpc.outline(line), str(error).partition(" (")[0])
        if not isinstance(message, dict):
            return None  # noise, such as a log line that happens to be JSON
        if "method" in message and "id" in message:
            return await self._refuse(message["id"], mcp.METHOD_NOT_FOUND, "Method not found")
        if message.get("method") == "notifications/tools/list_changed":
            self.tools_changed += 1
        try:
            masked = (await self.transport.masker.current()).message(message)
        except ServerFault:
            return await self._unreadable(message, "the gateway cannot tell which secrets to mask")
        if "method" not in message:
            return self._answered(masked)
        return None if masked.withheld else await self._on_notification(masked.message)

    async def _unreadable(self, outline: Json, problem: str) -> None:
        if (identifier := rpc.id_of(outline)) is None:
            return
        if "method" in outline or "params" in outline:
            await self._refuse(identifier, mcp.INVALID_REQUEST, f"Unreadable: {problem}.")
        else:
            self._fail(identifier, f"The server's answer cannot be used: {problem}.")

    def _answered(self, masked: Masked) -> None:
        response = masked.message
        identifier = rpc.id_of(response)
        if identifier is None or not response.keys() & {"jsonrpc", "result", "error"}:
            return
        self._abandoned.discard(identifier)
        if not _well_formed(response):
            self._fail(identifier, "The server's answer is not a JSON-RPC response.")
        elif reply := self.pending.pop(identifier, None):
            reply.masked, reply.withheld = masked.note, masked.withheld
            # The same JSON value. With the id and type in front, `connect` need read no further.
            if "resultType" in response.get("result", ()):
                response = response | {"result": {"resultType": None} | response["result"]}
            reply.settle({"jsonrpc": "2.0", "id": None} | response | {"id": reply.id})
            self._close_if_retired()

    def _lost(self, lost: Lost) -> None:
        if reply := self.pending.get(lost.id):
            reply.lost = lost
        self._fail(lost.id, lost.why, lost.arrived)
        self._abandoned.discard(lost.id)

    def _fail(self, identifier: str | int, failure: str, arrived: bool = True) -> None:
        if reply := self.pending.pop(identifier, None):
            self._reserve(identifier)
            reply.settle(None, failure, arrived)
            self._close_if_retired()


def _well_formed(response: Json) -> bool:
    if response.get("jsonrpc") != "2.0" or ("result" in response) == ("error" in response):
        return False
    if "result" in response:
        return isinstance(response["result"], dict)
    code, message = (rpc.member(response, "error", name) for name in ("code", "message"))
    return type(code) is int and isinstance(message, str)


def _parse_mending_surrogates(line: bytes) -> Any:
    """Half a surrogate pair has no RFC 8785 form. To save the answer, it becomes U+FFFD."""
    try:
        return parse(line)
    except Ambiguous:
        message = parse(_ESCAPES.sub(lambda escape: rb"\ufffd" if escape[1] else escape[0], line))
    if isinstance(result := rpc.member(message, "result"), dict):
        rpc.add_meta(result, mcp.ORIGINAL_DIGEST, to_json(Digest.of(line)))
    return message
