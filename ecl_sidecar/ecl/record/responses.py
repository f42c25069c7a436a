"""The record rules for the caller's answer and the outcome (MG1-006, MG1-010, MG1-016)."""

from msgspec import UNSET

from ecl_sidecar.ecl import ebmp, obligations
from ecl_sidecar.ecl.canonical import Content, Json, canonical
from ecl_sidecar.ecl.extensions import MCP_BINDING
from ecl_sidecar.ecl.models.common import Digest
from ecl_sidecar.ecl.models.ebmp import (
    NON_RELEASE_STATES,
    AnyEvent,
    Event,
    Execution,
    TerminalState,
    is_event,
)
from ecl_sidecar.ecl.models.extensions import DischargeEntry
from ecl_sidecar.ecl.models.record import RecordDocument
from ecl_sidecar.ecl.record.calls import unbindable, unmapped, unreviewed
from ecl_sidecar.ecl.record.parser import Record
from ecl_sidecar.ecl.refusals import CAUSE_OF_OUTCOME, CODES, Cause
from ecl_sidecar.ecl.timestamps import MILLISECOND, instant

INTERNAL_ERROR = -32603

_AFTER_A_DECISION = {
    *CAUSE_OF_OUTCOME.values(),
    Cause.OBLIGATION_UNPROVEN,
    Cause.EVIDENCE_UNAVAILABLE,
    Cause.AUTHORIZATION_UNUSABLE,
}


def terminal_state(response: Json) -> TerminalState:
    """The state that a server's response reads as."""
    if "error" in response:
        return "failed"
    if response["result"].get("resultType", "complete") != "complete":
        return "unknown"
    return "failed" if response["result"].get("isError") is True else "succeeded"


def as_returned(response: Json) -> Json:
    """A server's own error never reaches the caller with a code of the error table."""
    error = response.get("error")
    if error and type(error["code"]) is int and error["code"] in CODES:
        return response | {"error": error | {"code": INTERNAL_ERROR}}
    return response


def due_text(answer: Content) -> bytes:
    """The canonical form of what the caller must be given for a server's response."""
    due = as_returned(answer.value)
    return answer.canonical if due is answer.value else canonical(due)


def refusal_problem(record: Record) -> str | None:
    if record.forwarded or record.returned is None:
        return None
    return _error_problem(record, record.returned.value, _first_causes(record))


def _first_causes(record: Record) -> list[Cause]:
    """The first cause that holds, or each that may be it when the record cannot tell."""
    if unmapped(record) or unbindable(record):
        return [Cause.NOT_MAPPED]
    if unreviewed(record):
        return [Cause.UNREVIEWED_CHANGE]
    if record.status is None:
        return [Cause.DECISION_UNAVAILABLE, Cause.EVIDENCE_UNAVAILABLE]
    if record.status == "unavailable":
        return [Cause.DECISION_UNAVAILABLE]
    if record.response is None or record.decision_problem:
        return [Cause.DECISION_INVALID]
    response = record.response.payload
    if response.outcome != "admit":
        return [CAUSE_OF_OUTCOME[response.outcome]]
    discharge = record.members.obligation_discharge
    entries = discharge.obligations if discharge else []
    if obligations.undischarged(entries, response):
        # The conformance suite lets -31011 stand when the journal failed between steps 1 and 3.
        if _state(record) == "cancelled" and not record.shows_consumption:
            return [Cause.OBLIGATION_UNPROVEN, Cause.EVIDENCE_UNAVAILABLE]
        return [Cause.OBLIGATION_UNPROVEN]
    stale = [Cause.OBLIGATION_UNPROVEN] if _may_be_stale(entries, record.members) else []
    return [*stale, Cause.EVIDENCE_UNAVAILABLE, Cause.AUTHORIZATION_UNUSABLE]


def _may_be_stale(entries: list[DischargeEntry], members: RecordDocument) -> bool:
    refused = members.returned_at or (members.recovery and members.recovery.recovered_at)
    assert refused, "The model requires one of the two."
    latest = instant(refused) + (members.release_guard_milliseconds or 0) * MILLISECOND
    return any(instant(one.fresh_until) <= latest for one in entries if one.fresh_until)


def ecl_data(returned: Json) -> Json:
    data = returned.get("error", {}).get("data")
    ecl = data.get("ecl") if isinstance(data, dict) else None
    return ecl if isinstance(ecl, dict) else {}


def _error_problem(record: Record, returned: Json, causes: list[Cause]) -> str | None:
    code, ecl = returned.get("error", {}).get("code"), ecl_data(returned)
    cause = next((cause for cause in causes if cause.code == code), None)
    if cause is None:
        return f"The caller did not get the error {' or '.join(str(one.code) for one in causes)}."
    if canonical(returned["id"]) != canonical(record.call.value["id"]):
        return "The error does not have the call's id."
    reasons: tuple[str | None, ...] = cause.reasons or (None,)
    if record.response and cause in CAUSE_OF_OUTCOME.values():
        reasons = (next((one.code for one in record.response.payload.reasons), None),)
    if ecl.get("code") != cause.label or ecl.get("reason") not in reasons:
        return "The error's data does not give the name and the reason of its cause."
    expected = "request_id" in ecl or (record.response and cause in _AFTER_A_DECISION)
    if record.request and expected and ecl.get("request_id") != record.request.id:
        return "The error does not name the decision request."
    return None


def _state(record: Record) -> str | None:
    terminal = record.terminal and record.terminal.payload
    return terminal.event.state if is_event(terminal, Execution) else None


def result_problem(record: Record) -> str | None:
    if record.server_response and not record.forwarded:
        return "The record has a server's response to a call that was not forwarded."
    if record.terminal is None:
        # Only a call refused before any decision may go without evidence.
        needed = record.objects or record.forwarded or record.recovered_as
        return "The record has no terminal event." if needed else None
    for name, signed in (
        ("release_prepared", record.prepared),
        ("execution_terminal", record.terminal),
    ):
        if signed and (problem := _event_problem(record, signed.payload, name)):
            return problem
    terminal = record.terminal.payload
    assert is_event(terminal, Execution), "The loop has checked its type."
    sent = record.forwarded or record.recovered_as == "outcome-unknown"
    return (
        ebmp.non_release_problem([terminal.event])
        or ebmp.reason_problem(terminal, record.response)
        or _recovery_problem(record, terminal)
        or (_forward_problem if sent else _unsent_problem)(record, terminal)
    )


def _event_problem(record: Record, event: AnyEvent, event_type: str) -> str | None:
    """The rules of EBMP-2 section 10 that a record has the objects for."""
    if not is_event(event, Execution) or event.event_type != event_type:
        return f"The record's {event_type} is an event of another type."
    if record.request:
        found = ebmp.execution_finding(event, record.request.payload, record.response)
    else:
        found = ebmp.decision_finding(event, None)
    return found.detail if found else None


def _recovery_problem(record: Record, terminal: Event[Execution]) -> str | None:
    recovery, binding = record.members.recovery, MCP_BINDING.of(terminal)
    if not recovery or recovery.classification == "outcome-recorded":
        return None
    if recovery.classification == "not-released":
        expected = "cancelled" if ebmp.authorization(record.response) else _state(record)
        if record.shows_release or _state(record) != expected:
            return "A call recovered as not released is not recorded as such."
    elif not record.released or record.server_response or _state(record) != "unknown":
        return "A call recovered with an unknown outcome is not recorded as such."
    marked = binding and binding.recovered_at
    if record.request and (not marked or instant(marked) != instant(recovery.recovered_at)):
        return "The terminal event does not give the time of the recovery."
    return None


def _forward_problem(record: Record, terminal: Event[Execution]) -> str | None:
    binding, answer = MCP_BINDING.of(terminal), record.server_response
    completed = record.members.forwarded and record.members.forwarded.forward_completed_at
    if not binding or binding.forward_completed_at != completed:
        return "The terminal event does not record the forward and its completion."
    if answer is None and record.recovered_as == "outcome-recorded" and not record.returned:
        # A journal need not hold the response that its terminal event binds.
        ended = _state(record) in ("succeeded", "failed", "unknown")
        return None if ended else "The terminal state is not that of a forwarded call."
    if binding.response_digest != (Digest.of(answer.canonical) if answer else UNSET):
        return "The terminal event does not bind the server's response."
    expected = terminal_state(answer.value) if answer else "unknown"
    if _state(record) != expected:
        return f"The outcome of the forward is {expected}, but is recorded as {_state(record)}."
    if record.returned is None:
        return None
    if answer is None:
        return _error_problem(record, record.returned.value, [Cause.FORWARD_FAILED])
    if record.returned.canonical != due_text(answer):
        return "The response returned is not the one that the evidence binds."
    return None


def _unsent_problem(record: Record, terminal: Event[Execution]) -> str | None:
    state = _state(record)
    if (binding := MCP_BINDING.of(terminal)) and binding.response_digest:
        return "The terminal event binds a response to a call that was not forwarded."
    if state in NON_RELEASE_STATES and not record.shows_consumption:
        return None
    reason = ebmp.outcome_reason(terminal)
    # A journal that failed or was cut short may lack the event that shows the consumption.
    consumed = (
        record.shows_consumption
        or record.recovered_as == "not-released"
        or reason == Cause.EVIDENCE_UNAVAILABLE.reason
    )
    if state != "cancelled" or not consumed or terminal.event.side_effects:
        return f"The state {state} is not what came of this call, which was not forwarded."
    told = ecl_data(record.returned.value).get("reason", reason) if record.returned else reason
    if reason != told or not (reason or record.recovered_as):
        return "The cancelled attempt does not give the reason of its refusal."
    return None
