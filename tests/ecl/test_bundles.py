"""Each stage of EBMP2-068, the four verdicts, and what a report says of its scope."""

import json

import pytest

from ecl_sidecar.ecl.bundle import verify_bundle
from ecl_sidecar.ecl.canonical import canonical
from ecl_sidecar.ecl.trust import Trust
from harness.exchanges import (
    APPROVAL,
    DELETE,
    LATER,
    OTHER_DIGEST,
    START,
    TRUST,
    Exchange,
    b64,
    digest,
    error,
    extension,
    policy,
    primary,
    private_key,
    rule,
    time,
)

SCHEMA, INTEGRITY = error("schema-invalid"), error("integrity-invalid")
SIGNATURE, SEMANTIC = error("signature-policy-invalid"), error("semantic-invalid")
UNBOUND, MISMATCH = error("decision-binding-invalid"), error("digest-mismatch")
REQUEST, EXPIRED, REVOKED = error("request-binding-invalid"), error("expired"), error("revoked")
ONE_WAY, DISCHARGED = rule("decision-basis-one-way"), rule("prerelease-obligations-discharged")
UNPROVEN = error("obligation-unproven")
OTHER = "urn:test:other"
INPUT, ENTRY = "extensions.0.value.inputs.0", "extensions.0.value.obligations.0"
PREDECESSOR = "workflow.causal_predecessors.0"
EFFECT = {"uri": "urn:test:note", "digest": digest(b"note")}


def adding(*entry, **options):
    return {"extensions": lambda old: [*old, extension(*entry, **options)]}


def verdict(report):
    return report.verdict, primary(report)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"trust_policy": TRUST.document}, SCHEMA),
        ({"envelopes": []}, SCHEMA),
        ({"envelopes": lambda old: old * 43}, error("resource-limit-exceeded")),
        ({"envelopes.0.signatures": []}, SCHEMA),
        ({"envelopes.0.payload_digest": OTHER_DIGEST}, INTEGRITY),
        ({"envelopes.0.payload_type": "application/vnd.ecl.ebmp+json"}, INTEGRITY),
        ({"envelopes": lambda old: old + old[:1]}, rule("bundle-object-identifiers-unique")),
        ({"envelopes.0.signatures": lambda old: old * 2}, INTEGRITY),
        ({"envelopes.0.signatures.0.signature": b64(bytes(64))}, SIGNATURE),
        ({"envelopes.0.signatures.0.key_id": OTHER}, SIGNATURE),
    ],
)
def test_edited_bundle(changes, expected):
    assert verdict(Exchange().verify_bundle(changes)) == ("invalid", expected)


@pytest.mark.parametrize(
    ("step", "changes", "expected"),
    [
        # Stage 3
        ("prepared", {"observed_at": "2027-02-30T00:00:00Z"}, SCHEMA),
        ("prepared", adding(OTHER, 1, critical=True), rule("unknown-critical-extension-rejected")),
        ("prepared", adding("ecl.ext.made-up.v1", 1), rule("extension-namespace-allocated")),
        ("terminal", {"extensions": lambda old: old * 2}, rule("extension-identifiers-unique")),
        ("prepared", {"integrity_policy.threshold": 0}, rule("integrity-threshold-consistent")),
        ("request", {"expires_at": time(0)}, rule("expiry-after-issue")),
        (
            "request",
            {"action.budget_debit": {"budget_id": OTHER, "amount": "-7"}},
            rule("budget-debit-non-negative"),
        ),
        (
            "prepared",
            {f"{PREDECESSOR}.id": "urn:test:1:request:prepared"},
            rule("message-cannot-cause-itself"),
        ),
        ("response", {"extensions": []}, rule("decision-basis-required")),
        ("response", {f"{INPUT}.class": "judgment"}, ONE_WAY),
        ("response", {f"{INPUT}.status": "late"}, ONE_WAY),
        ("response", {f"{INPUT}.source": "urn:test:agent"}, ONE_WAY),
        ("response", {f"{INPUT}.derived_from": ["urn:test:input:grant"]}, ONE_WAY),
        ("response", {f"{INPUT}.value_at": time(11)}, ONE_WAY),
        ("response", {"extensions.0.value.inputs": lambda old: old * 2}, ONE_WAY),
        ("response", {"extensions.0.value.verifiable_only_outcome": "deny"}, ONE_WAY),
        (
            "response",
            adding("ecl.ext.consequence-coupling.v1", {"blocker_reason": EXPIRED}),
            rule("coupling-results-permit-admit"),
        ),
        ("prepared", {"event.state": "running"}, rule("event-type-kind-consistent")),
        ("terminal", {"event.state": "unknown"}, rule("terminal-execution-state-consistent")),
        # Stage 4
        ("terminal", {"observed_at": time(3_600_001)}, error("clock-regressed")),
        ("prepared", {"observed_at": "2025-01-01T00:00:00Z"}, EXPIRED),
        ("prepared", {"producer.id": OTHER}, SIGNATURE),
        ("prepared", {"integrity_policy.trust_policy.digest": OTHER_DIGEST}, SIGNATURE),
        ("prepared", {"integrity_policy.threshold": 2}, error("threshold-not-met")),
        # Stage 5
        ("response", {"request_id": OTHER}, UNBOUND),
        ("consumed", {"event.authorization_id": OTHER}, UNBOUND),
        ("prepared", {"event.action_id": OTHER}, UNBOUND),
        ("prepared", {"event.attempt_id": OTHER}, UNBOUND),
        # Stage 6
        ("response", {"authorization.scope_digest": OTHER_DIGEST}, error("scope-mismatch")),
        ("response", {"authorization.audience": OTHER}, error("audience-mismatch")),
        ("response", {f"{PREDECESSOR}.digest": OTHER_DIGEST}, MISMATCH),
        ("response", {"authorization.max_uses": 2}, REQUEST),
        ("response", {"authorization.valid_until": time(15_011)}, REQUEST),
        ("response", {"issued_at": time(-1)}, REQUEST),
        # Stage 7
        ("released", {"event.operation": "notes.erase"}, UNBOUND),
        ("released", {"event.decision.digest": OTHER_DIGEST}, MISMATCH),
        ("released", {"event.authority.digest": OTHER_DIGEST}, MISMATCH),
        ("released", {"observed_at": time(14_760)}, EXPIRED),
        ("consumed", {"event.use_count": 2}, UNBOUND),
        ("terminal", {"event.state": "denied"}, UNBOUND),
        ("terminal", {"extensions.0.value.tool": "other"}, UNBOUND),
        ("terminal", {"extensions.0.value.response_digest": DELETE}, UNBOUND),
        ("terminal", {"extensions.0.value.released_after_valid_until": True}, EXPIRED),
        # Stage 8
        (
            "prepared",
            {f"{PREDECESSOR}.digest": OTHER_DIGEST},
            rule("bundle-predecessor-digest-valid"),
        ),
        (
            "prepared",
            {f"{PREDECESSOR}.id": "urn:test:1:request:terminal"},
            rule("bundle-causal-graph-acyclic"),
        ),
        ("prepared", {"workflow.sequence": 3}, rule("bundle-causal-sequence-monotonic")),
        ("terminal", {"event.state": "rolled_back"}, rule("execution-state-transition-valid")),
        ("consumed", {"event.state": "expired"}, UNBOUND),
        ("response", {"obligations": [APPROVAL]}, DISCHARGED),
        # Stage 9
        ("terminal", adding("ecl.ext.outcome-reason.v1", {"code": EXPIRED}), SEMANTIC),
    ],
)
def test_object_that_its_own_signer_got_wrong(step, changes, expected):
    assert verdict(Exchange(changes={step: changes}).verify_bundle()) == ("invalid", expected)


@pytest.mark.parametrize(
    ("step", "changes", "expected"),
    [
        ("approval", {"event.operation": "reject"}, UNPROVEN),
        ("approval", {"event.actor.id": OTHER}, UNPROVEN),
        ("approval", {"event.target_id": OTHER}, UNPROVEN),
        ("approval", {"event.expires_at": time(280)}, UNPROVEN),
        ("approval", {"workflow.causal_predecessors": []}, UNPROVEN),
        ("request", {"actor.id": "urn:test:approval"}, UNPROVEN),
        ("released", {f"{ENTRY}.fresh_until": time(280)}, UNPROVEN),
        ("released", {f"{ENTRY}.fresh_until": time(60_001)}, UNPROVEN),
        ("released", {f"{ENTRY}.proof.digest": OTHER_DIGEST}, DISCHARGED),
        ("released", {f"{ENTRY}.checked_at": time(31)}, DISCHARGED),
        ("released", {f"{ENTRY}.proof.obtained_at": time(27)}, DISCHARGED),
        ("released", {f"{ENTRY}.obligation_id": OTHER}, DISCHARGED),
        ("released", {"extensions.0.value.obligations": lambda old: old * 2}, DISCHARGED),
    ],
)
def test_proof_that_does_not_discharge(step, changes, expected):
    report = Exchange(obligations=[APPROVAL], changes={step: changes}).verify_bundle()
    assert verdict(report) == ("invalid", expected)
    assert "prerelease-obligations-discharge-recorded" in report.unchecked


def test_an_approval_needs_a_key_for_approvals():
    trust = policy({"keys.2.purposes": ["ecl.purpose.evidence-event.v1"]})
    assert primary(Exchange(obligations=[APPROVAL], trust=trust).verify_bundle()) == UNPROVEN
    assert primary(Exchange(continued=True, trust=trust).verify_bundle()) == UNBOUND


@pytest.mark.parametrize(
    ("step", "changes"),
    [
        ("2:request", {"action.operation": "notes.erase"}),
        ("2:request", {"actor.id": OTHER}),
        ("2:request", {"workflow.causal_predecessors": lambda old: old[:1]}),
        ("response", {"outcome": "hold"}),
        ("approval", {"event.target_id": OTHER}),
        ("approval", {"event.expires_at": time(10)}),
    ],
)
def test_continuation_that_does_not_follow(step, changes):
    exchange = Exchange(continued=True, changes={step: changes})
    assert verdict(exchange.verify_bundle()) == ("invalid", UNBOUND)


@pytest.mark.parametrize(
    ("without", "unresolved"), [("terminal", ()), ("consumed", ("urn:test:1:request:consumed",))]
)
def test_a_missing_event_leaves_the_bundle_incomplete(without, unresolved):
    report = Exchange().verify_bundle(without=[without])
    assert verdict(report) == ("incomplete", error("causal-closure-incomplete"))
    assert report.unresolved_predecessor_ids == unresolved
    assert "causal-completeness" in report.unchecked


def test_the_earliest_stage_gives_the_finding_whatever_the_order_of_envelopes():
    changes = {"response": {"authorization.audience": OTHER}, "terminal": {"producer.id": OTHER}}
    for order in (list, lambda old: old[::-1]):
        assert primary(Exchange(changes=changes).verify_bundle({"envelopes": order})) == SIGNATURE


def revoked(milliseconds):
    entry = {
        "key_id": "urn:test:key:gateway",
        "effective_at": time(milliseconds),
        "reason": "Lost.",
    }
    return {"revocations": [entry]}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ("verified", None)),
        (revoked(51), ("current-trust-failed", REVOKED)),
        (revoked(50), ("invalid", REVOKED)),
        ({"keys.0.valid_until": time(0)}, ("current-trust-failed", EXPIRED)),
        ({"keys.0": DELETE}, ("current-trust-failed", SIGNATURE)),
        (
            {"keys.0.public_key": b64(private_key("new").public_key().public_bytes_raw())},
            ("current-trust-failed", SIGNATURE),
        ),
        (
            revoked(0) | {"keys.0.key_id": OTHER, "revocations.0.key_id": OTHER},
            ("invalid", REVOKED),
        ),
        ({"policy_id": OTHER}, ("invalid", SIGNATURE)),
    ],
)
def test_a_later_version_of_the_trust_policy(changes, expected):
    bundle, current = Exchange().bundle(), policy({"version": "2", "epoch": 2} | changes)
    assert verdict(verify_bundle(bundle, Trust(current, [TRUST], LATER))) == expected
    assert verdict(verify_bundle(bundle, Trust(current, [], LATER))) == ("invalid", SIGNATURE)
    accepted = verify_bundle(bundle, Trust(current, [TRUST], LATER, accept_failures=True))
    assert accepted.passed == (expected[0] != "invalid")
    assert ("current-trust" in accepted.established) == (expected[0] == "verified")


def test_the_scope_is_that_of_the_standard_s_table():
    report = Exchange().verify_bundle()
    assert report.established == (
        *("envelope-signatures", "current-trust", "object-rules", "decision-basis-recorded"),
        *("bindings", "release-within-authority", "causal-completeness"),
    )
    assert report.unchecked == (
        *("trusted-time", "recorded-times-true", "effects-occurred"),
        *("deployment-assessed", "statements-true"),
    )
    assert json.loads(canonical(report.as_json()))["dependencies"][0]["at"] == time(0)
    assert verify_bundle(Exchange().bundle(), Trust(TRUST, [], START)).established == ()


def test_an_invalid_bundle_still_lists_each_item_that_applies():
    forged = {"envelopes.0.signatures.0.signature": b64(bytes(64))}
    report = Exchange(obligations=[APPROVAL]).verify_bundle(forged)
    assert (verdict(report), report.established) == (("invalid", SIGNATURE), ())
    assert "prerelease-obligations-met" in report.unchecked


def test_a_late_answer_is_reported_and_is_no_finding():
    late = {"terminal": {"extensions.0.value.forward_completed_at": time(15_010)}}
    report = Exchange(changes=late).verify_bundle()
    assert report.passed and report.completion_after_window
    assert not Exchange().verify_bundle().completion_after_window


@pytest.mark.parametrize(
    ("changes", "expected", "level"),
    [
        ({}, None, "corroborated"),
        ({"event.decision": "indeterminate"}, None, "issuer-asserted"),
        ({"event.subject.digest": OTHER_DIGEST}, None, "issuer-asserted"),
        ({"observed_at": time(49)}, None, "issuer-asserted"),
        (
            {"workflow.root_trace_id": OTHER},
            rule("bundle-causal-context-consistent"),
            "issuer-asserted",
        ),
    ],
)
def test_evidence_level(changes, expected, level):
    changes = {"terminal": {"event.side_effects": [EFFECT]}, "observation": changes}
    report = Exchange(changes=changes).observe(EFFECT).verify_bundle()
    assert (primary(report), list(report.evidence_levels.values())) == (expected, [level])


EARLIER = "urn:ecl-sidecar:extension:earlier-approvals:1"
TIMED = {"server": "s", "tool": "t", "until": time(9000), "by": "ann", "reviewed_as": "0"}


@pytest.mark.parametrize(
    ("prepared", "expected"),
    [
        (adding(EARLIER, {"approvals": [TIMED]}), None),
        (adding(EARLIER, {"approvals": [TIMED | {"by": "bo"}]}), UNBOUND),
        (adding(EARLIER, {"approvals": []}), rule("extension-value-valid")),
        ({}, UNBOUND),
    ],
)
def test_earlier_approvals_are_those_that_the_decision_names(prepared, expected):
    named = {"uri": "urn:ecl-sidecar:1:approvals", "digest": digest(canonical([TIMED]))}
    changes = {"response": {f"{INPUT}.reference": named}, "prepared": prepared}
    report = Exchange(changes=changes).verify_bundle()
    assert primary(report) == expected
    assert not any("unknown" in note for note in report.notes)


@pytest.mark.parametrize("value", [OTHER_DIGEST, "text"])
def test_wire_digests_must_be_digests_and_stay_the_gateways_word(value):
    wire = adding("urn:ecl-sidecar:extension:wire-digests:1", {"request_digest": value})
    report = Exchange(changes={"terminal": wire}).verify_bundle()
    assert report.passed == (value != "text") == ("gateway's word" in "".join(report.notes))
