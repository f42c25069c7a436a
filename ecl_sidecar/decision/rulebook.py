"""Reading a file of Cedar rules, with each mistake reported by its line."""

import re
from collections.abc import Iterator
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


class Rule(NamedTuple):
    name: str
    """Completes "the rule", without any of its text."""
    text: str
    asks: bool
    servers: frozenset[str] | None
    """None stands for all, here and in `tools`."""
    tools: frozenset[str] | None
    tested: frozenset[str]
    """The arguments whose presence it tests."""
    read: frozenset[str]
    """The arguments whose value it uses."""
    reads_all: bool
    entities: frozenset[tuple[str, str]]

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
    uses = _Uses(policy)
    return Rule(
        name,
        text,
        "ask" in notes,
        _scope(policy["resource"]),
        _scope(policy["action"]),
        frozenset(uses.tested),
        frozenset(uses.read),
        uses.reads_all,
        frozenset(uses.entities),
    )


def _scope(constraint: Json) -> frozenset[str] | None:
    """No entity has a parent, so `in` means what `==` does."""
    if "entity" in constraint:
        return frozenset([constraint["entity"]["id"]])
    if "entities" in constraint:
        return frozenset(each["id"] for each in constraint["entities"])
    return None


_CONTEXT = {"Var": "context"}
_ARGUMENTS = {".": {"left": _CONTEXT, "attr": "arguments"}}


class _Uses:
    """What a rule refers to. Any use of the arguments but by name counts as reading them all."""

    def __init__(self, policy: Json) -> None:
        self.tested: set[str] = set()
        self.read: set[str] = set()
        self.entities: set[tuple[str, str]] = set()
        self.reads_all = False
        waiting: list[Any] = [policy]
        while waiting:
            node = waiting.pop()
            if isinstance(node, list):
                waiting += node
            elif isinstance(node, dict) and not self._note(node):
                waiting += node.values()

    def _note(self, node: Json) -> bool:
        """True if there is nothing more to find below the node."""
        if node in (_CONTEXT, _ARGUMENTS):
            self.reads_all = True
            return True
        if node.keys() == {"type", "id"} and isinstance(node["id"], str):
            self.entities.add((node["type"], node["id"]))
        for operator, names in (".", self.read), ("has", self.tested):
            access = node.get(operator)
            if isinstance(access, dict) and isinstance(access.get("attr"), str):
                if access.get("left") == _ARGUMENTS:
                    names.add(access["attr"])
                return access.get("left") in (_CONTEXT, _ARGUMENTS)
        return False
