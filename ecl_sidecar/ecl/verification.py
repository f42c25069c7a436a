"""Verifying a record with its bundle, which holds the only signatures, or a bare message."""

from dataclasses import replace

from ecl_sidecar.ecl.bundle import verifier
from ecl_sidecar.ecl.envelope import parse_payload
from ecl_sidecar.ecl.extensions import extension_notes
from ecl_sidecar.ecl.findings import Finding, Invalid, ranked
from ecl_sidecar.ecl.record.checker import rule_findings
from ecl_sidecar.ecl.record.consistency import RecordComparison
from ecl_sidecar.ecl.record.parser import Record, read_record
from ecl_sidecar.ecl.report import (
    MATCHES_BUNDLE,
    MESSAGE_RULES,
    NEEDS_BUNDLE,
    RECORD_RULES,
    VerificationReport,
)
from ecl_sidecar.ecl.semantics import semantic_findings
from ecl_sidecar.ecl.strict_json import parse_strict
from ecl_sidecar.ecl.trust import Trust

_OWN_FORMAT = "The published record format cannot hold this exchange, so its rules do not apply."


def check_message(data: bytes) -> VerificationReport:
    """Whether a DCMP-2 message or an EBMP-2 record keeps its own rules. Nothing signs it."""
    unchecked: tuple[str, ...] = ("envelope-signatures", "current-trust", "trusted-time")
    unchecked += NEEDS_BUNDLE
    try:
        payload = parse_payload(parse_strict(data))
        found = ranked(semantic_findings(payload))
    except Invalid as invalid:
        found = [invalid.finding]
    if found:
        unchecked = (MESSAGE_RULES, *unchecked)
        return VerificationReport("invalid", found[0], tuple(found[1:]), unchecked=unchecked)
    return VerificationReport(
        "verified",
        established=(MESSAGE_RULES,),
        unchecked=unchecked,
        notes=tuple(extension_notes(payload)),
        object_sets={"bundle-objects": [payload.id]},
    )


def verify_exchange(record: bytes, bundle: bytes, trust: Trust) -> VerificationReport:
    """One report on both. An object that they share is checked once.

    The primary finding is an invalid bundle's, or else the record's, or else that they disagree.
    For a record in this product's own format, the record rules are reported as unchecked.
    """
    report, contents = verifier.verify_contents(bundle, trust)
    checked = {one.signed.data: one.signed for one in contents.by_id.values()}
    try:
        read = read_record(record, checked, or_own=True)
        found = [] if read.is_own else rule_findings(read, checked)
        if not found and report.verdict != "invalid":
            comparison = RecordComparison(read, contents)
            # Apply the rules where they can be read, or a relabelled record would escape them.
            if read.is_own and comparison.rules_apply:
                found = rule_findings(read, checked)
            if not found:
                return _agreed(report, read, comparison)
    except Invalid as invalid:
        found = [invalid.finding]
    return _failed(report, found)


def _agreed(
    report: VerificationReport, record: Record, comparison: RecordComparison
) -> VerificationReport:
    notes = [*report.notes, *comparison.notes()]
    established, unchecked = [*report.established], [*report.unchecked]
    (unchecked if record.is_own else established).append(RECORD_RULES)
    return replace(
        report,
        established=(*established, MATCHES_BUNDLE),
        unchecked=tuple(unchecked),
        notes=(*notes, _OWN_FORMAT) if record.is_own else tuple(notes),
        object_sets=report.object_sets | {"record-objects": [one.id for one in record.objects]},
    )


def _failed(report: VerificationReport, of_record: list[Finding]) -> VerificationReport:
    of_bundle = [report.primary, *report.secondary] if report.primary else []
    found = of_bundle + of_record if report.verdict == "invalid" else of_record + of_bundle
    return replace(
        report,
        verdict="invalid",
        primary=found[0],
        secondary=tuple(dict.fromkeys(one for one in found if one.id != found[0].id)),
        established=(),
        unchecked=(*report.established, *report.unchecked, RECORD_RULES, MATCHES_BUNDLE),
        unresolved_predecessor_ids=(),
    )
