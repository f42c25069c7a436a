"""Input requests, roots, sampling and tasks."""

import json

import pytest

from harness.client import META, NS, code_of, text_of
from harness.gateway import puppet
from harness.sdks import call, drive
from tests.markers import needs_node

ERAS = ("modern", "legacy")
FORM = {
    "message": "Who?",
    "requestedSchema": {"type": "object", "properties": {"name": {"type": "string"}}},
}
SAMPLE = {"messages": [{"role": "user", "content": {"type": "text", "text": "hi"}}], "maxTokens": 9}
TASKS = {"_meta": {NS + "clientCapabilities": {"extensions": {NS + "tasks": {}}}}}


def asking(era, method, params):
    """Code for a puppet that asks the client one thing, and returns the answer as text."""
    if era == "legacy":
        return (
            f"got = ask({method!r}, **{params!r}); result = text(got.get('result') or got['error'])"
        )
    question = {"q": {"method": method, "params": params}}
    wanted = {"resultType": "input_required", "inputRequests": question, "requestState": "s"}
    return (
        "given = request['params'].get('inputResponses')\n"
        f"result = text(given['q']) if given else {wanted!r}"
    )


@pytest.fixture(scope="module")
def gateway(deploy_for_module):
    granted = 'grant = "allow"\nsampling = true\nroots = ["/srv/granted"]'
    servers = [puppet(era, era) + puppet(f"{era}-granted", era, granted) for era in ERAS]
    return deploy_for_module("".join(servers))


@pytest.mark.parametrize("server", ERAS)
@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize("sdk", ["python", pytest.param("typescript", marks=needs_node)])
def test_elicitation_sampling_and_roots_in_every_pairing(gateway, sdk, era, server):
    questions = [
        ("elicitation/create", FORM),
        ("sampling/createMessage", SAMPLE),
        ("roots/list", {}),
    ]
    steps = [call("run", code=asking(server, *each)) for each in questions]
    outcomes = drive(sdk, era, gateway.connect_command(f"{server}-granted"), steps, ["file:///"])
    elicited, sampled, roots = (json.loads(text_of(each)) for each in outcomes)
    assert elicited == {"action": "accept", "content": {"name": "Ada"}}
    assert sampled["content"]["text"] == "sampled"
    assert roots == {"roots": [{"uri": "file:///srv/granted"}]}


@pytest.mark.parametrize("server", ERAS)
def test_each_retry_is_decided_afresh(gateway, server):
    client, arguments = gateway.client(server), {"code": asking(server, "elicitation/create", FORM)}
    wanted = client.call("run", **arguments)["result"]
    first = gateway.last_call()["record"]
    assert first["terminal"]["event"]["state"] == "unknown"
    retry = {"name": "run", "arguments": arguments, "requestState": wanted["requestState"]}
    retry["inputResponses"] = {name: {"action": "decline"} for name in wanted["inputRequests"]}
    gateway.run("halt")
    assert code_of(client.request("tools/call", **retry)) == -31001
    gateway.run("resume")
    assert json.loads(text_of(client.request("tools/call", **retry))) == {"action": "decline"}
    request = gateway.last_call()["record"]["decision_request"]
    assert request["message_id"] != first["decision_request"]["message_id"]
    assert {"input_responses_digest", "request_state_digest"} < request["extensions"][0][
        "value"
    ].keys()


def test_a_used_request_state_never_runs_a_legacy_tool_again(gateway):
    client, before = gateway.client("legacy"), len(gateway.received("legacy"))
    answer = client.request("tools/call", name="echo", arguments={}, requestState="made up")
    assert code_of(answer) == -32602
    assert len(gateway.received("legacy")) == before


@pytest.mark.parametrize("server", ERAS)
def test_sampling_is_off_unless_granted(gateway, server):
    client = gateway.client(server, "legacy", capabilities={"sampling": {}})
    answer = client.call("run", code=asking(server, "sampling/createMessage", SAMPLE))
    assert (
        "sampling" in answer["error"]["message"]
        if server == "modern"
        else "-32601" in text_of(answer)
    )
    assert not client.others


@pytest.mark.parametrize("roots", [[{"uri": "file:///"}], [{"uri": "file:///srv/granted/.."}], "/"])
def test_an_agent_cannot_widen_a_servers_roots(gateway, roots):
    offer = {"q": {"roots": roots}}
    answer = gateway.client("modern-granted").request(
        "tools/call", name="echo", inputResponses=offer
    )
    assert code_of(answer) == -31001


@pytest.mark.parametrize("method", ["ping", "roots/list", "elicitation/create", "made/up"])
def test_every_request_of_a_legacy_server_is_answered(gateway, method):
    client = gateway.client("legacy", "legacy")
    answer = json.loads(text_of(client.call("run", code=f"result = text(ask({method!r}))")))
    assert ("result" in answer) == (method in ("ping", "roots/list"))


def test_a_task_is_governed_under_its_creators_mapping_and_only_for_its_connection(gateway):
    task = {"taskId": "t1", "status": "working", "ttlMs": 1000}
    done = task | {"status": "completed", "result": {"content": []}}
    on = {
        "tasks/get": f"result = {done}",
        "tasks/update": "result = {}",
        "tasks/cancel": "result = {}",
    }
    gateway.instruct("modern", on=on)
    client, stranger = gateway.client("modern"), gateway.client("modern")
    code = f"result = {task | {'resultType': 'task'}}"
    assert client.request("tools/call", name="run", arguments={"code": code}, **TASKS)["result"][
        "taskId"
    ]
    for method in on:
        assert code_of(stranger.request(method, taskId="t1", **TASKS)) == -31007
        assert code_of(client.request(method, taskId="t2", **TASKS)) == -31007
    assert client.request("tasks/get", taskId="t1", **TASKS)["result"]["status"] == "completed"
    assert "result" in client.request("tasks/cancel", taskId="t1", **TASKS)
    assert "result" in client.request("tasks/update", taskId="t1", inputResponses={}, _meta=META)
    binding = gateway.last_call()["record"]["decision_request"]["extensions"][0]["value"]
    assert (binding["method"], binding["tool"]) == ("tasks/update", "run")


def test_an_overlong_task_id_is_not_remembered(gateway):
    client, code = gateway.client("modern"), "result = {'resultType': 'task', 'taskId': 't' * 5000}"
    task = client.call("run", code=code)["result"]["taskId"]
    assert code_of(client.request("tasks/get", taskId=task)) == -31007


def test_an_older_servers_task_is_not_recorded_as_a_success(gateway):
    code = "result = {'task': {'taskId': 't', 'status': 'working'}}"
    gateway.client("legacy").request("tools/call", name="run", arguments={"code": code}, task={})
    assert gateway.calls()[-1]["outcome"] == "unknown"


def test_a_flood_of_roots_does_not_swell_the_decision_request(gateway):
    offer = {str(n): {"roots": [0] * 200} for n in range(200)}
    answer = gateway.client("modern").request("tools/call", name="echo", inputResponses=offer)
    assert code_of(answer) == -31001
    assert len(gateway.last_call()["record"]["decision_request"]["constraints"]["roots"]) < 300
