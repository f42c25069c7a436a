"""Shows that the gateway passes valid arguments for every tool of many published servers.

Each server's tool list is served by a stand-in that records its calls, since the real one would
need an account. It fails if a call is refused, or arrives with any value or digit changed.
"""

import argparse
import json
import os
import shutil
import sys
from collections import Counter
from pathlib import Path
from random import Random

from harness import machine
from harness import puppet as puppet_server
from harness.gateway import Gateway, puppet
from scripts.support.published_servers import TABLE, gather
from scripts.support.valid_arguments import valid_arguments

CACHE = machine.CHECKOUT / ".tools" / "published"


def as_written(text):
    """JSON in which numbers keep their digits, and differ from strings and booleans."""
    return json.loads(text, parse_float=lambda n: ("fraction", n), parse_int=lambda n: ("int", n))


def numbers_in(value):
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from numbers_in(item)
    elif isinstance(value, float) or (isinstance(value, int) and abs(value) >= 2**53):
        yield "fractions" if isinstance(value, float) else "wide integers"


def check(gateway, name, tools, era, options, tally):
    """Yields each fault."""
    client, random = gateway.client(name, era), Random(f"{options.seed} {name} {era}")
    listed = client.request("tools/list")["result"]["tools"]
    if [json.dumps(e["inputSchema"]) for e in listed] != [
        json.dumps(e["inputSchema"]) for e in tools
    ]:
        yield "the client sees other schemas than the server lists"
    sent = []
    for tool in tools:
        for number in range(options.calls):
            arguments = valid_arguments(tool["inputSchema"], random, whole=number % 2 == 0)
            if arguments is None:
                yield f"{tool['name']}: no valid arguments were found"
                continue
            tally.update(["calls", *numbers_in(arguments)])
            answer = client.call(tool["name"], **arguments)
            if "result" in answer:
                sent.append((tool["name"], as_written(json.dumps(arguments))))
            else:
                yield f"{tool['name']} was refused: {answer['error']['message']}\n  {arguments}"
    client.close()
    lines = (gateway.home / "servers" / name / "received").read_bytes().splitlines()
    calls = [e["params"] for e in map(as_written, lines) if e.get("method") == "tools/call"]
    for own, theirs in zip(sent, calls, strict=True):
        if own != (theirs["name"], theirs["arguments"]):
            yield f"{own[0]} was changed:\n  {own[1]}\n  {theirs['arguments']}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lists", type=Path, default=CACHE / "lists", help="kept between runs")
    parser.add_argument("--calls", type=int, default=4, help="for each tool, in each revision")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    CACHE.mkdir(parents=True, exist_ok=True)
    if os.geteuid() or not shutil.which("node") or not machine.enter(shutil.which("node")):
        sys.exit("This needs Node, and root to confine the servers.")
    paths = gather(options.lists, CACHE)
    lists = {path.stem: json.loads(path.read_text())["tools"] for path in paths}
    faults = ["A server gave no list."] * (len(TABLE["npm"]) + len(TABLE["pypi"]) - len(lists))
    tally = Counter(servers=len(lists), tools=sum(map(len, lists.values())))
    own_tools = {each["name"] for each in puppet_server.TOOLS}
    for era in ("legacy", "modern"):
        with Gateway(separate=True) as gateway:
            gateway.declare("".join(puppet(name, era) for name in lists))
            for name, tools in lists.items():
                # The stand-in lists its own tools first, so one of the same name would move.
                tools.sort(key=lambda tool: tool["name"] not in own_tools)
                drop = list(own_tools - {each["name"] for each in tools})
                gateway.instruct(name, tools=tools, drop=drop, on={"tools/call": "pass"})
            gateway.run("review", "--yes")
            gateway.serve()
            for name, tools in lists.items():
                found = list(check(gateway, name, tools, era, options, tally))
                print(f"{name:48}{era:8}{len(tools):4} tools, {len(found)} faults", flush=True)
                faults += (f"{name} ({era}): {fault:.1500}" for fault in found)
    print(", ".join(f"{count} {what}" for what, count in tally.items()))
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
