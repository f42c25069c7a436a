"""Converts a tool call by the tool's reviewed definition, before the gateway decides on it."""

import re
from collections.abc import Callable

from ecl_sidecar.relay.pending import get
from ecl_sidecar.wire import numbers
from ecl_sidecar.wire.json_edit import Digits, Members, converted, dumps, loads

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ecl_sidecar.wire.schema_types import Path, Types

    Holders = tuple[object, ...]

_OPENINGS = (*"-0123456789[{", "true", "false", "null")
_NOT_QUITE_JSON = re.compile(r"True|TRUE|False|FALSE|\+[0-9][0-9.]*|[-+]?\.[0-9]+")
_TYPES = {int: "integer", Digits: "number", bool: "boolean", dict: "object", list: "array"}


class Conversions:
    """The tools that the gateway lists, and what their calls need."""

    def __init__(self) -> None:
        self.tools: dict[object, object] | None = None
        """None until they have been listed, and again when they may have changed."""
        self._asked_for_all = False
        """A client's own listing may leave out the tools of an app's page."""

    def learn(self, answer: str) -> str:
        """Reads an answer to `tools/list`. Returns it with the servers' own definitions."""
        message = loads(answer)
        tools = get(message, "result", "tools") or []
        if self.tools is None:
            self.tools, self._asked_for_all = {}, False
        self.tools |= {tool["name"]: tool for tool in tools}
        if numbers.KEYWORD not in answer:
            return answer
        message["result"]["tools"] = list(map(numbers.without_declaration, tools))
        return dumps(message) + "\n"

    def must_list(self, params: Members, may_be_retried: bool) -> bool:
        """Whether the tool is unknown, and some definition could call for a change."""
        if self.tools is not None and (self._asked_for_all or self._tool(params) is not None):
            return False
        needed = may_be_retried or _convert(params.values, {}, lambda *_: None) is not params.values
        if needed:
            self.tools, self._asked_for_all = self.tools or {}, True
        return needed

    def call(self, params: Members) -> str | None:
        """The converted line, or None if the call needs no change."""
        if (tool := self._tool(params)) is None:
            return None

        def types_at(path: "Path", holders: "Holders") -> "Types":
            from ecl_sidecar.wire.schema_types import SchemaTypes  # slow, and seldom needed

            return SchemaTypes(get(tool, "inputSchema"), holders=holders).at(path)

        return _line(params, _convert(params.values, numbers.positions_of(tool), types_at))

    def encodes_numbers(self, params: Members) -> bool:
        return numbers.positions_of(self._tool(params)) is not None

    def _tool(self, params: Members) -> object:
        name = params.values.get("name")
        return self.tools.get(name) if self.tools and isinstance(name, str) else None


def encoded_answers(text: str) -> str:
    """For the `inputResponses` of a retry that `connect` makes itself."""
    answers = Members(text)
    try:
        return answers.with_values(numbers.encode(answers.values, False))
    except RecursionError:
        return text


def _convert(
    params: "Any",
    positions: numbers.Positions | None,
    types_at: Callable[["Path", "Holders"], "Types | None"],
) -> "Any":
    """`types_at` gives None where the wanted type could be any but a string."""

    def coerced(value: "Any", path: "Path", holders: "Holders") -> "Any":
        if type(value) is str and (value.startswith(_OPENINGS) or _NOT_QUITE_JSON.fullmatch(value)):
            value = _as_wanted(value, types_at(path, holders))
        return converted(value, lambda step, item: coerced(item, (*path, step), (*holders, value)))

    try:
        if (arguments := coerced(params.get("arguments"), (), ())) is not params.get("arguments"):
            params = params | {"arguments": arguments}
        return numbers.in_params(params, positions, numbers.encode)
    except RecursionError:  # far past the gateway's limit, as it will say
        return params


def _as_wanted(text: str, wanted: "Types | None") -> object:
    """The value that a string spells, if its type is wanted and no string is."""
    if wanted is not None and "string" in wanted:
        return text
    try:
        value = loads(spelling := _as_json(text))
    except ValueError:
        return text
    is_whole = type(value) is Digits and not numbers.needs_encoding(value)
    kind = "null" if value is None else "integer" if is_whole else _TYPES.get(type(value))
    if wanted is not None and kind not in wanted:
        return text
    is_large = type(value) is int and numbers.needs_encoding(value)
    return numbers.Quoted(spelling.strip()) if is_large else value


def _as_json(text: str) -> str:
    """`True`, `+7` and `.5` as JSON spells them."""
    if not _NOT_QUITE_JSON.fullmatch(text):
        return text
    return re.sub(r"^(-?)\.", r"\g<1>0.", text.lower().removeprefix("+"))


def _line(params: Members, values: "Any") -> str | None:
    try:
        return None if values is params.values else params.with_values(values)
    except RecursionError:
        return None
