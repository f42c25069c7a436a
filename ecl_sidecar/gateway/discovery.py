"""The requests that MG1-002 lets pass without a decision."""

from ecl_sidecar.claim.lock import LockedServer
from ecl_sidecar.claim.lock_builder import METHODS_OF_FEATURE
from ecl_sidecar.claim.model import Limits
from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.record.responses import as_returned
from ecl_sidecar.gateway.request import Request
from ecl_sidecar.output import redaction, stage
from ecl_sidecar.upstream.server import Upstream
from ecl_sidecar.upstream.session import Refused
from ecl_sidecar.upstream.transport import ServerFault
from ecl_sidecar.wire import mcp, rpc

FROM_THE_LOCK = ("server/discover", "tools/list")
LISTS = {
    "resources/list": ("resources", "resources"),
    "resources/templates/list": ("resources", "resourceTemplates"),
    "prompts/list": ("prompts", "prompts"),
}
"""For each: the capability that it needs, and the member that holds its items."""
EXTENSIONS = {"tasks": mcp.TASKS, "apps": mcp.APPS}
LISTEN = "subscriptions/listen"
UNDECIDED = (*FROM_THE_LOCK, *LISTS, LISTEN)


def is_muted(server: LockedServer) -> bool:
    """Text outside an answer belongs to no one tool, so any tool's output control stops it all."""
    return any(stage.is_guarded(each.controls) for each in server.all_mapped())


def own_result(server: LockedServer, **members: object) -> Json:
    info = {"name": server.identity.name, "version": server.identity.version}
    return members | {"resultType": "complete", "_meta": {mcp.SERVER_INFO: info}}


def _is_only_for_apps(tool: Json) -> bool:
    visibility = rpc.member(tool, "_meta", "ui", "visibility")
    return isinstance(visibility, list) and "model" not in visibility


def from_the_lock(call: Request, server: LockedServer) -> Json:
    """The agent sees only reviewed text, and need not wait for the server to start."""
    if call.method == "tools/list":
        granted = (each for each in server.tools.values() if each.controls.grant != "deny")
        tools = list(map(stage.listed, granted))
        apps = rpc.member(call.params, "_meta", mcp.CLIENT_CAPABILITIES, "extensions", mcp.APPS)
        if "apps" in server.features and apps is None:  # this client would show them to its model
            tools = [each for each in tools if not _is_only_for_apps(each)]
        return own_result(server, tools=tools, **mcp.NOT_CACHED)
    features = server.features
    capabilities: Json = {"tools": {"listChanged": True}}
    capabilities |= {name: {} for name in ("completions", "logging") if name in features}
    if "prompts" in features:
        capabilities["prompts"] = {"listChanged": True}
    if "resources" in features:
        capabilities["resources"] = {"listChanged": True, "subscribe": "subscribe" in features}
    if extensions := [name for feature, name in EXTENSIONS.items() if feature in features]:
        capabilities["extensions"] = {name: {} for name in extensions}
    result = own_result(server, supportedVersions=[mcp.REVISION], capabilities=capabilities)
    instructions = {"instructions": server.instructions} if server.instructions else {}
    return result | mcp.NOT_CACHED | instructions


async def _redacted(response: Json, server: LockedServer, feature: str) -> Json:
    """A list is redacted as its items would be when read."""
    controls = server.methods[METHODS_OF_FEATURE[feature]].controls
    return await redaction.without_blocking(
        lambda each: redaction.redacted(each, controls), response
    )


async def forward_list(
    call: Request, server: LockedServer, limits: Limits, upstream: Upstream
) -> Json:
    """Of the agent's request, only the cursor reaches the server."""
    feature, member = LISTS[call.method]
    if feature not in server.features:
        return rpc.error(call.id, mcp.METHOD_NOT_FOUND, f"The server has no {feature}.")
    if is_muted(server):
        return rpc.result(call.id, own_result(server, **{member: []}, **mcp.NOT_CACHED))
    cursor = call.params.get("cursor")
    why = "The server gave no answer in time."
    try:
        with call.waiting(limits.call_seconds):
            session, _ = upstream.current(server) or await upstream.refresh_tools(server, limits)
            params = {"cursor": cursor} if type(cursor) is str else {}
            result = await session.request(call.method, params)
            return await _redacted(rpc.result(call.id, mcp.NOT_CACHED | result), server, feature)
    except Refused as refused:
        response = {"jsonrpc": "2.0", "id": call.id, "error": refused.error}
        return await _redacted(as_returned(response), server, feature)
    except ServerFault as fault:
        why = str(fault)
    return rpc.error(call.id, mcp.INTERNAL_ERROR, f"ecl-sidecar: {why}")
