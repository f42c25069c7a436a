"""Servers of the older revisions on the official SDKs, over Streamable HTTP and HTTP+SSE."""

import contextlib
import subprocess

import pytest
from starlette.responses import JSONResponse, Response

from harness.client import code_of, eventually, text_of
from harness.remote import remote
from harness.sdk_http_server import Official
from harness.sdks import MODULES, NODE, call, drive
from tests.markers import needs_node

TOKEN = "fixed-0b7e41c9d2"


def same_revision_in_header_and_body(it):
    """The check that the Go, C# and Rust SDKs make."""
    meta = it.fields.get("params", {}).get("_meta", {})
    in_header = it.headers.get("mcp-protocol-version")
    if meta.get("io.modelcontextprotocol/protocolVersion", in_header) == in_header:
        return None
    error = {"code": -32020, "message": "Header mismatch"}
    return JSONResponse({"jsonrpc": "2.0", "id": it.fields["id"], "error": error}, 400)


def wanting_the_token(it):
    return None if it.headers.get("authorization") == f"Bearer {TOKEN}" else Response(None, 401)


@pytest.fixture(scope="module")
def strict(authority):
    with Official(authority.issue()).start("legacy") as server:
        server.intercept = same_revision_in_header_and_body
        yield server


@pytest.fixture(scope="module")
def sse(authority):
    with Official(authority.issue()).start("sse") as server:
        server.intercept = wanting_the_token
        yield server


@pytest.fixture(scope="module")
def gateway(strict, sse, deploy_for_module, authority):
    gateway = deploy_for_module(remote(strict.url, authority.ca_file, "strict"))
    where = ["--url", f"{sse.origin}/sse", "--ca-file", authority.ca_file, "--grant=allow"]
    assert "--token" in gateway.run("add", "sse", *where, "--yes", check=False).stderr
    gateway.run("add", "sse", *where, "--token", "--yes", stdin=TOKEN)
    return gateway


@pytest.mark.parametrize("era", ["modern", "legacy"])
def test_a_server_that_compares_header_and_body_takes_every_call(gateway, era):
    assert text_of(gateway.client("strict", era).call("echo", text="hi")) == "hi"


def test_an_sdk_client_calls_and_is_asked_over_http_sse(gateway):
    steps = [call("echo", text="é\n" * 50_000), call("greet")]
    echoed, greeted = drive("python", "modern", gateway.connect_command("sse"), steps)
    assert (text_of(echoed), text_of(greeted)) == ("é\n" * 50_000, "Hello, Ada")


def test_http_sse_carries_progress_cancellations_and_calls_made_together(gateway, sse):
    client = gateway.client("sse")
    waiting = client.send("tools/call", name="wait", arguments={}, _meta={"progressToken": "p"})
    assert client.notice("notifications/progress")["params"]["progress"] == 1
    together = {client.start("echo", text=str(n)): str(n) for n in range(8)}
    assert {each: text_of(client.answer(each)) for each in together} == together
    client.post(method="notifications/cancelled", params={"requestId": waiting})
    eventually(lambda: sse.waits)


def test_a_call_is_not_sent_again_when_the_http_sse_stream_ends(gateway, sse):
    client, before = gateway.client("sse"), len(sse.got())
    waiting = client.send("tools/call", name="wait", arguments={"n": 2}, _meta={"progressToken": 1})
    client.notice("notifications/progress")
    sse.drop_connections()
    assert code_of(client.answer(waiting)) == -31009
    assert text_of(client.call("echo", text="next")) == "next"
    assert len(sse.got()) == before + 2


@contextlib.contextmanager
def typescript_server(authority):
    command = [NODE, MODULES.with_name("serve.mjs"), authority.issue()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield process.stdout.readline().decode().strip()


@needs_node
def test_a_server_on_the_typescript_sdk(gateway, authority):
    with typescript_server(authority) as origin:
        for path in ("mcp", "sse"):
            where = ["--url", f"{origin}/{path}", "--ca-file", authority.ca_file]
            gateway.run("add", f"ts-{path}", *where, "--grant=allow", "--yes")
            assert text_of(gateway.client(f"ts-{path}").call("echo", text=path)) == path
