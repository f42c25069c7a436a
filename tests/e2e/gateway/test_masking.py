"""Brokered secrets in what servers say and agents send, with the real filesystem server."""

import base64
import json

import pytest

from harness.client import META, code_of
from harness.gateway import puppet

TOKEN, IDLE_TOKEN = "ghp_Zq8x2LmN4vB7kP1sD9fG3hJ6", "xoxb-7Hq2Wm9Ke4Rt6Yb1Nc8Vd3"
NOT_MASKED = {"STAGE": "production", "DEFAULT_BRANCH": "develop", "MAX_ROWS": "100000"}
NOT_MASKED |= {"COLLECTION": "content", "PGPASSWORD": "postgres", "DB_PASSWORD": "root"}


@pytest.fixture(scope="module")
def gateway(deploy_for_module):
    gateway = deploy_for_module(serve=False)
    for variable, value in NOT_MASKED.items():
        said = gateway.run("secret", "set", "p", variable, stdin=value).stdout
        assert said.count("too weak to mask") == 1
    assert "weak" not in gateway.run("secret", "set", "idle", "TOKEN", stdin=IDLE_TOKEN).stdout
    gateway.run("secret", "set", "filesystem", "TOKEN", stdin=TOKEN)
    gateway.declare(
        puppet(more=f'grant = "allow"\nsecrets = {json.dumps([*NOT_MASKED])}')
        + puppet("idle", more='grant = "ask"\nsecrets = ["TOKEN"]')
    )
    yield gateway.serve()
    assert places_holding(gateway, TOKEN, IDLE_TOKEN) == []


def places_holding(gateway, *secrets):
    gateway.run("export", exported := gateway.folder / f"export-{len(gateway.calls())}")
    files = [*gateway.home.rglob("*"), *exported.rglob("*")]
    texts = {path: path.read_bytes() for path in files if path.is_file()}
    texts |= {each: gateway.run(each, "--json").stdout.encode() for each in ("log", "pending")}
    return [place for place, text in texts.items() if any(s.encode() in text for s in secrets)]


@pytest.mark.parametrize(
    "members",
    [
        {"arguments": {"text": f"use {TOKEN} now"}},
        {"arguments": {TOKEN: 1}},
        {"arguments": {"text": base64.b64encode(f"me:{TOKEN}".encode()).decode()}},
        {"name": IDLE_TOKEN},
        {"requestState": TOKEN},
        {"_meta": {"progressToken": TOKEN}},
    ],
)
def test_a_request_that_holds_a_token_is_refused_and_recorded_without_it(gateway, members):
    refusal = gateway.client("idle").request("tools/call", **{"name": "echo"} | members)
    assert code_of(refusal) == -31007 and "holds the secret TOKEN of" in str(refusal["error"])
    call = gateway.last_call()
    assert call["summary"]["outcome"] == "denied" and "holds the secret" in call["summary"]["why"]
    assert call["record"]["call"].keys() == {"text_digest"}
    assert gateway.received("idle") == [] and gateway.json("pending") == []


def test_a_token_as_a_method_an_id_a_name_or_in_escapes_stays_out_of_the_evidence(gateway):
    client = gateway.client("idle")
    assert code_of(client.request(TOKEN)) == -31007
    params = {"name": "echo", "arguments": {"text": "@"}, "_meta": META}
    call = {"jsonrpc": "2.0", "method": "tools/call", "params": params}
    escaped = "".join(f"\\u{ord(each):04x}" for each in TOKEN)
    client.raw(json.dumps(call | {"id": "escaped"}).replace("@", escaped))
    client.post(**call, id=TOKEN)
    client.raw(json.dumps(call | {"id": "twice"}).replace('"@"', f'1, "text": "{TOKEN}"'))
    assert [code_of(client.answer(each)) for each in ("escaped", TOKEN, "twice")] == [-31007] * 3
    assert code_of(gateway.client(TOKEN).call("echo")) == -31007
    assert places_holding(gateway, TOKEN) == []
