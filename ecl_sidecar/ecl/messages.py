"""Building DCMP-2 decision requests and responses. A `Signer` completes them."""

from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.dcmp import scope_digest
from ecl_sidecar.ecl.signing import Signed
from ecl_sidecar.ecl.timestamps import SECOND, timestamp

MCP_BINDING = "ecl.ext.mcp-binding.v1"
METHOD_BINDING = "urn:ecl-sidecar:extension:method-binding:1"
"""The same members, for a method that the registered extension has no word for."""
DECISION_BASIS = "ecl.ext.decision-basis.v1"
FOLLOWS = "ecl.relation.follows.v1"


def extension(identifier: str, value: Json, critical: bool = False) -> Json:
    return {"id": identifier, "version": 1, "critical": critical, "value": value}


def binding_of(request: Json) -> tuple[str, Json] | None:
    """The extension that ties a decision request to a call, and its value."""
    for each in request["extensions"]:
        if each["id"] in (MCP_BINDING, METHOD_BINDING):
            return each["id"], each["value"]
    return None


def workflow_after(*predecessors: Signed, relation: str = FOLLOWS) -> Json:
    """The workflow context of an object that comes next in its first predecessor's attempt."""
    context = predecessors[0].payload["workflow"]
    return {
        "workflow_id": context["workflow_id"],
        "root_trace_id": context["root_trace_id"],
        "attempt": context["attempt"],
        "sequence": 1 + max(each.payload["workflow"]["sequence"] for each in predecessors),
        "causal_predecessors": [
            {"id": each.id, "digest": each.digest, "relation": relation} for each in predecessors
        ],
    }


def decision_request(
    urn: str,
    *,
    issuer: Json,
    actor: Json,
    action: Json,
    constraints: Json,
    extensions: list[Json],
    at: int,
    validity_seconds: int,
) -> Json:
    """Asks for one use of `action`. Every identifier derives from the exchange's `urn`."""
    return {
        "protocol": "DCMP-2",
        "schema_version": "2.0",
        "message_type": "decision_request",
        "message_id": f"{urn}:request",
        "workflow": {
            "workflow_id": urn,
            "root_trace_id": urn,
            "attempt": 1,
            "sequence": 1,
            "causal_predecessors": [],
        },
        "issuer": issuer,
        "issued_at": timestamp(at),
        "expires_at": timestamp(at + validity_seconds * SECOND),
        "actor": actor,
        "action": {"action_id": f"{urn}:action", **action},
        "constraints": constraints,
        "authority_request": {
            "audience": issuer["id"],
            "requested_validity_seconds": validity_seconds,
            "use_policy": "single_use",
        },
        "extensions": extensions,
    }


def continuation(request: Json, asked: Signed, challenge: Signed, answer: Signed) -> Json:
    """`request` as the next attempt of one that was challenged, and then approved or rejected."""
    workflow = workflow_after(challenge, answer)
    workflow["attempt"] += 1
    action = request["action"] | {"action_id": asked.payload["action"]["action_id"]}
    request = request | {"workflow": workflow, "action": action}
    if answer.payload["event"]["operation"] == "approve":  # DCMP2-056
        names = {"request_id": asked.id, "response_id": challenge.id, "approval_id": answer.id}
        request["continues"] = names
    return request


def decision_response(
    request: Signed,
    outcome: str,
    *,
    issuer: Json,
    policy: Json,
    reasons: list[Json],
    obligations: list[Json],
    basis: Json,
    at: int,
    lifetime_seconds: int,
) -> Json:
    """The answer to exactly one request (DCMP2-044 to DCMP2-050)."""
    now, end = timestamp(at), timestamp(at + lifetime_seconds * SECOND)
    stem = request.id
    response = {
        "protocol": "DCMP-2",
        "schema_version": "2.0",
        "message_type": "decision_response",
        "message_id": f"{stem}:response",
        "workflow": workflow_after(request, relation="ecl.relation.responds-to.v1"),
        "issuer": issuer,
        "issued_at": now,
        "evaluated_at": now,
        "expires_at": end,
        "request_id": stem,
        "decision_id": f"{stem}:decision",
        "outcome": outcome,
        "policy": policy,
        "reasons": reasons,
        "obligations": obligations,
        "safe_state": "ecl.state.restricted.v1",
        "extensions": [extension(DECISION_BASIS, basis, critical=True)],
    }
    if outcome == "challenge":
        response["challenge_id"] = f"{stem}:challenge"
    if outcome == "admit":
        asked = request.payload["authority_request"]
        response["authorization"] = {
            "authorization_id": f"{stem}:authorization",
            "audience": asked["audience"],
            "scope_digest": scope_digest(request.payload),
            "valid_from": now,
            "valid_until": end,
            "use_policy": asked["use_policy"],
            "max_uses": 1,
        }
    return response
