"""A request from the agent: reading it, and the signal that its sender no longer wants it."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import anyio

from ecl_sidecar.ecl.canonical import Ambiguous, Json, OverLimit, Unreadable, parse
from ecl_sidecar.ecl.strict_json import count_values
from ecl_sidecar.wire import mcp, rpc

RECORDED_METHODS = ("tools/call", "tasks/update")
"""The only methods that the published record format and binding know."""
TASK_METHODS = ("tasks/update", "tasks/get", "tasks/cancel")

CANCELLED = "The client cancelled it."
ABANDONED = "The client went away."
STOPPED = "The gateway was stopped."

_VALUE_BYTES = 32


class Malformed(Exception):
    """A message that is no request, with the JSON-RPC error that answers it."""

    def __init__(self, identifier: Any, code: int, why: str, data: Json | None = None) -> None:
        self.response = rpc.error(identifier, code, f"ecl-sidecar: {why} It was not sent.", data)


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
        """Why screening refuses it, and the advice to the agent."""
        self.withdrawn = ""
        self._waiting: anyio.CancelScope | None = None
        self._too_late: Callable[[], bool] = bool

    def weight(self) -> int:
        """The memory that it takes. Many small values take far more than their text."""
        return len(self.line) + _VALUE_BYTES * count_values(self.line)

    def withdraw(self, why: str) -> None:
        self.withdrawn = self.withdrawn or why
        if self._waiting and not (why == CANCELLED and self._too_late()):
            self._waiting.cancel()

    @contextlib.contextmanager
    def waiting(
        self, seconds: float = math.inf, too_late: Callable[[], bool] = bool
    ) -> Iterator[None]:
        """A wait that ends early if the call is withdrawn. Nothing else cuts an exchange short.

        While `too_late` holds, the client's cancellation does not end it.
        """
        self._too_late = too_late
        with anyio.CancelScope(deadline=anyio.current_time() + seconds) as self._waiting:
            if self.withdrawn:
                self._waiting.cancel()
            yield
        self._waiting, self._too_late = None, bool


def read_message(line: bytes | rpc.Oversize) -> Request | Json:
    """A request, or else a message that gets no answer. Raises `Malformed`."""
    if isinstance(line, rpc.Oversize):
        why = "The message is larger than the limit `message_bytes`."
        raise Malformed(rpc.id_of(rpc.outline(line)), mcp.INVALID_REQUEST, why)
    try:
        message = parse(line)
    except Unreadable as error:
        outline = rpc.outline(line)
        identifier = rpc.id_of(outline)
        if isinstance(error, Ambiguous) and identifier is not None:
            method = outline.get("method")
            known = {"id": identifier, "method": method if isinstance(method, str) else ""}
            return Request(known, line, flaw=str(error))
        code = mcp.INVALID_REQUEST if isinstance(error, OverLimit | Ambiguous) else mcp.PARSE_ERROR
        raise Malformed(identifier, code, f"The message cannot be read: {error}.") from None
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
    _check_revision(identifier, message)
    # Some servers also split lines at a carriage return, which in JSON is only ever a space.
    return Request(message, line.replace(b"\r", b" "))


def _check_revision(identifier: str | int, message: Json) -> None:
    meta = rpc.member(message, "params", "_meta")
    revision = rpc.member(meta, mcp.PROTOCOL_VERSION)
    if message["method"] == "initialize":
        revision = str(rpc.member(message, "params", "protocolVersion"))
    if isinstance(revision, str) and revision != mcp.REVISION:
        data = {"supported": [mcp.REVISION], "requested": revision[:64]}
        why = f"The gateway speaks MCP {mcp.REVISION}, and older revisions after `initialize`."
        raise Malformed(identifier, mcp.UNSUPPORTED_VERSION, why, data)
    if revision != mcp.REVISION or not isinstance(rpc.member(meta, mcp.CLIENT_CAPABILITIES), dict):
        why = f"`params._meta` must hold {mcp.PROTOCOL_VERSION} and {mcp.CLIENT_CAPABILITIES}."
        raise Malformed(identifier, mcp.INVALID_PARAMS, why)
