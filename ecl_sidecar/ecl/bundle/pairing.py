"""Stage 5 of EBMP2-068: sorting the objects into the history of each request."""

from collections.abc import Iterator

from ecl_sidecar.ecl.bundle.contents import AttemptHistory, BundleContents
from ecl_sidecar.ecl.canonical import canonical
from ecl_sidecar.ecl.ebmp import authorization, binding_invalid, links_to
from ecl_sidecar.ecl.findings import Finding, ranked
from ecl_sidecar.ecl.models.common import Payload
from ecl_sidecar.ecl.models.dcmp import Continues, DecisionRequest, DecisionResponse
from ecl_sidecar.ecl.models.ebmp import Authority, Execution, is_event
from ecl_sidecar.ecl.obligations import approves, signer_problem
from ecl_sidecar.ecl.timestamps import instant


def pairing_findings(contents: BundleContents) -> list[Finding]:
    problems = [*_pair(contents), *_continuation_problems(contents)]
    return ranked(map(binding_invalid, problems))


def _attempt(action_id: str, payload: Payload) -> tuple[str, str, int]:
    return action_id, payload.workflow.workflow_id, payload.workflow.attempt


def _pair(contents: BundleContents) -> Iterator[str]:
    """EBMP2-058 and EBMP2-066. Objects pair by identity, never by what an event claims."""
    objects = [one.signed for one in contents.objects]
    by_attempt: dict[tuple[str, str, int], AttemptHistory] = {}
    for signed in objects:
        if request := signed.of_type(DecisionRequest):
            history = contents.histories[signed.id] = AttemptHistory(request)
            attempt = _attempt(request.payload.action.action_id, request.payload)
            if by_attempt.setdefault(attempt, history) is not history:
                yield "Two requests are for one attempt of one action."

    by_authorization: dict[str, list[AttemptHistory]] = {}
    for signed in objects:
        if response := signed.of_type(DecisionResponse):
            request_id = response.payload.request_id
            if answered := contents.histories.get(request_id):
                if answered.response:
                    yield f"The request {request_id} has two responses."
                answered.response = response
                if granted := authorization(response):
                    by_authorization.setdefault(granted.authorization_id, []).append(answered)
            elif request_id not in contents.absent_predecessors(signed.payload):
                yield f"The response {signed.id} answers no request."

    attempt_ids = set()
    for signed in objects:
        record = signed.payload
        if is_event(record, Authority):
            granting = by_authorization.get(record.event.authorization_id, [])
            if len(granting) == 1:
                granting[0].events.append(record)
            else:
                yield f"The authority of {signed.id} is not granted by exactly one response."
        elif is_event(record, Execution):
            attempt = _attempt(record.event.action_id, signed.payload)
            attempt_ids.add((attempt, record.event.attempt_id))
            if attempt in by_attempt:
                by_attempt[attempt].events.append(record)
            else:
                yield f"The event {signed.id} has no request."
    if any(len(set(side)) < len(attempt_ids) for side in zip(*attempt_ids, strict=True)):
        yield "Attempts and attempt identifiers do not match one to one."


def _continuation_problems(contents: BundleContents) -> Iterator[str]:
    """EBMP2-078. An absent object makes the bundle incomplete; the rest is still checked."""
    continued = set()
    for history in contents.histories.values():
        if link := history.request.payload.continues:
            if link.response_id in continued:
                yield f"Two requests continue the challenge {link.response_id}."
            continued.add(link.response_id)
            yield from _link_problems(history.request.payload, link, contents)
            yield from _approval_problems(history, link, contents)


def _link_problems(
    request: DecisionRequest, link: Continues, contents: BundleContents
) -> Iterator[str]:
    listed = {one.id for one in request.workflow.causal_predecessors}
    for identifier in (link.response_id, link.approval_id):
        held = contents.by_id.get(identifier)
        if identifier not in listed or (held and not links_to(request, held.signed)):
            yield f"The continuation does not list {identifier} as a predecessor."
    if held := contents.by_id.get(link.response_id):
        challenge = held.signed.payload
        if not (
            isinstance(challenge, DecisionResponse)
            and (challenge.outcome, challenge.request_id) == ("challenge", link.request_id)
        ):
            yield "The continuation does not follow a challenge to the request that it continues."
    if held := contents.by_id.get(link.request_id):
        first = held.signed.payload
        before, now = first.workflow, request.workflow
        if (
            not isinstance(first, DecisionRequest)
            or _carried_over(first) != _carried_over(request)
            or (before.workflow_id, before.root_trace_id) != (now.workflow_id, now.root_trace_id)
            or now.attempt <= before.attempt
        ):
            yield "The continuation is not a later attempt at the request that it continues."


def _carried_over(request: DecisionRequest) -> bytes:
    """Compared as bytes, because to Python a parameter of true equals one of 1."""
    return canonical(
        [request.action, request.actor, request.subject or None, request.authority_request]
    )


def _approval_problems(
    history: AttemptHistory, link: Continues, contents: BundleContents
) -> Iterator[str]:
    request = history.request.payload
    approval = contents.by_id.get(link.approval_id)
    if approval is None:
        return
    record = approval.signed.payload
    if not approves(record, link.request_id):
        yield "The continuation names no approval of the request that it continues."
    elif history.response and authorization(history.response):
        if problem := signer_problem(approval.keys, request, approval=True):
            yield problem
        evaluated = instant(history.response.payload.evaluated_at)
        if instant(record.event.expires_at) <= evaluated:
            yield "The continuation was admitted on an approval that had expired."
