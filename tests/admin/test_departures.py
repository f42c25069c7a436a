"""The departures that depend on the claim and on the age of the keys."""

import pytest

from ecl_sidecar.admin.assessment.declarations import departures
from ecl_sidecar.claim.model import Claim, Evidence, Limits, Server, Tool


@pytest.mark.parametrize(("days", "departs"), [(None, False), (365, True), (366, False)])
def test_retention_under_twelve_months(days, departs):
    found = departures(Claim(evidence=Evidence(keep_days=days)), None, [])
    assert any(each.startswith("ECL1N-0050") for each in found) == departs


def test_a_key_past_its_lifetime():
    (added,) = {*departures(Claim(), None, ["urn:test:key"])} - {*departures(Claim(), None, [])}
    assert added.startswith("ECL1N-0158") and "urn:test:key" in added


@pytest.mark.parametrize(
    "option",
    [{"oauth_issuer_alias": "urn:a:b"}, {"oauth_assume_pkce": True}, {"oauth_omit_resource": True}],
)
def test_each_waived_rule_of_a_sign_in(option):
    def found(**more):
        server = Server(url="https://example.com/mcp", oauth=True, **more)
        return set(departures(Claim(servers={"s": server}), None, []))

    (added,) = found(**option) - found()
    assert f"`{next(iter(option))}` of s" in added
    assert any("tenant" in each for each in found())


@pytest.mark.parametrize("seconds", [0, 60])
def test_a_local_tool_list_that_may_be_reused(seconds):
    claim = Claim(servers={"s": Server(command=("s",))}, limits=Limits(tool_list_seconds=seconds))
    assert any("`ttlMs`" in each for each in departures(claim, None, [])) == bool(seconds)


def test_what_a_decision_reads_beyond_its_declared_inputs():
    def undeclared(claim):
        return "".join(each for each in departures(claim, None, []) if "ECL1N-0178" in each)

    server = Server(command=("s",), tools={"t": Tool(inside={"path": "/srv"})})
    assert not undeclared(Claim())
    assert "symbolic link" in undeclared(Claim(servers={"s": server}))
    assert "time of day" in undeclared(Claim(rules="rules.cedar"))
