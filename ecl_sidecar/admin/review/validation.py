"""Checks of a server's settings and controls, made before a review accepts them."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import orjson

from ecl_sidecar.claim.lock import LockedServer, Mapped
from ecl_sidecar.claim.model import Server
from ecl_sidecar.claim.parser import suggestion
from ecl_sidecar.credentials import has_credential_syntax, is_certain_credential, is_credential_name
from ecl_sidecar.decision.schema_normalizer import normalize
from ecl_sidecar.ecl.canonical import Unreadable
from ecl_sidecar.errors import Problem
from ecl_sidecar.output import redaction, stage
from ecl_sidecar.text import brief
from ecl_sidecar.wire import mcp_headers, rpc

_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minItems", "maxItems"}
_STRUCTURE = {"type", "properties", "required", "additionalProperties", "items", "anyOf"}
_FIXED = {"enum", "const"}


def plain_credentials(server: Server) -> list[str]:
    """Where the claim holds a credential in the clear, in words that do not repeat it."""
    words = (*server.command, *server.args)
    options = [
        word.partition("=")[::2] if "=" in word else (word, following)
        for word, following in zip(words, (*words[1:], ""), strict=False)
        if word.startswith("--")
    ]
    query = [
        (key, value)
        for key, value in parse_qsl(urlsplit(server.url or "").query)
        if is_credential_name(key) or has_credential_syntax(value)
    ]
    pairs = (*server.env.items(), *server.headers.items(), *query, *options)
    places = [
        f"`{brief(key)}`"
        for key, value in pairs
        if is_certain_credential(key, value) and "${" not in value and not value.startswith("--")
    ]
    return places or ["an argument"] * any(map(has_credential_syntax, words))


def vet(server: LockedServer) -> None:
    """Raises `Problem` for a control that could not do what it says."""
    for mapped in server.all_mapped():
        name = mapped.mapping.tool
        if mapped.controls.grant != "deny":
            for wrong, fix in _mistakes(server, mapped):
                raise Problem(f"{server.launch.name}, {brief(name)}: {wrong}.", fix)


def _arguments(mapped: Mapped) -> dict[str, Any] | None:
    declared = rpc.member(orjson.loads(mapped.definition), "inputSchema", "properties")
    return declared if isinstance(declared, dict) else None


def _mistakes(server: LockedServer, mapped: Mapped) -> Iterator[tuple[str, str]]:
    controls, arguments = mapped.controls, _arguments(mapped)
    bounded = (argument for _, argument, _ in controls.bounds())
    for name in (*bounded, *filter(None, [controls.target_argument])):
        if arguments is not None and name not in arguments:
            yield f"it has no argument `{brief(name)}`", suggestion(name, arguments)
    for text in controls.redact_patterns:
        try:
            redaction.pattern(text)
        except ValueError as error:
            yield f"`redact_patterns` has a wrong pattern ({brief(str(error))})", "Use RE2 syntax."
    if controls.read_back:
        reader = server.tools.get(controls.read_back.tool)
        if reader is None:
            fix = suggestion(controls.read_back.tool, server.tools)
            yield "`read_back` names no tool of the server", fix
        elif reader.controls.grant != "allow" or reader.controls.read_back:
            yield "its `read_back` tool cannot be called unattended", "Grant that tool `allow`."
        for pointer in (*controls.read_back.arguments.values(), *controls.read_back.match.values()):
            if pointer.split("/")[1:2] not in (["arguments"], ["result"]):
                fix = "Start it with /arguments or /result."
                yield f"the pointer `{brief(pointer)}` in `read_back` leads nowhere", fix
        if not server.is_tool(mapped):
            yield "`read_back` is only for tools", "Remove it."
    if controls.output_schema and controls.output != "strict_data":
        yield "`output_schema` has no effect", 'Add output = "strict_data", or remove it.'
    if controls.output == "strict_data":
        fix = "Give the tool an `output_schema` that is closed, or choose another `output`."
        try:
            schema = stage.strict_schema(mapped)
        except Unreadable as error:
            yield f"`output_schema` cannot be read: {error}", "Write a JSON Schema, as JSON text."
            return
        checked, flaws, _ = normalize(orjson.loads(schema))
        for flaw in flaws:
            yield f"`strict_data` needs a schema without flaws, but {flaw}", fix
        if rpc.member(checked, "type") != "object":
            yield "`strict_data` needs the schema of an object, and there is none", fix
        for place in _free_text_in(checked, "the result"):
            yield f"`strict_data` would let text through, because {place}", fix


def _free_text_in(schema: Any, place: str) -> Iterator[str]:
    """Where a schema could let free text through. Any keyword outside a small core counts."""
    if schema is False:
        return
    if not isinstance(schema, dict):
        yield f"{place} has no schema"
        return
    for keyword in sorted(schema.keys() - _STRUCTURE - _FIXED - _BOUNDS, reverse=True):
        yield f"{place} uses `{brief(keyword)}`"
    if schema.keys() & _FIXED:
        return
    if isinstance(schema.get("anyOf"), list):
        for option in schema["anyOf"]:
            yield from _free_text_in(option, place)
        return
    kinds = schema.get("type")
    for kind in kinds if isinstance(kinds, list) else [kinds]:
        if kind == "object":
            if schema.get("additionalProperties") is not False:
                yield f'{place} lacks "additionalProperties": false'
            members = schema.get("properties")
            for name, member in members.items() if isinstance(members, dict) else ():
                yield from _free_text_in(member, f"`{brief(name)}`")
        elif kind == "array":
            yield from _free_text_in(schema.get("items"), f"each item of {place}")
        elif kind not in ("integer", "number", "boolean", "null"):
            yield f"{place} can be a string that no `enum` or `const` fixes"


def cautions(mapped: Mapped) -> Iterator[str]:
    """What the reviewer should know about a tool."""
    definition = orjson.loads(mapped.definition)
    if mapped.controls.check_schema is False and "inputSchema" in definition:
        yield "By `check_schema = false`, the check of its input schema is left to the server."
    if mapped.controls.grant == "deny" and (fault := mcp_headers.flaw(definition)):
        yield f"Over HTTP it is denied whatever the claim says: an x-mcp-header in it {fault}."
