"""Evaluates the reviewed Cedar rules. Whatever cannot be evaluated is denied."""

import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from decimal import Decimal
from functools import cached_property
from operator import attrgetter
from typing import Any

import cedarpy
import jiter
import orjson
import re2  # type: ignore[import-untyped]

from ecl_sidecar.decision.bounds import deny_lookalike
from ecl_sidecar.decision.cedar.numbers import OPERATIONS, cedar_number, worked_out
from ecl_sidecar.decision.cedar.parser import Rule, read_rules
from ecl_sidecar.decision.verdict import POLICY, Verdict, deny
from ecl_sidecar.decision.worker import CheckAborted, Worker
from ecl_sidecar.ecl.canonical import Json, verbatim
from ecl_sidecar.ecl.timestamps import SECOND, timestamp

_IN_PLACE_BYTES = 2048
_MOST_DEPTH = 32
_BATCH_RULES, _SOUGHT_CHARACTERS = 100, 32  # these keep a search well within RE2's memory
_ESCAPES = {"__entity", "__extn", "__expr"}
_FAILED = re.compile(r"error while evaluating policy `(policy[0-9]+)`")
_NO_ENTITIES = cedarpy.Entities.from_json_str("[]")


class _Unsupported(Exception):
    """A value that Cedar would refuse, or would read as something else."""


class _Batch:
    """Rules that are evaluated together. Cedar reads a string anew for each `like`, so one search
    for the text that any of them needs in `argument` comes first, and usually spares them all."""

    def __init__(self, rules: list[Rule], argument: str | None) -> None:
        self.rules, self._argument = rules, argument
        self._text = "\n".join(rule.text for rule in rules)
        self._policies = cedarpy.PolicySet.from_str(self._text)
        sought = (rule.needs[1][:_SOUGHT_CHARACTERS].encode() for rule in rules if rule.needs)
        self._sought = re2.compile(b"|".join(map(re2.escape, sought)))

    def may_match(self, arguments: Json) -> bool:
        value = arguments.get(self._argument) if self._argument else None
        return not isinstance(value, str) or self._sought.search(value.encode()) is not None

    def policies(self, exact: Json | None) -> cedarpy.PolicySet:
        """`exact` is the context, if it holds a number that Cedar cannot."""
        if exact is None or self._computing is None:
            return self._policies
        return cedarpy.PolicySet.from_json_str(
            orjson.dumps(worked_out(self._computing, exact)).decode()
        )

    @cached_property
    def _computing(self) -> Json | None:
        """The rules in Cedar's JSON form, unless none of them could compute or compare."""
        text = cedarpy.policies_to_json_str(self._text)
        return orjson.loads(text) if any(f'"{name}":' in text for name in OPERATIONS) else None

    def rule(self, policy_id: str) -> Rule:
        return self.rules[int(policy_id.removeprefix("policy"))]


def _batches(rules: tuple[Rule, ...]) -> Iterator[_Batch]:
    by_argument = defaultdict(list)
    for rule in rules:
        by_argument[rule.needs[0] if rule.needs else None].append(rule)
    for argument, alike in by_argument.items():
        size = _BATCH_RULES if argument else len(alike)
        for start in range(0, len(alike), size):
            yield _Batch(alike[start : start + size], argument)


class _Selection:
    """The rules that cover one tool."""

    def __init__(self, rules: tuple[Rule, ...]) -> None:
        self.rules, self.batches = rules, list(_batches(rules))
        read = {path for rule in rules for path in rule.read}
        paths = read.union(*(rule.tested for rule in rules))
        within = [path for path in paths if path[:1] == ("arguments",) and len(path) > 1]
        self.named = {path[1] for path in within}
        self.read = {path[1] for path in within if path in read or len(path) > 2}
        self.inner = {name for path in within for name in path[2:]}
        self.reads_all = not read.isdisjoint([(), ("arguments",)])

    def needed(self, arguments: Json) -> Json:
        """Only what the rules look at, so that a large argument costs nothing unless it is read."""
        if self.reads_all:
            return arguments
        given = (name for name in self.named if arguments.get(name) is not None)
        return {name: arguments[name] if name in self.read else True for name in given}


class Rules:
    """The Cedar rules of one lock, compiled for each tool when it is first called."""

    def __init__(self, text: str) -> None:
        self._rules = read_rules(text)
        self._by_tool: dict[tuple[str, str], _Selection] = {}
        self._by_rules: dict[tuple[Rule, ...], _Selection] = {}
        self._workers: defaultdict[str, Worker] = defaultdict(lambda: Worker(self._evaluate))
        self._retired = False

    async def check(
        self,
        desktop: str,
        server: str,
        tool: str,
        arguments: Json,
        declared: Collection[str],
        at: int,
    ) -> Verdict | None:
        """`declared` names the arguments of the tool's schema."""
        selection = self._select(server, tool)
        if not selection.rules:
            return None
        if verdict := deny_lookalike(selection.named, arguments, declared):
            return verdict
        about = orjson.dumps([desktop, server, tool, _times(at)])
        needed = verbatim(selection.needed(arguments))
        try:
            if len(needed) <= _IN_PLACE_BYTES:
                found = self._evaluate(about, needed)
            else:  # Cedar holds the interpreter's lock for as long as it runs
                found = await self._workers[server].ask(about, needed)
        except CheckAborted as error:
            return deny(POLICY, f"the rules {error}")
        finally:
            if self._retired:
                self.retire()
        return Verdict(found[0], POLICY, found[1]) if found else None

    def arguments_named(self, server: str, tool: str) -> set[str] | None:
        """The arguments that a tool's rules look at. None if one reads them as a whole."""
        selection = self._select(server, tool)
        return None if selection.reads_all else selection.named

    def _select(self, server: str, tool: str) -> _Selection:
        if (selection := self._by_tool.get((server, tool))) is None:
            rules = tuple(rule for rule in self._rules if rule.covers(server, tool))
            selection = self._by_rules.get(rules) or _Selection(rules)
            self._by_tool[server, tool] = self._by_rules[rules] = selection
        return selection

    def _evaluate(self, about: bytes, arguments: bytes) -> tuple[Any, str] | None:
        """An outcome and its detail. Cedar's own errors quote values, so none is passed on."""
        desktop, server, tool, context = orjson.loads(about)
        selection = self._select(server, tool)
        exact = context | {"arguments": jiter.from_json(arguments, float_mode="decimal")}
        stand_ins: list[object] = []
        try:
            context["arguments"] = _for_cedar(exact["arguments"], selection.inner, 0, stand_ins)
        except _Unsupported as error:
            return "deny", f"an argument that the rules read {error}"
        batches = [each for each in selection.batches if each.may_match(context["arguments"])]
        if not batches:
            return None
        request = {
            "principal": {"type": "Desktop", "id": desktop},
            "action": {"type": "Action", "id": tool},
            "resource": {"type": "Server", "id": server},
            "context": orjson.dumps(context).decode(),
        }
        return _outcome(request, batches, exact if stand_ins else None)

    def retire(self) -> None:
        """Newer rules are in force, so each worker ends once it has answered."""
        self._retired = True
        for worker in self._workers.values():
            if not worker.is_busy():
                worker.close()

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()


def _outcome(request: Json, batches: list[_Batch], exact: Json | None) -> tuple[str, str] | None:
    """With no `permit` Cedar's decision is always Deny. What counts is what matched or failed."""
    matched: list[Rule] = []
    failed: list[Rule] = []
    for batch in batches:
        result = cedarpy.is_authorized(request, batch.policies(exact), _NO_ENTITIES)
        errors = [_FAILED.match(error) for error in result.diagnostics.errors]
        if result.decision is not cedarpy.Decision.Deny or not all(errors):
            return "deny", "the rules could not be evaluated"
        matched += map(batch.rule, result.diagnostics.reasons)
        failed += (batch.rule(error[1]) for error in errors if error)
    for outcome, rules, did in (
        ("deny", [rule for rule in matched if not rule.asks], "forbids it"),
        ("deny", failed, "could not be evaluated"),
        ("challenge", matched, "asks"),
    ):
        if rules:
            return outcome, f"the rule {min(rules, key=attrgetter('line', 'name')).name} {did}"
    return None


def _times(at: int) -> Json:
    local = time.localtime(at // SECOND)
    return {
        "time": {"__extn": {"fn": "datetime", "arg": f"{timestamp(at)[:19]}Z"}},
        "hour": local.tm_hour,
        "weekday": local.tm_wday + 1,
    }


def _for_cedar(value: Any, inner: set[str], depth: int, stand_ins: list[object]) -> Any:
    """A member that is null counts as left out. `stand_ins` gathers what is no `Long`."""
    if value is None:
        raise _Unsupported("has a null in a list")
    if type(value) is Decimal or (type(value) is int and value.bit_length() > 63):
        if isinstance(value := cedar_number(value), dict):
            stand_ins.append(value)
        return value
    if not isinstance(value, dict | list):
        return value
    if depth == _MOST_DEPTH:
        raise _Unsupported(f"nests deeper than {_MOST_DEPTH} levels")
    if isinstance(value, list):
        return [_for_cedar(item, inner, depth + 1, stand_ins) for item in value]
    if not _ESCAPES.isdisjoint(value):
        raise _Unsupported("has a member whose name Cedar reserves")
    if depth and deny_lookalike(inner, value, ()):
        raise _Unsupported("has a member that a rule names, in other case or spelling")
    return {
        name: _for_cedar(item, inner, depth + 1, stand_ins)
        for name, item in value.items()
        if item is not None
    }
