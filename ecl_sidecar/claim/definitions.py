"""When two definitions of a tool are the same. Many servers order a set anew in each process."""

import re
from typing import Any

from ecl_sidecar.ecl.canonical import canonical, parse

_SETS = ("required", "type", "enum")
_ALTERNATIVES = ("allOf", "anyOf", "oneOf")
_SUBSCHEMAS = {
    *_ALTERNATIVES,
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "contentSchema"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("not", "if", "then", "else"),
}
_DEPENDENCIES = ("dependentRequired", "dependencies")
_NAMED_SUBSCHEMAS = {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas"}
_POINTS_BY_PLACE = re.compile(r"/(all|any|one)Of/[0-9]")


def are_equivalent(one: str, other: str) -> bool:
    """Whether two definitions in RFC 8785 form differ at most in orders that have no meaning."""
    return one == other or (len(one) == len(other) and _normal_form(one) == _normal_form(other))


def _normal_form(definition: str) -> bytes:
    tool, movable = parse(definition.encode()), not _POINTS_BY_PLACE.search(definition)
    for name in tool.keys() & {"inputSchema", "outputSchema"}:
        _sort_sets(tool[name], movable)
    return canonical(tool)


def _sort_sets(schema: Any, movable: bool) -> None:
    """Follows only a schema's own keywords, since the order in a `const` or an example counts.

    `movable` is false if a `$ref` names one of a list of alternatives by its place.
    """
    for each in schema if isinstance(schema, list) else ():
        _sort_sets(each, movable)
    if not isinstance(schema, dict):
        return
    has_labels = any("enum" in name.lower() for name in schema.keys() - {"enum"})  # `enumNames`
    unordered = {*_SETS, *(_ALTERNATIVES if movable else ())} - ({"enum"} if has_labels else set())
    if schema.get("uniqueItems") is True:
        unordered.add("default")
    for name, value in schema.items():
        members = list(value.values()) if isinstance(value, dict) else []
        if name in _SUBSCHEMAS:
            _sort_sets(value, movable)
        elif name in _NAMED_SUBSCHEMAS or name in _DEPENDENCIES:
            _sort_sets(members, movable)
        for each in members if name in _DEPENDENCIES else [value] if name in unordered else ():
            if isinstance(each, list):
                each.sort(key=canonical)
