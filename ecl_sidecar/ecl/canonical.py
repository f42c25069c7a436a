"""Reading JSON without losing a digit, and writing its RFC 8785 form.

A number with a fraction or an exponent is read as a `LosslessFloat`, never as a `float`, so the
text as written is still there when MG1-004 asks whether RFC 8785 represents it exactly.

Each JSON library in this project has one purpose:

- jiter parses untrusted text. It is the fast parser that reports a repeated member and keeps the
  text of a number.
- msgspec turns parsed values into typed models, and writes models. A model holds only restricted
  JSON (IE1-001), so with sorted members that is RFC 8785, but for names beyond U+FFFF.
- orjson writes opaque MCP content, since it refuses the integers that RFC 8785 would round. It
  also reads back the files that we wrote.
- rfc8785 writes the rare number that needs an exponent, and is the reference in tests.
- json names the fault in text that jiter refused, and serves `connect`, which imports no package.
"""

import base64
import json
import math
import re
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from functools import partial
from typing import Any, NamedTuple

import jiter
import msgspec
import orjson
import rfc8785

Json = dict[str, Any]

MAX_SAFE_INTEGER = 2**53 - 1
MAX_DEPTH = 128
MAX_VALUES = 1_000_000

read_json = partial(
    jiter.from_json,
    allow_inf_nan=False,
    cache_mode="keys",
    catch_duplicate_keys=True,
    float_mode="lossless-float",
)
"""Raises ValueError, and applies no limit but a depth of 200."""

_SHORT_BYTES = 16_384
"""Up to here, counting brackets is the quicker way to see that a text is within the limits."""
_SORTED = orjson.OPT_SORT_KEYS | orjson.OPT_STRICT_INTEGER
_NONCHARACTER = re.compile(
    rb"\xef\xb7[\x90-\xaf]|\xef\xbf[\xbe\xbf]|[\xf0-\xf4][\x8f\x9f\xaf\xbf]\xbf[\xbe\xbf]"
)


class Unreadable(ValueError):
    """The text is not JSON, or holds a number beyond the range of a double."""


class Ambiguous(Unreadable):
    """JSON that parsers read in different ways: a repeated member or a lone surrogate."""


class OverLimit(Unreadable):
    """JSON past a declared limit."""


def parse(text: bytes, max_depth: int = MAX_DEPTH, max_values: int = MAX_VALUES) -> Any:
    """The value of one JSON text. Raises `Unreadable`."""
    try:
        value = read_json(text)
    except ValueError as error:
        raise _diagnose(text, str(error), max_depth) from None
    is_short = len(text) <= min(_SHORT_BYTES, 2 * max_values)
    if not (is_short and text.count(b"{") + text.count(b"[") <= max_depth):
        _check_limits(value, max_depth, max_values)
    return value


def read_number(digits: str) -> Any:
    """As `parse` reads a number."""
    return parse(digits.encode())


def _diagnose(text: bytes, problem: str, max_depth: int) -> Unreadable:
    too_deep = OverLimit(f"it nests deeper than {max_depth} levels")
    if problem.startswith("recursion limit"):
        return too_deep
    try:
        json.loads(text.decode(), parse_int=len, parse_float=len, parse_constant=int)
    except RecursionError:
        return too_deep
    except ValueError:
        return Unreadable(f"it is not JSON in UTF-8 ({problem[:200]})")
    if problem.startswith("Detected duplicate"):
        return Ambiguous("an object in it repeats a member name")
    if problem.startswith("number out of range"):
        return Ambiguous("a number in it has thousands of digits")
    return Ambiguous("a string in it holds half of a surrogate pair")


def _check_limits(value: Any, max_depth: int, max_values: int) -> None:
    level, count = [value], 1
    for _ in range(max_depth + 1):
        below: list[Any] = []
        for item in level:
            if type(item) is dict:
                below += item.values()
            elif type(item) is list:
                below += item
        count += len(below)
        if count > max_values:
            raise OverLimit(f"it holds more than {max_values:,} values")
        if not below:
            return
        level = below
    raise OverLimit(f"it nests deeper than {max_depth} levels")


class Content(NamedTuple):
    """A JSON value with its RFC 8785 form."""

    value: Any
    canonical: bytes
    restricted: bool
    """Whether that form lies within the restricted profile (IE1-001)."""
    exact: bool
    """Whether that form keeps the exact value of every number (MG1-004)."""

    def held(self) -> Any:
        """As an exchange record holds it (MG1-012), ready for `verbatim`."""
        if self.restricted:
            return orjson.Fragment(self.canonical)
        return {"rfc8785": base64.b64encode(self.canonical).decode()}


class _NumberWriter:
    """Writes the numbers that orjson would not write as RFC 8785 does, and notes what they were."""

    whole = exact = True
    limit, count = math.inf, 0

    def __call__(self, number: Any) -> orjson.Fragment:
        if isinstance(number, msgspec.Struct):
            return orjson.Fragment(canonical(number))
        self.count += 1
        if self.count > self.limit:
            raise OverLimit(
                f"it holds more than {self.limit:,} numbers that are not plain integers"
            )
        return orjson.Fragment(self.form(number))

    def form(self, number: Any) -> bytes:
        written = _digits(number)
        nearest = float(written)
        if math.isinf(nearest):
            raise Unreadable("a number in it is beyond the range of a double")
        # Python and ECMAScript choose the same digits, and differ only in when to use an exponent.
        form = repr(nearest).removesuffix(".0").encode() if nearest else b"0"
        if b"e" in form:
            form = rfc8785.dumps(nearest)
        safe = abs(nearest) <= MAX_SAFE_INTEGER
        self.whole = self.whole and safe and nearest.is_integer()
        self.exact = self.exact and safe and (form == written or _same_value(form, written))
        return form


def _digits(number: Any) -> bytes:
    if isinstance(number, jiter.LosslessFloat):
        return bytes(number)
    if isinstance(number, int):
        return b"%d" % number
    raise TypeError(f"{type(number).__name__} is not a JSON value")


def _same_value(one: bytes, other: bytes) -> bool:
    try:
        return Decimal(one.decode()) == Decimal(other.decode())
    except InvalidOperation:
        return False


def _rebuilt(value: Any, number: Callable[[Any], orjson.Fragment], sort: bool) -> Any:
    """A copy for orjson, with unsafe integers written out and names in UTF-16 order."""
    if isinstance(value, dict):
        names = sorted(value, key=lambda name: name.encode("utf-16-be")) if sort else value
        return {name: _rebuilt(value[name], number, sort) for name in names}
    if isinstance(value, list):
        return [_rebuilt(item, number, sort) for item in value]
    unsafe = type(value) is int and abs(value) > MAX_SAFE_INTEGER
    return number(value) if unsafe or isinstance(value, jiter.LosslessFloat) else value


def _order_may_differ(text: bytes) -> bool:
    """UTF-8 and UTF-16 order differ only between U+E000..U+FFFF and the planes above."""
    return (0xEE in text or 0xEF in text) and any(lead in text for lead in range(0xF0, 0xF5))


def content(value: Any, max_rewritten: float = math.inf) -> Content:
    """Raises `Unreadable` for a value with no RFC 8785 form, or too many numbers to rewrite."""
    numbers = _NumberWriter()
    numbers.limit = max_rewritten
    try:
        text = orjson.dumps(value, default=numbers, option=_SORTED)
    except orjson.JSONEncodeError:
        text = b""
    if text and text.isascii():
        return Content(value, text, numbers.whole, numbers.exact)
    if not text or _order_may_differ(text):
        numbers.count = 0
        text = orjson.dumps(_rebuilt(value, numbers, sort=True), default=numbers)
    return Content(value, text, numbers.whole and not has_noncharacter(text), numbers.exact)


def canonical(value: Any) -> bytes:
    """The RFC 8785 form of a JSON value or a model."""
    if isinstance(value, msgspec.Struct):
        text = _encode_sorted(value)
        if text.isascii() or not _order_may_differ(text):
            return text
        value = read_json(text)
    return content(value).canonical


def _raw_number(number: Any) -> msgspec.Raw:
    return msgspec.Raw(_NumberWriter().form(number))


_encode_sorted = msgspec.json.Encoder(enc_hook=_raw_number, order="sorted").encode
_encode_as_given = msgspec.json.Encoder(enc_hook=lambda number: msgspec.Raw(_digits(number))).encode


def has_noncharacter(text: bytes) -> bool:
    """Whether UTF-8 text holds a code point that IE1-002 prohibits."""
    suspect = b"\xef\xb7" in text or b"\xbf\xbe" in text or b"\xbf\xbf" in text
    return suspect and _NONCHARACTER.search(text) is not None


def _as_written(value: Any) -> orjson.Fragment:
    is_model = isinstance(value, msgspec.Struct)
    return orjson.Fragment(_encode_as_given(value) if is_model else _digits(value))


def verbatim(value: Any) -> bytes:
    """One line of JSON that keeps the order of members and the digits of numbers."""
    try:
        return orjson.dumps(value, default=_as_written)
    except orjson.JSONEncodeError:
        return orjson.dumps(_rebuilt(value, _as_written, sort=False), default=_as_written)
