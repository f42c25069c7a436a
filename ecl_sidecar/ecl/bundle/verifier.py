"""The stages of EBMP2-068 in order, and the verdict of EBMP2-060."""

from dataclasses import replace

from ecl_sidecar.ecl.bundle import bindings, causality, objects, pairing, scope, signers
from ecl_sidecar.ecl.bundle.contents import BundleContents, BundleObject, continued_ids
from ecl_sidecar.ecl.ebmp import completed_after_window
from ecl_sidecar.ecl.envelope import read_envelope
from ecl_sidecar.ecl.extensions import extension_findings
from ecl_sidecar.ecl.findings import CLOSURE_INCOMPLETE, Finding, Invalid, ranked
from ecl_sidecar.ecl.report import MESSAGE_RULES, NEEDS_BUNDLE, Verdict, VerificationReport
from ecl_sidecar.ecl.semantics import semantic_findings
from ecl_sidecar.ecl.strict_json import parse_strict
from ecl_sidecar.ecl.timestamps import timestamp
from ecl_sidecar.ecl.trust import Trust

PROFILE = "ecl.verification-profile.reference.v1"
TRUSTED_TIME_PROFILE = "ecl.verification-profile.reference-trusted-time.v1"


def verify_bundle(data: bytes, trust: Trust) -> VerificationReport:
    return verify_contents(data, trust)[0]


def verify_contents(data: bytes, trust: Trust) -> tuple[VerificationReport, BundleContents]:
    """The report, and the bundle's objects, so that a record can be compared with them."""
    contents = BundleContents()
    try:
        signers.check_versions(trust)
        contents.objects = objects.read_envelopes(data)  # Stages 1 and 2.
    except Invalid as invalid:
        found = [invalid.finding]
    else:
        # Each stage relies on those before it, so the first that has a finding is the last.
        found = (
            objects.object_findings(contents, trust.register)  # 3
            or signers.signer_findings(contents, trust)  # 4
            or pairing.pairing_findings(contents)  # 5
            or bindings.response_findings(contents)  # 6
            or bindings.event_findings(contents)  # 7
            or causality.causal_findings(contents)  # 8
            or bindings.reason_findings(contents)  # 9
        )
        if contents.by_id and not contents.histories:
            pairing.pairing_findings(contents)  # The pairs say which items of the scope apply.
    absent = [] if found else _absent(contents)
    gap = _gap(contents, absent)
    items = scope.scope(contents, trust, valid=not found, complete=not gap)
    return _report(contents, found, trust, items, gap, absent), contents


def verify_envelope(data: bytes, trust: Trust) -> VerificationReport:
    """An envelope on its own: its signers (IE1-040), and then its payload's rules."""
    contents = BundleContents()
    try:
        signers.check_versions(trust)
        received = parse_strict(data)
        one = BundleObject(received, *read_envelope(received), is_observation=False)
    except Invalid as invalid:
        found = [invalid.finding]
    else:
        contents.objects, contents.by_id = [one], {one.signed.id: one}
        found = signers.signer_findings(contents, trust, alone=True) or ranked(
            semantic_findings(one.signed.payload) + extension_findings(one.envelope)
        )
    held = scope.signature_items(contents) | {MESSAGE_RULES: True}
    items = {item: holds and not found for item, holds in held.items()}
    report = _report(contents, found, trust, items | dict.fromkeys(NEEDS_BUNDLE, False), None, [])
    return replace(report, evidence_levels={})


def _report(
    contents: BundleContents,
    found: list[Finding],
    trust: Trust,
    items: dict[str, bool],
    gap: str | None,
    absent: list[str],
) -> VerificationReport:
    notes = scope.notes(contents)
    verdict: Verdict = "verified"
    if found:
        verdict = "invalid"
    elif gap:
        verdict, found = "incomplete", [Finding(CLOSURE_INCOMPLETE, gap)]
    elif contents.distrusted_now and trust.accept_failures:
        notes += [f"Accepted as asked: {finding.detail}" for finding in contents.distrusted_now]
    elif contents.distrusted_now:
        verdict, found = "current-trust-failed", contents.distrusted_now
    sound = items["envelope-signatures"] and items["causal-completeness"]
    return VerificationReport(
        verdict,
        primary=found[0] if found else None,
        secondary=tuple(found[1:]),
        established=tuple(item for item, holds in items.items() if holds),
        unchecked=tuple(item for item, holds in items.items() if not holds),
        notes=tuple(notes),
        object_sets=scope.object_sets(contents) if verdict != "invalid" else {},
        profile=TRUSTED_TIME_PROFILE if trust.needs_trusted_time else PROFILE,
        evaluation_time=timestamp(trust.at),
        evidence_levels=scope.evidence_levels(contents, may_corroborate=sound),
        dependencies=tuple(contents.dependencies),
        unresolved_predecessor_ids=tuple(absent),
        completion_after_window=any(
            completed_after_window(terminal, history.response)
            for history in contents.histories.values()
            for terminal in history.executions("execution_terminal")
        ),
    )


def _absent(contents: BundleContents) -> list[str]:
    named = set()
    for one in contents.objects:
        named.update(contents.absent_predecessors(one.signed.payload))
        named.update(continued_ids(one.signed.payload))
    return sorted(named - contents.by_id.keys())


def _gap(contents: BundleContents, absent: list[str]) -> str | None:
    if absent:
        return f"The bundle names {absent[0]} but does not hold it."
    for request_id, history in sorted(contents.histories.items()):
        if not history.executions("execution_terminal"):
            return f"The request {request_id} has no terminal event."
    return None
