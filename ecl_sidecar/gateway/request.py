"""A request from the agent: reading it, and the signal that its sender no longer wants it."""

import asyncio
import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import anyio

from ecl_sidecar.ecl.canonical import Ambiguous, Json, OverLimit, Unreadable, parse
from ecl_sidecar.ecl.refusals import Cause, Refusal
from ecl_sidecar.ecl.strict_json import count_values
from ecl_sidecar.wire import mcp, rpc

RECORDED_METHODS = ("tools/call", "tasks/update")
"""The only methods that the published record format and binding know."""
TASK_METHODS = ("tasks/update", "tasks/get", "tasks/cancel")

CANCELLED = "The client cancelled it."
ABANDONED = "The client went away."
STOPPED = "The gateway was stopped."

_PROBES = ("server/discover", "initialize")
"""How a client finds out the era. They have no effect, and get MCP's own errors."""
_VALUE_BYTES = 32


class Malformed(Exception):
    """A message that cannot be governed, with the JSON-RPC error that answers it."""

    def __init__(self, identifier: Any, code: int, why: str) -> None:
        self.response = rpc.error(identifier, code, f"ecl-sidecar: {why} It was not sent.")


class Request:
    """A JSON-RPC request as read. `flaw` says why only its outline could be read."""

    def __init__(self, message: Json, line: bytes, flaw: str = "") -> None:
        self.message, self.line, self.flaw = message, line, flaw
        self.id: Any = rpc.id_of(message)
        self.method: str = message["method"]
        self.params: Json = message.get("params") or {}
        self.is_tool_call = self.method == "tools/call"
        name = self.params.get("name") if self.is_tool_call else self.method
        self.name = name if isinstance(name, str) else None
        """The tool or method that a mapping must name."""
        self.progress_token = rpc.member(self.params, "_meta", "progressToken")
        self.progress: float | None = None
        """The last that the gateway itself reported."""
        self.may_report = False
        """The server has it, and its output mode lets the server's progress through."""
        self.unshaped: Json = {}
        """For a call of the gateway's own: the answer as it was before the output stage."""
        self.refusal: tuple[str, str] | None = None
        """Why it is refused as soon as it is read, and the advice to the agent."""
        self.other_revision: str | None = None
        """The revision that it asks for, if the gateway does not speak it."""
        self.withdrawn = ""
        self._end_wait: Callable[[], None] | None = None
        self._too_late: Callable[[], bool] = bool

    def weight(self) -> int:
        """The memory that it takes. Many small values take far more than their text."""
        return len(self.line) + _VALUE_BYTES * count_values(self.line)

    def with_revisions(self, refusal: Json) -> Json:
        """A client may open with any request, and chooses a revision by MCP's own error."""
        if self.other_revision is not None:
            error = refusal["error"]
            error["code"] = mcp.UNSUPPORTED_VERSION
            error["data"] |= {"supported": [mcp.REVISION], "requested": self.other_revision[:64]}
        return refusal

    def withdraw(self, why: str) -> None:
        self.withdrawn = self.withdrawn or why
        if self._end_wait and not (why == CANCELLED and self._too_late()):
            self._end_wait()

    @contextlib.contextmanager
    def waiting(
        self, seconds: float = math.inf, too_late: Callable[[], bool] = bool
    ) -> Iterator[None]:
        """A wait that ends early if the call is withdrawn. Nothing else cuts an exchange short.

        While `too_late` holds, the client's cancellation does not end it.
        """
        with anyio.CancelScope(deadline=asyncio.get_running_loop().time() + seconds) as scope:
            self._end_wait, self._too_late = scope.cancel, too_late
            if self.withdrawn:
                scope.cancel()
            yield
        self._end_wait, self._too_late = None, bool

    async def wait_for(self, event: asyncio.Event, seconds: float) -> None:
        """The same for one event, at far less cost. It ends early by setting the event itself."""
        if self.withdrawn:
            return
        timer, self._end_wait = asyncio.get_running_loop().call_later(seconds, event.set), event.set
        try:
            await event.wait()
        finally:
            timer.cancel()
            self._end_wait = None


def read_message(line: bytes | rpc.Oversize) -> Request | Json:
    """A request, or else a message that gets no answer. Raises `Malformed`."""
    if isinstance(line, rpc.Oversize):
        flaw = "it is larger than the limit `message_bytes`"
        return _outlined(rpc.outline(line), line.head + line.tail, flaw)
    try:
        message = parse(line)
    except (Ambiguous, OverLimit) as error:
        return _outlined(rpc.outline(line), line, str(error))
    except Unreadable as error:
        why = f"The message cannot be read: {error}."
        raise Malformed(rpc.id_of(rpc.outline(line)), mcp.PARSE_ERROR, why) from None
    if not isinstance(message, dict):
        raise Malformed(None, mcp.INVALID_REQUEST, "A message must be one JSON object.")
    identifier = rpc.id_of(message)
    if "method" not in message and message.keys() & {"result", "error"}:
        return {}
    if message.get("jsonrpc") != "2.0" or not isinstance(message.get("method"), str):
        raise Malformed(identifier, mcp.INVALID_REQUEST, "The message is not JSON-RPC 2.0.")
    if "id" not in message:
        return message
    if identifier is None or identifier is not message["id"]:  # only an answer may have `2.0`
        raise Malformed(None, mcp.INVALID_REQUEST, "An id must be a string or an integer.")
    meta = rpc.member(message, "params", "_meta")
    revision = rpc.member(meta, mcp.PROTOCOL_VERSION)
    if message["method"] == "initialize":
        revision = str(rpc.member(message, "params", "protocolVersion"))
    if revision != mcp.REVISION or not isinstance(rpc.member(meta, mcp.CLIENT_CAPABILITIES), dict):
        return _of_another_era(message, line, revision)
    # Some servers also split lines at a carriage return, which in JSON is only ever a space.
    return Request(message, line.replace(b"\r", b" "))


def _outlined(outline: Json, line: bytes, flaw: str) -> Request:
    """A request to refuse with evidence (MG1-010), of which little more than the id is known."""
    if (identifier := rpc.id_of(outline)) is None:
        raise Malformed(None, mcp.INVALID_REQUEST, f"The message cannot be read: {flaw}.")
    method = outline.get("method")
    known: Json = {"id": identifier, "method": method if isinstance(method, str) else ""}
    if isinstance(tool := rpc.member(outline, "params", "name"), str):
        known["params"] = {"name": tool}
    return Request(known, line, flaw)


def _of_another_era(message: Json, line: bytes, revision: object) -> Request:
    """A request to refuse for its revision or capabilities. Raises `Malformed` for a probe."""
    is_other = isinstance(revision, str) and revision != mcp.REVISION
    has_params = isinstance(message.get("params"), dict)
    if message["method"] in RECORDED_METHODS and has_params and not is_other:
        call = Request(message, line)  # the published record can hold it, and its refusal
    else:
        call = _outlined(message, line, "it is not of this revision")
    why = f"`params._meta` must hold {mcp.PROTOCOL_VERSION} and {mcp.CLIENT_CAPABILITIES}."
    if is_other:
        call.other_revision = str(revision)
        why = f"The gateway speaks MCP {mcp.REVISION}, and older revisions after `initialize`."
    call.refusal = why, "Tell the user, since the client must be mended or updated."
    if call.method not in _PROBES:
        return call
    probe = Malformed(call.id, mcp.INVALID_PARAMS, why)
    refusal = Refusal(Cause.NOT_MAPPED, *call.refusal).response(call.id, None)
    probe.response["error"]["data"] = refusal["error"]["data"]
    call.with_revisions(probe.response)
    raise probe
