"""echo_server.py with more to offer: varied_server.py ERA TOOLS"""

import sys

import echo_server as echo

answer_call, answer = echo.call_tool, echo.handle


def call_tool(name, arguments):
    if name != "numbers":
        return answer_call(name, arguments)
    return {"content": [], "structuredContent": {"values": list(range(arguments["n"]))}}


def only_legacy(method, params):
    if method == "server/discover":
        raise echo.RpcError(-32601, "Method not found")
    return answer(method, {name: each for name, each in params.items() if name != "_meta"})


def padding(number):
    """About 1 KB, as real tools are."""
    properties = {
        f"field_{each}": {"type": "string", "description": "What this field is for. " * 4}
        for each in range(6)
    }
    schema = {"type": "object", "properties": properties}
    return {"name": f"tool_{number}", "description": "What it does. " * 16, "inputSchema": schema}


if __name__ == "__main__":
    echo.TOOLS.append(echo.tool("numbers", "Return n numbers.", "n", "integer"))
    echo.TOOLS += map(padding, range(int(sys.argv[2]) - len(echo.TOOLS)))
    echo.call_tool, echo.handle = call_tool, only_legacy if sys.argv[1] == "legacy" else answer
    echo.main()
