"""What a new chain inherits, and a halt that only the halt file brings."""

from harness.client import code_of
from harness.rig import CLAIM, Rig
from harness.storage import CHECKPOINT


def test_a_new_chain_keeps_unknown_outcomes_and_ends_timed_approvals():
    with Rig(CLAIM + "[limits]\napproval_wait_seconds = 0\n") as rig:
        rig.ask("stand", "p", "asks", 600)
        images = []
        rig.server.written = lambda: images.append(rig.disk.image())
        rig.call(text="once")
        rig.restart(images[0])
        [unknown] = rig.ask("status")["unknown"]
        rig.restart({CHECKPOINT: rig.disk.image()[CHECKPOINT]})
        assert code_of(rig.call(text="other")) == -31011
        rig.ask("new_chain")
        status = rig.ask("status")
        assert (status["unknown"], status["standing"], status["halted"]) == ([unknown], [], None)
        assert code_of(rig.call(text="once")) == code_of(rig.call("asks")) == -31003


def test_the_halt_file_stops_a_call_that_is_already_released(rig):
    rig.maintain()
    rig.disk.when("flush", "released", lambda: rig.gateway.store.halt_file.leave("root", ""))
    assert (code_of(rig.call()), rig.server.received) == (-31006, [])
