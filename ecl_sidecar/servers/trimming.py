"""Redacting an answer, and cutting it to a size."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

from ecl_sidecar.claim.model import Tool
from ecl_sidecar.ecl.canonical import Json, Unreadable, parse, verbatim
from ecl_sidecar.wire import mcp

REDACTED = "[redacted]"
TASK_MEMBERS = {"resultType", "taskId", "status", "createdAt", "lastUpdatedAt", "ttlMs"}

# What the protocol itself puts around an answer. It is neither redacted nor counted.
_FRAME = {"content", "contents", "messages", "text", "result", "message", "_meta", "code"}
_WORDS = {
    "type": {"text", "image", "audio", "resource", "resource_link"},
    "resultType": {"complete", "input_required", "task"},
    "role": {"user", "assistant"},
    "cacheScope": {"public", "private"},
}


@lru_cache(maxsize=256)
def pattern(text: str) -> Any:
    """RE2 takes linear time whatever the server sends. Raises ValueError for a bad pattern."""
    import re2  # type: ignore[import-untyped]

    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(text, options)
    except re2.error as error:
        raise ValueError(error.args[0].decode(errors="replace")) from None


def _is_protocol_word(name: str, value: Any) -> bool:
    return isinstance(value, str) and value in _WORDS.get(name, ())


def redacted(response: Json, controls: Tool) -> Json:
    """The same object if there was nothing to take out."""
    fields = {name.lower() for name in controls.redact_fields}
    patterns = list(map(pattern, controls.redact_patterns))
    if not (fields or patterns):
        return response

    def text(value: str) -> str:
        # Tools repeat their structured result as JSON in a text block.
        if value.lstrip()[:1] in ("{", "["):
            try:
                inner = parse(value.encode())
            except Unreadable:
                pass
            else:
                if (clean := verbatim(walk(inner, False))) != verbatim(inner):
                    value = clean.decode()
        for each in patterns:
            value = each.sub(REDACTED, value)
        return value

    def walk(value: Any, framed: bool) -> Any:
        if isinstance(value, str):
            return text(value)
        if isinstance(value, list):
            return [walk(item, framed) for item in value]
        if isinstance(value, dict):
            return dict(member(name, item, framed) for name, item in value.items())
        digits = verbatim(value).decode()
        return value if text(digits) == digits else REDACTED

    def member(name: str, item: Any, framed: bool) -> tuple[str, Any]:
        if framed and (_is_protocol_word(name, item) or type(item) in (bool, int)):
            return name, item
        if framed and name in _FRAME:
            return name, walk(item, name != "_meta")
        if name.lower() in fields:
            return name, REDACTED
        return name if framed else text(name), walk(item, False)

    body = "result" if "result" in response else "error"
    clean = walk(response[body], True)
    return response if verbatim(clean) == verbatim(response[body]) else response | {body: clean}


def texts(value: Any) -> Iterator[str]:
    """The text of an answer's blocks, in order."""
    if isinstance(value, list):
        for item in value:
            yield from texts(item)
    elif isinstance(value, dict):
        if isinstance(value.get("text"), str):
            yield value["text"]
        for name in ("content", "contents", "messages", "resource"):
            yield from texts(value.get(name))


def cut(body: Json, controls: Tool, parts: Any) -> str | None:
    """None if the body is within the caps. Otherwise what fits of `parts`, with the cut marked."""
    most_bytes, most_characters = controls.max_result_bytes, controls.max_result_characters
    if not (
        (most_bytes and _size(body, lambda text: len(text.encode())) > most_bytes)
        or (most_characters and _size(body, len) > most_characters)
    ):
        return None
    kept = "\n".join(parts)[:most_characters].encode()[:most_bytes].decode(errors="ignore")
    return f"{kept}\n[ecl-sidecar cut this answer to the size that the operator allows]"


def _size(value: Any, measure: Callable[[str], int]) -> int:
    if isinstance(value, str):
        return measure(value) or 1
    if isinstance(value, list):
        return sum(_size(item, measure) or 1 for item in value)
    if not isinstance(value, dict):
        return len(verbatim(value))
    return sum(
        (0 if name in _FRAME else measure(name)) + _size(item, measure)
        for name, item in value.items()
        if not (_is_protocol_word(name, item) or _is_bookkeeping(name, item))
    )


def _is_bookkeeping(name: str, value: Any) -> bool:
    if name == "isError":
        return type(value) is bool
    return name == mcp.SERVER_INFO and len(verbatim(value)) <= 200
