"""`check_schema = false` leaves the schema to the server, and takes nothing from the policy."""

import anyio
import pytest

from ecl_sidecar.admin.assessment.declarations import decisions
from ecl_sidecar.admin.review.validation import cautions
from ecl_sidecar.claim.lock import Launch, Lock
from ecl_sidecar.claim.lock_builder import lock_server
from ecl_sidecar.claim.model import Claim, Range, Server, Tool
from ecl_sidecar.claim.survey import Survey
from ecl_sidecar.decision.restrictions import Restrictions
from ecl_sidecar.ecl.canonical import canonical
from ecl_sidecar.wire import numbers

MEMBERS = {
    "colour": {"enum": ["red"]},
    "force": {"type": "boolean"},
    "again": {"$ref": "#/properties/force"},
    "kg": {"type": "number"},
}
SCHEMA = {"properties": MEMBERS, "required": ["colour"], "additionalProperties": False}
SCHEMA[numbers.KEYWORD] = numbers.declaration({"kg": True})


def lock_with(rule=None, default=False, **controls):
    server = Server(grant="allow", check_schema=default, tools={"t": Tool(**controls)})
    tools = {"t": canonical({"name": "t", "inputSchema": SCHEMA}).decode()}
    seen = Survey(era="modern", name="s", version="1", tools=tools)
    return Lock(
        instance="urn:x",
        version=1,
        reviewed_at="",
        reviewed_by="",
        claim=Claim(servers={"s": server}),
        servers={"s": lock_server(server, Launch(name="s"), seen)},
        rules=rule and f"forbid (principal, action, resource) when {{ {rule} }};",
    )


def passes(lock, arguments):
    async def check():
        checks = Restrictions(lock)
        try:
            return await checks.check(*checks.entries.values(), arguments, "local", 0) is None
        finally:
            checks.close()

    return anyio.run(check)


def forbids(name, test):
    return {"rule": f"context.arguments has {name} && context.arguments.{name} {test}"}


@pytest.mark.parametrize(
    ("settings", "arguments", "due"),
    [
        ({}, {"colour": "RED", "force": "yes", "unknown": 1}, True),
        ({"default": True}, {"colour": "RED"}, False),
        ({"default": True, "check_schema": False}, {}, True),
        ({"check_schema": True}, {}, False),
        (forbids("force", "== true"), {"colour": "RED", "force": False}, True),
        (forbids("force", "== true"), {"force": False}, True),
        (forbids("force", "== true"), {"force": True}, False),
        (forbids("force", "== true"), {"force": "yes"}, False),
        (forbids("force", "== true"), {"forced": True}, False),
        (forbids("again", "== true"), {"again": "yes"}, False),
        (forbids("colour", '== "red"'), {"colour": "RED"}, False),
        (forbids("colour", '== "red"'), {}, False),
        (forbids("path", '== "/"'), {"unknown": 1}, True),
        (forbids("kg", "== 5"), {"kg": "5.5"}, True),
        (forbids("kg", "== 5"), {"kg": "5.0"}, False),
        (forbids("kg", "== 5"), {"kg": " 5"}, False),
        ({"rule": "context.arguments == {force: true}"}, {"force": "yes"}, False),
        ({"range": {"kg": Range(max="5")}}, {"kg": "4.5", "colour": "RED"}, True),
        ({"range": {"kg": Range(max="5")}}, {"kg": "5.5"}, False),
        ({"range": {"kg": Range(max="5")}, "optional": ("kg",)}, {"weight": 9}, False),
    ],
)
def test_only_what_the_policy_rests_on_stays_checked(settings, arguments, due):
    assert passes(lock_with(**settings), arguments) is due


@pytest.mark.parametrize("checked", [True, False])
def test_the_reviewer_and_the_assessor_are_told(checked):
    lock = lock_with(default=checked)
    told = [*cautions(lock.servers["s"].tools["t"])]
    told += (each.text for each in decisions(lock.claim, lock, False))
    assert sum("check_schema = false" in each for each in told) == (0 if checked else 2)
