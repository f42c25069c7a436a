"""The operator's requests about approvals: of one call, of its values, or of a tool for a time."""

import anyio.to_thread
import msgspec

from ecl_sidecar.claim.lock import LockedServer, Mapped
from ecl_sidecar.claim.register import operator_uri
from ecl_sidecar.control import messages as api
from ecl_sidecar.control.operator import SEE_STATUS, Operator, record_change, summary_of
from ecl_sidecar.control.second_operator import confirm_change
from ecl_sidecar.decision.destinations import spelt_out
from ecl_sidecar.ecl.canonical import verbatim
from ecl_sidecar.ecl.models.common import Digest, Resource
from ecl_sidecar.ecl.strict_json import count_values
from ecl_sidecar.ecl.timestamps import SECOND, instant, timestamp
from ecl_sidecar.errors import Problem
from ecl_sidecar.evidence import state
from ecl_sidecar.evidence.queries import only_match
from ecl_sidecar.gateway.context import Gateway
from ecl_sidecar.gateway.pending import Pending, is_in_force, reviewed_as, signed_answer
from ecl_sidecar.text import brief, json_for_terminal, visible

_LONGEST_APPROVAL_SECONDS = 7 * 86_400
_LONGEST_MEMORY_SECONDS = 366 * 86_400
_MOST_LINES = 10_000
"""Past this the values share one line, since deep indents would multiply their size."""


async def pending_ids(gateway: Gateway, _: Operator, request: api.ListPendingIds) -> list[str]:
    return [each.id for each in gateway.approvals.waiting(gateway.clock.wall())]


async def show_pending(
    gateway: Gateway, _: Operator, request: api.ShowPending
) -> list[api.PendingView]:
    now = gateway.clock.wall()
    return [
        await anyio.to_thread.run_sync(_view, each, now)
        for each in gateway.approvals.waiting(now)
        if each.id in request.ids or not request.ids
    ]


async def answer_pending(gateway: Gateway, operator: Operator, request: api.AnswerPending) -> None:
    await _answer(gateway, operator, request)


async def approve_and_remember(
    gateway: Gateway, operator: Operator, request: api.ApproveAndRemember
) -> list[state.RememberedAnswer]:
    if not 0 < request.seconds <= _LONGEST_MEMORY_SECONDS:
        raise Problem(
            "An answer can be remembered for 1 s to 366 days.",
            "For longer, list the value in the claim.",
        )
    pending = gateway.approvals.find(request.prefix, gateway.clock.wall())
    values = [[each.id, each.reviewed_as] for each in _to_remember(pending, operator, "")]
    what = f"remember the answer to {pending.id[:8]} for {request.seconds} s"
    change = api.ConfirmChange("approvals", what, values, request.seconds)
    await confirm_change(gateway, operator, change)
    answer = api.AnswerPending(pending.id, "approve", request.shown_digest, request.shown_at)
    return await _answer(gateway, operator, answer, request.seconds)


async def _answer(
    gateway: Gateway, operator: Operator, request: api.AnswerPending, remember_seconds: int = 0
) -> list[state.RememberedAnswer]:
    """The answer is signed, then archived, and only then given to the waiting call."""
    found = gateway.approvals.find(request.prefix, gateway.clock.wall())
    view = await anyio.to_thread.run_sync(_view, found, request.shown_at)
    now = gateway.clock.wall()
    pending, policy = gateway.approvals.find(found.id, now), gateway.policies.current()
    if pending is not found or request.shown_digest != Digest.of(view.text.encode()).value:
        raise Problem("That is not the request that was shown.", "Look at it again.")
    signed = signed_answer(
        policy.approver,
        pending,
        request.operation,
        operator=operator_uri(gateway.instance, operator.name),
        authority=Resource(uri=policy.point.policy.id, digest=policy.point.policy.digest),
        shown=view.text,
        shown_at=request.shown_at,
        at=now,
        expires_at=now + policy.limits.approval_seconds * SECOND,
    )
    outcome = "approved" if request.operation == "approve" else "rejected"
    until = timestamp(now + remember_seconds * SECOND)
    kept = _to_remember(pending, operator, until) if remember_seconds else []
    also = f", and remembered its new values until {until[:19]}Z" if kept else ""
    summary = summary_of(gateway, operator, outcome, f"{outcome} {pending.id[:8]}{also}.")
    stored = gateway.store.state.remembered.values() if kept else ()
    summary.sets = state.set_remembered(kept, (a for a in stored if instant(a.until) <= now))
    summary.related, summary.server, summary.tool = pending.id, view.server, view.tool
    pending.answering = True
    try:
        await record_change(gateway, summary, {"shown": view.text, "event": signed.envelope()})
    finally:
        pending.answering = False
    gateway.approvals.settle(pending, signed)
    return kept


def _to_remember(pending: Pending, operator: Operator, until: str) -> list[state.RememberedAnswer]:
    asked = pending.question
    if why := asked.why_not_remember():
        raise Problem(
            f"This answer cannot be remembered: {why}.", "Approve it without `--remember`."
        )
    return [
        state.RememberedAnswer(
            server=asked.server,
            tool=asked.tool,
            until=until,
            by=operator.name,
            reviewed_as=pending.reviewed_as,
            id=each.answer_id(asked.server, asked.tool),
            bound=each.bound,
            argument=each.argument,
            value=each.value,
            request=pending.id,
        )
        for each in asked.unlisted
    ]


async def list_remembered(
    gateway: Gateway, _: Operator, request: api.ListRemembered
) -> list[state.RememberedAnswer]:
    return [each for each in gateway.store.state.remembered.values() if holds(gateway, each)]


async def forget(gateway: Gateway, operator: Operator, request: api.ForgetAnswers) -> int:
    answers, fix = gateway.store.state.remembered, "`ecl-sidecar remembered` lists them."
    if (prefixes := request.prefixes) is not None:
        ids = [only_match(answers, prefix, "remembered answer", fix) for prefix in prefixes]
        answers = {each: answers[each] for each in ids}
    if dropped := list(answers.values()):
        named = brief(", ".join(each.id[:8] for each in dropped), 200)
        summary = summary_of(gateway, operator, "forgotten", f"forgot remembered answers: {named}.")
        summary.sets = state.set_remembered((), dropped)
        await record_change(gateway, summary, {"forgotten": dropped})
    return len(dropped)


async def approve_for(gateway: Gateway, operator: Operator, request: api.ApproveFor) -> str:
    server, tool, seconds = request.server, request.tool, request.seconds
    if (found := _tool(gateway, server, tool)) is None:
        raise Problem(f"{brief(server)} has no reviewed tool {brief(tool)}.", "Check the names.")
    locked, mapped = found
    if seconds and not _can_ask(mapped):
        raise Problem(
            f"The grant of {brief(tool)} is `{mapped.controls.grant}`, so that has no effect.",
            "A timed approval applies only to a tool whose grant or bounds ask.",
        )
    return await _approve_tools(gateway, operator, locked, tool, [mapped], seconds)


async def approve_server_for(
    gateway: Gateway, operator: Operator, request: api.ApproveServerFor
) -> str:
    if (locked := gateway.policies.current().lock.servers.get(request.server)) is None:
        raise Problem(f"There is no reviewed server named {brief(request.server)}.", SEE_STATUS)
    tools = [each for each in locked.all_mapped() if _can_ask(each) or not request.seconds]
    if not tools:
        raise Problem(f"No grant or bound of {request.server} asks, so that would have no effect.")
    return await _approve_tools(gateway, operator, locked, None, tools, request.seconds)


def _can_ask(mapped: Mapped) -> bool:
    controls = mapped.controls
    return controls.grant != "deny" and "ask" in (controls.grant, controls.otherwise)


async def _approve_tools(
    gateway: Gateway,
    operator: Operator,
    locked: LockedServer,
    tool: str | None,
    tools: list[Mapped],
    seconds: int,
) -> str:
    """`tool` is None for a whole server. Each tool has its own approval, which a change voids."""
    what, server = "tool" if tool else "server", locked.launch.name
    if not 0 <= seconds <= _LONGEST_APPROVAL_SECONDS:
        raise Problem(f"A {what} can be approved for up to 7 days.", "For longer, grant `allow`.")
    now = gateway.clock.wall()
    if seconds:
        asked = f"approve {server} / {brief(tool or 'every tool')} for {seconds} s"
        same = [[each.mapping.mapping_id, reviewed_as(locked, each)] for each in tools]
        change = api.ConfirmChange("approvals", asked, same, seconds)
        now = await confirm_change(gateway, operator, change)
    until = timestamp(now + seconds * SECOND)
    did = (
        f"approved the {what} until {until[:19]}Z." if seconds else f"ended the {what}'s approval."
    )
    summary = summary_of(gateway, operator, "standing", did)
    summary.server, summary.tool, approvals = server, tool, []
    for each in tools:
        approval = state.TimedApproval(
            server, each.mapping.tool, until, operator.name, reviewed_as(locked, each)
        )
        summary.sets |= state.set_timed_approval(
            each.mapping.mapping_id, approval if seconds else None
        )
        approvals.append(approval)
    await record_change(gateway, summary, approvals[0] if tool else {"approvals": approvals})
    return until


def _tool(gateway: Gateway, server: str, tool: str) -> tuple[LockedServer, Mapped] | None:
    locked = gateway.policies.current().lock.servers.get(server)
    mapped = locked.find(tool) if locked else None
    return (locked, mapped) if locked and mapped else None


def holds(gateway: Gateway, approval: state.TimedApproval) -> bool:
    tool = _tool(gateway, approval.server, approval.tool)
    return tool is not None and is_in_force(approval, *tool, gateway.clock.wall())


def _view(pending: Pending, now: int) -> api.PendingView:
    asked, tool = pending.question, pending.question.tool
    params = asked.params
    if asked.method == "tools/call" and params.keys() <= {"name", "arguments"}:
        params = params.get("arguments", {})
    method = "" if asked.method in ("tools/call", tool) else f" ({asked.method})"
    title = f"{pending.id[:8]}  {asked.server}: {tool}{method}, because {asked.why}"
    data, indent = verbatim(params), "    "
    few = count_values(data) <= _MOST_LINES
    body = json_for_terminal(data, indent) if few else indent + visible(data.decode())
    facts = [*asked.facts] + [
        f"new in `{each.argument}`: {spelt_out(each.value)}"
        + (f" ({each.obstacle})" if each.obstacle else "")
        for each in asked.unlisted
    ]
    return api.PendingView(
        id=pending.id,
        server=asked.server,
        tool=tool,
        grant=asked.grant,
        why=asked.why,
        params=msgspec.Raw(verbatim(asked.params)),
        expires_at=timestamp(pending.deadline),
        text="\n".join([visible(title), *(f"  {visible(fact)}" for fact in facts), body]),
        shown_at=now,
        can_remember=not asked.why_not_remember(),
    )
