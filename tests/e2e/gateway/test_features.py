"""Resources, prompts, notifications and cancellation, and what crossing eras does to them."""

import json

import pytest

from harness.client import NS, code_of, eventually, text_of
from harness.gateway import puppet
from harness.sdks import call, drive
from tests.markers import needs_node

ERAS = ("modern", "legacy")
CLAIM = 'grant = "allow"\nsampling = true\nmethods = { "prompts/get" = "deny" }'
FORM = {"message": "Who?", "requestedSchema": {"type": "object", "properties": {}}}
LINK = {"mode": "url", "message": "Sign in.", "url": "https://example.com/"}
COUNT = {"name": "count", "inputSchema": {"type": "object"}, "outputSchema": {"type": "array"}}
WAIT = "while not os.path.exists({0!r}): time.sleep(0.01)\n"
FEATURES = {
    "capabilities": {"tools": {}, "resources": {"subscribe": True}, "prompts": {}, "logging": {}}
    | {"completions": {}},
    "tools": [COUNT],
    "on": {
        "resources/list": "result = {'resources': [{'uri': 'a:b', 'name': 'b'}]}",
        "resources/read": "result = {'contents': [{'uri': 'a:b', 'text': 'read'}]}",
        "resources/subscribe": "result = {}",
        "completion/complete": "result = {'completion': {'values': ['a']}}",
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
    completed = client.request("completion/complete", ref={}, argument={})
    assert completed["result"]["completion"] == {"values": ["a"]}
    assert [(row["method"], row["outcome"]) for row in gateway.calls()[before:]] == [
        ("resources/read", "succeeded"),
        ("prompts/get", "denied"),
        ("completion/complete", "succeeded"),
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


def test_a_log_level_belongs_to_its_request(gateway):
    client = gateway.client("modern")
    log = "send(method='notifications/message', params={'level': 'info', 'data': 1})"
    code = WAIT.format("log") + log
    meta = {NS + "logLevel": "info"}
    loud = client.send("tools/call", name="run", arguments={"code": code}, _meta=meta)
    client.request("tools/list")  # asks for no logs
    (gateway.home / "servers/modern/log").touch()
    client.answer(loud)
    client.call("run", code=log)
    assert [each["method"] for each in client.others] == ["notifications/message"]


def test_an_older_clients_log_level_holds_between_calls(gateway):
    client = gateway.client("legacy", "legacy")
    assert code_of(client.request("logging/setLevel", level="loud")) == -32602
    client.request("logging/setLevel", level="error")
    code = f"""
send(id=request["id"], result=text("done")); result = None
{WAIT.format("later")}
for level in ("info", "error"):
    send(method="notifications/message", params={{"level": level, "data": 1}})
"""
    client.call("run", code=code)
    client.request("tools/list")
    (gateway.home / "servers/legacy/later").touch()
    assert client.notice("notifications/message")["params"]["level"] == "error"


def test_a_subscription_waits_for_an_older_servers_handshake(gateway):
    hello = {"protocolVersion": "2025-11-25", "serverInfo": {"name": "puppet", "version": "1"}}
    slow = {"initialize": f"{WAIT.format('hello')}result = {hello}"}
    gateway.instruct("legacy", **FEATURES | {"on": FEATURES["on"] | slow})
    client, before = gateway.client("legacy", "legacy"), len(gateway.received("legacy", None))

    def methods():
        return [each["method"] for each in gateway.received("legacy", None)[before:]]

    client.request("tools/list")
    eventually(methods)
    client.request("resources/subscribe", uri="a:early")
    client.request("tools/list")
    (gateway.home / "servers/legacy/hello").touch()
    eventually(lambda: "resources/subscribe" in methods())
    gateway.instruct("legacy", **FEATURES)
    assert methods()[:3] == ["initialize", "notifications/initialized", "resources/subscribe"]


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
for uri in ("a:other", "{uri}s", "{uri}", "{uri}/part"):
    send(method="notifications/resources/updated", params={{"uri": uri}})
send(method="notifications/resources/list_changed")
send(method="notifications/tools/list_changed")
"""
    client.call("run", code=code)
    assert [(each["method"], each["params"].get("uri")) for each in client.others] == [
        ("notifications/resources/updated", uri),
        ("notifications/resources/updated", f"{uri}/part"),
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


@pytest.mark.parametrize("ending", ["cancels", "will not sample"])
def test_an_older_servers_question_is_answered_when_the_client_gives_up(gateway, ending):
    client = gateway.client("legacy", "legacy", capabilities={"elicitation": {}, "sampling": {}})
    method = "elicitation/create" if ending == "cancels" else "sampling/createMessage"
    code = f"got = ask({method!r}); open({ending!r}, 'w').write(str(got))"
    identifier = client.start("run", code=code)
    question = client.notice(method)
    if ending == "cancels":
        client.post(method="notifications/cancelled", params={"requestId": identifier})
        assert client.notice("notifications/cancelled")["params"] == {"requestId": question["id"]}
    else:
        client.post(id=question["id"], error={"code": -1, "message": "No."})
        assert "would not sample" in client.answer(identifier)["error"]["message"]
    told = gateway.home / "servers/legacy" / ending
    assert "error" in eventually(lambda: told.exists() and told.read_text())


def test_progress_follows_a_retrys_token(gateway):
    client = gateway.client("legacy")
    code = f"""
ask("elicitation/create", **{FORM})
send(method="notifications/progress", params={{"progressToken": "first", "progress": 1}})
"""
    params = {"name": "run", "arguments": {"code": code}}
    wanted = client.request("tools/call", **params, _meta={"progressToken": "first"})["result"]
    params["requestState"] = wanted["requestState"]
    params["inputResponses"] = {name: {"action": "decline"} for name in wanted["inputRequests"]}
    client.request("tools/call", **params, _meta={"progressToken": "second"})
    assert [each["params"]["progressToken"] for each in client.others] == ["second"]


def test_a_client_is_asked_only_what_it_can_be_asked(gateway):
    client = gateway.client("legacy")  # it names no mode of elicitation, so it has forms only
    answer = client.call("run", code=f"result = text(ask('elicitation/create', **{LINK}))")
    assert code_of(json.loads(text_of(answer))) == -32601
    asking = f"result = {{'completion': {{'values': list(ask('elicitation/create', **{FORM}))}}}}"
    gateway.instruct("legacy", **FEATURES | {"on": {"completion/complete": asking}})
    completed = client.request("completion/complete", ref={}, argument={})
    gateway.instruct("legacy", **FEATURES)
    assert "error" in completed["result"]["completion"]["values"]


def test_an_older_client_gets_the_id_that_a_link_must_have(gateway):
    client = gateway.client("modern", "legacy", capabilities={"elicitation": {"url": {}}})
    questions = {"q": {"method": "elicitation/create", "params": LINK}}
    client.start(
        "run", code=f"result = dict(resultType='input_required', inputRequests={questions})"
    )
    params = client.notice("elicitation/create")["params"]
    assert params.pop("elicitationId") and params == LINK


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize("sdk", ["python", pytest.param("typescript", marks=needs_node)])
def test_structured_output_that_is_no_object(gateway, sdk, era):
    steps = [("tools/list", {}), call("count", code="result['structuredContent'] = [1, 2]")]
    listed, counted = drive(sdk, era, gateway.connect_command("modern"), steps)
    assert "count" in [tool["name"] for tool in listed["result"]["tools"]]
    expected = [1, 2] if era == "modern" else {"result": [1, 2]}
    assert counted["result"]["structuredContent"] == expected


def test_a_review_announces_itself_as_a_list_change(gateway):
    older, newer = gateway.client("modern", "legacy"), gateway.client("modern")
    newer.send("subscriptions/listen", notifications={"toolsListChanged": True})
    newer.notice("notifications/subscriptions/acknowledged")
    older.request("tools/list")
    gateway.declare(puppet("modern", "modern", CLAIM + '\ntools = { echo = "deny" }'))
    for client in (older, newer):
        client.notice("notifications/tools/list_changed")
        assert "echo" not in str(client.request("tools/list"))
