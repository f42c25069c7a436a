"""A crash or a failure at every storage operation of an exchange and of its archiving."""

from collections import Counter

import pytest

from ecl_sidecar.errors import Problem
from harness.client import code_of
from harness.faults import FAULTS, Crash, Crashes, Fault, hot, terminals
from harness.rig import Rig


def approved(rig):
    response = rig.begin("asks")
    try:
        return rig.approve(response)
    except Problem:  # the approval could not be recorded, so it does not count
        assert not (response.done() or rig.server.received)
        rig.disk.hooks.clear()
        return rig.approve(response)


CALLS = {
    "forwarded": lambda rig: rig.call(text="x" * 1500),
    "refused": lambda rig: rig.call("denied"),
    "approved": approved,
}


def check_recovery(rig, crash):
    """Restarts from the crash, and returns the state that the one exchange then has."""
    rig.server.received = crash.received[:]
    rig.clock.advance(1)
    rig.restart(crash.image)
    status, evidence = rig.ask("status"), rig.evidence()
    assert (status["damaged"], status["archive_problem"]) == ([], None)
    assert rig.server.received == crash.received, "nothing is sent again"
    assert len(evidence) <= 1
    if not evidence:
        assert not crash.received
        return None
    [one] = evidence
    check_one_terminal_each(rig, one, crash.image)
    state = one.terminal["state"]
    if crash.received:
        assert "released" in one.record
        assert state in ("succeeded", "unknown")
    assert (state == "unknown") == bool(status["unknown"])
    if "released" not in one.record:
        assert state in ("cancelled", "denied", "challenged")
    return state


def check_one_terminal_each(rig, evidence, image):
    """An attempt has one terminal event, and it is any that was on disk before the crash."""
    body = rig.ask("find", evidence.history.id).body()
    attempts = body.count(b'"role":"decision_request"') + body.count(b'"role":"unasked"')
    assert len(terminals(body)) == attempts
    for name, data in image.items():
        if evidence.history.id in name:
            assert set(terminals(data)) <= set(terminals(body))


@pytest.mark.parametrize(
    ("kind", "states"),
    [
        ("forwarded", [None, "cancelled", "unknown", "succeeded"]),
        ("refused", [None, "denied"]),
        ("approved", [None, "challenged", "cancelled", "unknown", "succeeded"]),
    ],
)
def test_a_crash_at_every_step_of_an_exchange(rig, kind, states):
    rig.maintain()
    crashes = Crashes(rig)
    rig.disk.hooks.append(crashes)
    rig.server.written = crashes
    crashes.response = CALLS[kind](rig)
    crashes()
    rig.maintain()
    crashes()
    rig.disk.hooks.clear()
    seen = Counter()
    for crash in crashes:
        seen[state := check_recovery(rig, crash)] += 1
        assert crash.response is None or state == states[-1], "what was answered is kept"
    assert seen.keys() == set(states)


@pytest.mark.parametrize("fault_kind", FAULTS)
@pytest.mark.parametrize("kind", CALLS)
def test_a_failure_at_every_step_of_an_exchange(kind, fault_kind):
    failed = set()
    with Rig() as rig:
        rig.maintain()
        clean = hot(rig.disk.image())
        for nth in range(1000):
            rig.server.received = []
            rig.restart(clean)
            rig.disk.hooks.append(fault := Fault(nth, fault_kind))
            response = CALLS[kind](rig)
            answered = Crash(hot(rig.disk.image("cut")), rig.server.received[:], response)
            rig.maintain()
            if fault.step is None:
                break
            failed.add(fault.step.name)
            states = check_answer(rig, kind, response, fault.step)

            rig.disk.hooks.clear()  # the disk works again, and so must the gateway
            assert (state := rig.last().terminal["state"]) in states
            assert rig.ask("status")["archive_problem"] is None
            assert "result" in rig.call(text="next")
            rig.maintain()
            assert not any(each.read_bytes().strip(b"\0") for each in journals(rig))

            recovered = check_recovery(rig, answered)
            assert recovered == state or fault_kind == "for good", fault.step[:2]
    assert failed >= {"open", "write", "flush", "close", "archive", "flush_folder"}


def check_answer(rig, kind, response, step):
    """Returns the states that the exchange may be recorded in."""
    assert len(rig.server.received) == ("result" in response)
    if "result" in response:
        assert not {"prepared", "released"} & set(step.roles)
        return ["succeeded"]
    if kind == "refused":
        assert code_of(response) == -31001
        return ["denied"]
    if kind == "approved" and code_of(response) == -31003:
        return ["challenged"]
    assert code_of(response) == -31011
    return ["cancelled", "denied"]


def journals(rig):
    return rig.instance.evidence.glob("journals/*")
