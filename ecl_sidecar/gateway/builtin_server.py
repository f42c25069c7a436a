"""The gateway's own read-only tools. They answer for the connection that calls them."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import anyio
import anyio.to_thread
import msgspec
import orjson

from ecl_sidecar.claim.builtin_tools import FETCH_TOOL
from ecl_sidecar.decision.policy import Policy
from ecl_sidecar.ecl.canonical import Json, content, parse, verbatim
from ecl_sidecar.errors import Problem
from ecl_sidecar.evidence.entries import History
from ecl_sidecar.evidence.queries import Filter
from ecl_sidecar.evidence.summary import Summary, read_summary
from ecl_sidecar.gateway.budgets import rate_limits
from ecl_sidecar.gateway.context import ConnectionState, Gateway
from ecl_sidecar.output.stage import tool_result
from ecl_sidecar.upstream.session import Reply
from ecl_sidecar.upstream.transport import LastCheck
from ecl_sidecar.wire import rpc

_QUERY_SECONDS = 2
_ROWS_SEARCHED = 10_000
# Not `why`, which names rules, nor `by`, which names people.
_SHOWN = ("id", "at", "server", "method", "tool", "outcome", "code", "ms", "read_back")

T = TypeVar("T")


class BuiltinServer:
    """Stands where a server would, for one call that the pipeline has admitted."""

    def __init__(self, gateway: Gateway, connection: ConnectionState, policy: Policy) -> None:
        self._gateway, self._connection, self._policy = gateway, connection, policy
        self._store = gateway.store
        self._tools: dict[str, Callable[..., Awaitable[Json]]] = {
            FETCH_TOOL: self._fetch_released,
            "session_get": self._session_get,
            "exchange_get": self._exchange_get,
            "evidence_query": self._evidence_query,
            "budget_get": self._budget_get,
        }

    def is_ready(self) -> bool:
        return True

    async def ready(self) -> None:
        """There is no transport to wait for."""

    def abandon(self, reply: Reply, reason: str) -> None:
        """`forward` returns only with the answer."""

    async def forward(self, call: Json, line: bytes, check: LastCheck, may_ask: bool) -> Reply:
        check()
        name = call["params"]["name"]
        arguments = orjson.loads(content(call["params"].get("arguments", {})).canonical)
        result = tool_result("The gateway's archive took too long to answer.", failed=True)
        try:
            with anyio.move_on_after(_QUERY_SECONDS):
                result = await self._tools[name](**arguments)
        except Problem as problem:
            result = tool_result(problem.cause, failed=True)
        reply = Reply(call["id"])
        # What was stored earlier may hold a value that has since been made a secret.
        masked = self._gateway.known_secrets.latest.message(rpc.result(rpc.id_of(call), result))
        reply.masked, reply.withheld = masked.note, masked.withheld
        reply.settle(masked.message)
        return reply

    async def _from_archive(self, query: Callable[[], T]) -> T:
        """Neither step can be interrupted, so at the time limit they are left to finish alone."""
        await asyncio.shield(self._store.maintain())
        return await anyio.to_thread.run_sync(query, abandon_on_cancel=True)

    async def _session_get(self) -> Json:
        connection = self._connection
        return _structured(
            {
                "connection": connection.id,
                "since": connection.since,
                "account": self._gateway.instance.agent.name,
                "calls": connection.calls,
                "halted": self._store.state.halt is not None,
                "lock_version": self._policy.lock.version,
                "servers": list(self._policy.lock.servers),
            }
        )

    async def _exchange_get(self, id: str) -> Json:
        stored = await self._from_archive(lambda: self._store.queries.find(id))
        if (summary := read_summary(stored.summary)).kind != "call":
            raise Problem("That id is not a call's.")
        return _structured(_metadata(summary))

    async def _evidence_query(self, limit: int = 20, **wanted: Any) -> Json:
        queries = self._store.queries

        def search() -> Sequence[Summary]:
            length = rpc.member(queries.head(), "head", "length") or 0
            after = max(0, length - _ROWS_SEARCHED)
            return queries.summaries(Filter(kind="call", last=limit, after=after, **wanted))

        return _structured({"calls": [_metadata(row) for row in await self._from_archive(search)]})

    async def _budget_get(self) -> Json:
        policy, now = self._policy, self._gateway.clock.monotonic()
        limiter = self._gateway.budgets.rates
        limits: dict[str, int] = {}
        for name, server in policy.lock.servers.items():
            for tool in ("", *server.tools, *server.methods):
                limits |= rate_limits(policy, name, tool)
        rates = [
            {"of": name, "per_minute": limit, "left": limiter.left(name, limit, now)}
            for name, limit in limits.items()
        ]
        cap = policy.limits.calls_per_connection
        left = cap and max(0, cap - self._connection.calls)
        return _structured({"rates": rates, "calls_left_on_this_connection": left})

    async def _fetch_released(self, quarantine_id: str) -> Json:
        released = self._store.state.released.get(quarantine_id)
        if released is None or released.server != self._connection.server:
            raise Problem("The user has not released a result of this server under that id.")
        stored = await self._from_archive(lambda: self._store.queries.find(quarantine_id))
        body = stored.body()
        note = History.of(quarantine_id, body).note if body else None
        if note is None or note.quarantined is None:
            raise Problem("That result is no longer kept.")
        response = parse(note.quarantined.encode())
        result: Json = response.get("result", {})
        if note.method == "tools/call" and result.get("resultType", "complete") == "complete":
            return result
        return tool_result(verbatim(result or response["error"]).decode(), "error" in response)


def _structured(data: Json) -> Json:
    return tool_result(verbatim(data).decode(), failed=False) | {"structuredContent": data}


def _metadata(summary: Summary) -> Json:
    members = msgspec.to_builtins(summary)
    return {name: members[name] for name in _SHOWN if name in members}
