"""What the adapter declares, and that a call comes through `connect` and it unchanged."""

import json
import random

import pytest

from ecl_sidecar.adapter.factory import create_adapter
from ecl_sidecar.adapter.interface import Settings
from ecl_sidecar.ecl.canonical import content, parse
from ecl_sidecar.relay.translator import Translator
from ecl_sidecar.wire import numbers, rpc
from ecl_sidecar.wire.json_edit import Digits, dumps, loads
from harness.client import META

NUMBER, INTEGER, TEXT = {"type": "number"}, {"type": "integer"}, {"type": "string"}
NODE = {"type": "object", "properties": {"w": NUMBER, "next": {"$ref": "#/$defs/node"}}}


def tool(schema, name="t"):
    whole = {"type": "object", "properties": {"x": schema}, "$defs": {"node": NODE, "n": NUMBER}}
    return {"name": name, "inputSchema": whole}


def listed(adapter, tools, cursor=None, **more):
    params = {"cursor": cursor} if cursor else {}
    adapter.from_gateway(json.dumps(rpc.request("l", "tools/list", params)).encode())
    answer = json.dumps({"result": {"tools": tools, **more}, "id": "l", "jsonrpc": "2.0"})
    return adapter.from_server(answer.encode()).to_gateway[0].item


@pytest.fixture
def adapter():
    return create_adapter(Settings(1 << 20, numbers=True))


@pytest.mark.parametrize(
    ("schema", "positions"),
    [
        (NUMBER, {"x": True}),
        (INTEGER | {"minimum": 0}, {"x": True}),
        (INTEGER | {"minimum": 0, "maximum": 2**63 - 1}, {"x": True}),
        ({"anyOf": [NUMBER, {"type": "null"}], "default": 0.5}, {"x": True}),
        ({"allOf": [{"$ref": "#/$defs/n"}]}, {"x": True}),
        ({"enum": [0.5, 1]}, {"x": True}),
        ({"const": 0.5}, {"x": True}),
        ({"type": "array", "items": {"$ref": "#/$defs/node"}}, {"x": [{"w": True}]}),
        ({"anyOf": [NUMBER, TEXT]}, {}),
        ({"enum": [0.5, "0.5"]}, {}),
        ({"type": "array", "prefixItems": [NUMBER], "items": TEXT}, {}),
        ({"type": "object", "additionalProperties": NUMBER}, {}),
        ({"type": "object"}, {}),
        ({"type": "object", "properties": {}}, {}),
        ({"type": "array"}, {}),
        ({"type": "double"}, {}),
        ({"$ref": "#/nowhere"}, {}),
        ({}, {}),
        (TEXT, None),
        (INTEGER | {"minimum": 0, "maximum": 2**53 - 1}, None),
        ({"enum": [1, 2]}, None),
        ({"anyOf": [{"type": "array", "items": TEXT}, {"type": "null"}]}, None),
        ({"type": "object", "additionalProperties": TEXT}, None),
        ({"$ref": "#"}, None),
    ],
)
def test_a_tool_that_takes_such_numbers_declares_where_they_are_strings(adapter, schema, positions):
    [declared] = json.loads(listed(adapter, [tool(schema)]))["result"]["tools"]
    assert numbers.positions_of(declared) == positions
    assert json.dumps(numbers.without_declaration(declared)) == json.dumps(tool(schema))


def test_references_that_multiply_are_read_no_further_than_the_schema_is_long(adapter):
    levels = {
        f"l{n}": {"properties": {f"p{k}": {"$ref": f"#/$defs/l{n + 1}"} for k in range(30)}}
        for n in range(7)
    }
    schema = {"$ref": "#/$defs/l0", "$defs": levels | {"l7": NUMBER}}
    answer = listed(adapter, [{"name": "t", "inputSchema": schema}])
    assert numbers.KEYWORD.encode() in answer and len(answer) < 4 * len(json.dumps(schema))


def test_a_call_between_two_pages_of_a_listing_is_still_decoded(adapter):
    call = json.dumps(rpc.request(1, "tools/call", {"name": "t", "arguments": {"x": "0.5"}}))
    listed(adapter, [tool(TEXT, "first")], nextCursor="2")
    listed(adapter, [tool(NUMBER)], "2")
    listed(adapter, [tool(TEXT, "first")], nextCursor="2")
    assert b'{"x":0.5}' in adapter.from_gateway(call.encode()).to_server[0]
    listed(adapter, [tool(TEXT)], "2")
    assert adapter.from_gateway(call.encode()).to_server == [call.encode()]


FRACTIONS = ["0.5", "72.50", "-0.0", "1e2", "1E-400", "2.0", "3.14159265358979323846264338"]
NUMBERS = [*map(Digits, FRACTIONS), 7, 2**53, -(2**63), 10**40]
NAMES = ["$number", "$$number", "$$$number", "number", "w", "next", "é"]


def anything(chance, depth=3):
    kind = chance.randrange(5 if depth else 2)
    if kind < 2:
        return chance.choice(NUMBERS if kind else [*FRACTIONS, "7", "true", "\U0001f600\n", None])
    if kind == 2:
        return [anything(chance, depth - 1) for _ in range(chance.randrange(3))]
    return {name: anything(chance, depth - 1) for name in chance.sample(NAMES, kind - 2)}


def nodes(chance):
    rest = {"next": nodes(chance)} if chance.random() < 0.7 else {"$number": anything(chance)}
    return {"w": chance.choice(NUMBERS)} | rest


@pytest.mark.parametrize(
    ("schema", "valid"),
    [
        ({}, anything),
        ({"anyOf": [NUMBER, TEXT]}, lambda chance: chance.choice(NUMBERS + FRACTIONS)),
        ({"$ref": "#/$defs/node"}, nodes),
        ({"items": NUMBER}, lambda chance: chance.sample(NUMBERS, 3)),
        ({"properties": {"$number": NUMBER}}, lambda chance: {"$number": chance.choice(NUMBERS)}),
    ],
)
def test_the_server_gets_what_the_client_wrote(adapter, schema, valid):
    chance, relay = random.Random(str(schema)), Translator()
    relay.from_agent(json.dumps(rpc.request("l", "tools/list", {"_meta": META})))
    [shown] = relay.from_gateway(listed(adapter, [tool(schema)]).decode() + "\n").to_agent
    assert json.loads(shown)["result"]["tools"] == [tool(schema)]
    for identifier in range(300):
        params = {"name": "t", "arguments": {"x": valid(chance)}, "_meta": META}
        params["inputResponses"] = {"input": {"content": anything(chance)}}
        written = dumps(rpc.request(identifier, "tools/call", params))
        [crossing] = relay.from_agent(written).to_gateway
        held = content(parse(crossing.encode()))
        assert held.restricted and held.exact
        [received] = adapter.from_gateway(crossing.encode()).to_server
        assert dumps(loads(received.decode())) == written


def tagged(tag, value):
    return {"type": "object", "properties": {"kind": tag, "value": value}}


@pytest.mark.parametrize(
    ("kind", "received"), [("kg", 1.5), ("lb", 1.5), ("label", "1.5"), ("other", "1.5"), (7, "1.5")]
)
@pytest.mark.parametrize("keyword", ["oneOf", "anyOf"])
def test_a_string_in_a_union_is_converted_as_its_tag_chooses(adapter, keyword, kind, received):
    union = {keyword: [{"$ref": "#/$defs/label"}, tagged({"enum": ["kg", "lb"]}, NUMBER)]}
    definition, relay = tool({"type": "array", "items": union}), Translator()
    definition["inputSchema"]["$defs"]["label"] = tagged({"const": "label"}, TEXT)
    relay.from_agent(json.dumps(rpc.request("l", "tools/list", {"_meta": META})))
    relay.from_gateway(listed(adapter, [definition]).decode() + "\n")
    items = [{"value": "1.5", "kind": kind}, {"kind": "label", "value": "2"}]
    params = {"name": "t", "arguments": {"x": items}, "_meta": META}
    [crossing] = relay.from_agent(dumps(rpc.request(1, "tools/call", params))).to_gateway
    [line] = adapter.from_gateway(crossing.encode()).to_server
    got = json.loads(line)["params"]["arguments"]["x"]
    assert [each["value"] for each in got] == [received, "2"]
