"""Confirming a write by reading it back, as a governed call of its own."""

from collections.abc import Awaitable, Callable
from typing import Any

from ecl_sidecar.claim.model import ReadBack
from ecl_sidecar.ecl.canonical import Json, content, digest_of, verbatim
from ecl_sidecar.ecl.events import Attempt, event_record
from ecl_sidecar.ecl.messages import workflow_after
from ecl_sidecar.ecl.record.responses import terminal_state
from ecl_sidecar.gateway.pipeline.exchange import Exchange
from ecl_sidecar.gateway.request import Call
from ecl_sidecar.wire import json_pointer, mcp, rpc

_DECISIONS = {"confirmed": "pass", "mismatch": "fail", "unconfirmed": "indeterminate"}
_REMARKS = {
    "confirmed": "",
    "mismatch": "Reading it back gave something other than what was written.",
    "unconfirmed": "It could not be read back.",
}
_BOUNDARY = (
    "The gateway that released the write made this read, through the same server."
    " It is not an independent observation."
)


async def confirm(
    govern: Callable[[Call], Awaitable[Json]],
    exchange: Exchange,
    attempt: Attempt,
    contract: ReadBack,
    response: Json,
) -> str:
    """Adds the signed comparison to the write's exchange. Returns what to tell the agent."""
    if exchange.call.method != "tools/call":
        return "It ran as a task, which is not read back."
    state = terminal_state(response)
    if state == "failed" or rpc.member(response, "result", "resultType") == "input_required":
        return ""
    write = {"arguments": exchange.call.params.get("arguments", {}), "result": response["result"]}
    outcome, answer = "unconfirmed", {}
    try:
        arguments = {
            name: json_pointer.resolve(write, pointer)
            for name, pointer in contract.arguments.items()
        }
        expected = {
            place: json_pointer.resolve(write, pointer) for place, pointer in contract.match.items()
        }
    except LookupError:
        pass
    else:
        if state == "succeeded":
            read = _read(exchange.id, contract.tool, arguments)
            answer = await govern(read)
            outcome = _compare(answer if "error" in answer else read.unshaped, expected)
    exchange.note["read_back"] = outcome
    rule = {"tool": contract.tool, "arguments": contract.arguments, "match": contract.match}
    signer, identifier = attempt.signer, f"{attempt.request.id}:read-back"
    event = {
        "kind": "verification",
        "verifier": signer.principal,
        "subject": {"uri": f"{identifier}:answer", "digest": digest_of(answer)},
        "decision": _DECISIONS[outcome],
        "rules": ["ecl.rule.mcp-result-bound.v1"],
        "findings": [],
        "registry_snapshot": {"uri": f"{identifier}:contract", "digest": digest_of(rule)},
        "evidence_boundary": _BOUNDARY,
    }
    workflow, at = workflow_after(attempt.last), exchange.clock.wall()
    attempt.last = event_record(signer, identifier, workflow, "verification", event, at, [])
    exchange.add("read_back", attempt.last)
    return _REMARKS[outcome]


def _read(write: str, tool: str, arguments: Json) -> Call:
    meta = {mcp.PROTOCOL_VERSION: mcp.REVISION, mcp.CLIENT_CAPABILITIES: {}}
    params = {"name": tool, "arguments": arguments, "_meta": meta}
    message = rpc.request(f"ecl-sidecar-read-back-{write}", "tools/call", params)
    return Call(message, verbatim(message))


def _compare(answer: Json, expected: Json) -> str:
    if "error" in answer or terminal_state(answer) == "unknown":
        return "unconfirmed"
    try:
        same = terminal_state(answer) == "succeeded" and all(
            _same(json_pointer.resolve(answer["result"], place), value)
            for place, value in expected.items()
        )
    except LookupError:
        same = False
    return "confirmed" if same else "mismatch"


def _same(one: Any, other: Any) -> bool:
    """RFC 8785 rounds a long number, such as a 64-bit id, so there the digits must agree too."""
    first, second = content(one), content(other)
    if first.canonical != second.canonical:
        return False
    return (first.exact and second.exact) or _digits(one) == _digits(other)


def _digits(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _digits(item) for name, item in value.items()}
    return list(map(_digits, value)) if isinstance(value, list) else verbatim(value)


def with_remark(response: Json, remark: str, method: str) -> Json:
    """Marks a result as an error, so that no model takes the write for done."""
    result = dict(response.get("result", {}))
    if method != "tools/call":
        if not isinstance(result.get("result"), dict):
            return response
        result["result"] = _marked(result["result"], remark)
    elif not result or (result.get("resultType") == "task" and "content" not in result):
        return response
    else:
        result = _marked(result, remark)
    meta = result["_meta"] if isinstance(result.get("_meta"), dict) else {}
    result["_meta"] = {mcp.ORIGINAL_DIGEST: digest_of(response)} | meta
    return response | {"result": result}


def _marked(result: Json, remark: str) -> Json:
    text = f"ecl-sidecar: The call ran, but it is not confirmed. {remark} Check before going on."
    blocks = result["content"] if isinstance(result.get("content"), list) else []
    return result | {"content": [{"type": "text", "text": text}, *blocks], "isError": True}
