"""Runs a plan through the official Python SDK client: drive_sdk.py legacy|modern COMMAND… < plan

The plan is JSON: `steps`, each a method and its params, and the `roots` that the client offers.
The output is a list with, for each step, its `result` and `progress` or its `error`.
"""

import json
import sys

import anyio
from mcp import Client, StdioServerParameters, types


def answering(result):
    async def callback(*_):
        return result

    return callback


async def step(client, method, params):
    progress = []

    async def on_progress(value, *_):
        progress.append(value)

    verbs = {
        "tools/list": client.list_tools,
        "tools/call": lambda: client.call_tool(**params, progress_callback=on_progress),
        "resources/list": client.list_resources,
        "resources/templates/list": client.list_resource_templates,
        "resources/read": lambda: client.read_resource(**params),
        "prompts/list": client.list_prompts,
        "prompts/get": lambda: client.get_prompt(**params),
        "completion/complete": lambda: client.complete(**params),
    }
    try:
        result = await verbs[method]()
    except Exception as error:
        return {"error": {"code": getattr(error, "code", None), "message": str(error)}}
    result = result.model_dump(mode="json", by_alias=True, exclude_none=True)
    return {"result": result, "progress": progress}


async def main(era, command, *arguments):
    plan = json.load(sys.stdin)
    roots = [types.Root(uri=uri) for uri in plan.get("roots", [])]
    text = types.TextContent(type="text", text="sampled")
    async with Client(
        StdioServerParameters(command=command, args=list(arguments)),
        mode="legacy" if era == "legacy" else "auto",
        list_roots_callback=answering(types.ListRootsResult(roots=roots)),
        elicitation_callback=answering(
            types.ElicitResult(action="accept", content={"name": "Ada"})
        ),
        sampling_callback=answering(
            types.CreateMessageResult(role="assistant", model="none", content=text)
        ),
    ) as client:
        print(json.dumps([await step(client, *each) for each in plan["steps"]]))


if __name__ == "__main__":
    anyio.run(main, *sys.argv[1:])
