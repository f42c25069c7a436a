"""The arguments of an adapted tool as its server will read them: with numbers, by their value."""

import itertools
from collections.abc import Callable
from decimal import Context, Decimal
from typing import Any

from ecl_sidecar.ecl.canonical import Json, OverLimit, read_number, verbatim
from ecl_sidecar.wire import numbers
from ecl_sidecar.wire.json_edit import Digits
from ecl_sidecar.wire.numbers import Positions

_EXACT = Context(prec=1000)  # more digits than an encoded number can have
_INTEGER_DIGITS = 20
MAX_ENCODED = 100_000
"""In one call. Checking each takes time in which the launcher serves no other."""
TOO_MANY = f"they may hold at most {MAX_ENCODED:,} fractions and large integers"


def readings(arguments: Json, positions: Positions | None) -> list[Json]:
    """Each must pass every check. Raises `OverLimit`.

    The first is exact. Most parsers round a number that has a point or an exponent to a double,
    which makes 5 of 4.99999999999999999. If that changes a value, there is a second reading.
    """
    if positions is None:
        return [arguments]
    rounded: dict[str, Any] = {}

    def exact(digits: str) -> Any:
        value = by_value(digits)
        if not digits.lstrip("-").isdigit():
            double = float(digits)
            nearest = Decimal(double if double.is_integer() else repr(double))
            if nearest != Decimal(digits):
                rounded[digits] = by_value(str(nearest))
        return value

    first = numbers.decode(arguments, positions, _limited(exact))
    if not rounded:
        return [first]
    second = numbers.decode(arguments, positions, lambda text: rounded.get(text, by_value(text)))
    return [first, second]


def _limited(read: Callable[[str], object]) -> Callable[[str], object]:
    count = itertools.count(1)

    def limited(digits: str) -> object:
        if next(count) > MAX_ENCODED:
            raise OverLimit(TOO_MANY)
        return read(digits)

    return limited


def by_value(digits: str) -> Any:
    """The same for every spelling of a number. An integer of up to 64 bits is an `int`."""
    value = _EXACT.normalize(Decimal(digits))
    if value.adjusted() < _INTEGER_DIGITS and value == int(value):
        return int(value)
    return read_number(str(value))


def in_one_spelling(params: Json, positions: Positions | None) -> Json:
    """The params of a call, encoded alike however their numbers were spelt."""

    def number(digits: str) -> object:
        value = by_value(digits)
        return value if type(value) is int else Digits(verbatim(value).decode())

    def respelt(value: Any, at: Positions) -> Any:
        return numbers.encode(numbers.decode(value, at, _limited(number)), at)

    try:
        result: Json = numbers.in_params(params, positions, respelt)
    except OverLimit:  # the decision denies such arguments
        return params
    return result
