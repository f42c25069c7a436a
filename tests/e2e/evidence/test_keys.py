"""Rotating, revoking and trusting keys."""

import itertools
import json
import os
import shutil
import threading

import pytest
from msgspec.structs import replace

from ecl_sidecar.admin import trust
from ecl_sidecar.clock import Clock
from ecl_sidecar.decision.policy import Policies
from ecl_sidecar.ecl.timestamps import SECOND, timestamp
from ecl_sidecar.keystore import keys
from harness.auditor import copy_of, instance_at, run, verify
from harness.client import eventually, text_of
from harness.gateway import puppet

ACCEPT = "--accept-current-trust-failures"
WAIT = "while not os.path.exists('go'): time.sleep(0.02)"


def statuses(home):
    listed = run("keys", "list", "--json", home=home).json["keys"]
    return {key["key_id"].rpartition(":")[2]: key["status"] for key in listed}


def test_calls_go_on_across_rotations_and_all_of_them_verify(deploy):
    gateway = deploy(puppet())
    schema = {"type": "object", "properties": {"text": {"pattern": "^x"}}}
    gateway.instruct(tools=[{"name": "echo", "inputSchema": schema}])
    gateway.run("review", "--yes")
    busy, slow, answers, done = gateway.client(), gateway.client(), [], threading.Event()
    waiting = slow.start("run", code=WAIT)
    eventually(gateway.received)

    def call():
        while not done.wait(0.005):
            answers.append(busy.call("echo", text="x"))

    (caller := threading.Thread(target=call)).start()
    try:
        eventually(lambda: answers)
        gateway.run("keys", "rotate")
        gateway.run("keys", "rotate")
    finally:
        done.set()
        caller.join()
    assert {text_of(answer) for answer in answers} == {"x"}
    assert text_of(gateway.client().call("echo", text="x")) == "x"
    assert gateway.json("verify")["totals"]["verified"] == len(answers) + 1
    names = {path.name for path in gateway.home.glob("keys/*.pem*")}
    assert names == {f"{role.name}-4.pem" for role in keys.ROLES}

    gateway.run("keys", "revoke", "gateway-1")
    (gateway.home / "servers/p/go").touch()
    assert text_of(slow.answer(waiting)) == "done"
    assert gateway.json("verify", ACCEPT)["totals"]["verified"] == len(answers) + 2


def test_an_export_brings_the_earlier_versions_but_cannot_bring_a_key(home, tmp_path):
    run("keys", "rotate", home=home)
    assert (statuses(home)["gateway-1"], statuses(home)["review-1"]) == ("replaced", "retired")
    out, pinned = tmp_path / "out", tmp_path / "pinned.json"
    run("export", out, home=home)
    shutil.copy(out / "trust-policy.json", pinned)
    (bundle,) = out.glob("bundles/*")
    assert verify(bundle, "--trust-policy", out / "trust-policy.json").status == 0
    assert verify(out, "--trust-policy", pinned).status == 0
    policy = json.loads(pinned.read_bytes())
    policy["keys"] = [key for key in policy["keys"] if not key["key_id"].endswith("-1")]
    pinned.write_text(json.dumps(policy))
    assert verify(out, "--trust-policy", pinned, ACCEPT).json["verdict"] == "invalid"


@pytest.mark.parametrize(
    ("words", "finding"),
    [(("rotate", "--retire"), "expired"), (("revoke", "Gateway-1"), "revoked")],
)
def test_what_an_ended_key_signed_passes_only_if_that_is_accepted(home, words, finding):
    assert run("keys", *words, home=home).status == 0
    found = verify(home=home)
    assert (found.status, found.json["verdict"]) == (1, "current-trust-failed")
    assert found.findings == [f"ecl.error.{finding}.v1"] and found.json["chain"]["intact"]
    assert ACCEPT in run("verify", home=home).out
    accepted = verify(ACCEPT, home=home)
    assert accepted.status == 0 and "current-trust" in accepted.json["unchecked"]


def test_a_revocation_from_earlier_makes_evidence_invalid_and_cannot_be_undone(home):
    assert "future" in run("keys", "revoke", "decision-1", "--since", "2999-01-01", home=home).err
    assert "No key" in run("keys", "revoke", "decision-9", home=home).err
    assert run("keys", "revoke", "decision-1", "--since", "1h", home=home).status == 0
    found = verify(ACCEPT, home=home)
    assert (found.json["verdict"], found.findings) == ("invalid", ["ecl.error.revoked.v1"])
    assert "already revoked" in run("keys", "revoke", "decision-1", home=home).err


class Crash(BaseException):
    pass


@pytest.mark.parametrize(
    "change",
    [lambda i: trust.rotate(i, True), lambda i: trust.revoke(i, "review-1", 0, "leaked")],
    ids=["rotate", "revoke"],
)
def test_a_crash_at_any_step_leaves_a_gateway_that_works(stopped, tmp_path, monkeypatch, change):
    monkeypatch.setattr(trust, "record_change", lambda instance: None)
    for steps in itertools.count():
        instance, left = instance_at(copy_of(stopped, tmp_path)), iter(range(steps))

        def until_crash(real, left=left):
            def step(*arguments, **options):
                if next(left, None) is None:
                    raise Crash
                return real(*arguments, **options)

            return step

        try:
            with monkeypatch.context() as patch:
                patch.setattr(os, "replace", until_crash(os.replace))
                patch.setattr(os, "unlink", until_crash(os.unlink))
                change(instance)
            break
        except Crash:
            assert "p" in Policies(instance, Clock()).latest.lock.servers
            trust.rotate(instance, False)
            assert "p" in Policies(instance, Clock()).latest.lock.servers
            assert len(list(instance.keys.glob("*.pem*"))) == len(keys.ROLES)
            shutil.rmtree(instance.config)
    assert steps > 5


def test_a_lost_private_key_can_be_replaced(home):
    (home / "keys/gateway-1.pem").unlink()
    assert run("keys", "rotate", home=home).status == 0
    assert verify(home=home).status == 0


def test_a_full_policy_makes_room(home, monkeypatch):
    monkeypatch.setattr(trust, "record_change", lambda instance: None)
    monkeypatch.setattr(trust, "_MOST_KEYS", 11)
    for _ in range(2):
        trust.rotate(instance_at(home), False)
    assert len(statuses(home)) == 11 and "review-1" not in statuses(home)
    assert verify(home=home).status == 0


def test_another_partys_keys_are_taken_for_one_purpose_with_their_revocations(home, tmp_path):
    run("init", "--same-account", home=tmp_path / "other")
    other = instance_at(tmp_path / "other")
    principal = keys.DECISION.principal(other).id

    def take(principal=principal, purpose="decision", file=other.trust_policy_file):
        return run("keys", "trust", file, "--principal", principal, "--purpose", purpose, home=home)

    def theirs():
        listed = run("keys", "list", "--json", home=home).json["keys"]
        return [key["status"] for key in listed if key["principal"].startswith(other.urn)]

    assert principal in take("urn:nobody").err
    assert "observation" in take(purpose="witness").err
    own = keys.DECISION.principal(instance_at(home)).id
    assert "part of this gateway" in take(own, file=home / "trust-policy.json").err
    assert take().status == 0 and theirs() == ["trusted"]
    assert "already" in take().out
    trust.revoke(other, "decision-1", None, "leaked")
    assert take().status == 0 and theirs() == ["revoked", "trusted"]
    assert verify(home=home).status == 0


def test_status_warns_of_an_old_key_in_good_time_and_calls_go_on(deploy):
    gateway = deploy(puppet(), separate=False, serve=False)
    home, day = gateway.home, 86_400 * SECOND
    instance = instance_at(home)

    def warnings_at_age(days, **others):
        policy, born = keys.read_trust_policy(instance).document, Clock().wall() - days * day
        aged = [replace(key, valid_from=timestamp(born)) for key in policy.keys[:4]]
        if others:
            public_key = keys.make_key(instance, keys.DECISION, 99, born).public_key
            names = {"key_id": "urn:example:key", "principal": "urn:example:service"}
            aged.append(replace(aged[1], public_key=public_key, **names, **others))
        keys.write_trust_policy(instance, policy.epoch + 1, aged, [])
        attention = run("status", "--json", home=home).json["attention"]
        return [each for each in attention if "keys " in each]

    assert warnings_at_age(600) == []
    (theirs,) = warnings_at_age(600, valid_until=timestamp(Clock().wall() + 80 * day))
    assert "urn:example:key" in theirs
    (soon,) = warnings_at_age(650)
    assert "gateway-1" in soon and "ends on" in soon
    (late,) = warnings_at_age(800)
    listed = run("keys", "list", "--json", home=home).json["keys"]
    assert f"ended on {listed[0]['rotate_by'][:10]}" in late
    assert text_of(gateway.serve().client().call("echo", text="x")) == "x"
    gateway.run("keys", "rotate")
    assert "keys rotate" not in run("status", home=home).out
