"""The protocol logic of `connect`, without I/O. It holds no secret and no authority (MG1-001)."""

import json
import re

from ecl_sidecar.relay import legacy
from ecl_sidecar.relay.conversion import Conversions
from ecl_sidecar.relay.input_rounds import MAY_HAVE_RUN, InputRounds
from ecl_sidecar.relay.pending import (
    OWN_ID_PREFIX,
    Output,
    PendingRequests,
    Request,
    get,
    message_line,
)
from ecl_sidecar.wire import mcp
from ecl_sidecar.wire.json_edit import Members, heading, joined

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_WITHIN = ("params", "_meta")
_LEADING_RESULT_TYPE = re.compile(
    r'\{"jsonrpc":"2.0","id":(\d+|"[^"\\]*"),"result":\{"resultType":("complete")?'
)
"""Where the gateway puts it, so that the rest of a result can go unread."""
_MOST_HELD_BYTES, _ENTRY_BYTES = 64 << 20, 4096
_OWN_META = {
    mcp.PROTOCOL_VERSION: f'"{mcp.REVISION}"',
    mcp.CLIENT_CAPABILITIES: json.dumps({"extensions": mcp.APPS_CLIENT}),
}


def _key(identifier: object) -> object:
    return identifier if type(identifier) in (str, int) else None


def _with_result_type(line: str) -> str:
    """Some servers leave `resultType` out, and most clients would then reject the result."""
    result = Members(line, within=("result",)).inner
    if result and "resultType" not in result.spans:
        return result.with_members({"resultType": '"complete"'})
    return line


class Translator:
    """Passes a 2026-07-28 client's lines as they are, and upgrades those of an older client."""

    def __init__(self) -> None:
        self._pending = PendingRequests()
        self._rounds = InputRounds(self._pending)
        self._meta: dict[str, str] = {}
        """What an older client's requests lack. Empty until one says `initialize`."""
        self._meta_text = "{}"
        self._listening: str | None = None
        self._uris: set[str] = set()
        self._subscribing: list[object] = []
        self._refusal = ""
        self._conversions = Conversions()
        self._listing: Request | None = None
        """A request for the tools' definitions, for which a call waits."""
        self.held: dict[object, Members] = {}
        """That call and the requests after it, by id. Only a cancellation overtakes them."""
        self._held_bytes = 0

    def from_agent(self, line: str, out: Output | None = None) -> Output:
        out = out or Output()
        try:
            message = Members(line, within=_WITHIN)
        except ValueError:  # the gateway says what is wrong with it
            out.to_gateway.append(line)
            return out
        values = message.values
        method, identifier = values.get("method"), _key(values.get("id"))
        if method is None and identifier in self._rounds.asking:
            self._rounds.on_answer(message, out)
        elif "id" not in values:
            self._notification(values, line, out)
        elif method is None or identifier is None:
            out.to_gateway.append(line)
        elif method == "initialize" or (method == "ping" and not self._meta):
            self._handshake(message, out)
        else:
            self._request(message, out)
        return out

    def _request(self, message: Members, out: Output) -> None:
        identifier, method = message.values["id"], message.values["method"]
        is_older = self._meta and not get(message.values, "params", "_meta", mcp.PROTOCOL_VERSION)
        if self._listing:
            return self._hold(message, out)
        if method == "tools/call" and (params := message.inner):
            may_be_asked = '"elicitation"' in self._meta.get(mcp.CLIENT_CAPABILITIES, "")
            if self._conversions.must_list(params, may_be_asked):
                self._listing = Request(None, "tools/list")
                self._own_request(self._listing, "tools/list", {"_meta": joined(_OWN_META)}, out)
                return self._hold(message, out)
            if line := self._conversions.call(params):
                message = Members(line, within=_WITHIN)
        if is_older:
            return self._older_request(message, out)
        self._pending.expect(request := Request(identifier, method))
        if method == "subscriptions/listen":
            request.subscription = message.text
        return out.to_gateway.append(self._rounds.with_granted_roots(message))

    def _hold(self, message: Members, out: Output) -> None:
        if (identifier := message.values["id"]) in self.held:
            out.fail(identifier, "The id is in use. It was not sent.", mcp.INVALID_REQUEST)
        elif self._held_bytes > _MOST_HELD_BYTES:
            out.fail(identifier, f"{mcp.TOO_MANY_WAIT} It was not sent.")
        else:
            self.held[identifier] = message
            self._held_bytes += len(message.text) + _ENTRY_BYTES

    def _take_held(self) -> list[Members]:
        held, self.held, self._held_bytes, self._listing = self.held, {}, 0, None
        return list(held.values())

    def _handshake(self, message: Members, out: Output) -> None:
        identifier, params = message.values["id"], message.values.get("params")
        if message.values["method"] == "ping":
            return out.to_agent.append(message_line(id=identifier, result={}))
        asked, declared = get(params, "protocolVersion"), get(params, "capabilities")
        capabilities: dict[str, object] = {"roots": {}} | {
            name: get(declared, name)
            for name in ("elicitation", "sampling")
            if isinstance(get(declared, name), dict)
        }
        if isinstance(apps := get(declared, "extensions", mcp.APPS), dict):
            capabilities["extensions"] = {mcp.APPS: apps}
        meta = {mcp.PROTOCOL_VERSION: mcp.REVISION, mcp.CLIENT_CAPABILITIES: capabilities}
        if isinstance(get(params, "clientInfo"), dict):
            meta[mcp.CLIENT_INFO] = {n: get(params, "clientInfo", n) for n in ("name", "version")}
        self._set_meta({n: json.dumps(each, separators=(",", ":")) for n, each in meta.items()})

        def hello(found: "Any") -> object:
            if mcp.APPS in found["capabilities"].pop(
                "extensions", ()
            ):  # the others need 2026-07-28
                found["capabilities"]["extensions"] = {mcp.APPS: {}}
            if "logging" in found["capabilities"] and mcp.LOG_LEVEL not in self._meta:
                self._set_meta(self._meta | {mcp.LOG_LEVEL: '"debug"', mcp.LOG_LEVEL_UNSET: "true"})
            revision = asked if asked in mcp.LEGACY_REVISIONS else mcp.LEGACY_REVISIONS[0]
            result = {"protocolVersion": revision, "serverInfo": found["_meta"][mcp.SERVER_INFO]}
            return result | {n: found[n] for n in ("capabilities", "instructions") if n in found}

        request = Request(identifier, "initialize")
        request.on_result = hello
        self._own_request(request, "server/discover", {}, out)
        return None

    def _set_meta(self, meta: dict[str, str]) -> None:
        self._meta, self._meta_text = meta, joined(meta)

    def _own_request(
        self, request: Request, method: str, params: dict[str, str], out: Output
    ) -> str:
        identifier = self._pending.own_id()
        self._pending.open[identifier] = request
        members = {"jsonrpc": '"2.0"', "id": f'"{identifier}"', "method": f'"{method}"'}
        members["params"] = joined({"_meta": self._meta_text} | params)
        out.to_gateway.append(joined(members) + "\n")
        return identifier

    def _older_request(self, message: Members, out: Output) -> None:
        values, params = message.values, message.inner
        method, identifier = values["method"], values["id"]
        given = params.values if params else {}
        level, uri = given.get("level"), given.get("uri")
        if method == "ping":
            return out.to_agent.append(message_line(id=identifier, result={}))
        if method == "logging/setLevel":
            if level not in mcp.LOG_LEVELS:
                why = f"The level must be one of {', '.join(mcp.LOG_LEVELS)}."
                return out.fail(identifier, why, mcp.INVALID_PARAMS)
            self._meta.pop(mcp.LOG_LEVEL_UNSET, None)
            self._set_meta(self._meta | {mcp.LOG_LEVEL: json.dumps(level)})
            self._subscribing.append(identifier)
            return self._listen(out)
        if method in ("resources/subscribe", "resources/unsubscribe") and isinstance(uri, str):
            (self._uris.add if method == "resources/subscribe" else self._uris.discard)(uri)
            self._subscribing.append(identifier)
            return self._listen(out)
        if params and "task" in params.spans:  # 2025-11-25 has it ignored where it is not offered
            return self._older_request(Members(params.without("task"), within=_WITHIN), out)
        if params and params.inner:
            meta = {
                name: each for name, each in self._meta.items() if name not in params.inner.spans
            }
            line = params.inner.with_members(meta)
        elif params and params.values.get("_meta") is None:
            line = params.with_members({"_meta": self._meta_text})
        elif values.get("params") is None:
            line = message.with_members({"params": joined({"_meta": self._meta_text})})
        else:
            line = message.text
        request = Request(identifier, method, line)
        if method == "tools/call" and params:
            request.encodes_numbers = self._conversions.encodes_numbers(params)
        self._pending.expect(request)
        return out.to_gateway.append(line)

    def _listen(self, out: Output) -> None:
        if self._listening:
            self._pending.cancel(self._listening, out)
        wanted: dict[str, object] = {
            f"{kind}ListChanged": True for kind in ("tools", "prompts", "resources")
        }
        wanted["resourceSubscriptions"] = sorted(self._uris)
        meta = self._meta | {mcp.LOGS_BETWEEN_CALLS: "true"}
        params = {"notifications": json.dumps(wanted), "_meta": joined(meta)}
        self._listening = self._own_request(
            Request(None, "listen"), "subscriptions/listen", params, out
        )

    def _notification(self, values: dict[str, object], line: str, out: Output) -> None:
        method, target = values.get("method"), _key(get(values, "params", "requestId"))
        if method == "notifications/initialized" and self._meta:
            self._listen(out)
        elif method == "notifications/cancelled" and target is not None:
            self.held.pop(target, None)
            self._rounds.cancel(target, out)
        elif not isinstance(method, str):
            out.to_gateway.append(line)

    def from_gateway(self, line: str) -> Output:
        out = Output()
        head = heading(line)
        if (identifier := head.get("id")) is None:
            self._notice(head.get("method"), line, out)
            return out
        request = self._pending.answered(identifier)
        if request is None:  # it was cancelled, or too malformed to be followed
            if "error" in head and not str(identifier).startswith(OWN_ID_PREFIX):
                out.to_agent.append(line)
            return out
        if request is self._listing:
            self._conversions.learn(line)  # after an error, the gateway refuses the call too
            for message in self._take_held():
                self._request(message, out)
            return out
        if request.method == "tools/list" and "result" in head:
            line = self._conversions.learn(line)
        leading = _LEADING_RESULT_TYPE.match(line)
        is_final = leading and leading[2] and request.method == "tools/call"
        if not is_final and self._rounds.begin(request, line, out):
            return out
        if request.rounds and "error" in head:
            line = self._rounds.end(request, line, out)
        if request.line:
            line = legacy.response(request.method, line)
        elif "result" in head and not leading:
            line = _with_result_type(line)
        if request.id is None:  # the subscription was refused
            self._subscription_settled(out, json.loads(line).get("error"))
        elif request.on_result and "result" in (answer := json.loads(line)):
            out.to_agent.append(
                message_line(id=request.id, result=request.on_result(answer["result"]))
            )
        elif identifier != request.id:
            out.to_agent.append(Members(line).with_members({"id": json.dumps(request.id)}))
        else:
            out.to_agent.append(line)
        return out

    def _notice(self, method: object, line: str, out: Output) -> None:
        if method == mcp.TURNED_AWAY:
            self._refusal = json.loads(line)["params"]["why"]
        elif method == mcp.TOOLS_REVIEWED:
            self._conversions.tools = None
        elif method == "notifications/subscriptions/acknowledged":
            params = json.loads(line)["params"]
            identifier = params["_meta"][mcp.SUBSCRIPTION_ID]
            request = self._pending.open.get(identifier)
            if identifier == self._listening:
                self._subscription_settled(out, None)
            elif request and request.granted is None:  # the client hears of it only once
                request.granted = params["notifications"]
                out.to_agent.append(line)
        else:
            out.to_agent.append(line)

    def _subscription_settled(self, out: Output, error: object) -> None:
        answer = {"error": error} if error else {"result": {}}
        out.to_agent += [message_line(id=identifier, **answer) for identifier in self._subscribing]
        self._subscribing = []

    def gateway_lost(self, why: str, sent: bool) -> Output:
        """Answers every open request but a subscription. No other is ever sent again."""
        out = Output()
        if self._refusal:
            why, sent, self._refusal = self._refusal, False, ""
        fate = "The call may have run." if sent else "The call was not sent."
        for key, request in list(self._pending.open.items()):
            if request.granted is None:
                del self._pending.open[key]
                told = MAY_HAVE_RUN if request.rounds and not sent else fate
                if request.id is not None:
                    out.fail(request.id, f"{why} {told}")
        for message in self._take_held():
            out.fail(message.values["id"], f"{why} The call was not sent.")
        self._subscription_settled(out, {"code": mcp.INTERNAL_ERROR, "message": why})
        self._conversions.tools = None
        return out

    @property
    def is_subscribed(self) -> bool:
        return bool(self._listening) or any(each.granted for each in self._pending.open.values())

    def gateway_found(self, reviewed: bool = False) -> Output:
        """Renews the subscriptions. `reviewed` says that a review came while there was no link."""
        out, changed = Output(), "notifications/tools/list_changed"
        for request in self._pending.open.values():
            if request.granted is not None:
                out.to_gateway.append(request.subscription)
            if reviewed and get(request.granted, "toolsListChanged"):
                params = {"_meta": {mcp.SUBSCRIPTION_ID: request.id}}
                out.to_agent.append(message_line(method=changed, params=params))
        if reviewed and self._listening:
            out.to_agent.append(message_line(method=changed))
        if self._listening and self._listening not in self._pending.open:
            self._listening = None
            self._listen(out)
        return out
