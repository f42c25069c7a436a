"""Makes rules hold for the numbers that Cedar's `Long` cannot: fractions and very large integers.

In the context, such a number is a stand-in that equals only itself. Before a rule is evaluated,
each sum, product and comparison that involves one is worked out exactly and replaced by its
result. Any other use of a stand-in is an error, which denies the call.
"""

import hashlib
import operator
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from ipaddress import IPv6Address
from typing import Any

from ecl_sidecar.decision.cedar.parser import context_path
from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.wire import rpc

OPERATIONS: dict[str, Callable[..., Fraction | bool]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "neg": operator.neg,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


def cedar_number(number: int | Decimal | Fraction) -> int | Json:
    """A `Long`, or a stand-in. That is an address, the one type that no operator takes."""
    value = Fraction(number)
    if _is_long(value):
        return value.numerator
    digest = hashlib.sha256(b"%x/%x" % (value.numerator, value.denominator)).digest()
    return {"__extn": {"fn": "ip", "arg": IPv6Address(digest[:16]).exploded}}


def worked_out(policies: Json, context: Json) -> Json:
    """Policies in Cedar's JSON form, for this context with its numbers as they are."""
    result: Json = _rewritten(policies, context)[0]
    return result


def _is_long(value: Fraction) -> bool:
    return value.denominator == 1 and -(2**63) <= value < 2**63


def _rewritten(node: Any, context: Json) -> tuple[Any, Fraction | None]:
    """The new node, and the number that it stands for, if that is known."""
    if isinstance(node, list):
        return [_rewritten(each, context)[0] for each in node], None
    if not isinstance(node, dict):
        return node, None
    name, inner = next(iter(node.items())) if len(node) == 1 else ("", None)
    path = context_path(node) if name == "." else None
    if name == "Value" or path:
        value = rpc.member(context, *path) if path else inner
        if isinstance(value, int | Decimal) and not isinstance(value, bool):
            return node, Fraction(value)
    if name in OPERATIONS and isinstance(inner, dict) and inner.keys() & {"left", "arg"}:
        sides = {side: _rewritten(inner[side], context) for side in sorted(inner)}
        known = [number for _, number in sides.values() if number is not None]
        node = {name: {side: each for side, (each, _) in sides.items()}}
        if len(known) < len(sides):
            return node, None
        result = OPERATIONS[name](*known)
        if all(map(_is_long, known)):  # Cedar does it, and fails on an overflow
            return node, result if isinstance(result, Fraction) and _is_long(result) else None
        if isinstance(result, bool):
            return {"Value": result}, None
        return {"Value": cedar_number(result)}, result
    return {key: _rewritten(each, context)[0] for key, each in node.items()}, None
