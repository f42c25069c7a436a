"""What the revisions before 2026-07-28 promise, and the adapters on either side must keep."""

import json

import pytest

from harness.client import NS, code_of, eventually, text_of
from harness.gateway import puppet

FORM = {"message": "Who?", "requestedSchema": {"type": "object", "properties": {}}}
WAIT = "while not os.path.exists({0!r}): time.sleep(0.01)\n"
ASK = f"result = text(ask('elicitation/create', **{FORM}))"
DECLINE = {"action": "decline"}


@pytest.fixture(scope="module")
def gateway(deploy_for_module):
    gateway = deploy_for_module(puppet(era="legacy"))
    gateway.instruct(
        capabilities={"tools": {}, "logging": {}}, on={"logging/setLevel": "result = {}"}
    )
    gateway.run("review", "--yes")
    return gateway


def touch(gateway, name):
    (gateway.home / "servers/p" / name).touch()


@pytest.mark.parametrize("ending", ["answers", "cancels"])
def test_a_question_is_answered_though_the_call_that_carried_it_has_ended(gateway, ending):
    client = gateway.client(era="legacy", capabilities={"elicitation": {}})
    asking = client.start("run", code=WAIT.format(f"ask-{ending}") + ASK)
    eventually(lambda: f"ask-{ending}" in str(gateway.received()))
    finish = (
        "send(id=request['id'], result=text('other')); result = None\n"
        "send(method='notifications/message', params={'level': 'error', 'data': 'ended'})"
    )
    begin = f"open('ask-{ending}', 'w')\n"
    other = client.start("run", code=begin + WAIT.format(f"end-{ending}") + finish)
    question = client.notice("elicitation/create")
    touch(gateway, f"end-{ending}")
    client.notice("notifications/message")
    if ending == "answers":
        client.post(id=question["id"], result=DECLINE)
        assert text_of(client.answer(other)) == "other"
    else:
        client.post(method="notifications/cancelled", params={"requestId": other})
    got = json.loads(text_of(client.answer(asking)))
    assert got["result"] == DECLINE if ending == "answers" else "error" in got


def test_a_refused_answer_does_not_hide_that_the_call_began(gateway):
    client = gateway.client(era="legacy", capabilities={"elicitation": {}})
    identifier = client.start("run", code=ASK + "; open('told', 'w').write(str(result))")
    question = client.notice("elicitation/create")
    gateway.run("halt")
    try:
        client.post(id=question["id"], result=DECLINE)
        message = client.answer(identifier)["error"]["message"]
    finally:
        gateway.run("resume")
    assert "may have run in part" in message
    assert "The call was not sent" not in message
    told = gateway.home / "servers/p/told"
    assert "error" in eventually(lambda: told.exists() and told.read_text())


def test_a_call_whose_server_died_during_a_question_may_have_run(gateway):
    client = gateway.client(era="legacy", capabilities={"elicitation": {}})
    identifier = client.start("run", code=ASK)
    question = client.notice("elicitation/create")
    client.call("run", code="os._exit(1)")
    client.post(id=question["id"], result=DECLINE)
    assert "may have run in part" in client.answer(identifier)["error"]["message"]


@pytest.mark.parametrize("era", ["modern", "legacy"])
def test_the_server_is_told_the_lowest_level_that_an_admitted_call_asked_for(gateway, era):
    client, before = gateway.client(era=era), len(gateway.received("p", "logging/setLevel"))

    def told(level, tool="echo"):
        if level and era == "legacy":
            client.request("logging/setLevel", level=level)
        meta = {NS + "logLevel": level} if level and era == "modern" else {}
        client.request("tools/call", name=tool, _meta=meta)
        return [each["params"] for each in gateway.received("p", "logging/setLevel")[before:]]

    assert told(None) == told("debug", tool="unreviewed") == []
    assert told("error") == told("alert") == [{"level": "error"}]
    assert told("debug") == [{"level": "error"}, {"level": "debug"}]
    assert not client.others


def test_a_servers_batch_is_taken_apart(gateway):
    code = """
ANSWERS["b"] = queue.Queue()
raw(json.dumps([{"jsonrpc": "2.0", "id": "b", "method": "ping"}]) + "\\n")
answer = {"jsonrpc": "2.0", "id": request["id"], "result": text(ANSWERS["b"].get())}
raw(json.dumps([[answer | {"result": text("nested")}], answer]) + "\\n"); result = None
"""
    assert json.loads(text_of(gateway.client().call("run", code=code)))["result"] == {}


def test_structured_output_of_null_does_not_stand_in_for_the_text(gateway):
    answer = gateway.client(era="legacy").call("run", code="result['structuredContent'] = None")
    assert text_of(answer) == "done"
    assert "structuredContent" not in answer["result"]


def test_an_older_client_starts_no_task_that_it_could_not_follow(gateway):
    client = gateway.client(era="legacy")
    client.request("tools/call", name="echo", task={"ttl": 1000}, arguments={"text": "t"})
    assert gateway.received()[-1]["params"].keys() == {"name", "arguments"}
    assert code_of(client.request("tasks/get", taskId="t")) == -31007
