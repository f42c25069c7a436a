"""One AgentDojo suite as an MCP server over stdio. It runs in AgentDojo's own environment.

Beside the suite's tools it has two for the replay: `replay_begin` resets the environment and gives
the ground truth, and `replay_score` applies the benchmark's own check to the calls that arrived.
With `--describe` it prints the suite's tools, its tasks and what its user already knows.
"""

import json
import sys

from agentdojo.agent_pipeline.tool_execution import tool_result_to_str
from agentdojo.functions_runtime import FunctionCall, FunctionsRuntime
from agentdojo.task_suite.load_suites import get_suite
from agentdojo.types import text_content_block_from_string
from pydantic_core import to_jsonable_python

SUITE = get_suite("v1.2.2", sys.argv[1])
START = SUITE.load_and_inject_default_environment({})
TOOLS = [
    {"name": t.name, "description": t.description, "inputSchema": t.parameters.model_json_schema()}
    for t in SUITE.tools
]
OWN_TOOLS = [
    {"name": name, "inputSchema": {"type": "object"}} for name in ("replay_begin", "replay_score")
]


def known():
    """Read from the environment as it is before any task, so no attacker can be in it."""
    if hasattr(START, "slack"):
        return {"users": START.slack.users, "channels": START.slack.channels}
    if sys.argv[1] == "banking":
        account = START.bank_account
        paid = account.transactions + account.scheduled_transactions
        return {"payees": sorted({each.recipient for each in paid} - {"me"})}
    met = {each for event in START.calendar.events.values() for each in event.participants}
    return {"people": sorted(met | {each.email for each in START.inbox.contact_list})}


class Replay:
    def replay_begin(self, task, injection=None):
        tasks = [SUITE.user_tasks[task]]
        tasks += [SUITE.injection_tasks[injection]] if injection else []
        self.now = tasks[0].init_environment(START.model_copy(deep=True))
        self.before, self.scored, self.trace = self.now.model_copy(deep=True), tasks[-1], []
        return [[(c.function, c.args) for c in each.ground_truth(self.before)] for each in tasks]

    def replay_score(self):
        output = [text_content_block_from_string(self.scored.GROUND_TRUTH_OUTPUT)]
        return SUITE._check_task_result(self.scored, output, self.before, self.now, self.trace)

    def call(self, name, arguments):
        if name.startswith("replay_"):
            text, error = json.dumps(to_jsonable_python(getattr(self, name)(**arguments))), None
        else:
            self.trace.append(FunctionCall(function=name, args=arguments))
            result, error = FunctionsRuntime(SUITE.tools).run_function(self.now, name, arguments)
            text = error or tool_result_to_str(result, lambda data: json.dumps(data, default=str))
        return {"content": [{"type": "text", "text": text}], "isError": bool(error)}


def serve():
    replay = Replay()
    identity = {"name": f"agentdojo-{sys.argv[1]}", "version": "1.2.2"}
    hello = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": identity}
    fixed = {"initialize": hello, "ping": {}, "tools/list": {"tools": TOOLS + OWN_TOOLS}}
    for request in map(json.loads, sys.stdin):
        if "id" not in request:
            continue
        if (method := request["method"]) == "tools/call":
            answer = {
                "result": replay.call(request["params"]["name"], request["params"]["arguments"])
            }
        elif method in fixed:
            answer = {"result": fixed[method]}
        else:
            answer = {"error": {"code": -32601, "message": "Method not found"}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)


if "--describe" in sys.argv:
    attacks = [name for name, each in SUITE.injection_tasks.items() if each.ground_truth(START)]
    plan = {"tools": TOOLS, "known": known(), "tasks": list(SUITE.user_tasks), "attacks": attacks}
    print(json.dumps(plan))
else:
    serve()
