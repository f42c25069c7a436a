"""Trusted-time countersignatures (IE1-032 to IE1-035), and envelopes and messages on their own."""

import base64
import json

import pytest

from ecl_sidecar.ecl.bundle import verify_bundle, verify_envelope
from ecl_sidecar.ecl.canonical import canonical
from ecl_sidecar.ecl.signing import signing_input
from ecl_sidecar.ecl.trust import Trust
from ecl_sidecar.ecl.verification import check_message
from harness.auditor import verify
from harness.exchanges import (
    LATER,
    OTHER_DIGEST,
    POLICY,
    Exchange,
    b64,
    digest,
    edit,
    error,
    policy,
    primary,
    private_key,
    rule,
    time,
)

INVALID, OTHER = error("trusted-time-invalid"), "urn:test:other"
CLAIM, MEDIA_TYPE = "ecl.claim.trusted-time.v1", "application/vnd.ecl.time-attestation+json"


def time_key(name, principal):
    return POLICY["keys"][0] | {
        "key_id": f"urn:test:key:{name}",
        "public_key": b64(private_key(name).public_key().public_bytes_raw()),
        "principal": f"urn:test:{principal}",
        "purposes": ["ecl.purpose.trusted-time.v1"],
    }


KEYS = {"keys": [*POLICY["keys"], time_key("clock", "clock"), time_key("own", "gateway")]}
KEYS["keys"].append(time_key("spare", "clock"))
TRUST = policy(KEYS)


def countersign(envelope, changes=None, key="clock", at=100):
    (signature,) = envelope["signatures"]
    rules = json.loads(base64.b64decode(envelope["payload"]))["integrity_policy"]
    covered = {
        "key_id": signature["key_id"],
        "suite": signature["suite_id"],
        "signature_digest": digest(base64.b64decode(signature["signature"])),
    }
    claim = {
        "schema_version": "ecl_time_attestation_v1",
        "attestation_id": f"urn:test:attestation:{at}:{envelope['payload_digest']['value']}",
        "claim": CLAIM,
        "covered": {
            "media_type": envelope["payload_type"],
            "digest": envelope["payload_digest"],
            "signatures": [covered],
        },
        "issuer": {"id": "urn:test:clock", "type": "ecl.principal.service.v1"},
        "issued_at": time(at),
        "integrity_policy": rules
        | {"required_key_ids": [], "eligible_key_ids": []}
        | {"verification_time_policy": "ecl.time.issued-at.v1"},
    }
    counter = {"counter_id": claim["attestation_id"], "claim": CLAIM}
    data = canonical(edit(claim, changes or {}))
    signed = b64(private_key(key).sign(signing_input(MEDIA_TYPE, data)))
    counter["attestation"] = {
        "envelope_version": "ECL-IE-1",
        "payload_type": MEDIA_TYPE,
        "payload": b64(data),
        "payload_digest": digest(data),
        "signatures": [signature | {"key_id": f"urn:test:key:{key}", "signature": signed}],
    }
    envelope.setdefault("countersignatures", []).append(counter)
    envelope["envelope_artifact_version"] = len(envelope["countersignatures"]) + 1
    return envelope


def bundle(*how, only=None, **more):
    whole = json.loads(Exchange(trust=TRUST).bundle())
    for envelope in whole["envelopes"][:only]:
        countersign(envelope, *how, **more)
    return whole


def judged(whole, current=TRUST, **options):
    return verify_bundle(canonical(whole), Trust(current, [TRUST], LATER, **options))


def revoking(key, at):
    entry = {"key_id": f"urn:test:key:{key}", "effective_at": time(at), "reason": "Lost."}
    return policy(KEYS | {"version": "2", "epoch": 2, "revocations": [entry]})


def test_trusted_time_is_established_only_over_every_signature():
    report = judged(bundle(), needs_trusted_time=True)
    assert report.passed and "trusted-time" in report.established
    assert "trusted-time" in report.profile
    assert {each.at for each in report.dependencies} == {time(100)}
    assert len(report.as_json()["coverage"]["trusted-time"]["objects"]) == 12
    partly = judged(bundle(only=5))
    assert partly.passed and "trusted-time" in partly.as_json()["not_established"]
    assert primary(judged(bundle(only=5), needs_trusted_time=True)) == error(
        "trusted-time-required"
    )


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"attestation_id": OTHER}, "clock"),
        ({"claim": "ecl.claim.other.v1"}, "clock"),
        ({"covered.digest": OTHER_DIGEST}, "clock"),
        ({"covered.media_type": "text/plain"}, "clock"),
        ({"covered.signatures": lambda old: old * 2}, "clock"),
        ({"covered.signatures.0.signature_digest": OTHER_DIGEST}, "clock"),
        ({"issued_at": time(-1)}, "clock"),
        ({"issuer.id": OTHER}, "clock"),
        ({"issuer.id": "urn:test:gateway"}, "own"),
        ({"issuer.id": "urn:test:observer"}, "observer"),
        ({"integrity_policy.verification_time_policy": "ecl.time.observed-at.v1"}, "clock"),
        ({"integrity_policy.trust_policy.digest": OTHER_DIGEST}, "clock"),
    ],
)
def test_an_attestation_that_does_not_hold(changes, key):
    assert primary(judged(bundle(changes, key, only=1))) == INVALID


@pytest.mark.parametrize(
    "changes",
    [
        {"claim": "ecl.claim.notarized.v1"},
        {"attestation.payload_type": "application/vnd.ecl.ebmp+json"},
        {"attestation.payload_digest": OTHER_DIGEST},
        {"attestation.signatures.0.signature": b64(bytes(64))},
    ],
)
def test_an_edited_countersignature(changes):
    whole = bundle()
    edit(whole["envelopes"][-1]["countersignatures"][0], changes)
    report = judged(whole)
    assert (primary(report), list(report.evidence_levels.values())) == (INVALID, ["none"])


def test_a_spare_signature_of_the_time_authority_that_does_not_verify():
    whole = bundle()
    signatures = whole["envelopes"][-1]["countersignatures"][0]["attestation"]["signatures"]
    signatures.append(signatures[0] | {"key_id": "urn:test:key:spare"})
    report = judged(whole)
    assert report.passed and "envelope-signatures" in report.established
    assert "trusted-time" in report.unchecked


def test_keys_are_judged_at_the_earliest_attested_time():
    assert judged(bundle(only=0), revoking("gateway", 90)).verdict == "current-trust-failed"
    report = judged(whole := bundle(), revoking("gateway", 90))
    assert (report.verdict, primary(report)) == ("invalid", error("revoked"))
    for envelope in whole["envelopes"]:
        countersign(envelope, at=80)
    assert judged(whole, revoking("gateway", 90)).verdict == "current-trust-failed"
    assert primary(judged(bundle(at=3_600_001))) == error("clock-regressed")


def test_the_time_authority_is_a_dependency():
    assert primary(judged(bundle(), revoking("clock", 100))) == INVALID
    assert judged(bundle(), revoking("clock", 101)).verdict == "current-trust-failed"


def test_a_report_names_the_checks_and_objects_of_each_item():
    exchange = Exchange("deny")
    found = exchange.verify().as_json()
    assert list(found["coverage"]) == list(found["established"])
    assert found["coverage"]["decision-basis-recorded"] == {
        "object_set": "decision-responses",
        "checks": ["decision-basis-present"],
        "objects": [exchange.attempt.response.id],
    }
    assert found["coverage"]["bindings"]["objects"] == [one.id for one in exchange.signed]
    assert found["not_established"][:2] == ["trusted-time", "release-within-authority"]
    assert found["reasons"] == {"release-within-authority": "no-release-recorded"}


def test_an_envelope_on_its_own():
    def alone(envelope, current=TRUST):
        return verify_envelope(canonical(envelope), Trust(current, [TRUST], LATER))

    exchange = Exchange(trust=TRUST).observe({"uri": OTHER, "digest": OTHER_DIGEST})
    for signed in (*exchange.signed, *exchange.observations):
        report = alone(signed.envelope())
        assert report.passed and "bindings" in report.unchecked
    first = exchange.signed[0].envelope
    assert "trusted-time" in alone(countersign(first())).established
    assert primary(alone(countersign(first(), {"issuer.id": OTHER}))) == INVALID
    assert alone(first(), revoking("gateway", 90)).verdict == "current-trust-failed"
    forged = alone(edit(first(), {"signatures.0.signature": b64(bytes(64))}))
    assert (primary(forged), forged.established) == (error("signature-policy-invalid"), ())


def test_a_message_on_its_own(tmp_path):
    request = Exchange().signed[0]
    expired = edit(json.loads(request.data), {"expires_at": time(0)})
    assert primary(check_message(canonical(expired))) == rule("expiry-after-issue")
    files = {"message": request.data, "envelope": canonical(request.envelope())}
    for name, data in (files | {"policy": canonical(POLICY)}).items():
        (tmp_path / name).write_bytes(data)
    options = "--trust-policy", tmp_path / "policy", "--at", time(100)
    found = verify(tmp_path / "message", tmp_path / "envelope", *options).json
    assert (found["verdict"], found["not_established"]["envelope-signatures"]) == ("verified", 1)
    assert "anyone could have written" in found["limits"][0]
    strict = verify(tmp_path / "envelope", *options, "--require-trusted-time").json
    assert strict["primary"]["id"] == error("trusted-time-required")
