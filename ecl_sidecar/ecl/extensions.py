"""The registered extensions, and the rules for any object that carries some (XR1)."""

from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Generic, TypeVar

from msgspec import UNSET, inspect, structs, to_builtins

from ecl_sidecar.ecl.findings import Finding, Invalid, rule
from ecl_sidecar.ecl.models import extensions as values
from ecl_sidecar.ecl.models import parse_as
from ecl_sidecar.ecl.models.common import Extension, Model, Payload
from ecl_sidecar.ecl.models.integrity import Envelope
from ecl_sidecar.ecl.models.own_extensions import EarlierApprovals, WireDigests

V = TypeVar("V", bound=Model)

_UNKNOWN_CRITICAL = rule("unknown-critical-extension-rejected", 100)
_UNALLOCATED = rule("extension-namespace-allocated", 105)
_REPEATED = rule("extension-identifiers-unique", 110)
_TWO_VERSIONS = rule("extension-single-version", 112)
VALUE_INVALID = rule("extension-value-valid", 115)


@dataclass(frozen=True, slots=True)
class ExtensionType(Generic[V]):
    """Version 1 of an extension: its identifier, and the model of its value."""

    id: str
    model: type[V]

    def entry(self, value: V, critical: bool = False) -> Extension:
        return Extension(self.id, 1, critical, value)

    def find(self, carrier: Payload) -> Extension | None:
        for entry in carrier.extensions:
            if entry.id == self.id and entry.version == 1:
                return entry
        return None

    def members(self, carrier: Payload) -> Any:
        """The value as plain JSON, to compare members that no model may have checked."""
        entry = self.find(carrier)
        return to_builtins(entry.value) if entry else {}

    def parse(self, entry: Extension) -> V:
        """The entry's value, which is parsed once and kept in the entry. Raises `Invalid`."""
        value = entry.value
        if not isinstance(value, self.model):
            value = parse_as(value, self.model, f"value of {self.id}")
            structs.force_setattr(entry, "value", value)
        return value

    def of(self, carrier: Payload) -> V | None:
        """The value that an object carries. A verified object has no malformed one."""
        entry = self.find(carrier)
        if entry is None or not entry.value:
            return None
        try:
            return self.parse(entry)
        except Invalid:
            malformed: V = _unchecked(entry.value, inspect.type_info(self.model))
            return malformed


def _unchecked(value: Any, expected: inspect.Type) -> Any:
    """A malformed value under its model's names, for rules that can still read it (DCMP2-043)."""
    if isinstance(expected, inspect.ListType) and isinstance(value, list):
        return [_unchecked(item, expected.item_type) for item in value]
    if not (isinstance(expected, inspect.StructType) and isinstance(value, dict)):
        return value
    with suppress(Invalid):
        return parse_as(value, expected.cls, "value")
    members = {
        field.name: _unchecked(value.get(field.encode_name, UNSET), field.type)
        for field in expected.fields
        if field.encode_name in value or not field.required
    }
    return SimpleNamespace(**members)


APPROVAL_RECORD = ExtensionType("ecl.ext.approval-record.v1", values.ApprovalRecord)
CONTROL_CHANGE = ExtensionType("ecl.ext.control-change.v1", values.ControlChange)
COUPLING = ExtensionType("ecl.ext.consequence-coupling.v1", values.Coupling)
DECISION_BASIS = ExtensionType("ecl.ext.decision-basis.v1", values.DecisionBasis)
DISCHARGE = ExtensionType("ecl.ext.obligation-discharge.v1", values.Discharge)
MCP_BINDING = ExtensionType("ecl.ext.mcp-binding.v1", values.McpBinding)
OUTCOME_REASON = ExtensionType("ecl.ext.outcome-reason.v1", values.OutcomeReason)
_CONFIGURATION = ExtensionType("ecl.ext.runtime-configuration.v1", values.RuntimeConfiguration)
METHOD_BINDING = ExtensionType("urn:ecl-sidecar:extension:method-binding:1", values.CallBinding)
"""Our own, unregistered: the binding of a method that the registered one does not know."""
UNASKED_BINDING = ExtensionType(METHOD_BINDING.id, values.UnaskedBinding)
"""The same extension, for a call that was refused before any decision."""
EARLIER_APPROVALS = ExtensionType("urn:ecl-sidecar:extension:earlier-approvals:1", EarlierApprovals)
WIRE_DIGESTS = ExtensionType("urn:ecl-sidecar:extension:wire-digests:1", WireDigests)
_ASSERTED = {
    EARLIER_APPROVALS.id: "The call passed on a timed approval or on remembered answers."
    " That the operator gave them is the gateway's word.",
    WIRE_DIGESTS.id: "The digests of a remote server's own messages are the gateway's word,"
    " since the evidence does not hold those messages.",
}
"""What is left unchecked of our own extensions (ECL1N-0194)."""

_REGISTERED: tuple[ExtensionType[Any], ...] = (
    *(APPROVAL_RECORD, CONTROL_CHANGE, COUPLING, DECISION_BASIS),
    *(DISCHARGE, MCP_BINDING, OUTCOME_REASON, _CONFIGURATION),
)
_IMPLEMENTED = {(known.id, 1): known for known in (*_REGISTERED, EARLIER_APPROVALS, WIRE_DIGESTS)}
_ALLOCATED = {known.id for known in _REGISTERED} | {
    "ecl.ext.aarm-receipt.v1",
    "ecl.ext.acs-decision.v1",
    "ecl.ext.trusted-time-evidence.v1",
}


def binding_entry(carrier: Payload) -> Extension | None:
    """The extension that ties an object to a call."""
    return MCP_BINDING.find(carrier) or METHOD_BINDING.find(carrier)


def binding_type(request: Payload) -> ExtensionType[Any]:
    """The one that a request's events must repeat."""
    return (
        METHOD_BINDING
        if METHOD_BINDING.find(request) and not MCP_BINDING.find(request)
        else MCP_BINDING
    )


def binding_of(carrier: Payload) -> values.CallBinding | None:
    """Its value, if that names a mapped call."""
    if entry := binding_entry(carrier):
        with suppress(Invalid):
            return (MCP_BINDING if entry.id == MCP_BINDING.id else METHOD_BINDING).parse(entry)
    return None


def _type_of(entry: Extension) -> ExtensionType[Any] | None:
    """None for an extension that is not implemented here."""
    if (entry.id, entry.version) == (METHOD_BINDING.id, 1):
        value = entry.value
        is_unasked = isinstance(value, values.UnaskedBinding) or (
            isinstance(value, dict) and "text_digest" in value
        )
        return UNASKED_BINDING if is_unasked else METHOD_BINDING
    return _IMPLEMENTED.get((entry.id, entry.version))


def extension_notes(carrier: Payload | Envelope) -> list[str]:
    """DCMP2-038 has an unknown extension reported even when it is not critical."""
    return [
        _ASSERTED[entry.id]
        if _type_of(entry)
        else f"The extension {entry.id} is unknown here, and was not checked."
        for entry in carrier.extensions or ()
        if entry.id in _ASSERTED or not _type_of(entry)
    ]


def extension_findings(carrier: Payload | Envelope) -> list[Finding]:
    found = []
    seen: dict[str, set[int]] = {}
    for entry in carrier.extensions or ():
        name, version = entry.id, entry.version
        versions = seen.setdefault(name, set())
        if version in versions:
            found.append(Finding(_REPEATED, f"The extension {name} appears twice."))
        elif versions:
            found.append(Finding(_TWO_VERSIONS, f"The extension {name} has two versions."))
        versions.add(version)
        if known := _type_of(entry):
            try:
                known.parse(entry)
            except Invalid as invalid:
                found.append(Finding(VALUE_INVALID, invalid.detail))
            continue
        if entry.critical:
            found.append(Finding(_UNKNOWN_CRITICAL, f"The critical extension {name} is unknown."))
        if name.startswith("ecl.") and ":" not in name and name not in _ALLOCATED:
            found.append(Finding(_UNALLOCATED, f"The extension {name} is not registered."))
    return found
