"""The two-person rule: a change that loosens a control passes when a second operator asks too.

Requests are read back from the chain, so they outlive a restart and need no state of their own.
"""

import anyio.to_thread
from msgspec import UNSET

from ecl_sidecar.claim.register import operator_uri
from ecl_sidecar.control import messages as api
from ecl_sidecar.control.operator import Operator, record_change, summary_of
from ecl_sidecar.decision.verdict import POLICY
from ecl_sidecar.ecl.builders import event_record
from ecl_sidecar.ecl.extensions import CONTROL_CHANGE
from ecl_sidecar.ecl.models.common import Digest, Principal, Reason, Resource, Workflow
from ecl_sidecar.ecl.models.ebmp import Intervention
from ecl_sidecar.ecl.models.extensions import ControlChange
from ecl_sidecar.ecl.timestamps import SECOND, timestamp
from ecl_sidecar.errors import Problem
from ecl_sidecar.evidence.chain import CHANGE_APPROVED
from ecl_sidecar.evidence.queries import Filter
from ecl_sidecar.evidence.summary import LogRow
from ecl_sidecar.gateway.context import Gateway

_REQUESTED = "change-requested"
_WAIT = 86_400 * SECOND


async def open_requests(gateway: Gateway) -> dict[str | None, LogRow]:
    """Those of the last day that nobody has approved, by the digest of their change."""
    since = timestamp(gateway.clock.wall() - _WAIT)

    def read() -> list[LogRow]:
        wanted = (
            Filter(outcome=each, since=since, last=1000) for each in (_REQUESTED, CHANGE_APPROVED)
        )
        return [row for each in wanted for row in gateway.store.queries.summaries(each)]

    rows = sorted(await anyio.to_thread.run_sync(read), key=lambda row: row.position)
    latest = {row.related: row for row in rows}
    return {digest: row for digest, row in latest.items() if row.outcome == _REQUESTED}


async def confirm_change(gateway: Gateway, operator: Operator, change: api.ConfirmChange) -> int:
    """Raises `Problem` unless the change may be made. Returns the time from which it holds."""
    policy = gateway.policies.current()
    if problem := policy.problem:  # so nobody can tell whether the claim asks for two
        raise Problem(f"No control can be loosened for now. {problem.cause}", problem.fix)
    if not policy.lock.claim.needs_second_operator:
        return gateway.clock.wall()
    if operator.name == "root":
        cause = "This needs two operators, and root is not a person."
        raise Problem(cause, "Run it with sudo from your own account.")
    digest = Digest.of_json([change.control, change.content, change.seconds])
    asked = (await open_requests(gateway)).get(digest.value)
    if asked is None:
        summary = summary_of(gateway, operator, _REQUESTED, f"asks to {change.what}.")
        summary.related = digest.value
        await record_change(gateway, summary, {"change": change})
    if asked is None or asked.by in (None, operator.name):
        raise Problem(
            f"It takes a second operator to {change.what}. Your request is recorded.",
            "Another operator must run the same command within a day.",
        )
    policy, now = gateway.policies.current(), gateway.clock.wall()
    summary = summary_of(
        gateway, operator, CHANGE_APPROVED, f"agreed with {asked.by} to {change.what}."
    )
    summary.related = digest.value
    name = f"{gateway.instance.urn}:change:{asked.id}"
    approver = operator_uri(gateway.instance, operator.name)
    until = timestamp(now + change.seconds * SECOND) if change.seconds else UNSET
    record = ControlChange(
        control=f"{gateway.instance.urn}:{change.control}",
        change="auto_approve" if change.seconds else "modify",
        change_digest=digest,
        requested_by=operator_uri(gateway.instance, str(asked.by)),
        approved_by=[approver],
        effective_at=timestamp(now),
        expires_at=until,
    )
    body = Intervention(
        intervention_id=f"{name}:intervention",
        actor=Principal(id=approver, type="ecl.principal.human.v1"),
        operation="approve",
        target_id=name,
        authority=Resource(uri=policy.point.policy.id, digest=policy.point.policy.digest),
        issued_at=timestamp(now),
        expires_at=until or timestamp(now + _WAIT),
        reason=Reason(code=POLICY),
    )
    workflow = Workflow(name, name, attempt=1, sequence=1, causal_predecessors=[])
    extensions = [CONTROL_CHANGE.entry(record)]  # EBMP2-064
    signed = event_record(
        policy.approver, f"{name}:approve", workflow, "human_intervention", body, now, extensions
    )
    await record_change(gateway, summary, {"change": change, "event": signed.envelope()})
    return now
