"""What the operator's commands can ask of the launcher. Each public method is one request."""

from typing import Any

import anyio.to_thread
import msgspec

from ecl_sidecar.claim.lock import LockedServer, Mapped
from ecl_sidecar.claim.register import operator_uri
from ecl_sidecar.decision.approvals import Operation, Pending, reviewed_as, signed_answer
from ecl_sidecar.ecl.canonical import Json, digest, verbatim
from ecl_sidecar.ecl.strict_json import count_values
from ecl_sidecar.ecl.timestamps import SECOND, timestamp
from ecl_sidecar.errors import Problem
from ecl_sidecar.evidence.archive import Item
from ecl_sidecar.evidence.queries import Ends, Filter, Stored
from ecl_sidecar.evidence.summary import HALT, QUARANTINED, RELEASED, STANDING, UNCERTAIN, control
from ecl_sidecar.gateway.context import Gateway
from ecl_sidecar.gateway.pipeline.authorize import in_force
from ecl_sidecar.text import brief, json_for_terminal, visible

MOST_STANDING_SECONDS = 7 * 86_400
_MOST_LINES = 10_000
"""Past this the values share one line, since deep indents would multiply their size."""


class Desk:
    """For one connection, whose other end the kernel says is `operator`."""

    def __init__(self, gateway: Gateway, operator: str, serving: bool) -> None:
        self._gateway, self._operator, self._serving = gateway, operator, serving
        self._store, self._clock = gateway.store, gateway.clock

    async def status(self) -> Json:
        gateway, store, now = self._gateway, self._store, self._clock.wall()
        policy = gateway.policies.current()
        await store.maintain()
        free, size = store.space()
        standing = self._state(STANDING).values()
        return {
            "serving": self._serving,
            "lock_version": policy.lock.version,
            "lock_problem": policy.problem and str(policy.problem),
            "halted": store.state.get(HALT),
            "servers": [
                {
                    "name": name,
                    "account": server.launch.account and server.launch.account.name,
                    "grants": [tool.controls.grant for tool in server.tools.values()],
                    "connections": sum(each.server == name for each in gateway.sessions),
                    "problem": gateway.server_news.get(name) or None,
                }
                for name, server in policy.lock.servers.items()
            ],
            "pending": len(gateway.approvals.waiting(now)),
            "standing": [
                each
                for each in standing
                if (tool := self._tool(each["server"], each["tool"])) and in_force(each, *tool, now)
            ],
            "unknown": list(self._state(UNCERTAIN).values()),
            "quarantined": list(self._state(QUARANTINED).values()),
            "damaged": store.recovery.damaged if store.recovery else [],
            "recovered": store.recovery.settled if store.recovery else [],
            "archive_problem": store.trouble,
            "free_bytes": free,
            "disk_bytes": size,
        }

    async def log(self, wanted: Json) -> list[Json]:
        await self._store.maintain()
        query = msgspec.convert(wanted, Filter)
        rows = await anyio.to_thread.run_sync(self._store.queries.summaries, query)
        unseen = {each["id"] for each in self._state(UNCERTAIN).values()}
        return [row | {"needs_a_look": True} if row["id"] in unseen else row for row in rows]

    async def find(self, prefix: str) -> Stored:
        await self._store.maintain()
        return await anyio.to_thread.run_sync(self._store.queries.find, prefix)

    async def ends(self) -> Ends:
        self._gateway.pruner.make_way()
        self._gateway.policies.current()
        await self._store.maintain()
        return await anyio.to_thread.run_sync(self._store.queries.ends)

    async def page(self, after: int) -> list[Stored]:
        self._gateway.pruner.make_way()
        return await anyio.to_thread.run_sync(self._store.queries.page, after)

    async def waiting(self) -> list[str]:
        return [each.id for each in self._gateway.approvals.waiting(self._clock.wall())]

    async def pending(self, wanted: list[str]) -> list[Json]:
        """The requests with these ids, or else all. A long one takes seconds to lay out."""
        now = self._clock.wall()
        return [
            await anyio.to_thread.run_sync(_shown, each, now)
            for each in self._gateway.approvals.waiting(now)
            if each.id in wanted or not wanted
        ]

    async def answer(self, prefix: str, operation: Operation, shown: str, shown_at: int) -> None:
        """`shown` is the digest of the text that the operator saw."""
        gateway = self._gateway
        found = gateway.approvals.find(prefix, self._clock.wall())
        text = (await anyio.to_thread.run_sync(_shown, found, shown_at))["text"]
        now = self._clock.wall()
        pending, policy = gateway.approvals.find(found.id, now), gateway.policies.current()
        if pending is not found or shown != digest(text.encode())["value"]:
            raise Problem("That is not the request that was shown.", "Look at it again.")
        signed = signed_answer(
            policy.approver,
            pending,
            operation,
            operator=operator_uri(gateway.instance, self._operator),
            authority={"uri": policy.point.policy["id"], "digest": policy.point.policy["digest"]},
            shown=text,
            shown_at=shown_at,
            at=now,
            expires_at=now + policy.limits.approval_seconds * SECOND,
        )
        about = {"server": pending.about["server"], "tool": pending.about["mapping"]["tool"]}
        outcome = "approved" if operation == "approve" else "rejected"
        body = {"shown": text, "event": signed.envelope()}
        pending.answering = True
        try:
            why = f"{self._operator} {outcome} {pending.id[:8]}."
            await self._record(outcome, why, body, related=pending.id, **about)
        finally:
            pending.answering = False
        gateway.approvals.settle(pending, signed)

    async def stand(self, server: str, tool: str, seconds: int) -> str:
        """Approves a tool for a time, and returns its end. No time at all ends one now."""
        if (found := self._tool(server, tool)) is None:
            raise Problem(
                f"{brief(server)} has no reviewed tool {brief(tool)}.", "Check the names."
            )
        locked, mapped = found
        if seconds and (grant := mapped.controls.grant) != "ask":
            raise Problem(
                f"The grant of {brief(tool)} is `{grant}`, so that would have no effect.",
                "An approval for a time stands in only for the grant `ask`.",
            )
        if not 0 <= seconds <= MOST_STANDING_SECONDS:
            raise Problem("A tool can be approved for up to 7 days.", "For longer, grant `allow`.")
        until = timestamp(self._clock.wall() + seconds * SECOND)
        about = {"server": server, "tool": tool}
        standing = about | {"until": until, "by": self._operator}
        standing["reviewed_as"] = reviewed_as(locked, mapped)
        sets = {STANDING + mapped.mapping.mapping_id: standing if seconds else None}
        did = f"approved the tool until {until[:19]}Z" if seconds else "ended the tool's approval"
        await self._record("standing", f"{self._operator} {did}.", standing, sets=sets, **about)
        return until

    async def halt(self, reason: str) -> None:
        """It takes hold before it is recorded, so a full disk cannot keep calls going."""
        halt = {"by": self._operator, "at": timestamp(self._clock.wall()), "reason": reason[:400]}
        why = f"{self._operator} halted all calls. {reason[:400]}".strip()
        self._store.queue(self._item("halted", why, halt, sets={HALT: halt}))
        self._gateway.approvals.withdraw_all()  # DCMP2-057
        await self._store.maintain()
        if self._store.trouble:
            raise Problem(
                f"Calls are halted, but that is not yet on disk: {self._store.trouble}.",
                "Make room before the gateway restarts.",
            )

    async def resume(self) -> None:
        if HALT not in self._store.state:
            raise Problem("The gateway is not halted.")
        await self._record("resumed", f"{self._operator} lifted the halt.", {}, sets={HALT: None})

    async def acknowledge(self, prefix: str) -> None:
        """A person has looked into an unknown outcome."""
        name, about = self._one(UNCERTAIN, prefix, "unknown outcome")
        why = f"{self._operator} looked into {about['id'][:8]}."
        await self._record("acknowledged", why, about, related=about["id"], sets={name: None})

    async def let_out(self, prefix: str, release: bool) -> str:
        """Releases a quarantined result to the agent, or dismisses it. Returns its id."""
        name, about = self._one(QUARANTINED, prefix, "quarantined result")
        sets = {name: None, RELEASED + about["id"]: about if release else None}
        outcome = "released" if release else "dismissed"
        why = f"{self._operator} {outcome} the result of {about['id'][:8]}."
        await self._record(outcome, why, about, related=about["id"], sets=sets)
        return str(about["id"])

    def _tool(self, server: str, tool: str) -> tuple[LockedServer, Mapped] | None:
        locked = self._gateway.policies.current().lock.servers.get(server)
        mapped = locked.find(tool) if locked else None
        return (locked, mapped) if locked and mapped else None

    def _state(self, kind: str) -> dict[str, Json]:
        return {name: value for name, value in self._store.state.items() if name.startswith(kind)}

    def _one(self, kind: str, prefix: str, what: str) -> tuple[str, Json]:
        found = [each for each in self._state(kind).items() if each[1]["id"].startswith(prefix)]
        if len(found) != 1 or not prefix:
            count = "More than one" if found else "No"
            raise Problem(f"{count} {what} has the id {brief(prefix)}.", "`status` lists them.")
        return found[0]

    def _item(self, outcome: str, why: str, body: Json, **more: Any) -> Item:
        line = control(outcome, why, self._clock.wall(), by=self._operator, **more)
        return Item(line, verbatim(body))

    async def _record(self, outcome: str, why: str, body: Json, **more: Any) -> None:
        await self._store.record(self._item(outcome, why, body, **more))


def _shown(pending: Pending, now: int) -> Json:
    """`text` is what a terminal shows, and what the signed answer binds by digest."""
    about, tool = pending.about, pending.about["mapping"]["tool"]
    params = about["params"]
    if about["method"] == "tools/call" and params.keys() <= {"name", "arguments"}:
        params = params.get("arguments", {})
    method = "" if about["method"] in ("tools/call", tool) else f" ({about['method']})"
    title = f"{pending.id[:8]}  {about['server']}: {tool}{method}, because {about['why']}"
    data, indent = verbatim(params), "    "
    few = count_values(data) <= _MOST_LINES
    body = json_for_terminal(data, indent) if few else indent + visible(data.decode())
    return {
        "id": pending.id,
        "server": about["server"],
        "tool": tool,
        "grant": about["grant"],
        "why": about["why"],
        "params": msgspec.Raw(verbatim(about["params"])),
        "expires_at": timestamp(pending.deadline),
        "text": f"{visible(title)}\n{body}",
        "shown_at": now,
    }
