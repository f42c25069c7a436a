"""The registered extensions, and the rules for any object that carries some (XR1)."""

from typing import Any

from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.findings import Finding, Invalid, rule
from ecl_sidecar.ecl.models import check
from ecl_sidecar.ecl.models import extensions as values

APPROVAL_RECORD = "ecl.ext.approval-record.v1"
CONTROL_CHANGE = "ecl.ext.control-change.v1"
COUPLING = "ecl.ext.consequence-coupling.v1"
DECISION_BASIS = "ecl.ext.decision-basis.v1"
DISCHARGE = "ecl.ext.obligation-discharge.v1"
MCP_BINDING = "ecl.ext.mcp-binding.v1"
OUTCOME_REASON = "ecl.ext.outcome-reason.v1"

_UNKNOWN_CRITICAL = rule("unknown-critical-extension-rejected", 100)
_UNALLOCATED = rule("extension-namespace-allocated", 105)
_REPEATED = rule("extension-identifiers-unique", 110)
_TWO_VERSIONS = rule("extension-single-version", 112)
VALUE_INVALID = rule("extension-value-valid", 115)

_IMPLEMENTED: dict[tuple[str, int], type] = {
    (APPROVAL_RECORD, 1): values.ApprovalRecord,
    (CONTROL_CHANGE, 1): values.ControlChange,
    (COUPLING, 1): values.Coupling,
    (DECISION_BASIS, 1): values.DecisionBasis,
    (DISCHARGE, 1): values.Discharge,
    (MCP_BINDING, 1): values.McpBinding,
    (OUTCOME_REASON, 1): values.OutcomeReason,
    ("ecl.ext.runtime-configuration.v1", 1): values.RuntimeConfiguration,
}
_ALLOCATED = {name for name, _ in _IMPLEMENTED} | {
    "ecl.ext.aarm-receipt.v1",
    "ecl.ext.acs-decision.v1",
    "ecl.ext.trusted-time-evidence.v1",
}


def occurrence(carrier: Json, name: str) -> Json | None:
    """An object's first entry for an extension, at the version implemented here."""
    entries: list[Json] = carrier["extensions"]
    for entry in entries:
        if entry["id"] == name and entry["version"] == 1:
            return entry
    return None


def extension(carrier: Json, name: str) -> Any:
    """The value of that entry, or an empty object, which is no extension's valid value."""
    entry = occurrence(carrier, name)
    return entry["value"] if entry else {}


def unknown_note(name: str) -> str:
    return f"The extension {name} is unknown here, and was not checked."


def extension_notes(carrier: Json) -> list[str]:
    """DCMP2-038 has an unknown extension reported even when it is not critical."""
    return [
        unknown_note(entry["id"])
        for entry in carrier.get("extensions", ())
        if (entry["id"], entry["version"]) not in _IMPLEMENTED
    ]


def extension_findings(carrier: Json) -> list[Finding]:
    found = []
    seen: dict[str, set[int]] = {}
    for entry in carrier.get("extensions", ()):
        name, version = entry["id"], entry["version"]
        versions = seen.setdefault(name, set())
        if version in versions:
            found.append(Finding(_REPEATED, f"The extension {name} appears twice."))
        elif versions:
            found.append(Finding(_TWO_VERSIONS, f"The extension {name} has two versions."))
        versions.add(version)
        if shape := _IMPLEMENTED.get((name, version)):
            try:
                check(entry["value"], shape, f"value of {name}")
            except Invalid as invalid:
                found.append(Finding(VALUE_INVALID, invalid.detail))
            continue
        if entry["critical"]:
            found.append(Finding(_UNKNOWN_CRITICAL, f"The critical extension {name} is unknown."))
        if name.startswith("ecl.") and ":" not in name and name not in _ALLOCATED:
            found.append(Finding(_UNALLOCATED, f"The extension {name} is not registered."))
    return found
