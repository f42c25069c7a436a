"""Single messages, translated between 2026-07-28 and the revisions before it."""

import json
from typing import Any

from ecl_sidecar.wire import mcp, rpc
from ecl_sidecar.wire.json_edit import Members, joined

_ONLY_CURRENT = {mcp.PROTOCOL_VERSION, mcp.CLIENT_INFO, mcp.CLIENT_CAPABILITIES, mcp.LOG_LEVEL}
_ONLY_CURRENT.add(mcp.LOG_LEVEL_UNSET)
_NOT_CACHED = {name: json.dumps(value) for name, value in mcp.NOT_CACHED.items()}


def read(line: bytes, *within: str) -> Members:
    """Raises ValueError unless the line is a JSON object. The gateway checks it more strictly."""
    return Members(line.decode(errors="surrogateescape"), within=within)


def to_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def encode(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def id_of(message: Members) -> str | int | None:
    """From the text, because `values` gives `2.0` as a string."""
    is_simple = isinstance(message.values.get("id"), str | int)
    return rpc.id_of({"id": json.loads(message.raw("id"))}) if is_simple else None


def meta_of(request: object, *path: str) -> Any:
    return rpc.member(request, "params", "_meta", *path)


def initialize(discover: Members, identifier: str | int) -> bytes:
    params = {
        "protocolVersion": mcp.LEGACY_REVISIONS[0],
        "capabilities": meta_of(discover.values, mcp.CLIENT_CAPABILITIES),
        "clientInfo": meta_of(discover.values, mcp.CLIENT_INFO),
    }
    return encode(rpc.request(identifier, "initialize", params))


def older_request(request: Members, new_id: str | int | None) -> bytes:
    """Some SDKs refuse a request whose `_meta` names another revision than the handshake did."""
    text, params = request.text, request.inner
    if params and (meta := params.inner):
        kept = {name: meta.raw(name) for name in meta.spans if name not in _ONLY_CURRENT}
        text = params.with_members({"_meta": joined(kept)}) if kept else params.without("_meta")
    if new_id is not None:
        text = Members(text).with_members({"id": json.dumps(new_id)})
    return to_bytes(text)


def server_info(hello: Members) -> str:
    """The `serverInfo` that each result is to carry. Empty if the handshake gave none."""
    if "serverInfo" not in hello.values:
        return ""
    info = _object(hello, "serverInfo")
    return joined({n: info.raw(n) if n in info.spans else "null" for n in ("name", "version")})


def _object(parent: Members, name: str) -> Members:
    """A member on its own, or an empty object if it is no object."""
    return Members(parent.raw(name) if isinstance(parent.values.get(name), dict) else "{}")


def current_response(
    response: Members, identifier: str | int, info: str, more: dict[str, str] | None = None
) -> bytes:
    """Adds what a result must now have. `more` are further members, as JSON."""
    text = response.text
    if result := response.inner:
        values = result.values
        is_task = "content" not in values and rpc.member(values, "task", "taskId") is not None
        members = {"resultType": '"task"' if is_task else '"complete"'} | (more or {})
        if "contents" in values:  # the answer to resources/read must now say how to cache it
            members |= _NOT_CACHED
        if info:
            members["_meta"] = _object(result, "_meta").with_members({mcp.SERVER_INFO: info})
        text = result.with_members(members)
    if id_of(response) != identifier:
        text = Members(text).with_members({"id": json.dumps(identifier)})
    return to_bytes(text)


def input_required(question: Members, identifier: str | int, state: str, info: str) -> bytes:
    params = question.raw("params") if "params" in question.spans else "{}"
    request = joined({"method": question.raw("method"), "params": params})
    result = {"resultType": '"input_required"', "requestState": json.dumps(state)}
    result["inputRequests"] = joined({"input": request})
    if info:
        result["_meta"] = joined({mcp.SERVER_INFO: info})
    return _response(json.dumps(identifier), "result", joined(result))


def input_response(retry: Members, question: Members) -> bytes | None:
    """The response to the server's question, if the retry brings an answer."""
    given = _object(retry.inner or retry, "inputResponses")
    is_answer = isinstance(given.values.get("input"), dict)
    return reply(question, "result", given.raw("input")) if is_answer else None


def is_same_call(first: dict[str, Any], retry: dict[str, Any]) -> bool:
    varying = dict.fromkeys(("_meta", "inputResponses", "requestState"))
    one, other = ([each["method"], each["params"] | varying] for each in (first, retry))
    return json.dumps(one, sort_keys=True) == json.dumps(other, sort_keys=True)


def reply(request: Members, kind: str, value: str) -> bytes:
    """A response to a request of the server's. `kind` is `result` or `error`."""
    return _response(request.raw("id"), kind, value)


def error(request: Members, code: int, message: str) -> bytes:
    return reply(request, "error", json.dumps({"code": code, "message": message}))


def _response(identifier: str, kind: str, value: str) -> bytes:
    return to_bytes(joined({"jsonrpc": '"2.0"', "id": identifier, kind: value}))
