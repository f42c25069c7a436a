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
_SURROGATE = re.compile("[\ud800-\udfff]")
_quoted = json.encoder.encode_basestring_ascii
_NAME = re.compile(r'\s*[{,]\s*"((?:[^"\\]|\\.)*)"\s*:\s*')
_SPACE = " \t\r\n"


class Members:
    """The members of the object that opens at `start`, and of the objects named in `within`.

    Raises ValueError if there is none.
    """

    def __init__(self, text: str, start: int = 0, within: tuple[str, ...] = ()) -> None:
        self.text = text
        self.values: dict[str, object] = {}
        self.spans: dict[str, tuple[int, int]] = {}
        self.inner: Members | None = None
        try:
            self.start = at = self._past(start, "{")
            while text[at] != "}":
                name, at = _decode(text, self._past(at, ",") if self.spans else at)
                at = self._past(at, ":")
                if within and name == within[0] and text[at] == "{":
                    self.inner = Members(text, at, within[1:])
                    self.values[name], end = self.inner.values, self.inner.end
                else:
                    self.values[name], end = _decode(text, at)
                self.spans[name] = at, end
                at = self._skip(end)
        except (IndexError, TypeError, RecursionError) as error:
            raise ValueError(error) from None
        self.end: int = at + 1

    def _skip(self, at: int) -> int:
        while self.text[at] in _SPACE:
            at += 1
        return at

    def _past(self, at: int, mark: str) -> int:
        text = self.text
        if text[at] != mark and text[at := self._skip(at)] != mark:
            raise ValueError(f"expected {mark}")
        return self._skip(at + 1) if text[at + 1] in _SPACE else at + 1

    def raw(self, name: str) -> str:
        return self.text[slice(*self.spans[name])]

    def with_members(self, members: dict[str, str]) -> str:
        """The whole text, with these members of this object set to these pieces of JSON."""
        text = self.text
        for name in sorted(members.keys() & self.spans, key=self.spans.__getitem__, reverse=True):
            start, end = self.spans[name]
            text = text[:start] + members[name] + text[end:]
        added = joined({name: value for name, value in members.items() if name not in self.spans})
        comma = "," if added != "{}" and self.spans else ""
        return text[: self.start] + added[1:-1] + comma + text[self.start :]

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
    found: dict[str, object] = {}
    at = 0
    while "method" not in found and (name := _NAME.match(line, at)):
        if name[1] in ("result", "error") and "id" in found:
            return found | {name[1]: None}
        found[name[1]], at = _decode(line, name.end())
    return found
