"""Editing a JSON object as text, so that every digit and member its sender wrote stays as it is."""

import json
import re

_decode = json.JSONDecoder(parse_float=str).raw_decode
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

    def without(self, name: str) -> str:
        """The whole text, with this member of this object left out."""
        rest = joined({each: self.raw(each) for each in self.spans if each != name})
        return self.text[: self.text.rindex("{", 0, self.start)] + rest + self.text[self.end :]


def joined(members: dict[str, str]) -> str:
    """An object, from names and pieces of JSON."""
    return "{" + ",".join([f"{_quoted(name)}:{value}" for name, value in members.items()]) + "}"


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
