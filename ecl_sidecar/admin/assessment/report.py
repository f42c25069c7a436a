"""The report of one assessment: each requirement's result, and what the claim declares."""

import contextlib
from typing import Literal

import msgspec

from ecl_sidecar.admin.assessment.controls import OUTPUT_CONTROLS, Control, controls_in_use
from ecl_sidecar.admin.assessment.core_standard import key_inventory
from ecl_sidecar.admin.assessment.declarations import (
    DesignDecision,
    decisions,
    declarations,
    departures,
)
from ecl_sidecar.admin.assessment.requirements import RequirementResult, check_requirements
from ecl_sidecar.admin.assessment.target import NotCheckable, Target
from ecl_sidecar.admin.trust import overdue
from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.timestamps import timestamp


class Assessment(msgspec.Struct, kw_only=True):
    format: Literal[1] = 1
    claim: str
    instance: str | None
    lock_version: int | None
    """If there is a lock, the declarations describe it and not the claim file."""
    assessed_at: str
    failed: bool
    rows: list[RequirementResult]
    declarations: Json = {}
    decisions: list[DesignDecision] = []
    controls: list[Control] = []
    departures: list[str] = []


def assess(target: Target) -> Assessment:
    found, claim, lock = check_requirements(target), None, None
    with contextlib.suppress(NotCheckable):
        claim = target.claim
    with contextlib.suppress(NotCheckable):
        lock = target.lock
        claim = lock.claim
    report = Assessment(
        claim=str(target.claim_file).encode(errors="replace").decode(),
        instance=target.deployed.urn if target.deployed else None,
        lock_version=lock.version if lock else None,
        assessed_at=timestamp(target.at),
        failed=any(row.status == "fail" for row in found),
        rows=found,
    )
    if claim:
        report.declarations, report.controls = declarations(claim, lock), controls_in_use(claim)
        if target.deployed and target.deployed.same_account:  # which confines no server
            report.controls = [c for c in report.controls if not c.control.startswith("egress")]
        if lock:
            report.declarations["signing_keys"] = key_inventory(target.instance, target.trust)
        old_keys = overdue(target.instance, target.trust, target.at) if lock else []
        report.departures = departures(claim, lock, old_keys)
        controlled = any(each.control in OUTPUT_CONTROLS for each in report.controls)
        report.decisions = list(decisions(claim, lock, controlled))
    return report
