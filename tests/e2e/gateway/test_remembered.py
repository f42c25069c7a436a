"""Bounds that ask, remembered answers, timed approvals of a server, and links under `inside`."""

import base64
import json
import os

import pytest

from harness.client import code_of, eventually, text_of
from harness.gateway import puppet

RULES = """
@ask forbid (principal, action == Action::"echo", resource)
when { context.arguments has text && context.arguments.text == "ruled" };
forbid (principal, action == Action::"echo", resource)
when { context.arguments has text && context.arguments.text == "banned" };
"""
CLAIM = """
share = ["{folder}"]
[servers.p.tools]
echo = {{ grant = "allow", otherwise = "ask", one_of = {{ text = ["listed"] }} }}
read = {{ grant = "allow", inside = {{ path = "{folder}/in" }} }}
write = {{ grant = "allow", otherwise = "ask", inside = {{ path = "{folder}/in" }} }}
run = "ask"
"""


def declare(gateway, more=""):
    settings = 'rules = "rules.cedar"\n[limits]\napproval_wait_seconds = 0\n'
    gateway.declare(settings + puppet(more=more + CLAIM.format(folder=gateway.project)))


@pytest.fixture(scope="module")
def gateway(deploy_for_module):
    gateway = deploy_for_module(serve=False)
    gateway.project = gateway.folder / "project"
    (gateway.project / "in").mkdir(parents=True)
    (gateway.project / "secret").write_text("secret")
    (gateway.project / "in" / "plain").write_text("plain")
    for path in [gateway.project, *gateway.project.rglob("*")] if gateway.separate else ():
        os.chown(path, gateway.agent.uid, gateway.agent.gid)
    (gateway.home / "rules.cedar").write_text(RULES)
    declare(gateway)
    return gateway.serve()


@pytest.fixture
def client(gateway):
    return gateway.client()


def asks(client, tool="echo", **arguments):
    """The id that the agent is told."""
    response = client.call(tool, **arguments)
    assert code_of(response) == -31003
    return response["error"]["message"].split("as request ")[1][:8]


def remember(gateway, client, text, *options):
    shown = gateway.run("approve", asks(client, text=text), "--remember", *options).stdout
    assert text_of(client.call("echo", text=text)) == text
    return shown


def earlier_approvals(gateway):
    """What the last call's own bundle says that it passed on."""
    envelopes = gateway.last_call()["bundle"]["envelopes"]
    payloads = [json.loads(base64.b64decode(each["payload"])) for each in envelopes]
    (prepared,) = [each for each in payloads if each.get("event_type") == "release_prepared"]
    return [each for entry in prepared["extensions"] for each in entry["value"]["approvals"]]


def test_a_value_asks_until_it_is_remembered_and_again_once_forgotten(gateway, client):
    assert text_of(client.call("echo", text="listed")) == "listed"
    assert earlier_approvals(gateway) == []
    gateway.run("approve", asks(client, text="ann"))
    assert text_of(client.call("echo", text="ann")) == "ann"

    shown = remember(gateway, client, "ann")
    assert "  target: urn:ecl-sidecar:server:p:tool:echo\n" in shown
    assert "grant `allow`" in shown and '  new in `text`: "ann"\n' in shown
    gateway.stop()
    client = gateway.serve().client()
    assert text_of(client.call("echo", text="ann")) == "ann"
    (answer,) = gateway.json("remembered")
    assert (answer["value"], earlier_approvals(gateway)) == ('"ann"', [answer])
    for other in ("Ann", "ann ", "\N{CYRILLIC SMALL LETTER A}nn"):
        request = asks(client, text=other)
    assert 'new in `text`: "\\u0430nn"' in gateway.run("reject", request).stdout

    gateway.run("forget", answer["id"][:8])
    asks(client, text="ann")
    gateway.run("verify")


def test_an_answer_ends_with_its_time_and_with_the_review_of_its_server(gateway, client):
    remember(gateway, client, "brief", "--for", "1s")
    eventually(lambda: "error" in client.call("echo", text="brief"))
    remember(gateway, client, "bob")
    assert [each["value"] for each in gateway.json("remembered")] == ['"bob"']
    declare(gateway, 'env = { ACCOUNT = "other" }')
    asks(client, text="bob")
    assert gateway.json("remembered") == []


def test_no_approval_overrides_a_rule_a_denial_or_a_halt(gateway, client):
    remember(gateway, client, "ruled")
    request = asks(client, "run", code="pass")
    assert "no bound" in gateway.run("approve", request, "--remember", check=False).stderr

    gateway.run("approve", "--server", "p", "--for", "1h")
    assert "result" in client.call("run", code="pass ")
    assert text_of(client.call("echo", text="anyone")) == "anyone"
    assert [each["tool"] for each in earlier_approvals(gateway)] == ["echo"]
    asks(client, text="ruled")
    assert code_of(client.call("echo", text="banned")) == -31001
    assert code_of(client.call("read", path=f"{gateway.project}/secret")) == -31001
    gateway.run("halt")
    assert code_of(client.call("echo", text="anyone")) == -31001
    gateway.run("resume")

    gateway.run("approve", "--server", "p", "--for", "0s")
    asks(client, text="anyone")


def test_a_link_does_not_lead_out_of_the_folder(gateway, client):
    folder = gateway.project / "in"
    (folder / "near").symlink_to("plain")
    (folder / "far").symlink_to("../secret")
    assert text_of(client.call("read", path=f"{folder}/near")) == "plain"
    assert code_of(client.call("read", path=f"{folder}/far")) == -31001
    assert "symbolic link" in gateway.calls()[-1]["why"]
    request = asks(client, "write", path=f"{folder}/far", text="x")
    assert "symbolic link" in gateway.run("approve", request, "--remember", check=False).stderr


def test_no_answer_covers_a_link_that_was_made_after_it(gateway, client):
    path = gateway.project / "notes"
    gateway.run("approve", asks(client, "write", path=str(path), text="1"), "--remember")
    path.symlink_to("secret")
    asks(client, "write", path=str(path), text="1")
    asks(client, "write", path=str(path), text="2")
    assert (gateway.project / "secret").read_text() == "secret"
    path.unlink()
    assert "result" in client.call("write", path=str(path), text="3")


def test_nor_does_one_under_one_of_as_a_review_suggests_it(gateway, client):
    path = gateway.project / "draft"
    remember(gateway, client, str(path))
    path.symlink_to("secret")
    forms = [str(path), "draft", "in/../draft", "~/project/draft"]
    for text in [*forms, "in/plain", "é" * 200]:
        asks(client, text=text)
    lines = gateway.run("pending").stdout.splitlines()
    linked = [line.split('"')[1] for line in lines if "`text`: " in line and "symbolic" in line]
    assert linked == forms
