"""What `connect` does with each line, whatever the order of its members."""

import json

import pytest

from ecl_sidecar.relay.translator import Translator
from ecl_sidecar.wire import mcp, rpc
from ecl_sidecar.wire.json_edit import heading
from harness.client import META


def backwards(value):
    if not isinstance(value, dict):
        return value
    return {name: backwards(value[name]) for name in reversed(value)}


class Relay:
    """Each method returns what goes to the agent, and what goes to the gateway."""

    def __init__(self, order):
        self.translator, self._order = Translator(), order

    def agent(self, message):
        return self._read(self.translator.from_agent(json.dumps(message) + "\n"))

    def gateway(self, message):
        line = json.dumps(self._order(message), separators=(",", ":")) + "\n"
        return self._read(self.translator.from_gateway(line))

    def _read(self, out):
        return list(map(json.loads, out.to_agent)), list(map(json.loads, out.to_gateway))

    def initialize(self):
        offer = {"protocolVersion": "2025-06-18", "capabilities": {"elicitation": {}}}
        _, [discover] = self.agent(rpc.request(0, "initialize", offer))
        found = {"capabilities": {}, "_meta": {mcp.SERVER_INFO: {"name": "s"}}}
        hello = self.gateway(rpc.result(discover["id"], found))[0][0]["result"]
        self.agent(rpc.request("tools", "tools/list", {}))
        self.gateway(rpc.result("tools", listing()))
        return hello


@pytest.fixture(params=[dict, backwards])
def relay(request):
    return Relay(request.param)


@pytest.mark.parametrize(
    "result",
    [
        {},
        {"resultType": "complete"},
        {"resultType": "task"},
        {"structuredContent": {"resultType": "vector"}},
        {"structuredContent": {"resultType": "complete"}},
    ],
)
def test_a_current_client_always_gets_a_result_type(relay, result):
    relay.agent(rpc.request(1, "tools/call", {"_meta": META}))
    expected = rpc.result(1, {"resultType": "complete"} | result)
    assert relay.gateway(rpc.result(1, result)) == ([expected], [])
    assert relay.translator.gateway_lost("Gone.", sent=True).to_agent == []


@pytest.mark.parametrize("fate", ["The call was not sent.", mcp.NOT_RUN])
def test_an_older_client_is_asked_and_learns_that_a_refused_retry_may_have_run(relay, fate):
    assert relay.initialize()["protocolVersion"] == "2025-06-18"
    relay.agent(rpc.request(1, "tools/call", {"name": "t"}))
    wanted = {"resultType": "input_required", "requestState": "s"}
    wanted["inputRequests"] = {"q": {"method": "elicitation/create", "params": {}}}
    [question], _ = relay.gateway(rpc.result(1, wanted))
    _, [retry] = relay.agent(rpc.result(question["id"], {"action": "decline"}))
    assert retry["params"]["inputResponses"] == {"q": {"action": "decline"}}
    refusal = rpc.error(retry["id"], -31001, fate, {"pad": "x" * 500})
    [told], _ = relay.gateway(refusal)
    assert (told["id"], "may have run in part" in told["error"]["message"]) == (1, True)


def test_a_subscription_is_answered_by_its_acknowledgement(relay):
    relay.initialize()
    _, [listen] = relay.agent(rpc.request(1, "resources/subscribe", {"uri": "a"}))
    params = {"_meta": {mcp.SUBSCRIPTION_ID: listen["id"]}}
    acknowledged = rpc.notification("notifications/subscriptions/acknowledged", params)
    assert relay.gateway(acknowledged) == ([rpc.result(1, {})], [])


def test_a_connection_that_is_turned_away_says_why(relay):
    relay.agent(rpc.request(1, "tools/call", {"_meta": META}))
    assert relay.gateway(rpc.notification(mcp.TURNED_AWAY, {"why": "Full." * 20})) == ([], [])
    [told] = relay.translator.gateway_lost("Gone.", sent=True).to_agent
    assert "Full. The call was not sent." in told


def test_a_result_after_the_id_is_not_read():
    assert heading('{"id": 1, "result": not even JSON') == {"id": 1, "result": None}


def listing(**properties):
    schema = {"type": "object", "properties": properties}
    return {"tools": [{"name": "t", "inputSchema": schema}]}


def call(identifier, **arguments):
    params = {"name": "t", "arguments": arguments, "_meta": META}
    return rpc.request(identifier, "tools/call", params)


INTEGER, TEXT = {"type": "integer"}, {"type": "string"}


@pytest.mark.parametrize(
    ("schema", "given", "sent"),
    [
        (INTEGER, "1", 1),
        (INTEGER, "-20", -20),
        (INTEGER, "+7", 7),
        ({"type": "number"}, ".5", 0.5),
        ({"type": "number"}, "-.5", -0.5),
        ({"type": "boolean"}, "true", True),
        ({"type": "boolean"}, "False", False),
        ({"type": "boolean"}, "TRUE", True),
        *((TEXT, each, each) for each in ("True", "+47", ".5")),
        *((INTEGER, each, each) for each in ("+01", "+-1", ".5", str(2**60))),
        ({"anyOf": [INTEGER, {"type": "null"}]}, "null", None),
        ({"enum": [1, 2]}, "2", 2),
        ({"type": "object"}, '{"a": "1"}', {"a": "1"}),
        ({"type": "array", "items": INTEGER}, '["1", 2]', [1, 2]),
        ({"type": "array", "prefixItems": [TEXT, INTEGER]}, ["1", "1"], ["1", 1]),
        ({"additionalProperties": {"$ref": "#/properties/n"}}, {"a": "1"}, {"a": 1}),
        *((INTEGER, each, each) for each in ("1.5", "01", "1x", "true", "", "NaN", "-Infinity")),
        ({"type": "boolean"}, "1", "1"),
        (TEXT, "1", "1"),
        ({}, "1", "1"),
        ({"type": ["integer", "string"]}, "1", "1"),
        ({"type": "double"}, "1", "1"),
        ({"enum": [1, "1"]}, "1", "1"),
        ({"oneOf": [INTEGER, {"$ref": "#/nowhere"}]}, "1", "1"),
        ({"anyOf": [INTEGER, {"$ref": "#/properties/x"}]}, "1", "1"),
        ({"anyOf": [{"properties": {"a": INTEGER}}, {"type": "object"}]}, {"a": "1"}, {"a": "1"}),
        ({"patternProperties": {"a": TEXT}, "additionalProperties": INTEGER}, *[{"a": "1"}] * 2),
    ],
)
def test_a_string_becomes_what_it_spells_only_where_no_string_is_wanted(relay, schema, given, sent):
    relay.agent(rpc.request(1, "tools/list", {"_meta": META}))
    relay.gateway(rpc.result(1, listing(x=schema, n=INTEGER)))
    assert json.dumps(relay.agent(call(2, x=given))) == json.dumps([[], [call(2, x=sent)]])


def test_the_tools_are_listed_for_a_call_that_may_need_them_and_again_after_a_review(relay):
    assert relay.agent(call(1, x="one")) == ([], [call(1, x="one")])
    for identifier, schema, sent in (2, INTEGER, 1), (4, TEXT, "1"):
        _, [asked] = relay.agent(call(identifier, x="1"))
        answer = rpc.result(asked["id"], listing(x=schema))
        assert relay.gateway(answer) == ([], [call(identifier, x=sent)])
        assert relay.agent(call(identifier + 1, x="1")) == ([], [call(identifier + 1, x=sent)])
        assert relay.gateway(rpc.notification(mcp.TOOLS_REVIEWED, {})) == ([], [])


def test_a_tool_that_the_clients_listing_left_out_is_converted_too(relay):
    """A tool for an app's page is listed only to a request that declares the extension."""

    def client_lists(identifier):
        relay.agent(rpc.request(identifier, "tools/list", {"_meta": META}))
        relay.gateway(rpc.result(identifier, {"tools": []}))

    client_lists(1)
    _, [asked] = relay.agent(call(2, x="1"))
    assert relay.gateway(rpc.result(asked["id"], listing(x=INTEGER))) == ([], [call(2, x=1)])
    client_lists(3)
    assert relay.agent(call(4, x="1")) == ([], [call(4, x=1)])
    relay.gateway(rpc.notification(mcp.TOOLS_REVIEWED, {}))
    client_lists(5)
    assert relay.agent(call(6, x="1"))[1][0]["method"] == "tools/list"


def test_a_cancellation_overtakes_the_calls_that_wait_for_the_tools(relay):
    _, [asked] = relay.agent(call(1, x="1"))
    assert relay.agent(call(2, x="two")) == relay.agent(call(3, x="three")) == ([], [])
    for target in 1, 2, 99:
        cancel = rpc.notification("notifications/cancelled", {"requestId": target})
        assert relay.agent(cancel) == ([], [cancel])
    assert relay.gateway(rpc.result(asked["id"], listing(x=TEXT))) == ([], [call(3, x="three")])


def test_a_call_that_waits_for_the_tools_is_not_sent_if_the_gateway_goes(relay):
    relay.agent(call(1, x=0.5))
    out = relay.translator.gateway_lost("Gone.", sent=True)
    [answer] = map(json.loads, out.to_agent)
    assert answer["id"] == 1 and "was not sent" in answer["error"]["message"]
