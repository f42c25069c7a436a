"""The legacy adapter as a state machine: lines in, lines out."""

import json
import subprocess
import sys

import pytest

from ecl_sidecar.adapter.interface import NO_INPUT, Superseded
from ecl_sidecar.adapter.legacy import LegacyAdapter
from ecl_sidecar.wire import mcp, rpc
from harness.client import META

INFO = {"name": "old", "version": 1.5}
DECLINE = {"inputResponses": {"input": {"action": "decline"}}}


def line(message):
    return message if isinstance(message, bytes) else json.dumps(message).encode()


def call(identifier, **more):
    return rpc.request(identifier, "tools/call", {"name": "t", "_meta": META} | more)


class Host:
    """Each method returns what goes to the server, and what goes to the gateway."""

    def __init__(self):
        self.adapter = LegacyAdapter([])
        self.initialize = self.gateway(rpc.request("d", "server/discover", {"_meta": META}))
        hello = {"protocolVersion": "2025-06-18", "serverInfo": INFO, "capabilities": {}}
        self.described = self.server(rpc.result("d", hello))

    def gateway(self, message):
        lines, commit = self.adapter.from_gateway(line(message))
        return self._read(commit(), lines)

    def server(self, message):
        return self._read(self.adapter.from_server(line(message)), [])

    def _read(self, out, lines):
        self.raw = [*lines, *out.to_server, *(each.item for each in out.to_gateway)]
        to_gateway = [json.loads(each.item) for each in out.to_gateway]
        return list(map(json.loads, lines + out.to_server)), to_gateway

    def park(self, identifier=1):
        self.gateway(call(identifier))
        _, [wanted] = self.server(rpc.request("q", "elicitation/create", {}))
        return {"requestState": wanted["result"]["requestState"]} | DECLINE


@pytest.fixture
def host():
    return Host()


def test_discovery_is_the_handshake(host):
    assert host.initialize[0][0]["method"] == "initialize"
    [initialized], [described] = host.described
    assert initialized["method"] == "notifications/initialized"
    assert described["result"]["supportedVersions"] == [mcp.REVISION]
    assert described["result"]["_meta"] == {mcp.SERVER_INFO: INFO}


def test_the_server_gets_only_its_own_revision(host):
    [sent], _ = host.gateway(call(1, _meta=META | {"progressToken": 7, mcp.LOG_LEVEL: "info"}))
    assert sent == call(1, _meta={"progressToken": 7})


def test_an_answer_keeps_every_digit_and_member(host):
    host.gateway(call(1))
    kept = [b'"n":1.50E+400', b'"a":1,"a":2', b'"s":"\\ud800"', b'"own":0.10', b'"trace":-0']
    answer = b'{"result":{%b,%b,%b,"_meta":{%b}},%b,"jsonrpc":"2.0","id":1}' % tuple(kept)
    _, [given] = host.server(answer)
    assert given["result"]["resultType"] == "complete"
    assert all(piece in host.raw[0] for piece in kept)


def test_a_retry_answers_the_question_once_and_gets_the_calls_result(host):
    retry = host.park()
    assert host.gateway(call(2, **retry)) == ([rpc.result("q", {"action": "decline"})], [])
    sent, [stale] = host.gateway(call(3, **retry))
    assert (sent, stale["error"]["code"]) == ([], mcp.INVALID_PARAMS)
    assert host.server(rpc.result(1, {}))[1][0]["id"] == 2


def test_a_retry_of_another_call_is_refused(host):
    sent, [stale] = host.gateway(call(2, **host.park(), name="other"))
    assert (sent, stale["error"]["code"]) == ([], mcp.INVALID_PARAMS)


def test_only_a_committed_retry_uses_up_the_question(host):
    retry = host.park()
    stopped = host.adapter.from_gateway(line(call(2, **retry)))
    assert host.gateway(call(3, **retry))[0]
    with pytest.raises(Superseded):
        stopped.commit()


@pytest.mark.parametrize("cancelled", [False, True])
def test_a_reused_id_does_not_get_the_earlier_calls_answer(host, cancelled):
    host.park(1)
    if cancelled:
        sent, _ = host.gateway(rpc.notification("notifications/cancelled", {"requestId": 1}))
        assert [each.get("id") or each["params"]["requestId"] for each in sent] == ["q", 1]
    [second], _ = host.gateway(call(1))
    assert host.server(rpc.result(1, {"of": "first"})) == ([], [])
    _, [answer] = host.server(rpc.result(second["id"], {"of": "second"}))
    assert (answer["id"], answer["result"]["of"]) == (1, "second")


def test_no_question_leaves_while_a_guarded_call_is_open(host):
    assert host.gateway(NO_INPUT) == ([], [])
    host.gateway(call(1))
    host.gateway(call(2))
    [refusal], passed = host.server(rpc.request("q", "elicitation/create", {}))
    assert ("error" in refusal, passed) == (True, [])
    host.server(rpc.result(1, {}))
    assert host.server(rpc.request("r", "elicitation/create", {}))[1][0]["id"] == 2


def test_the_oldest_parked_call_is_cancelled_at_the_limit(host):
    for identifier in range(64):
        host.park(identifier)
        host.server(rpc.result(identifier, {}))
    host.gateway(call(64))
    [refusal], _ = host.server(rpc.request("last", "elicitation/create", {}))
    assert (refusal["id"], "error" in refusal) == ("q", True)


def test_resources_are_subscribed_to_one_at_a_time(host):
    def listen(*uris):
        wanted = {"notifications": {"resourceSubscriptions": uris}}
        sent, seen = host.gateway(rpc.request("l", "subscriptions/listen", wanted))[0], set()
        while sent:
            [request] = sent
            seen.add((request["method"], request["params"]["uri"]))
            sent, _ = host.server(rpc.result(request["id"], {}))
        return seen

    assert listen("a", "b") == {("resources/subscribe", "a"), ("resources/subscribe", "b")}
    assert listen("b") == {("resources/unsubscribe", "a")}


@pytest.mark.parametrize("identifier", [None, [], {"a": 1}, True])
def test_a_request_without_a_usable_id_is_dropped(host, identifier):
    assert host.server(rpc.request(identifier, "ping", {})) == ([], [])


def test_a_supervisor_loads_little_for_it():
    code = "import sys, ecl_sidecar.adapter.pump; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"asyncio", "hashlib", "jiter", "orjson", "ecl_sidecar.ecl"} & set(loaded)
