"""The adapter that makes a server of an `initialize` revision look like a 2026-07-28 one.

It shakes hands, supplies `resultType` and `serverInfo`, and turns a request that the server makes
during a call into an `input_required` result. The agent's retry then carries the answer back.
"""

import contextlib
import secrets
from collections import deque

from anyio.abc import TaskGroup

from ecl_sidecar.claim.lock import Launch
from ecl_sidecar.ecl.canonical import Json, canonical, verbatim
from ecl_sidecar.upstream.session import GATEWAY_INFO, Notify, Peer, Refused, Reply, add_meta
from ecl_sidecar.upstream.transport import LastCheck, Lost, ServerFault, Transport
from ecl_sidecar.wire import mcp, rpc
from ecl_sidecar.wire.channel import PartlyWritten

_STATE_PREFIX = "ecl-sidecar-input-"
_CAPABILITY_FOR = {"elicitation/create": "elicitation", "sampling/createMessage": "sampling"}
_MAY_NEED_INPUT = ("tools/call", "resources/read", "prompts/get")
_MOST_QUESTIONS = 16
_MOST_PARKED = 64
_STALE = (
    "ecl-sidecar: The server no longer waits for this input, or never did. The call that asked for"
    " it may have run in part. Find out what it did before you make it again."
)


class _Running(Reply):
    """A call as the server sees it, which may outlast several of the agent's requests."""

    def __init__(self, call: Json, may_ask: bool) -> None:
        super().__init__(call["id"])
        self.call = call
        self.latest = call
        """The agent's most recent request for it."""
        self.may_ask = may_ask
        self.questions: deque[Json] = deque()
        self.waiter: Reply | None = None

    def can_take(self, question: Json, capability: str) -> bool:
        declared = _meta(self.latest, mcp.CLIENT_CAPABILITIES, capability)
        if not (self.may_ask and isinstance(declared, dict)):
            return False
        if capability == "elicitation":  # a client that names no mode has forms only
            mode = rpc.member(question, "params", "mode") or "form"
            if mode not in ([each for each in ("form", "url") if each in declared] or ["form"]):
                return False
        return len(self.questions) < _MOST_QUESTIONS

    def settle(self, response: Json | None, failure: str = "", arrived: bool = True) -> None:
        super().settle(response, failure, arrived)
        self.pass_on()

    def pass_on(self) -> None:
        if self.waiter and self.done.is_set():
            response = self.response and self.response | {"id": self.waiter.id}
            self.waiter.settle(response, self.failure, self.arrived)
            self.waiter = None


class LegacyPeer(Peer):
    def __init__(self, transport: Transport, launch: Launch, tasks: TaskGroup, notify: Notify):
        super().__init__(transport, launch, tasks, lambda each: notify(self._readdressed(each)))
        self._hello: Json = {}
        self._opened = False
        self._parked: dict[str, _Running] = {}
        self._subscribed: set[str] = set()
        self._unasked_levels: tuple[str, ...] = mcp.LOG_LEVELS

    async def open(self) -> None:
        offer = {"protocolVersion": mcp.LEGACY_REVISIONS[0], "capabilities": self.capabilities()}
        self._hello = await self.ask("initialize", offer | {"clientInfo": GATEWAY_INFO})
        if self._hello.get("protocolVersion") not in mcp.LEGACY_REVISIONS:
            raise ServerFault(
                "The server speaks no MCP revision that the gateway knows.",
                detail=f"It answered with {self._hello.get('protocolVersion')!r:.80}.",
            )
        await self._tell({"jsonrpc": "2.0", "method": "notifications/initialized"})
        self._opened = True

    async def describe(self) -> Json:
        return self._complete(dict(self._hello))

    def _own_params(self, params: Json) -> Json:
        return params

    def _complete(self, result: Json) -> Json:
        is_task = "content" not in result and rpc.member(result, "task", "taskId") is not None
        result["resultType"] = "task" if is_task else "complete"
        if "contents" in result:  # the answer to resources/read must now say how to cache it
            result |= mcp.NOT_CACHED
        if "serverInfo" in self._hello:
            info = self._hello["serverInfo"]
            add_meta(result, mcp.SERVER_INFO, {n: rpc.member(info, n) for n in ("name", "version")})
        return result

    async def listen(self, wanted: Json) -> None:
        """List changes come unasked in these revisions; resources are subscribed to one by one."""
        if not self._opened:  # a server may refuse it now, and it is asked for again once open
            return
        before, self._subscribed = self._subscribed, set(wanted.get("resourceSubscriptions", ()))
        changes = {"subscribe": self._subscribed - before, "unsubscribe": before - self._subscribed}
        for verb, uris in changes.items():
            for uri in uris:
                with contextlib.suppress(Refused):
                    await self.ask(f"resources/{verb}", {"uri": uri})

    async def forward(self, call: Json, line: bytes, last_check: LastCheck, may_ask: bool) -> Reply:
        waiter = Reply(call["id"])
        if "requestState" in call["params"]:
            await self._resume(call, waiter, last_check)
        else:
            await self._lower_log_level(call)
            running = _Running(call, may_ask)
            running.waiter = waiter
            await self._send(running, call, line, last_check)
        return waiter

    async def _lower_log_level(self, call: Json) -> None:
        """Only an admitted call moves it (MG1-002). The gateway drops what nobody asked for."""
        level = _meta(call, mcp.LOG_LEVEL)
        logs = isinstance(rpc.member(self._hello, "capabilities", "logging"), dict)
        if logs and level in self._unasked_levels and not _meta(call, mcp.LOG_LEVEL_UNSET):
            self._unasked_levels = mcp.LOG_LEVELS[: mcp.LOG_LEVELS.index(level)]
            # Waiting for its answer would spend the release guard.
            await self._tell(rpc.request(next(self._own_ids), "logging/setLevel", {"level": level}))

    async def _resume(self, retry: Json, waiter: Reply, last_check: LastCheck) -> None:
        """A retry never reaches the server as a call, which would run the tool a second time."""
        state = retry["params"]["requestState"]
        running = self._parked.get(state) if isinstance(state, str) else None
        if running is None or _essence(running.call) != _essence(retry):
            last_check()
            return waiter.settle(rpc.error(waiter.id, mcp.INVALID_PARAMS, _STALE))
        answer = rpc.member(retry, "params", "inputResponses", "input")
        del self._parked[state]
        try:
            if isinstance(answer, dict):  # even if the call has ended: another may have asked
                response = rpc.result(running.questions[0]["id"], answer)
                await self.transport.send(response, verbatim(response), last_check)
                running.questions.popleft()
            else:
                last_check()
        except PartlyWritten:
            running.questions.popleft()
            self._fail(running.id, "The server stopped reading in the middle of the answer.", False)
        except BaseException:
            self._parked[state] = running
            raise
        running.waiter, running.latest = waiter, retry
        running.pass_on()
        while running.done.is_set() and running.questions:
            await self._asked(running.questions.popleft())
        return self._put_question(running)

    def _readdressed(self, notification: Json) -> Json:
        """The server knows only a call's first progress token, and a retry may bring another."""
        token = rpc.member(notification, "params", "progressToken")
        for running in self._running() if token is not None else ():
            if running.waiter and _meta(running.call, "progressToken") == token:
                current = {"progressToken": _meta(running.latest, "progressToken")}
                return notification | {"params": notification["params"] | current}
        return notification

    def give_up(self, identifier: str | int, reason: str) -> None:
        for state, running in list(self._parked.items()):
            if identifier in (running.call["id"], running.latest["id"]):
                del self._parked[state]
                self.abandon(running, reason)

    def abandon(self, reply: Reply, reason: str) -> None:
        running = next((each for each in self._running() if each.waiter is reply), reply)
        while isinstance(running, _Running) and running.questions:
            self.tell(rpc.error(running.questions.popleft()["id"], mcp.INTERNAL_ERROR, reason))
        super().abandon(running, reason)

    def _running(self) -> list[_Running]:
        return [reply for reply in self.pending.values() if isinstance(reply, _Running)]

    async def _read(self, line: bytes | rpc.Oversize | Lost) -> None:
        if isinstance(line, Lost):
            return await super()._read(line)
        for each in rpc.unbatched(line):
            await super()._read(each)
        return None

    async def _asked(self, request: Json) -> None:
        method, identifier = request["method"], request["id"]
        if method == "ping":
            return await self._respond(rpc.result(identifier, {}))
        if method == "roots/list":
            return await self._respond(rpc.result(identifier, {"roots": self.launch.root_list()}))
        capability = _CAPABILITY_FOR.get(method) if isinstance(method, str) else None
        if capability is None or capability not in self.capabilities():
            return await super()._asked(request)
        # These revisions do not say which call a request belongs to. It goes with the latest, and
        # only if every open call could take it: otherwise text could leave a guarded tool this way.
        calls = [each for each in self._running() if each.call["method"] in _MAY_NEED_INPUT]
        calls.sort(key=lambda running: not running.questions)
        if not (calls and all(each.can_take(request, capability) for each in self._running())):
            nobody = f"The client cannot be asked for {capability} now."
            return await self._respond(rpc.error(identifier, mcp.METHOD_NOT_FOUND, nobody))
        calls[-1].questions.append(request)
        return self._put_question(calls[-1])

    def _put_question(self, running: _Running) -> None:
        if not (running.waiter and running.questions):
            return
        question, state = running.questions[0], _STATE_PREFIX + secrets.token_hex(16)
        request = {"method": question["method"], "params": question.get("params", {})}
        result = self._complete({"inputRequests": {"input": request}, "requestState": state})
        result["resultType"] = "input_required"
        running.waiter.settle(rpc.result(running.waiter.id, result))
        running.waiter = None
        self._parked[state] = running
        if len(self._parked) > _MOST_PARKED:  # a client need never come back
            self.abandon(self._parked.pop(next(iter(self._parked))), "The client gave no answer.")


def _meta(request: Json, *path: str) -> object:
    return rpc.member(request, "params", "_meta", *path)


def _essence(call: Json) -> bytes:
    varying = ("_meta", "inputResponses", "requestState")
    params = {name: value for name, value in call["params"].items() if name not in varying}
    return canonical([call["method"], params])
