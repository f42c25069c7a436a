"""Remote servers that fail. Each fault costs one call, which is never sent twice."""

import gzip
import json
import ssl
import threading
import time

import pytest

from harness.client import code_of, eventually, text_of
from harness.echo_server import RpcError, handle
from harness.remote import remote
from harness.scripted_https import Scripted
from harness.tls import Authority

EVENTS = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n"
GZIP_EVENTS = EVENTS[:-2] + b"content-encoding: gzip\r\n\r\n"
LIMIT = 1 << 16


def answer_to(message):
    reply = {"jsonrpc": "2.0", "id": message["id"]}
    try:
        return reply | {"result": handle(message["method"], message.get("params", {}))}
    except RpcError as error:
        return reply | {"error": error.body}


def script(it):
    """An echo server, of an older revision at /old. `fault` handles a call that says "fault"."""
    message = json.loads(it.body or b"{}")
    if b'"fault' in it.body or "last-event-id" in it.headers:
        it.server.fault(it)
    elif "id" not in message:
        it.answer(202 if message else 405)
    elif it.path == "/old" and message["method"] == "server/discover":
        it.answer(400)
    else:
        it.answer(200, answer_to(message))


def calls(server):
    return [body for *_, body in server.seen if b'"tools/call"' in body]


@pytest.fixture(scope="module")
def started(authority):
    with Scripted(authority.server_context(), script) as server:
        yield server


@pytest.fixture(autouse=True)
def server(started, gateway, authority):
    started.seen.clear()
    started.script, started.context = script, authority.server_context()
    return started


@pytest.fixture(scope="module")
def gateway(started, deploy_for_module, authority):
    def table(name, more=""):
        url = f"{started.origin}/{name}"
        return remote(url, authority.ca_file, name, f'grant = "allow"\n{more}')

    limits = f"[limits]\nmessage_bytes = {LIMIT}\n"
    guarded = table("withheld", 'output = "metadata_only"')
    guarded += table("redacted", 'redact_patterns = ["acme"]')
    plain = table("p") + table("old") + table("slow", "call_seconds = 1")
    return deploy_for_module(limits + plain + guarded)


def event(it, text):
    answer = answer_to(json.loads(it.body))
    answer["result"]["content"][0]["text"] = text
    return b"data: %b\n\n" % json.dumps(answer).encode()


BOMB = gzip.compress(b"data: " + b"x" * (1 << 20)) * 50
ZIPPED_JSON = {"content_type": "application/json", "content_encoding": "gzip"}
FAULTS = {
    "hang-up": (lambda it: it.raw(b""), "before it had answered"),
    "redirect": (lambda it: it.answer(307, location=f"{it.server.origin}/p"), "no redirect"),
    "busy": (lambda it: it.answer(503, retry_after=0), "HTTP 503"),
    "unpaid": (lambda it: it.answer(402), "wants payment (HTTP 402)"),
    "conflict": (lambda it: it.answer(409), "refused the request (HTTP 409)"),
    "page": (lambda it: it.answer(200, b"<p>", content_type="text/html"), "no MCP answer"),
    "accepted": (lambda it: it.answer(202), "no MCP answer"),
    "other id": (lambda it: it.answer(200, {"id": "x", "result": {}}), "no answer to the call"),
    "long": (lambda it: it.answer(200, "x" * LIMIT), "message_bytes"),
    "long event": (lambda it: it.raw(EVENTS + event(it, "x" * LIMIT * 4)), "message_bytes"),
    "bomb": (lambda it: it.answer(200, BOMB, **ZIPPED_JSON), "message_bytes"),
    "event bomb": (lambda it: it.raw(GZIP_EVENTS + BOMB), "message_bytes"),
    "line bomb": (lambda it: it.raw(GZIP_EVENTS + gzip.compress(b"\n" * LIMIT)), "message_bytes"),
    "cut stream": (lambda it: it.raw(EVENTS + b"id: 1\n\n" + event(it, "")[:-1]), "without an"),
}


@pytest.mark.parametrize("kind", FAULTS)
def test_a_call_without_an_answer_is_reported_as_uncertain(gateway, server, kind):
    (server.fault, cause), client = FAULTS[kind], gateway.client()
    failed = client.call("echo", text=f"fault: {kind}")
    assert code_of(failed) == -31009
    assert cause in failed["error"]["message"]
    assert "may have run" in failed["error"]["message"]
    assert text_of(client.call("echo", text="next")) == "next"
    assert len(calls(server)) == 2
    assert {verb for verb, *_ in server.seen} == {"POST"}


def test_an_error_under_a_failing_status_is_the_servers_answer(gateway, server):
    error = {"code": -32020, "message": "Header mismatch"}
    server.fault = lambda it: it.answer(400, {"jsonrpc": "2.0", "id": 1, "error": error})
    assert gateway.client().call("echo", text="fault: error")["error"] == error
    assert len(calls(server)) == 1


@pytest.mark.parametrize(
    ("name", "status", "body", "is_quoted"),
    [
        ("p", 403, b"Authorize the token for acme.", True),
        ("old", 429, b'{"error": "The daily quota of acme is used up."}', True),
        ("p", 403, b"<html>acme</html>", False),
        ("p", 401, b"The key acme...1f2e is wrong.", False),
        ("withheld", 403, b"acme", False),
        ("redacted", 429, b"acme", False),
    ],
)
def test_the_agent_learns_why_it_was_turned_away(gateway, server, name, status, body, is_quoted):
    server.fault = lambda it: it.answer(status, body)
    message = gateway.client(name).call("echo", text="fault: why")["error"]["message"]
    assert f"HTTP {status}" in message
    assert ("acme" in message) == is_quoted


def test_compressed_answers_are_taken(gateway, server):
    client, text = gateway.client(), "x" * (LIMIT // 2)
    server.fault = lambda it: it.raw(GZIP_EVENTS + gzip.compress(event(it, text)))
    assert text_of(client.call("echo", text="fault: events")) == text
    server.fault = lambda it: it.answer(200, gzip.compress(event(it, text)[6:]), **ZIPPED_JSON)
    assert text_of(client.call("echo", text="fault: JSON")) == text


@pytest.mark.parametrize("elsewhere", ["https://localhost:{port}/m", "http://127.0.0.1:{port}/m"])
def test_an_http_sse_endpoint_on_another_origin_is_refused(gateway, server, authority, elsewhere):
    opening = f"event: endpoint\ndata: {elsewhere.format(port=server.server_port)}\n\n".encode()
    server.script = lambda it: it.raw(EVENTS + opening) if it.command == "GET" else it.answer(405)
    where = ["--url", f"{server.origin}/sse", "--ca-file", authority.ca_file]
    assert "another origin" in gateway.run("add", "sse", *where, "--yes", check=False).stderr
    assert "/m" not in [path for _, path, _, _ in server.seen]


def test_a_slow_server_is_hung_up_on(gateway, server):
    rest = []
    server.fault = lambda it: (it.raw(EVENTS + b": thinking\n\n"), rest.append(it.rfile.read()))
    failed = gateway.client("slow").call("echo", text="fault: slow")
    assert code_of(failed) == -31009
    assert eventually(lambda: rest) == [b""]
    assert gateway.last_call()["record"]["terminal"]["event"]["state"] == "unknown"


def test_an_older_servers_cut_stream_is_resumed_without_a_second_call(gateway, server):
    def cut(it):
        rest = event(it, "resumed")
        server.fault = lambda it: it.raw(EVENTS + rest * (it.headers["last-event-id"] == "7"))
        it.raw(EVENTS + b"id: 7\nretry: 0\ndata:\n\n")

    server.fault = cut
    assert text_of(gateway.client("old").call("echo", text="fault: cut")) == "resumed"
    assert len(calls(server)) == 1


@pytest.mark.parametrize("listed", [False, True])
def test_nothing_is_sent_under_a_certificate_that_changed(gateway, server, tmp_path, listed):
    client, trusted = gateway.client(), server.context
    if listed:
        client.call("echo", text="first")
    server.context = Authority(tmp_path).server_context()
    server.drop_connections()
    refused = client.call("echo", text="unsent")
    assert code_of(refused) == (-31006 if listed else -31008)
    assert "not trusted" in refused["error"]["message"]
    assert "shows more" not in refused["error"]["message"]
    assert "forwarded" not in gateway.last_call()["record"]
    server.context = trusted
    assert text_of(client.call("echo", text="again")) == "again"
    assert not any(b"unsent" in body for body in calls(server))


def test_the_last_check_comes_after_the_handshake(gateway, server):
    """The first handshake fails, so that the slow second one follows the final observation."""
    client = gateway.client()
    client.call("echo", text="first")
    turns = [lambda: time.sleep(2.1), lambda: ssl.ALERT_DESCRIPTION_INTERNAL_ERROR]
    server.context.sni_callback = lambda *_: turns.pop()() if turns else None
    server.drop_connections()
    refused = client.call("echo", text="unsent")
    assert code_of(refused) == -31006
    assert "within the release guard" in refused["error"]["message"]
    assert len(calls(server)) == 1


def test_a_secret_in_the_url_and_a_header_can_be_replaced(gateway, server, authority):
    def store(value):
        gateway.run("secret", "set", "keyed", "KEY", stdin=value)

    store("first/key")
    options = ["--url", server.origin + "/p?key=${KEY}", "--header", "X-Api-Key: ${KEY}"]
    gateway.run("add", "keyed", *options, "--ca-file", authority.ca_file, "--grant=allow", "--yes")
    client = gateway.client("keyed")
    client.call("echo", text="first")
    _, path, headers, _ = server.seen[-1]
    assert (path, headers["x-api-key"]) == ("/p?key=first%2Fkey", "first/key")
    store("second-key")
    server.script = lambda it: script(it) if "second" in it.path else it.answer(401)
    assert "secret set keyed KEY" in client.call("echo", text="old")["error"]["message"]
    assert text_of(client.call("echo", text="second")) == "second"


def test_a_tool_with_an_invalid_header_mark_is_left_out(gateway, server, authority):
    def marked(it):
        answer = json.loads(json.dumps(answer_to(json.loads(it.body))))
        for tool in answer["result"].get("tools", ())[1:]:
            tool["inputSchema"]["properties"]["n"]["x-mcp-header"] = "two words"
        it.answer(200, answer)

    server.script = marked
    where = ["--url", server.origin, "--ca-file", authority.ca_file]
    assert "x-mcp-header" in gateway.run("add", "marked", *where, "--grant=allow", "--yes").stdout
    listed = gateway.client("marked").request("tools/list")["result"]["tools"]
    assert [tool["name"] for tool in listed] == ["echo"]


def test_add_explains_a_server_that_cannot_be_used(gateway, server, authority):
    def complaint(url, *options):
        done = gateway.run("add", "new", "--url", url, *options, "--yes", check=False)
        assert done.returncode == 1
        return done.stderr

    def paths():
        return {path for _, path, _, _ in server.seen} & {"/new", "/moved"}

    url, trust = f"{server.origin}/new", ("--ca-file", authority.ca_file)
    assert "--ca-file" in complaint(url)
    assert "plain_http_for_testing" in complaint(url.replace("https", "http"))
    literal = complaint(url, *trust, "--header", "Authorization: Bearer typed-in-full")
    assert "--token" in literal
    assert "typed-in-full" not in literal
    assert not paths()
    server.script = lambda it: it.answer(308, location=f"{server.origin}/moved")
    assert f"{server.origin}/moved" in complaint(url, *trust)
    assert paths() == {"/new"}
    with Scripted(server.context) as gone:
        pass
    assert "Connection refused" in complaint(gone.origin, *trust)
    assert "servers.new" not in (gateway.home / "claim.toml").read_text()


def test_an_answer_counts_only_on_its_own_calls_stream(gateway, server):
    """Otherwise nothing would ever close the stream of the call that was answered elsewhere."""
    client, held, release = gateway.client(), [], threading.Event()

    def fault(it):
        if held:
            return it.raw(EVENTS + event(held[0], "stray") + event(it, "second"))
        held.append(it)
        release.wait(60)
        return it.raw(EVENTS + event(it, "first"))

    server.fault = fault
    first = client.start("echo", text="fault: first")
    eventually(lambda: held)
    assert text_of(client.call("echo", text="fault: second")) == "second"
    release.set()
    assert text_of(client.answer(first)) == "first"


def test_an_older_servers_answer_may_come_in_a_batch(gateway, server):
    server.fault = lambda it: it.raw(EVENTS + b"data: [%b]\n\n" % event(it, "batched")[6:-2])
    assert text_of(gateway.client("old").call("echo", text="fault: batch")) == "batched"


def test_a_stream_is_resumed_under_the_secret_that_replaced_its_own(gateway, server, authority):
    def cut(it):
        rest = event(it, "resumed")
        gateway.run("secret", "set", "renewed", "TOKEN", stdin="second-token")
        server.fault = lambda it: (
            it.raw(EVENTS + rest) if "second" in it.headers["authorization"] else it.answer(401)
        )
        it.raw(EVENTS + b"id: 7\nretry: 0\ndata:\n\n")

    where = ["--url", f"{server.origin}/old", "--ca-file", authority.ca_file, "--grant=allow"]
    gateway.run("add", "renewed", *where, "--token", "--yes", stdin="first-token")
    server.fault = cut
    assert text_of(gateway.client("renewed").call("echo", text="fault: cut")) == "resumed"
    assert len(calls(server)) == 1
