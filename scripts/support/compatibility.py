"""Makes the same requests of each server directly and through the gateway, and compares.

It fails on any difference that docs/compatibility.md does not explain, and if a tool, resource
or prompt that a server lists goes untried. The order of members counts.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from collections import Counter

from harness import machine
from harness.deployment import Deployment
from harness.sdks import CLIENTS, call, drive, server_command

LISTS = ("tools/list", "resources/list", "resources/templates/list", "prompts/list")
_TIMES = re.compile(
    r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[.\d]*|\d{1,2}:\d\d:\d\d(?: ?[AP]M)?|\b[0-9a-f]{40}\b"
    r"|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
)


def everything(folder):
    dynamic = "demo://resource/dynamic/text"
    return [
        call("echo", message="héllo 😀"),
        call("get-sum", a=2, b=3),
        call("get-sum", a=0.5, b=3),
        call("get-sum", a=0.1, b=-0.30000000000000004),
        call("get-sum", a=1e-7, b=1e21),
        call("get-sum", a=725653563933458433, b=2.0),
        call("get-sum", a="x"),
        call("get-sum", a=0.5, b=None),
        call("get-sum", a=1, b=2, undeclared=0.5),
        *(call("get-resource-links", count=count) for count in (1, 1.5, 10, 0.999, 10.001)),
        call("get-structured-content", location="chicago"),
        call("get-annotated-message", messageType="error", includeImage=True),
        call("get-env"),
        call("get-resource-links", count=2),
        call("get-resource-reference", resourceType="Text", resourceId=1),
        call("get-structured-content", location="Chicago"),
        call("get-tiny-image"),
        call(
            "gzip-file-as-resource", name="a.gz", data="data:text/plain,hi", outputType="resource"
        ),
        call("trigger-long-running-operation", duration=1, steps=2),
        call("trigger-elicitation-request"),
        call("trigger-url-elicitation", url="https://example.com/", elicitationId="one"),
        call("trigger-sampling-request", prompt="hi"),
        call("get-roots-list"),
        call("simulate-research-query", topic="x"),
        *[call("toggle-simulated-logging"), call("toggle-subscriber-updates")] * 2,
        ("resources/read", {"uri": f"{dynamic}/1"}),
        ("resources/read", {"uri": "demo://resource/dynamic/blob/1"}),
        ("resources/read", {"uri": "demo://absent"}),
        ("prompts/get", {"name": "simple-prompt"}),
        ("prompts/get", {"name": "args-prompt", "arguments": {"city": "Oslo"}}),
        (
            "prompts/get",
            {"name": "completable-prompt", "arguments": {"department": "Sales", "name": "Eve"}},
        ),
        (
            "prompts/get",
            {"name": "resource-prompt", "arguments": {"resourceType": "Text", "resourceId": "1"}},
        ),
        (
            "completion/complete",
            {
                "ref": {"type": "ref/prompt", "name": "completable-prompt"},
                "argument": {"name": "department", "value": "E"},
            },
        ),
    ]


def filesystem(folder):
    file = f"{folder}/sub/a.txt"
    return [
        call("create_directory", path=f"{folder}/sub"),
        call("write_file", path=file, content="one\ntwo\n"),
        call("edit_file", path=file, edits=[{"oldText": "two", "newText": "2"}]),
        *(
            call(tool, path=file)
            for tool in ("read_file", "read_text_file", "read_media_file", "get_file_info")
        ),
        call("read_multiple_files", paths=[file, f"{folder}/absent"]),
        *(
            call(tool, path=f"{folder}/sub")
            for tool in ("list_directory", "list_directory_with_sizes", "directory_tree")
        ),
        call("search_files", path=folder, pattern="**/*.txt"),
        call("move_file", source=file, destination=f"{folder}/b.txt"),
        call("read_text_file", path="/etc/passwd"),
        call("list_allowed_directories"),
    ]


def memory(folder):
    people = [{"name": name, "entityType": "person", "observations": ["a"]} for name in "AB"]
    knows = [{"from": "A", "to": "B", "relationType": "knows"}]
    return [
        call("create_entities", entities=people),
        call("create_relations", relations=knows),
        call("add_observations", observations=[{"entityName": "A", "contents": ["b"]}]),
        call("search_nodes", query="b"),
        call("open_nodes", names=["A"]),
        call("delete_observations", deletions=[{"entityName": "A", "observations": ["a"]}]),
        call("delete_relations", relations=knows),
        call("delete_entities", entityNames=["B"]),
        call("read_graph"),
    ]


def git(folder):
    steps = [
        *(("git_status", {}), ("git_diff_unstaged", {}), ("git_add", {"files": ["notes"]})),
        *(("git_diff_staged", {}), ("git_diff", {"target": "HEAD"}), ("git_reset", {})),
        *(("git_add", {"files": ["notes"]}), ("git_commit", {"message": "Second"})),
        *(("git_create_branch", {"branch_name": "b"}), ("git_checkout", {"branch_name": "b"})),
        *(
            ("git_branch", {"branch_type": "local"}),
            ("git_log", {}),
            ("git_show", {"revision": "HEAD"}),
        ),
    ]
    return [call(tool, repo_path=folder, **more) for tool, more in steps]


def time(folder):
    zones = {"source_timezone": "UTC", "target_timezone": "Asia/Tokyo"}
    return [
        call("get_current_time", timezone="UTC"),
        call("get_current_time", timezone="Nowhere"),
        call("convert_time", time="01:00", **zones),
    ]


def comparable(value):
    """Without clock readings, random ids, and the members that 2026-07-28 puts on any result."""
    if isinstance(value, str):
        return _TIMES.sub("…", value)
    if isinstance(value, list):
        return [comparable(item) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {name: comparable(item) for name, item in value.items()}
    for name in ("resultType", "ttlMs", "cacheScope"):
        kept.pop(name, None)
    if isinstance(kept.get("_meta"), dict):
        kept["_meta"].pop("io.modelcontextprotocol/serverInfo", None)
        if not kept["_meta"]:
            del kept["_meta"]
    if "blob" in kept and "dynamic" in kept.get("uri", ""):  # the time of day, in base64
        kept["blob"] = "…"
    if "progress" in kept:  # a client may drop the last, which arrives with the result
        kept["progress"] = kept["progress"][:1]
    return kept


def is_same(one, other):
    """As text, since `==` ignores the order of members and takes 1, 1.0 and true for one value."""
    return json.dumps(one) == json.dumps(other)


def explanation(params, direct, ours):
    """The row of docs/compatibility.md that covers a difference."""
    error = ours.get("error", {})
    refused = "error" in direct or direct["result"].get("isError")
    if error.get("code") == -31001 and "input schema" in error["message"] and refused:
        return "Invalid arguments"
    if params.get("name") == "get-env" and "result" in ours:
        return "Environment"
    if "result" not in direct or "result" not in ours:
        return None
    if "elicitation" in params.get("name", "") or "sampling" in params.get("name", ""):
        return "Input rounds" if is_same(direct["result"], ours["result"]) else None
    if "tools" in direct["result"]:
        theirs, own = (list(map(in_either_era, each["result"]["tools"])) for each in (direct, ours))
        if is_same(theirs, own):
            return "Schema keywords"
        tools = [{n: v for n, v in each.items() if n != "execution"} for each in theirs]
        return "Older tasks" if is_same(tools, own) else None
    return None


def in_either_era(tool):
    """The SDKs order a schema's outermost keywords by era. Every order within them still counts."""
    schemas = tool.keys() & {"inputSchema", "outputSchema"}
    return tool | {name: dict(sorted(tool[name].items())) for name in schemas}


def fresh(gateway, folder):
    """The same repository for each run, and no memory."""
    shutil.rmtree(folder, ignore_errors=True)
    script = (
        'git init -q -b main "$0" && cd "$0" && git config user.name agent'
        " && git config user.email agent@example.com && echo one > notes && git add notes"
        " && git commit -qm First && echo two >> notes"
    )
    environment = {"PATH": os.defpath, "HOME": str(gateway.agent_home)}
    subprocess.run(
        [*gateway.as_agent, "sh", "-c", script, folder], check=True, cwd="/", env=environment
    )


def untried(steps, listings):
    named = {params.get("name") or params.get("uri") for _, params in steps}
    offered = [
        each["uri" if kind == "resources" else "name"]
        for listing in listings
        for kind in ("tools", "resources", "prompts")
        for each in listing.get("result", {}).get(kind, [])
    ]
    return [name for name in offered if name not in named]


def check(gateway, plan):
    name, folder = plan.__name__, str(gateway.agent_home / "work")
    arguments = {"filesystem": [folder], "time": ["--local-timezone", "UTC"]}.get(name, [])
    command, store = [*server_command(name), *arguments], f"{folder}/memory.jsonl"
    fresh(gateway, folder)
    gateway.declare(
        f'[servers.{name}]\ncommand = {json.dumps(command)}\ngrant = "allow"\nsampling = true\n'
        f'share = ["{folder}"]\nroots = ["{folder}"]\nenv = {{ MEMORY_FILE_PATH = "{store}" }}\n'
    )
    ours = gateway.connect_command(name)
    direct = [
        *gateway.as_agent,
        "env",
        "-i",
        f"PATH={os.defpath}",
        f"MEMORY_FILE_PATH={store}",
        *command,
    ]
    lists = [(method, {}) for method in LISTS[: 4 if name == "everything" else 1]]
    if name == "memory":
        lists.append(("resources/list", {}))
    listings = drive("python", "legacy", ours, lists)
    steps = lists + plan(folder)
    steps += [("resources/read", {"uri": uri}) for uri in untried(steps, listings) if "://" in uri]
    faults = [f"{each} is not tried" for each in untried(steps, listings)]
    for sdk, era in CLIENTS:
        outcomes = []
        for each in (direct, ours):
            fresh(gateway, folder)
            outcomes.append(comparable(drive(sdk, era, each, steps, [f"file://{folder}"])))
        tally = Counter()
        for (method, params), theirs, own in zip(steps, *outcomes, strict=True):
            verdict = "same" if is_same(theirs, own) else explanation(params, theirs, own)
            tally[verdict or "UNEXPLAINED"] += 1
            if verdict is None:
                faults.append(f"{sdk} {era} {method} {params}\n  {theirs!s:.900}\n  {own!s:.900}")
        print(
            f"{name:11}{sdk:11}{era:7}", ", ".join(f"{n} {k}" for k, n in tally.items()), flush=True
        )
    return faults


def main():
    plans = [everything, filesystem, memory, git, time]
    plans = [plan for plan in plans if plan.__name__ in sys.argv[1:]] or plans
    with Deployment(os.geteuid() == 0 and machine.enter(shutil.which("node"))) as gateway:
        gateway.serve()
        faults = [fault for plan in plans for fault in check(gateway, plan)]
        gateway.run("verify")
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
