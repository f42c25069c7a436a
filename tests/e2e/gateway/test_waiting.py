"""Calls that wait: for their turn, for a busy server, for approval, and across a restart."""

import json

import pytest

from harness.client import NS, code_of, eventually, text_of
from harness.gateway import puppet

ERAS = ["modern", "legacy"]
WAIT = "while not os.path.exists('go'): time.sleep(0.01)\n"
ONE_AT_A_TIME = "globals()['threading'].Thread.start = lambda self: self.run()"
FINISH = WAIT + "open('finished', 'w').close()"


def cancel(client, identifiers):
    """All in one write."""
    notice = {"jsonrpc": "2.0", "method": "notifications/cancelled"}
    client.raw("\n".join(json.dumps(notice | {"params": {"requestId": n}}) for n in identifiers))


def pid_of(client):
    return text_of(client.call("run", code="result = text(os.getpid())"))


@pytest.mark.parametrize("era", ERAS)
def test_a_burst_of_cancellations_stops_every_call_that_was_not_sent(deploy, era):
    gateway = deploy("[limits]\ncalls_in_flight = 4\n" + puppet(era=era))
    client = gateway.client(era=era)
    calls = [client.start("run", code=f"result = None # {n} {'x' * 20_000}") for n in range(60)]
    eventually(lambda: len(gateway.received()) == 4)
    cancel(client, calls)
    assert text_of(client.call("echo", text="next")) == "next"
    assert len(gateway.received()) == 5


def test_a_cancellation_overtakes_a_throttled_message_and_a_flood_is_refused(deploy):
    gateway = deploy("[limits]\nevidence_mib_per_hour = 1\n" + puppet())
    gateway.instruct(on={"tools/list": WAIT + "result = {'tools': TOOLS}"})
    client = gateway.client()
    waiting = client.start("echo", text="cancelled")
    *_, last = [client.start("echo", text="x" * (8 << 20)) for _ in range(9)]
    assert "Too many requests wait" in client.answer(last)["error"]["message"]
    cancel(client, [waiting])
    client.answer(client.start("echo"))  # refused too, and so the cancellation has been read
    (gateway.home / "servers/p/go").touch()
    (row,) = eventually(gateway.calls)
    assert (row["outcome"], gateway.received()) == ("cancelled", [])


@pytest.mark.parametrize("era", ERAS)
def test_a_server_that_is_busy_with_a_cancelled_call_is_waited_for(deploy, era):
    gateway = deploy(puppet(era=era))
    client, home = gateway.client(), gateway.home / "servers/p"
    client.call("run", code=ONE_AT_A_TIME)
    first = pid_of(client)
    gateway.declare("[limits]\nstart_seconds = 2\n" + puppet(era=era))
    slow = client.start("run", code="time.sleep(2.5); open('finished', 'w').close()")
    eventually(lambda: len(gateway.received()) == 3)
    cancel(client, [slow])
    assert (pid_of(client), (home / "finished").exists()) == (first, True)


def test_neither_a_time_out_nor_a_review_ends_a_server_in_the_middle_of_its_work(deploy):
    claim = puppet(more='grant = "allow"\ncall_seconds = 1\n')
    gateway = deploy("[limits]\ntool_list_seconds = 600\n" + claim)
    gateway.instruct(ttlMs=600_000)
    client, home = gateway.client(), gateway.home / "servers/p"
    client.call("run", code=ONE_AT_A_TIME)
    assert code_of(client.call("run", code=FINISH)) == -31009
    assert code_of(client.call("echo", text="x" * 1_000_000)) == -31009  # more than a pipe holds
    gateway.declare(claim + 'env = { NEW = "1" }')
    assert text_of(client.call("echo", text="new")) == "new"
    gateway.run("status")
    (home / "go").touch()
    eventually((home / "finished").exists, 10)
    eventually(lambda: "x" * 1_000_000 in str(gateway.received()), 10)


def test_one_servers_approvals_leave_room_for_anothers(deploy):
    servers = puppet("a", more='grant = "ask"') + puppet("b", more='grant = "ask"')
    gateway = deploy("[limits]\napproval_wait_seconds = 0\npending_approvals = 2\n" + servers)
    for client in gateway.client("a"), gateway.client("b"):
        assert [code_of(client.call("echo", text=n)) for n in "xyz"] == [-31003, -31003, -31001]


def test_an_idle_client_hears_of_a_review_that_follows_a_restart(deploy):
    gateway = deploy(puppet())
    older, newer = gateway.client(era="legacy"), gateway.client()
    subscription = newer.send("subscriptions/listen", notifications={"toolsListChanged": True})
    newer.notice("notifications/subscriptions/acknowledged")
    older.request("tools/list")
    gateway.stop()
    gateway.serve()
    for grant in "ask", "deny":  # the second reaches the renewed subscriptions
        gateway.declare(puppet(more=f'grant = "{grant}"'))
        older.notice("notifications/tools/list_changed")
        notice = newer.notice("notifications/tools/list_changed")
        assert notice["params"]["_meta"] == {NS + "subscriptionId": subscription}
    assert newer.request("tools/list")["result"]["tools"] == newer.others == []
