"""How a fraction or a large integer crosses the gateway, whose decisions hold neither (MG1-004).

An adapted tool's input schema has a declaration under `KEYWORD`. At the positions that it lists,
such a number is a decimal string. Anywhere else it is `{"$number": "0.5"}`, and an object of the
agent's that has this form gains a `$`. `connect` encodes. The adapter, the decision point and the
operator's views all use the one `decode`, so what is checked and shown is what the server gets.

A large integer that the agent wrote as a string is `{"$number": "\\"9007199254740993\\""}` at a
listed position. It is checked as a number and arrives as a string, since JavaScript would round it.
"""

import re
from collections.abc import Callable

from ecl_sidecar.wire.json_edit import Digits, converted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

KEYWORD = "x-ecl-sidecar-numbers"
FORM = "$number"

Positions = bool | dict[str, "Positions"] | list["Positions"]
"""Shaped like the arguments. True marks a decimal string, and a list's one item stands for all."""

_DECIMAL = re.compile(r"-?(?:0|[1-9][0-9]{0,308})(?:\.[0-9]{1,400})?(?:[eE][-+]?[0-9]{1,3})?")
_SMALL_INTEGER = re.compile(r"-?[0-9]{1,15}(?:\.0+)?")
_LIKE_FORM = re.compile(r"\$+number")
_QUOTED = re.compile(r'"(-?[1-9][0-9]{15,307})"')
_LARGEST_PLAIN = 2**53 - 1


class Quoted(str):
    """A large integer in a string, where the schema takes a number and no string."""


def declaration(positions: Positions) -> dict[str, object]:
    return {"version": 1, "decimalStrings": positions, "elsewhere": FORM}


def positions_of(tool: "Any") -> Positions | None:
    """What a tool's definition declares. None if the tool is not adapted."""
    for name in ("inputSchema", KEYWORD, "decimalStrings"):
        tool = tool.get(name) if isinstance(tool, dict) else None
    return tool if isinstance(tool, dict) else None


def without_declaration(tool: "Any") -> "Any":
    """The definition as its server wrote it."""
    if positions_of(tool) is None:
        return tool
    schema = {name: each for name, each in tool["inputSchema"].items() if name != KEYWORD}
    return tool | {"inputSchema": schema}


def is_decimal(text: object) -> bool:
    """Whether it is a string that holds a JSON number within the range of a double."""
    return type(text) is str and bool(_DECIMAL.fullmatch(text)) and float(text) * 0 == 0


def needs_encoding(value: object) -> bool:
    if type(value) is Digits:
        return not _SMALL_INTEGER.fullmatch(value)
    return type(value) is int and abs(value) > _LARGEST_PLAIN


def encode(arguments: "Any", positions: Positions) -> "Any":
    """Takes fractions as `Digits`. Returns the very same object if nothing needs encoding."""

    def one(value: "Any", at: Positions) -> "Any":
        if needs_encoding(value) and is_decimal(text := str(value)):
            return text if at is True else {FORM: text}
        if type(value) is Quoted and at is True:
            return {FORM: f'"{value}"'}
        if name := _form_name(value):
            return {f"${name}": one(value[name], _below(at, name))}
        return within(value, at)

    def within(value: "Any", at: Positions) -> "Any":
        return converted(value, lambda step, item: one(item, _below(at, step)))

    return within(arguments, positions)


def decode(
    arguments: "Any", positions: Positions, number: Callable[[str], object] | None = None
) -> "Any":
    """Undoes `encode`. What is in no form stays as is.

    `number` makes a value from the digits. Without it, each is as the server is to get it.
    """
    read = number or Digits

    def one(value: "Any", at: Positions) -> "Any":
        if at is True and is_decimal(value):
            return read(value)
        name = _form_name(value)
        if name == FORM and is_decimal(value[name]):
            return read(value[name])
        if name == FORM and at is True and (digits := _unquoted(value[name])):
            return number(digits) if number else digits
        if name and name != FORM:
            return {name[1:]: one(value[name], _below(at, name[1:]))}
        return within(value, at)

    def within(value: "Any", at: Positions) -> "Any":
        return converted(value, lambda step, item: one(item, _below(at, step)))

    return within(arguments, positions)


def in_params(
    params: "Any", positions: Positions | None, convert: Callable[["Any", Positions], "Any"]
) -> "Any":
    """The params of a tool call, with its arguments and answers encoded or decoded."""
    if positions is None:
        return params
    places: dict[object, Positions] = {"arguments": positions, "inputResponses": False}
    return converted(
        params, lambda name, value: convert(value, places[name]) if name in places else value
    )


def _unquoted(text: object) -> str | None:
    found = _QUOTED.fullmatch(text) if type(text) is str else None
    return found[1] if found and needs_encoding(int(found[1])) else None


def _form_name(value: object) -> str | None:
    if type(value) is dict and len(value) == 1 and _LIKE_FORM.fullmatch(name := next(iter(value))):
        return str(name)
    return None


def _below(at: Positions, step: str | int) -> Positions:
    if isinstance(step, str):
        return at.get(step, False) if isinstance(at, dict) else False
    return at[0] if at and isinstance(at, list) else False
