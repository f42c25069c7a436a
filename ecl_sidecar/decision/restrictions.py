"""The checks that read what the agent supplied. They can only make a grant stricter."""

from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from ecl_sidecar.claim import adaptation
from ecl_sidecar.claim.lock import Lock, LockedServer, Mapped
from ecl_sidecar.claim.register import ARGUMENTS, RULES
from ecl_sidecar.decision.bounds import out_of_bounds, paths_to_resolve, values_to_resolve
from ecl_sidecar.decision.numbers import readings
from ecl_sidecar.decision.schemas import SchemaChecker
from ecl_sidecar.decision.verdict import POLICY, SCHEMA_INVALID, Verdict, deny
from ecl_sidecar.ecl.canonical import Json, OverLimit, parse, verbatim
from ecl_sidecar.wire import rpc

LOCAL = "local"
"""The desktop that rules see when the decision point is embedded."""

LinkedPaths = Callable[[list[tuple[str, str]]], Awaitable[set[str] | None]]
"""Of paths and their folders, the paths that a link leads out, as the server sees its files."""


class Checks(NamedTuple):
    """What calls to one tool are checked against. A mapped method has no schema."""

    server: LockedServer
    mapped: Mapped
    schema: bytes | None
    declared: frozenset[str]
    """The names of the arguments in its schema."""


class Restrictions:
    """The schemas, bounds and Cedar rules of one lock."""

    def __init__(self, lock: Lock) -> None:
        self.entries = {
            mapped.mapping.mapping_id: _checks_of(server, mapped)
            for server in lock.servers.values()
            for mapped in server.all_mapped()
        }
        self.checkers: defaultdict[str, SchemaChecker] = defaultdict(SchemaChecker)
        self._claim, self._rules = lock.claim, None
        if lock.rules:
            from ecl_sidecar.decision.cedar.evaluator import Rules

            self._rules = Rules(lock.rules)

    async def check(
        self,
        entry: Checks,
        arguments: Json,
        desktop: str,
        at: int,
        links: LinkedPaths | None = None,
    ) -> Verdict | None:
        """`arguments` are as they cross the gateway. A denial outranks a challenge."""
        paths = paths_to_resolve(entry.mapped.controls, arguments) if links else []
        if links and entry.server.launch.folders():
            paths += values_to_resolve(entry.mapped.controls, arguments)
        if (linked := await links(paths) if links and paths else set()) is None:
            return Verdict(
                "deny", POLICY, "the paths in its bounds could not be resolved", ARGUMENTS
            )
        try:
            as_read = readings(arguments, adaptation.positions(entry.mapped))
        except OverLimit as error:
            return Verdict("deny", SCHEMA_INVALID, str(error), ARGUMENTS)
        challenge = None
        for reading in as_read:
            if (verdict := await self._check(entry, reading, desktop, at, linked)) is None:
                continue
            if verdict.outcome == "deny":
                return verdict
            earlier = challenge or verdict
            unlisted = tuple(dict.fromkeys(earlier.unlisted + verdict.unlisted))
            first = verdict if verdict.restricted_by is RULES else earlier
            challenge = first._replace(unlisted=unlisted)
        return challenge

    async def _check(
        self, entry: Checks, arguments: Json, desktop: str, at: int, linked: set[str]
    ) -> Verdict | None:
        server, tool = entry.server.launch.name, entry.mapped.mapping.tool
        if why := await self._schema_mismatch(entry, arguments):
            return Verdict("deny", SCHEMA_INVALID, why, ARGUMENTS)
        bounded = out_of_bounds(entry.mapped.controls, arguments, entry.declared, linked)
        if self._rules and not (bounded and bounded.outcome == "deny"):
            ruled = await self._rules.check(desktop, server, tool, arguments, entry.declared, at)
            if ruled:  # it outranks a bound's `ask`, which an earlier answer could meet
                unlisted = bounded.unlisted if bounded else ()
                return ruled._replace(restricted_by=RULES, unlisted=unlisted)
        return bounded and bounded._replace(restricted_by=ARGUMENTS)

    async def _schema_mismatch(self, entry: Checks, arguments: Json) -> str | None:
        """`check_schema = false` waives the schema only as far as no bound or rule rests on it.

        A rule on `force == true` would miss `"yes"`, and an undeclared argument could be another
        name for a bounded one. So both of those stay checked.
        """
        if not entry.schema:
            return None
        mismatch = self.checkers[entry.server.launch.name].argument_mismatch
        is_waived = entry.mapped.controls.check_schema is False
        guarded = self._guarded(entry, arguments) if is_waived else None
        if guarded is not None and not guarded:
            return None
        why = await mismatch(entry.schema, verbatim(arguments))
        if why is None or guarded is None:
            return why
        waived, schema = entry.declared - guarded, parse(entry.schema)
        if isinstance(required := rpc.member(schema, "required"), list):
            schema["required"] = [n for n in required if not (isinstance(n, str) and n in waived)]
        rest = {name: value for name, value in arguments.items() if name not in waived}
        return await mismatch(verbatim(schema), verbatim(rest))

    def _guarded(self, entry: Checks, arguments: Json) -> set[str] | None:
        """The arguments that the policy looks at. None stands for all of them."""
        controls, server = entry.mapped.controls, entry.server.launch.name
        named: set[str] | None = set()
        if self._rules:
            named = self._rules.arguments_named(server, entry.mapped.mapping.tool)
        if named is None:
            return None
        # A rule for every tool may name an argument that this one knows nothing of.
        ruled = {n for n in named if n in arguments or verbatim(n) in (entry.schema or b"")}
        bounded = {argument for _, argument, _ in controls.bounds()}
        return ruled.union(bounded, filter(None, [controls.target_argument]))

    def forbidden(self, entry: Checks) -> Verdict | None:
        """What the lock denies whatever the arguments."""
        controls = entry.mapped.controls
        if controls.grant == "deny":
            return deny(POLICY, "the grant is `deny`")
        confirms = self._claim.servers[entry.server.launch.name].require_read_back
        if confirms and entry.schema and not (controls.read_only or controls.read_back):
            return deny(POLICY, "`require_read_back` is set, and the tool has no `read_back`")
        return None

    def retire(self) -> None:
        if self._rules:
            self._rules.retire()

    def close(self) -> None:
        for checker in self.checkers.values():
            checker.close()
        if self._rules:
            self._rules.close()


def _checks_of(server: LockedServer, mapped: Mapped) -> Checks:
    if not server.is_tool(mapped):
        return Checks(server, mapped, None, frozenset())
    schema = parse(mapped.as_listed.encode()).get("inputSchema", {})
    members = rpc.member(schema, "properties")
    declared = frozenset(members if isinstance(members, dict) else ())
    return Checks(server, mapped, verbatim(schema), declared)
