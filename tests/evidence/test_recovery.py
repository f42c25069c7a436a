"""MG1-016: what a start makes of the journals that it finds."""

import errno
import json
import os
from pathlib import Path

import pytest

from ecl_sidecar.errors import Problem
from ecl_sidecar.files import lock_folder
from harness.client import code_of
from harness.faults import FAULTS, Crashes, Fault, hot, terminals
from harness.rig import CLAIM, Rig
from harness.storage import failure

STATES = ["denied", "cancelled", "unknown", "succeeded"]


class Wreck:
    """The files of a gateway that crashed with a journal in each of `STATES`."""

    def __init__(self, rig):
        self.rig = rig
        rig.maintain()
        self.archive = {name: data for name, data in rig.disk.image().items() if "archive" in name}
        self.ids, self.lines = {}, {}
        for state, kept in zip(STATES, (1, 1, 2, 3), strict=True):
            before = len(rig.disk.steps)
            rig.call("denied" if state == "denied" else "echo", text=state)
            flushes = [step for step in rig.disk.steps[before:] if step.name == "flush"]
            self.ids[state] = Path(flushes[0].path).stem
            self.lines[state] = [step.data for step in flushes[:kept]]
        self.terminal_line = flushes[-1].data
        rig.server.received.clear()

    def name(self, state):
        return f"journals/{self.ids[state]}.journal"

    def image(self, *states):
        torn = b'{"format":1,"exch'.ljust(300, b"\0")
        return self.archive | {
            self.name(each): b"".join([*self.lines[each], torn]) for each in states or STATES
        }

    def file(self, state):
        [path] = self.rig.instance.evidence.glob(f"*/{self.ids[state]}.journal")
        return path

    def check_settled(self, states, image):
        """Each journal is kept, was decided and completed once, and keeps any terminal it had."""
        rig = self.rig
        status, found = rig.ask("status"), {each.history.id: each for each in rig.evidence()}
        assert (status["damaged"], status["archive_problem"], rig.server.received) == ([], None, [])
        assert len(found) == len(states)
        for state in states:
            evidence, data = found[self.ids[state]], self.file(state).read_bytes()
            assert evidence.terminal["state"] == state
            assert data.startswith(b"".join(self.lines[state]))
            added = [json.loads(line) for line in data.splitlines()[len(self.lines[state]) :]]
            assert [each["kind"] for each in added] == ["recovery-decision", "recovery-completion"]
            assert terminals(data) == terminals(rig.ask("find", evidence.history.id).body())
            assert len(terminals(data)) == 1
            assert terminals(image.get(self.name(state), b"")) in ([], terminals(data))
        assert [each["id"] for each in status["unknown"]] == [self.ids["unknown"]] * (
            "unknown" in states
        )


@pytest.fixture(scope="module")
def wreck():
    with Rig(CLAIM + "[limits]\napproval_wait_seconds = 0\n") as rig:
        yield Wreck(rig)


def test_each_journal_is_settled_by_what_it_holds_and_only_once(wreck):
    rig = wreck.rig
    rig.restart(wreck.image())
    settled = {each["id"]: each["outcome"] for each in rig.ask("status")["recovered"]}
    assert settled == {wreck.ids[state]: state for state in STATES}
    wreck.check_settled(STATES, wreck.image())
    files = {state: wreck.file(state).read_bytes() for state in STATES}
    log = rig.ask("log", {})

    rig.stop()
    for state in STATES:  # as if the move had been lost
        wreck.file(state).rename(rig.instance.evidence / wreck.name(state))
    rig.clock.advance(1)
    rig.start()
    assert (rig.ask("status")["recovered"], rig.ask("log", {})) == ([], log)
    assert files == {state: wreck.file(state).read_bytes() for state in STATES}


def test_the_decision_is_durable_before_the_records_and_the_completion_after(wreck):
    rig = wreck.rig
    rig.restart(wreck.image("unknown"))
    wanted = ("truncate", "flush", "archive", "rename", "flush_folder")
    steps = [step for step in rig.disk.steps if step.name in wanted]
    told = [
        (step.name, json.loads(step.data)["kind"] if step.data else Path(step.path).name)
        for step in steps
        if step.data.strip(b"\0") or not step.data
    ]
    journal = wreck.file("unknown").name
    assert told == [
        ("flush_folder", "evidence"),
        ("truncate", journal),
        ("flush", journal),
        ("flush", "recovery-decision"),
        ("archive", "archive.sqlite"),
        ("flush", "recovery-completion"),
        ("rename", journal),
        ("flush_folder", "settled"),
        ("flush_folder", "journals"),
        ("flush_folder", "journals"),
    ]
    note = json.loads(wreck.file("unknown").read_bytes().splitlines()[-2])["note"]
    identifier = wreck.ids["unknown"]
    assert note["outcome"] == "unknown"
    assert note["writes"] == [f"records/{identifier}", f"bundles/{identifier}"]


def test_a_crash_at_every_step_of_recovery(wreck):
    rig, crashes = wreck.rig, Crashes(wreck.rig)

    def until_the_second_blank(step):
        if sum(each.name == "create" for each in rig.disk.steps) < 2:
            crashes()

    rig.restart(wreck.image(), until_the_second_blank)
    rig.disk.hooks.clear()
    assert len(list(crashes)) > 20
    for crash in crashes:
        rig.clock.advance(1)  # a terminal event that was signed again would differ
        rig.restart(crash.image)
        wreck.check_settled(STATES, crash.image)


@pytest.mark.parametrize("kind", FAULTS)
def test_a_failure_at_every_step_of_recovery(wreck, kind):
    rig, failed, states = wreck.rig, [], ["unknown"]
    while failed.count("create") < 2:
        rig.restart(hot(wreck.image(*states)), fault := Fault(len(failed), kind))
        failed.append(fault.step.name)
        left = {}
        if kind == "for good":
            left = rig.disk.image("cut")
            assert code_of(rig.call(text="unknown")) in (-31003, -31011)
            rig.restart(left)
        rig.disk.hooks.clear()
        rig.clock.advance(1)
        if fault.step.name == "read" and kind != "for good":
            assert "cannot be read" in rig.ask("status")["damaged"][0]["reason"]
            rig.restart()
        wreck.check_settled(states, left)
    assert set(failed) >= {"read", "truncate", "write", "flush", "archive", "rename", "remove"}


@pytest.mark.parametrize("part", ["start", "end", "both ends", "all but the newline"])
def test_a_torn_last_line_is_cut_off(wreck, part):
    line = wreck.lines["succeeded"][1]
    torn = {
        "start": line[:700],
        "end": bytes(700) + line[700:],
        "both ends": line[:700] + bytes(512) + line[1212:],
        "all but the newline": line[:-1],
    }[part]
    image = wreck.archive | {wreck.name("cancelled"): wreck.lines["cancelled"][0] + torn}
    wreck.rig.restart(image)
    wreck.check_settled(["cancelled"], image)


def test_a_torn_opening_entry_settles_nothing(wreck):
    wreck.rig.restart(wreck.archive | {wreck.name("unknown"): wreck.lines["unknown"][0][:5000]})
    assert (wreck.rig.evidence(), wreck.rig.ask("status")["damaged"]) == ([], [])
    assert wreck.file("unknown").exists()


def _without(line, *path):
    entry = inner = json.loads(line)
    for name in path[:-1]:
        inner = inner[name]
    del inner[path[-1]]
    return json.dumps(entry).encode() + b"\n"


DAMAGE = {
    "the entry that opens": lambda first, second, other: second,
    "another exchange": lambda first, second, other: first + other,
    "of another exchange": lambda first, second, other: first + first,
    "entry 1 cannot be read": lambda first, second, other: first + b"{oops}\n" + second,
    "entry 0 cannot be read": lambda first, second, other: b"[]\n",
    "entry 2 is missing": lambda first, second, other: first + second + second,
    "a hole": lambda first, second, other: first[:600] + bytes(512) + first[1112:] + second,
    "a later release": lambda first, second, other: first.replace(b'"format":1', b'"format":2'),
    "lack what": lambda first, second, other: _without(first, "note", "server"),
    "no decision request": lambda first, second, other: _without(first, "signed", 0),
}


@pytest.mark.parametrize("reason", DAMAGE)
def test_a_damaged_journal_is_kept_in_place_and_listed(wreck, reason):
    rig, name = wreck.rig, wreck.name("unknown")
    data = DAMAGE[reason](*wreck.lines["unknown"], wreck.lines["succeeded"][1])
    rig.restart(wreck.image("denied") | {name: data})
    for _ in range(2):
        [damaged] = rig.ask("status")["damaged"]
        assert damaged["journal"] == str(rig.instance.evidence / name)
        assert reason in damaged["reason"]
        assert Path(damaged["journal"]).read_bytes() == data
        assert [each.history.id for each in rig.evidence()] == [wreck.ids["denied"]]
        rig.restart()


def test_a_clock_that_was_set_back_does_not_spoil_recovery(wreck):
    wreck.rig.clock.step(-3600)
    try:
        wreck.rig.restart(wreck.image())
        wreck.check_settled(STATES, wreck.image())
    finally:
        wreck.rig.clock.step(3600)


def test_after_an_unknown_outcome_a_repeat_needs_approval_until_someone_has_looked(wreck):
    rig = wreck.rig
    rig.restart(wreck.image("unknown"))
    for _ in range(2):
        assert [each["id"] for each in rig.ask("status")["unknown"]] == [wreck.ids["unknown"]]
        assert rig.ask("log", {"outcome": "unknown"})[0]["needs_a_look"]
        assert code_of(rig.call(text="unknown")) == -31003
        rig.restart(rig.disk.image("cut"))
    assert rig.server.received == []
    assert "result" in rig.call(text="another call")
    rig.ask("acknowledge", wreck.ids["unknown"])
    rig.restart(rig.disk.image("cut"))
    assert rig.ask("status")["unknown"] == []
    assert "result" in rig.call(text="unknown")
    rig.server.received.clear()


def test_a_second_holder_in_one_process_stops_before_it_touches_anything(rig):
    disk = rig.disk
    steps = len(disk.steps)
    with pytest.raises(Problem, match="Another gateway holds the evidence"):
        rig.start()
    assert (rig.disk, len(disk.steps)) == (disk, steps)
    rig.stop()
    os.close(lock_folder(rig.instance.evidence))


def test_new_folders_are_private_and_flushed_before_any_journal_is_made(rig):
    evidence = rig.instance.evidence
    for folder in (evidence, evidence / "journals", evidence / "settled"):
        assert folder.stat().st_mode & 0o777 == 0o700
    assert {path.stat().st_mode & 0o777 for path in evidence.glob("*/*")} == {0o600}
    steps = [(step.name, Path(step.path).name) for step in rig.disk.steps]
    assert steps[:3] == [
        ("make_folder", "journals"),
        ("make_folder", "settled"),
        ("flush_folder", "evidence"),
    ]
    assert steps[-1] == ("flush_folder", "journals")


def no_blanks(step):
    if step.name == "write" and not step.data.strip(b"\0"):
        raise failure(errno.ENOSPC)


def test_a_journal_that_a_call_creates_is_flushed_into_its_folder_first(rig):
    rig.restart(None, no_blanks)
    before = len(rig.disk.steps)
    rig.server.written = lambda: left.append(rig.disk.image("cut"))
    left = []
    assert "result" in rig.call()
    names = [step.name for step in rig.disk.steps[before:] if step.name not in ("open", "close")]
    assert names[:4] == ["create", "flush_folder", "write", "flush"]
    rig.restart(left[0])
    assert rig.last().terminal["state"] == "unknown"


def test_no_call_is_sent_while_the_folder_cannot_be_flushed(rig):
    def unflushable(step):
        if step.name == "flush_folder" and step.path.endswith("journals"):
            raise failure()

    rig.restart(None, unflushable)
    assert (code_of(rig.call()), rig.server.received) == (-31011, [])
    for _ in range(3):
        rig.maintain()
    files = len(list(rig.instance.evidence.glob("journals/*")))
    rig.maintain()
    assert len(list(rig.instance.evidence.glob("journals/*"))) == files, "retries add no files"
