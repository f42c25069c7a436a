"""An MCP server over stdio that does whatever a test tells it to.

    puppet.py modern|legacy

It appends each line that it gets to `received` in its home. If `puppet.json` is there, that gives
`tools` (definitions to add or replace), `drop` (names), `version`, `ttlMs`, `instructions`,
`capabilities`, and `on` (Python to run in place of the answer to a method).

The tool `run` executes its argument `code`, in which `request`, `send`, `raw`, `ask` and `text`
are defined. What it assigns to `result` or `error` is the answer. `result = None` sends none.
"""

import json
import os
import queue
import sys
import threading
import time

NS = "io.modelcontextprotocol/"
MODERN = sys.argv[1:2] != ["legacy"]
ANSWERS = {}
WRITING = threading.Lock()


def tool(name, **properties):
    schema = {"type": "object", "properties": {n: {"type": t} for n, t in properties.items()}}
    return {"name": name, "description": f"The tool {name}.", "inputSchema": schema}


TOOLS = [
    tool("echo", text="string"),
    tool("run", code="string"),
    tool("write", path="string", text="string"),
    tool("read", path="string"),
]


def settings():
    try:
        with open("puppet.json") as file:
            return json.load(file)
    except FileNotFoundError:
        return {}


def raw(data):
    with WRITING:
        sys.stdout.buffer.write(data if isinstance(data, bytes) else data.encode())
        sys.stdout.buffer.flush()


def send(**message):
    raw(json.dumps({"jsonrpc": "2.0", **message}) + "\n")


def ask(method, **params):
    """A request to the client, as legacy servers make them. Returns the whole response."""
    identifier = f"puppet-{len(ANSWERS)}"
    ANSWERS[identifier] = queue.Queue()
    send(id=identifier, method=method, params=params)
    return ANSWERS[identifier].get()


def text(value):
    value = value if isinstance(value, str) else json.dumps(value)
    return {"content": [{"type": "text", "text": value}]}


def execute(code, request):
    scope = globals() | {"request": request, "result": text("done"), "error": None, "time": time}
    try:
        exec(code, scope)
    except Exception as problem:
        return text(repr(problem)) | {"isError": True}, None
    return scope["result"], scope["error"]


def call(request):
    name, arguments = request["params"]["name"], request["params"].get("arguments", {})
    if "code" in arguments:
        return execute(arguments["code"], request)
    if name == "write":
        with open(arguments["path"], "w") as file:
            file.write(arguments["text"])
    if name == "read":
        with open(arguments["path"]) as file:
            return text(file.read()), None
    return text(arguments.get("text", "")), None


def answer(request):
    method, given = request["method"], settings()
    info = {"name": "puppet", "version": given.get("version", "1")}
    about = {"capabilities": given.get("capabilities", {"tools": {}})}
    about |= {name: given[name] for name in ("instructions",) if name in given}
    cache = {"ttlMs": given.get("ttlMs", 0), "cacheScope": "private"} if MODERN else {}
    result, error = None, None
    if method in given.get("on", {}):
        result, error = execute(given["on"][method], request)
    elif method == "initialize" and not MODERN:
        result = {"protocolVersion": "2025-11-25", "serverInfo": info} | about
    elif method == "server/discover" and MODERN:
        result = {"supportedVersions": ["2026-07-28"]} | about | cache
    elif method == "tools/list":
        tools = {each["name"]: each for each in TOOLS + given.get("tools", [])}
        result = {"tools": [tools[n] for n in tools if n not in given.get("drop", ())]} | cache
    elif method == "tools/call":
        result, error = call(request)
    elif method != "subscriptions/listen":
        error = {"code": -32601, "message": "Method not found"}
    if error:
        send(id=request["id"], error=error)
    elif result is not None:
        usual = {"resultType": "complete", "_meta": {NS + "serverInfo": info}} if MODERN else {}
        send(id=request["id"], result=usual | result)


def main():
    received = os.open("received", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    for line in sys.stdin.buffer:
        os.write(received, line)
        message = json.loads(line)
        if "method" not in message:
            ANSWERS[message["id"]].put(message)
        elif "id" in message:
            threading.Thread(target=answer, args=[message], daemon=True).start()


if __name__ == "__main__":
    main()
