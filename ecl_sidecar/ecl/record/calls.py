"""From a call to its decision request and its forward (MG1-002 to MG1-005, MG1-013 to MG1-015)."""

from ecl_sidecar.ecl import ebmp, obligations
from ecl_sidecar.ecl.canonical import Json, canonical, digest_of
from ecl_sidecar.ecl.extensions import DISCHARGE, MCP_BINDING, extension, occurrence
from ecl_sidecar.ecl.models import is_uri
from ecl_sidecar.ecl.models.extensions import ReviewedTool
from ecl_sidecar.ecl.record.parser import Record
from ecl_sidecar.ecl.timestamps import instant

_BOUND_MEMBERS = {"jsonrpc", "id", "method", "params"}
_DIGESTED_PARAMS = {
    "inputResponses": "input_responses_digest",
    "requestState": "request_state_digest",
}
ACTION_FROM_MAPPING = {
    "action_class": "action_class",
    "operation": "operation",
    "risk_class": "risk_class",
    "required_evidence_profile": "evidence_profile",
}


def unmapped(record: Record) -> str | None:
    call, mapping = record.call.value, record.members.get("mapping")
    if mapping is None or not record.has_published_method:
        return "The call has no mapping."
    if call["method"] == "tools/call" and call["params"].get("name") != mapping["tool"]:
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
    by_argument = "target_argument" in record.members["mapping"]
    return by_argument and record.call.value["method"] == "tasks/update"


def _target(record: Record) -> object:
    mapping = record.members["mapping"]
    if "target_argument" in mapping:
        return record.arguments.value.get(mapping["target_argument"])
    return mapping.get("target_uri")


def unreviewed(record: Record, *, needs_definition: bool = True) -> str | None:
    """MG1-008, for a call that has a mapping."""
    mapping, definition = record.members["mapping"], record.tool_definition
    if any(mapping[f"server_{name}"] != value for name, value in record.members["server"].items()):
        return "The server's identity is not the one reviewed."
    if definition is None:
        return "The record lacks the tool's definition." if needs_definition else None
    if definition.digest != mapping["tool_definition_digest"]:
        return "The tool's definition is not the one reviewed."
    return None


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
    mapping, action = record.members["mapping"], record.request.payload["action"]
    for name, source in ACTION_FROM_MAPPING.items():
        if action[name] != mapping[source]:
            return f"The request's {name} is not the mapping's."
    if not _inherits_target(record) and action["target"]["uri"] != _target(record):
        return "The request's target is not the one that the mapping derives."
    if "parameters" not in action or canonical(action["parameters"]) != record.arguments.canonical:
        return "The request's parameters are not the call's arguments."
    binding = occurrence(record.request.payload, MCP_BINDING)
    if binding is None or not binding["critical"]:
        return "The request lacks the critical MCP binding."
    reviewed = {name: mapping[name] for name in ReviewedTool.__struct_fields__}
    revision = {"mcp_revision": record.members["mcp_revision"]}
    if binding["value"] != reviewed | revision | _call_binding(record):
        return "The request's MCP binding is not that of the call and its mapping."
    return None


def _call_binding(record: Record) -> Json:
    """The members of the MCP binding that come from the call."""
    params = record.call.value["params"]
    binding = {"method": record.call.value["method"], "params_digest": record.params_digest}
    for name, member in _DIGESTED_PARAMS.items():
        if name in params:
            binding[member] = digest_of(params[name])
    return binding


def forward_problem(record: Record) -> str | None:
    if not record.shows_release:
        return None
    granted = ebmp.authorization(record.response)
    if record.request is None or not granted:
        return "The call was released without an admit."
    if record.members.get("prior_uses", 0) >= ebmp.uses_allowed(granted):
        return "The call was released on an authorization that was used up."
    request = record.request.payload
    return (
        record.decision_problem
        or _release_problem(record, request, granted)
        or _substitution(record, request)
        or (ebmp.late_release(record.terminal.payload) if record.terminal else None)
    )


def _release_problem(record: Record, request: Json, granted: Json) -> str | None:
    guard_ms = record.members.get("release_guard_milliseconds", 0)
    forwarded_at = record.members.get("forwarded", {}).get("forwarded_at")
    if record.released is None:
        if ebmp.inside_window(granted, forwarded_at, guard_ms):
            return None
        return "The forward, with its guard, is outside the authorization."
    released = record.released.payload
    if released["event_type"] != "execution_released":
        return "The record's release is an event of another type."
    if released["event"]["release_guard_ms"] != guard_ms:
        return "The release event and the record give different release guards."
    if forwarded_at and instant(forwarded_at) != instant(released["observed_at"]):
        return "The time of the forward is not the final observation."
    unbound = ebmp.execution_finding(released, request, record.response)
    return unbound.detail if unbound else None


def _substitution(record: Record, request: Json) -> str | None:
    if record.forwarded and record.forwarded.canonical != record.call.canonical:
        return "The request forwarded is not the call."
    if record.arguments.digest != request["action"]["parameters_digest"]:
        return "The arguments forwarded are not those admitted."
    admitted = extension(request, MCP_BINDING)
    if admitted and any(admitted.get(name) != own for name, own in _call_binding(record).items()):
        return "The call forwarded is not the one that the admitted request binds."
    return None


def discharge_problem(record: Record) -> str | None:
    if not (record.shows_release and record.response and ebmp.authorization(record.response)):
        return None
    response, released = record.response.payload, record.released
    if released is None or released.payload["event_type"] != "execution_released":
        pending = obligations.undischarged([], response)
        return f"No release event records a discharge of {pending[0]}." if pending else None
    if problem := obligations.discharge_problem(released.payload, response):
        return problem
    if extension(released.payload, DISCHARGE) != record.members.get("obligation_discharge", {}):
        return "The record's discharge is not the one in its release event."
    return None
