"""Kinds of fault that users of other MCP gateways and proxies have met."""

import json

import pytest

from ecl_sidecar.claim.model import Limits
from harness.client import NS, code_of, text_of
from harness.gateway import puppet

ERAS = ("modern", "legacy")
# A definition that shows everything a server's tool list has been seen to vary with.
VARYING = """
with open("received") as lines:
    hellos = [each for each in map(json.loads, lines) if each.get("method") == "initialize"]
seen = [os.getuid(), os.getcwd(), sorted(os.environ.items()), hellos[-1]["params"]]
result = {"tools": [TOOLS[0] | {"description": str(seen)}]}
"""
FEATURES = {
    "capabilities": {"tools": {}, "resources": {}, "prompts": {}},
    "tools": [{"name": "files.search-all_2", "inputSchema": {"type": "object"}}],
    "on": {
        "resources/list": "result = {'resources': []}",
        "resources/templates/list": "result = {'resourceTemplates': []}",
        "prompts/list": "result = {'prompts': []}",
    },
}


@pytest.fixture(scope="module")
def gateway(deploy_for_module):
    more = 'grant = "allow"\ntools = { write = "deny" }'
    gateway = deploy_for_module("".join(puppet(era, era, more) for era in ERAS))
    for era in ERAS:
        gateway.instruct(era, **FEATURES)
    gateway.run("review", "--yes")
    return gateway


@pytest.mark.parametrize("server", ERAS)
def test_every_list_has_the_members_that_its_revision_requires(gateway, server):
    client = gateway.client(server)
    for method in ("server/discover", "tools/list", *FEATURES["on"]):
        result = client.request(method)["result"]
        assert (result["resultType"], result["ttlMs"]) == ("complete", 0)
        assert result["cacheScope"] == "private"
        assert result["_meta"][NS + "serverInfo"]["name"] == "puppet"


def test_no_process_gets_a_second_clients_handshake(gateway):
    before = len(gateway.received("legacy", "initialize"))
    clients = [gateway.client("legacy", "legacy") for _ in range(3)]
    for n, client in enumerate(clients):
        client.call("run", code=f"sys.modules['__main__'].n = {n}")
    assert [text_of(each.call("run", code="result = text(n)")) for each in clients] == list("012")
    assert len(gateway.received("legacy", "initialize")) - before == len(clients)


def test_servers_keep_their_tools_names_even_when_they_share_one(gateway):
    for server in ERAS:
        client = gateway.client(server)
        names = {tool["name"] for tool in client.request("tools/list")["result"]["tools"]}
        assert names == {"echo", "run", "read", "files.search-all_2"}
        client.call("files.search-all_2", text=server)
    for server in ERAS:
        assert gateway.received(server)[-1]["params"]["arguments"] == {"text": server}


def test_a_restarted_server_is_compared_with_its_review_again(gateway):
    gateway.instruct("modern", **FEATURES, ttlMs=600_000)
    client = gateway.client("modern")
    client.call("echo")
    gateway.instruct("modern", **FEATURES, version="2")
    client.call("run", code="os._exit(1)")
    answer = client.call("echo")
    gateway.instruct("modern", **FEATURES)
    assert code_of(answer) == -31008


def test_the_first_list_is_whole_before_the_server_has_started(gateway):
    gateway.instruct("legacy", on={"initialize": "result = None"})
    client = gateway.client("legacy", "legacy")
    listed = client.request("tools/list")["result"]
    client.close()
    gateway.instruct("legacy", **FEATURES)
    assert (len(listed["tools"]), "nextCursor" in listed) == (4, False)


def test_connect_needs_no_terminal_and_nothing_of_the_clients_environment(gateway):
    client = gateway.client("modern", env={}, cwd="/", start_new_session=True)
    assert text_of(client.call("echo", text="bare")) == "bare"


def test_an_answer_of_many_mebibytes_arrives_whole(gateway):
    answer = gateway.client("legacy", "legacy").call("run", code="result = text('x' * (14 << 20))")
    assert len(text_of(answer)) == 14 << 20


def test_a_message_alone_gives_the_cause_the_fate_and_the_next_step(gateway):
    client = gateway.client("modern")
    for answer, words in [
        (client.call("absent"), ("No reviewed tool", "not sent", "review modern")),
        (client.call("echo", text=[]), ("`text` must be a string", "not sent", "Correct")),
        (client.call("run", code="os._exit(7)"), ("status 7", "may have run", "Find out")),
    ]:
        assert all(each in answer["error"]["message"] for each in words), answer


def test_the_wait_for_approval_ends_before_clients_give_up():
    assert Limits().approval_wait_seconds < 60


def test_a_review_sees_the_tools_that_a_call_will(deploy, monkeypatch):
    gateway = deploy(puppet(era="legacy"))
    gateway.instruct(on={"tools/list": VARYING})
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    assert "elicitation" in gateway.run("review", "--yes").stdout
    capabilities = {"sampling": {}, "roots": {}}
    client = gateway.client(era="legacy", capabilities=capabilities, env={"TZ": "Europe/Oslo"})
    assert text_of(client.call("echo", text="same")) == "same"
    assert "Tokyo" not in json.dumps(client.request("tools/list"))
