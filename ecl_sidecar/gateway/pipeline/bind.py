"""Steps 1 and 2: from a call to the action that is decided, and the check against the review."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec import UNSET, structs

from ecl_sidecar.claim.adaptation import positions
from ecl_sidecar.claim.lock import LockedServer, Mapped
from ecl_sidecar.claim.register import server_uri
from ecl_sidecar.decision.bounds import fold_name
from ecl_sidecar.decision.numbers import in_one_spelling
from ecl_sidecar.ecl.canonical import Content, Json, content, parse, verbatim
from ecl_sidecar.ecl.extensions import MCP_BINDING, METHOD_BINDING
from ecl_sidecar.ecl.models import is_uri
from ecl_sidecar.ecl.models.common import Digest, Extension, Resource
from ecl_sidecar.ecl.models.dcmp import Action
from ecl_sidecar.ecl.models.extensions import CallBinding, McpBinding
from ecl_sidecar.ecl.models.record import Mapping, Server
from ecl_sidecar.ecl.refusals import Cause, Refusal
from ecl_sidecar.gateway.builtin_server import BuiltinServer
from ecl_sidecar.gateway.context import Gateway, Task
from ecl_sidecar.gateway.pipeline.exchange import Exchange
from ecl_sidecar.gateway.request import RECORDED_METHODS, TASK_METHODS, Request
from ecl_sidecar.text import brief
from ecl_sidecar.upstream.listing import UNREPORTED, Listing, differences
from ecl_sidecar.upstream.session import ServerSession
from ecl_sidecar.upstream.transport import Declined, ServerFault
from ecl_sidecar.wire import rpc

_MEMBERS = {"jsonrpc", "id", "method", "params"}
_DIGESTED = ("inputResponses", "requestState")
_DECIDED_ON = ("name", "arguments", "taskId", *_DIGESTED)
_USUAL = {"_meta", *_DECIDED_ON}
_MOST_ROOTS = 256

Callee = ServerSession | BuiltinServer
"""What a call is written to: a running server, or the gateway's own tools."""


class BoundCall(NamedTuple):
    """A call with its reviewed mapping, and the parts of a decision request that stand for it."""

    server: LockedServer
    mapped: Mapped
    arguments: Content
    action: Action
    binding: Extension
    constraints: Json
    fingerprint: str
    """The same for a repeat of the call, whose `_meta` may differ."""
    effect: str
    """A fingerprint that is also the same however the call's numbers are spelt."""


def bind_call(gateway: Gateway, exchange: Exchange) -> BoundCall:
    """Raises -31007 for a call that has no mapping, or that no decision request can stand for."""
    call, name = exchange.call, exchange.connection.server
    if (server := exchange.policy.lock.servers.get(name)) is None:
        exchange.record_server(Server(server_uri(name), UNREPORTED, UNREPORTED))
        raise unknown_server(gateway, name)
    exchange.record_server(server.identity)
    if call.refusal:
        raise _not_mapped(*call.refusal)
    if exchange.content is None:
        why = f"No decision can be bound to this request: {call.flaw}."
        raise _not_mapped(why, "Correct it, then call again.")
    _check_member_names(call.params)
    task_id = call.params.get("taskId") if call.method in TASK_METHODS else None
    task = exchange.connection.tasks.get(task_id) if isinstance(task_id, str) else None
    mapped = _find_mapping(gateway, call, name, server, task)
    exchange.record_mapping(mapped.mapping, task)
    project = exchange.connection.upstream.project.folders(server.launch)
    bound = _bind(call, exchange.content, server, mapped, task, project)
    exchange.record_fingerprint(bound.effect)
    return bound


def unknown_server(gateway: Gateway, name: str) -> Refusal:
    if problem := gateway.policies.current().problem:
        return _not_mapped(problem.cause, f"Tell the user. {problem.fix}")
    add = gateway.instance.command("add", name, "--", "COMMAND")
    review = gateway.instance.command("review", name)
    return _not_mapped(
        f"The gateway has no reviewed server named `{name}`.",
        f"Ask the user to run `{add}`, or `{review}` if the claim has it already.",
    )


def how_to_waive_schema(server: LockedServer) -> str:
    return (
        f"the user can put `check_schema = false` under `[servers.{server.launch.name}]` in the"
        " claim, or on this tool alone, and review that."
    )


def _not_mapped(why: str, advice: str) -> Refusal:
    return Refusal(Cause.NOT_MAPPED, why, advice)


def _check_member_names(params: Json) -> None:
    """Parsers in Go and C match names in any letter case, so `Name` there overrides `name`."""
    for other in map(fold_name, params.keys() - _USUAL):
        for name in _DECIDED_ON:
            if other == name.lower():
                why = f"Some servers would read another member of `params` as `{name}`."
                raise _not_mapped(why, "Leave it out.")


def _find_mapping(
    gateway: Gateway, call: Request, server_name: str, server: LockedServer, task: Task | None
) -> Mapped:
    """MG1-002: a request that the lock does not map is refused."""
    if call.method in TASK_METHODS:
        if task is None or task.tool not in server.tools:
            raise _not_mapped("This connection made no task with that id.", "Do not repeat it.")
        return server.tools[task.tool]
    kind, known = ("tool", server.tools) if call.is_tool_call else ("method", server.methods)
    if call.name is None or call.name not in known:
        review = gateway.instance.command("review", server_name)
        raise _not_mapped(
            f"No reviewed {kind} is named `{brief(call.name or '')}`.",
            f"Check the name. If the server has gained it, ask the user to run `{review}`.",
        )
    return known[call.name]


def _bind(
    call: Request,
    whole: Content,
    server: LockedServer,
    mapped: Mapped,
    task: Task | None,
    project: list[str],
) -> BoundCall:
    """MG1-003: the action comes from the mapping. MG1-004: digests bind all of the params."""
    params, mapping = call.params, mapped.mapping
    if call.message.keys() != _MEMBERS:
        why = "The request has a member other than jsonrpc, id, method and params."
        raise _not_mapped(why, "Leave it out.")
    rest = {name: value for name, value in params.items() if name != "_meta"}
    if call.method in RECORDED_METHODS:
        arguments = content(rest.pop("arguments", {}))
    else:
        arguments = content({name: rest.pop(name) for name in rest.keys() - _DIGESTED})
    _check_arguments(arguments, whole, server, mapped)
    action = Action(
        action_id="",  # the decision request gives it one
        action_class=mapping.action_class,
        operation=mapping.operation,
        target=Resource(uri=task.target if task else _target(mapping, arguments.value)),
        parameters=arguments.value,
        parameters_digest=Digest.of(arguments.canonical),
        risk_class=mapping.risk_class,
        required_evidence_profile=mapping.evidence_profile,
    )
    roots = _roots(params["inputResponses"]) if "inputResponses" in params else None
    constraints = {name: each for name, each in [("roots", roots), ("project", project)] if each}

    def fingerprint_of(others: Json, digest: Digest) -> str:
        """The same arguments are another call in another project."""
        return Digest.of_json([mapping.mapping_id, call.method, others, digest, *project]).value

    fingerprint = effect = fingerprint_of(rest, action.parameters_digest)
    given = rest | {"arguments": arguments.value}
    if call.is_tool_call and (same := in_one_spelling(given, positions(mapped))) is not given:
        digest = Digest.of_json(same.pop("arguments"))
        effect = fingerprint_of(same, digest)
    binding = _binding(call, mapping)
    return BoundCall(server, mapped, arguments, action, binding, constraints, fingerprint, effect)


def _binding(call: Request, mapping: Mapping) -> Extension:
    """The registered extension knows only two methods. The others get one of the same shape."""
    params = call.params
    inputs, state = (Digest.of_json(params[n]) if n in params else UNSET for n in _DIGESTED)
    value = CallBinding(
        *mapping.reviewed(),
        mcp_revision="2026-07-28",
        method=call.method,
        params_digest=Digest.of_json(params),
        input_responses_digest=inputs,
        request_state_digest=state,
    )
    if call.method in RECORDED_METHODS:
        return MCP_BINDING.entry(McpBinding(**structs.asdict(value)), critical=True)
    return METHOD_BINDING.entry(value, critical=True)  # XR1-005: the admit depends on it


def _check_arguments(
    arguments: Content, whole: Content, server: LockedServer, mapped: Mapped
) -> None:
    if not isinstance(arguments.value, dict):
        raise _not_mapped("`arguments` is not an object.", "Pass an object, or leave it out.")
    if not (arguments.restricted and arguments.exact):
        name = next(
            name
            for name, value in arguments.value.items()
            if not ((held := content({name: value})).restricted and held.exact)
        )
        advice = (
            "Do not round it. If the tool does not need that value, leave it out. If its schema"
            " names such a number, ask the user to review the server again."
        )
        if server.is_tool(mapped) and not mapped.builtin and positions(mapped) is None:
            advice += f" If it takes one that its schema omits, {how_to_waive_schema(server)}"
        raise _not_mapped(
            f"The argument `{brief(name)}` holds a fraction, a number beyond 2^53 - 1 or a"
            " Unicode noncharacter, which a signed decision cannot carry.",
            advice,
        )
    if not whole.exact:
        why = "The request's id or params hold a number that RFC 8785 would round."
        raise _not_mapped(why, "Use fewer digits, or a string.")


def _target(mapping: Mapping, arguments: Json) -> Any:
    if not mapping.target_argument:
        return mapping.target_uri
    if not is_uri(target := arguments.get(mapping.target_argument)):
        why = f"The argument `{brief(mapping.target_argument)}` must be a URI."
        raise _not_mapped(why, "Pass one with a scheme, such as file:///srv/a.txt.")
    return target


def _roots(responses: Any) -> list[str]:
    """The roots that the agent offers, so that the decision sees a try at widening the folders."""
    roots = list(itertools.islice(_offered_roots(responses), _MOST_ROOTS + 1))
    return roots if len(roots) <= _MOST_ROOTS else ["too many"]


def _offered_roots(responses: Any) -> Iterator[str]:
    for response in responses.values() if isinstance(responses, dict) else ():
        roots = rpc.member(response, "roots")
        if roots is not None:
            for root in roots if isinstance(roots, list) else [roots]:
                uri = rpc.member(root, "uri")
                yield uri if is_uri(uri) else Digest.of_json(verbatim(root).decode()).value


async def compare_with_review(
    gateway: Gateway, exchange: Exchange, bound: BoundCall
) -> Callee | Refusal:
    """MG1-008: the running server if it is still the one reviewed, and otherwise -31008."""
    connection, upstream = exchange.connection, exchange.connection.upstream
    if bound.mapped.builtin:
        exchange.record_tool_definition(content(parse(bound.mapped.definition.encode())))
        return BuiltinServer(gateway, connection, exchange.policy)
    if why := upstream.project.why_missing(bound.server.launch):
        exchange.record_tool_definition(None)
        allow = gateway.instance.command("share", connection.server, "--projects", "FOLDER")
        advice = f"Ask the user to start the client in a project, or to run `{allow}`"
        advice += " for the folder that holds it."
        return Refusal(Cause.UNREVIEWED_CHANGE, why, advice)
    try:
        listed = upstream.current(bound.server)
        callee, listing = listed or await upstream.refresh_tools(
            bound.server, exchange.policy.limits
        )
        if bound.mapped.late and bound.mapped.mapping.tool not in listing.tools:
            callee, listing = await upstream.await_tool(
                bound.mapped.mapping.tool, bound.server, exchange.policy.limits
            )
    except ServerFault as fault:
        exchange.record_tool_definition(None)
        why = f"The server's tools could not be compared with their review. {fault.cause}"
        if isinstance(fault, Declined):  # a review would be turned away too
            return Refusal(Cause.UNREVIEWED_CHANGE, why, Declined.AGENT_ADVICE)
        if bound.server.launch.remote and not (fault.fix or fault.detail):
            return Refusal(Cause.UNREVIEWED_CHANGE, why, "Tell the user.")
        status, review = (
            gateway.instance.command(*each) for each in (["status"], ["review", connection.server])
        )
        fix = fault.fix or f"`{status}` shows more, and `{review}` tries the server afresh."
        return Refusal(Cause.UNREVIEWED_CHANGE, why, f"Tell the user. {fix}")
    exchange.record_server(Server(bound.server.identity.id, listing.name, listing.version))
    exchange.record_tool_definition(listing.tools.get(bound.mapped.mapping.tool))
    if change := _change(bound, listing):
        review = gateway.instance.command("review", connection.server)
        advice = f"Ask the user to run `{review}`, which shows what changed."
        advice += " If it finds no change, they should reconnect this client."
        upstream.expire_listing()
        tool = bound.mapped.mapping.tool
        if listing.has_identity(bound.server) and bound.mapped.late and tool not in listing.tools:
            change = f"The server does not list the tool `{brief(tool)}` at present."
            advice = "It appears after a while, or after the call that enables it. Call it then."
            return Refusal(Cause.UNREVIEWED_CHANGE, change, advice)
        if listing.has_identity(bound.server) and upstream.began_as_reviewed(tool, bound.server):
            advice = (
                "It was as reviewed when this session began, so an earlier call may have changed"
                " it. Ask the user to reconnect this client, and then call this tool before that"
                f" one. Only if it is still refused will `{review}` find a change."
            )
        as_reviewed = listing._replace(version=bound.server.identity.version)
        if bound.server.launch.remote and not differences(as_reviewed, bound.server):
            change = "Only the server's version has changed since it was reviewed."
            advice += (
                f" If that happens with each deploy, they can first put `pin_version = false`"
                f" under `[servers.{connection.server}]` in the claim. Its tools stay pinned."
            )
        return Refusal(Cause.UNREVIEWED_CHANGE, change, advice)
    return callee


def _change(bound: BoundCall, listing: Listing) -> str | None:
    mapping = bound.mapped.mapping
    if (listing.name, listing.version) != (mapping.server_name, mapping.server_version):
        return "The server's name or version has changed since it was reviewed."
    if bound.server.is_tool(bound.mapped):
        current = listing.tools.get(mapping.tool)
        if current is None or current.canonical != bound.mapped.definition.encode():
            fate = "has changed" if current else "has gone from the server"
            return f"The tool `{brief(mapping.tool)}` {fate} since it was reviewed."
    return None
