"""Minimal stdio MCP server for benchmarks: `initialize` era and stateless 2026-07-28."""

import json
import sys
from typing import Any

Json = dict[str, Any]

MODERN = "2026-07-28"
LEGACY = ["2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05"]
NS = "io.modelcontextprotocol/"
INFO = {"name": "echo", "version": "1.0.0"}
CAPABILITIES: Json = {"tools": {}}
CACHE = {"ttlMs": 60_000, "cacheScope": "public"}
MAX_BLOB = 64 << 20


class RpcError(Exception):
    def __init__(self, code: int, message: str, **extra: Any) -> None:
        self.body = {"code": code, "message": message, **extra}


def tool(name: str, description: str, argument: str, kind: str) -> Json:
    schema = {"type": "object", "properties": {argument: {"type": kind}}, "required": [argument]}
    return {"name": name, "description": description, "inputSchema": schema}


TOOLS = [
    tool("echo", "Return the text argument.", "text", "string"),
    tool("blob", "Return n bytes of text.", "n", "integer"),
]


def call_tool(name: object, arguments: Json) -> Json:
    text, n = arguments.get("text"), arguments.get("n")
    if name == "blob" and type(n) is int and 0 <= n <= MAX_BLOB:
        text = ("lorem ipsum " * (n // 12 + 1))[:n]
    elif name != "echo" or not isinstance(text, str):
        raise RpcError(-32602, f"Unknown tool or invalid arguments: {name}")
    return {"content": [{"type": "text", "text": text}], "isError": False}


def handle(method: str, params: Json) -> Json:
    if method == "initialize":
        asked = params.get("protocolVersion")
        agreed = asked if asked in LEGACY else LEGACY[0]
        return {"protocolVersion": agreed, "capabilities": CAPABILITIES, "serverInfo": INFO}
    meta = params.get("_meta") or {}
    version = meta.get(NS + "protocolVersion")
    modern = method == "server/discover" or version not in (None, *LEGACY)
    if modern and (version is None or NS + "clientCapabilities" not in meta):
        raise RpcError(-32602, "Missing required _meta field")
    if modern and version != MODERN:
        data = {"supported": [MODERN, *LEGACY], "requested": version}
        raise RpcError(-32022, "Unsupported protocol version", data=data)
    if method == "tools/call":
        result = call_tool(params.get("name"), params.get("arguments") or {})
    elif method == "tools/list":
        result = {"tools": TOOLS, **(CACHE if modern else {})}
    elif method == "server/discover":
        result = {"supportedVersions": [MODERN, *LEGACY], "capabilities": CAPABILITIES, **CACHE}
    elif method == "ping" and not modern:
        result = {}
    else:
        raise RpcError(-32601, f"Method not found: {method}")
    if modern:
        result.update(resultType="complete", _meta={NS + "serverInfo": INFO})
    return result


def main() -> None:
    for line in sys.stdin.buffer:
        reply: Json = {"jsonrpc": "2.0"}
        try:
            message = json.loads(line)
            if "id" not in message:
                continue
            reply["id"] = message["id"]
            reply["result"] = handle(message["method"], message.get("params") or {})
        except RpcError as error:
            reply["error"] = error.body
        except ValueError:
            reply["error"] = {"code": -32700, "message": "Parse error"}
        except (AttributeError, KeyError, TypeError):
            reply["error"] = {"code": -32600, "message": "Invalid request"}
        sys.stdout.buffer.write(json.dumps(reply).encode() + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
