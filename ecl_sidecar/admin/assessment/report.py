"""One assessment: its rows, and what the claim declares."""

import contextlib
from typing import Literal

import msgspec

from ecl_sidecar.admin.assessment.controls import OUTPUT_CONTROLS, Control, controls_in_use
from ecl_sidecar.admin.assessment.declarations import Decision, decisions, declarations
from ecl_sidecar.admin.assessment.requirements import Row, rows
from ecl_sidecar.admin.assessment.subject import Subject, Unchecked
from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.timestamps import timestamp


class Report(msgspec.Struct, kw_only=True):
    format: Literal[1] = 1
    claim: str
    instance: str | None
    lock_version: int | None
    """With a lock, what is declared is what is in force, whatever the claim file now says."""
    assessed_at: str
    failed: bool
    rows: list[Row]
    declarations: Json = {}
    decisions: list[Decision] = []
    controls: list[Control] = []


def assess(subject: Subject) -> Report:
    found, claim, lock = rows(subject), None, None
    with contextlib.suppress(Unchecked):
        claim = subject.claim
    with contextlib.suppress(Unchecked):
        lock = subject.lock
        claim = lock.claim
    report = Report(
        claim=str(subject.claim_file).encode(errors="replace").decode(),
        instance=subject.deployed.urn if subject.deployed else None,
        lock_version=lock.version if lock else None,
        assessed_at=timestamp(subject.at),
        failed=any(row.status == "fail" for row in found),
        rows=found,
    )
    if claim:
        report.declarations, report.controls = declarations(claim, lock), controls_in_use(claim)
        if subject.deployed and subject.deployed.same_account:  # which confines no server
            report.controls = [c for c in report.controls if not c.control.startswith("egress")]
        controlled = any(each.control in OUTPUT_CONTROLS for each in report.controls)
        report.decisions = list(decisions(claim, lock, controlled))
    return report
