"""The EBMP-2 rules that bind an event to its request and response (section 10)."""

from collections.abc import Sequence

from msgspec import UNSET

from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.dcmp import same_attempt
from ecl_sidecar.ecl.extensions import MCP_BINDING, OUTCOME_REASON, binding_of, binding_type
from ecl_sidecar.ecl.findings import DECISION_BINDING_INVALID, DIGEST_MISMATCH, EXPIRED, Finding
from ecl_sidecar.ecl.models.common import Digest, Payload
from ecl_sidecar.ecl.models.dcmp import Authorization, DecisionRequest, DecisionResponse
from ecl_sidecar.ecl.models.ebmp import NON_RELEASE_STATES, Authority, Event, Execution
from ecl_sidecar.ecl.signing import Signed
from ecl_sidecar.ecl.timestamps import MILLISECOND, instant

_OUTCOMES_OF_STATE: dict[str, tuple[str | None, ...]] = {
    "held": ("hold",),
    "challenged": ("challenge",),
    "denied": ("deny", "admit", None),
}
_ERROR_NAMES = """
    audience-mismatch binding-unsupported canonicalization-mismatch causal-closure-incomplete
    clock-regressed clock-rollback configuration-invalid control-change-unreviewed
    data-minimization decision-binding-invalid dependency-response-invalid dependency-unavailable
    digest-mismatch emergency-halt evidence-boundary evidence-unavailable expired
    identifier-collision integrity-invalid internal-invariant mutable-reference no-authority
    obligation-unproven quota-exhausted replay replay-detected request-binding-invalid
    resource-limit-exceeded revision-conflict revoked safe-state-required schema-invalid
    scope-mismatch semantic-invalid signature-policy-invalid stale-control target-missing
    threshold-not-met trusted-time-invalid trusted-time-required unknown-critical-extension
    unresolved-predecessor
"""
REGISTERED_ERRORS = frozenset(f"ecl.error.{name}.v1" for name in _ERROR_NAMES.split())


def binding_invalid(detail: str) -> Finding:
    return Finding(DECISION_BINDING_INVALID, detail)


def authorization(response: Signed[DecisionResponse] | None) -> Authorization | None:
    """What a response grants: nothing, unless it is an admit."""
    return (response.payload.authorization or None) if response else None


def uses_allowed(granted: Authorization) -> float:
    return 1 if granted.use_policy == "single_use" else granted.max_uses or float("inf")


def inside_window(granted: Authorization, observed_at: str, guard_ms: int) -> bool:
    """Whether a release that begins within the guard after an observation is authorized."""
    at = instant(observed_at)
    end = instant(granted.valid_until) - guard_ms * MILLISECOND
    return instant(granted.valid_from) <= at < end


def links_to(successor: Payload, predecessor: Signed[Payload]) -> int:
    """How often an object lists another among its predecessors, by identifier and digest."""
    wanted = predecessor.id, predecessor.digest
    return sum((one.id, one.digest) == wanted for one in successor.workflow.causal_predecessors)


def execution_finding(
    record: Event[Execution], request: DecisionRequest, response: Signed[DecisionResponse] | None
) -> Finding | None:
    """The first of EBMP2-047 to EBMP2-051 and EBMP2-075 that an execution event fails."""
    name, event, action = record.event_type, record.event, request.action
    decisive = name in ("execution_released", "execution_terminal")
    if decisive and not (  # 047
        event.action_id == action.action_id
        and event.operation in (UNSET, action.operation)
        and event.parameters_digest in (UNSET, action.parameters_digest)
        and (event.target or action.target).uri == action.target.uri
        and same_attempt(record, request)
    ):
        return binding_invalid(
            f"The {name} event is of another action or attempt than its request."
        )
    if found := decision_finding(record, response):
        return found
    binding = binding_type(request)
    if decisive and (decided := binding.members(request)):  # 075
        recorded = binding.members(record)
        if recorded and not repeats(recorded, decided):
            return binding_invalid(f"The {name} event names another call than the one decided.")
        if event.state in ("succeeded", "failed") and "response_digest" not in recorded:
            return binding_invalid("The terminal event does not bind the server's response.")
    granted, guard_ms = authorization(response), event.release_guard_ms
    if guard_ms and not (granted and inside_window(granted, record.observed_at, guard_ms)):  # 050
        return Finding(EXPIRED, "The release, with its guard, is outside the authorization.")
    return None


def repeats(recorded: Json, decided: Json) -> bool:
    """Whether an event's binding has every member of its request's, unchanged (EBMP2-075)."""
    return all(recorded.get(name) == value for name, value in decided.items())


def decision_finding(
    record: Event[Execution], response: Signed[DecisionResponse] | None
) -> Finding | None:
    """The part of those rules that reads only the response."""
    name, event, granted = record.event_type, record.event, authorization(response)
    decision = event.decision or None
    if (decision and decision.uri) != (response and response.id):  # 048
        return binding_invalid(f"The {name} event does not name the response to its request.")
    if response and decision and decision.digest != response.digest:
        return Finding(DIGEST_MISMATCH, f"The {name} event gives its response another digest.")
    if response and not same_attempt(record, response.payload):
        return binding_invalid(f"The {name} event is of another attempt than its response.")
    if event.authority:  # 049
        if not granted or event.authority.uri != granted.authorization_id:
            return binding_invalid(f"The {name} event names an authority that was not granted.")
        if event.authority.digest != Digest.of_json(granted):
            return Finding(DIGEST_MISMATCH, f"The {name} event gives its authority another digest.")
    if name in ("execution_released", "execution_terminal"):  # 050 and 051
        outcome = response.payload.outcome if response else None
        if outcome not in _OUTCOMES_OF_STATE.get(event.state, ("admit",)):
            return binding_invalid(
                f"The state {event.state} cannot follow {outcome or 'no decision'}."
            )
    return None


def late_release(terminal: Payload) -> str | None:
    """EBMP2-072."""
    binding = MCP_BINDING.of(terminal) or binding_of(terminal)
    if binding and binding.released_after_valid_until is True:
        return "The gateway states that the release may have come after the authorization ended."
    return None


def completed_after_window(terminal: Payload, response: Signed[DecisionResponse] | None) -> bool:
    binding, granted = binding_of(terminal), authorization(response)
    completed = binding and binding.forward_completed_at
    return bool(completed and granted and instant(completed) >= instant(granted.valid_until))


def authority_finding(
    record: Event[Authority], response: Signed[DecisionResponse]
) -> Finding | None:
    """EBMP2-052, for the response that granted the event's authorization."""
    if links_to(record, response) != 1:
        return Finding(DIGEST_MISMATCH, "An authority event does not name its response once.")
    if not same_attempt(record, response.payload):
        return binding_invalid("An authority event is of another attempt than its response.")
    return None


def non_release_problem(events: Sequence[Authority | Execution]) -> str | None:
    """EBMP2-053, for the events of one attempt."""
    ended = NON_RELEASE_STATES.intersection(event.state for event in events)
    if ended and any(
        event.state in ("consumed", "released")
        or (isinstance(event, Execution) and (event.authority or event.side_effects))
        for event in events
    ):
        return f"The attempt ends {min(ended)}, yet it used its authority or had an effect."
    return None


def outcome_reason(terminal: Payload) -> str | None:
    reason = OUTCOME_REASON.of(terminal)
    return reason.code if reason else None


def reason_problem(
    terminal: Event[Execution], response: Signed[DecisionResponse] | None
) -> str | None:
    """EBMP2-056."""
    state, code = terminal.event.state, outcome_reason(terminal)
    if code and code not in REGISTERED_ERRORS:
        return f"The outcome reason {code} is not a registered error."
    if code and state == "succeeded":
        return "A terminal event that succeeded gives an outcome reason."
    denied_here = state == "denied" and (response is None or authorization(response))
    if not code and (denied_here or state == "expired_before_release"):
        return f"The {state} terminal event gives no outcome reason."
    return None
