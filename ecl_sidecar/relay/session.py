"""What `connect` does with each line. It holds nothing that the agent may not have (MG1-001)."""

import json
from collections.abc import Callable

from ecl_sidecar.relay import older
from ecl_sidecar.relay.splice import Members, joined, leading_id
from ecl_sidecar.wire import mcp

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_OWN = "ecl-sidecar-relay-"
_MOST_ROUNDS = 100


class Output:
    """The lines that one line gives rise to, for the caller to write."""

    def __init__(self) -> None:
        self.to_agent: list[str] = []
        self.to_gateway: list[str] = []


class _Open:
    """A request that the gateway has yet to answer. `id` is the one that the client knows."""

    def __init__(self, identifier: object, method: object, line: str = "") -> None:
        self.id, self.method = identifier, method
        self.line = line
        """Kept for an older client, whose request is made again with each round of input."""
        self.answers_due = 0
        """More than one if the client has reused the id, for which it gets an error."""
        self.rounds = 0
        self.unanswered: dict[str, tuple[str, object]] = {}
        self.members: dict[str, str] = {}
        self.responses: dict[str, str] = {}
        self.on_result: Callable[[Any], object] | None = None


def _line(**members: object) -> str:
    return json.dumps({"jsonrpc": "2.0", **members}, separators=(",", ":")) + "\n"


def _key(identifier: object) -> object:
    return identifier if type(identifier) in (str, int) else None


def _get(value: "Any", *path: str) -> "Any":
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


class Session:
    """Passes a 2026-07-28 client's lines as they are, and upgrades those of an older client."""

    def __init__(self) -> None:
        self._open: dict[object, _Open] = {}
        self._asking: dict[str, _Open] = {}
        self._count = 0
        self._meta: dict[str, str] = {}
        """What an older client's requests lack. Empty until one says `initialize`."""
        self._listening: str | None = None
        self._uris: set[str] = set()
        self._subscribing: list[object] = []
        self._roots: str | None = None
        self._refusal = ""

    def _own_id(self) -> str:
        self._count += 1
        return f"{_OWN}{self._count}"

    def from_agent(self, line: str) -> Output:
        out = Output()
        try:
            message = Members(line, within=("params", "_meta"))
        except ValueError:  # the gateway says what is wrong with it
            out.to_gateway.append(line)
            return out
        values = message.values
        method, identifier = values.get("method"), _key(values.get("id"))
        if method is None and identifier in self._asking:
            self._input_given(message, out)
        elif "id" not in values:
            self._notification(values, line, out)
        elif method is None or identifier is None:
            out.to_gateway.append(line)
        elif method == "initialize" or (method == "ping" and not self._meta):
            self._greet(message, out)
        elif self._meta and not _get(values, "params", "_meta", mcp.PROTOCOL_VERSION):
            self._older_request(message, out)
        else:
            self._open.setdefault(identifier, _Open(identifier, method)).answers_due += 1
            out.to_gateway.append(self._with_granted_roots(message))
        return out

    def _with_granted_roots(self, message: Members) -> str:
        """The gateway lets no other roots through, and a client knows only its own."""
        responses = _get(message.values, "params", "inputResponses")
        if not (self._roots and message.inner and isinstance(responses, dict)):
            return message.text
        offers = {
            name: self._roots for name, each in responses.items() if _get(each, "roots") is not None
        }
        return Members(message.text, message.inner.spans["inputResponses"][0]).with_members(offers)

    def _greet(self, message: Members, out: Output) -> None:
        identifier, params = message.values["id"], message.values.get("params")
        if message.values["method"] == "ping":
            return out.to_agent.append(_line(id=identifier, result={}))
        asked, declared = _get(params, "protocolVersion"), _get(params, "capabilities")
        capabilities: dict[str, object] = {"roots": {}} | {
            name: _get(declared, name)
            for name in ("elicitation", "sampling")
            if isinstance(_get(declared, name), dict)
        }
        meta = {mcp.PROTOCOL_VERSION: mcp.REVISION, mcp.CLIENT_CAPABILITIES: capabilities}
        if isinstance(_get(params, "clientInfo"), dict):
            meta[mcp.CLIENT_INFO] = {n: _get(params, "clientInfo", n) for n in ("name", "version")}
        self._meta = {name: json.dumps(each, separators=(",", ":")) for name, each in meta.items()}

        def hello(found: "Any") -> object:
            found["capabilities"].pop("extensions", None)
            if "logging" in found["capabilities"]:  # these revisions log until told not to
                self._meta.setdefault(mcp.LOG_LEVEL, '"debug"')
            revision = asked if asked in mcp.LEGACY_REVISIONS else mcp.LEGACY_REVISIONS[0]
            result = {"protocolVersion": revision, "serverInfo": found["_meta"][mcp.SERVER_INFO]}
            return result | {n: found[n] for n in ("capabilities", "instructions") if n in found}

        request = _Open(identifier, "initialize")
        request.on_result = hello
        self._own_request(request, "server/discover", {}, out)
        return None

    def _own_request(self, request: _Open, method: str, params: dict[str, str], out: Output) -> str:
        identifier = self._own_id()
        self._open[identifier] = request
        members = {"jsonrpc": '"2.0"', "id": f'"{identifier}"', "method": f'"{method}"'}
        members["params"] = joined({"_meta": joined(self._meta)} | params)
        out.to_gateway.append(joined(members) + "\n")
        return identifier

    def _older_request(self, message: Members, out: Output) -> None:
        values, params = message.values, message.inner
        method, identifier = values["method"], values["id"]
        level, uri = _get(values, "params", "level"), _get(values, "params", "uri")
        if method == "ping":
            return out.to_agent.append(_line(id=identifier, result={}))
        if method == "logging/setLevel":
            if level not in mcp.LOG_LEVELS:
                why = f"ecl-sidecar: The level must be one of {', '.join(mcp.LOG_LEVELS)}."
                error = {"code": mcp.INVALID_PARAMS, "message": why}
                return out.to_agent.append(_line(id=identifier, error=error))
            self._meta[mcp.LOG_LEVEL] = json.dumps(level)
            self._subscribing.append(identifier)
            return self._listen(out)
        if method in ("resources/subscribe", "resources/unsubscribe") and isinstance(uri, str):
            (self._uris.add if method == "resources/subscribe" else self._uris.discard)(uri)
            self._subscribing.append(identifier)
            return self._listen(out)
        if params and params.inner:
            meta = {
                name: each for name, each in self._meta.items() if name not in params.inner.spans
            }
            line = params.inner.with_members(meta)
        elif params and params.values.get("_meta") is None:
            line = params.with_members({"_meta": joined(self._meta)})
        elif values.get("params") is None:
            line = message.with_members({"params": joined({"_meta": joined(self._meta)})})
        else:
            line = message.text
        self._open.setdefault(identifier, _Open(identifier, method, line)).answers_due += 1
        return out.to_gateway.append(line)

    def _listen(self, out: Output) -> None:
        if self._listening:
            self._cancel(self._listening, out)
        wanted: dict[str, object] = {
            f"{kind}ListChanged": True for kind in ("tools", "prompts", "resources")
        }
        wanted["resourceSubscriptions"] = sorted(self._uris)
        meta = self._meta | {mcp.LOGS_BETWEEN_CALLS: "true"}
        params = {"notifications": json.dumps(wanted), "_meta": joined(meta)}
        self._listening = self._own_request(
            _Open(None, "listen"), "subscriptions/listen", params, out
        )

    def _cancel(self, identifier: object, out: Output) -> None:
        self._open.pop(identifier, None)
        out.to_gateway.append(
            _line(method="notifications/cancelled", params={"requestId": identifier})
        )

    def _notification(self, values: dict[str, object], line: str, out: Output) -> None:
        method, target = values.get("method"), _key(_get(values, "params", "requestId"))
        if method == "notifications/initialized" and self._meta:
            self._listen(out)
        elif method == "notifications/cancelled" and target is not None:
            self._give_up(target, out)
        elif not isinstance(method, str):
            out.to_gateway.append(line)

    def _give_up(self, target: object, out: Output) -> None:
        """Cancels the client's request at the gateway, and its open questions at the client."""
        current = next((key for key, each in self._open.items() if each.id == target), target)
        self._cancel(current, out)
        if current != target:  # an older server holds the call under its first id
            self._cancel(target, out)
        for question in [key for key, each in self._asking.items() if each.id == target]:
            del self._asking[question]
            cancelled = _line(method="notifications/cancelled", params={"requestId": question})
            out.to_agent.append(cancelled)

    def from_gateway(self, line: str) -> Output:
        out = Output()
        identifier = leading_id(line)
        if identifier is None:
            self._notice(line, out)
            return out
        request = self._open.pop(identifier, None)
        if request and request.answers_due > 1:
            request.answers_due -= 1
            self._open[identifier] = request
        if request is None:  # it was cancelled, or too malformed to be followed
            if '"error":{"code":-3' in line[:400] and not str(identifier).startswith(_OWN):
                out.to_agent.append(line)
            return out
        if '"input_required"' in line or mcp.ROOTS in line:
            response = Members(line, within=("result", "inputRequests"))
            roots = _get(response.values, "result", "_meta", mcp.ROOTS)
            if roots is not None:
                self._roots = json.dumps({"roots": roots})
            wants_input = _get(response.values, "result", "resultType") == "input_required"
            if request.line and wants_input and response.inner:
                self._ask_client(request, response.inner, out)
                return out
        if request.line:
            line = older.response(request.method, line)
        if request.id is None:  # the subscription was refused
            self._subscription_settled(out, json.loads(line).get("error"))
        elif request.on_result and "result" in (answer := json.loads(line)):
            out.to_agent.append(_line(id=request.id, result=request.on_result(answer["result"])))
        elif identifier != request.id:
            out.to_agent.append(Members(line).with_members({"id": json.dumps(request.id)}))
        else:
            out.to_agent.append(line)
        return out

    def _notice(self, line: str, out: Output) -> None:
        if mcp.TURNED_AWAY in line[:64]:
            self._refusal = json.loads(line)["params"]["why"]
        elif '"notifications/subscriptions/acknowledged"' in line[:80] and _OWN in line:
            if f'"{self._listening}"' in line:
                self._subscription_settled(out, None)
        else:
            out.to_agent.append(line)

    def _subscription_settled(self, out: Output, error: object) -> None:
        answer = {"error": error} if error else {"result": {}}
        out.to_agent += [_line(id=identifier, **answer) for identifier in self._subscribing]
        self._subscribing = []

    def _ask_client(self, request: _Open, result: Members, out: Output) -> None:
        """An older client is asked for input by requests, and knows nothing of the retry."""
        request.rounds += 1
        if request.rounds > _MOST_ROUNDS:
            why = f"ecl-sidecar: The server asked for more input {_MOST_ROUNDS} times."
            self._give_up(request.id, out)
            return self._fail(request, why, out)
        request.members = {n: result.raw(n) for n in ("requestState",) if n in result.spans}
        request.responses = {}
        questions = result.inner
        for name, question in questions.values.items() if questions else ():
            method = _get(question, "method")
            if method == "roots/list":
                request.responses[name] = self._roots or '{"roots":[]}'
            elif questions and method in ("elicitation/create", "sampling/createMessage"):
                identifier = self._own_id()
                self._asking[identifier] = request
                request.unanswered[identifier] = name, method
                out.to_agent.append(older.request(questions.raw(name), identifier))
        return self._retry_if_answered(request, out)

    def _input_given(self, message: Members, out: Output) -> None:
        identifier = str(message.values["id"])
        request = self._asking.pop(identifier)
        name, method = request.unanswered.pop(identifier)
        if "result" in message.spans:
            request.responses[name] = message.raw("result")
        elif method == "elicitation/create":
            request.responses[name] = '{"action":"cancel"}'
        else:
            self._give_up(request.id, out)
            return self._fail(
                request, "ecl-sidecar: The client would not sample for the server.", out
            )
        return self._retry_if_answered(request, out)

    def _retry_if_answered(self, request: _Open, out: Output) -> None:
        if request.unanswered:
            return
        if request.responses:
            request.members["inputResponses"] = joined(request.responses)
        identifier = self._own_id()
        line = Members(request.line).with_members({"id": f'"{identifier}"'})
        params = Members(line, within=("params",)).inner
        self._open[identifier] = request
        out.to_gateway.append(params.with_members(request.members) if params else line)

    def _fail(self, request: _Open, why: str, out: Output) -> None:
        error = {"code": mcp.INTERNAL_ERROR, "message": why}
        out.to_agent.append(_line(id=request.id, error=error))

    def gateway_lost(self, why: str, sent: bool) -> Output:
        """Answers every open request. None is ever sent again."""
        out = Output()
        if self._refusal:
            why, sent, self._refusal = self._refusal, False, ""
        fate = "The call may have run." if sent else "The call was not sent."
        for request in self._open.values():
            if request.id is not None:
                self._fail(request, f"ecl-sidecar: {why} {fate}", out)
        self._subscription_settled(out, {"code": mcp.INTERNAL_ERROR, "message": why})
        self._open.clear()
        return out

    def gateway_found(self) -> Output:
        """A new connection knows nothing of the old one's subscription."""
        out = Output()
        if self._listening and self._listening not in self._open:
            self._listening = None
            self._listen(out)
        return out
