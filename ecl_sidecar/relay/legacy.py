"""Rewriting messages of 2026-07-28 that an older client would reject."""

import json
import re

from ecl_sidecar.wire.json_edit import Members, dumps, joined, loads

_BARE_DATA = re.compile(r'"structuredContent":[^{]')


def request(question: str, identifier: str) -> str:
    """The line for one of a result's `inputRequests`."""
    params = Members(question, within=("params",)).inner
    if params and params.values.get("mode") == "url" and "elicitationId" not in params.spans:
        question = params.with_members({"elicitationId": json.dumps(identifier)})
    return Members(question).with_members({"jsonrpc": '"2.0"', "id": json.dumps(identifier)}) + "\n"


def response(method: object, line: str) -> str:
    """Structured output had to be an object, and one schema of another kind spoils a whole list."""
    if method == "tools/call" and _BARE_DATA.search(line):
        result = Members(line, within=("result",)).inner
        if result and result.values.get("structuredContent", {}) is None:
            return result.without("structuredContent")  # a client may show it in place of the text
        if result and not isinstance(result.values.get("structuredContent", {}), dict):
            wrapped = joined({"result": result.raw("structuredContent")})
            return result.with_members({"structuredContent": wrapped})
    elif method == "tools/list" and '"outputSchema"' in line:
        message = loads(line)
        for tool in message.get("result", {}).get("tools", ()):
            schema = tool.get("outputSchema")
            if not (isinstance(schema, dict) and schema.get("type") == "object"):
                tool.pop("outputSchema", None)
        return dumps(message) + "\n"
    return line
