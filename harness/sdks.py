"""The official SDK clients, and the published servers that the locked environments hold."""

import json
import shutil
import subprocess
import sys

from harness.deployment import BIN
from harness.machine import CHECKOUT

NODE = shutil.which("node")
MODULES = CHECKOUT / "harness" / "node" / "node_modules"
CLIENTS = [(sdk, era) for sdk in ("python", "typescript") for era in ("modern", "legacy")]


def server_command(name):
    if name in ("git", "time", "fetch"):
        return [str(BIN / f"mcp-server-{name}")]
    return [NODE, str(MODULES / "@modelcontextprotocol" / f"server-{name}" / "dist" / "index.js")]


def call(tool, /, **arguments):
    return "tools/call", {"name": tool, "arguments": arguments}


def drive(sdk, era, command, steps, roots=()):
    """The outcome of each step, as `drive_sdk.py` describes it."""
    drivers = {
        "python": [sys.executable, CHECKOUT / "harness" / "drive_sdk.py"],
        "typescript": [NODE, MODULES.with_name("drive.mjs")],
    }
    plan = json.dumps({"steps": steps, "roots": list(roots)})
    done = subprocess.run(
        [*drivers[sdk], era, *command], input=plan, capture_output=True, text=True, timeout=170
    )
    if done.returncode:
        raise AssertionError(f"the {sdk} client failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout)
