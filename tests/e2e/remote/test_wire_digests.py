"""Behind the launcher's adapter, the evidence also binds what was on the wire."""

import hashlib
import json

import pytest

from harness.client import code_of
from harness.echo_server import handle
from harness.remote import remote
from harness.scripted_https import Scripted

WIRE = "urn:ecl-sidecar:extension:wire-digests:1"


def script(it):
    """An echo server, of an older revision except at /new. It drops a call that says "drop"."""
    message = json.loads(it.body or b"{}")
    if "id" not in message or b'"drop"' in it.body:
        it.answer(202 if message else 405)
    elif it.path != "/new" and message["method"] == "server/discover":
        it.answer(400)
    else:
        result = handle(message["method"], message.get("params", {}))
        if "tools" in result:  # without the one that takes an integer, and so needs the adapter
            result["tools"] = result["tools"][:1]
        if b'"token"' in it.body:
            result["authorization"] = it.headers["authorization"]
        answer = {"jsonrpc": "2.0", "id": message["id"], "result": result}
        it.server.exchange = it.body, json.dumps(answer).encode()
        it.answer(200, answer)


@pytest.fixture(scope="module")
def server(authority):
    with Scripted(authority.server_context(), script) as server:
        yield server


@pytest.fixture(scope="module")
def gateway(server, deploy_for_module, authority):
    more = {"new": "", "old": "", "redacted": 'tools = { echo = { redact_patterns = ["pin"] } }'}
    return deploy_for_module(
        "".join(
            remote(f"{server.origin}/{name}", authority.ca_file, name, f'grant = "allow"\n{text}')
            for name, text in more.items()
        )
    )


def digests(gateway):
    """Those of the last call's terminal event. None if it has no such extension."""
    for each in gateway.last_call()["record"]["terminal"]["extensions"]:
        if each["id"] == WIRE and not each["critical"]:
            return {name: digest["value"] for name, digest in each["value"].items()}
    return None


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def test_they_are_those_of_the_bodies(gateway, server):
    gateway.client("old").call("echo", text="x")
    request, response = map(sha256, server.exchange)
    assert digests(gateway) == {"request_digest": request, "response_digest": response}


def test_a_message_that_was_not_on_the_wire_has_none(gateway):
    client = gateway.client("old")
    assert code_of(client.call("echo", text="drop")) == -31009
    assert digests(gateway).keys() == {"request_digest"}
    retry = {"name": "echo", "arguments": {"text": "x"}, "requestState": "made up"}
    assert code_of(client.request("tools/call", **retry)) == -32602
    assert digests(gateway) == {}


def test_redacted_text_cannot_be_guessed_from_them(gateway, server):
    gateway.client("redacted").call("echo", text="pin")
    assert digests(gateway)["response_digest"] != sha256(server.exchange[1])


def test_nor_can_a_masked_secret(gateway, server, authority):
    where = ["--url", f"{server.origin}/old", "--ca-file", authority.ca_file, "--grant=allow"]
    gateway.run("add", "keyed", *where, "--token", "--yes", stdin="a-weak-token")
    assert "a-weak-token" not in str(gateway.client("keyed").call("echo", text="token"))
    assert b"a-weak-token" in server.exchange[1]
    assert digests(gateway)["response_digest"] != sha256(server.exchange[1])


def test_a_current_server_needs_none(gateway):
    gateway.client("new").call("echo", text="x")
    assert digests(gateway) is None
