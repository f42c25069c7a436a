"""`changes.second_operator`: two people for whatever loosens a control."""

import hashlib
import json

import msgspec
import pytest

from ecl_sidecar.audit.chain_verifier import ChainVerifier
from ecl_sidecar.clock import Clock
from ecl_sidecar.ecl.envelope import open_envelope
from ecl_sidecar.ecl.extensions import CONTROL_CHANGE
from ecl_sidecar.ecl.timestamps import SECOND, instant
from ecl_sidecar.ecl.trust import EVIDENCE_EVENT, Trust
from ecl_sidecar.evidence.chain import CHANGE_APPROVED, START, Entry, next_link
from ecl_sidecar.keystore.keys import read_trust_policy
from harness import schemas
from harness.auditor import instance_at, items_of, run
from harness.client import code_of, eventually, text_of
from harness.gateway import PUPPET, PYTHON, puppet

RULE = "[changes]\nsecond_operator = true\n"
TOOLS = """grant = "allow"
tools.write = "ask"
tools.read = { one_of = { path = ["a"] }, otherwise = "ask" }"""


class Team:
    def __init__(self, gateway, monkeypatch):
        self.gateway, self._monkeypatch = gateway, monkeypatch

    def run(self, person, *words):
        self._monkeypatch.setenv("SUDO_USER", person)
        return self.gateway.run(*words, check=False)

    def alone(self, *words):
        done = self.run("ann", *words)
        assert done.returncode == 0, done.stderr

    def asks(self, *words, person="ann"):
        done = self.run(person, *words)
        assert (done.returncode, "second operator" in done.stderr) == (1, True), done.stderr

    def together(self, *words):
        """Returns the value of the event's extension."""
        self.asks(*words)
        trust = read_trust_policy(instance_at(home := self.gateway.home))
        done = self.run("bo", *words)
        assert done.returncode == 0, done.stderr
        *_, last = (each for each in items_of(home) if each.summary.outcome == "change-approved")
        envelope = json.loads(last.body)["event"]
        schemas.check_bundle({"schema_version": "ecl_evidence_bundle_v1", "envelopes": [envelope]})
        change = CONTROL_CHANGE.of(open_envelope(envelope, trust, purpose=EVIDENCE_EVENT).payload)
        people = [each.rpartition(":")[2] for each in (change.requested_by, *change.approved_by)]
        assert people == ["ann", "bo"]
        return change


@pytest.fixture(scope="module")
def gateway(root, deploy_for_module):
    return deploy_for_module(RULE + puppet(more=TOOLS))


@pytest.fixture
def team(gateway, monkeypatch):
    return Team(gateway, monkeypatch)


def test_one_person_tightens_a_grant_and_two_loosen_it(team, gateway):
    team.alone("grant", "p", "echo", "deny")
    claim, loosen = (gateway.home / "claim.toml").read_text(), ("grant", "p", "echo", "allow")
    team.asks(*loosen)
    team.asks(*loosen)
    team.asks("grant", "p", "echo", "ask", person="bo")  # which is another change
    assert "not a person" in team.run("", *loosen).stderr
    told = "ann asks to change the server p in the lock (Changed `p / echo` from `deny` to `allow`)"
    assert told in gateway.run("status").stdout
    assert (gateway.home / "claim.toml").read_text() == claim
    assert code_of(gateway.client().call("echo", text="x"))
    assert team.together(*loosen).change == "modify"
    assert text_of(gateway.client().call("echo", text="x")) == "x"
    assert "ann asks" not in gateway.run("status").stdout


def test_one_person_cannot_lift_a_halt_while_the_lock_is_unreadable(team, gateway):
    team.alone("halt")
    lock = instance_at(gateway.home).lock_file
    signed = lock.read_bytes()
    lock.write_bytes(b"{}")
    done = team.run("ann", "resume")
    lock.write_bytes(signed)
    assert (done.returncode, "No control can be loosened" in done.stderr) == (1, True)
    team.together("resume")


def test_verify_checks_the_signature_of_an_agreement(team, gateway):
    team.together("approve", "--server", "p", "--for", "1s")
    trust = Trust(read_trust_policy(instance_at(gateway.home)), [], Clock().wall())
    *_, agreed = (
        each for each in items_of(gateway.home) if each.summary.outcome == CHANGE_APPROVED
    )

    def findings(body):
        summary, digest = msgspec.json.encode(agreed.summary), hashlib.sha256(body).digest()
        entry = Entry(1, summary.decode(), digest, next_link(START, summary, digest), body)
        return [each.id for each in ChainVerifier(None, trust, "", None).step(entry)[1]]

    forged = json.loads(agreed.body)
    forged["event"]["signatures"][0]["signature"] = "A" * 86 + "=="
    assert findings(agreed.body) == []
    assert findings(json.dumps(forged).encode()) == ["ecl.error.signature-policy-invalid.v1"]
    assert findings(b"{}") == ["ecl.error.schema-invalid.v1"]


def test_an_agreement_to_approve_ahead_of_time_has_an_expiry_and_serves_once(team, gateway):
    timed = "approve", "--tool", "p", "write", "--for"
    change = team.together(*timed, "1h")
    assert change.change == "auto_approve"
    assert instant(change.expires_at) - instant(change.effective_at) == 3600 * SECOND
    standing = gateway.json("status")["standing"]
    assert [each["until"] for each in standing if each["tool"] == "write"] == [change.expires_at]
    team.alone(*timed, "0s")
    team.asks(*timed, "1h", person="bo")
    eventually(lambda: not gateway.json("status")["standing"])  # an earlier test gave one of 1 s

    client = gateway.client()
    sent = client.start("read", path="received")
    (pending,) = eventually(lambda: gateway.json("pending"))
    assert team.together("approve", pending["id"], "--remember").change == "auto_approve"
    assert "result" in client.answer(sent)


def test_two_lift_a_halt_and_trust_a_key_even_while_the_gateway_is_stopped(team, gateway, deploy):
    other = deploy(separate=False, serve=False)
    principal = other.json("desktops", "list")["principal"]
    gateway.stop()
    team.alone("halt")
    assert team.together("resume").control.endswith(":halt")
    policy = other.home / "trust-policy.json"
    team.together("keys", "trust", policy, "--principal", principal, "--purpose", "decision")
    team.asks("desktops", "add", "cy", policy)
    gateway.serve()


def test_two_add_a_server_or_end_the_rule(team, gateway):
    team.together("add", "q", "--yes", "--", PYTHON, "-IS", PUPPET, "modern")
    team.alone("remove", "q")
    claim = gateway.home / "claim.toml"
    claim.write_text(claim.read_text().replace("second_operator = true", ""))
    team.together("review", "--yes")
    team.alone("grant", "p", "write", "allow")


def test_a_trial_cannot_lock_its_one_operator_out(deploy):
    trial = deploy(separate=False, serve=False)
    (trial.home / "claim.toml").write_text(RULE)
    assert "no second operator" in run("review", "--yes", home=trial.home).err
