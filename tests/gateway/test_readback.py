"""Confirming writes by reading them back."""

import base64
import json

import pytest

from tests.support.client import code_of, text_of
from tests.support.gateway import puppet

CONTROLS = """grant = "allow"
require_read_back = true
[servers.p.tools]
read = { read_only = true }
[servers.p.tools.write.read_back]
tool = "read"
arguments = { path = "/arguments/path" }
match = { "/content/0/text" = "/arguments/text" }
"""


@pytest.fixture(scope="module")
def gateway(deploy_for_module):
    return deploy_for_module(puppet(more=CONTROLS))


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
    gateway.instruct()


def test_a_write_without_a_read_back_is_refused_before_dispatch(gateway):
    before = len(gateway.received())
    assert code_of(gateway.client().call("run", code="pass")) == -31001
    assert len(gateway.received()) == before
