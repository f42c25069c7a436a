"""The table of record rules, and the verdict on a record without its bundle."""

from collections.abc import Mapping

from ecl_sidecar.ecl import dcmp
from ecl_sidecar.ecl.basis import ONE_WAY
from ecl_sidecar.ecl.extensions import extension_notes
from ecl_sidecar.ecl.findings import Finding, Invalid, Rules, ranked, rule, violations
from ecl_sidecar.ecl.models.common import Payload
from ecl_sidecar.ecl.record import calls, responses
from ecl_sidecar.ecl.record.parser import Record, read_record
from ecl_sidecar.ecl.report import (
    MATCHES_BUNDLE,
    NEVER_ESTABLISHED,
    RECORD_RULES,
    VerificationReport,
)
from ecl_sidecar.ecl.semantics import has_malformed, semantic_findings
from ecl_sidecar.ecl.signing import Signed

_UNCHECKED = (
    MATCHES_BUNDLE,
    "envelope-signatures",
    "current-trust",
    "trusted-time",
    "decision-basis-register",
    "causal-completeness",
    *NEVER_ESTABLISHED,
)


def _basis_problem(record: Record) -> str | None:
    if record.request and record.response:
        return dcmp.basis_problem(record.response.payload, record.request.payload)
    return None


_RULES: Rules = {
    ONE_WAY: _basis_problem,
    rule("mcp-decision-failure-not-forwarded", 840): calls.forwarded_on_failure,
    rule("mcp-tool-mapped-and-reviewed", 842): calls.forwarded_unreviewed,
    rule("mcp-request-from-call", 844): calls.request_problem,
    rule("mcp-forward-requires-admit", 846): calls.forward_problem,
    rule("mcp-obligations-discharged", 847): calls.discharge_problem,
    rule("mcp-refusal-defined", 848): responses.refusal_problem,
    rule("mcp-result-bound", 850): responses.result_problem,
}


def check_record(data: bytes) -> VerificationReport:
    """Whether a record keeps the profile's rules. It is unsigned, so anyone could have made it."""
    failed = (RECORD_RULES, *_UNCHECKED)
    try:
        record = read_record(data, {})
    except Invalid as invalid:
        return VerificationReport("invalid", invalid.finding, unchecked=failed)
    notes = tuple(sorted({note for one in record.objects for note in extension_notes(one.payload)}))
    if found := rule_findings(record, {}):
        return VerificationReport(
            "invalid", found[0], tuple(found[1:]), unchecked=failed, notes=notes
        )
    return VerificationReport(
        "verified",
        established=(RECORD_RULES,),
        unchecked=_UNCHECKED,
        notes=notes,
        object_sets={"record-objects": [one.id for one in record.objects]},
    )


def rule_findings(record: Record, checked: Mapping[bytes, Signed[Payload]]) -> list[Finding]:
    """`checked` has objects known to keep their own rules, by their canonical bytes."""
    found = []
    for signed in record.objects:
        if signed.data not in checked:
            found += semantic_findings(signed.payload)
    return ranked(found + violations(_RULES, record, malformed=has_malformed(found)))
