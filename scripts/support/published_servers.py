"""Gathers the tool lists of the servers in `published_servers.toml`, and keeps them as JSON.

No install script runs. Each server runs as `nobody`, with dummy credentials and no network.
"""

import json
import os
import queue
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from harness import machine
from harness.client import Client

TABLE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
UV = machine.CHECKOUT / ".tools" / "bin" / "uv"
NOBODY = 65534


def gather(lists, installs):
    """Every list, of which only those not yet in `lists` are made. Needs `machine.enter`."""
    lists.mkdir(parents=True, exist_ok=True)
    gathered = []
    for registry in ("npm", "pypi"):
        for spec, entry in TABLE[registry].items():
            package, version = re.split(r"(?<=.)@|==", spec)
            path = lists / f"{re.sub(r'[^a-z0-9]+', '-', package).strip('-')}.json"
            if not path.exists() or json.loads(path.read_text())["version"] != version:
                try:
                    programs = (_npm if registry == "npm" else _pypi)(installs, spec)
                    listed = _list_tools(programs, entry)
                except (subprocess.SubprocessError, AssertionError, OSError, queue.Empty) as error:
                    print(f"{spec} gave no list: {error!r}", file=sys.stderr)
                    continue
                about = {"registry": registry, "package": package, "version": version}
                path.write_text(json.dumps(about | listed, indent=1))
            gathered.append(path)
    return gathered


def _npm(installs, _spec):
    """One tree for all, since they share most of their libraries."""
    folder, wanted = installs / "npm", " ".join(TABLE["npm"])
    stamp = folder / "installed"
    if not stamp.exists() or stamp.read_text() != wanted:
        folder.mkdir(parents=True, exist_ok=True)
        options = ["--ignore-scripts", "--no-audit", "--no-fund", "--legacy-peer-deps"]
        command = ["npm", "install", "--loglevel=error", "--prefix", folder, *options]
        if subprocess.run([*command, *TABLE["npm"]]).returncode:
            sys.exit("npm could not install the servers.")
        stamp.write_text(wanted)
    return folder / "node_modules" / ".bin"


def _pypi(installs, spec):
    folder = installs / spec.replace("==", "-")
    subprocess.run([UV, "venv", "-q", "--allow-existing", "-p", sys.executable, folder], check=True)
    subprocess.run([UV, "pip", "install", "-q", "--no-build", "-p", folder, spec], check=True)
    return folder / "bin"


def _list_tools(programs, entry):
    program, *arguments = entry["run"].split()
    confined = [shutil.which("unshare"), "--net", "--pid", "--kill-child", shutil.which("setpriv")]
    confined += [f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
    with tempfile.TemporaryDirectory() as home:
        os.chown(home, NOBODY, NOBODY)
        env = {"HOME": home, "PATH": f"{Path(shutil.which('node')).parent}:/usr/bin:/bin"}
        env |= dict.fromkeys(entry.get("env", ()), "dummy@example.invalid")
        command = [*confined, programs / program, *arguments]
        client = Client(command, "legacy", env=env, cwd=home, stderr=subprocess.DEVNULL)
        try:
            tools, cursor = [], {}
            while cursor is not None:
                answer = client.request("tools/list", **cursor)
                assert "result" in answer, answer
                page = answer["result"]
                tools += page["tools"]
                cursor = {"cursor": page["nextCursor"]} if page.get("nextCursor") else None
        finally:
            client.close()
    return {"instructions": client.hello["result"].get("instructions"), "tools": tools}
