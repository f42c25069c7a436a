"""What binds one event to the request and response that it records (EBMP-2 section 10)."""

from ecl_sidecar.ecl.canonical import Json, digest_of
from ecl_sidecar.ecl.dcmp import same_attempt
from ecl_sidecar.ecl.extensions import MCP_BINDING, OUTCOME_REASON, extension
from ecl_sidecar.ecl.findings import DECISION_BINDING_INVALID, DIGEST_MISMATCH, EXPIRED, Finding
from ecl_sidecar.ecl.models.ebmp import NON_RELEASE_STATES
from ecl_sidecar.ecl.signing import Signed
from ecl_sidecar.ecl.timestamps import MILLISECOND, instant

_OUTCOMES_OF_STATE = {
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


def unbound(detail: str) -> Finding:
    return Finding(DECISION_BINDING_INVALID, detail)


def authorization(response: Signed | None) -> Json:
    """What a response grants: nothing, unless it is an admit."""
    granted: Json = response.payload.get("authorization", {}) if response else {}
    return granted


def uses_allowed(granted: Json) -> float:
    uses: float = granted.get("max_uses", float("inf"))
    return 1 if granted["use_policy"] == "single_use" else uses


def inside_window(granted: Json, observed_at: str, guard_ms: int) -> bool:
    """Whether a release that begins within the guard after an observation is authorized."""
    at = instant(observed_at)
    end = instant(granted["valid_until"]) - guard_ms * MILLISECOND
    return instant(granted["valid_from"]) <= at < end


def names(successor: Json, predecessor: Signed) -> int:
    """How often an object lists another among its predecessors, by identifier and digest."""
    listed = successor["workflow"]["causal_predecessors"]
    return sum(
        one["id"] == predecessor.id and one["digest"] == predecessor.digest for one in listed
    )


def execution_finding(record: Json, request: Json, response: Signed | None) -> Finding | None:
    """The first of EBMP2-047 to EBMP2-051 and EBMP2-075 that an execution event fails."""
    name, event, action = record["event_type"], record["event"], request["action"]
    decisive = name in ("execution_released", "execution_terminal")
    if decisive and not (  # 047
        event["action_id"] == action["action_id"]
        and event.get("operation") in (None, action["operation"])
        and event.get("parameters_digest") in (None, action["parameters_digest"])
        and event.get("target", action["target"])["uri"] == action["target"]["uri"]
        and same_attempt(record, request)
    ):
        return unbound(f"The {name} event is of another action or attempt than its request.")
    if found := decision_finding(record, response):
        return found
    if decisive and (problem := _mcp_problem(record, extension(request, MCP_BINDING))):
        return unbound(problem)
    if name == "execution_released":  # 050
        granted = authorization(response)
        if not inside_window(granted, record["observed_at"], event["release_guard_ms"]):
            return Finding(EXPIRED, "The release, with its guard, is outside the authorization.")
    return None


def decision_finding(record: Json, response: Signed | None) -> Finding | None:
    """The part of those rules that reads only the response."""
    name, event, granted = record["event_type"], record["event"], authorization(response)
    decision = event.get("decision", {})
    if decision.get("uri") != (response.id if response else None):  # 048
        return unbound(f"The {name} event does not name the response to its request.")
    if response and decision.get("digest") != response.digest:
        return Finding(DIGEST_MISMATCH, f"The {name} event gives its response another digest.")
    if response and not same_attempt(record, response.payload):
        return unbound(f"The {name} event is of another attempt than its response.")
    if "authority" in event:  # 049
        if event["authority"]["uri"] != granted.get("authorization_id"):
            return unbound(f"The {name} event names an authority that was not granted.")
        if event["authority"].get("digest") != digest_of(granted):
            return Finding(DIGEST_MISMATCH, f"The {name} event gives its authority another digest.")
    if name in ("execution_released", "execution_terminal"):  # 050 and 051
        outcome = response.payload["outcome"] if response else None
        if outcome not in _OUTCOMES_OF_STATE.get(event["state"], ("admit",)):
            return unbound(f"The state {event['state']} cannot follow {outcome or 'no decision'}.")
    return None


def _mcp_problem(record: Json, decided: Json) -> str | None:
    """EBMP2-075."""
    if not decided:
        return None
    recorded = extension(record, MCP_BINDING)
    if recorded and any(recorded.get(member) != value for member, value in decided.items()):
        return f"The {record['event_type']} event names another call than the one decided."
    if record["event"]["state"] in ("succeeded", "failed") and "response_digest" not in recorded:
        return "The terminal event does not bind the server's response."
    return None


def late_release(terminal: Json) -> str | None:
    """EBMP2-072."""
    if extension(terminal, MCP_BINDING).get("released_after_valid_until") is True:
        return "The gateway states that the release may have come after the authorization ended."
    return None


def completed_after_window(terminal: Json, response: Signed | None) -> bool:
    completed = extension(terminal, MCP_BINDING).get("forward_completed_at")
    granted = authorization(response)
    return bool(completed and granted and instant(completed) >= instant(granted["valid_until"]))


def authority_finding(record: Json, response: Signed) -> Finding | None:
    """EBMP2-052, for the response that granted the event's authorization."""
    if names(record, response) != 1:
        return Finding(DIGEST_MISMATCH, "An authority event does not name its response once.")
    if not same_attempt(record, response.payload):
        return unbound("An authority event is of another attempt than its response.")
    return None


def non_release_problem(events: list[Json]) -> str | None:
    """EBMP2-053, for the `event` members of one attempt."""
    ended = NON_RELEASE_STATES.intersection(event["state"] for event in events)
    if ended and any(
        event["state"] in ("consumed", "released")
        or (event["kind"] == "execution" and ("authority" in event or event.get("side_effects")))
        for event in events
    ):
        return f"The attempt ends {min(ended)}, yet it used its authority or had an effect."
    return None


def reason_problem(terminal: Json, response: Signed | None) -> str | None:
    """EBMP2-056."""
    state, code = terminal["event"]["state"], extension(terminal, OUTCOME_REASON).get("code")
    if code and code not in REGISTERED_ERRORS:
        return f"The outcome reason {code} is not a registered error."
    if code and state == "succeeded":
        return "A terminal event that succeeded gives an outcome reason."
    denied_here = state == "denied" and (response is None or authorization(response))
    if not code and (denied_here or state == "expired_before_release"):
        return f"The {state} terminal event gives no outcome reason."
    return None
