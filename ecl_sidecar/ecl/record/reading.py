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
from ecl_sidecar.ecl.semantics import type_of
from ecl_sidecar.ecl.shapes import check
from ecl_sidecar.ecl.shapes import record as shapes
from ecl_sidecar.ecl.shapes.dcmp import Request, Response
from ecl_sidecar.ecl.shapes.ebmp import Event
from ecl_sidecar.ecl.signing import Signed
from ecl_sidecar.ecl.strict import MAX_DEPTH, parse_strict

_SHAPES = {"decision_request": Request, "decision_response": Response, "event_record": Event}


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


def read_record(data: bytes, checked: Mapping[bytes, Signed]) -> Record:
    """Raises `Invalid`. `checked` has objects whose shape is known, by their canonical bytes."""
    members = parse_strict(data)
    check(members, shapes.Exchange, "record")

    def embedded(holder: Json, name: str, kind: str) -> Signed | None:
        if name not in holder:
            return None
        payload = holder[name]
        text = canonical(payload)
        if text in checked and type_of(payload) == kind:
            return checked[text]
        check(payload, _SHAPES[kind], f"record's {name}")
        return Signed(payload, text, digest(text), [])

    def optional(holder: Json, name: str, shape: type) -> Content | None:
        return _content(holder[name], shape, f"record's {name}") if name in holder else None

    decision = members.get("decision", {})
    response = embedded(decision, "response", "decision_response")
    return Record(
        members,
        call=_content(members["call"], shapes.RpcRequest, "record's call"),
        tool_definition=optional(members, "tool_definition", shapes.Tool),
        forwarded=optional(members.get("forwarded", {}), "request", shapes.RpcRequest),
        server_response=optional(members, "server_response", shapes.RpcResponse),
        returned=optional(members, "returned", shapes.RpcResponse),
        request=embedded(members, "decision_request", "decision_request"),
        response=response if decision.get("status") == "answered" else None,
        prepared=embedded(members, "prepared", "event_record"),
        released=embedded(members, "released", "event_record"),
        terminal=embedded(members, "terminal", "event_record"),
    )


def _content(held: Json, shape: type, name: str) -> Content:
    if held.keys() != {"rfc8785"}:
        check(held, shape, name)
        return content(held)
    check(held, shapes.Encoded, name)
    try:
        text = decode_base64(held["rfc8785"])
        decoded = content(parse(text, MAX_DEPTH))
    except ValueError:
        raise Invalid(SCHEMA_INVALID, f"The {name} does not decode to JSON.") from None
    if decoded.canonical != text or decoded.restricted:
        detail = f"The {name} is encoded, but is not the RFC 8785 form of content that must be."
        raise Invalid(SCHEMA_INVALID, detail)
    check(json.loads(text, parse_float=_number), shape, name)
    return decoded


def _number(text: str) -> Any:
    """To JSON Schema, 1e+21 is an integer."""
    return int(float(text)) if float(text).is_integer() else float(text)
