"""The rules that one DCMP-2 message or EBMP-2 record must satisfy by itself."""

from ecl_sidecar.ecl.basis import ONE_WAY, basis_problem
from ecl_sidecar.ecl.canonical import Json, digest_of
from ecl_sidecar.ecl.extensions import (
    APPROVAL_RECORD,
    CONTROL_CHANGE,
    COUPLING,
    VALUE_INVALID,
    extension,
    extension_findings,
)
from ecl_sidecar.ecl.findings import SCHEMA_INVALID, Finding, Invalid, Rules, rule, violations
from ecl_sidecar.ecl.models import check, dcmp, ebmp
from ecl_sidecar.ecl.timestamps import SECOND, instant

_STATES_OF_TYPE = {
    "authority_issued": ("issued", "active"),
    "authority_consumed": ("consumed", "revoked", "expired", "superseded"),
    "release_prepared": ("prepared",),
    "execution_released": ("released",),
    "execution_observed": ("running",),
}
_PERMITTING_RESULTS = {
    "budget_result": ("authorized",),
    "witness_result": ("satisfied", "required_before_release"),
    "quorum_result": ("met",),
}


def type_of(payload: Json) -> str:
    """The message type, or `event_record` or `bundle_manifest`."""
    name: str = payload.get(
        "message_type" if payload["protocol"] == "DCMP-2" else "object_type", ""
    )
    return name


def own_time(payload: Json) -> int:
    return instant(payload.get("issued_at") or payload["observed_at"])


def author(payload: Json) -> str:
    principal: str = (payload.get("issuer") or payload["producer"])["id"]
    return principal


def check_shape(payload: Json) -> None:
    """For a payload whose `protocol` is known to be one of the two."""
    name = type_of(payload)
    shapes = dcmp.BY_TYPE if payload["protocol"] == "DCMP-2" else ebmp.BY_TYPE
    if not isinstance(name, str) or name not in shapes:
        raise Invalid(SCHEMA_INVALID, f"The payload is of no {payload['protocol']} type.")
    check(payload, shapes[name], name)


def semantic_findings(payload: Json) -> list[Finding]:
    """The rules that a payload of the right shape breaks."""
    found = extension_findings(payload)
    return found + violations(_RULES[type_of(payload)], payload, malformed=has_malformed(found))


def has_malformed(findings: list[Finding]) -> bool:
    return bool(findings) and any(finding.id == VALUE_INVALID for finding in findings)


def _threshold(payload: Json) -> str | None:
    """IE1-013."""
    policy = payload["integrity_policy"]
    required, eligible = policy.get("required_key_ids", ()), policy.get("eligible_key_ids")
    if policy["required"] != (policy["threshold"] > 0) or policy["threshold"] < len(required):
        return "The signature threshold contradicts the rest of the integrity policy."
    if eligible and not set(required).issubset(eligible):
        return "The integrity policy requires a key that is not eligible."
    return None


def _own_cause(payload: Json) -> str | None:
    """DCMP2-027."""
    identifier = payload.get("message_id") or payload["object_id"]
    for predecessor in payload["workflow"]["causal_predecessors"]:
        if predecessor["id"] == identifier:
            return f"{identifier} lists itself as a predecessor."
    return None


def _expiry(message: Json) -> str | None:
    """DCMP2-032."""
    if "expires_at" in message and instant(message["expires_at"]) <= instant(message["issued_at"]):
        return "The message expires no later than it was issued."
    granted = message.get("authorization")
    if granted and instant(granted["valid_until"]) <= instant(granted["valid_from"]):
        return "The authorization ends no later than it starts."
    return None


def _parameters_digest(request: Json) -> str | None:
    """DCMP2-007."""
    action = request["action"]
    if "parameters" in action and digest_of(action["parameters"]) != action["parameters_digest"]:
        return "The request's parameters do not have the digest that it gives."
    return None


def _debit(request: Json) -> str | None:
    """DCMP2-055."""
    debit = request["action"].get("budget_debit")
    return "The budget debit is negative." if debit and debit["amount"][0] == "-" else None


def _control_plane(control: Json) -> str | None:
    """DCMP2-025."""
    urgent = control["operation"] in ("halt", "quarantine")
    if urgent and control["authority"]["plane"] != "emergency":
        return "A halt or quarantine is not issued on the emergency plane."
    return None


def _coupling(response: Json) -> str | None:
    """DCMP2-052."""
    results = extension(response, COUPLING)
    if not results or response["outcome"] != "admit":
        return None
    if "blocker_reason" in results:
        return "The admit names a blocker."
    for name, permitting in _PERMITTING_RESULTS.items():
        if name in results and results[name]["outcome"] not in permitting:
            return f"The admit has a {name} that does not permit it."
    deferred = results.get("witness_result", {}).get("outcome") == "required_before_release"
    if deferred and all(one["satisfaction"] != "before_release" for one in response["obligations"]):
        return "The admit defers a witness but has no obligation before the release."
    return None


def _kind(record: Json) -> str | None:
    """EBMP2-046."""
    name, event = record["event_type"], record["event"]
    states = _STATES_OF_TYPE.get(name)
    if event["kind"] != ebmp.KINDS[name] or (states and event["state"] not in states):
        return f"The {name} event has the kind or state of another type."
    return None


def _terminal_state(record: Json) -> str | None:
    """EBMP2-011 and EBMP2-013."""
    name, event = record["event_type"], record["event"]
    state = event.get("state")
    if (name == "execution_terminal") != (state in ebmp.TERMINAL_STATES):
        return f"The {name} event cannot be in state {state}."
    accounted = "side_effects" in event and event.get("residual_state")
    if state in ebmp.UNCERTAIN_STATES and not accounted:
        return f"The {state} outcome lacks its side effects or residual state."
    return None


def _derived_artifact(record: Json) -> str | None:
    """EBMP2-040."""
    event = record["event"]
    if event["kind"] != "lifecycle":
        return None
    if event["operation"] in ("redact", "supersede") and "derived_artifact" not in event:
        return "The lifecycle event does not name the artifact that it derived."
    if event["operation"] == "redact" and "redaction_manifest" not in event:
        return "The redaction does not name its manifest."
    return None


def _review_time(record: Json) -> str | None:
    """EBMP2-063."""
    event = record["event"]
    if event["kind"] != "intervention" or event["operation"] not in ("approve", "reject"):
        return None
    if shown := extension(record, APPROVAL_RECORD):
        taken = instant(event["issued_at"]) - instant(shown["presented_at"])
        if taken // SECOND < shown["minimum_review_seconds"]:
            return "The person decided before the minimum review time had passed."
    return None


def _control_change(record: Json) -> str | None:
    """EBMP2-064."""
    change = extension(record, CONTROL_CHANGE)
    if not change:
        return None
    if not change["approved_by"] or change["requested_by"] in change["approved_by"]:
        return "The control change is approved by its requester, or by nobody."
    start = change["effective_at"]
    weakens = change["change"] in ("disable", "bypass", "auto_approve")
    if weakens and instant(change.get("expires_at", start)) <= instant(start):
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
