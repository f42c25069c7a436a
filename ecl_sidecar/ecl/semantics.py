"""The rules that one DCMP-2 message or EBMP-2 record must satisfy by itself."""

from collections.abc import Collection
from typing import get_args

from msgspec import UNSET

from ecl_sidecar.ecl.basis import ONE_WAY, basis_problem
from ecl_sidecar.ecl.extensions import (
    APPROVAL_RECORD,
    CONTROL_CHANGE,
    COUPLING,
    VALUE_INVALID,
    extension_findings,
)
from ecl_sidecar.ecl.findings import Finding, Rules, rule, violations
from ecl_sidecar.ecl.models import ebmp
from ecl_sidecar.ecl.models.common import Digest, Payload
from ecl_sidecar.ecl.models.dcmp import Control, DecisionRequest, DecisionResponse, Message
from ecl_sidecar.ecl.models.ebmp import AnyEvent, Authority, Execution
from ecl_sidecar.ecl.timestamps import SECOND, instant

_BODY_AND_STATES: dict[ebmp.EventType, tuple[type, Collection[str]]] = {
    "request_received": (ebmp.RequestReceived, ()),
    "decision_recorded": (ebmp.DecisionRecorded, ()),
    "authority_issued": (Authority, ("issued", "active")),
    "authority_consumed": (Authority, ("consumed", "revoked", "expired", "superseded")),
    "release_prepared": (Execution, ("prepared",)),
    "execution_released": (Execution, ("released",)),
    "execution_observed": (Execution, ("running",)),
    "execution_terminal": (Execution, ()),
    "human_intervention": (ebmp.Intervention, ()),
    "verification": (ebmp.Verification, ()),
    "safe_state_transition": (ebmp.StateChange, ()),
    "fleet_transition": (ebmp.StateChange, ()),
    "lifecycle_transition": (ebmp.Lifecycle, ()),
}
_TERMINAL_STATES, _UNKNOWN_STATES = get_args(ebmp.TerminalState), get_args(ebmp.UnknownState)


def semantic_findings(payload: Payload) -> list[Finding]:
    """The rules that a payload breaks."""
    found = extension_findings(payload)
    return found + violations(_RULES[payload.type_name], payload, malformed=has_malformed(found))


def has_malformed(findings: list[Finding]) -> bool:
    return bool(findings) and any(finding.id == VALUE_INVALID for finding in findings)


def _threshold(payload: Payload) -> str | None:
    """IE1-013."""
    policy = payload.integrity_policy
    required, eligible = policy.required_key_ids or (), policy.eligible_key_ids
    if policy.required != (policy.threshold > 0) or policy.threshold < len(required):
        return "The signature threshold contradicts the rest of the integrity policy."
    if eligible and not set(required).issubset(eligible):
        return "The integrity policy requires a key that is not eligible."
    return None


def _own_cause(payload: Payload) -> str | None:
    """DCMP2-027."""
    for predecessor in payload.workflow.causal_predecessors:
        if predecessor.id == payload.id:
            return f"{payload.id} lists itself as a predecessor."
    return None


def _expiry(message: Message) -> str | None:
    """DCMP2-032."""
    if message.expires_at and instant(message.expires_at) <= instant(message.issued_at):
        return "The message expires no later than it was issued."
    granted = isinstance(message, DecisionResponse) and message.authorization
    if granted and instant(granted.valid_until) <= instant(granted.valid_from):
        return "The authorization ends no later than it starts."
    return None


def _parameters_digest(request: DecisionRequest) -> str | None:
    """DCMP2-007."""
    action = request.action
    if (
        action.parameters is not UNSET
        and Digest.of_json(action.parameters) != action.parameters_digest
    ):
        return "The request's parameters do not have the digest that it gives."
    return None


def _debit(request: DecisionRequest) -> str | None:
    """DCMP2-055."""
    debit = request.action.budget_debit
    return "The budget debit is negative." if debit and debit.amount[0] == "-" else None


def _control_plane(control: Control) -> str | None:
    """DCMP2-025."""
    urgent = control.operation in ("halt", "quarantine")
    if urgent and control.authority.plane != "emergency":
        return "A halt or quarantine is not issued on the emergency plane."
    return None


def _coupling(response: DecisionResponse) -> str | None:
    """DCMP2-052."""
    results = COUPLING.of(response)
    if not results or response.outcome != "admit":
        return None
    if results.blocker_reason:
        return "The admit names a blocker."
    budget, witness, quorum = results.budget_result, results.witness_result, results.quorum_result
    if budget and budget.outcome != "authorized":
        return "The admit has a budget_result that does not permit it."
    if witness and witness.outcome not in ("satisfied", "required_before_release"):
        return "The admit has a witness_result that does not permit it."
    if quorum and quorum.outcome != "met":
        return "The admit has a quorum_result that does not permit it."
    deferred = witness and witness.outcome == "required_before_release"
    if deferred and all(one.satisfaction != "before_release" for one in response.obligations):
        return "The admit defers a witness but has no obligation before the release."
    return None


def _state(record: AnyEvent) -> str | None:
    return record.event.state if isinstance(record.event, Authority | Execution) else None


def _kind(record: AnyEvent) -> str | None:
    """EBMP2-046."""
    body, states = _BODY_AND_STATES[record.event_type]
    if not isinstance(record.event, body) or (states and _state(record) not in states):
        return f"The {record.event_type} event has the kind or state of another type."
    return None


def _terminal_state(record: AnyEvent) -> str | None:
    """EBMP2-011 and EBMP2-013."""
    name, event, state = record.event_type, record.event, _state(record)
    if (name == "execution_terminal") != (state in _TERMINAL_STATES):
        return f"The {name} event cannot be in state {state}."
    unknown = isinstance(event, Execution) and state in _UNKNOWN_STATES and event
    if unknown and (unknown.side_effects is UNSET or not unknown.residual_state):
        return f"The {state} outcome lacks its side effects or residual state."
    return None


def _derived_artifact(record: AnyEvent) -> str | None:
    """EBMP2-040."""
    event = record.event
    if not isinstance(event, ebmp.Lifecycle):
        return None
    if event.operation in ("redact", "supersede") and not event.derived_artifact:
        return "The lifecycle event does not name the artifact that it derived."
    if event.operation == "redact" and not event.redaction_manifest:
        return "The redaction does not name its manifest."
    return None


def _review_time(record: AnyEvent) -> str | None:
    """EBMP2-063."""
    event = record.event
    if not isinstance(event, ebmp.Intervention) or event.operation not in ("approve", "reject"):
        return None
    if shown := APPROVAL_RECORD.of(record):
        taken = instant(event.issued_at) - instant(shown.presented_at)
        if taken // SECOND < shown.minimum_review_seconds:
            return "The person decided before the minimum review time had passed."
    return None


def _control_change(record: AnyEvent) -> str | None:
    """EBMP2-064."""
    change = CONTROL_CHANGE.of(record)
    if not change:
        return None
    if not change.approved_by or change.requested_by in change.approved_by:
        return "The control change is approved by its requester, or by nobody."
    start = change.effective_at
    weakens = change.change in ("disable", "bypass", "auto_approve")
    if weakens and instant(change.expires_at or start) <= instant(start):
        return "A change that weakens a control does not expire after it takes effect."
    return None


_ANY = {
    rule("integrity-threshold-consistent", 120): _threshold,
    rule("message-cannot-cause-itself", 140): _own_cause,
}
_MESSAGE = {**_ANY, rule("expiry-after-issue", 130): _expiry}
_RULES: dict[str, Rules] = {
    "decision_request": {
        **_MESSAGE,
        rule("parameters-digest-matches", 145): _parameters_digest,
        rule("budget-debit-non-negative", 147): _debit,
    },
    "decision_response": {
        **_MESSAGE,
        rule("coupling-results-permit-admit", 170): _coupling,
        ONE_WAY: basis_problem,
    },
    "challenge": _MESSAGE,
    "challenge_response": _MESSAGE,
    "control": {**_MESSAGE, rule("emergency-control-plane-required", 165): _control_plane},
    "event_record": {
        **_ANY,
        rule("event-type-kind-consistent", 245): _kind,
        rule("terminal-execution-state-consistent", 250): _terminal_state,
        rule("lifecycle-derived-artifact-required", 260): _derived_artifact,
        rule("approval-review-time-respected", 265): _review_time,
        rule("control-change-approved-and-bounded", 270): _control_change,
    },
    "bundle_manifest": _ANY,
}
