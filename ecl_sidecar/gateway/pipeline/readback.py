"""Confirming a write by reading it back, as a governed call of its own."""

import contextlib
from typing import Any, Literal

from ecl_sidecar.claim.adaptation import decoded, encoded, positions
from ecl_sidecar.claim.model import ReadBack
from ecl_sidecar.ecl.attempt import Attempt
from ecl_sidecar.ecl.builders import event_record, workflow_after
from ecl_sidecar.ecl.canonical import Json, content, verbatim
from ecl_sidecar.ecl.models import to_json
from ecl_sidecar.ecl.models.common import Digest, PinnedResource, Resource
from ecl_sidecar.ecl.models.ebmp import Verification
from ecl_sidecar.ecl.record.responses import terminal_state
from ecl_sidecar.gateway.pipeline.exchange import Exchange
from ecl_sidecar.gateway.request import Request
from ecl_sidecar.wire import mcp, rpc
from ecl_sidecar.wire.json_pointer import resolve

_RESULTS: dict[str, tuple[Literal["pass", "fail", "indeterminate"], str]] = {
    "confirmed": ("pass", ""),
    "mismatch": ("fail", "Reading it back gave something other than what was written."),
    "unconfirmed": ("indeterminate", "It could not be read back."),
}
"""For each outcome: the decision of its event, and what the agent is told."""
_BOUNDARY = (
    "The gateway that released the write made this read, through the same server."
    " It is not an independent observation."
)


class ReadBackCheck:
    """The check of one write. The pipeline makes the call `read`, if any, then calls `record`."""

    def __init__(self, exchange: Exchange, contract: ReadBack, response: Json) -> None:
        self._exchange, self._contract, self._response = exchange, contract, response
        self._expected: Json = {}
        self.read: Request | None = None
        if exchange.call.is_tool_call and terminal_state(response) == "succeeded":
            tools = exchange.policy.lock.servers[exchange.connection.server].tools
            params = decoded(exchange.call.params, positions(tools[str(exchange.call.name)]))
            arguments = params.get("arguments", {})
            write = {"arguments": arguments, "result": response["result"]}
            with contextlib.suppress(LookupError):
                self._expected = {key: resolve(write, at) for key, at in contract.match.items()}
                arguments = {name: resolve(write, at) for name, at in contract.arguments.items()}
                params = {"name": contract.tool, "arguments": arguments}
                self.read = _read(exchange.id, encoded(params, positions(tools[contract.tool])))

    def record(self, attempt: Attempt, answer: Json | None) -> str:
        """Adds the signed comparison to the write's exchange. Returns what to tell the agent."""
        if not self._exchange.call.is_tool_call:
            return "It ran as a task, which is not read back."
        asks_input = rpc.member(self._response, "result", "resultType") == "input_required"
        if asks_input or terminal_state(self._response) == "failed":
            return ""
        outcome, contract = "unconfirmed", self._contract
        if self.read and answer and "error" not in answer:
            outcome = _compare(self.read.unshaped, self._expected)
        rule = {"tool": contract.tool, "arguments": contract.arguments, "match": contract.match}
        (decision, remark), name = _RESULTS[outcome], f"{attempt.request.id}:read-back"
        event = Verification(
            verifier=attempt.signer.principal,
            subject=Resource(uri=f"{name}:answer", digest=Digest.of_json(answer or {})),
            decision=decision,
            rules=["ecl.rule.mcp-result-bound.v1"],
            findings=[],
            registry_snapshot=PinnedResource(uri=f"{name}:contract", digest=Digest.of_json(rule)),
            evidence_boundary=_BOUNDARY,
        )
        workflow, at = workflow_after(attempt.last), self._exchange.clock.wall()
        attempt.last = event_record(attempt.signer, name, workflow, "verification", event, at, [])
        self._exchange.record_read_back(outcome, attempt.last)
        return remark


def _read(write: str, params: Json) -> Request:
    meta = {mcp.PROTOCOL_VERSION: mcp.REVISION, mcp.CLIENT_CAPABILITIES: {}}
    message = rpc.request(f"ecl-sidecar-read-back-{write}", "tools/call", params | {"_meta": meta})
    return Request(message, verbatim(message))


def _compare(answer: Json, expected: Json) -> str:
    if "error" in answer or terminal_state(answer) == "unknown":
        return "unconfirmed"
    try:
        same = terminal_state(answer) == "succeeded" and all(
            _same(resolve(answer["result"], place), value) for place, value in expected.items()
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
    result["_meta"] = {mcp.ORIGINAL_DIGEST: to_json(Digest.of_json(response))} | meta
    return response | {"result": result}


def _marked(result: Json, remark: str) -> Json:
    text = f"ecl-sidecar: The call ran, but it is not confirmed. {remark} Check before going on."
    blocks = result["content"] if isinstance(result.get("content"), list) else []
    return result | {"content": [{"type": "text", "text": text}, *blocks], "isError": True}
