"""Decides recorded calls again, under the lock in force and under a draft of the claim."""

from collections.abc import Iterator

import msgspec

from ecl_sidecar.admin.review.workflow import Review
from ecl_sidecar.claim.lock import Lock
from ecl_sidecar.claim.survey import Survey
from ecl_sidecar.control.client import Client
from ecl_sidecar.control.messages import GetPage
from ecl_sidecar.decision.restrictions import LOCAL, Restrictions
from ecl_sidecar.ecl.extensions import binding_of
from ecl_sidecar.ecl.models.dcmp import DecisionRequest
from ecl_sidecar.errors import Problem
from ecl_sidecar.evidence.entries import History
from ecl_sidecar.evidence.queries import Filter, Stored
from ecl_sidecar.evidence.summary import LogRow
from ecl_sidecar.instance import Instance


class Change(msgspec.Struct):
    """A recorded call that the draft would decide differently."""

    id: str
    at: str
    server: str | None
    tool: str
    now: str
    draft: str
    why: str


class Replay(msgspec.Struct):
    changes: list[Change]
    replayed: int
    skipped: int
    """Pruned, refused before any decision, or about a task."""


def both_locks(instance: Instance) -> tuple[Lock, Lock]:
    """The one in force and the draft's. No server runs: the tools are those last reviewed."""
    instance.require_owner("read the draft claim")
    review = Review(instance)
    if review.before is None:
        raise Problem("No lock is in force.", f"Run `{instance.command('review')}`.")
    for name, server in review.before.servers.items():
        tools = {
            k: e.definition for k, e in server.tools.items() if not (e.builtin and server.runs)
        }
        it = server.identity
        seen = Survey(
            era=server.era, name=it.name, version=it.version, features=server.features, tools=tools
        )
        review.seen[name] = server.launch, seen
    return review.before, review.proposal()


async def replay(client: Client, before: Lock, draft: Lock, wanted: Filter) -> Replay:
    old, new = Restrictions(before), Restrictions(draft)
    changes, replayed, skipped = [], 0, 0
    try:
        for row, request in _requests(client, wanted):
            call = request and binding_of(request)
            if not (request and call) or call.method.startswith("tasks/"):
                skipped += 1
                continue
            replayed += 1
            (now, _), (then, why) = [await _grant(e, call.mapping_id, request) for e in (old, new)]
            if now != then:
                changes.append(Change(row.id, row.at, row.server, call.tool, now, then, why))
    finally:
        old.close()
        new.close()
    return Replay(changes, replayed, skipped)


def _requests(client: Client, wanted: Filter) -> Iterator[tuple[LogRow, DecisionRequest | None]]:
    page: dict[int, Stored] = {}
    for summary in client.summaries(wanted):
        if (position := summary.position) not in page:
            page = {each.position: each for each in client.request(GetPage(position - 1))}
        body = page[position].body() if position in page else None
        request = History.of(summary.id, body).signed("decision_request") if body else None
        typed = request.of_type(DecisionRequest) if request else None
        yield summary, typed.payload if typed else None


async def _grant(
    checks: Restrictions, mapping_id: str, request: DecisionRequest
) -> tuple[str, str]:
    """The grant that applies and why, by the claim alone: not by halts, limits or approvals."""
    if (entry := checks.entries.get(mapping_id)) is None:
        return "deny", "the tool is not mapped"
    arguments, at = request.action.parameters or {}, request.time
    if verdict := checks.forbidden(entry) or await checks.check(entry, arguments, LOCAL, at):
        return "deny" if verdict.outcome == "deny" else "ask", verdict.detail
    return str(grant := entry.mapped.controls.grant), f"the grant is `{grant}`"
