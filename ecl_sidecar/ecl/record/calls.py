"""The record rules for a call's request and release (MG1-002 to MG1-005, MG1-013 to MG1-015)."""

from msgspec import UNSET

from ecl_sidecar.ecl import ebmp, obligations
from ecl_sidecar.ecl.canonical import canonical
from ecl_sidecar.ecl.extensions import DISCHARGE, MCP_BINDING
from ecl_sidecar.ecl.models import is_uri
from ecl_sidecar.ecl.models.common import Digest, Maybe
from ecl_sidecar.ecl.models.dcmp import Action, Authorization, DecisionRequest
from ecl_sidecar.ecl.models.ebmp import Execution, is_event
from ecl_sidecar.ecl.models.extensions import McpBinding
from ecl_sidecar.ecl.models.record import Mapping, Server
from ecl_sidecar.ecl.record.parser import Record
from ecl_sidecar.ecl.timestamps import instant

_BOUND_MEMBERS = {"jsonrpc", "id", "method", "params"}


def unmapped(record: Record) -> str | None:
    call, mapping = record.call.value, record.members.mapping
    if not mapping or not record.has_published_method:
        return "The call has no mapping."
    if call["method"] == "tools/call" and call["params"].get("name") != mapping.tool:
        return "The mapping is that of another tool."
    return None


def unbindable(record: Record) -> str | None:
    """Why no decision request can stand for a call that has a mapping."""
    if record.call.value.keys() != _BOUND_MEMBERS:
        return "The call has a member that no decision binds."
    if not record.call.exact:
        return "The call holds a number that RFC 8785 does not represent exactly."
    if not isinstance(record.arguments.value, dict) or not record.arguments.restricted:
        return "The call's arguments are not an object of restricted JSON."
    if not _inherits_target(record) and not is_uri(_target(record)):
        return "The mapping yields no target for the call."
    return None


def _inherits_target(record: Record) -> bool:
    """The arguments that gave a task its target are in the record of the call that created it."""
    return bool(record.mapping.target_argument) and record.call.value["method"] == "tasks/update"


def _target(record: Record) -> object:
    name = record.mapping.target_argument
    return record.arguments.value.get(name) if name else record.mapping.target_uri


def unreviewed(record: Record, *, needs_definition: bool = True) -> str | None:
    """MG1-008, for a call that has a mapping."""
    mapping, definition = record.mapping, record.tool_definition
    if record.members.server != Server(
        mapping.server_id, mapping.server_name, mapping.server_version
    ):
        return "The server's identity is not the one reviewed."
    if definition is None:
        return "The record lacks the tool's definition." if needs_definition else None
    if Digest.of(definition.canonical) != mapping.tool_definition_digest:
        return "The tool's definition is not the one reviewed."
    return None


def unmapped_member(action: Action, mapping: Mapping) -> str | None:
    """The first member of an action that is not as its mapping gives it."""
    agrees = {
        "action_class": action.action_class == mapping.action_class,
        "operation": action.operation == mapping.operation,
        "risk_class": action.risk_class == mapping.risk_class,
        "required_evidence_profile": action.required_evidence_profile == mapping.evidence_profile,
    }
    return next((name for name, holds in agrees.items() if not holds), None)


def forwarded_on_failure(record: Record) -> str | None:
    if record.shows_release and (record.request or record.status) and record.status != "answered":
        return "The call was released although no verified decision arrived."
    return None


def forwarded_unreviewed(record: Record) -> str | None:
    return (unmapped(record) or unreviewed(record)) if record.shows_release else None


def request_problem(record: Record) -> str | None:
    if record.request is None:
        return None
    if problem := unmapped(record) or unbindable(record):
        return f"A decision was requested for a call that cannot have one. {problem}"
    mapping, request, action = record.mapping, record.request.payload, record.request.payload.action
    if name := unmapped_member(action, mapping):
        return f"The request's {name} is not the mapping's."
    if not _inherits_target(record) and action.target.uri != _target(record):
        return "The request's target is not the one that the mapping derives."
    if action.parameters is UNSET or canonical(action.parameters) != record.arguments.canonical:
        return "The request's parameters are not the call's arguments."
    entry = MCP_BINDING.find(request)
    if entry is None or not entry.critical:
        return "The request lacks the critical MCP binding."
    expected = McpBinding(
        *mapping.reviewed(),
        mcp_revision=record.members.mcp_revision,
        method=record.call.value["method"],
        params_digest=record.params_digest,
        input_responses_digest=_param_digest(record, "inputResponses"),
        request_state_digest=_param_digest(record, "requestState"),
    )
    if MCP_BINDING.of(request) != expected:
        return "The request's MCP binding is not that of the call and its mapping."
    return None


def _param_digest(record: Record, name: str) -> Maybe[Digest]:
    params = record.call.value["params"]
    return Digest.of_json(params[name]) if name in params else UNSET


def forward_problem(record: Record) -> str | None:
    if not record.shows_release:
        return None
    granted = ebmp.authorization(record.response)
    if record.request is None or not granted:
        return "The call was released without an admit."
    if (record.members.prior_uses or 0) >= ebmp.uses_allowed(granted):
        return "The call was released on an authorization that was used up."
    request = record.request.payload
    return (
        record.decision_problem
        or _release_problem(record, request, granted)
        or _substitution(record, request)
        or (ebmp.late_release(record.terminal.payload) if record.terminal else None)
    )


def _release_problem(
    record: Record, request: DecisionRequest, granted: Authorization
) -> str | None:
    guard_ms, forward = record.members.release_guard_milliseconds or 0, record.members.forwarded
    if record.released is None:
        if forward and ebmp.inside_window(granted, forward.forwarded_at, guard_ms):
            return None
        return "The forward, with its guard, is outside the authorization."
    released = record.released.payload
    if not is_event(released, Execution) or released.event_type != "execution_released":
        return "The record's release is an event of another type."
    if released.event.release_guard_ms != guard_ms:
        return "The release event and the record give different release guards."
    if forward and instant(forward.forwarded_at) != released.time:
        return "The time of the forward is not the final observation."
    unbound = ebmp.execution_finding(released, request, record.response)
    return unbound.detail if unbound else None


def _substitution(record: Record, request: DecisionRequest) -> str | None:
    if record.forwarded and record.forwarded.canonical != record.call.canonical:
        return "The request forwarded is not the call."
    if Digest.of(record.arguments.canonical) != request.action.parameters_digest:
        return "The arguments forwarded are not those admitted."
    admitted = MCP_BINDING.of(request)
    if admitted and not (
        (admitted.method, admitted.params_digest)
        == (record.call.value["method"], record.params_digest)
        and _param_digest(record, "inputResponses") in (UNSET, admitted.input_responses_digest)
        and _param_digest(record, "requestState") in (UNSET, admitted.request_state_digest)
    ):
        return "The call forwarded is not the one that the admitted request binds."
    return None


def discharge_problem(record: Record) -> str | None:
    """The conditions of EBMP2-070 that need no proof at hand: 1 to 4, and the first test of 7."""
    if not (record.shows_release and record.response and ebmp.authorization(record.response)):
        return None
    response, released = record.response.payload, record.released and record.released.payload
    if not is_event(released, Execution) or released.event_type != "execution_released":
        pending = obligations.undischarged([], response)
        return f"No release event records a discharge of {pending[0]}." if pending else None
    if problem := obligations.listing_problem(released, response) or obligations.staleness_problem(
        released
    ):
        return problem
    if (DISCHARGE.of(released) or UNSET) != record.members.obligation_discharge:
        return "The record's discharge is not the one in its release event."
    return None
