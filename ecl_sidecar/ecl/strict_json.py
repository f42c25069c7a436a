"""Strict JSON, with its findings in the order of IE1-037."""

import contextlib
import json
import re
from typing import Any

import jiter
import orjson

from ecl_sidecar.ecl.canonical import MAX_SAFE_INTEGER, canonical, has_noncharacter, read_json
from ecl_sidecar.ecl.findings import LIMIT_EXCEEDED, Invalid, rule

SYNTAX = rule("json-strict-syntax", 5)
DUPLICATE_MEMBERS = rule("json-no-duplicate-members", 10)
RESTRICTED_NUMBERS = rule("json-restricted-numbers", 20)

# A record holds up to six MCP messages or parts of them, each within the gateway's own limits.
MAX_BYTES = 200 * 2**20
MAX_VALUES = 8_000_000
MAX_DEPTH = 200  # The limit built into jiter.
_SYNTAX_CHECKED_TO_DEPTH = 10_000
_SHORT = 65_536

_MAYBE_NEGATIVE_ZERO = re.compile(rb"-0(?:[\s,\]}]|\Z)")
_TOKEN = (
    r'[ \t\r\n]*(?:(?P<mark>[][{}:,])|(?P<string>")|(?P<word>true|false|null)|(?P<end>\Z)'
    r"|(?P<number>-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?))"
)


def parse_strict(data: bytes, max_bytes: int = MAX_BYTES, max_values: int = MAX_VALUES) -> Any:
    """The value of a strict JSON text. Raises `Invalid` for the first check that fails."""
    if len(data) > max_bytes:
        raise Invalid(LIMIT_EXCEEDED, f"The input is larger than {max_bytes:,} bytes.")
    # Values are counted before any is built (IE1-029). Each but the last takes two bytes or more.
    if len(data) < 2 * max_values or count_values(data) <= max_values:
        try:
            value = read_json(data)
            # orjson refuses to write exactly the numbers that the profile excludes, but for -0.
            written = orjson.dumps(value, option=orjson.OPT_STRICT_INTEGER)
        except (ValueError, orjson.JSONEncodeError):
            pass
        else:
            prohibited = not written.isascii() and has_noncharacter(written)
            if not prohibited and (written == data or not _has_negative_zero(data)):
                return value
    raise _FaultFinder(max_values).of(data)


def parse_canonical(data: bytes, max_values: int = MAX_VALUES) -> Any:
    """The value of a strict JSON text in its RFC 8785 form, or None if it is in another form."""
    # Short ASCII text that is written back unchanged needs none of the slower checks.
    if len(data) < min(2 * max_values, _SHORT) and data.isascii():
        with contextlib.suppress(ValueError, orjson.JSONEncodeError):
            value = jiter.from_json(data, cache_mode="keys", float_mode="lossless-float")
            if orjson.dumps(value, option=orjson.OPT_SORT_KEYS | orjson.OPT_STRICT_INTEGER) == data:
                return value
    value = parse_strict(data, max_values=max_values)
    return value if canonical(value) == data else None


def count_values(data: bytes) -> int:
    """The number of values in a JSON text, without parsing it."""
    outline = _without_strings(data).translate(None, b" \t\r\n")
    containers = outline.count(b"[") + outline.count(b"{")
    return 1 + outline.count(b",") + containers - outline.count(b"[]") - outline.count(b"{}")


def _without_strings(data: bytes) -> bytes:
    return re.sub(rb'"[^"]*"', b"s", data.replace(b"\\\\", b"").replace(b'\\"', b""))


def _has_negative_zero(data: bytes) -> bool:
    return bool(_MAYBE_NEGATIVE_ZERO.search(data)) and b"-0" in _without_strings(data)


class _FaultFinder:
    """Reads a refused text to its end, building nothing, to find which check it fails first."""

    def __init__(self, max_values: int) -> None:
        self._max_values = max_values
        self._values = self._depth = 0
        self._bad_character = self._repeated_name = False

    def of(self, data: bytes) -> Invalid:
        try:
            self._read(data.decode())
        except ValueError:
            return Invalid(SYNTAX, "The input is not one JSON value in UTF-8.")
        if self._depth > MAX_DEPTH:
            return Invalid(LIMIT_EXCEEDED, f"The input nests deeper than {MAX_DEPTH} levels.")
        if self._values > self._max_values:
            return Invalid(LIMIT_EXCEEDED, f"The input has more than {self._max_values:,} values.")
        if self._bad_character:
            return Invalid(SYNTAX, "A string holds a noncharacter or half of a surrogate pair.")
        if self._repeated_name:
            return Invalid(DUPLICATE_MEMBERS, "An object repeats a member name.")
        return Invalid(
            RESTRICTED_NUMBERS,
            f"A number is not a plainly written integer within ±{MAX_SAFE_INTEGER}.",
        )

    def _read(self, text: str) -> None:
        next_token, read_string = re.compile(_TOKEN).match, json.JSONDecoder().raw_decode
        enclosing: list[set[str] | None] = []  # An object's names so far, or None for an array.
        position, expected, may_close = 0, "value", False
        while self._depth <= _SYNTAX_CHECKED_TO_DEPTH:
            token = next_token(text, position)
            if token is None:
                raise ValueError(position)
            position, mark, string = token.end(), token["mark"], None
            if token["string"]:
                string, position = read_string(text, position - 1)
                self._note_characters(string)
            if token.lastgroup == "end":
                if enclosing or expected != ",":
                    raise ValueError(position)
                return
            names = enclosing[-1] if enclosing else None
            if may_close and enclosing and mark == ("]" if names is None else "}"):
                enclosing.pop()
                expected = ","
            elif expected == "value" and mark in (None, "[", "{"):
                self._values += 1
                self._depth = max(self._depth, len(enclosing))
                if mark:
                    enclosing.append(set() if mark == "{" else None)
                expected = {None: ",", "[": "value", "{": "name"}[mark]
            elif expected == "name" and string is not None and names is not None:
                self._repeated_name |= string in names
                if self._values <= self._max_values:
                    names.add(string)
                expected = ":"
            elif expected == mark and enclosing:
                expected = "name" if mark == "," and names is not None else "value"
            else:
                raise ValueError(position)
            may_close = expected == "," or mark in ("[", "{")

    def _note_characters(self, string: str) -> None:
        try:
            self._bad_character |= has_noncharacter(string.encode())
        except UnicodeEncodeError:
            self._bad_character = True
