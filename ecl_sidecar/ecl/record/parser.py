"""Reading a record: its schema, and the encoded form of MCP content (MG1-012)."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from msgspec import UNSET

from ecl_sidecar.ecl import dcmp
from ecl_sidecar.ecl.canonical import Content, Json, canonical, content, parse
from ecl_sidecar.ecl.findings import SCHEMA_INVALID, Invalid
from ecl_sidecar.ecl.keys import decode_base64
from ecl_sidecar.ecl.models import parse_as
from ecl_sidecar.ecl.models import record as models
from ecl_sidecar.ecl.models.common import Digest, Maybe, Payload
from ecl_sidecar.ecl.models.dcmp import DecisionRequest, DecisionResponse
from ecl_sidecar.ecl.models.ebmp import AnyEvent, Event
from ecl_sidecar.ecl.signing import Q, Signed
from ecl_sidecar.ecl.strict_json import MAX_DEPTH, parse_strict


@dataclass(frozen=True)
class Record:
    """A parsed exchange record. Its messages and events come without their signatures."""

    members: models.RecordDocument
    call: Content
    tool_definition: Content | None
    forwarded: Content | None
    server_response: Content | None
    returned: Content | None
    request: Signed[DecisionRequest] | None
    response: Signed[DecisionResponse] | None
    """None unless the decision was answered: an invalid response must count for nothing."""
    prepared: Signed[AnyEvent] | None
    released: Signed[AnyEvent] | None
    terminal: Signed[AnyEvent] | None
    malformed: set[str]
    """The members whose content is not of the published shape. Only the own format has any."""
    oversize: set[str]
    """Likewise those whose encoded content is over the published limit."""

    @property
    def is_own(self) -> bool:
        return isinstance(self.members, models.OwnRecord)

    @property
    def has_published_method(self) -> bool:
        return self.call.value["method"] in ("tools/call", "tasks/update")

    @property
    def needs_own_format(self) -> bool:
        return bool(self.malformed or self.oversize) or not self.has_published_method

    @property
    def is_json_rpc(self) -> bool:
        """Whether the record rules can read its messages."""
        return self.malformed <= {"tool_definition"}

    @property
    def objects(self) -> list[Signed[Payload]]:
        held = (self.request, self.response, self.prepared, self.released, self.terminal)
        return [signed for signed in held if signed]

    @property
    def mapping(self) -> models.Mapping:
        assert self.members.mapping, "A rule asks `unmapped` first."
        return self.members.mapping

    @property
    def status(self) -> str | None:
        return self.members.decision.status if self.members.decision else None

    @property
    def recovered_as(self) -> str | None:
        return self.members.recovery.classification if self.members.recovery else None

    @property
    def shows_release(self) -> bool:
        return bool(self.forwarded or self.released)

    @property
    def shows_consumption(self) -> bool:
        return bool(self.prepared or self.released)

    @cached_property
    def params_digest(self) -> Digest:
        return Digest.of_json(self.call.value["params"])

    @cached_property
    def arguments(self) -> Content:
        return content(self.call.value["params"].get("arguments", {}))

    @cached_property
    def decision_problem(self) -> str | None:
        """Why the record holds no response that is bound to its request."""
        if not (self.request and self.response):
            return "The record holds no answered decision."
        unbound = dcmp.binding_finding(self.response.payload, self.request)
        return unbound.detail if unbound else dcmp.repeated_obligation(self.response.payload)


def read_record(
    data: bytes, checked: Mapping[bytes, Signed[Payload]], *, or_own: bool = False
) -> Record:
    """Raises `Invalid`. `checked` has objects that are parsed already, by their canonical bytes."""
    value = parse_strict(data)
    is_own = isinstance(value, dict) and value.get("schema_version") == models.OWN_VERSION
    if is_own and not or_own:
        raise Invalid(SCHEMA_INVALID, "A record in this format is verified only with its bundle.")
    members: models.RecordDocument = parse_as(
        value, models.OwnRecord if is_own else models.PublishedRecord, "record"
    )
    malformed, oversize = set(), set()

    def embedded(given: Maybe[Json], name: str, model: type[Q]) -> Signed[Q] | None:
        if given is UNSET:
            return None
        text = canonical(given)
        known = checked[text].of_type(model) if text in checked else None
        return known or Signed(
            parse_as(given, model, f"record's {name}"), text, Digest.of(text), []
        )

    def mcp_content(given: Json, name: str, model: type) -> Content:
        label = f"record's {name}"
        if given.keys() == {"rfc8785"}:
            if not is_own:
                parse_as(given, models.Encoded, label)
            read = _decoded(given["rfc8785"], label)
            given = json.loads(read.canonical, parse_float=_number)
            if len(read.canonical) > models.MAX_ENCODED_BYTES:
                oversize.add(name)
        else:
            read = content(given)
        try:
            parse_as(given, model, label)
        except Invalid:
            if not is_own:
                raise
            malformed.add(name)
        return read

    def optional(given: Maybe[Json], name: str, model: type) -> Content | None:
        return None if given is UNSET else mcp_content(given, name, model)

    def copy(
        given: Maybe[Json], name: str, model: type, of: str, read: Content | None
    ) -> Content | None:
        """A member that repeats another, as it nearly always does, shares its memory."""
        same = read is not None and of not in malformed and given == value[of]
        # To Python, true equals 1, so content that is not encoded is also compared as bytes.
        if same and read and (not read.restricted or canonical(given) == read.canonical):
            return read
        return optional(given, name, model)

    decision, forwarded = members.decision, members.forwarded
    response = embedded(decision.response if decision else UNSET, "response", DecisionResponse)
    call = mcp_content(members.call, "call", models.RpcRequest)
    answer = optional(members.server_response, "server_response", models.RpcResponse)
    sent = forwarded.request if forwarded else UNSET
    record = Record(
        members,
        call=call,
        tool_definition=optional(members.tool_definition, "tool_definition", models.Tool),
        forwarded=copy(sent, "request", models.RpcRequest, "call", call),
        server_response=answer,
        returned=copy(members.returned, "returned", models.RpcResponse, "server_response", answer),
        request=embedded(members.decision_request, "decision_request", DecisionRequest),
        response=response if decision and decision.status == "answered" else None,
        prepared=embedded(members.prepared, "prepared", Event),
        released=embedded(members.released, "released", Event),
        terminal=embedded(members.terminal, "terminal", Event),
        malformed=malformed,
        oversize=oversize,
    )
    if is_own and not record.needs_own_format:
        raise Invalid(SCHEMA_INVALID, "The record is not in the published format, which fits it.")
    return record


def _decoded(encoded: Any, name: str) -> Content:
    try:
        text = decode_base64(encoded)
        decoded = content(parse(text, MAX_DEPTH))
    except (ValueError, TypeError):
        raise Invalid(SCHEMA_INVALID, f"The {name} does not decode to JSON.") from None
    if decoded.canonical != text or decoded.restricted:
        detail = f"The {name} is encoded, but is not the RFC 8785 form of content that must be."
        raise Invalid(SCHEMA_INVALID, detail)
    return decoded


def _number(text: str) -> Any:
    """To JSON Schema, 1e+21 is an integer."""
    return int(float(text)) if float(text).is_integer() else float(text)
