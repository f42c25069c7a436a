"""Exchange records, and the MCP content that they hold."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from ecl_sidecar.ecl.models.common import (
    ABSENT,
    Closed,
    Guard,
    Label,
    Registered,
    Timestamp,
    Token,
    ToolName,
    Uri,
    require,
    size,
)
from ecl_sidecar.ecl.models.extensions import Discharge, McpRevision, ReviewedTool

MAX_ENCODED_BYTES = 1_398_104 // 4 * 3
OWN_VERSION = "ecl_sidecar_exchange_v1"

Held = dict[str, Any]
"""MCP content, as itself or `Encoded`. Either way it is checked against a class below."""
Embedded = dict[str, Any]
"""A message or an event. It is checked apart, unless a bundle that holds it has been."""


class Encoded(Closed):
    rfc8785: Annotated[bytes, size(1, MAX_ENCODED_BYTES)]


class RpcRequest(Struct):
    jsonrpc: Literal["2.0"]
    id: str | int
    method: Label
    params: dict[str, Any]


class RpcError(Struct):
    code: int
    message: str


class RpcResponse(Struct):
    jsonrpc: Literal["2.0"]
    id: str | int | None
    result: dict[str, Any] = ABSENT
    error: RpcError = ABSENT

    def __post_init__(self) -> None:
        require((self.result is ABSENT) != (self.error is ABSENT), "Not one of result and error")


class Tool(Struct):
    name: ToolName


class Server(Closed):
    id: Uri
    name: Label
    version: Label


class Mapping(ReviewedTool):
    action_class: Registered
    operation: Token
    risk_class: Registered
    evidence_profile: Registered
    target_argument: Annotated[str, size(1, 128)] = ABSENT
    target_uri: Uri = ABSENT


class Decision(Closed):
    status: Literal["answered", "unavailable", "invalid"]
    response: Embedded = ABSENT
    error: Registered = ABSENT


class Forwarded(Closed):
    request: Held
    forwarded_at: Timestamp
    forward_completed_at: Timestamp = ABSENT


class Recovery(Closed):
    recovered_at: Timestamp
    classification: Literal["not-released", "outcome-unknown", "outcome-recorded"]


class Members(Closed):
    mcp_revision: McpRevision
    server: Server
    call: Held
    received_at: Timestamp
    mapping: Mapping = ABSENT
    tool_definition: Held = ABSENT
    decision_request: Embedded = ABSENT
    decision: Decision = ABSENT
    prior_uses: Annotated[int, Meta(ge=0, le=1_000_000)] = ABSENT
    release_guard_milliseconds: Guard = ABSENT
    prepared: Embedded = ABSENT
    obligation_discharge: Discharge = ABSENT
    released: Embedded = ABSENT
    forwarded: Forwarded = ABSENT
    server_response: Held = ABSENT
    returned: Held = ABSENT
    returned_at: Timestamp = ABSENT
    terminal: Embedded = ABSENT
    recovery: Recovery = ABSENT

    def __post_init__(self) -> None:
        answered = self.returned is not ABSENT and self.returned_at is not ABSENT
        require(answered or self.recovery, "Neither a response returned nor a recovery")


class Exchange(Members, kw_only=True):
    schema_version: Literal["ecl_mcp_gateway_exchange_v1"]


class OwnExchange(Members, kw_only=True):
    """For an exchange that the published format cannot hold."""

    schema_version: Literal["ecl_sidecar_exchange_v1"]
