"""The definitions of the tools that the gateway answers itself."""

from ecl_sidecar.claim.model import Scope
from ecl_sidecar.ecl.canonical import Json

MOST_ROWS = 100
FETCH_TOOL = "ecl_fetch_released"

_ID = {"type": "string", "minLength": 24, "maxLength": 24}
_NAME = {"type": "string", "maxLength": 128}


def _tool(name: str, description: str, required: Json, optional: Json) -> Json:
    schema = {
        "type": "object",
        "properties": required | optional,
        "required": list(required),
        "additionalProperties": False,
    }
    hints = {"readOnlyHint": True, "openWorldHint": False}
    return {"name": name, "description": description, "inputSchema": schema, "annotations": hints}


FETCH = _tool(
    FETCH_TOOL,
    "Get a quarantined result of this server, once the user has released it.",
    {"quarantine_id": _ID},
    {},
)
OPERATOR_TOOLS: dict[Scope, Json] = {
    "session": _tool("session_get", "Describe this connection to the gateway.", {}, {}),
    "exchange": _tool(
        "exchange_get", "Say what came of one call, by the id of its exchange.", {"id": _ID}, {}
    ),
    "evidence": _tool(
        "evidence_query",
        "List recent calls and their outcomes, oldest first, without arguments or results.",
        {},
        {
            "server": _NAME,
            "tool": _NAME,
            "outcome": _NAME,
            "limit": {"type": "integer", "minimum": 1, "maximum": MOST_ROWS},
        },
    ),
    "budget": _tool("budget_get", "Say how many calls each limit still allows.", {}, {}),
}
