"""Confirming writes by reading them back."""

import base64
import json

import pytest

from harness.client import code_of, text_of
from harness.gateway import puppet

CONTROLS = """grant = "allow"
require_read_back = true
[servers.p.tools]
read = { read_only = true }
[servers.p.tools.write.read_back]
tool = "read"
arguments = { path = "/arguments/path" }
match = { "/content/0/text" = "/arguments/text" }
"""


BY_RESULT = """grant = "allow"
[servers.NAME.tools.write.read_back]
tool = "echo"
match = { "/structuredContent" = "/result/structuredContent" }
"""
CONTROLLED = {
    "plain": "",
    "redacted": 'redact_fields = ["password"]\n',
    "quarantined": 'output = "quarantine"\n',
}


@pytest.fixture(scope="module")
def gateway(deploy_for_module):
    others = [
        puppet(name, "legacy" if line else "modern", line + BY_RESULT.replace("NAME", name))
        for name, line in CONTROLLED.items()
    ]
    return deploy_for_module(puppet(more=CONTROLS) + "".join(others))


def write(gateway, server, written, read):
    data = f"{written!r} if request['params']['name'] == 'write' else {read!r}"
    gateway.instruct(server, on={"tools/call": f"result['structuredContent'] = {data}"})
    return gateway.client(server).call("write")


def observed(gateway):
    """The write's line in the log, and its signed comparison."""
    row = gateway.calls()[-1]
    bundle = gateway.json("show", row["id"])["bundle"]
    assert "observations" not in bundle  # EBMP2-061: the gateway is no independent observer
    payloads = [json.loads(base64.b64decode(each["payload"])) for each in bundle["envelopes"]]
    (event,) = [each["event"] for each in payloads if each.get("event_type") == "verification"]
    return gateway.run("log", "-n", "1").stdout.split()[3], event["decision"]


def test_a_write_that_reads_back_is_confirmed(gateway):
    assert text_of(gateway.client().call("write", path="a", text="true")) == "true"
    assert observed(gateway) == ("confirmed", "pass")
    read, write = gateway.calls()[-2:]
    assert (read["tool"], read["related"]) == ("read", write["id"])


@pytest.mark.parametrize(
    ("reading", "outcome"),
    [
        ("result = text('other')", ("mismatch", "fail")),
        ("result = {'content': []}", ("mismatch", "fail")),
        ("result = text('lie') | {'isError': True}", ("mismatch", "fail")),
        ("error = {'code': 1, 'message': 'no'}", ("unconfirmed", "indeterminate")),
        ("os._exit(0)", ("unconfirmed", "indeterminate")),
    ],
)
def test_a_server_that_only_says_it_wrote_is_found_out(gateway, reading, outcome):
    gateway.instruct(on={"tools/call": f"if request['params']['name'] == 'read': {reading}"})
    answer = gateway.client().call("write", path=reading, text="lie")
    assert answer["result"]["isError"]
    assert "not confirmed" in text_of(answer)
    assert observed(gateway) == outcome
    assert "the server reported an error" not in gateway.calls()[-1]["why"]
    gateway.instruct()


@pytest.mark.parametrize(("read", "outcome"), [(2**60, "confirmed"), (2**60 + 1, "mismatch")])
def test_long_numbers_are_compared_digit_by_digit(gateway, read, outcome):
    write(gateway, "plain", {"id": 2**60, "a": 1}, {"a": 1, "id": read})
    assert observed(gateway)[0] == outcome


@pytest.mark.parametrize("server", ["redacted", "quarantined"])
@pytest.mark.parametrize(("read", "outcome"), [("hunter2", "confirmed"), ("hunter3", "mismatch")])
def test_the_read_is_compared_whole_and_stored_under_its_controls(gateway, server, read, outcome):
    answer = write(gateway, server, {"password": "hunter2"}, {"password": read})
    assert observed(gateway)[0] == outcome
    stored = gateway.json("show", (row := gateway.calls()[-2])["id"])
    assert row["tool"] == "echo" and "hunter" not in f"{stored} {answer}"
    assert row["id"] not in str(gateway.json("quarantine", "list"))


def test_a_write_does_not_look_done_by_becoming_a_task_or_something_unknown(gateway):
    done = "result = {'taskId': 't', 'status': 'completed', 'result': text('done')}"
    made = "result = request['params']['arguments']"
    gateway.instruct("plain", on={"tools/call": made, "tasks/get": done})
    client = gateway.client("plain")
    assert "isError" not in client.call("write", resultType="task", taskId="t")["result"]
    assert observed(gateway) == ("unconfirmed", "indeterminate")
    finished = client.request("tasks/get", taskId="t")["result"]
    for answer in (finished, client.call("write", resultType="other", content=[])):
        assert answer["result"]["isError"] and "not confirmed" in text_of(answer)


def test_a_review_refuses_a_pointer_that_leads_nowhere(deploy):
    gateway = deploy(serve=False)
    (gateway.home / "claim.toml").write_text(puppet(more=CONTROLS.replace("/arguments/", "/")))
    assert "Start it with /arguments" in gateway.run("review", "--yes", check=False).stderr


def test_a_write_without_a_read_back_is_refused_before_dispatch(gateway):
    before = len(gateway.received())
    assert code_of(gateway.client().call("run", code="pass")) == -31001
    assert len(gateway.received()) == before
