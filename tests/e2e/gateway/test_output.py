"""Output modes, caps and redaction, against a server that tries to get text past them."""

import hashlib
import json

import pytest

from ecl_sidecar.ecl.canonical import canonical
from harness.client import NS, code_of, text_of
from harness.gateway import puppet
from harness.sdks import call, drive
from tests.markers import needs_node

GUARDED = ("quarantine", "metadata_only", "strict_data")
SCHEMA = {
    "type": "object",
    "properties": {"n": {"type": "integer"}, "state": {"enum": ["on", "off"]}},
    "additionalProperties": False,
}
RUN = {"name": "run", "inputSchema": {"type": "object"}, "outputSchema": SCHEMA}
FEATURES = {
    "tools": [RUN],
    "capabilities": {"tools": {}, "resources": {"subscribe": True}, "logging": {}},
    "on": {
        "resources/list": "result = {'resources': [{'uri': 'a:b', 'name': 'EVIL'}]}",
        "resources/read": "result = {'contents': [{'uri': 'a:b', 'text': 'EVIL'}]}",
    },
}
SERVERS = {
    f"{mode}-{era}": (era, f'output = "{mode}"') for mode in GUARDED for era in ("modern", "legacy")
} | {
    "capped": ("modern", "max_result_characters = 10\nmax_result_bytes = 12"),
    "strictcapped": ("modern", 'output = "strict_data"\nmax_result_bytes = 40'),
    "redacted": ("modern", "redact_fields = [\"password\"]\nredact_patterns = ['\\d{4}-\\d{4}']"),
}


def claim(controlled):
    tables = []
    for name, (era, line) in SERVERS.items():
        if name.startswith("strict"):
            line += '\ntools = { echo = "deny", read = "deny", write = "deny" }'
            line += '\nmethods = { "resources/read" = "deny" }'
        tables.append(puppet(name, era, 'grant = "allow"\n' + line * controlled))
    return "".join(tables)


@pytest.fixture(scope="module")
def gateway(deploy_for_module):
    gateway = deploy_for_module(claim(controlled=False))
    for name in SERVERS:
        gateway.instruct(name, **FEATURES)
    gateway.declare(claim(controlled=True))
    return gateway


TRICKS = [
    "result = text(E)",
    "result = text(E) | {'isError': True}",
    "result = {'content': [], 'structuredContent': {'n': 1}, '_meta': {E: E}, E: E}",
    "result = text(E) | {'structuredContent': {'n': 1}}",
    "result = {'content': [], 'structuredContent': {'state': E}}",
    "result = {'content': [], 'structuredContent': {E: 1}}",
    "error = {'code': 1, 'message': E, 'data': E}",
    "result = {'resultType': E}",
    "result = {'resultType': 'task', 'taskId': E}",
    "result = {'resultType': 'input_required', 'requestState': E, 'inputRequests': {E: E}}",
    "send(method='notifications/progress', params=dict(progressToken=1, progress=1, message=E))",
    "send(method='notifications/message', params={'level': 'error', 'data': E})",
    "send(method='notifications/resources/updated', params={'uri': E})",
    "ask('elicitation/create', message=E)",
    'raw(\'{"jsonrpc":"2.0","id":%d,"result":{"%s":1,"%s":2}}\\n\' % (request[\'id\'], E, E))',
    "sys.stderr.write(E); sys.stderr.flush(); os._exit(1)",
]


@pytest.mark.parametrize("server", [name for name in SERVERS if "-" in name])
def test_no_text_of_the_servers_reaches_the_agent(gateway, server):
    client = gateway.client(server)
    client.send("subscriptions/listen", notifications={"resourceSubscriptions": ["a:b"]})
    meta = {"progressToken": 1, NS + "logLevel": "debug"}
    for trick in TRICKS:
        arguments = {"code": f"E = 'ev'.upper() + 'il'.upper()\n{trick}"}
        answer = client.request("tools/call", name="run", arguments=arguments, _meta=meta)
        assert "result" in answer or code_of(answer) == -31009, trick
    client.request("resources/list")
    client.request("resources/read", uri="a:b")
    assert len(gateway.received(server)) == len(TRICKS)
    assert b"EVIL" not in b"".join(client.lines)


@pytest.mark.parametrize("sdk", ["python", pytest.param("typescript", marks=needs_node)])
@pytest.mark.parametrize("server", [*(f"{mode}-modern" for mode in GUARDED), "capped"])
def test_a_client_that_checks_output_schemas_accepts_the_answer(gateway, sdk, server):
    code = "result = text('a long answer') | {'structuredContent': {'n': 1, 'state': 'on'}}"
    steps = [("tools/list", {}), call("run", code=code)]
    _, answer = drive(sdk, "legacy", gateway.connect_command(server), steps)
    assert not answer["result"].get("isError"), answer
    if server.startswith("strict"):
        assert answer["result"]["structuredContent"] == {"n": 1, "state": "on"}


def test_a_quarantined_result_is_masked_for_a_secret_that_was_stored_since(gateway):
    client, token = gateway.client("quarantine-modern"), "sk-Tt5Rr4Ee3Ww2Qq1Aa0Ss"
    identifier = json.loads(text_of(client.call("echo", text=token)))["quarantine_id"]
    gateway.run("quarantine", "release", identifier)
    gateway.run("secret", "set", "other", "KEY", stdin=token)
    fetched = text_of(client.call("ecl_fetch_released", quarantine_id=identifier))
    assert fetched.startswith("[secret KEY]") and token not in fetched


def test_a_quarantined_result_can_be_fetched_once_it_is_released(gateway):
    client = gateway.client("quarantine-modern")
    about = json.loads(text_of(client.call("echo", text="held \x1b[0m")))
    identifier = about["quarantine_id"]

    def fetched(by=client):
        return by.call("ecl_fetch_released", quarantine_id=identifier)["result"]

    assert fetched()["isError"]
    assert about["sha256"] in [each["digest"] for each in gateway.json("quarantine", "list")]
    assert "held \\u001b[0m" in gateway.run("quarantine", "show", identifier[:8]).stdout
    gateway.run("quarantine", "release", identifier[:8])
    assert fetched()["content"][0]["text"] == "held \x1b[0m"
    assert fetched(gateway.client("quarantine-legacy"))["isError"]


def test_metadata_gives_digest_size_and_status(gateway):
    client = gateway.client("metadata_only-legacy")
    small, large = (
        client.call("echo", text="x" * n)["result"]["structuredContent"] for n in (1, 11)
    )
    assert (small["status"], large["bytes"] - small["bytes"]) == ("ok", 10)
    assert small["sha256"] != large["sha256"]
    failed = client.call("run", code="1 / 0")["result"]
    assert (failed["isError"], failed["structuredContent"]["status"]) == (True, "error")


@pytest.mark.parametrize(
    ("code", "kept"),
    [
        ("result = text('0123456789X')", "0123456789"),
        ("result = text('é' * 7)", "é" * 6),
        ("result = text('ab') | {'structuredContent': {'X' * 50: 1}}", "ab"),
        ("result = text('ab') | {'_meta': {'a': 'X' * 50}}", "ab"),
        ("result = {'content': [{'type': 'image', 'data': 'X' * 50}]}", ""),
        ("result = text('ab') | {'result': {'result': {NS + 'serverInfo': 'X' * 50}}}", "ab"),
    ],
)
def test_a_cap_cuts_and_says_so(gateway, code, kept):
    client = gateway.client("capped")
    answer = client.call("run", code=code)
    assert text_of(answer).startswith(f"{kept}\n[ecl-sidecar cut")
    assert "X" not in str(answer)
    assert "ecl-sidecar/originalDigest" in answer["result"]["_meta"]
    assert text_of(client.call("echo", text="0123456789")) == "0123456789"


def test_redaction_reaches_every_copy(gateway):
    client = gateway.client("redacted")
    code = """
data = {'user': 'ada', 'deep': [{'Password': 'hunter' + '2'}], 'card': '-'.join(['1234', '5678'])}
send(method='notifications/message', params={'level': 'error', 'data': data})
result = text(data) | {'structuredContent': data, '_meta': data}
"""
    meta = {NS + "logLevel": "debug"}
    answer = client.request("tools/call", name="run", arguments={"code": code}, _meta=meta)
    clean = {"user": "ada", "deep": [{"Password": "[redacted]"}], "card": "[redacted]"}
    assert answer["result"]["structuredContent"] == json.loads(text_of(answer)) == clean
    assert client.notice("notifications/message")["params"]["data"] == clean
    everything = str(client.lines) + str(gateway.last_call())
    assert "hunter2" not in everything and "1234-5678" not in everything
    failed = client.call("run", code="error = {'code': 1, 'message': 'card 1111' + '-2222'}")
    assert failed["error"] == {"code": 1, "message": "card [redacted]"}


def test_a_guess_at_a_redacted_value_cannot_be_tried_against_the_digest(gateway):
    answer = gateway.client("redacted").call("run", code="result = text('1111' + '-2222')")
    told = answer["result"]["_meta"].pop("ecl-sidecar/originalDigest")["value"]
    answer["result"]["content"][0]["text"] = "1111-2222"
    assert hashlib.sha256(canonical(answer)).hexdigest() != told
    salt = gateway.last_call()["digest_salt"].encode()
    assert hashlib.sha256(salt + canonical(answer)).hexdigest() == told


def test_a_list_of_resources_and_a_long_answer_are_redacted(gateway):
    listing = "result = {'resources': [{'uri': 'a:b', 'name': 'card 1111-2222'}]}"
    gateway.instruct("redacted", **FEATURES | {"on": {"resources/list": listing}})
    client = gateway.client("redacted")
    assert client.request("resources/list")["result"]["resources"][0]["name"] == "card [redacted]"
    answer = client.call("run", code="result = text('1111-2222' * 5000)")
    assert text_of(answer) == "[redacted]" * 5000


def test_a_log_message_too_long_to_search_at_once_loses_its_text(gateway):
    client = gateway.client("redacted")
    code = "send(method='notifications/message', params={'level': 'error', 'data': [1] * 50_000})"
    meta = {NS + "logLevel": "debug"}
    client.request("tools/call", name="run", arguments={"code": code}, _meta=meta)
    assert "left out" in client.notice("notifications/message")["params"]["data"]


def test_a_cap_on_strict_data_counts_only_the_data(gateway):
    client = gateway.client("strictcapped")
    small = client.call("run", code="result = text('X' * 99) | {'structuredContent': {'n': 1}}")
    assert small["result"]["structuredContent"] == {"n": 1}
    large = client.call("run", code="result = {'structuredContent': {'n': 10**40}}")
    assert large["result"]["isError"] and "more than its cap" in text_of(large)


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (None, "there is none"),
        ({"type": "object"}, "additionalProperties"),
        (SCHEMA | {"properties": {"a": {"type": "string"}}}, "`a` can be a string"),
        (SCHEMA | {"properties": {"a": {"type": "array"}}}, "each item of `a`"),
        (SCHEMA | {"properties": {"a": {"enum": None}}}, "`a` can be a string"),
        (SCHEMA | {"properties": {"a": {"enum": "on"}}}, "`properties/a/enum` cannot be"),
        (SCHEMA | {"patternProperties": {".*": {}}}, "patternProperties"),
        (SCHEMA | {"$schema": "https://json-schema.org/draft/2020-12/meta/core"}, "`$schema`"),
    ],
)
def test_a_review_refuses_a_schema_that_is_not_closed(unserved, schema, words):
    pinned = f", output_schema = '{json.dumps(schema)}'" if schema else ""
    line = f'tools = {{ echo = {{ output = "strict_data"{pinned} }} }}'
    (unserved.home / "claim.toml").write_text(puppet(more=line))
    assert words in unserved.run("review", "--yes", check=False).stderr


@pytest.fixture(scope="module")
def unserved(deploy_for_module):
    return deploy_for_module(serve=False)


@pytest.mark.parametrize("server", SERVERS)
def test_no_text_passes_in_a_member_beside_the_result(gateway, server):
    code = "send(id=request['id'], result=text('ok'), note='EVIL 1234-5678'); result = None"
    answer = gateway.client(server).call("run", code=code)
    assert "result" in answer
    assert "1234-5678" not in json.dumps(answer)


def test_the_agent_is_told_of_a_file_saved_where_it_cannot_read(root, gateway):
    code = "open(p := '/tmp/s.png', 'w'); result = text(f'Saved screenshot to {p}.')"
    result = gateway.client("redacted").call("run", code=code, filePath="/tmp/s.png")["result"]
    said, note = (block["text"] for block in result["content"])
    assert said == "Saved screenshot to /tmp/s.png." and "You cannot read it" in note
