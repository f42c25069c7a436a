"""Resources, prompts, notifications and cancellation."""

import pytest

from tests.support.client import NS, code_of, eventually, text_of
from tests.support.gateway import puppet

ERAS = ("modern", "legacy")
CLAIM = 'grant = "allow"\nmethods = { "prompts/get" = "deny" }'
FEATURES = {
    "capabilities": {"tools": {}, "resources": {"subscribe": True}, "prompts": {}, "logging": {}},
    "on": {
        "resources/list": "result = {'resources': [{'uri': 'a:b', 'name': 'b'}]}",
        "resources/read": "result = {'contents': [{'uri': 'a:b', 'text': 'read'}]}",
        "resources/subscribe": "result = {}",
        "prompts/list": "result = {'prompts': [], 'asked': list(request['params'])}",
    },
}


@pytest.fixture(scope="module")
def gateway(deploy_for_module):
    gateway = deploy_for_module("".join(puppet(era, era) for era in ERAS))
    for era in ERAS:
        gateway.instruct(era, **FEATURES)
    assert code_of(gateway.client("modern").request("resources/read", uri="a:b")) == -31007
    gateway.declare("".join(puppet(era, era, CLAIM) for era in ERAS))
    return gateway


pairings = pytest.mark.parametrize(("era", "server"), [(a, b) for a in ERAS for b in ERAS])


@pairings
def test_lists_pass_and_reads_are_governed(gateway, era, server):
    client, before = gateway.client(server, era), len(gateway.calls())
    listed = client.request("resources/list")["result"]
    assert (listed["resources"][0]["uri"], listed["ttlMs"]) == ("a:b", 0)
    assert "smuggled" not in client.request("prompts/list", smuggled=1)["result"]["asked"]
    read = client.request("resources/read", uri="a:b")["result"]
    assert read["contents"][0]["text"] == "read"
    assert server == "modern" or (read["ttlMs"], read["cacheScope"]) == (0, "private")
    assert code_of(client.request("prompts/get", name="x")) == -31001
    assert [(row["method"], row["outcome"]) for row in gateway.calls()[before:]] == [
        ("resources/read", "succeeded"),
        ("prompts/get", "denied"),
    ]


@pairings
def test_progress_and_logs_reach_only_who_asked(gateway, era, server):
    client = gateway.client(server, era)
    if era == "legacy":
        client.request("logging/setLevel", level="warning")
    code = """
for token in ("mine", "another's"):
    send(method="notifications/progress", params={"progressToken": token, "progress": 0.5})
for level in ("info", "error"):
    send(method="notifications/message", params={"level": level, "data": level})
send(method="notifications/made-up", params={})
"""
    meta = {"progressToken": "mine"} | ({NS + "logLevel": "warning"} if era == "modern" else {})
    client.request("tools/call", name="run", arguments={"code": code}, _meta=meta)
    assert [each["params"] for each in client.others] == [
        {"progressToken": "mine", "progress": 0.5},
        {"level": "error", "data": "error"},
    ]


@pairings
def test_subscriptions(gateway, era, server):
    client = gateway.client(server, era)
    method = "subscriptions/listen" if server == "modern" else "resources/subscribe"
    uri = f"a:{era}"
    if era == "legacy":
        assert client.request("resources/subscribe", uri=uri)["result"] == {}
    else:
        wanted = {"resourceSubscriptions": [uri], "resourcesListChanged": True}
        listen = client.send("subscriptions/listen", notifications=wanted)
        accepted = client.notice("notifications/subscriptions/acknowledged")["params"]
        assert accepted == {"notifications": wanted, "_meta": {NS + "subscriptionId": listen}}
    eventually(lambda: uri in str(gateway.received(server, method)))
    code = f"""
for uri in ("a:other", {uri!r}):
    send(method="notifications/resources/updated", params={{"uri": uri}})
send(method="notifications/resources/list_changed")
send(method="notifications/tools/list_changed")
"""
    client.call("run", code=code)
    assert [(each["method"], each["params"].get("uri")) for each in client.others] == [
        ("notifications/resources/updated", uri),
        ("notifications/resources/list_changed", None),
    ]


@pairings
def test_a_cancelled_call_gets_its_terminal_event_and_no_answer(gateway, era, server):
    client, mark = gateway.client(server, era), f"result = None # {era}"
    identifier = client.start("run", code=mark)
    eventually(lambda: mark in str(gateway.received(server)))
    before = len(gateway.received(server, "notifications/cancelled"))
    client.post(method="notifications/cancelled", params={"requestId": identifier})
    eventually(lambda: len(gateway.received(server, "notifications/cancelled")) > before)
    row = eventually(lambda: [row for row in gateway.calls()[-1:] if row.get("code") == -31009])[0]
    assert (row["outcome"], row["why"]) == ("unknown", "The client cancelled it.")
    assert text_of(client.call("echo", text="next")) == "next"
    assert not client.others


def test_a_call_cancelled_before_its_release_is_never_sent(gateway):
    stall = "while not os.path.exists('go'): time.sleep(0.01)\nresult = {'tools': TOOLS}"
    gateway.instruct("modern", **FEATURES | {"on": {"tools/list": stall}})
    client = gateway.client("modern")
    identifier = client.start("echo", text="never")
    client.post(method="notifications/cancelled", params={"requestId": identifier})
    client.request("server/discover")  # so the cancellation has been read
    (gateway.home / "servers/modern/go").touch()
    client.call("echo", text="later")
    assert "never" not in str(gateway.received("modern"))
    assert [row["code"] for row in gateway.calls() if row["outcome"] == "cancelled"] == [-31006]
    gateway.instruct("modern", **FEATURES)


def test_a_review_announces_itself_as_a_list_change(gateway):
    older, newer = gateway.client("modern", "legacy"), gateway.client("modern")
    newer.send("subscriptions/listen", notifications={"toolsListChanged": True})
    newer.notice("notifications/subscriptions/acknowledged")
    older.request("tools/list")
    gateway.declare(puppet("modern", "modern", CLAIM + '\ntools = { echo = "deny" }'))
    for client in (older, newer):
        client.notice("notifications/tools/list_changed")
        assert "echo" not in str(client.request("tools/list"))
