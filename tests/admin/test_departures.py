"""The departures that depend on the retention and on the age of the keys."""

import pytest

from ecl_sidecar.admin.assessment.declarations import departures
from ecl_sidecar.claim.model import Claim, Evidence


@pytest.mark.parametrize(("days", "departs"), [(None, False), (365, True), (366, False)])
def test_retention_under_twelve_months(days, departs):
    found = departures(Claim(evidence=Evidence(keep_days=days)), None, [])
    assert any(each.startswith("ECL1N-0050") for each in found) == departs


def test_a_key_past_its_lifetime():
    (added,) = {*departures(Claim(), None, ["urn:test:key"])} - {*departures(Claim(), None, [])}
    assert added.startswith("ECL1N-0158") and "urn:test:key" in added
