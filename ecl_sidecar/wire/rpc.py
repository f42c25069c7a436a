"""JSON-RPC messages: building them, and finding the id of one that cannot be read.

The adapter imports this in each supervisor, so it leaves `ecl` and its libraries unloaded.
"""

import contextlib
import re
from typing import Any, NamedTuple, SupportsFloat

import msgspec

Json = dict[str, Any]

EDGE_BYTES = 2048
_BATCH_BYTES, _BATCH_MESSAGES = 1 << 20, 1000

_SCALAR = rb'"(?:[^"\\]|\\.)*+"|[-+.\w]++'
_MEMBER = rb'\s*+"(\w++)"\s*+:\s*+(%b)\s*+' % _SCALAR
# Before Python 3.11.5, a possessive group keeps what its last, failed round had consumed.
_LEADING = re.compile(rb'\s*+\{((?:%b,)*)\s*+(?:"(\w++)")?' % _MEMBER)
_TRAILING = re.compile(rb"(?:,%b){1,4}\}\s*+\Z" % _MEMBER)


class Oversize(NamedTuple):
    """The two ends of a line that was over the limit."""

    head: bytes
    tail: bytes


class Lost(NamedTuple):
    """One request will get no answer, though the transport lives on."""

    id: str | int
    why: str
    arrived: bool = False
    """The server did respond, with something that is no answer."""
    detail: str = ""
    """What it said, masked, for the operator."""
    may_recover: bool = False
    """The next request will carry a fresh credential."""
    declined: bool = False
    """The server turned it away before acting, so a repeat is safe. `why` says when and how."""


class Heading(NamedTuple):
    """A message's own id, and the id of the request that it cancels."""

    id: str | int | None
    cancels: str | int | None = None


class _Params(msgspec.Struct, rename="camel"):
    request_id: str | int | float | None = None


class _Message(msgspec.Struct):
    id: str | int | float | None = None
    method: str = ""
    params: _Params | None = None


def request(identifier: Any, method: str, params: Json) -> Json:
    return {"jsonrpc": "2.0", "id": identifier, "method": method, "params": params}


def notification(method: str, params: Json) -> Json:
    return {"jsonrpc": "2.0", "method": method, "params": params}


def result(identifier: Any, value: Json) -> Json:
    return {"jsonrpc": "2.0", "id": identifier, "result": value}


def error(identifier: Any, code: int, message: str, data: Json | None = None) -> Json:
    body: Json = {"code": code, "message": message}
    if data is not None:
        body["data"] = data
    return {"jsonrpc": "2.0", "id": identifier, "error": body}


def id_of(message: Json) -> str | int | None:
    """The message's id if MCP allows it: a string or an integer, which may be written `2.0`."""
    identifier = message.get("id")
    if type(identifier) in (str, int):
        return identifier
    if isinstance(identifier, bool) or not isinstance(identifier, SupportsFloat):
        return None
    return int(number) if (number := float(identifier)).is_integer() else None


def member(value: Any, *path: str) -> Any:
    """What lies at a path of member names, or None if anything on the way is not an object."""
    for name in path:
        value = value.get(name) if type(value) is dict else None
    return value


def add_meta(result: Json, name: str, value: Any) -> None:
    meta = result.get("_meta")
    result["_meta"] = (meta if isinstance(meta, dict) else {}) | {name: value}


def extra_members(response: Json) -> Json:
    """What a server has put in a response beside the members that JSON-RPC defines."""
    return {n: v for n, v in response.items() if n not in ("jsonrpc", "id", "result", "error")}


def unbatched(line: bytes | Oversize) -> list[bytes | Oversize]:
    """The messages of a batch, which revision 2025-03-26 allows. Anything else stays whole."""
    if isinstance(line, bytes) and len(line) <= _BATCH_BYTES and line[:64].lstrip()[:1] == b"[":
        with contextlib.suppress(ValueError, RecursionError):
            parts = msgspec.json.decode(line, type=list[msgspec.Raw])
            if len(parts) <= _BATCH_MESSAGES:
                return [bytes(each) for each in parts]
    return [line]


def heading(line: bytes | Oversize) -> Heading:
    """The rest of the message is skipped, and takes no memory."""
    if isinstance(line, bytes):
        with contextlib.suppress(ValueError, RecursionError):
            found = msgspec.json.decode(line, type=_Message)
            if found.id is None and found.method == "notifications/cancelled" and found.params:
                return Heading(None, id_of({"id": found.params.request_id}))
            return Heading(id_of({"id": found.id}))
    return Heading(id_of(outline(line)))


def outline(line: bytes | Oversize) -> Json:
    """The simple members at either end of a message that cannot be read whole.

    SDKs put `id` first or last, so this is enough to fail the one call that the message is about.
    The first member with a larger value is given as None.
    """
    head, tail = line if isinstance(line, Oversize) else (line[:EDGE_BYTES], line[-EDGE_BYTES:])
    leading, trailing = _LEADING.match(head), _TRAILING.search(tail)
    if not leading:
        return {}
    found: Json = {leading[4].decode(): None} if leading[4] else {}
    for run in (trailing[0] if trailing else b"", leading[1]):
        for name, text in re.findall(_MEMBER, run):
            with contextlib.suppress(ValueError):
                found[name.decode()] = msgspec.json.decode(text)
    return found
