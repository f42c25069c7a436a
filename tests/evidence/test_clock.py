"""Pruning under a clock that is sometimes wrong."""

import dataclasses

import pytest
from msgspec.structs import replace

from ecl_sidecar.claim.model import Evidence
from ecl_sidecar.evidence.archive import Item
from ecl_sidecar.evidence.retention import DAY, HOUR
from ecl_sidecar.evidence.summary import control_summary
from ecl_sidecar.gateway.pruner import prune

KEEP = 90


class Machine:
    def __init__(self, rig):
        self.rig, self.now = rig, rig.clock.wall()
        policy = rig.gateway.policies.latest
        claim = replace(policy.lock.claim, evidence=Evidence(keep_days=KEEP))
        self._policy = dataclasses.replace(policy, lock=replace(policy.lock, claim=claim))

    def enter(self, wrong_by=0):
        item = Item(control_summary("acknowledged", "", self.now + wrong_by), b"{}")
        self.rig.portal.call(self.rig.gateway.store.record, item)
        return item.summary.id

    def run(self, hours, wrong_by=0):
        for _ in range(hours):
            self.now += HOUR
            self.rig.portal.call(prune, self.rig.gateway.store, self._policy, self.now + wrong_by)

    def keeps(self, entry):
        return self.rig.ask("find", entry).zstd is not None


@pytest.fixture
def machine(rig):
    return Machine(rig)


@pytest.mark.parametrize("hours_before", [0, 30])
def test_a_clock_far_ahead_prunes_nothing_and_months_switched_off_do(machine, hours_before):
    machine.run(hours_before)
    entry = machine.enter()
    machine.run(8, wrong_by=400 * DAY)
    machine.run(30)
    assert machine.keeps(entry) and not machine.rig.ask("log", {"outcome": "pruned"})
    machine.now += 100 * DAY
    machine.run(1)
    recent = machine.enter()
    machine.run(25)
    machine.now += 91 * DAY
    assert machine.keeps(recent)
    machine.run(25)
    assert not machine.keeps(entry)


def test_old_content_goes_after_a_day_of_running(machine):
    entry = machine.enter()
    machine.run(30)
    machine.now += 100 * DAY
    machine.run(24)
    assert machine.keeps(entry)
    machine.run(1)
    assert not machine.keeps(entry)


@pytest.mark.parametrize(("days_off", "hours_wrong"), [(0, 0), (0, 3), (100, 0), (100, 3)])
def test_an_entry_dated_by_a_slow_clock_gets_its_full_time(machine, days_off, hours_wrong):
    machine.run(30)
    machine.now += days_off * DAY
    wrong_by = -(days_off or 400) * DAY
    machine.run(hours_wrong, wrong_by)
    entry = machine.enter(wrong_by)
    machine.run(30)
    machine.now += 80 * DAY
    machine.run(30)
    assert machine.keeps(entry)
    machine.now += 11 * DAY
    machine.run(30)
    assert not machine.keeps(entry)
