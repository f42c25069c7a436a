"""Stages 6, 7 and 9 of EBMP2-068: what binds responses and events, and outcome reasons."""

from collections.abc import Iterator

from msgspec import UNSET

from ecl_sidecar.ecl import dcmp, ebmp
from ecl_sidecar.ecl.bundle.contents import AttemptHistory, BundleContents
from ecl_sidecar.ecl.extensions import DECISION_BASIS, EARLIER_APPROVALS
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
from ecl_sidecar.ecl.models.common import Digest, Payload
from ecl_sidecar.ecl.models.dcmp import DecisionRequest, DecisionResponse
from ecl_sidecar.ecl.models.ebmp import (
    Authority,
    DecisionRecorded,
    Event,
    Execution,
    RequestReceived,
    is_event,
)

_RESPONSE_ORDER = (REQUEST_BINDING_INVALID, DIGEST_MISMATCH, AUDIENCE_MISMATCH, SCOPE_MISMATCH)
_EVENT_ORDER = (DECISION_BINDING_INVALID, DIGEST_MISMATCH, EXPIRED)


def response_findings(contents: BundleContents) -> list[Finding]:
    """Stage 6."""
    found = [
        dcmp.binding_finding(history.response.payload, history.request)
        for history in contents.histories.values()
        if history.response
    ]
    return ranked(filter(None, found), _RESPONSE_ORDER)


def event_findings(contents: BundleContents) -> list[Finding]:
    """Stage 7."""
    found = [one for history in contents.histories.values() for one in _history_findings(history)]
    for one in contents.objects:
        if problem := _reference_problem(one.signed.payload, contents):
            found.append(ebmp.binding_invalid(problem))
    return ranked(found, _EVENT_ORDER)


def _history_findings(history: AttemptHistory) -> Iterator[Finding]:
    response = history.response
    consumptions = []
    for record in history.events:
        found = None
        if response and is_event(record, Authority):
            found = ebmp.authority_finding(record, response)
            if not found and record.event.state == "consumed":
                consumptions.append(record.event)
        elif is_event(record, Execution):
            found = ebmp.execution_finding(record, history.request.payload, response)
        if found:
            yield found
        elif record.event_type == "execution_terminal" and (late := ebmp.late_release(record)):
            yield Finding(EXPIRED, late)
    if problem := ebmp.non_release_problem([record.event for record in history.events]):
        yield ebmp.binding_invalid(problem)
    if problem := _earlier_approvals_problem(history):
        yield ebmp.binding_invalid(problem)
    if consumptions and (granted := ebmp.authorization(response)):  # EBMP2-073
        allowed = ebmp.uses_allowed(granted)
        counts = [event.use_count for event in consumptions if event.use_count is not UNSET]
        in_range = {count for count in counts if 1 <= count <= allowed}
        if len(consumptions) > allowed or len(in_range) < len(counts):
            yield ebmp.binding_invalid(
                "The uses recorded are not those that the authorization allows."
            )


def _earlier_approvals_problem(history: AttemptHistory) -> str | None:
    """Where the decision names them by digest, as this product's does, the release lists those."""
    basis = history.response and DECISION_BASIS.of(history.response.payload)
    for each in basis.inputs if basis else ():
        named = each.reference
        if named and named.uri.startswith("urn:ecl-sidecar:") and named.uri.endswith(":approvals"):
            for prepared in history.executions("release_prepared"):
                listed = EARLIER_APPROVALS.of(prepared)
                if not listed or Digest.of_json(listed.approvals) != named.digest:
                    return "The earlier approvals are not those that the decision rested on."
    return None


def _reference_problem(record: Payload, contents: BundleContents) -> str | None:
    """EBMP2-054."""
    if not isinstance(record, Event):
        return None
    name, event = record.event_type, record.event
    if not isinstance(event, RequestReceived | DecisionRecorded):
        return None
    asks = isinstance(event, RequestReceived)
    kind, wanted = ("request", DecisionRequest) if asks else ("decision", DecisionResponse)
    reference = event.request if isinstance(event, RequestReceived) else event.decision
    held = contents.by_id.get(reference.uri)
    message = held and held.signed.payload
    if not (held and isinstance(message, wanted) and dcmp.same_attempt(record, message)):
        return f"The {name} event refers to no {kind} of its attempt."
    if reference.digest not in (UNSET, held.signed.digest):
        return f"The {name} event gives its {kind} another digest."
    if isinstance(event, DecisionRecorded) and isinstance(message, DecisionResponse):
        same = event.outcome == message.outcome and event.policy == message.policy
        return None if same else "The decision recorded is not the one that the response gives."
    return None


def reason_findings(contents: BundleContents) -> list[Finding]:
    """Stage 9."""
    return ranked(
        Finding(SEMANTIC_INVALID, problem)
        for history in contents.histories.values()
        for terminal in history.executions("execution_terminal")
        if (problem := ebmp.reason_problem(terminal, history.response))
    )
