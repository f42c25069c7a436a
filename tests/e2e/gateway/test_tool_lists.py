"""Tool lists as servers really give them, MCP Apps, and following the advice of each refusal."""

import re
import shlex

import pytest

from harness.client import NS, code_of, eventually, text_of
from harness.gateway import PUPPET, PYTHON, puppet

ERAS = ["modern", "legacy"]
UI = "io.modelcontextprotocol/ui"
SHOWS_APPS = {"extensions": {UI: {"mimeTypes": ["text/html;profile=mcp-app"]}}}
ADD = "TOOLS.append(tool('late', text='string', kg='number'))\n"
ANNOUNCE = "send(method='notifications/tools/list_changed')\n"


def follow(gateway, refusal, which=0, *more):
    """Runs a command that the refusal names."""
    commands = re.findall(r"`(?:sudo )?ecl-sidecar ([^`]*)`", refusal["error"]["message"])
    words = [each for each in shlex.split(commands[which])[2:] if each not in ("--", "COMMAND")]
    return gateway.run(*words, *more).stdout


def test_a_new_order_is_no_change_and_a_tool_listed_twice_is_one(deploy):
    def listing(names):
        schema = {"properties": {"text": {"enum": [*names]}}, "required": ["text", *names][::step]}
        tools = [{"name": "echo", "inputSchema": schema}] * 2
        gateway.instruct(on={"tools/list": f"result = {{'tools': {tools!r}}}"})

    gateway, step = deploy(puppet()), 1
    listing("ab")
    gateway.run("review", "--yes")
    step = -1
    listing("ba")
    client = gateway.client()
    assert text_of(client.call("echo", text="a", a=1, b=1)) == "a"
    assert "Nothing has changed" in gateway.run("review").stdout
    assert gateway.json("status")["servers"][0]["problem"] in (None, "")
    listing("ac")
    refusal = client.call("echo", text="a", a=1, b=1)
    assert code_of(refusal) == -31008
    follow(gateway, refusal, 0, "--yes")
    assert text_of(client.call("echo", text="c", a=1, c=1)) == "c"


@pytest.mark.parametrize(("era", "announces"), [("modern", False), ("legacy", True)])
def test_a_tool_that_a_call_enables_is_offered_by_the_next_review(deploy, era, announces):
    gateway, enable = deploy(puppet(era=era)), ADD + ANNOUNCE * announces
    client = gateway.client(era=era)
    client.call("run", code=enable)
    if announces:
        eventually((gateway.home / "late-tools/p.json").exists)
    refusal = client.call("late")
    assert code_of(refusal) == -31007
    eventually((gateway.home / "late-tools/p.json").exists)
    gateway.stop()
    assert "5 allow" in follow(gateway, refusal, 0, "--yes")
    (gateway.home / "late-tools/p.json").unlink()
    assert "Nothing has changed" in gateway.run("review").stdout

    client = gateway.serve().client(era=era)
    if announces:
        message = client.call("late")["error"]["message"]
        assert "call that enables it" in message and "ecl-sidecar --home" not in message
    client.call("run", code=enable)
    assert text_of(client.call("late", text="here", kg=0.5)) == "here"
    assert gateway.received()[-1]["params"]["arguments"]["kg"] == 0.5


@pytest.mark.parametrize("declares", [True, False])
def test_a_tool_that_appears_after_the_handshake_can_be_the_first_call(deploy, declares):
    gateway = deploy(puppet(era="legacy"))
    later = f"threading.Timer(0.3, exec, [{ADD + ANNOUNCE!r}, globals()]).start()"
    listing = f"result = {{'tools': TOOLS[:]}}\nif len(TOOLS) == 4: {later}"
    gateway.instruct(on={"tools/list": listing}, capabilities={"tools": {"listChanged": declares}})
    refusal = gateway.client().call("late")
    assert code_of(refusal) == -31007
    if declares:  # the review waits for it, and needs no client to have seen it
        gateway.clients[-1].close()
    else:
        eventually((gateway.home / "late-tools/p.json").exists)
    assert "5 allow" in follow(gateway, refusal, 0, "--yes")
    assert text_of(gateway.client().call("late", text="first")) == "first"


def test_the_advice_of_each_other_refusal_helps(deploy):
    gateway = deploy(puppet())
    client, claim = gateway.client(), gateway.home / "claim.toml"

    claim.write_text(puppet() + puppet("declared"))
    follow(gateway, gateway.client("declared").call("echo"), 1, "--yes")
    assert "result" in gateway.clients[-1].call("echo")
    refusal = gateway.client("absent").call("echo")
    follow(gateway, refusal, 0, "--grant", "allow", "--yes", "--", PYTHON, PUPPET)
    assert "result" in gateway.clients[-1].call("echo")

    (gateway.home / "claim.lock").write_text("{}")
    follow(gateway, client.call("echo"), 0, "--yes")
    assert "result" in client.call("echo")

    gateway.instruct(on={"tools/list": "error = {'code': 1, 'message': 'no database'}"})
    assert "no database" in follow(gateway, client.call("echo"))
    gateway.instruct(version="2", drop=["read"])
    follow(gateway, client.call("read"), 0, "--yes")
    assert "result" in client.call("echo")

    client.call("run", code="TOOLS[0]['description'] = 'Only in this process.'")
    refusal = client.call("echo")
    assert "Ask the user to reconnect" in refusal["error"]["message"]
    assert "Ask the user to run" not in refusal["error"]["message"]
    assert "result" in gateway.client().call("echo")

    gateway.instruct(version="2", tools=[{"name": "echo", "inputSchema": {"type": "object"}}])
    refusal = gateway.client().call("echo")  # a change that a reconnection does not undo
    assert "Ask the user to run" in refusal["error"]["message"]
    follow(gateway, refusal, 0, "--yes")
    assert "result" in gateway.clients[-1].call("echo")


@pytest.mark.parametrize("server_era", ERAS)
def test_a_server_offers_its_app_to_a_client_that_can_show_it(deploy, server_era):
    gateway = deploy(puppet(era=server_era))
    view = {"name": "view", "inputSchema": {}, "_meta": {"ui": {"resourceUri": "ui://p/view"}}}
    poll = {"name": "poll", "inputSchema": {}, "_meta": {"ui": {"visibility": ["app"]}}}
    page = {"uri": "ui://p/view", "mimeType": "text/html;profile=mcp-app", "text": "<p>"}
    offered = f"{UI!r} in json.dumps(request)"
    if server_era == "legacy":
        offered = f"{UI!r} in [each for each in open('received') if '\"initialize\"' in each][-1]"
    answers = {"resources/read": f"result = {{'contents': [{page!r}]}}"}
    answers["tools/list"] = f"result = {{'tools': TOOLS + {[view, poll]!r} * ({offered})}}"
    gateway.instruct(on=answers, capabilities={"tools": {}, "resources": {}})
    assert "6 allow" in gateway.run("review", "--yes").stdout

    for era in ERAS:
        client = gateway.client(era=era, capabilities=SHOWS_APPS)
        meta = {"_meta": {NS + "clientCapabilities": SHOWS_APPS}} if era == "modern" else {}
        hello = client.request("server/discover") if era == "modern" else client.hello
        assert hello["result"]["capabilities"]["extensions"] == {UI: {}}
        tools = client.request("tools/list", **meta)["result"]["tools"]
        assert view in tools and poll in tools
        assert client.request("resources/read", uri=page["uri"])["result"]["contents"] == [page]
        assert "result" in client.request("tools/call", name="poll", arguments={}, **meta)
        if server_era == "modern":
            sent = gateway.received()[-1]["params"]["_meta"][NS + "clientCapabilities"]
            assert sent["extensions"] == SHOWS_APPS["extensions"]
        plain = gateway.client(era=era).request("tools/list")["result"]["tools"]
        assert view in plain and poll not in plain
