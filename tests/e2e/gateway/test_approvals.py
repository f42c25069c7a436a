"""`ask`, the operator's answers, and `halt`."""

import asyncio
import base64
import hashlib
import json
import os
import pty
import select
import subprocess
from unittest import mock

import pytest

from ecl_sidecar.control.handlers import Operator, handle
from ecl_sidecar.errors import Problem
from harness.client import code_of, eventually, text_of
from harness.gateway import puppet
from harness.rig import CLAIM, Rig

ASK = puppet(more='grant = "ask"')


@pytest.fixture(scope="module")
def gateway(deploy_for_module):
    return deploy_for_module(ASK)


@pytest.fixture(scope="module")
def hasty(deploy_for_module):
    """It tells the agent at once that a call is pending."""
    return deploy_for_module("[limits]\napproval_wait_seconds = 0\npending_approvals = 3\n" + ASK)


def waiting(gateway):
    (request,) = eventually(lambda: gateway.json("pending"))
    return request


def times_sent(gateway, text):
    return [each["params"]["arguments"].get("text") for each in gateway.received()].count(text)


@pytest.mark.parametrize("era", ["modern", "legacy"])
def test_an_approved_call_goes_through_and_the_approval_records_what_was_shown(gateway, era):
    client, text = gateway.client(era=era), f"\x1b[2J\u202e{era}"
    params = {"name": "echo", "arguments": {"text": text}, "_meta": {"progressToken": 1}}
    identifier = client.send("tools/call", **params)
    assert "approval" in client.notice("notifications/progress")["params"]["message"]
    request = waiting(gateway)
    assert times_sent(gateway, text) == 0
    shown = gateway.run("approve", request["id"][:8]).stdout.removesuffix("\nApproved.\n")
    assert f"\\u001b[2J<U+202E>{era}" in shown
    assert text_of(client.answer(identifier)) == text
    envelopes = gateway.last_call()["bundle"]["envelopes"]
    payloads = [json.loads(base64.b64decode(each["payload"])) for each in envelopes]
    (approval,) = [each for each in payloads if each.get("event_type") == "human_intervention"]
    presented = approval["extensions"][0]["value"]["presented"]["digest"]["value"]
    assert presented == hashlib.sha256(shown.encode()).hexdigest()


def test_a_rejected_call_is_denied(gateway):
    client = gateway.client()
    identifier = client.start("echo", text="rejected")
    gateway.run("reject", waiting(gateway)["id"])
    assert code_of(client.answer(identifier)) == -31001
    assert times_sent(gateway, "rejected") == 0
    assert "rejected it" in gateway.calls()[-1]["why"]


@pytest.mark.parametrize("how", ["cancelled", "abandoned"])
def test_a_call_that_its_client_gave_up_can_no_longer_be_approved(gateway, how):
    client = gateway.client()
    identifier = client.start("echo", text=how)
    request = waiting(gateway)
    if how == "cancelled":
        client.post(method="notifications/cancelled", params={"requestId": identifier})
    else:
        client.close()
    eventually(lambda: not gateway.json("pending"))
    assert "No waiting call" in gateway.run("approve", request["id"], check=False).stderr
    assert times_sent(gateway, how) == 0


def test_one_approval_serves_one_of_two_identical_calls(gateway):
    client = gateway.client()
    meta = [{"progressToken": n} for n in range(2)]
    twins = [
        client.send("tools/call", name="echo", arguments={"text": "twin"}, _meta=m) for m in meta
    ]
    for token in range(2):
        client.next(lambda each, token=token: each.get("params", {}).get("progressToken") == token)
    gateway.run("approve", waiting(gateway)["id"])
    answers = [client.answer(each) for each in twins]
    assert sorted(each.get("error", {}).get("code", 0) for each in answers) == [-31003, 0]
    assert times_sent(gateway, "twin") == 1


def test_the_agents_account_cannot_approve(root, gateway):
    client = gateway.client()
    identifier = client.start("echo", text="own")
    request = waiting(gateway)
    command = [*gateway.as_agent, *gateway.command, "approve", request["id"]]
    socket = gateway.home / "run/operator.sock"
    for mode in (0o600, 0o666):  # the launcher checks for itself, whatever the socket's mode
        socket.chmod(mode)
        tried = subprocess.run(command, capture_output=True, text=True)
        assert (tried.returncode, "not an operator" in tried.stderr) == (1, True)
    socket.chmod(0o600)
    gateway.run("reject", request["id"])
    assert code_of(client.answer(identifier)) == -31001


def test_watch_takes_one_key_in_a_terminal(gateway):
    terminal, inside = pty.openpty()
    watch = subprocess.Popen(
        [*gateway.command, "watch"], stdin=inside, stdout=inside, stderr=inside
    )
    screen = bytearray()

    def shows(text):
        if select.select([terminal], [], [], 0.1)[0]:
            screen.extend(os.read(terminal, 1 << 16))
        return text in screen

    try:
        client = gateway.client()
        for key, wanted in (b"a", "result"), (b"r", "error"):
            screen.clear()
            identifier = client.start("echo", text="\x1b]0;title\x07")
            eventually(lambda: shows(b"[a]pprove"))
            assert b"\x1b]0" not in screen
            os.write(terminal, key)
            assert wanted in client.answer(identifier)
        os.write(terminal, b"q")
        assert watch.wait(60) == 0
    finally:
        watch.kill()
        os.close(terminal)
        os.close(inside)


def test_a_later_approval_lets_the_same_arguments_through_exactly_once(hasty):
    pending = hasty.client().call("echo", text="later")
    assert (code_of(pending), "pending" in pending["error"]["message"]) == (-31003, True)
    hasty.run("approve", waiting(hasty)["id"])
    client = hasty.client(era="legacy")
    assert code_of(client.call("echo", text="other")) == -31003
    assert code_of(client.call("run", text="later")) == -31003
    again = {"name": "echo", "arguments": {"text": "later"}, "_meta": {"differs": 1}}
    assert text_of(client.request("tools/call", **again)) == "later"
    assert code_of(client.request("tools/call", **again)) == -31003
    assert times_sent(hasty, "later") == 1

    over = client.call("echo", text="a fourth to wait")
    assert over["error"]["data"]["ecl"]["reason"] == "ecl.error.quota-exhausted.v1"
    assert len(hasty.json("pending")) == 3


def test_an_approval_expires(deploy):
    gateway = deploy("[limits]\napproval_wait_seconds = 0\napproval_seconds = 2\n" + ASK)
    client = gateway.client()

    def approved():
        client.call("echo", text="expires")
        return any(
            not gateway.run("approve", e["id"], check=False).returncode
            for e in gateway.json("pending")
        )

    eventually(approved)
    client.call("read")  # it waits as long, so once it has gone the approval has too
    eventually(lambda: not gateway.json("pending"))
    assert code_of(client.call("echo", text="expires")) == -31003


def test_a_tool_can_be_approved_for_a_time(deploy):
    gateway = deploy("[limits]\napproval_wait_seconds = 0\n" + ASK)
    gateway.run("approve", "--tool", "p", "echo", "--for", "10m")
    gateway.stop()
    client = gateway.serve().client()
    assert text_of(client.call("echo", text="a")) == "a"
    assert code_of(client.call("read")) == -31003
    assert "p / echo is approved until" in gateway.run("status").stdout
    gateway.run("approve", "--tool", "p", "echo", "--for", "1s")
    eventually(lambda: "error" in client.call("echo", text="a"))
    assert len(gateway.json("log", "--outcome", "standing")) == 2


def test_halt_survives_a_restart_and_is_recorded(deploy):
    gateway = deploy(puppet())
    client = gateway.client()
    assert "result" in client.call("echo")
    gateway.run("halt", "looks", "wrong")
    assert "halted" in client.call("echo")["error"]["message"]
    gateway.stop()
    assert "Halted by" in gateway.run("status").stdout
    client = gateway.serve().client()
    assert code_of(client.call("echo")) == -31001
    gateway.run("resume")
    assert "result" in client.call("echo")
    assert len(gateway.received()) == 2
    controls = [row["outcome"] for row in gateway.json("log") if row["kind"] == "control"]
    assert controls[-2:] == ["halted", "resumed"]


def test_halt_stops_a_call_that_is_admitted_and_not_yet_written(deploy):
    gateway = deploy(puppet(), serve=False)
    gateway.instruct(ttlMs=60_000)
    gateway.declare("[limits]\ntool_list_seconds = 600\n" + puppet())
    client = gateway.serve().client()
    stop = "import signal; open('stopped', 'w').close(); os.kill(os.getpid(), signal.SIGSTOP)"
    stop += "\nwhile not os.path.exists('go'): time.sleep(0.01)"  # a thread stops only soon after
    wake = "(while [ ! -e go ]; do sleep 0.02; done; kill -CONT %d) &"
    client.start("run", code=f"os.system({wake!r} % os.getpid()); {stop}")
    eventually((gateway.home / "servers/p/stopped").exists)
    journals = gateway.home / "evidence/journals"
    client.start("echo", text="fills the pipe" * 100_000)
    eventually(lambda: sum(b'"kind":"released"' in p.read_bytes() for p in journals.iterdir()) == 2)
    behind = client.start("echo", text="behind")
    client.request("server/discover")
    gateway.run("halt")
    (gateway.home / "servers/p/go").touch()
    assert code_of(client.answer(behind)) == -31006
    assert times_sent(gateway, "behind") == 0


def test_a_halt_voids_requests_and_unused_approvals(deploy):
    gateway = deploy("[limits]\napproval_wait_seconds = 0\n" + ASK)
    client = gateway.client()
    client.call("echo", text="regretted")
    gateway.run("approve", waiting(gateway)["id"])
    gateway.declare("[limits]\napproval_wait_seconds = 600\n" + ASK)
    sent = client.start("echo", text="waits")
    waiting(gateway)
    gateway.run("halt")
    assert not gateway.json("pending")
    assert "halted" in client.answer(sent)["error"]["message"]
    gateway.run("resume")
    client.start("echo", text="regretted")
    assert "regretted" in waiting(gateway)["text"]
    assert not gateway.received()


def test_no_approval_outlives_a_review_that_points_the_server_elsewhere(deploy):
    def claim(database):
        return f'[limits]\napproval_wait_seconds = 0\n{ASK}env = {{ DATABASE = "{database}" }}'

    gateway = deploy(claim("staging"))
    client = gateway.client()
    client.call("echo", text="drop")
    gateway.run("approve", waiting(gateway)["id"])
    gateway.run("approve", "--tool", "p", "run", "--for", "1h")
    gateway.declare(claim("production"))
    assert [code_of(client.call("echo", text="drop")), code_of(client.call("run"))] == [-31003] * 2
    assert "is approved until" not in gateway.run("status").stdout


def test_only_a_tool_whose_grant_is_ask_can_be_approved_for_a_time():
    with Rig() as rig, pytest.raises(Problem, match="grant of echo is `allow`"):
        rig.ask("stand", "p", "echo", 60)


def test_a_burst_cannot_pass_the_bound_and_a_rejection_makes_room(deploy):
    gateway = deploy("[limits]\napproval_wait_seconds = 0\npending_approvals = 2\n" + ASK)
    client = gateway.client()
    for sent in [client.start("echo", text=str(n)) for n in range(40)]:
        client.answer(sent)
    first, _ = gateway.json("pending")
    gateway.run("reject", first["id"])
    assert code_of(client.call("echo", text="room")) == -31003


def test_the_calls_that_wait_are_bounded_in_size_too():
    with Rig(CLAIM + "[limits]\napproval_wait_seconds = 0") as rig:
        codes = [code_of(rig.call("asks", text="", n=n, many=[0] * 300_000)) for n in range(4)]
        assert codes == [-31003, -31003, -31003, -31001]
        assert code_of(rig.call("asks", text="small")) == -31003


def test_nesting_does_not_blow_up_what_is_shown():
    deep = json.loads("[" * 100 + "0," * 50_000 + "0" + "]" * 100)
    with Rig(CLAIM + "[limits]\napproval_wait_seconds = 0") as rig:
        rig.call("asks", deep=deep)
        (request,) = rig.ask("pending", [])
        assert len(request["text"]) < 200_000


def test_a_request_that_has_expired_is_not_called_pending(deploy):
    gateway = deploy("[limits]\napproval_wait_seconds = 2\napproval_seconds = 1\n" + ASK)
    assert "is pending" not in gateway.client().call("echo")["error"]["message"]


def test_a_halt_that_comes_while_a_resume_is_recorded_holds():
    with Rig() as rig:
        store = rig.gateway.store
        rig.ask("halt", "first")
        halts = []

        async def write_and_halt(change, write=store.write):
            halt = handle(rig.gateway, Operator("bo", True), "halt", ["second"])
            halts.append(asyncio.create_task(halt))
            await write(change)

        with mock.patch.object(store, "write", write_and_halt):
            rig.ask("resume")
        eventually(halts[0].done)
        assert code_of(rig.call()) == -31001
