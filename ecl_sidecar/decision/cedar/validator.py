"""Checks rules against the reviewed tools, so that a typo cannot leave a rule without effect."""

import re
from collections.abc import Collection
from typing import Any

import cedarpy
import orjson

from ecl_sidecar.claim.lock import LockedServer
from ecl_sidecar.claim.parser import suggestion
from ecl_sidecar.decision.cedar.parser import Path, Rule, read_rules
from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.errors import Problem
from ecl_sidecar.text import brief
from ecl_sidecar.wire import json_pointer, rpc

_MOST_DEPTH, _MOST_TYPES = 8, 5000
_SIMPLE = {"string": "String", "integer": "Long", "number": "Long", "boolean": "Boolean"}
_TEXT, _OBJECT = {"type": "string"}, {"type": "object"}
_METHODS = {
    "resources/read": {"properties": {"uri": _TEXT}, "required": ["uri"]},
    "prompts/get": {"properties": {"name": _TEXT, "arguments": _OBJECT}, "required": ["name"]},
    "completion/complete": {"properties": dict.fromkeys(("ref", "argument", "context"), _OBJECT)},
}
_TIMES = {
    "time": {"type": "Extension", "name": "datetime"},
    "hour": {"type": "Long"},
    "weekday": {"type": "Long"},
}


def validate(text: str, servers: dict[str, LockedServer], claimed: Collection[str]) -> None:
    """Raises `Problem`. A server that is `claimed` but has no review yet gets no calls."""
    rules = read_rules(text)
    schemas = {name: _schemas(server) for name, server in servers.items()}
    for rule in rules:
        if not (rule.servers and rule.servers <= set(claimed) - servers.keys()):
            _check_names(rule, schemas, claimed)
    for server, tools in schemas.items():
        for tool, schema in tools.items():
            if covering := [rule for rule in rules if rule.covers(server, tool)]:
                _check_types(covering, server, tool, schema, tools)


def _schemas(server: LockedServer) -> dict[str, Any]:
    tools = {name: orjson.loads(each.definition) for name, each in server.tools.items()}
    return {name: _METHODS[name] for name in server.methods} | {
        name: definition.get("inputSchema") for name, definition in tools.items()
    }


def _properties(schema: Any) -> Json:
    members = rpc.member(schema, "properties")
    return members if isinstance(members, dict) else {}


def _check_names(rule: Rule, schemas: dict[str, Json], claimed: Collection[str]) -> None:
    """Cedar accepts `has pth` and `Server::"gti"`, and the rule then never matches."""

    def require(name: str, known: Collection[str], what: str) -> None:
        if name not in known:
            cause = f"The rule {rule.name} names {what.format(brief(name))}."
            raise Problem(cause, suggestion(name, known) or "Remove it.")

    servers = [server for server in schemas if rule.servers is None or server in rule.servers]
    for kind, name in sorted(rule.entities, reverse=True):
        require(kind, ("Desktop", "Action", "Server"), "the unknown type `{}`")
        if kind == "Server":
            require(name, claimed, "the server `{}`, which the claim does not have")
        elif kind == "Action":
            tools = {tool for server in servers for tool in schemas[server]}
            require(name, tools, "the tool `{}`, which is not on offer")
    covered = [
        schema
        for server in servers
        for tool, schema in schemas[server].items()
        if rule.covers(server, tool)
    ]
    for path in sorted(filter(None, rule.read | rule.tested)):
        require(path[0], ("arguments", *_TIMES), "`context.{}`, which does not exist")
        for end in range(1, len(path)) if path[0] == "arguments" else ():
            members = [_members(schema, path[1:end]) for schema in covered]
            if None not in members:
                known = {name for each in members for name in each or ()}
                require(path[end], known, "the argument `{}`, which none of its tools has")


def _members(root: Any, path: Path) -> Collection[str] | None:
    """The names that the object at `path` can have, or None if they could be any."""
    schema = root
    for name in path:
        if name not in _properties(schema):
            return None if rpc.member(schema, "additionalProperties") else ()
        schema, _ = _resolved(root, _properties(schema)[name])
        if not _properties(schema):
            return None
    return None if rpc.member(schema, "additionalProperties") else _properties(schema)


def _resolved(root: Any, schema: Any) -> tuple[Json, bool]:
    """The schema behind references and "or null", and whether the value may be null."""
    nullable = False
    for _ in range(_MOST_DEPTH):
        if not isinstance(schema, dict):
            break
        kind, options = schema.get("type"), schema.get("anyOf") or schema.get("oneOf")
        if isinstance(kind, list):
            options = [schema | {"type": each} for each in kind]
        if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
            schema = json_pointer.resolve_fragment(root, reference)
        elif isinstance(options, list) and not isinstance(kind, str):
            others = [each for each in options if rpc.member(each, "type") != "null"]
            nullable = nullable or len(others) < len(options)
            schema = others[0] if len(others) == 1 else None
        else:
            return schema, nullable
    return {}, True


def _check_types(
    rules: list[Rule], server: str, tool: str, schema: Any, tools: Collection[str]
) -> None:
    context = {"arguments": _Types(schema).record(schema, _MOST_DEPTH)} | _TIMES
    applies = {
        "principalTypes": ["Desktop"],
        "resourceTypes": ["Server"],
        "context": {"type": "Record", "attributes": context},
    }
    others = {name for rule in rules for kind, name in rule.entities if kind == "Action"}
    actions: Json = {name: {} for name in others.union(tools)} | {tool: {"appliesTo": applies}}
    cedar = {"": {"entityTypes": {"Desktop": {}, "Server": {}}, "actions": actions}}
    result = cedarpy.validate_policies("\n".join(rule.text for rule in rules), cedar)
    for error in sorted(result.errors, key=lambda each: (len(each.policy_id), each.policy_id)):
        number = error.policy_id.removeprefix("policy")
        who = f"The rule {rules[int(number)].name}" if number.isdigit() else "A rule"
        why = re.sub(r"^for policy `\w+`, | in context for Action::\".*\"", "", error.error)
        fix = "Compare it with the tool's schema."
        if absent := re.search(r"attribute `arguments\.(.*?)`", why):
            guard = f"context.arguments has {brief(absent[1])} && …"
            fix = f"Test for it first, as in `{guard}`, or name the tools that always have it."
        raise Problem(f"{who} does not fit {server} / {brief(tool)}: {brief(why, 300)}.", fix)


class _Types:
    """Cedar's types for a JSON Schema. What has no one type is left out, and so needs `has`."""

    def __init__(self, root: Any) -> None:
        self._root, self._left = root, _MOST_TYPES

    def record(self, schema: Any, depth: int) -> Json:
        required, attributes = rpc.member(schema, "required"), {}
        for name, member in _properties(schema).items():
            kind, nullable = self._of(member, depth - 1)
            if kind:
                certain = isinstance(required, list) and name in required and not nullable
                attributes[name] = kind | {"required": certain}
        return {"type": "Record", "attributes": attributes}

    def _of(self, schema: Any, depth: int) -> tuple[Json | None, bool]:
        """The type, and whether the value may also be null."""
        self._left -= 1
        schema, nullable = _resolved(self._root, schema)
        if not isinstance(kind := schema.get("type"), str) or depth <= 0 or self._left < 0:
            return None, True
        if kind == "object":
            return self.record(schema, depth), nullable
        if kind == "array":
            element, _ = self._of(schema.get("items"), depth - 1)
            return ({"type": "Set", "element": element} if element else None), nullable
        return ({"type": _SIMPLE[kind]} if kind in _SIMPLE else None), nullable
