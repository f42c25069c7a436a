"""Checks hold for an encoded number as for the number, however it is spelt and whoever sends it."""

import json
import operator
import random
from decimal import Decimal
from fractions import Fraction

import anyio
import pytest

from ecl_sidecar.adapter.factory import create_adapter
from ecl_sidecar.adapter.interface import Settings
from ecl_sidecar.claim.lock import Launch, Lock
from ecl_sidecar.claim.lock_builder import lock_server
from ecl_sidecar.claim.model import Claim, Number, Range, Server, Tool
from ecl_sidecar.claim.survey import Survey
from ecl_sidecar.decision.numbers import in_one_spelling
from ecl_sidecar.decision.restrictions import Restrictions
from ecl_sidecar.ecl.canonical import canonical, content, parse, verbatim
from ecl_sidecar.wire import rpc

BIG = 725653563933458433
NUMBER, EITHER = {"type": "number"}, {"type": ["number", "string"]}


class Checked:
    """One tool with an argument `x`, behind the decision point's checks and the real adapter."""

    def __init__(self, schema, one_of=(), rule=None, **bounds):
        self._adapter = create_adapter(Settings(1 << 20, numbers=True))
        tool = {"name": "t", "inputSchema": {"type": "object", "properties": {"x": schema}}}
        self._adapter.from_gateway(verbatim(rpc.request(1, "tools/list", {})))
        answer = json.dumps(rpc.result(1, {"tools": [tool]})).encode()
        [tool] = parse(self._adapter.from_server(answer).to_gateway[0].item)["result"]["tools"]
        texts = {"tools": {"t": canonical(tool).decode()}, "listed": {"t": verbatim(tool).decode()}}
        server = Server(
            grant="allow", tools={"t": Tool(one_of={"x": one_of} if one_of else {}, **bounds)}
        )
        seen = Survey(era="modern", name="s", version="1", **texts)
        lock = Lock(
            instance="urn:x",
            version=1,
            reviewed_at="",
            reviewed_by="",
            claim=Claim(servers={"s": server}),
            servers={"s": lock_server(server, Launch(name="s"), seen)},
            rules=rule and f"forbid (principal, action, resource) when {{ {rule} }};",
        )
        self._checks = Restrictions(lock)

    def received(self, values, parse_float=Decimal):
        """What the server reads for each of these that is let through, and else None."""

        async def one(value):
            arguments = content({"x": value})
            assert arguments.restricted and arguments.exact
            [entry] = self._checks.entries.values()
            if await self._checks.check(entry, arguments.value, "local", 0):
                return None
            call = rpc.request(2, "tools/call", {"name": "t", "arguments": arguments.value})
            [line] = self._adapter.from_gateway(verbatim(call)).to_server
            return json.loads(line, parse_float=parse_float)["params"]["arguments"]["x"]

        async def each():
            try:
                return [await one(value) for value in values]
            finally:
                self._checks.close()

        return anyio.run(each)


def spellings(chance, value):
    """Texts with exactly this value."""
    text, shift = f"{value:f}", chance.randint(-30, 30)
    sign, digits, exponent = value.as_tuple()
    yield text
    yield text + ("" if "." in text else ".") + "0" * chance.randint(1, 30)
    yield f"{Decimal((sign, digits, exponent - shift)):f}{chance.choice('eE')}{shift:+}"


def near(chance, pivot):
    step = Fraction(chance.choice([0, 1, -1, 5, -5]), 10 ** chance.choice([0, 1, 3, 17, 25]))
    return Decimal(f"{int((Fraction(str(pivot)) + step) * 10**25)}e-25")


def is_number(value):
    return isinstance(value, int | float | Decimal) and not isinstance(value, bool)


def exactly(value):
    return Fraction(int(value) if type(value) is float and value.is_integer() else str(value))


X = "context.arguments.x"
COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
COMPARISONS |= {"==": operator.eq, "!=": operator.ne}
CHECKS = [
    ({"schema": {"maximum": 5}}, 5, lambda x: x <= 5),
    ({"schema": {"exclusiveMaximum": 5}}, 5, lambda x: x < 5),
    ({"schema": {"exclusiveMinimum": 0.1}}, 0.1, lambda x: x > Fraction("0.1")),
    ({"schema": {"maximum": BIG}}, BIG, lambda x: x <= BIG),
    ({"schema": {"multipleOf": 0.5}}, 2, lambda x: x * 2 % 1 == 0),
    ({"schema": {"not": {"enum": [0.5, BIG]}}}, 0.5, lambda x: x != 0.5),
    ({"schema": {"not": {"const": BIG}}}, BIG, lambda x: x != BIG),
    ({"one_of": (5, Number(digits="5.5"))}, 5, lambda x: x in (5, 5.5)),
    ({"one_of": (Number(digits=str(BIG)),)}, BIG, lambda x: x == BIG),
    ({"range": {"x": Range(min="0.1")}}, 0.1, lambda x: x >= Fraction("0.1")),
    ({"range": {"x": Range(max=str(BIG))}}, BIG, lambda x: x <= BIG),
    *(
        ({"rule": f"{X} {sign} {n}"}, n, lambda x, holds=holds, n=n: not holds(x, n))
        for sign, holds in COMPARISONS.items()
        for n in (-5, BIG)
    ),
    ({"rule": f"{X} > 0 && {X} < 1"}, 1, lambda x: not 0 < x < 1),
    ({"rule": f"-{X} * 10 + 1 <= -724"}, 72.5, lambda x: x < 72.5),
    ({"rule": f"{X} + {X} == 1"}, 0.5, lambda x: x != 0.5),
    ({"rule": f"[0, 5].contains({X})"}, 0, lambda x: x not in (0, 5)),
    ({"rule": f"{X} > 9223372036854775807"}, 2**63, lambda x: x < 2**63),
]


@pytest.mark.parametrize(("settings", "pivot", "allows"), CHECKS)
@pytest.mark.parametrize("kind", [NUMBER, EITHER])
def test_no_spelling_or_form_gets_a_number_past_a_check(settings, pivot, allows, kind):
    chance = random.Random(f"{settings}{kind}")
    checked = Checked(**settings | {"schema": kind | settings.get("schema", {})})
    values = [near(chance, pivot) for _ in range(25)]
    texts = [text for value in values for text in spellings(chance, value)]
    texts += [form.format(t) for t in texts[:9] for form in ("+{}", " {}", "0{}", "{}\n", "{}_0")]
    texts += ["NaN", "Infinity", "1e999", "-1e999", "1e-999", "-0", "-0.0", "0x5", "\uff15"]
    forms = [
        each
        for text in texts
        for each in (text, {"$number": text}, {"$$number": text}, {"$number": {"$number": text}})
    ]
    for parse_float in (Decimal, float):  # as the two kinds of server read it
        for form, got in zip(forms, checked.received(forms, parse_float), strict=True):
            if is_number(got):
                assert allows(exactly(got)), form
            elif got is not None:
                assert kind is EITHER and got == form, form

    # And nothing is refused that passes both as it is and as a double.
    plain = [str(int(v)) if v == int(v) else f"{v:f}" for v in values]
    for text, got in zip(plain, checked.received([{"$number": t} for t in plain]), strict=True):
        due = allows(Fraction(text)) and allows(exactly(json.loads(text)))
        assert got == (Decimal(text) if due else None), text


@pytest.mark.parametrize(
    "rule",
    [
        f"(if true then {X} else 0) > 5",
        f"{X} has part",
        f'{X} like "*"',
        f"{X} > 5 || 9223372036854775807 + 1 < 0",
    ],
)
def test_a_rule_that_cannot_be_worked_out_for_a_fraction_denies(rule):
    assert Checked(NUMBER, rule=rule).received(["0.5"]) == [None]


def test_a_repeat_is_known_however_it_is_spelt():
    def same(*values):
        spelt = (in_one_spelling({"arguments": {"x": each}}, {"x": True}) for each in values)
        return len(set(map(canonical, spelt))) == 1

    assert same(2, parse(b"2.0"), "2", "20e-1", {"$number": "2.00"})
    assert same("0.5", "0.50", {"$number": "5E-1"})
    assert same(str(10**30), "1e30")
    assert not same(str(BIG), str(BIG + 1))
    assert not same({"$number": "0.5"}, {"$$number": "0.5"})
