"""A fixed token, against the official SDK's server in both eras."""

import json
import os

import pytest
from starlette.responses import Response

from harness.client import code_of, eventually, text_of
from harness.remote import remote, remote_echo
from harness.scripted_https import Scripted
from harness.sdk_http_server import Official
from harness.sdks import call, drive

ERAS = ("modern", "legacy")
TOKEN = "fixed-5d1c07be93a4"
eras = pytest.mark.parametrize("era", ERAS)


def wanting(token):
    return lambda it: None if it.headers.get("authorization") == f"Bearer {token}" else NO_ENTRY


NO_ENTRY = Response(status_code=401)


@pytest.fixture(scope="module")
def started(authority):
    with (
        Official(authority.issue()).start("modern") as modern,
        Official(authority.issue()).start("legacy") as legacy,
    ):
        yield {"modern": modern, "legacy": legacy}


@pytest.fixture(autouse=True)
def servers(started):
    for server in started.values():
        server.seen.clear()
        server.intercept = wanting(TOKEN)
    return started


@pytest.fixture(scope="module")
def proxy(authority):
    with Scripted(authority.server_context()) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def gateway(started, proxy, deploy_for_module, authority):
    gateway = deploy_for_module(serve=False)
    for era, server in started.items():
        options = ["--url", server.url, "--ca-file", authority.ca_file, "--grant", "allow"]
        gateway.run("add", era, *options, "--token", "--yes", stdin=f"{TOKEN}\n")
    names = ("HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy")
    unexempt = {"NO_PROXY": "", "no_proxy": ""}
    return gateway.serve(dict.fromkeys(names, proxy.origin) | unexempt)


@eras
@pytest.mark.parametrize("client", ERAS)
def test_an_sdk_client_calls_reads_and_is_asked(gateway, servers, client, era):
    steps = [call("echo", text="é\n" * 50_000), call("greet"), ("resources/list", {})]
    echoed, greeted, listed = drive("python", client, gateway.connect_command(era), steps)
    assert text_of(echoed) == "é\n" * 50_000
    assert text_of(greeted) == "Hello, Ada"
    assert [each["uri"] for each in listed["result"]["resources"]] == ["note://one"]
    assert bool(servers[era].got("initialize")) == (era == "legacy")


@eras
def test_progress_is_streamed_and_a_cancellation_reaches_the_tool(gateway, servers, era):
    client = gateway.client(era)
    waiting = client.send("tools/call", name="wait", arguments={}, _meta={"progressToken": "p"})
    assert client.notice("notifications/progress")["params"]["progress"] == 1
    assert text_of(client.call("echo", text="meanwhile")) == "meanwhile"
    client.post(method="notifications/cancelled", params={"requestId": waiting})
    eventually(lambda: servers[era].waits)
    assert bool(servers[era].got("notifications/cancelled")) == (era == "legacy")
    assert text_of(client.call("echo", text="after")) == "after"


@eras
def test_a_change_is_announced(gateway, era):
    client = gateway.client(era, "legacy")
    changed = {"jsonrpc": "2.0", "method": "notifications/resources/list_changed"}
    eventually(
        lambda: (
            text_of(client.call("touch"))
            and any(changed.items() <= each.items() for each in client.others)
        ),
        20,
    )


@eras
def test_calls_made_together_get_their_own_answers(gateway, era):
    client = gateway.client(era)
    waiting = {client.start("echo", text=str(n)): str(n) for n in range(24)}
    assert {each: text_of(client.answer(each)) for each in waiting} == waiting


@pytest.mark.parametrize(
    ("region", "header"),
    [
        ("north 1", "north 1"),
        ("", ""),
        ("Süd", "=?base64?U8O8ZA==?="),
        (" a", "=?base64?IGE=?="),
        ("a\r\nb: c", "=?base64?YQ0KYjogYw==?="),
        ("=?base64?a?=", "=?base64?PT9iYXNlNjQ/YT89?="),
    ],
)
def test_marked_arguments_are_repeated_in_headers(gateway, servers, region, header):
    assert text_of(gateway.client("modern").call("route", region=region, shard=-7)) == region
    (sent,) = servers["modern"].got()
    assert {name: value for name, value in sent.headers.items() if name.startswith("mcp-")} == {
        "mcp-protocol-version": "2026-07-28",
        "mcp-method": "tools/call",
        "mcp-name": "route",
        "mcp-param-region": header,
        "mcp-param-shard": "-7",
    }


@eras
def test_a_64_bit_integer_reaches_the_body_and_its_header_exactly(gateway, servers, era):
    shard = 2**63 - 1
    assert text_of(gateway.client(era).call("route", region="eu", shard=shard)) == "eu"
    (sent,) = servers[era].got()
    assert sent.fields["params"]["arguments"]["shard"] == shard
    assert sent.headers.get("mcp-param-shard") == (str(shard) if era == "modern" else None)


def test_a_session_is_used_replaced_when_it_expires_and_ended(gateway, servers):
    server, client = servers["legacy"], gateway.client("legacy")
    client.call("echo", text="first")
    first = server.got()[0].headers
    assert first["mcp-protocol-version"] == "2025-11-25"
    expired = {first["mcp-session-id"]: Response(status_code=404)}
    server.intercept = lambda it: expired.get(it.headers.get("mcp-session-id"))
    assert "ended the session. Try again" in client.call("echo", text="second")["error"]["message"]
    assert text_of(client.call("echo", text="second")) == "second"
    *_, second = (each.headers["mcp-session-id"] for each in server.got())
    assert second not in expired
    client.close()
    eventually(
        lambda: (
            ("DELETE", second) in [(s.verb, s.headers.get("mcp-session-id")) for s in server.seen]
        )
    )


@eras
def test_the_call_goes_as_it_came_under_the_gateways_credential_alone(gateway, servers, era):
    own = "agents-own-7c41"
    client = gateway.client(era, env=os.environ | {"TOKEN": own, "AUTHORIZATION": own})
    meta = {"authorization": f"Bearer {own}", "headers": {"Cookie": own}}
    client.request("tools/call", name="echo", arguments={"text": "x"}, _meta=meta)
    (sent,) = servers[era].got()
    call = gateway.last_call()["record"]["call"]
    if era == "legacy":  # the body must name no other revision than the header does
        call["params"]["_meta"] = meta
    assert sent.fields == call
    assert sent.headers["authorization"] == f"Bearer {TOKEN}"
    assert own not in json.dumps([each.headers for each in servers[era].seen])


def test_the_environments_proxy_is_not_used(gateway, proxy):
    assert text_of(gateway.client("modern").call("echo", text="direct")) == "direct"
    assert proxy.accepted == 0


def test_a_replaced_token_is_used_without_a_restart(gateway, servers):
    client = gateway.client("modern")
    client.call("echo", text="before")
    servers["modern"].intercept = wanting("replaced-88d0c2")
    refused = client.call("echo", text="stale")
    assert code_of(refused) == -31009
    assert "secret set modern TOKEN" in refused["error"]["message"]
    gateway.run("secret", "set", "modern", "TOKEN", stdin="replaced-88d0c2")
    try:
        assert text_of(client.call("echo", text="stale")) == "stale"
    finally:
        gateway.run("secret", "set", "modern", "TOKEN", stdin=TOKEN)
    assert len(servers["modern"].got()) == 3


def test_the_token_shows_nowhere_even_if_the_server_repeats_it(gateway, servers, places_holding):
    client = gateway.client("modern")
    assert '"Bearer [secret TOKEN][masked-' in text_of(client.call("blab"))
    servers["modern"].intercept = lambda it: Response(it.headers["authorization"], 500)
    assert [code_of(client.call("echo", text=text)) for text in "xy"] == [-31009, -31008]
    review = gateway.run("review", "modern", "--yes", check=False)
    assert "Bearer [secret TOKEN]" in review.stderr
    assert places_holding(gateway, [TOKEN]) == []


def test_a_server_that_answers_in_plain_json(deploy):
    with remote_echo("legacy", json_response=True) as echo:
        assert text_of(deploy(echo.claim).client("remote").call("echo", text="hi")) == "hi"


def test_rules_and_output_controls_hold_as_for_a_local_server(deploy, servers, authority):
    gateway = deploy(serve=False)
    (rules := gateway.folder / "rules.cedar").write_text(
        'forbid (principal, action == Action::"echo", resource)'
        ' when { context.arguments.text like "*forbidden*" };'
    )
    more = 'grant = "allow"\nredact_patterns = ["sk-[0-9]+"]\ntools.route.output = "metadata_only"'
    for server in servers.values():
        server.intercept = lambda _: None
    tables = [remote(each.url, authority.ca_file, era, more) for era, each in servers.items()]
    gateway.declare(f'rules = "{rules}"\n' + "".join(tables))
    gateway.serve()
    for era, server in servers.items():
        client = gateway.client(era)
        assert code_of(client.call("echo", text="forbidden")) == -31001
        assert text_of(client.call("echo", text="sk-12")) == "[redacted]"
        assert json.loads(text_of(client.call("route", region="north")))["status"] == "ok"
        assert b"north" not in b"".join(client.lines)
        assert len(server.got()) == 2
