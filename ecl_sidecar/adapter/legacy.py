"""The adapter for a server that speaks a revision before 2026-07-28.

`server/discover` becomes the handshake, and `subscriptions/listen` becomes subscriptions. A request
that the server makes during a call becomes an `input_required` result, and the agent's retry
carries the answer back. Messages are edited as text, so all else in them stays as it was written.
"""

import itertools
import json
import os
from collections import deque

from ecl_sidecar.adapter import translate
from ecl_sidecar.adapter.interface import NO_INPUT, Output, Prepared, Superseded, ToGateway
from ecl_sidecar.adapter.translate import encode, meta_of
from ecl_sidecar.wire import mcp, rpc
from ecl_sidecar.wire.json_edit import Members
from ecl_sidecar.wire.rpc import Lost, Oversize

_CAPABILITY_FOR = {"elicitation/create": "elicitation", "sampling/createMessage": "sampling"}
_MAY_NEED_INPUT = ("tools/call", "resources/read", "prompts/get")
_MOST_QUESTIONS, _MOST_PARKED, _MOST_CANCELLED, _LONGEST_ID = 16, 64, 10_000, 1024
_STALE = (
    "ecl-sidecar: The server no longer waits for this input, or never did. The call that asked for"
    " it may have run in part. Find out what it did before you make it again."
)

Id = str | int
Outcome = Members | bytes | Oversize | Lost
"""A server's answer: read, unreadable, too large or missing."""


class _Call:
    """A request as the server sees it. With rounds of input, it spans several of the gateway's."""

    def __init__(self, request: Members, gateway_id: Id, server_id: Id, may_ask: bool) -> None:
        self.first = self.latest = request.values
        self.method = request.values["method"]
        self.server_id, self.may_ask = server_id, may_ask
        self.waiting: Id | None = gateway_id
        """The gateway's open request. None while the call is parked, waiting for a retry."""
        self.questions: deque[Members] = deque()
        self.outcome: Outcome | None = None

    def can_take(self, question: Members, capability: str) -> bool:
        declared = meta_of(self.latest, mcp.CLIENT_CAPABILITIES, capability)
        if not (self.may_ask and isinstance(declared, dict)):
            return False
        if capability == "elicitation":  # a client that names no mode has forms only
            mode = rpc.member(question.values, "params", "mode") or "form"
            if mode not in ([each for each in ("form", "url") if each in declared] or ["form"]):
                return False
        return len(self.questions) < _MOST_QUESTIONS


class LegacyAdapter:
    """An `Adapter` for one legacy server. The gateway's first request is `server/discover`."""

    def __init__(self, roots: list[dict[str, str]]) -> None:
        self._roots = roots
        prefix = f"ecl-sidecar-adapter-{os.urandom(4).hex()}"
        self._own_ids = (f"{prefix}-{n}" for n in itertools.count())
        self._offered: object = None
        self._hello: Members | None = None
        self._server_info = ""
        self._may_ask = True
        self._calls: dict[Id | None, _Call] = {}
        """Those that the server has yet to answer, by the id that it knows."""
        self._parked: dict[str, _Call] = {}
        """By the `requestState` that their retry must bring."""
        self._cancelled: dict[Id | None, Id | None] = {}
        """The server's id of each call that may yet get a late answer, and the gateway's."""
        self._wanted_uris: set[str] = set()
        self._subscribed_uris: set[str] = set()
        self._subscribing: Id | None = None
        self._levels_not_set: tuple[str, ...] = mcp.LOG_LEVELS

    def from_gateway(self, line: bytes) -> Prepared:
        may_ask, self._may_ask = self._may_ask, line != NO_INPUT
        message = translate.read(line, "params", "_meta")
        method, params = message.values.get("method"), message.values.get("params")
        if method is None:  # the gateway's error for an unreadable line, which asked nothing
            return Prepared([])
        if method == "notifications/cancelled":
            target, reason = (rpc.member(params, name) for name in ("requestId", "reason"))
            return Prepared(self.cancel(target, reason).to_server)
        if (identifier := translate.id_of(message)) is None:
            return Prepared([])
        if method == "subscriptions/listen":  # list changes come unasked in these revisions
            uris = rpc.member(params, "notifications", "resourceSubscriptions")
            self._wanted_uris = set(uris or ())
            return Prepared([] if self._subscribing else self._next_subscription())
        if method == "server/discover" and self._hello:
            return _answered(identifier, self._described(self._hello, identifier))
        if isinstance(params, dict) and "requestState" in params:
            return self._resume(message, identifier, params["requestState"])
        return self._begin(message, identifier, may_ask)

    def _begin(self, request: Members, identifier: Id, may_ask: bool) -> Prepared:
        taken = identifier in self._calls or identifier in self._cancelled
        keep_id = not taken and len(str(identifier)) <= _LONGEST_ID
        call = _Call(request, identifier, identifier if keep_id else next(self._own_ids), may_ask)
        if call.method == "server/discover":
            self._offered = meta_of(call.first, mcp.CLIENT_CAPABILITIES)
            line = translate.initialize(request, call.server_id)
        else:
            line = translate.older_request(request, None if keep_id else call.server_id)

        def commit() -> Output:
            self._calls[call.server_id] = call
            return Output()

        return Prepared([*self._lower_log_level(call), line], commit)

    def _lower_log_level(self, call: _Call) -> list[bytes]:
        """Only an admitted call moves it (MG1-002). The gateway drops what nobody asked for."""
        level = meta_of(call.first, mcp.LOG_LEVEL)
        if level not in self._levels_not_set or meta_of(call.first, mcp.LOG_LEVEL_UNSET):
            return []
        logs = self._hello and rpc.member(self._hello.values, "result", "capabilities", "logging")
        if not isinstance(logs, dict):
            return []
        self._levels_not_set = mcp.LOG_LEVELS[: mcp.LOG_LEVELS.index(level)]
        return [encode(rpc.request(next(self._own_ids), "logging/setLevel", {"level": level}))]

    def _next_subscription(self) -> list[bytes]:
        """One at a time, because over HTTP each takes a connection."""
        self._subscribing = None
        if not (self._hello and (changed := self._wanted_uris ^ self._subscribed_uris)):
            return []
        uri, self._subscribing = changed.pop(), next(self._own_ids)
        self._subscribed_uris ^= {uri}
        verb = "subscribe" if uri in self._wanted_uris else "unsubscribe"
        return [encode(rpc.request(self._subscribing, f"resources/{verb}", {"uri": uri}))]

    def _resume(self, retry: Members, identifier: Id, state: object) -> Prepared:
        """A retry never reaches the server as a call, which would run the tool a second time."""
        call = self._parked.get(state) if isinstance(state, str) else None
        if call is None or not translate.is_same_call(call.first, retry.values):
            return _answered(identifier, encode(rpc.error(identifier, mcp.INVALID_PARAMS, _STALE)))
        # The answer goes even if this call has ended, because another may have asked the question.
        answer = translate.input_response(retry, call.questions[0])

        def commit() -> Output:
            if self._parked.pop(str(state), None) is None:
                raise Superseded
            if answer:
                call.questions.popleft()
            call.waiting, call.latest, out = identifier, retry.values, Output()
            self._advance(call, out)
            return out

        return Prepared([answer] if answer else [], commit)

    def cancel(self, identifier: object, reason: str) -> Output:
        out = Output()
        for call in [each for each in self._calls.values() if each.waiting == identifier]:
            self._abandon(call, reason, out)
        for state, call in list(self._parked.items()):
            if not out.to_server and identifier in (call.first["id"], call.latest["id"]):
                self._abandon(self._parked.pop(state), reason, out)
        return out

    def _abandon(self, call: _Call, reason: str, out: Output) -> None:
        out.to_server += [translate.error(q, mcp.INTERNAL_ERROR, reason) for q in call.questions]
        if call.outcome is None:
            del self._calls[call.server_id]
            self._cancelled[call.server_id] = call.waiting
            if len(self._cancelled) > _MOST_CANCELLED:
                del self._cancelled[next(iter(self._cancelled))]
            params = {"requestId": call.server_id, "reason": reason}
            out.to_server.append(encode(rpc.notification("notifications/cancelled", params)))

    def from_server(self, item: bytes | Oversize | Lost) -> Output:
        out = Output()
        if isinstance(item, Lost):
            self._ended(item.id, item, out)
        else:
            for line in rpc.unbatched(item):
                self._dispatch(line, out)
        return out

    def is_transparent(self) -> bool:
        return False

    def _dispatch(self, line: bytes | Oversize, out: Output) -> None:
        try:
            if isinstance(line, Oversize):
                raise ValueError
            message = translate.read(line, "result", "_meta")
        except ValueError:
            found = rpc.outline(line)
            if "method" not in found and "params" not in found:
                self._ended(rpc.id_of(found), line, out)
            elif (identifier := rpc.id_of(found)) is not None:
                why = "The request is too large, or is not JSON."
                out.to_server.append(encode(rpc.error(identifier, mcp.INVALID_REQUEST, why)))
            return
        if "method" not in message.values:
            if message.values.keys() & {"jsonrpc", "result", "error"}:  # else it is a log line
                self._ended(translate.id_of(message), message, out)
        elif "id" not in message.values:
            out.to_gateway.append(ToGateway(self._readdressed(message) or line))
        elif translate.id_of(message) is not None:
            self._asked(message, out)

    def _ended(self, server_id: Id | None, outcome: Outcome, out: Output) -> None:
        if call := self._calls.pop(server_id, None):
            call.outcome = outcome
            self._advance(call, out)
        elif (gateway_id := self._cancelled.pop(server_id, None)) is not None:
            # The gateway reserves the id of a cancelled call until it sees an answer.
            late = encode(rpc.error(gateway_id, mcp.INTERNAL_ERROR, "The call was cancelled."))
            out.to_gateway.append(ToGateway(late))
        elif server_id is not None and server_id == self._subscribing:
            out.to_server += self._next_subscription()

    def _advance(self, call: _Call, out: Output) -> None:
        """Answers the gateway's open request with the call's outcome, or its next question."""
        if (identifier := call.waiting) is None:
            return
        if call.outcome is not None:
            out.to_gateway.append(self._answer(call, call.outcome, identifier, out))
            while call.questions:  # they may belong to another call
                self._asked(call.questions.popleft(), out)
        elif call.questions:
            question, state = call.questions[0], f"ecl-sidecar-input-{os.urandom(16).hex()}"
            line = translate.input_required(question, identifier, state, self._server_info)
            out.to_gateway.append(ToGateway(line, identifier, translate.to_bytes(question.text)))
            call.waiting, self._parked[state] = None, call
            if len(self._parked) > _MOST_PARKED:  # a client need never come back
                oldest = self._parked.pop(next(iter(self._parked)))
                self._abandon(oldest, "The client gave no answer.", out)

    def _answer(self, call: _Call, outcome: Outcome, identifier: Id, out: Output) -> ToGateway:
        if isinstance(outcome, Lost):
            return ToGateway(outcome._replace(id=identifier))
        if not isinstance(outcome, Members):  # the gateway fails the call, and says why
            head = b'{"jsonrpc":"2.0","id":%b,"result":' % encode(identifier)
            if isinstance(outcome, Oversize):
                return ToGateway(Oversize(head, b""))
            return ToGateway(outcome if identifier == call.server_id else head, identifier, outcome)
        if call.method == "server/discover" and outcome.inner:
            self._hello, self._server_info = outcome, translate.server_info(outcome.inner)
            if outcome.inner.values.get("protocolVersion") in mcp.LEGACY_REVISIONS:
                initialized = {"jsonrpc": "2.0", "method": "notifications/initialized"}
                out.to_server.append(encode(initialized))
            return ToGateway(self._described(outcome, identifier))
        line = translate.current_response(outcome, identifier, self._server_info)
        return ToGateway(line, identifier, translate.to_bytes(outcome.text))

    def _described(self, hello: Members, identifier: Id) -> bytes:
        revision = rpc.member(hello.values, "result", "protocolVersion")
        supported = json.dumps([mcp.REVISION if revision in mcp.LEGACY_REVISIONS else revision])
        more = {"supportedVersions": supported}
        return translate.current_response(hello, identifier, self._server_info, more)

    def _asked(self, request: Members, out: Output) -> None:
        method = request.values["method"]
        if method in ("ping", "roots/list"):
            result = {"roots": self._roots} if method == "roots/list" else {}
            return out.to_server.append(translate.reply(request, "result", json.dumps(result)))
        capability = _CAPABILITY_FOR.get(method, "") if isinstance(method, str) else ""
        if rpc.member(self._offered, capability) is None:
            unknown = translate.error(request, mcp.METHOD_NOT_FOUND, "Method not found")
            return out.to_server.append(unknown)
        # These revisions do not say which call a request belongs to. It goes with the latest, and
        # only if every open call could take it: otherwise text could leave a guarded tool this way.
        calls = [each for each in self._calls.values() if not str(each.method).endswith("/list")]
        askers = [each for each in calls if each.method in _MAY_NEED_INPUT]
        askers.sort(key=lambda call: not call.questions)
        if not (askers and all(each.can_take(request, capability) for each in calls)):
            nobody = f"The client cannot be asked for {capability} now."
            return out.to_server.append(translate.error(request, mcp.METHOD_NOT_FOUND, nobody))
        askers[-1].questions.append(request)
        return self._advance(askers[-1], out)

    def _readdressed(self, notification: Members) -> bytes | None:
        """The server knows only a call's first progress token, and a retry may bring another."""
        token = rpc.member(notification.values, "params", "progressToken")
        for call in self._calls.values() if token is not None else ():
            if call.waiting is not None and meta_of(call.first, "progressToken") == token:
                if (current := meta_of(call.latest, "progressToken")) == token:
                    return None
                params = Members(notification.text, notification.spans["params"][0])
                edited = params.with_members({"progressToken": json.dumps(current)})
                return translate.to_bytes(edited)
        return None


def _answered(identifier: Id, line: bytes) -> Prepared:
    """For a request that the adapter answers without the server."""
    return Prepared([], lambda: Output(to_gateway=[ToGateway(line, identifier)]))
