"""Names and numbers that JSON-RPC and MCP define. `connect` uses this, so it imports nothing."""

REVISION = "2026-07-28"
LEGACY_REVISIONS = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")

PROTOCOL_VERSION = "io.modelcontextprotocol/protocolVersion"
CLIENT_INFO = "io.modelcontextprotocol/clientInfo"
CLIENT_CAPABILITIES = "io.modelcontextprotocol/clientCapabilities"
SERVER_INFO = "io.modelcontextprotocol/serverInfo"
SUBSCRIPTION_ID = "io.modelcontextprotocol/subscriptionId"
LOG_LEVEL = "io.modelcontextprotocol/logLevel"
TASKS = "io.modelcontextprotocol/tasks"
APPS = "io.modelcontextprotocol/ui"
APPS_CLIENT = {APPS: {"mimeTypes": ["text/html;profile=mcp-app"]}}
"""The `extensions` of a client that can show MCP Apps."""
LOG_LEVELS = ("debug", "info", "notice", "warning", "error", "critical", "alert", "emergency")

NOT_CACHED = {"ttlMs": 0, "cacheScope": "private"}

ROOTS = "ecl-sidecar/roots"
"""In the `_meta` of a request for roots: the only ones that the gateway will let through."""
LOGS_BETWEEN_CALLS = "ecl-sidecar/logsBetweenCalls"
"""In the `_meta` of a subscription for an older client, whose log level outlasts its requests."""
LOG_LEVEL_UNSET = "ecl-sidecar/logLevelUnset"
"""In the `_meta` of an older client that has set no level, and so takes all that a server logs."""
ORIGINAL_DIGEST = "ecl-sidecar/originalDigest"

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
UNSUPPORTED_VERSION = -32022

GREETING = "ecl-sidecar/1 "
"""What `connect` sends first, followed by the name of a server."""
PROJECT = "ecl-sidecar/project"
"""The notification that follows the greeting, with the `folders` of the client's project."""
TURNED_AWAY = "ecl-sidecar/turnedAway"
"""The notification with which the launcher says why it will not serve a connection."""
TOOLS_REVIEWED = "ecl-sidecar/toolsReviewed"
"""The notification that tells `connect` to forget the definitions by which it converts calls."""
TOO_MANY_WAIT = "Too many requests wait on this connection. Repeat it when some are answered."
NOT_RUN = "The server turned the call away without running it."
SERVER_NAME = "[A-Za-z0-9][A-Za-z0-9_-]{0,63}"
