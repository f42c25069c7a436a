"""The rows of the standard's gateway test matrix (docs/bindings.md) that need no proof.

Each test is named for its row, in the matrix's order. `test_every_step.py` repeats the rows on
storage at every operation, and `test_processes.py` has those that need a second process.
"""

import contextlib
import errno
import os
import time

import anyio
import pytest

from ecl_sidecar.clock import Clock
from ecl_sidecar.ecl.models import parse_as
from ecl_sidecar.ecl.models.dcmp import Authorization
from ecl_sidecar.ecl.timestamps import instant, timestamp
from ecl_sidecar.gateway.pipeline import exchange
from harness.client import code_of, text_of
from harness.rig import CLAIM, Rig
from harness.storage import Partly, failure

WINDOW, GUARD = 60, 2
EXPIRED, REGRESSED = "ecl.error.expired.v1", "ecl.error.clock-regressed.v1"


class SlowLock:
    """Calls `wait` the nth time that the lock on uses is taken."""

    def __init__(self, rig, nth, wait):
        self.left, self.wait = nth, wait
        rig.gateway.uses.lock = self

    def __enter__(self):
        self.left -= 1
        if self.left == 0:
            self.wait()

    def __exit__(self, *_):
        pass


def assert_unsent(rig, response, code, state, reason=None):
    evidence = rig.last()
    assert (code_of(response), rig.server.received) == (code, [])
    assert "The call was not sent." in response["error"]["message"]
    assert evidence.terminal["state"] == state
    assert evidence.record["returned"] == response
    assert "forwarded" not in evidence.record
    if reason:
        assert response["error"]["data"]["ecl"]["reason"] == reason
        assert evidence.extension("outcome-reason")["value"] == {"code": reason}
    if state == "cancelled":
        assert evidence.terminal["side_effects"] == []
        assert "was not written" in evidence.terminal["residual_state"]
    return evidence


def authorization(evidence):
    return evidence.record["decision"]["response"]["authorization"]


def uses(rig, evidence):
    return rig.gateway.uses.count(parse_as(authorization(evidence), Authorization, "authorization"))


def near_the_end(rig, left):
    """Step 1 happens `left` seconds before the authorization ends."""
    SlowLock(rig, 1, lambda: rig.clock.advance(WINDOW - left))


def on_the_real_clock(**limits):
    return Rig(CLAIM + "[limits]\n" + "".join(f"{k} = {v}\n" for k, v in limits.items()), Clock())


def test_the_declared_release_guard_reaches_the_gateway_from_its_configuration():
    with Rig(CLAIM + "[limits]\nrelease_guard_ms = 1234\n") as rig:
        rig.call()
        record = rig.last().record
    assert record["release_guard_milliseconds"] == 1234
    assert record["released"]["event"]["release_guard_ms"] == 1234


@pytest.mark.parametrize("step", ["write", "flush", "lock"])
def test_expiry_during_each_blocking_step(rig, step):
    def expire():
        rig.clock.advance(WINDOW)

    SlowLock(rig, 2, expire) if step == "lock" else rig.disk.when(step, "prepared", expire)
    evidence = assert_unsent(rig, rig.call(), -31006, "cancelled", EXPIRED)
    assert "released" not in evidence.record
    assert uses(rig, evidence) == 1


@pytest.mark.parametrize("step", ["write", "flush", "connection"])
def test_expiry_after_the_final_observation(rig, step):
    def expire():
        rig.clock.advance(GUARD + 1)

    near_the_end(rig, GUARD + 1)
    if step == "connection":
        rig.server.opening = expire
    else:
        rig.disk.when(step, "released", expire)
    assert "released" in assert_unsent(rig, rig.call(), -31006, "cancelled", EXPIRED).record


@pytest.mark.parametrize(("nth", "state"), [(1, "expired_before_release"), (2, "cancelled")])
def test_the_exact_boundary(rig, nth, state):
    SlowLock(rig, nth, lambda: rig.clock.advance(WINDOW - GUARD))
    assert_unsent(rig, rig.call(), -31006, state, EXPIRED)
    SlowLock(rig, nth, lambda: rig.clock.advance(WINDOW - GUARD - 1e-6))
    assert text_of(rig.call(text="in time")) == "in time"
    evidence = rig.last()
    forwarded_at = instant(evidence.record["forwarded"]["forwarded_at"])
    assert instant(authorization(evidence)["valid_until"]) - forwarded_at == GUARD * 10**9 + 1000


def test_a_wait_for_the_lock(rig):
    near_the_end(rig, 0)
    evidence = assert_unsent(rig, rig.call(), -31006, "expired_before_release", EXPIRED)
    assert uses(rig, evidence) == 0
    assert evidence.history.signed("consumed") is None


def test_concurrent_use_of_one_single_use_authorization(rig, monkeypatch):
    """Both calls are given the same decision request, so both get the same admit."""
    build, built = exchange.decision_request, []

    def the_same(*arguments, **options):
        built.append(build(*arguments, **options))
        return built[0]

    monkeypatch.setattr(exchange, "decision_request", the_same)
    responses = [each.result(60) for each in (rig.begin(), rig.begin())]
    one, other = rig.evidence()
    assert authorization(one) == authorization(other)
    assert authorization(one)["use_policy"] == "single_use"
    assert len(rig.server.received) == 1
    [error] = [each["error"] for each in responses if "error" in each]
    assert (error["code"], error["data"]["ecl"]["reason"]) == (-31006, "ecl.error.replay.v1")


def test_a_stall_before_the_write_on_the_real_clock():
    with on_the_real_clock(authorization_seconds=1, release_guard_ms=200) as rig:
        rig.server.opening = lambda: time.sleep(1)
        response = rig.call()
        assert (code_of(response), rig.server.received) == (-31006, [])


def test_a_server_answer_that_arrives_after_valid_until_on_the_real_clock():
    async def late(call):
        await anyio.sleep(2)
        return {"content": []}

    with on_the_real_clock(authorization_seconds=2, release_guard_ms=900) as rig:
        rig.server.answer = late
        # On a loaded machine the write itself may miss so short a window.
        assert any("result" in rig.call() for _ in range(20))
        evidence = rig.last()
    completed = evidence.record["forwarded"]["forward_completed_at"]
    assert instant(completed) > instant(authorization(evidence)["valid_until"])
    binding = evidence.extension("mcp-binding")["value"]
    assert binding["forward_completed_at"] == completed
    assert "released_after_valid_until" not in binding
    assert evidence.report.primary is None


def test_a_stall_before_the_write_longer_than_the_release_guard(rig):
    rig.server.opening = lambda: rig.clock.advance(GUARD + 1e-6)
    evidence = assert_unsent(rig, rig.call(), -31006, "cancelled", EXPIRED)
    assert "release guard" in evidence.terminal["residual_state"]
    rig.server.opening = lambda: rig.clock.advance(GUARD)
    assert "result" in rig.call()


def test_the_journal_at_each_step(rig):
    events = []
    rig.disk.hooks.append(lambda step: step.name == "flush" and events.append(step.roles))
    SlowLock(rig, 2, lambda: events.append("final observation"))
    rig.server.written = lambda: events.append("write")
    rig.call()
    assert events == [
        ["decision_request", "decision_response", "consumed", "prepared"],
        "final observation",
        ["released"],
        "write",
        ["terminal"],
    ]


@pytest.mark.parametrize("role", ["prepared", "released"])
@pytest.mark.parametrize("step", ["write", "flush"])
@pytest.mark.parametrize("error", [failure(errno.ENOSPC), Partly(), RuntimeError("any error")])
def test_a_write_or_flush_failure_before_the_release(rig, role, step, error):
    rig.disk.fail(step, role, error)
    response = rig.call()
    rig.restart(rig.disk.image("cut")) if step == "flush" else None
    evidence = assert_unsent(rig, response, -31011, "cancelled")
    assert "released" not in evidence.record
    assert uses(rig, evidence) == 0


def test_full_storage_before_the_release(rig):
    free, rig.disk.free = rig.disk.free, 0
    evidence = assert_unsent(rig, rig.call(), -31011, "denied")
    assert evidence.history.signed("consumed") is None
    assert code_of(rig.call("denied")) == -31001  # the earlier cause
    rig.disk.free = free
    assert "result" in rig.call()


def test_a_storage_failure_after_the_release(rig):
    rig.disk.fail("write", "terminal", for_good=True)
    assert text_of(rig.call(text="it ran")) == "it ran"
    rig.restart(rig.disk.image("cut"))
    evidence = rig.last()
    assert evidence.terminal["state"] == "unknown"
    assert (
        evidence.record["forwarded"]["forwarded_at"] == evidence.record["released"]["observed_at"]
    )
    assert len(rig.server.received) == 1


def crash_at(rig, moment):
    """Makes a call, and restarts from what a power cut at that moment of it left."""
    left = []

    def cut():
        left.append((rig.disk.image("cut"), rig.server.received[:]))

    if moment in ("opening", "written"):
        setattr(rig.server, moment, cut)
    else:
        rig.disk.when("flush", moment, cut)
    rig.call()
    image, rig.server.received = left[0]
    rig.clock.advance(5)
    rig.restart(image)


@pytest.mark.parametrize(
    ("moment", "state", "classification", "sent"),
    [
        ("released", "cancelled", "not-released", 0),
        ("opening", "unknown", "outcome-unknown", 0),
        ("written", "unknown", "outcome-unknown", 1),
        ("terminal", "unknown", "outcome-unknown", 1),
    ],
)
def test_a_crash_before_and_after_the_release_the_send_and_the_response(
    rig, moment, state, classification, sent
):
    crash_at(rig, moment)
    [evidence], now = rig.evidence(), timestamp(rig.clock.wall())
    assert (evidence.terminal["state"], evidence.terminal["side_effects"]) == (state, [])
    assert evidence.terminal["residual_state"]
    assert evidence.record["recovery"] == {"recovered_at": now, "classification": classification}
    assert evidence.extension("mcp-binding")["value"]["recovered_at"] == now
    assert len(rig.server.received) == sent
    consumed = evidence.history.signed("consumed").payload.event.authorization_id
    assert evidence.terminal["authority"]["uri"] == consumed


@pytest.mark.parametrize("archived", [False, True])
def test_a_crash_during_retention_with_one_of_two_files_written(rig, archived):
    """Record and bundle are one row of the archive, so the two files are that and the journal."""
    rig.call()
    unarchived = rig.disk.image("cut")
    terminal = rig.last().history.signed("terminal")
    archive = {name: data for name, data in rig.disk.image().items() if "archive" in name}
    rig.restart(unarchived | archive if archived else unarchived)
    [evidence] = rig.evidence()
    assert evidence.terminal["state"] == "succeeded"
    assert evidence.history.signed("terminal") == terminal


def test_a_gateway_that_keeps_nothing_in_memory(rig):
    rig.call(), rig.call("denied"), rig.call("unmapped")
    rig.restart()
    assert rig.ask("status")["recovered"] == []
    assert [each.summary.get("code") for each in rig.evidence()] == [None, -31001, -31007]


def test_a_retry_after_a_send_whose_outcome_is_unknown(rig):
    async def exits(call):
        del rig.server.answer

    rig.server.answer = exits
    assert code_of(rig.call(text="pay")) == -31009
    assert len(rig.server.received) == 1
    assert text_of(rig.call_and_approve("echo", text="pay")) == "pay"
    first, second = rig.evidence()
    assert (first.terminal["state"], first.summary["code"]) == ("unknown", -31009)
    assert second.terminal["state"] == "succeeded"
    for name in ("attempt_id", "decision", "authority"):
        assert first.terminal[name] != second.terminal[name]


# What MG1-014 to MG1-017 ask beyond the matrix.


@pytest.mark.parametrize("seconds", [-1e-6, -3600, GUARD + 1e-6])
def test_a_wall_clock_that_jumps_is_refused_as_regressed(rig, seconds):
    rig.disk.when("flush", "prepared", lambda: rig.clock.step(seconds))
    assert_unsent(rig, rig.call(), -31006, "cancelled", REGRESSED)


def test_the_monotonic_clock_is_read_first_and_under_the_lock(rig):
    events = []

    @contextlib.contextmanager
    def noting():
        events.append("[")
        yield
        events.append("]")

    class Lock(contextlib.ExitStack):
        def __enter__(self):
            self.enter_context(noting())

    rig.gateway.uses.lock = Lock()
    rig.clock.wall = lambda: events.append("w") or rig.clock.now
    rig.clock.monotonic = lambda: events.append("m") or rig.clock.uptime
    rig.call()
    assert "".join(events).count("[mw]") == 2


def test_forwarded_at_is_the_final_observation(rig):
    final = timestamp(rig.clock.wall() + 10**9)
    rig.disk.when("flush", "prepared", lambda: rig.clock.advance(1))
    rig.disk.when("flush", "released", lambda: rig.clock.advance(1))
    rig.call()
    record = rig.last().record
    assert record["forwarded"]["forwarded_at"] == record["released"]["observed_at"] == final


def test_a_write_that_returns_after_valid_until_is_marked_and_reported(rig):
    rig.server.written = lambda: rig.clock.advance(WINDOW)
    rig.evidence_is_sound = False
    assert "result" in rig.call()
    with pytest.raises(AssertionError, match="Finding"):
        rig.evidence()
    [row] = rig.ask("log", {"kind": "call"})
    body = rig.ask("find", row["id"]).body()
    assert b'"released_after_valid_until":true' in body


def test_an_expired_call_whose_journal_fails_gets_the_earlier_code(rig):
    near_the_end(rig, 0)
    rig.disk.fail("flush", "decision_request")
    assert_unsent(rig, rig.call(), -31011, "denied")


def remove_journal(rig):
    os.unlink(next(step.path for step in rig.disk.steps if "prepared" in step.roles))


def test_a_journal_that_goes_missing_before_the_release_is_not_made_again(rig):
    SlowLock(rig, 2, lambda: remove_journal(rig))
    evidence = assert_unsent(rig, rig.call(), -31011, "cancelled")
    assert uses(rig, evidence) == 0
    assert not list(rig.instance.evidence.glob(f"*/{evidence.history.id}*"))


def test_a_journal_that_goes_missing_after_the_release_is_reported(rig, caplog):
    rig.server.written = lambda: remove_journal(rig)
    assert "result" in rig.call()
    assert "the journal failed" in caplog.text
    rig.restart(rig.disk.image("cut"))
    assert rig.last().terminal["state"] == "succeeded"


def test_an_opening_entry_for_a_journal_that_exists_consumes_no_use(rig):
    taken = list(rig.instance.evidence.glob("journals/*"))
    for path in taken:
        path.write_bytes(b"taken\n")
    evidence = assert_unsent(rig, rig.call(), -31011, "denied")
    assert evidence.history.signed("consumed") is None
    assert {path.read_bytes() for path in taken} == {b"taken\n"}
