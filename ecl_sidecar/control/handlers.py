"""What the launcher does for each request of the operator's API. `HANDLERS` is the whole API."""

import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

import anyio.to_thread
import msgspec

from ecl_sidecar.claim.launch import ServerLimits
from ecl_sidecar.claim.lock import LockedServer
from ecl_sidecar.control import approvals
from ecl_sidecar.control import messages as api
from ecl_sidecar.control.operator import SEE_STATUS, Operator, record_change, summary_of
from ecl_sidecar.control.second_operator import confirm_change, open_requests
from ecl_sidecar.ecl.timestamps import timestamp
from ecl_sidecar.errors import Problem
from ecl_sidecar.evidence import state
from ecl_sidecar.evidence.queries import Damage, Ends, Stored, only_match
from ecl_sidecar.evidence.summary import LogRow
from ecl_sidecar.gateway.context import Gateway
from ecl_sidecar.spawner import cgroup
from ecl_sidecar.telemetry.cursor import Cursor, read_cursor


async def status(gateway: Gateway, operator: Operator, _: api.GetStatus) -> api.Status:
    store, now, policy = gateway.store, gateway.clock.wall(), gateway.policies.current()
    await store.maintain()
    unarchived = await anyio.to_thread.run_sync(store.unarchived) if store.problem else []
    free_bytes, disk_bytes = store.space()
    cursor, requested = Cursor(), []
    with contextlib.suppress(Problem):  # an archive that cannot be read is reported as that
        if policy.lock.claim.telemetry:
            cursor = await anyio.to_thread.run_sync(read_cursor, store.queries)
        if policy.lock.claim.needs_second_operator:
            requested = list((await open_requests(gateway)).values())
    return api.Status(
        serving=operator.serving,
        lock_version=policy.lock.version,
        lock_problem=str(policy.problem) if policy.problem else None,
        halted=store.state.halt,
        servers=[_server_status(gateway, *each) for each in policy.lock.servers.items()],
        pending=len(gateway.approvals.waiting(now)),
        standing=[a for a in store.state.timed_approvals.values() if approvals.holds(gateway, a)],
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
        telemetry_problem=cursor.problem,
        telemetry_lost=cursor.lost,
        requested_changes=requested,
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


async def read_stderr(gateway: Gateway, _: Operator, request: api.ReadStderr) -> list[api.Stderr]:
    since, until = request.during or (0, None)
    found = []
    for log in [*gateway.backends.stderr.get(request.server, ())]:
        if (log.ended_at or since) >= since and (text := (await log.text(until)).rstrip()):
            end = timestamp(log.ended_at) if log.ended_at else None
            lines = text.split("\n")[-request.lines :]
            found.append(api.Stderr(timestamp(log.started_at), end, "\n".join(lines)))
    return found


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
    halted = gateway.store.state.halt
    await confirm_change(gateway, operator, api.ConfirmChange("halt", "lift the halt", halted))
    if gateway.store.state.halt != halted:
        raise Problem("The gateway has been halted again.", SEE_STATUS)
    summary = summary_of(gateway, operator, "resumed", "lifted the halt.")
    summary.sets = state.set_halt(None)
    await record_change(gateway, summary, {})
    try:
        gateway.store.halt_file.remove()
    except OSError as error:
        raise Problem(f"The halt file cannot be removed: {error}.", "Check its disk.") from None


async def acknowledge(
    gateway: Gateway, operator: Operator, request: api.AcknowledgeUnknown
) -> None:
    unknown = gateway.store.state.unknown_outcomes
    fingerprints = {each.id: fingerprint for fingerprint, each in unknown.items()}
    found = only_match(fingerprints, request.prefix, "unknown outcome", SEE_STATUS)
    summary = summary_of(gateway, operator, "acknowledged", f"looked into {found[:8]}.")
    summary.related, summary.sets = found, state.set_unknown_outcome(fingerprints[found], None)
    await record_change(gateway, summary, unknown[fingerprints[found]])


async def end_quarantine(gateway: Gateway, operator: Operator, request: api.EndQuarantine) -> str:
    results = gateway.store.state.quarantined
    result = results[only_match(results, request.prefix, "quarantined result", SEE_STATUS)]
    outcome = "released" if request.release else "dismissed"
    summary = summary_of(gateway, operator, outcome, f"{outcome} the result of {result.id[:8]}.")
    summary.related, summary.sets = result.id, state.end_quarantine(result, release=request.release)
    await record_change(gateway, summary, result)
    return result.id


HANDLERS: dict[type[Any], Callable[[Gateway, Operator, Any], Awaitable[object]]] = {
    api.GetStatus: status,
    api.ListLog: list_log,
    api.FindEntry: find_entry,
    api.ReadStderr: read_stderr,
    api.GetEnds: get_ends,
    api.GetPage: get_page,
    api.CheckArchive: check_archive,
    api.StartNewChain: start_new_chain,
    api.ListPendingIds: approvals.pending_ids,
    api.ShowPending: approvals.show_pending,
    api.AnswerPending: approvals.answer_pending,
    api.ApproveAndRemember: approvals.approve_and_remember,
    api.ListRemembered: approvals.list_remembered,
    api.ForgetAnswers: approvals.forget,
    api.ApproveFor: approvals.approve_for,
    api.ApproveServerFor: approvals.approve_server_for,
    api.ConfirmChange: confirm_change,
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
