"""Exchange records, and the MCP content that they hold."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct

from ecl_sidecar.ecl.models.common import (
    Guard,
    Label,
    Maybe,
    Model,
    Registered,
    Timestamp,
    Token,
    ToolName,
    Uri,
    require,
    size,
)
from ecl_sidecar.ecl.models.extensions import Discharge, McpRevision, ReviewedTool

MAX_BASE64 = 1_398_104
MAX_ENCODED_BYTES = MAX_BASE64 // 4 * 3
OWN_VERSION = "ecl_sidecar_exchange_v1"

McpContent = dict[str, Any]
"""MCP content, as itself or `Encoded`. Either way it is checked against a class below."""
Embedded = dict[str, Any]
"""A message or an event. It is checked apart, unless a bundle that holds it has been."""


class Encoded(Model):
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
    result: Maybe[dict[str, Any]] = UNSET
    error: Maybe[RpcError] = UNSET

    def __post_init__(self) -> None:
        require((self.result is UNSET) != (self.error is UNSET), "Not one of result and error")


class Tool(Struct):
    name: ToolName


class Server(Model):
    id: Uri
    name: Label
    version: Label


class Mapping(ReviewedTool):
    """The reviewed action that a tool stands for (MG1-002)."""

    action_class: Registered
    operation: Token
    risk_class: Registered
    evidence_profile: Registered
    target_argument: Maybe[Annotated[str, size(1, 128)]] = UNSET
    target_uri: Maybe[Uri] = UNSET


class Decision(Model):
    status: Literal["answered", "unavailable", "invalid"]
    response: Maybe[Embedded] = UNSET
    error: Maybe[Registered] = UNSET


class Forwarded(Model):
    request: McpContent
    forwarded_at: Timestamp
    forward_completed_at: Maybe[Timestamp] = UNSET


class Recovery(Model):
    recovered_at: Timestamp
    classification: Literal["not-released", "outcome-unknown", "outcome-recorded"]


class RecordDocument(Model):
    """An exchange record as written, before its content and its signed objects are read."""

    schema_version: str
    mcp_revision: McpRevision
    server: Server
    call: McpContent
    received_at: Timestamp
    mapping: Maybe[Mapping] = UNSET
    tool_definition: Maybe[McpContent] = UNSET
    decision_request: Maybe[Embedded] = UNSET
    decision: Maybe[Decision] = UNSET
    prior_uses: Maybe[Annotated[int, Meta(ge=0, le=1_000_000)]] = UNSET
    release_guard_milliseconds: Maybe[Guard] = UNSET
    prepared: Maybe[Embedded] = UNSET
    obligation_discharge: Maybe[Discharge] = UNSET
    released: Maybe[Embedded] = UNSET
    forwarded: Maybe[Forwarded] = UNSET
    server_response: Maybe[McpContent] = UNSET
    returned: Maybe[McpContent] = UNSET
    returned_at: Maybe[Timestamp] = UNSET
    terminal: Maybe[Embedded] = UNSET
    recovery: Maybe[Recovery] = UNSET

    def __post_init__(self) -> None:
        answered = self.returned is not UNSET and self.returned_at is not UNSET
        require(answered or self.recovery, "Neither a response returned nor a recovery")


class PublishedRecord(RecordDocument):
    schema_version: Literal["ecl_mcp_gateway_exchange_v1"]


class OwnRecord(RecordDocument):
    """For an exchange that the published format cannot hold."""

    schema_version: Literal["ecl_sidecar_exchange_v1"]
