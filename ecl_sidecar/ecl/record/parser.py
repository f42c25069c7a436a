"""Reading a record: its schema, and the encoded form of MCP content (MG1-012)."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ecl_sidecar.ecl import dcmp
from ecl_sidecar.ecl.canonical import Content, Json, canonical, content, digest, parse
from ecl_sidecar.ecl.findings import SCHEMA_INVALID, Invalid
from ecl_sidecar.ecl.keys import decode_base64
from ecl_sidecar.ecl.models import check
from ecl_sidecar.ecl.models import record as shapes
from ecl_sidecar.ecl.models.dcmp import Request, Response
from ecl_sidecar.ecl.models.ebmp import Event
from ecl_sidecar.ecl.semantics import type_of
from ecl_sidecar.ecl.signing import Signed
from ecl_sidecar.ecl.strict_json import MAX_DEPTH, parse_strict

_SHAPES: dict[str, type] = {
    "decision_request": Request,
    "decision_response": Response,
    "event_record": Event,
}


@dataclass(frozen=True)
class Record:
    """A record of the right shape. Its messages and events come without their signatures."""

    members: Json
    call: Content
    tool_definition: Content | None
    forwarded: Content | None
    server_response: Content | None
    returned: Content | None
    request: Signed | None
    response: Signed | None
    """Only that of an answered decision: an invalid response is kept, but decides nothing."""
    prepared: Signed | None
    released: Signed | None
    terminal: Signed | None
    malformed: set[str]
    """The members whose content is not of the published shape. Only the own format has any."""
    oversize: set[str]
    """Likewise those whose encoded content is over the published limit."""

    @property
    def is_own(self) -> bool:
        return bool(self.members["schema_version"] == shapes.OWN_VERSION)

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
    def objects(self) -> list[Signed]:
        held = (self.request, self.response, self.prepared, self.released, self.terminal)
        return [signed for signed in held if signed]

    @property
    def status(self) -> str | None:
        status: str | None = self.members.get("decision", {}).get("status")
        return status

    @property
    def recovered_as(self) -> str | None:
        classification: str | None = self.members.get("recovery", {}).get("classification")
        return classification

    @property
    def shows_release(self) -> bool:
        return bool(self.forwarded or self.released)

    @property
    def shows_consumption(self) -> bool:
        return bool(self.prepared or self.released)

    @cached_property
    def params_digest(self) -> Json:
        return content(self.call.value["params"]).digest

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


def read_record(data: bytes, checked: Mapping[bytes, Signed], *, or_own: bool = False) -> Record:
    """Raises `Invalid`. `checked` has objects whose shape is known, by their canonical bytes."""
    members = parse_strict(data)
    is_own = isinstance(members, dict) and members.get("schema_version") == shapes.OWN_VERSION
    if is_own and not or_own:
        raise Invalid(SCHEMA_INVALID, "A record in this format is verified only with its bundle.")
    check(members, shapes.OwnExchange if is_own else shapes.Exchange, "record")
    malformed, oversize = set(), set()

    def embedded(holder: Json, name: str, kind: str) -> Signed | None:
        if name not in holder:
            return None
        payload = holder[name]
        text = canonical(payload)
        if text in checked and type_of(payload) == kind:
            return checked[text]
        check(payload, _SHAPES[kind], f"record's {name}")
        return Signed(payload, text, digest(text), [])

    def held(holder: Json, name: str, shape: type) -> Content:
        label, plain = f"record's {name}", holder[name]
        if plain.keys() == {"rfc8785"}:
            if not is_own:
                check(plain, shapes.Encoded, label)
            read = _decoded(plain["rfc8785"], label)
            plain = json.loads(read.canonical, parse_float=_number)
            if len(read.canonical) > shapes.MAX_ENCODED_BYTES:
                oversize.add(name)
        else:
            read = content(plain)
        try:
            check(plain, shape, label)
        except Invalid:
            if not is_own:
                raise
            malformed.add(name)
        return read

    def optional(holder: Json, name: str, shape: type) -> Content | None:
        return held(holder, name, shape) if name in holder else None

    def copy(holder: Json, name: str, shape: type, of: str, read: Content | None) -> Content | None:
        """A member that repeats another, as it nearly always does, shares its memory."""
        if read is None or of in malformed or holder.get(name) != members[of]:
            return optional(holder, name, shape)
        # To Python, true equals 1, so only the bytes can tell of content that is not encoded.
        same = not read.restricted or canonical(holder[name]) == read.canonical
        return read if same else held(holder, name, shape)

    decision, forwarded = members.get("decision", {}), members.get("forwarded", {})
    response = embedded(decision, "response", "decision_response")
    call = held(members, "call", shapes.RpcRequest)
    answer = optional(members, "server_response", shapes.RpcResponse)
    record = Record(
        members,
        call=call,
        tool_definition=optional(members, "tool_definition", shapes.Tool),
        forwarded=copy(forwarded, "request", shapes.RpcRequest, "call", call),
        server_response=answer,
        returned=copy(members, "returned", shapes.RpcResponse, "server_response", answer),
        request=embedded(members, "decision_request", "decision_request"),
        response=response if decision.get("status") == "answered" else None,
        prepared=embedded(members, "prepared", "event_record"),
        released=embedded(members, "released", "event_record"),
        terminal=embedded(members, "terminal", "event_record"),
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
