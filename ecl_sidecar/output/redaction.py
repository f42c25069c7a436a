"""Redacting an answer, and cutting it to a size."""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import anyio.to_thread

from ecl_sidecar.claim.model import Tool
from ecl_sidecar.ecl.canonical import Json, Unreadable, parse, verbatim
from ecl_sidecar.wire import mcp

REDACTED = "[redacted]"
QUICK_BYTES = 32 << 10
"""More can take seconds to search, which other calls must not wait for."""

# What the protocol puts around a server's own data. For each part of an answer: the members whose
# names are the protocol's, and the part that each of them is. "" is the server's own.
_PARTS = {
    "answer": {"content": "block", "contents": "block", "messages": "message", "message": ""}
    | {"result": "outcome", "_meta": "meta", "completion": "hints"},
    "outcome": {"content": "block"},
    "message": {"content": "block"},
    "block": {"text": "", "resource": "resource", "annotations": "hints"},
    "resource": {"text": ""},
}
# Members of those parts that are neither redacted nor counted, if their JSON has this form.
_TIME = r'"[-+:.\dTZ]{10,40}"'
_BOOKKEEPING = {
    "type": '"(text|image|audio|resource|resource_link)"',
    "resultType": '"(complete|input_required|task)"',
    "role": '"(user|assistant)"',
    "cacheScope": '"(public|private)"',
    "isError": "true|false",
    "status": '"(working|input_required|completed|failed|cancelled)"',
    "ttlMs": r"\d{1,16}|null",
    "pollIntervalMs": r"\d{1,16}",
    "createdAt": _TIME,
    "lastUpdatedAt": _TIME,
    "lastModified": _TIME,
}
# Counted, but not redacted: a change would leave a broken image, or a handle that names nothing.
_BASE64, _HANDLE = r'"[A-Za-z0-9+/]*+={0,2}"', r'"[\w.:+/=-]*+"'
_OPAQUE = {
    "block": {"data": _BASE64, "blob": _BASE64},
    "resource": {"blob": _BASE64},
    "answer": {"taskId": _HANDLE, "requestState": _HANDLE, "nextCursor": _HANDLE},
}
_LONGEST_SERVER_INFO = 200

_DEEPEST, _DEPTH_OF_QUOTING = 200, 16
_STRING = r""" "(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'? """.strip()
_VALUE = re.compile(rf"{_STRING}|[\[{{]|[^,\]}}\n]*+", re.DOTALL)
_NESTING = re.compile(rf"{_STRING}|([\[{{])|([\]}}])", re.DOTALL)


@lru_cache(maxsize=256)
def pattern(text: str) -> Any:
    """RE2 never backtracks, whatever the server sends. Raises ValueError for a bad pattern."""
    import re2  # type: ignore[import-untyped]

    options = re2.Options()
    options.log_errors = False
    try:
        compiled = re2.compile(text, options)
    except re2.error as error:
        raise ValueError(error.args[0].decode(errors="replace")) from None
    if any(not found.group() for probe in ("", "a 1") for found in compiled.finditer(probe)):
        raise ValueError("it also matches where there is nothing; write + in place of *")
    return compiled


def _has_form(forms: dict[str, str], name: str, value: Any) -> bool:
    return name in forms and bool(re.fullmatch(forms[name], verbatim(value).decode(), re.ASCII))


def _is_bookkeeping(part: str, name: str, value: Any) -> bool:
    return part not in ("", "meta") and _has_form(_BOOKKEEPING, name, value)


async def without_blocking(trim: Callable[[Json], Json], response: Json) -> Json:
    """Calls `trim`, in a thread if the response is large. Only as much as that takes is read."""
    size, unread = 0, list[Any]([response])
    while unread and size < QUICK_BYTES:
        item = unread.pop()
        size += len(item) + 2 if isinstance(item, str | list | dict) else 20
        if isinstance(item, list | dict) and size < QUICK_BYTES:
            unread += [*item, *item.values()] if isinstance(item, dict) else item
    return trim(response) if size < QUICK_BYTES else await anyio.to_thread.run_sync(trim, response)


def redacted(response: Json, controls: Tool) -> Json:
    """The response after redaction. It is the same object if nothing was taken out."""
    if not (controls.redact_fields or controls.redact_patterns):
        return response
    body = "result" if "result" in response else "error"
    clean = _Redactor(controls).value(response[body], "answer", 0)
    if body == "error":
        clean["code"] = response[body]["code"]
    return response if clean == response[body] else response | {body: clean}


class _Redactor:
    """Replaces the fields and patterns that a tool's controls name."""

    def __init__(self, controls: Tool) -> None:
        self._fields = {name.lower() for name in controls.redact_fields}
        self._patterns = list(map(pattern, controls.redact_patterns))
        names = "|".join(map(re.escape, self._fields))
        self._label = re.compile(rf"""(["'])(?:{names})\1\s*+:\s*+""", re.IGNORECASE)

    def value(self, value: Any, part: str, depth: int) -> Any:
        if depth > _DEEPEST:  # only JSON inside strings gets here, and it cannot be searched
            return REDACTED
        if isinstance(value, str):
            return self._text(value, depth)
        if isinstance(value, list):
            return [self.value(item, part, depth + 1) for item in value]
        if isinstance(value, dict):
            return self._members(value, part, depth + 1)
        digits = verbatim(value).decode()
        return value if self._without_matches(digits) == digits else REDACTED

    def _members(self, members: Json, part: str, depth: int) -> Json:
        clean: Json = {}
        inner, opaque = _PARTS.get(part, {}), _OPAQUE.get(part, {})
        for place, (name, item) in enumerate(members.items()):
            if name in inner:
                item = self.value(item, inner[name], depth)
            elif not (_is_bookkeeping(part, name, item) or _has_form(opaque, name, item)):
                was_text = isinstance(item, str)
                item = REDACTED if name.lower() in self._fields else self.value(item, "", depth)
                if part in ("block", "hints") and item is REDACTED and not was_text:
                    continue  # a client would refuse the whole answer for text in its place
                if part in ("", "meta") and (masked := self._without_matches(name)) != name:
                    name = f"{masked} {place + 1}" if masked in clean else masked
            clean[name] = item
        return clean

    def _text(self, text: str, depth: int) -> str:
        """Tools repeat their structured result as JSON in a text block."""
        try:
            inner = parse(text.encode()) if text.lstrip()[:1] in ("{", "[", '"') else None
        except Unreadable:
            inner = None
        if inner is None:
            return self._without_matches(self._without_fields(text))
        clean = self.value(inner, "", depth + _DEPTH_OF_QUOTING)
        return self._without_matches(text if clean == inner else verbatim(clean).decode())

    def _without_matches(self, text: str) -> str:
        for each in self._patterns:
            text = each.sub(REDACTED, text)
        return text

    def _without_fields(self, text: str) -> str:
        """For JSON that is only part of a text, or is cut short or not quite valid."""
        kept, at = [], 0
        while self._fields and (label := self._label.search(text, at)):
            kept += [text[at : label.end()], f"{label[1]}{REDACTED}{label[1]}"]
            at = _end_of_value(text, label.end())
        return "".join([*kept, text[at:]])


def _end_of_value(text: str, start: int) -> int:
    first = _VALUE.match(text, start)
    if first and first[0] not in ("[", "{"):
        return first.end()
    depth = 0
    for token in _NESTING.finditer(text, start):
        depth += bool(token[1]) - bool(token[2])
        if not depth:
            return token.end()
    return len(text)


def task_around(result: Json) -> Json:
    """What a client needs of a task whose outcome is cut."""
    return {name: item for name, item in result.items() if _is_bookkeeping("answer", name, item)}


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
        (most_bytes and _size(body, "answer", lambda text: len(text.encode())) > most_bytes)
        or (most_characters and _size(body, "answer", len) > most_characters)
    ):
        return None
    kept = "\n".join(parts)[:most_characters].encode()[:most_bytes].decode(errors="ignore")
    return f"{kept}\n[ecl-sidecar cut this answer to the size that the operator allows]"


def _size(value: Any, part: str, measure: Callable[[str], int]) -> int:
    if isinstance(value, str):
        return measure(value) or 1
    if isinstance(value, list):
        return sum(_size(item, part, measure) or 1 for item in value)
    if not isinstance(value, dict):
        return len(verbatim(value))
    inner = _PARTS.get(part, {})
    return sum(
        (0 if name in inner else measure(name)) + _size(item, inner.get(name, ""), measure)
        for name, item in value.items()
        if not (_is_bookkeeping(part, name, item) or _is_server_info(part, name, item))
    )


def _is_server_info(part: str, name: str, value: Any) -> bool:
    return (part, name) == ("meta", mcp.SERVER_INFO) and len(
        verbatim(value)
    ) <= _LONGEST_SERVER_INFO
