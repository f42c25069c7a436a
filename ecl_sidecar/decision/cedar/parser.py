"""Reads a file of Cedar rules, and reports each mistake by its line."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

import cedarpy
import orjson

from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.errors import Problem
from ecl_sidecar.text import brief

# Cedar's parser recurses without a limit, and would crash the process.
_MOST_NESTING, _MOST_OPERATORS = 32, 300
_TOKEN = re.compile(r'//[^\r\n]*|"(?:[^"\\]|\\.)*+"?|&&|\|\||\w+|\S', re.DOTALL)
_OPERATORS = {"&&", "||", "if", "when", "unless", "has", ".", "[", "+", "-", "*", "!"}
_EXAMPLE = 'A rule reads: forbid (principal, action == Action::"TOOL", resource) when { … };'

Path = tuple[str, ...]
"""A place in the context, such as ("arguments", "path")."""


class Rule(NamedTuple):
    """One `forbid` policy, with what it covers and what it reads."""

    line: int
    name: str
    """How messages name it after "the rule", without any of its text."""
    text: str
    asks: bool
    servers: frozenset[str] | None
    """None stands for all, here and in `tools`."""
    tools: frozenset[str] | None
    tested: frozenset[Path]
    read: frozenset[Path]
    entities: frozenset[tuple[str, str]]
    needs: tuple[str, str] | None
    """An argument and some text. If it is a string without that text, the rule is plainly false."""

    def covers(self, server: str, tool: str) -> bool:
        return (self.servers is None or server in self.servers) and (
            self.tools is None or tool in self.tools
        )


def read_rules(text: str) -> list[Rule]:
    """Raises `Problem`."""
    return [_rule(line, statement) for line, statement in _statements(text)]


def _statements(text: str) -> Iterator[tuple[int, str]]:
    """Cedar does not say where an error is, so each rule is parsed apart."""
    start, line, counted, depth, operators = None, 1, 0, 0, 0
    for token in _TOKEN.finditer(text):
        word = token[0]
        if word.startswith("//"):
            continue
        if start is None:
            start = token.start()
            line, counted = line + text.count("\n", counted, start), start
        depth += (word in ("(", "[", "{")) - (word in (")", "]", "}"))
        operators += word in _OPERATORS
        if depth > _MOST_NESTING or operators > _MOST_OPERATORS:
            raise Problem(
                f"The rule at line {line} has over {_MOST_NESTING} levels of brackets"
                f" or {_MOST_OPERATORS} operators.",
                'Split it, or test a list with ["a", "b"].contains(…).',
            )
        if word == ";":
            yield line, text[start : token.end()]
            start, depth, operators = None, 0, 0
    if start is not None:
        raise Problem(
            f"The rule at line {line} does not end.", "Close its quotes, and end it with `;`."
        )


def _rule(line: int, text: str) -> Rule:
    try:
        parsed = orjson.loads(cedarpy.policies_to_json_str(text))
    except ValueError as error:
        curly = re.search("[\u2018\u2019\u201c\u201d]", text)
        raise Problem(
            f"The rule at line {line} is not valid Cedar: {brief(str(error), 300)}.",
            "Use straight quotes." if curly else _EXAMPLE,
        ) from None
    if parsed["templates"]:
        raise Problem(f"The rule at line {line} is a template.", "Fill in its slots.")
    (policy,) = parsed["staticPolicies"].values()
    if policy["effect"] != "forbid":
        raise Problem(
            f"The rule at line {line} is a `permit`, and rules cannot widen a grant.",
            "Grant the tool in the claim, and write `forbid … unless { … }`.",
        )
    notes = policy.get("annotations", {})
    for note in notes.keys() - {"id", "ask"}:
        raise Problem(
            f"The rule at line {line} has the annotation @{brief(note)}.",
            "Use @id to name a rule, @ask to make it ask, and // for a comment.",
        )
    name = f"`{brief(notes['id'])}` (line {line})" if notes.get("id") else f"at line {line}"
    tested, read, entities = _references(policy)
    return Rule(
        line,
        name,
        text,
        "ask" in notes,
        _scope(policy["resource"]),
        _scope(policy["action"]),
        frozenset(tested),
        frozenset(read),
        frozenset(entities),
        _needs(policy["conditions"]),
    )


def _scope(constraint: Json) -> frozenset[str] | None:
    """No entity has a parent, so `in` means what `==` does."""
    if "entity" in constraint:
        return frozenset([constraint["entity"]["id"]])
    if "entities" in constraint:
        return frozenset(each["id"] for each in constraint["entities"])
    return None


def context_path(node: Any) -> Path | None:
    """The names by which an expression reaches into the context, if that is all it does."""
    names: list[str] = []
    while isinstance(node, dict) and len(node) == 1:
        if node.get("Var") == "context":
            return tuple(reversed(names))
        access = node.get(".") or (None if names else node.get("has"))
        if not (isinstance(access, dict) and isinstance(access.get("attr"), str)):
            break
        names.append(access["attr"])
        node = access["left"]
    return None


def _needs(conditions: list[Json]) -> tuple[str, str] | None:
    """From a `like` that opens a `when`. Only tests that cannot fail may come before it."""
    waiting = [each["body"] for each in conditions[:1] if each["kind"] == "when"]
    while waiting:
        node = waiting.pop()
        if both := node.get("&&"):
            waiting += both["right"], both["left"]
        elif (like := node.get("like")) and (name := _argument(like["left"], ".")):
            runs = groupby(like["pattern"], lambda piece: piece == "Wildcard")
            texts = ["".join(p["Literal"] for p in run) for wild, run in runs if not wild]
            return (name, max(texts, key=len)) if texts else None
        elif not _argument(node, "has"):
            break
    return None


def _argument(node: Json, operator: str) -> str | None:
    path = context_path(node) if operator in node else None
    return path[1] if path and len(path) == 2 and path[0] == "arguments" else None


def _references(policy: Json) -> tuple[set[Path], set[Path], set[tuple[str, str]]]:
    """The paths that a rule tests with `has`, those whose value it uses, and its entities."""
    tested: set[Path] = set()
    read: set[Path] = set()
    entities = set()
    waiting: list[Any] = [policy]
    while waiting:
        node = waiting.pop()
        if isinstance(node, list):
            waiting += node
        elif (path := context_path(node)) is not None:
            (tested if "has" in node else read).add(path)
        elif isinstance(node, dict):
            if node.keys() == {"type", "id"} and isinstance(node["id"], str):
                entities.add((node["type"], node["id"]))
            waiting += node.values()
    return tested, read, entities
