"""Deciding recorded calls again, under the lock in force and under a draft of the claim."""

from collections.abc import Iterator
from typing import NamedTuple

from ecl_sidecar.admin.review.workflow import Review
from ecl_sidecar.claim.lock import Lock
from ecl_sidecar.claim.survey import Survey
from ecl_sidecar.control.client import Client
from ecl_sidecar.control.messages import GetPage
from ecl_sidecar.decision.restrictions import LOCAL, Restrictions
from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.messages import binding_of
from ecl_sidecar.ecl.timestamps import instant
from ecl_sidecar.errors import Problem
from ecl_sidecar.evidence.entries import History
from ecl_sidecar.evidence.queries import Filter, Stored
from ecl_sidecar.evidence.summary import LogRow
from ecl_sidecar.instance import Instance


class Outcome(NamedTuple):
    grant: str
    why: str


class Replay(NamedTuple):
    changes: list[Json]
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
        own = server.tools.items()
        seen = Survey(
            era=server.era,
            name=server.identity.name,
            version=server.identity.version,
            features=server.features,
            tools={
                tool: each.definition for tool, each in own if not (each.builtin and server.runs)
            },
        )
        review.seen[name] = server.launch, seen
    return review.before, review.proposal()


async def replay(client: Client, before: Lock, draft: Lock, wanted: Filter) -> Replay:
    old, new = Restrictions(before), Restrictions(draft)
    changes, replayed, skipped = [], 0, 0
    try:
        for summary, request in _requests(client, wanted):
            _, binding = (request and binding_of(request)) or ("", {})
            if request is None or binding["method"].startswith("tasks/"):
                skipped += 1
                continue
            replayed += 1
            was, will = [
                await _outcome(each, binding["mapping_id"], request) for each in (old, new)
            ]
            if was.grant != will.grant:
                about = {"id": summary.id, "at": summary.at, "server": summary.server}
                about["tool"] = binding["tool"]
                changes.append(about | {"now": was.grant, "draft": will.grant, "why": will.why})
    finally:
        old.close()
        new.close()
    return Replay(changes, replayed, skipped)


def _requests(client: Client, wanted: Filter) -> Iterator[tuple[LogRow, Json | None]]:
    page: dict[int, Stored] = {}
    for summary in client.summaries(wanted):
        if (position := summary.position) not in page:
            page = {each.position: each for each in client.request(GetPage(position - 1))}
        body = page[position].body() if position in page else None
        request = History.of(summary.id, body).signed("decision_request") if body else None
        yield summary, request.payload if request else None


async def _outcome(checks: Restrictions, mapping_id: str, request: Json) -> Outcome:
    """By the claim alone: halts, limits and approvals play no part."""
    if (entry := checks.entries.get(mapping_id)) is None:
        return Outcome("deny", "the tool is not mapped")
    arguments, at = request["action"]["parameters"], instant(request["issued_at"])
    if verdict := checks.forbidden(entry) or await checks.check(entry, arguments, LOCAL, at):
        return Outcome("deny" if verdict.outcome == "deny" else "ask", verdict.detail)
    grant = str(entry.mapped.controls.grant)
    return Outcome(grant, f"the grant is `{grant}`")
