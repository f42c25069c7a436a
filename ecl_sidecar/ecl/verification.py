"""Verifying a record together with its bundle, whose signatures are all that vouch for it."""

from collections.abc import Sequence
from dataclasses import replace

from ecl_sidecar.ecl.bundle import verifier
from ecl_sidecar.ecl.bundle.contents import Contents
from ecl_sidecar.ecl.extensions import MCP_BINDING, extension
from ecl_sidecar.ecl.findings import DIGEST_MISMATCH, Finding
from ecl_sidecar.ecl.record import checker
from ecl_sidecar.ecl.record.reading import Record
from ecl_sidecar.ecl.report import Report
from ecl_sidecar.ecl.trust import TrustPolicy

_OF_THE_RECORD = (checker.RECORD_RULES, checker.MATCHES_BUNDLE)


def verify_exchange(
    record: bytes,
    bundle: bytes,
    trust: TrustPolicy,
    earlier: Sequence[TrustPolicy],
    *,
    at: int,
    accept_retired_keys: bool = False,
) -> Report:
    """One report on both. An object that they share is checked once.

    The primary finding is an invalid bundle's, or else the record's, or else that they disagree.
    """
    report, contents = verifier.examine(bundle, trust, earlier, at, accept_retired_keys)
    checked = {one.signed.data: one.signed for one in contents.by_id.values()}
    own, read = checker.examine(record, checked)
    found = [own.primary, *own.secondary] if own.primary else []
    of_bundle = [report.primary, *report.secondary] if report.primary else []
    if report.verdict == "invalid":
        found = of_bundle + found
    else:
        if read and not found and (problem := _disagreement(read, contents)):
            found = [Finding(DIGEST_MISMATCH, problem)]
        if not found:
            return replace(report, established=report.established + _OF_THE_RECORD)
        found += of_bundle
    return replace(
        report,
        verdict="invalid",
        primary=found[0],
        secondary=tuple(dict.fromkeys(one for one in found if one.id != found[0].id)),
        established=(),
        unchecked=report.established + report.unchecked + _OF_THE_RECORD,
        unresolved_predecessor_ids=(),
    )


def _disagreement(record: Record, contents: Contents) -> str | None:
    for signed in record.objects:
        held = contents.by_id.get(signed.id)
        if held is None or held.signed.digest != signed.digest:
            return f"The record's {signed.id} is not signed in the bundle."
    # Neither may the record leave out what the bundle shows of the same attempt.
    for history in contents.histories.values():
        if record.terminal and record.terminal.payload in history.events:
            if history.of_type("execution_released") and not record.released:
                return "The bundle shows a release that the record leaves out."
            signed_params = extension(history.request.payload, MCP_BINDING).get("params_digest")
            if signed_params not in (None, record.params_digest):
                return "The bundle's request is for another call than the record's."
            return None
    return "The record has no terminal event to tie it to the bundle."
