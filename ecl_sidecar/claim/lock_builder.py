"""Builds a lock from a claim and what its servers were seen to offer."""

from msgspec.structs import replace

from ecl_sidecar.claim.builtin_tools import FETCH, FETCH_TOOL, OPERATOR_TOOLS
from ecl_sidecar.claim.lock import UNPINNED, Launch, Lock, LockedServer, Mapped
from ecl_sidecar.claim.model import Claim, Server, Tool
from ecl_sidecar.claim.parser import suggestion
from ecl_sidecar.claim.register import mapping, register, server_uri
from ecl_sidecar.claim.survey import Survey
from ecl_sidecar.ecl.canonical import canonical, parse
from ecl_sidecar.ecl.models import record
from ecl_sidecar.ecl.timestamps import timestamp
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Instance
from ecl_sidecar.text import brief
from ecl_sidecar.wire import mcp_headers

METHODS_OF_FEATURE = {
    "resources": "resources/read",
    "prompts": "prompts/get",
    "completions": "completion/complete",
}


def builtin_survey(server: Server) -> Survey:
    definitions = [OPERATOR_TOOLS[scope] for scope in server.scopes]
    tools = {each["name"]: canonical(each).decode() for each in definitions}
    return Survey(era="modern", name="ecl-sidecar", version="1", tools=tools)


def lock_server(
    server: Server, launch: Launch, seen: Survey, before: LockedServer | None = None
) -> LockedServer:
    version = seen.version if server.pin_version else UNPINNED
    identity = record.Server(server_uri(launch.name), seen.name, version)

    def mapped(kind: str, name: str, definition: str, controls: Tool, builtin: bool) -> Mapped:
        declared = mapping(identity, kind, name, definition.encode(), controls)
        return Mapped(definition, declared, controls, builtin)

    def controls_of(name: str, definition: str) -> Tool:
        """MCP has an HTTP client leave out a tool whose `x-mcp-header` is invalid."""
        controls = server.controls("tools/call", name)
        invalid = (
            server.url and seen.era == "modern" and mcp_headers.flaw(parse(definition.encode()))
        )
        return replace(controls, grant="deny") if invalid else controls

    def tool(name: str, definition: str) -> Mapped:
        """A new order alone is no change, so the reviewed one stays."""
        known = before.tools.get(name) if before else None
        kept = known.listed if known and known.definition == definition else None
        listed = kept or seen.listed.get(name, definition)
        new = mapped("tool", name, definition, controls_of(name, definition), bool(server.scopes))
        new = replace(new, late=True) if name in seen.late else new
        return new if listed == definition else replace(new, listed=listed)

    tools = {name: tool(name, text) for name, text in seen.tools.items()}
    offered = [method for feature, method in METHODS_OF_FEATURE.items() if feature in seen.features]
    methods = {
        name: mapped(
            "method", name, canonical({"name": name}).decode(), server.controls(name, name), False
        )
        for name in offered
    }
    if any(each.controls.output == "quarantine" for each in (*tools.values(), *methods.values())):
        if FETCH_TOOL in tools:
            raise Problem(f"{launch.name} has a tool of its own named {FETCH_TOOL}.")
        fetch = Tool(grant="allow", output="pass", read_only=True, safe_to_repeat=True)
        tools[FETCH_TOOL] = mapped("tool", FETCH_TOOL, canonical(FETCH).decode(), fetch, True)
    _check_names(launch.name, "tools", list(server.tools), list(seen.tools))
    _check_names(launch.name, "methods", list(server.methods), offered)
    locked = LockedServer(
        launch=launch,
        era=seen.era,
        identity=identity,
        instructions=seen.instructions,
        features=seen.features,
        tools=tools,
        methods=methods,
    )
    return locked if locked == before else replace(locked, offered_apps=True)


def _check_names(server: str, table: str, named: list[str], offered: list[str]) -> None:
    """A misspelt name would leave the tool that was meant under the server's wider grant."""
    for name in named:
        if name not in offered:
            raise Problem(
                f"The claim has `servers.{server}.{table}.{brief(name)}`, which is not on offer.",
                f"{suggestion(name, offered)} If it has gone, remove it from the claim.".strip(),
            )


def next_lock(
    instance: Instance,
    before: Lock | None,
    claim: Claim,
    servers: dict[str, LockedServer],
    services: dict[str, Launch],
    rules: str | None,
    reviewer: str,
    at: int,
) -> Lock:
    """A lock that cannot be read leaves no version to count on from, so the clock gives one."""
    version = before.version + 1 if before else at // 10**9
    claim = replace(claim, servers={name: claim.servers[name] for name in servers})
    return Lock(
        instance=instance.urn,
        version=version,
        reviewed_at=timestamp(at),
        reviewed_by=reviewer,
        claim=claim,
        servers=servers,
        services=services,
        rules=rules,
        register=register(instance, claim, servers, version, reviewer, at),
    )
