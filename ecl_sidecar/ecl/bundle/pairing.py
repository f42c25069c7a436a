"""Stage 5 of EBMP2-068: sorting the objects into the history of each request."""

from collections.abc import Iterator

from ecl_sidecar.ecl.bundle.contents import Contents, History
from ecl_sidecar.ecl.canonical import Json, canonical
from ecl_sidecar.ecl.ebmp import authorization, names, unbound
from ecl_sidecar.ecl.findings import Finding, ranked
from ecl_sidecar.ecl.obligations import approves, signer_problem
from ecl_sidecar.ecl.timestamps import instant

_CARRIED_OVER = ("action", "actor", "subject", "authority_request")


def pairing_findings(contents: Contents) -> list[Finding]:
    problems = [*_pair(contents), *_continuation_problems(contents)]
    return ranked(map(unbound, problems))


def _attempt(action_id: str, payload: Json) -> tuple[str, str, int]:
    return action_id, payload["workflow"]["workflow_id"], payload["workflow"]["attempt"]


def _pair(contents: Contents) -> Iterator[str]:
    """EBMP2-058 and EBMP2-066. Objects pair by identity, never by what an event claims."""
    objects = [one.signed for one in contents.held]
    by_attempt: dict[tuple[str, str, int], History] = {}
    for signed in objects:
        if signed.payload.get("message_type") == "decision_request":
            history = contents.histories[signed.id] = History(signed)
            attempt = _attempt(signed.payload["action"]["action_id"], signed.payload)
            if by_attempt.setdefault(attempt, history) is not history:
                yield "Two requests are for one attempt of one action."

    by_authorization: dict[str, list[History]] = {}
    for signed in objects:
        if signed.payload.get("message_type") == "decision_response":
            request_id = signed.payload["request_id"]
            if answered := contents.histories.get(request_id):
                if answered.response:
                    yield f"The request {request_id} has two responses."
                answered.response = signed
                if granted := authorization(signed):
                    by_authorization.setdefault(granted["authorization_id"], []).append(answered)
            elif request_id not in contents.absent_predecessors(signed.payload):
                yield f"The response {signed.id} answers no request."

    attempt_ids = set()
    for signed in objects:
        event = signed.payload.get("event", {})
        if event.get("kind") == "authority":
            granting = by_authorization.get(event["authorization_id"], [])
            if len(granting) == 1:
                granting[0].events.append(signed.payload)
            else:
                yield f"The authority of {signed.id} is not granted by exactly one response."
        elif event.get("kind") == "execution":
            attempt = _attempt(event["action_id"], signed.payload)
            attempt_ids.add((attempt, event["attempt_id"]))
            if attempt in by_attempt:
                by_attempt[attempt].events.append(signed.payload)
            else:
                yield f"The event {signed.id} has no request."
    if any(len(set(side)) < len(attempt_ids) for side in zip(*attempt_ids, strict=True)):
        yield "Attempts and attempt identifiers do not match one to one."


def _continuation_problems(contents: Contents) -> Iterator[str]:
    """EBMP2-078. An object that is absent leaves the bundle incomplete, and excuses nothing."""
    continued = set()
    for history in contents.histories.values():
        request = history.request.payload
        if link := request.get("continues"):
            if link["response_id"] in continued:
                yield f"Two requests continue the challenge {link['response_id']}."
            continued.add(link["response_id"])
            yield from _link_problems(request, contents)
            yield from _approval_problems(history, contents)


def _link_problems(request: Json, contents: Contents) -> Iterator[str]:
    link = request["continues"]
    listed = {one["id"] for one in request["workflow"]["causal_predecessors"]}
    for identifier in (link["response_id"], link["approval_id"]):
        held = contents.by_id.get(identifier)
        if identifier not in listed or (held and not names(request, held.signed)):
            yield f"The continuation does not list {identifier} as a predecessor."
    if held := contents.by_id.get(link["response_id"]):
        challenge = held.signed.payload
        if challenge.get("outcome") != "challenge" or challenge["request_id"] != link["request_id"]:
            yield "The continuation does not follow a challenge to the request that it continues."
    if held := contents.by_id.get(link["request_id"]):
        first = held.signed.payload
        before, now = first["workflow"], request["workflow"]
        if (
            any(
                canonical(first.get(name)) != canonical(request.get(name)) for name in _CARRIED_OVER
            )
            or any(before[name] != now[name] for name in ("workflow_id", "root_trace_id"))
            or now["attempt"] <= before["attempt"]
        ):
            yield "The continuation is not a later attempt at the request that it continues."


def _approval_problems(history: History, contents: Contents) -> Iterator[str]:
    request = history.request.payload
    approval = contents.by_id.get(request["continues"]["approval_id"])
    if approval is None:
        return
    record = approval.signed.payload
    if not approves(record, request["continues"]["request_id"]):
        yield "The continuation names no approval of the request that it continues."
    elif history.response and authorization(history.response):
        if problem := signer_problem(approval.keys, request, approval=True):
            yield problem
        evaluated = instant(history.response.payload["evaluated_at"])
        if instant(record["event"]["expires_at"]) <= evaluated:
            yield "The continuation was admitted on an approval that had expired."
