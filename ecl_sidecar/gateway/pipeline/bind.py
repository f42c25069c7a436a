"""From a call and its reviewed mapping to the action that is decided (MG1-002 to MG1-004)."""

import hashlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ecl_sidecar.claim.lock import LockedServer, Mapped
from ecl_sidecar.decision.bounds import fold_name
from ecl_sidecar.ecl.canonical import Content, Json, canonical, content, digest_of, verbatim
from ecl_sidecar.ecl.messages import MCP_BINDING, METHOD_BINDING, extension
from ecl_sidecar.ecl.models import is_uri
from ecl_sidecar.ecl.models.record import Mapping
from ecl_sidecar.ecl.refusals import Cause, Refusal
from ecl_sidecar.gateway.request import Call
from ecl_sidecar.text import brief
from ecl_sidecar.upstream.listing import Listing
from ecl_sidecar.wire import mcp, rpc

RECORDED_METHODS = ("tools/call", "tasks/update")
TASK_METHODS = ("tasks/update", "tasks/get", "tasks/cancel")

_MEMBERS = {"jsonrpc", "id", "method", "params"}
_DIGESTED = {"inputResponses": "input_responses_digest", "requestState": "request_state_digest"}
_READ = ("name", "arguments", "taskId", *_DIGESTED)
_USUAL = {"_meta", *_READ}
_MOST_ROOTS = 256
_REVIEWED = (
    "mapping_id",
    "server_id",
    "server_name",
    "server_version",
    "tool",
    "tool_definition_digest",
)


class Task(NamedTuple):
    """What a task takes over from the call that made it."""

    tool: str
    target: str


class Bound(NamedTuple):
    server: LockedServer
    mapped: Mapped
    arguments: Content
    action: Json
    binding: Json
    constraints: Json
    fingerprint: str
    """The same for a repeat of the call, whose `_meta` may differ."""


def not_mapped(why: str, advice: str) -> Refusal:
    return Refusal(Cause.NOT_MAPPED, why, advice)


def disguised_member(params: Json) -> str | None:
    """A member that the decision reads, and that a server could take another member for.

    Parsers in Go and C match names in any letter case, so `Name` there overrides `name`.
    """
    for other in params.keys() - _USUAL:
        plain = fold_name(other)
        for name in _READ:
            if plain == name.lower():
                return name
    return None


def find_mapping(
    call: Call, server: LockedServer, task: Task | None, review: Callable[[], str]
) -> Mapped:
    """`review` gives the command that would map it."""
    if call.method in TASK_METHODS:
        if task is None or task.tool not in server.tools:
            raise not_mapped("This connection made no task with that id.", "Do not repeat it.")
        return server.tools[task.tool]
    kind, name, known = "method", call.method, server.methods
    if call.method == "tools/call":
        kind, name, known = "tool", call.params.get("name", ""), server.tools
    if not isinstance(name, str) or name not in known:
        raise not_mapped(
            f"No reviewed {kind} is named `{brief(name if isinstance(name, str) else '')}`.",
            f"If it should be available, ask the user to run `{review()}`.",
        )
    return known[name]


def bind(
    call: Call, whole: Content, server: LockedServer, mapped: Mapped, task: Task | None
) -> Bound:
    """Raises -31007 for a call that no decision request can stand for."""
    params, mapping = call.params, mapped.mapping
    if call.message.keys() != _MEMBERS:
        why = "The request has a member other than jsonrpc, id, method and params."
        raise not_mapped(why, "Leave it out.")
    own = {name: value for name, value in params.items() if name != "_meta"}
    if call.method in RECORDED_METHODS:
        arguments = content(own.pop("arguments", {}))
    else:
        arguments = content({name: own.pop(name) for name in own.keys() - _DIGESTED})
    _check_arguments(arguments, whole)
    target = task.target if task else _target(mapping, arguments.value)
    action = {
        "action_class": mapping.action_class,
        "operation": mapping.operation,
        "target": {"uri": target},
        "parameters": arguments.value,
        "parameters_digest": arguments.digest,
        "risk_class": mapping.risk_class,
        "required_evidence_profile": mapping.evidence_profile,
    }
    value = {name: getattr(mapping, name) for name in _REVIEWED}
    value |= {"mcp_revision": mcp.REVISION, "method": call.method}
    value["params_digest"] = digest_of(params)
    value |= {member: digest_of(params[name]) for name, member in _DIGESTED.items() if name in own}
    if call.method in RECORDED_METHODS:
        binding = extension(MCP_BINDING, value, critical=True)
    else:
        binding = extension(METHOD_BINDING, value)
    roots = _roots(params["inputResponses"]) if "inputResponses" in params else None
    same = canonical([mapping.mapping_id, call.method, own, action["parameters_digest"]])
    fingerprint = hashlib.sha256(same).hexdigest()
    constraints = {"roots": roots} if roots else {}
    return Bound(server, mapped, arguments, action, binding, constraints, fingerprint)


def _check_arguments(arguments: Content, whole: Content) -> None:
    if not isinstance(arguments.value, dict):
        raise not_mapped("`arguments` is not an object.", "Pass an object, or leave it out.")
    if not (arguments.restricted and arguments.exact):
        name = next(
            name
            for name, value in arguments.value.items()
            if not ((held := content({name: value})).restricted and held.exact)
        )
        raise not_mapped(
            f"The argument `{brief(name)}` holds a fraction, a number beyond 2^53 - 1 or a"
            " Unicode noncharacter, which a signed decision cannot carry.",
            "Use whole numbers in that range, or a string where the tool takes one.",
        )
    if not whole.exact:
        why = "The request's id or params hold a number that RFC 8785 would round."
        raise not_mapped(why, "Use fewer digits, or a string.")


def _target(mapping: Mapping, arguments: Json) -> Any:
    if not mapping.target_argument:
        return mapping.target_uri
    if not is_uri(target := arguments.get(mapping.target_argument)):
        why = f"The argument `{brief(mapping.target_argument)}` must be a URI."
        raise not_mapped(why, "Pass one with a scheme, such as file:///srv/a.txt.")
    return target


def _roots(responses: Any) -> list[str]:
    """So that the decision can see an agent trying to widen a server's folders."""
    roots = list(itertools.islice(_offered_roots(responses), _MOST_ROOTS + 1))
    return roots if len(roots) <= _MOST_ROOTS else ["too many"]


def _offered_roots(responses: Any) -> Iterator[str]:
    for response in responses.values() if isinstance(responses, dict) else ():
        roots = rpc.member(response, "roots")
        if roots is not None:
            for root in roots if isinstance(roots, list) else [roots]:
                uri = rpc.member(root, "uri")
                yield uri if is_uri(uri) else digest_of(verbatim(root).decode())["value"]


def check_pins(bound: Bound, listing: Listing, review: Callable[[], str]) -> None:
    """MG1-008."""
    mapping, why = bound.mapped.mapping, ""
    if (listing.name, listing.version) != (mapping.server_name, mapping.server_version):
        why = "The server's name or version has changed since it was reviewed."
    elif bound.server.is_tool(bound.mapped):
        current = listing.tools.get(mapping.tool)
        if current is None or current.canonical != bound.mapped.definition.encode():
            fate = "has changed" if current else "has gone from the server"
            why = f"The tool `{brief(mapping.tool)}` {fate} since it was reviewed."
    if why:
        advice = f"Ask the user to run `{review()}`, which shows what changed."
        raise Refusal(Cause.UNREVIEWED_CHANGE, why, advice)
