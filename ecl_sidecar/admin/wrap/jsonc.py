"""JSON with comments and trailing commas: reading it, and changing members in place."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

# An unclosed string or comment takes the rest of the text, which keeps the search linear.
_STRING = r'"(?:[^"\\]++|\\.)*+"?'
COMMENT = re.compile(rf"(?:[^\"/]++|{_STRING})++|(//[^\r\n]*|/\*.*?(?:\*/|\Z))", re.DOTALL)
_LAST_COMMA = re.compile(rf"{_STRING}|(,)(?=\s*+[]}}])", re.DOTALL)
_BETWEEN = re.compile(r"[\s,:]*")
_DECODER = json.JSONDecoder()


class _Member(NamedTuple):
    name: str
    start: int
    value: int
    end: int


def _blank(match: re.Match[str]) -> str:
    return re.sub(r"[^\n]", " ", match[1]) if match[1] else match[0]


def _without_comments(text: str) -> str:
    """Every character keeps its position."""
    return COMMENT.sub(_blank, text)


def loads(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        plain = _LAST_COMMA.sub(_blank, _without_comments(text))
        return json.loads(plain) if plain.strip() else {}


def _members(plain: str, opening: int) -> Iterator[_Member]:
    def skip(position: int) -> int:
        return _BETWEEN.match(plain, position).end()  # type: ignore[union-attr]

    start = skip(opening + 1)
    while plain[start] != "}":
        name, after = _DECODER.raw_decode(plain, start)
        end = _DECODER.raw_decode(plain, value := skip(after))[1]
        yield _Member(name, start, value, end)
        start = skip(end)


def edited(text: str, key: Sequence[str], drop: Collection[str], put: Mapping[str, Any]) -> str:
    """In the object at `key`, `put` takes the place of the members in `drop`, which has one."""
    bare = _without_comments(text)
    plain = _LAST_COMMA.sub(_blank, bare)
    start = end = plain.index("{")
    for name in key:
        found = [each for each in _members(plain, start) if each.name == name]
        if len(found) > 1:
            raise ValueError(f"the key {name} is there twice")
        start, end = found[0].value, found[0].end
    members = list(_members(plain, start))
    first, *rest = (each for each in members if each.name in drop)
    before = text[text.rfind("\n", 0, first.start) + 1 : first.start]
    gap = " " if before.strip() else ("\r\n" if "\r\n" in text else "\n") + before
    written = (f'"{name}": {json.dumps(value, ensure_ascii=False)}' for name, value in put.items())
    cuts = [(first.start, first.end, f",{gap}".join(written))]
    for member in rest:
        begin = len(text[: member.start].rstrip())
        after_comment = text[first.start : begin] != bare[first.start : begin]
        if after_comment and text[member.end : end].lstrip(" \t,")[0] not in "\r\n":
            begin = member.start  # what follows must not move up into a line comment
        # The last member has no comma of its own, so that of the last one to stay goes.
        last = [each for each in members if each not in rest][-1]
        comma = bare.find(",", member.end, end)
        comma = bare.index(",", last.end) if comma < 0 else comma
        cuts += [(begin, member.end, ""), (comma, comma + 1, "")]
    for begin, finish, replacement in sorted(cuts, reverse=True):
        text = text[:begin] + replacement + text[finish:]
    return text
