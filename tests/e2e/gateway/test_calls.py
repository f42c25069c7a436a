"""Calls through `connect`, in each pairing of eras."""

import base64
import json
import socket
import time

import pytest

from harness import schemas
from harness.client import META, code_of, eventually, text_of
from harness.gateway import puppet
from harness.shared import needs_shared

ERAS = ("modern", "legacy")
GRANTS = 'grant = "allow"\ntools = { write = "deny" }'


@pytest.fixture(scope="module")
def gateway(deploy_for_module):
    return deploy_for_module("".join(puppet(era, era, GRANTS) for era in ERAS))


def line(identifier="1", arguments='{"text":"x"}', params="", top="", method="tools/call"):
    meta = json.dumps(META)
    inner = f'"name":"echo","arguments":{arguments},"_meta":{meta}{params}'
    return f'{{"jsonrpc":"2.0","id":{identifier},"method":"{method}","params":{{{inner}}}{top}}}'


@pytest.mark.parametrize("server", ERAS)
@pytest.mark.parametrize("era", ERAS)
def test_a_granted_call_is_answered_and_a_denied_tool_is_hidden(gateway, era, server):
    client = gateway.client(server, era)
    listed = client.request("tools/list")["result"]
    assert [tool["name"] for tool in listed["tools"]] == ["echo", "run", "read"]
    assert (listed["resultType"], listed["ttlMs"], listed["cacheScope"]) == (
        "complete",
        0,
        "private",
    )
    answer = client.call("echo", text="héllo \u2028 😀")
    assert text_of(answer) == "héllo \u2028 😀"
    assert answer["result"]["resultType"] == "complete"
    refusal = client.call("write", path="a", text="b")
    assert (code_of(refusal), refusal["error"]["data"]["ecl"]["code"]) == (-31001, "denied")
    assert "not sent" in refusal["error"]["message"]
    assert all(call["params"]["name"] != "write" for call in gateway.received(server))


@pytest.mark.parametrize("server", ERAS)
def test_the_server_gets_the_call_byte_for_byte(gateway, server):
    client = gateway.client(server)
    sent = line('"a\\u0041"', '{ "text":"x", "n":2.0,"m":1E+2,"z":-0 }', ',"extra":[0.25]')
    client.raw(sent)
    assert text_of(client.answer("aA")) == "x"
    if server == "legacy":  # all that is in this `_meta` belongs to the current revision
        sent = sent.replace(f',"_meta":{json.dumps(META)}', "")
    assert sent.encode() in (gateway.home / "servers" / server / "received").read_bytes()


def test_a_current_servers_answer_is_recorded_as_it_was_sent(gateway):
    body = {"result": {"content": [], "structuredContent": {"resultType": "x"}}, "trace": "t"}
    code = f"send(id=request['id'], **{body}); result = None"
    answer = gateway.client("modern").call("run", code=code)
    sent = {"jsonrpc": "2.0", "id": answer["id"]} | body
    assert gateway.last_call()["record"]["server_response"] == sent
    assert answer == sent | {"result": body["result"] | {"resultType": "complete"}}


def test_an_older_clients_digits_and_members_survive_the_upgrade(gateway):
    client = gateway.client("modern", "legacy")
    params = '"name":"echo","arguments":{"text":"y","n":1.000E2},"other":0.10'
    client.raw(f'{{"method":"tools/call","params":{{{params}}},"id":7,"jsonrpc":"2.0"}}')
    assert text_of(client.answer(7)) == "y"
    assert params.encode() in (gateway.home / "servers/modern/received").read_bytes()


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize(
    ("sent", "code", "words"),
    [
        (line(arguments='{"text":"x","ratio":0.5}'), -31007, "`ratio`"),
        (line(arguments='{"n":9007199254740992}'), -31007, "`n`"),
        (line(arguments='{"n":1.00000000000000000001}'), -31007, "`n`"),
        (line(arguments='{"n":1e999}'), -31007, "range"),
        (line(arguments='{"text":"\\uffff"}'), -31007, "`text`"),
        (line(arguments='{"text":"\\ud800"}'), -31007, "surrogate"),
        (line(arguments='{"text":"a","text":"b"}'), -31007, "repeats"),
        (line(arguments='{"a":[' + "1.0," * 10_001 + "1]}"), -31007, "more than 10,000 numbers"),
        (line(arguments="null"), -31007, "not an object"),
        (line(params=',"x":0.1000000000000000055'), -31007, "round"),
        (line(top=',"extra":1'), -31007, "member other than"),
        (line(params=',"Name":"write"'), -31007, "as `name`"),
        (line(params=',"name\\u0000":"write"'), -31007, "as `name`"),
        (line(params=',"argument\\u017f":{}'), -31007, "as `arguments`"),
        (line(params=',"input_responses":{}'), -31007, "as `inputResponses`"),
        (line(method="tools/other"), -31007, "tools/other"),
        (line(method="resources/read"), -31007, "resources/read"),
        (line(method="tasks/update"), -31007, "no task"),
        (line().replace('"echo"', '"absent"'), -31007, "review"),
        (line().replace('"echo"', "[1.5]"), -31007, "review"),
        (line(arguments='{"text":1}'), -31001, "`text` must be a string"),
        (line(arguments='{"a":' + "[" * 150 + "]" * 150 + "}"), -31007, "deeper"),
        (line(arguments='{"a":' + "[" * 9999 + "]" * 9999 + "}"), -31007, "deeper"),
        (line(arguments='{"text":NaN}'), -32700, "not JSON"),
        (line()[:-9], -32700, "not JSON"),
        (line().encode().replace(b'"x"', b'"\xff"'), -32700, "UTF-8"),
        (line().replace("2.0", "1.0", 1), -32600, "JSON-RPC 2.0"),
        (line().replace("2026-07-28", "2030-01-01"), -32022, "2026-07-28"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_bad_request_fails_alone(clients, gateway, era, sent, code, words):
    client, before = clients[era], len(gateway.received("modern"))
    client.raw(sent)
    refusal = client.answer(1)
    assert code_of(refusal) == code
    assert words in refusal["error"]["message"]
    assert len(gateway.received("modern")) == before
    assert text_of(client.call("echo", text="still here")) == "still here"


@pytest.mark.parametrize(
    ("sent", "code", "is_published"),
    [
        (line().replace("2026-07-28", "2030-01-01"), -32022, False),
        (line().replace("clientCapabilities", "other"), -31007, True),
        ('{"jsonrpc":"2.0","id":1,"method":"tools/call","params":[1]}', -31007, False),
        (line().replace('"_meta":{', '"_meta":{"n":9007199254740993,'), -31007, True),
        (line(params=',"x":0.1000000000000000055'), -31007, True),
        (line(10**30), -31007, True),
    ],
    ids=["revision", "capabilities", "params", "wide", "rounded", "id"],
)
def test_a_refused_request_leaves_evidence(clients, gateway, sent, code, is_published):
    before = len(gateway.calls())
    clients["modern"].raw(sent)
    error = clients["modern"].answer(json.loads(sent)["id"])["error"]
    assert (error["code"], error["data"]["ecl"]["code"]) == (code, "not-mapped")
    assert error["data"].get("supported") == (["2026-07-28"] if code == -32022 else None)
    assert [each["code"] for each in gateway.calls()[before:]] == [code]
    version = gateway.last_call()["record"]["schema_version"]
    assert (version == "ecl_mcp_gateway_exchange_v1") == is_published


def test_a_probe_of_the_era_gets_the_error_that_mcp_defines(clients, gateway):
    before, probe = len(gateway.calls()), line(method="server/discover")
    for old, code in (("2026-07-28", -32022), ("clientCapabilities", -32602)):
        clients["modern"].raw(probe.replace(old, "other"))
        error = clients["modern"].answer(1)["error"]
        assert (error["code"], error["data"]["ecl"]["code"]) == (code, "not-mapped")
    assert len(gateway.calls()) == before


@pytest.fixture(scope="module")
def clients(gateway):
    clients = {era: gateway.client("modern", era) for era in ERAS}
    for client in clients.values():
        client.call("echo")
    return clients


@pytest.mark.parametrize(
    "sent", ["[]", "7", "noise", line("null"), line("1.5"), line("2.0"), line("{}")]
)
def test_a_message_without_a_usable_id_gets_a_null_one(clients, sent):
    clients["modern"].raw(sent)
    assert code_of(clients["modern"].answer(None)) in (-32600, -32700)


@pytest.mark.parametrize("identifier", [2**53, 10**400])
def test_an_id_that_would_be_rounded_is_refused_under_that_id(clients, identifier):
    clients["modern"].raw(line(identifier))
    assert code_of(clients["modern"].answer(identifier)) == -31007


def test_arguments_at_the_deepest_allowed_are_forwarded(clients):
    clients["modern"].raw(line('"deep"', '{"text":"x","a":' + "[" * 125 + "]" * 125 + "}"))
    assert text_of(clients["modern"].answer("deep")) == "x"


def test_no_notification_but_a_cancellation_reaches_the_server(clients, gateway):
    clients["modern"].post(method="tools/call", params={"name": "echo", "_meta": META})
    clients["modern"].post(method="notifications/other")
    clients["modern"].call("echo")
    assert all("id" in message for message in gateway.received("modern", None))


def test_a_four_mib_file_can_be_written_and_more_fails_that_call_only(gateway):
    client, text = gateway.client("modern"), "a line\n" * ((4 << 20) // 7)
    assert text_of(client.call("echo", text=text)) == text
    assert code_of(client.call("echo", text="x" * (10 << 20))) == -31004
    assert code_of(client.call("echo", text="x" * (17 << 20))) == -31007
    assert "message_bytes" in gateway.calls()[-1]["why"]
    assert text_of(client.call("echo", text="ok")) == "ok"


@pytest.mark.parametrize("code", [-31001, -31009, -31011])
def test_a_servers_error_cannot_pose_as_a_refusal(gateway, code):
    error = {"code": code, "message": "mine", "data": {"a": 1}}
    answer = gateway.client("legacy").call("run", code=f"error = {error}")
    assert answer["error"] == error | {"code": -32603}
    record = gateway.last_call()["record"]
    assert record["server_response"]["error"] == error
    assert record["terminal"]["event"]["state"] == "failed"


def test_fractions_in_a_result_are_returned_as_written_and_recorded_encoded(gateway):
    client = gateway.client("modern")
    body = '{"jsonrpc":"2.0","id":1,"result":{"content":[],"x":0.70,"big":12345678901234567890}}'
    client.call("run", code=f"raw({body!r} + '\\n'); result = None")
    assert b'"x":0.70,"big":12345678901234567890' in client.lines[-1]
    held = gateway.last_call()["record"]["server_response"]
    assert b'"big":12345678901234567000,' in base64.b64decode(held["rfc8785"])


def test_a_server_may_write_the_id_with_a_fraction(gateway):
    code = "send(id=float(request['id']), result=text('mine')); result = text('second')"
    assert text_of(gateway.client("modern").call("run", code=code)) == "mine"


def test_many_connections_with_many_calls_in_flight_get_their_own_answers(gateway):
    clients = [gateway.client(ERAS[n % 2], ERAS[n // 2 % 2]) for n in range(4)]
    sent = [
        (client, client.start("echo", text=f"{n} {i}"), f"{n} {i}")
        for i in range(80)
        for n, client in enumerate(clients)
    ]
    assert all(text_of(client.answer(identifier)) == text for client, identifier, text in sent)


def test_a_slow_call_holds_up_no_other_and_its_id_cannot_be_reused(gateway):
    client = gateway.client("modern")
    wait = "while not os.path.exists('go'): time.sleep(0.01)"
    slow = client.start("run", code=wait)
    assert text_of(client.call("echo", text="quick")) == "quick"
    client.raw(line(slow))
    assert code_of(client.answer(slow)) == -32600
    (gateway.home / "servers/modern/go").touch()
    assert text_of(client.answer(slow)) == "done"


def test_a_long_id_of_a_cancelled_call_is_not_kept(gateway):
    client, identifier = gateway.client("modern"), "i" * 2000
    held = line(json.dumps(identifier), '{"code":"result = None"}').replace('"echo"', '"run"')
    client.raw(held)
    eventually(lambda: identifier in str(gateway.received("modern")[-1]))
    client.post(method="notifications/cancelled", params={"requestId": identifier})
    eventually(lambda: gateway.calls()[-1]["outcome"] == "unknown")
    client.call("echo")
    client.raw(line(json.dumps(identifier)))
    assert text_of(client.answer(identifier)) == "x"


STOP_READING = """
import fcntl, termios
write, gate = os.write, threading.Event()
os.write = lambda *line: gate.wait() and write(*line)
def until(name):
    while not os.path.exists(name): time.sleep(0.01)
threading.Thread(target=lambda: until('read') or gate.set()).start()
os.mkdir('stopped')
while int.from_bytes(fcntl.ioctl(0, termios.FIONREAD, bytes(4)), sys.byteorder) < 50_000:
    time.sleep(0.01)
os.mkdir('full')
until('answer')
send(id='own', method='ping')
ANSWERS['own'] = queue.Queue()
"""


@pytest.fixture
def clogged(deploy):
    """A server that is on one call and reads no more, with a large call half written to it."""
    gateway = deploy("[limits]\ntool_list_seconds = 600\n" + puppet())
    gateway.instruct(ttlMs=600_000, capabilities={"tools": {}, "prompts": {}})
    gateway.run("review", "--yes")
    client, home = gateway.client(), gateway.home / "servers/p"
    first = client.start("run", code=STOP_READING)
    eventually((home / "stopped").exists)
    client.start("echo")
    large = client.start("echo", text="x" * 1_000_000)
    eventually((home / "full").exists)
    return gateway, client, home, first, large


def test_a_full_pipe_costs_no_other_call_and_builds_no_backlog(clogged):
    gateway, client, home, first, large = clogged
    client.post(method="notifications/cancelled", params={"requestId": large})
    for _ in range(50):
        listening = client.send("subscriptions/listen", notifications={"promptsListChanged": True})
        client.notice("notifications/subscriptions/acknowledged")
        client.post(method="notifications/cancelled", params={"requestId": listening})
    (home / "answer").touch()
    assert text_of(client.answer(first)) == "done"
    (home / "read").touch()
    assert text_of(client.call("echo", text="next")) == "next"
    assert len(gateway.received(method="subscriptions/listen")) < 5
    cancelled = gateway.received(method="notifications/cancelled")
    assert large in [each["params"]["requestId"] for each in cancelled]


def test_an_admit_that_waits_to_be_written_does_not_outlive_its_grant(clogged):
    gateway, client, home, _, large = clogged
    queued = client.start("read", path="puppet.json")
    client.request("tools/list")
    gateway.declare("[limits]\ntool_list_seconds = 600\n" + puppet(more='grant = "deny"'))
    (home / "read").touch()
    assert "result" in client.answer(large)
    assert code_of(client.answer(queued)) == -31006


def test_large_answers_stay_with_the_server_while_the_client_does_not_read(deploy):
    gateway = deploy("[limits]\nmessage_bytes = 600_000\n" + puppet(), separate=False)
    large = "result = text('x' * 500_000)"
    later = f"while not os.path.exists('go'): time.sleep(0.01)\n{large}"
    with socket.socket(socket.AF_UNIX) as slow, slow.makefile("rb") as answers:
        slow.connect(str(gateway.home / "run/agent.sock"))
        slow.sendall(b"ecl-sidecar/1 p\n")
        for n, code in enumerate([large] * 2 + [later] * 10):
            sent = line(n, json.dumps({"code": code})).replace('"echo"', '"run"')
            slow.sendall(sent.encode() + b"\n")
        eventually(lambda: len(gateway.calls()) == 2)
        (gateway.home / "servers/p/go").touch()
        time.sleep(0.5)
        assert len(gateway.calls()) <= 3
        assert all(len(text_of(json.loads(answers.readline()))) == 500_000 for _ in range(12))


@needs_shared
def test_the_register_is_valid(gateway):
    lock = json.loads((gateway.home / "claim.lock").read_text())["lock"]
    schemas.check("action-register/1", lock["register"])
