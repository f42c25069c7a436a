"""Rate limits, caps and floods."""

from harness.client import code_of, eventually, text_of
from harness.gateway import puppet

EXHAUSTED = "ecl.error.quota-exhausted.v1"


def reason_of(answer):
    return answer.get("error", {}).get("data", {}).get("ecl", {}).get("reason")


def test_rates_hold_for_a_tool_a_server_and_the_instance(deploy):
    own = 'grant = "allow"\ncalls_per_minute = 4\ntools = { echo = { calls_per_minute = 2 } }'
    gateway = deploy("[limits]\ncalls_per_minute = 8\n" + puppet("a", more=own) + puppet("b"))
    first, second, other = gateway.client("a"), gateway.client("a"), gateway.client("b")
    assert [reason_of(each.call("echo")) for each in (first, second, first)] == [
        None,
        None,
        EXHAUSTED,
    ]
    assert [reason_of(second.call("run")) for _ in range(2)] == [None, EXHAUSTED]
    assert code_of(other.call("unmapped")) == -31007  # it spends budget too
    assert [reason_of(other.call("run")) for _ in range(3)] == [None, None, EXHAUSTED]
    assert code_of(other.call("unmapped")) == -31007  # MG1-006 still gives the code
    assert "of the gateway" in gateway.calls()[-2]["why"]


def test_a_cap_holds_for_each_connection(deploy):
    gateway = deploy("[limits]\ncalls_per_connection = 2\nconnections = 2\n" + puppet())
    for client in (gateway.client(), gateway.client()):
        assert [reason_of(client.call("echo")) for _ in range(3)] == [None, None, EXHAUSTED]
    assert "`connections`" in gateway.client().call("echo")["error"]["message"]


def test_calls_past_the_bound_wait_their_turn(deploy):
    gateway = deploy("[limits]\ncalls_in_flight = 2\n" + puppet())
    client, wait = gateway.client(), "while not os.path.exists('go'): time.sleep(0.01)"
    calls = [client.start("run", code=wait) for _ in range(5)]
    client.request("server/discover")
    eventually(lambda: len(gateway.received()) >= 2)
    assert text_of(gateway.client().call("echo", text="other")) == "other"
    assert len(gateway.received()) == 3
    (gateway.home / "servers/p/go").touch()
    assert [text_of(client.answer(each)) for each in calls] == ["done"] * 5


def test_a_flood_of_refused_calls_is_held_back_and_others_go_on(deploy):
    gateway = deploy("[limits]\nrefusals_per_minute = 20\ncalls_in_flight = 4\n" + puppet())
    flooder = gateway.client()
    for _ in range(300):
        flooder.start("unmapped")
    eventually(lambda: len(gateway.calls()) >= 20)
    client = gateway.client()
    assert {text_of(client.call("echo", text="fine")) for _ in range(20)} == {"fine"}
    assert sum(row["outcome"] == "denied" for row in gateway.calls()) < 100


def test_large_calls_cannot_fill_the_disk_quickly(deploy):
    gateway = deploy("[limits]\nevidence_mib_per_hour = 1\ncalls_in_flight = 2\n" + puppet())
    flooder = gateway.client()
    for _ in range(8):
        flooder.start("run", code="result = text('x' * 600_000)")
    eventually(lambda: len(gateway.calls()) >= 3)
    assert text_of(gateway.client().call("echo", text="fine")) == "fine"
    assert len(gateway.calls()) == 4


def test_more_connections_buy_a_flood_no_more_disk(deploy):
    gateway = deploy("[limits]\nevidence_mib_per_hour = 1\n" + puppet())
    assert code_of(gateway.client().call("unmapped", text="x" * 600_000)) == -31007
    for _ in range(3):
        gateway.client().start("unmapped", text="x" * 600_000)
    assert text_of(gateway.client().call("echo", text="fine")) == "fine"
    gateway.stop()
    assert len(gateway.calls()) == 2
