"""Changes one setting of a reviewed server, and nothing else that awaits a review."""

from msgspec.structs import replace

from ecl_sidecar.admin.review.launch_plan import plan_launch
from ecl_sidecar.admin.review.validation import vet
from ecl_sidecar.admin.review.workflow import Review, require_server
from ecl_sidecar.claim.editor import disclose, open_paths
from ecl_sidecar.claim.lock import Lock, LockedServer, Mapped
from ecl_sidecar.claim.lock_builder import next_lock
from ecl_sidecar.claim.model import Grant
from ecl_sidecar.claim.parser import suggestion
from ecl_sidecar.clock import Clock
from ecl_sidecar.ecl.canonical import parse
from ecl_sidecar.errors import Problem
from ecl_sidecar.paths import invoking_user
from ecl_sidecar.text import brief
from ecl_sidecar.wire import mcp_headers

_WIDTH = {"deny": 0, "ask": 1, "allow": 2, None: -1}


class Amendment:
    """One server's settings, edited in the draft. The server is not run: its review stands."""

    def __init__(self, review: Review, name: str) -> None:
        self._review, self.name, self.draft = review, name, review.draft
        require_server(name, self.draft.claim.servers)
        self.declared = self.draft.claim.servers[name]
        if not review.before or review.before.claim.servers.get(name) != self.declared:
            raise Problem(
                f"The claim has edits to {name} that no review has signed.",
                f"Run `{review.instance.command('review', name)}` first, or undo them.",
            )
        self.before: Lock = review.before
        self.locked = self.before.servers[name]

    def grant_tool(self, tool: str, grant: Grant, unbounded: bool) -> None:
        offered = [each.mapping.tool for each in self.locked.all_mapped() if self._is_own(each)]
        if tool not in offered:
            raise Problem(
                f"{self.name} has no reviewed tool {brief(tool)}.", suggestion(tool, offered)
            )
        table = "methods" if tool in self.locked.methods else "tools"
        if unbounded:
            self.draft.drop_bounds(self.name, tool, table)
        self.draft.grant(self.name, tool, grant, table)

    def grant_server(self, grant: Grant) -> None:
        """A tool's own grant stays only where it is no wider, so that `deny` denies them all."""
        self.draft.set("servers", self.name, "grant", value=grant)
        for table, entries in ("tools", self.declared.tools), ("methods", self.declared.methods):
            for tool, own in entries.items():
                if _WIDTH[own.grant] > _WIDTH[grant]:
                    # A tool that was set to ask must not be widened with the server later.
                    self.draft.grant(self.name, tool, grant if own.grant == "ask" else None, table)

    def set_reach(self, **settings: object) -> None:
        """An empty value takes its key out of the claim."""
        if self.declared.url or self.declared.scopes:
            raise Problem(f"{self.name} is not a local server, so it has no folders or network.")
        for key, value in settings.items():
            if value:
                self.draft.set("servers", self.name, key, value=value)
            else:
                self.draft.drop("servers", self.name, key)
        disclose(self.draft, self.name)

    def proposal(self) -> Lock:
        instance, old, claim = self._review.instance, self.before, self.draft.claim
        server = claim.servers[self.name]
        opened = open_paths(server).keys() - open_paths(self.declared).keys()
        signed = replace(
            old.claim,
            servers=old.claim.servers | {self.name: server},
            disclosures=old.claim.disclosures | {path: claim.disclosures[path] for path in opened},
        )
        servers = old.servers | {self.name: self._relocked()}
        vet(servers[self.name])
        by, now = invoking_user(), Clock().wall()
        return next_lock(instance, old, signed, servers, old.services, old.rules, by, now)

    def _relocked(self) -> LockedServer:
        server, locked = self.draft.claim.servers[self.name], self.locked
        launch, was = locked.launch, self.declared
        keys = ("share", "projects", "network", "hosts")
        if any(getattr(server, key) != getattr(was, key) for key in keys):
            new = plan_launch(self._review.instance, self.name, server, launch)
            derived = ("roots", "private_hosts") if server.hosts != was.hosts else ("roots",)
            launch = replace(launch, **{key: getattr(new, key) for key in (*keys, *derived)})

        def regranted(method: str, name: str, mapped: Mapped) -> Mapped:
            over_http = server.url and locked.era == "modern"
            unusable = over_http and mcp_headers.flaw(parse(mapped.definition.encode()))
            keep = unusable or not self._is_own(mapped)
            return mapped if keep else replace(mapped, controls=server.controls(method, name))

        return replace(
            locked,
            launch=launch,
            tools={name: regranted("tools/call", name, e) for name, e in locked.tools.items()},
            methods={name: regranted(name, name, e) for name, e in locked.methods.items()},
        )

    def _is_own(self, mapped: Mapped) -> bool:
        """False for the tool that the gateway adds to a server with quarantined results."""
        return not mapped.builtin or bool(self.declared.scopes)
