"""Which versions of the trust policy `verify` relies on, and which heads."""

import json
import shutil

import pytest

from ecl_sidecar.admin import trust
from ecl_sidecar.audit import verify as verifying
from ecl_sidecar.clock import Clock
from ecl_sidecar.ecl.canonical import verbatim
from ecl_sidecar.ecl.models import to_json
from ecl_sidecar.evidence.chain import signed_head
from ecl_sidecar.keystore import keys
from harness.auditor import database, instance_at, run, verify

ACCEPT = "--accept-current-trust-failures"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def pinned(home):
    """The policy alone, as an auditor gets it from the operator."""
    return "--trust-policy", shutil.copy(home / "trust-policy.json", home.with_name("pinned.json"))


def test_an_earlier_version_cannot_bring_a_key_unless_it_is_named(home, out, tmp_path):
    run("export", out, home=home)
    (out / "trust-policy.json").rename(out / "earlier-policies/1.json")
    policy = json.loads((home / "trust-policy.json").read_bytes())
    others = [keys.make_key(instance_at(home), role, 2, 0) for role in keys.ROLES]
    policy |= {"epoch": 2, "version": "2", "keys": others}
    (out / "trust-policy.json").write_text(json.dumps(to_json(policy)))
    own, (bundle,) = ("--trust-policy", out / "trust-policy.json"), out.glob("bundles/*")
    for words in ([out], [out, *own], [bundle, *own]):
        assert verify(*words, ACCEPT).json["verdict"] == "invalid"
    named = verify(out, "--earlier-policies", out / "earlier-policies")
    assert named.json["verdict"] == "current-trust-failed"


def test_an_earlier_version_cannot_give_a_key_another_purpose(home, out):
    run("keys", "rotate", home=home)
    run("export", out, home=home)
    first = json.loads((out / "earlier-policies/1.json").read_bytes())
    first["keys"][0]["purposes"].append("ecl.purpose.approval.v1")
    (out / "earlier-policies/1.json").write_text(json.dumps(first))
    policy, earlier = verifying.policies(pinned(home)[1], out, None)
    name = first["keys"][0]["key_id"]
    assert {each.keys[name].purposes for each in earlier} == {policy.keys[name].purposes}


def test_an_old_export_is_judged_under_todays_policy(home, out):
    run("export", out, home=home)
    run("keys", "rotate", home=home)
    assert verify(out, *pinned(home)).status == 0
    run("keys", "revoke", "decision-1", home=home)
    assert verify(out, *pinned(home)).findings == ["ecl.error.revoked.v1"]


def test_a_key_that_a_full_policy_dropped_takes_no_other_with_it(home, out, monkeypatch):
    monkeypatch.setattr(trust, "_MOST_KEYS", 11)
    for _ in range(2):
        trust.rotate(instance_at(home), False)
    run("export", out, home=home)
    assert verify(out, *pinned(home)).status == 0


def test_a_policy_from_before_a_revocation_in_the_chain_is_refused(home, out):
    run("keys", "rotate", home=home)
    before = pinned(home)
    run("keys", "revoke", "decision-1", "--since", "1h", home=home)
    run("export", out, home=home)
    assert verify(out, *before).findings == ["policy-outdated"]
    shutil.copy(before[1], out / "trust-policy.json")
    assert verify(out).findings == ["policy-outdated"]


def test_the_gateway_does_not_make_good_a_head_that_a_revoked_key_backdated(home):
    instance, then = instance_at(home), Clock().wall()
    leaked = keys.signer(instance, keys.read_trust_policy(instance), keys.GATEWAY)
    run("keys", "revoke", "gateway-1", home=home)
    with database(home) as db:
        db.executescript(
            "DELETE FROM entries WHERE position > 2;DELETE FROM bodies WHERE rowid > 2"
        )
        (link,) = db.execute("SELECT link FROM entries WHERE position = 2").fetchone()
        head = verbatim(signed_head(leaked, 2, link, then)).decode()
        db.execute("UPDATE head SET signed = ?", (head,))
    assert verify(home=home).findings[0] == "archive-lost"
    (home / "checkpoint/chain.json").unlink()
    found = verify(home=home)
    assert (found.json["verdict"], found.findings) == (
        "current-trust-failed",
        ["head-no-longer-trusted"],
    )


def test_a_revocation_that_is_still_to_come_can_be_brought_forward(home):
    instance = instance_at(home)
    held = keys.read_trust_policy(instance).document.keys
    later = {"key_id": held[1].key_id, "effective_at": "2999-01-01T00:00:00Z"}
    keys.write_trust_policy(instance, 2, held, [later | {"reason": "planned"}])
    assert run("keys", "revoke", "decision-1", home=home).status == 0
    assert verify(home=home).findings == ["ecl.error.revoked.v1"]
