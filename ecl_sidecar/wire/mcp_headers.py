"""The headers in which Streamable HTTP repeats parts of a request, `x-mcp-header` among them."""

import base64
import re
from collections.abc import Iterator
from typing import Any

from ecl_sidecar.ecl.canonical import Json, canonical
from ecl_sidecar.wire import mcp, rpc

HEADER_NAME = re.compile(r"[-!#$%&'*+.^_`|~0-9A-Za-z]+")

_MARK = "x-mcp-header"
_PLAIN = re.compile(r"(?!=\?base64\?.*\?=\Z)(?! )[ -~]+(?<! )")
_NAMED_BY = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"}
_NAMED_BY |= dict.fromkeys(("tasks/get", "tasks/update", "tasks/cancel"), "taskId")
_DATA = ("const", "default", "enum", "examples")
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")

Path = tuple[str, ...]


class BadMark(ValueError):
    """A tool with such an `x-mcp-header` cannot be offered over HTTP."""


def mirrored_headers(request: Json, tool: Json | None) -> dict[str, str]:
    """`tool` is the definition of the tool that is called, if one is."""
    method, params = request["method"], request.get("params")
    values = {"mcp-name": rpc.member(params, _NAMED_BY[method])} if method in _NAMED_BY else {}
    for name, path in marks(tool).items():
        values[f"mcp-param-{name}"] = rpc.member(params, "arguments", *path)
    return {"mcp-protocol-version": mcp.REVISION, "mcp-method": method} | {
        name: _encoded(value)
        for name, value in values.items()
        if not (value is None or isinstance(value, dict | list))
    }


def _encoded(value: Any) -> str:
    # RFC 8785 would round a 64-bit integer.
    text = str(value) if type(value) in (str, int) else canonical(value).decode()
    if not text or _PLAIN.fullmatch(text):
        return text
    return f"=?base64?{base64.b64encode(text.encode()).decode()}?="


def marks(tool: Json | None) -> dict[str, Path]:
    """Each header that the tool asks for, in lower case, and where in the arguments it is."""
    found: dict[str, Path] = {}
    for path, schema in _marked(rpc.member(tool, "inputSchema"), ()):
        name = schema[_MARK]
        if not path:
            raise BadMark("is not on a property that only `properties` leads to")
        if not (isinstance(name, str) and HEADER_NAME.fullmatch(name)):
            raise BadMark("is not a header's name")
        if schema.get("type") not in ("string", "integer", "boolean"):
            raise BadMark("is not on a string, integer or boolean")
        if found.setdefault(name.lower(), path) != path:
            raise BadMark("is used twice")
    return found


def flaw(tool: Json) -> str:
    """What is wrong with the tool's `x-mcp-header`; empty if nothing is."""
    try:
        marks(tool)
    except BadMark as error:
        return str(error)
    return ""


def _marked(schema: Any, path: Path | None) -> Iterator[tuple[Path | None, Json]]:
    if isinstance(schema, list):
        for each in schema:
            yield from _marked(each, None)
    elif isinstance(schema, dict):
        if _MARK in schema:
            yield path, schema
        for keyword, value in schema.items():
            if keyword in _BY_NAME and isinstance(value, dict):
                direct = path if keyword == "properties" else None
                for name, each in value.items():
                    yield from _marked(each, None if direct is None else (*direct, name))
            elif keyword not in _DATA:
                yield from _marked(value, None)
