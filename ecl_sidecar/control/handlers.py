"""What the launcher does for each request of the operator's API. `HANDLERS` is the whole API."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import anyio.to_thread
import msgspec

from ecl_sidecar.claim.launch import ServerLimits
from ecl_sidecar.claim.lock import LockedServer, Mapped
from ecl_sidecar.claim.register import operator_uri
from ecl_sidecar.control import messages as api
from ecl_sidecar.ecl.canonical import verbatim
from ecl_sidecar.ecl.models.common import Digest, Resource
from ecl_sidecar.ecl.strict_json import count_values
from ecl_sidecar.ecl.timestamps import SECOND, timestamp
from ecl_sidecar.errors import Problem
from ecl_sidecar.evidence import state
from ecl_sidecar.evidence.archive import Item
from ecl_sidecar.evidence.queries import Damage, Ends, Stored, only_match
from ecl_sidecar.evidence.summary import LogRow, Summary, control_summary
from ecl_sidecar.gateway.context import Gateway
from ecl_sidecar.gateway.pending import Pending, is_in_force, reviewed_as, signed_answer
from ecl_sidecar.spawner import cgroup
from ecl_sidecar.text import brief, json_for_terminal, visible

_LONGEST_APPROVAL_SECONDS = 7 * 86_400
_MOST_LINES = 10_000
"""Past this the values share one line, since deep indents would multiply their size."""
_SEE_STATUS = "`status` lists them."


class Operator(NamedTuple):
    """Who asks, on the kernel's word, and whether the launcher that they reached takes calls."""

    name: str
    serving: bool


async def status(gateway: Gateway, operator: Operator, _: api.GetStatus) -> api.Status:
    store, now, policy = gateway.store, gateway.clock.wall(), gateway.policies.current()
    await store.maintain()
    unarchived = await anyio.to_thread.run_sync(store.unarchived) if store.problem else []
    free_bytes, disk_bytes = store.space()
    return api.Status(
        serving=operator.serving,
        lock_version=policy.lock.version,
        lock_problem=str(policy.problem) if policy.problem else None,
        halted=store.state.halt,
        servers=[_server_status(gateway, *each) for each in policy.lock.servers.items()],
        pending=len(gateway.approvals.waiting(now)),
        standing=[
            each
            for each in store.state.timed_approvals.values()
            if (tool := _tool(gateway, each.server, each.tool)) and is_in_force(each, *tool, now)
        ],
        unknown=list(store.state.unknown_outcomes.values()),
        quarantined=list(store.state.quarantined.values()),
        damaged=store.recovery.damaged if store.recovery else [],
        recovered=store.recovery.settled if store.recovery else [],
        archive_problem=store.problem,
        free_bytes=free_bytes,
        disk_bytes=disk_bytes,
        control_groups=cgroup.is_available(),
        archive_loss=store.archive.loss,
        met_damage=bool(store.queries.fault),
        unarchived=unarchived,
        checkpoint_problem=store.archive.checkpoint_problem,
    )


def _server_status(gateway: Gateway, name: str, server: LockedServer) -> api.ServerStatus:
    launch = server.launch
    limits = msgspec.structs.asdict(launch.limits or ServerLimits()) if launch.command else {}
    if gateway.instance.same_account:  # there is no sandbox
        limits = {key: size for key, size in limits.items() if key == "output_mib_per_second"}
    reached, at = gateway.backends.limits_reached.get(name, (None, 0))
    return api.ServerStatus(
        name=name,
        account=launch.account.name if launch.account else None,
        grants=[tool.controls.grant for tool in server.tools.values()],
        connections=sum(each.server == name for each in gateway.connections),
        problem=gateway.backends.problems.get(name) or None,
        limits=limits,
        limit_reached=reached,
        limit_reached_at=timestamp(at) if reached else None,
    )


async def list_log(gateway: Gateway, _: Operator, request: api.ListLog) -> list[LogRow]:
    await gateway.store.maintain()
    rows = await anyio.to_thread.run_sync(gateway.store.queries.summaries, request.wanted)
    unknown = {each.id for each in gateway.store.state.unknown_outcomes.values()}
    for row in rows:
        row.needs_a_look = row.id in unknown
    return rows


async def find_entry(gateway: Gateway, _: Operator, request: api.FindEntry) -> Stored:
    await gateway.store.maintain()
    return await anyio.to_thread.run_sync(gateway.store.queries.find, request.prefix)


async def get_ends(gateway: Gateway, _: Operator, request: api.GetEnds) -> Ends:
    gateway.store.note_reader()
    gateway.policies.current()  # so that a new lock or trust policy is in the chain
    await gateway.store.maintain()
    return await anyio.to_thread.run_sync(gateway.store.queries.ends)


async def get_page(gateway: Gateway, _: Operator, request: api.GetPage) -> list[Stored]:
    gateway.store.note_reader()
    return await anyio.to_thread.run_sync(gateway.store.queries.page, request.after)


async def check_archive(gateway: Gateway, _: Operator, request: api.CheckArchive) -> Damage:
    await gateway.store.maintain()
    return await anyio.to_thread.run_sync(gateway.store.queries.check)


async def start_new_chain(gateway: Gateway, operator: Operator, _: api.StartNewChain) -> str | None:
    kept = await gateway.store.start_new_chain(operator.name)
    gateway.policies.on_change(gateway.policies.current())  # enters the lock and the trust policy
    await gateway.store.maintain()
    return str(kept) if kept else None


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
    summary = _summary(gateway, operator, outcome, f"{outcome} {pending.id[:8]}.")
    summary.related, summary.server, summary.tool = pending.id, view.server, view.tool
    pending.answering = True
    try:
        await _record(gateway, summary, {"shown": view.text, "event": signed.envelope()})
    finally:
        pending.answering = False
    gateway.approvals.settle(pending, signed)


async def approve_for(gateway: Gateway, operator: Operator, request: api.ApproveFor) -> str:
    server, tool, seconds = request.server, request.tool, request.seconds
    if (found := _tool(gateway, server, tool)) is None:
        raise Problem(f"{brief(server)} has no reviewed tool {brief(tool)}.", "Check the names.")
    locked, mapped = found
    if seconds and (grant := mapped.controls.grant) != "ask":
        raise Problem(
            f"The grant of {brief(tool)} is `{grant}`, so that would have no effect.",
            "A timed approval applies only to a tool whose grant is `ask`.",
        )
    if not 0 <= seconds <= _LONGEST_APPROVAL_SECONDS:
        raise Problem("A tool can be approved for up to 7 days.", "For longer, grant `allow`.")
    until = timestamp(gateway.clock.wall() + seconds * SECOND)
    approval = state.TimedApproval(server, tool, until, operator.name, reviewed_as(locked, mapped))
    did = f"approved the tool until {until[:19]}Z." if seconds else "ended the tool's approval."
    summary = _summary(gateway, operator, "standing", did)
    summary.server, summary.tool = server, tool
    mapping_id = mapped.mapping.mapping_id
    summary.sets = state.set_timed_approval(mapping_id, approval if seconds else None)
    await _record(gateway, summary, approval)
    return until


async def halt(gateway: Gateway, operator: Operator, request: api.HaltCalls) -> None:
    """It takes hold before it is recorded, so a full disk cannot keep calls going."""
    now = timestamp(gateway.clock.wall())
    gateway.store.halt(state.Halt(operator.name, now, request.reason[:400]))
    gateway.approvals.withdraw_all()  # DCMP2-057
    await gateway.store.maintain()
    if gateway.store.problem:
        raise Problem(
            f"Calls are halted, but the archive cannot be written: {gateway.store.problem}.",
            "Put that right before the gateway restarts.",
        )


async def resume(gateway: Gateway, operator: Operator, _: api.ResumeCalls) -> None:
    if not gateway.store.is_halted():
        raise Problem("The gateway is not halted.")
    summary = _summary(gateway, operator, "resumed", "lifted the halt.")
    summary.sets = state.set_halt(None)
    await _record(gateway, summary, {})
    try:
        gateway.store.halt_file.remove()
    except OSError as error:
        raise Problem(f"The halt file cannot be removed: {error}.", "Check its disk.") from None


async def acknowledge(
    gateway: Gateway, operator: Operator, request: api.AcknowledgeUnknown
) -> None:
    unknown = gateway.store.state.unknown_outcomes
    fingerprints = {each.id: fingerprint for fingerprint, each in unknown.items()}
    found = only_match(fingerprints, request.prefix, "unknown outcome", _SEE_STATUS)
    summary = _summary(gateway, operator, "acknowledged", f"looked into {found[:8]}.")
    summary.related, summary.sets = found, state.set_unknown_outcome(fingerprints[found], None)
    await _record(gateway, summary, unknown[fingerprints[found]])


async def end_quarantine(gateway: Gateway, operator: Operator, request: api.EndQuarantine) -> str:
    results = gateway.store.state.quarantined
    result = results[only_match(results, request.prefix, "quarantined result", _SEE_STATUS)]
    outcome = "released" if request.release else "dismissed"
    summary = _summary(gateway, operator, outcome, f"{outcome} the result of {result.id[:8]}.")
    summary.related, summary.sets = result.id, state.end_quarantine(result, release=request.release)
    await _record(gateway, summary, result)
    return result.id


HANDLERS: dict[type[Any], Callable[[Gateway, Operator, Any], Awaitable[object]]] = {
    api.GetStatus: status,
    api.ListLog: list_log,
    api.FindEntry: find_entry,
    api.GetEnds: get_ends,
    api.GetPage: get_page,
    api.CheckArchive: check_archive,
    api.StartNewChain: start_new_chain,
    api.ListPendingIds: pending_ids,
    api.ShowPending: show_pending,
    api.AnswerPending: answer_pending,
    api.ApproveFor: approve_for,
    api.HaltCalls: halt,
    api.ResumeCalls: resume,
    api.AcknowledgeUnknown: acknowledge,
    api.EndQuarantine: end_quarantine,
}
_BY_TAG = {kind.__struct_config__.tag: kind for kind in HANDLERS}


async def handle(gateway: Gateway, operator: Operator, tag: str, arguments: list[Any]) -> object:
    """Checks one request against the table, and returns its reply. Raises `Problem`."""
    try:
        request = msgspec.convert([tag, *arguments], _BY_TAG[tag])
    except (KeyError, msgspec.ValidationError):
        raise api.other_release() from None
    return await HANDLERS[type(request)](gateway, operator, request)


def _tool(gateway: Gateway, server: str, tool: str) -> tuple[LockedServer, Mapped] | None:
    locked = gateway.policies.current().lock.servers.get(server)
    mapped = locked.find(tool) if locked else None
    return (locked, mapped) if locked and mapped else None


def _summary(gateway: Gateway, operator: Operator, outcome: str, did: str) -> Summary:
    summary = control_summary(outcome, f"{operator.name} {did}", gateway.clock.wall())
    summary.by = operator.name
    return summary


async def _record(gateway: Gateway, summary: Summary, body: object) -> None:
    await gateway.store.record(Item(summary, msgspec.json.encode(body)))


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
    return api.PendingView(
        id=pending.id,
        server=asked.server,
        tool=tool,
        grant=asked.grant,
        why=asked.why,
        params=msgspec.Raw(verbatim(asked.params)),
        expires_at=timestamp(pending.deadline),
        text=f"{visible(title)}\n{body}",
        shown_at=now,
    )
