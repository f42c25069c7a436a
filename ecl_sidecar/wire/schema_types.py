"""Which JSON types a schema may accept at a position. In doubt, the answer is that it may.

`connect` and the adapter choose conversions by this. No decision rests on it.
"""

import math
from typing import Any

from ecl_sidecar.wire.json_pointer import resolve_fragment

Types = frozenset[str]
Path = tuple[str | int, ...]

ANY = Types({"string", "integer", "number", "boolean", "object", "array", "null"})
"""Here `number` stands for the fractions alone, so that sets of types can be intersected."""
NUMERIC = Types({"integer", "number"})
_OF_VALUE = {str: "string", bool: "boolean", dict: "object", list: "array", type(None): "null"}


class SchemaTypes:
    """Reads one input schema. Once it has taken `budget` steps, it is in doubt of the rest.

    `holders` are the objects and lists of a call on the way to the one path that will be asked
    for. With them, a union counts only the options that their tags choose.
    """

    def __init__(self, root: Any, budget: float = math.inf, holders: tuple[Any, ...] = ()) -> None:
        self.root, self.budget, self._holders = root, budget, holders
        self._known: dict[tuple[int, Path], Types] = {}

    def at(self, path: Path) -> Types:
        return self.of(self.root, path)

    def of(self, node: Any, path: Path = ()) -> Types:
        """The types at a path within a value that this part of the schema accepts."""
        self.budget -= 1
        if not isinstance(node, dict) or self.budget < 0:
            return Types() if node is False else ANY
        if (key := (id(node), path)) not in self._known:
            self._known[key] = ANY  # for a reference that leads back here
            self._known[key] = self._read(node, path)
        return self._known[key]

    def target(self, node: dict[str, Any]) -> Any:
        """What its `$ref` points to, or None."""
        reference = node.get("$ref")
        is_local = isinstance(reference, str) and reference.startswith("#")
        return resolve_fragment(self.root, node["$ref"]) if is_local else None

    def _read(self, node: dict[str, Any], path: Path) -> Types:
        if "$id" in node and node is not self.root:  # it changes what its references mean
            return ANY
        if "$ref" in node:  # older drafts ignore the keywords beside it
            return self.of(self.target(node), path)
        found = _declared(node)
        if path:
            container = "object" if isinstance(path[0], str) else "array"
            found = self.of(_child(node, path[0]), path[1:]) if container in found else Types()
        for each in branches(node, "allOf"):
            found &= self.of(each, path)
        for keyword in ("anyOf", "oneOf"):
            if options := branches(node, keyword):
                chosen = [each for each in options if not self._has_other_tag(each, path)]
                found &= Types().union(*(self.of(each, path) for each in chosen or options))
        return found

    def _has_other_tag(self, option: Any, path: Path) -> bool:
        """Whether a member beside the path has a value that this option does not list."""
        holder = self._holders[-len(path)] if path and self._holders else None
        members = self._referred(option).get("properties")
        if not (isinstance(holder, dict) and isinstance(members, dict)):
            return False
        for name in members.keys() - {path[0]}:
            tag, tags = holder.get(name), listed_values(self._referred(members[name]))
            # A value of another type may yet be converted to one that is listed.
            is_alike = type(tag) in (str, int, bool) and set(map(type, tags)) == {type(tag)}
            if is_alike and tag not in tags:
                return True
        return False

    def _referred(self, node: Any) -> dict[str, Any]:
        if isinstance(node, dict) and "$ref" in node:
            node = self.target(node)
        return node if isinstance(node, dict) and "$id" not in node else {}


def has_open_object(schema: Any) -> bool:
    """Whether some object in it names its members, and says nothing of any others."""
    waiting = [schema]
    while waiting:
        node = waiting.pop()
        if isinstance(node, dict):
            if isinstance(node.get("properties"), dict) and "additionalProperties" not in node:
                return True
            waiting += node.values()
        elif isinstance(node, list):
            waiting += node
    return False


def branches(node: dict[str, Any], *keywords: str) -> list[Any]:
    return [each for name in keywords if isinstance(node.get(name), list) for each in node[name]]


def listed_values(node: dict[str, Any]) -> list[Any]:
    return [node["const"]] if "const" in node else branches(node, "enum")


def _declared(node: dict[str, Any]) -> Types:
    names = branches(node, "type") or [node.get("type")]
    found = Types(names) if all(type(name) is str and name in ANY for name in names) else ANY
    if "number" in found:
        found |= NUMERIC
    if values := listed_values(node):
        kinds = {_OF_VALUE.get(kind) for kind in map(type, values)}
        found &= kinds | NUMERIC if None in kinds else kinds
    return found | {"null"} if node.get("nullable") is True else found


def _child(node: dict[str, Any], step: str | int) -> Any:
    if isinstance(step, int):
        places = branches(node, "prefixItems") or branches(node, "items")
        return places[step] if step < len(places) else node.get("items")
    members = node.get("properties")
    if isinstance(members, dict) and step in members:
        return members[step]
    return None if "patternProperties" in node else node.get("additionalProperties")
