"""What the operator's commands can ask of the launcher. Each public method is one request."""

from typing import Any

import anyio.to_thread
import msgspec

from ecl_sidecar.claim.register import operator_uri
from ecl_sidecar.decision.approvals import Operation, Pending, signed_answer
from ecl_sidecar.ecl.canonical import Json, digest, verbatim
from ecl_sidecar.ecl.times import SECOND, timestamp
from ecl_sidecar.errors import Problem
from ecl_sidecar.evidence.archive import Item
from ecl_sidecar.evidence.queries import Ends, Filter, Stored
from ecl_sidecar.evidence.summary import HALT, QUARANTINED, RELEASED, STANDING, UNCERTAIN, control
from ecl_sidecar.gateway.shared import Gateway
from ecl_sidecar.text import brief, json_for_terminal, visible

MOST_STANDING_SECONDS = 7 * 86_400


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
            "standing": [each for each in standing if each["until"] > timestamp(now)],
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

    async def pending(self, known: list[str]) -> list[Json]:
        """The text of a request is left out if its id is among those `known`."""
        now = self._clock.wall()
        waiting = self._gateway.approvals.waiting(now)
        return [{"id": each.id} if each.id in known else _shown(each, now) for each in waiting]

    async def answer(self, prefix: str, operation: Operation, shown: str, shown_at: int) -> None:
        """`shown` is the digest of the text that the operator saw."""
        gateway, now = self._gateway, self._clock.wall()
        pending, policy = gateway.approvals.find(prefix, now), gateway.policies.current()
        text = _shown(pending, now)["text"]
        if shown != digest(text.encode())["value"]:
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
        locked = self._gateway.policies.current().lock.servers.get(server)
        mapped = (locked.tools | locked.methods).get(tool) if locked else None
        if mapped is None:
            raise Problem(
                f"{brief(server)} has no reviewed tool {brief(tool)}.", "Check the names."
            )
        if not 0 <= seconds <= MOST_STANDING_SECONDS:
            raise Problem("A tool can be approved for up to 7 days.", "For longer, grant `allow`.")
        until = timestamp(self._clock.wall() + seconds * SECOND)
        about = {"server": server, "tool": tool}
        standing = about | {"until": until, "by": self._operator}
        standing["definition"] = mapped.mapping["tool_definition_digest"]
        sets = {STANDING + mapped.mapping["mapping_id"]: standing if seconds else None}
        why = f"{self._operator} approved the tool until {until[:19]}Z."
        await self._record("standing", why, standing, sets=sets, **about)
        return until

    async def halt(self, reason: str) -> None:
        """It takes hold before it is recorded, so a full disk cannot keep calls going."""
        halt = {"by": self._operator, "at": timestamp(self._clock.wall()), "reason": reason[:400]}
        why = f"{self._operator} halted all calls. {reason[:400]}".strip()
        self._store.queue(self._item("halted", why, halt, sets={HALT: halt}))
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
    return {
        "id": pending.id,
        "server": about["server"],
        "tool": tool,
        "grant": about["grant"],
        "why": about["why"],
        "params": msgspec.Raw(verbatim(about["params"])),
        "expires_at": timestamp(pending.deadline),
        "text": f"{visible(title)}\n{json_for_terminal(verbatim(params), '    ')}",
        "shown_at": now,
    }
