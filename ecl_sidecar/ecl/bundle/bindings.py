"""Stages 6, 7 and 9 of EBMP2-068: what binds responses and events, and outcome reasons."""

from collections.abc import Iterator

from ecl_sidecar.ecl import dcmp, ebmp
from ecl_sidecar.ecl.bundle.contents import Contents, History
from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.findings import (
    AUDIENCE_MISMATCH,
    DECISION_BINDING_INVALID,
    DIGEST_MISMATCH,
    EXPIRED,
    REQUEST_BINDING_INVALID,
    SCOPE_MISMATCH,
    SEMANTIC_INVALID,
    Finding,
    ranked,
)

_RESPONSE_ORDER = (REQUEST_BINDING_INVALID, DIGEST_MISMATCH, AUDIENCE_MISMATCH, SCOPE_MISMATCH)
_EVENT_ORDER = (DECISION_BINDING_INVALID, DIGEST_MISMATCH, EXPIRED)


def response_findings(contents: Contents) -> list[Finding]:
    """Stage 6."""
    found = [
        dcmp.binding_finding(history.response.payload, history.request)
        for history in contents.histories.values()
        if history.response
    ]
    return ranked(filter(None, found), _RESPONSE_ORDER)


def event_findings(contents: Contents) -> list[Finding]:
    """Stage 7."""
    found = [one for history in contents.histories.values() for one in _history_findings(history)]
    for one in contents.held:
        if problem := _reference_problem(one.signed.payload, contents):
            found.append(ebmp.unbound(problem))
    return ranked(found, _EVENT_ORDER)


def _history_findings(history: History) -> Iterator[Finding]:
    response = history.response
    consumptions = []
    for record in history.events:
        if response and record["event"]["kind"] == "authority":
            found = ebmp.authority_finding(record, response)
            if not found and record["event"]["state"] == "consumed":
                consumptions.append(record["event"])
        else:
            found = ebmp.execution_finding(record, history.request.payload, response)
        if found:
            yield found
        elif record["event_type"] == "execution_terminal" and (late := ebmp.late_release(record)):
            yield Finding(EXPIRED, late)
    if problem := ebmp.non_release_problem([record["event"] for record in history.events]):
        yield ebmp.unbound(problem)
    if consumptions:  # EBMP2-073
        allowed = ebmp.uses_allowed(ebmp.authorization(response))
        counts = [event["use_count"] for event in consumptions if "use_count" in event]
        in_range = {count for count in counts if 1 <= count <= allowed}
        if len(consumptions) > allowed or len(in_range) < len(counts):
            yield ebmp.unbound("The uses recorded are not those that the authorization allows.")


def _reference_problem(record: Json, contents: Contents) -> str | None:
    """EBMP2-054."""
    event = record.get("event", {})
    kind = event.get("kind")
    if kind not in ("request", "decision"):
        return None
    held = contents.by_id.get(event[kind]["uri"])
    message = held.signed.payload if held else {}
    wanted = "decision_request" if kind == "request" else "decision_response"
    if not held or message.get("message_type") != wanted or not dcmp.same_attempt(record, message):
        return f"The {record['event_type']} event refers to no {kind} of its attempt."
    if event[kind].get("digest") not in (None, held.signed.digest):
        return f"The {record['event_type']} event gives its {kind} another digest."
    if kind == "decision" and any(event[name] != message[name] for name in ("outcome", "policy")):
        return "The decision recorded is not the one that the response gives."
    return None


def reason_findings(contents: Contents) -> list[Finding]:
    """Stage 9."""
    return ranked(
        Finding(SEMANTIC_INVALID, problem)
        for history in contents.histories.values()
        for terminal in history.of_type("execution_terminal")
        if (problem := ebmp.reason_problem(terminal, history.response))
    )
