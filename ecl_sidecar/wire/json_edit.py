"""Editing a JSON object as text, so that every digit and member its sender wrote stays as it is."""

import json
import re
from collections.abc import Callable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Digits(str):
    """A number, as it was written."""


_decoder = json.JSONDecoder(parse_float=Digits)
_decode, loads = _decoder.raw_decode, _decoder.decode
_scan = _decoder.scan_once  # type: ignore[attr-defined]
_SURROGATE = re.compile("[\ud800-\udfff]")
_quoted = json.encoder.encode_basestring_ascii
_NAME = re.compile(r'\s*[{,]\s*"((?:[^"\\]|\\.)*)"\s*:\s*')
_USUAL_RESULT = re.compile(r'\{"jsonrpc":"2\.0","id":(\d+|"[^"\\]*"),"result":')
_SPACE = r"[ \t\r\n]*"
_UNESCAPED = r'[^"\\\x00-\x1f]*'
_MEMBER_NAME = rf'("{_UNESCAPED}(?:\\.{_UNESCAPED})*"){_SPACE}:{_SPACE}'
_first_member = re.compile(rf"{_SPACE}\{{{_SPACE}(?:{_MEMBER_NAME}|\}})").match
_next_member = re.compile(rf"{_SPACE}(?:,{_SPACE}{_MEMBER_NAME}|\}})").match


class Members:
    """The members of the object that opens at `start`, and of the objects named in `within`.

    Raises ValueError if there is none.
    """

    def __init__(self, text: str, start: int = 0, within: tuple[str, ...] = ()) -> None:
        self.text = text
        self.values: dict[str, object] = {}
        self.spans: dict[str, tuple[int, int]] = {}
        self.inner: Members | None = None
        values, spans, wanted = self.values, self.spans, within[0] if within else None
        if not (step := _first_member(text, start)):
            raise ValueError("expected an object")
        self.start = step.start(1) if step[1] else step.end() - 1
        try:
            while quoted := step[1]:
                name, at = _scan(quoted, 0)[0] if "\\" in quoted else quoted[1:-1], step.end()
                if name == wanted and text[at] == "{":
                    self.inner = Members(text, at, within[1:])
                    values[name], end = self.inner.values, self.inner.end
                else:
                    values[name], end = _scan(text, at)
                spans[name] = at, end
                if not (step := _next_member(text, end)):
                    raise ValueError("expected a member, or the end of the object")
        except (IndexError, StopIteration, RecursionError) as error:
            raise ValueError(error) from None
        self.end: int = step.end()

    def raw(self, name: str) -> str:
        return self.text[slice(*self.spans[name])]

    def with_members(self, members: dict[str, str]) -> str:
        """The whole text, with these members of this object set to these pieces of JSON."""
        text, spans = self.text, self.spans
        if present := members.keys() & spans:
            for name in sorted(present, key=spans.__getitem__, reverse=True):
                start, end = spans[name]
                text = f"{text[:start]}{members[name]}{text[end:]}"
            members = {name: value for name, value in members.items() if name not in present}
        if not members:
            return text
        comma = "," if spans else ""
        return f"{text[: self.start]}{joined(members)[1:-1]}{comma}{text[self.start :]}"

    def with_values(self, values: dict[str, object]) -> str:
        """The whole text, with each member rewritten whose value is another object here."""
        changed = (name for name, value in values.items() if value is not self.values[name])
        return self.with_members({name: dumps(values[name]) for name in changed})

    def without(self, name: str) -> str:
        """The whole text, with this member of this object left out."""
        rest = joined({each: self.raw(each) for each in self.spans if each != name})
        return self.text[: self.text.rindex("{", 0, self.start)] + rest + self.text[self.end :]


def joined(members: dict[str, str]) -> str:
    """An object, from names and pieces of JSON."""
    return "{" + ",".join([f"{_quoted(name)}:{value}" for name, value in members.items()]) + "}"


def dumps(value: object) -> str:
    """The text of a value that `loads` or `Members` gave."""
    if isinstance(value, dict):
        return "{" + ",".join([f"{dumps(n)}:{dumps(item)}" for n, item in value.items()]) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(dumps, value))}]"
    if type(value) is not str:
        return value if isinstance(value, Digits) else json.dumps(value)
    is_escaped = value.isascii() or _SURROGATE.search(value)
    return _quoted(value) if is_escaped else json.encoder.encode_basestring(value)


def converted(value: "Any", convert: Callable[["Any", "Any"], object]) -> "Any":
    """With `convert(name or index, item)` for each item. The same object if none has changed."""
    if type(value) not in (dict, list):
        return value
    result = value
    for step, item in value.items() if type(value) is dict else enumerate(value):
        if (new := convert(step, item)) is not item:
            result = value.copy() if result is value else result
            result[step] = new
    return result


def heading(line: str) -> dict[str, object]:
    """The members of a JSON-RPC message, up to the point where its id or method is known.

    They may come in any order. A `result` or `error` that follows the id is not read, and is None.
    """
    if usual := _USUAL_RESULT.match(line):
        return {"jsonrpc": "2.0", "id": _scan(line, usual.start(1))[0], "result": None}
    found: dict[str, object] = {}
    at = 0
    while "method" not in found and (name := _NAME.match(line, at)):
        if name[1] in ("result", "error") and "id" in found:
            return found | {name[1]: None}
        found[name[1]], at = _decode(line, name.end())
    return found
