"""Finds where a tool's input schema takes fractions and large integers.

The result is a part of the reviewed definition, so a change here makes tools wait for a review.
"""

from typing import Any

from ecl_sidecar.wire import numbers
from ecl_sidecar.wire.numbers import Positions
from ecl_sidecar.wire.schema_types import NUMERIC, Path, SchemaTypes, branches, listed_values

_COMBINED = ("allOf", "anyOf", "oneOf")
_DEEPEST = 8

Schema = dict[str, Any]


def decimal_positions(schema: Schema, budget: int) -> Positions | None:
    """Where it takes a number and no string. None if the tool needs no adapting.

    Positions that recur, or that `budget` steps do not reach, are left to the general form.
    """
    types = SchemaTypes(schema, budget)
    if numbers.KEYWORD not in schema and not _takes_such_numbers(types):
        return None
    found = _positions(types, [schema], (), frozenset())
    return found if isinstance(found, dict) else {}


def _positions(
    types: SchemaTypes, nodes: list[Any], path: Path, outer: frozenset[int]
) -> Positions:
    accepted = types.at(path)
    if accepted & NUMERIC and "string" not in accepted:
        return True
    if len(path) == _DEEPEST or types.budget < 0:
        return False
    forms = _forms(types, nodes, outer)
    outer |= {id(each) for each in forms if each.keys() & {"properties", "items"}}
    members: dict[str, list[Any]] = {}
    for form in forms:
        for name, member in _mapping(form, "properties").items():
            members.setdefault(name, []).append(member)
    found = {n: _positions(types, members[n], (*path, n), outer) for n in sorted(members)}
    if any(found.values()):
        return {name: each for name, each in found.items() if each}
    items = [form["items"] for form in forms if "items" in form]
    if not items or any(branches(form, "prefixItems", "items") for form in forms):
        return False
    each = _positions(types, items, (*path, 0), outer)
    return each and [each]


def _forms(types: SchemaTypes, nodes: list[Any], outer: frozenset[int]) -> list[Schema]:
    """The schemas, and those that they refer to or combine."""
    found: dict[int, Schema] = {}
    waiting = list(nodes)
    while waiting:
        types.budget -= 1
        node = waiting.pop()
        if isinstance(node, dict) and id(node) not in found and id(node) not in outer:
            found[id(node)] = node
            waiting += [types.target(node), *branches(node, *_COMBINED)]
    return list(found.values())


def _mapping(node: Schema, keyword: str) -> Schema:
    return node[keyword] if isinstance(node.get(keyword), dict) else {}


def _takes_such_numbers(types: SchemaTypes) -> bool:
    """In a part that it describes, or leaves free. Members that it does not mention are ignored."""
    waiting, seen = [types.root], set()
    while waiting:
        node = waiting.pop()
        if node is False or id(node) in seen:
            continue
        if not isinstance(node, dict):
            return True
        seen.add(id(node))
        if "$ref" in node:
            waiting.append(types.target(node))
        elif values := listed_values(node):
            if numbers.encode(values, False) is not values:
                return True
        elif _takes_one_itself(node, accepted := types.of(node)):
            return True
        else:
            waiting += _parts(node, accepted, node is types.root)
    return False


def _takes_one_itself(node: Schema, accepted: frozenset[str]) -> bool:
    if branches(node, *_COMBINED) and "type" not in node:  # its branches tell
        return False
    bounds = (
        node.get(name, node.get(f"exclusive{name.title()}")) for name in ("minimum", "maximum")
    )
    is_small = all(each is not None and not numbers.needs_encoding(each) for each in bounds)
    return "number" in accepted or ("integer" in accepted and not is_small)


def _parts(node: Schema, accepted: frozenset[str], is_root: bool) -> list[Any]:
    """The schemas within it. True stands for a part that it leaves free."""
    parts = branches(node, *_COMBINED)
    is_alone = not parts
    if "object" in accepted:
        members = [*_mapping(node, "properties").values()]
        members += _mapping(node, "patternProperties").values()
        takes_nothing = is_root and "properties" in node
        is_free = is_alone and not (members or takes_nothing)
        parts += [*members, node.get("additionalProperties", is_free)]
    if "array" in accepted:
        parts += [*branches(node, "prefixItems"), node.get("items", is_alone)]
    return parts
