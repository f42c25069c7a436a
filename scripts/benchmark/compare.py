"""Times the gateway beside its peers in interleaved rounds, all in front of echo_server.py.

Peers come from PyPI into one virtual environment each. They run with an empty environment in a
network namespace that has only loopback, which needs Linux user namespaces or root.
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

HERE = Path(__file__).resolve().parent
SERVER = [str(Path(sys.executable).resolve()), str(HERE.parents[1] / "harness" / "echo_server.py")]
TOOLS = HERE.parents[1] / ".tools"
OFFLINE = ["unshare", "--net"] + (["--map-current-user"] if os.geteuid() else [])
QUIET = {"PATH": os.defpath, "LANG": "C.UTF-8", "FASTMCP_CHECK_FOR_UPDATES": "off"}

Figures = dict[str, float]


def installed(name: str, *requirements: str) -> Path:
    venv, uv = TOOLS / "peers" / name, [TOOLS / "bin/uv", "-q", "--cache-dir", TOOLS / "cache"]
    if not (venv / "ready").exists():
        subprocess.run([*uv, "venv", "--clear", "--python", SERVER[0], venv], check=True)
        install = ["pip", "install", "--compile-bytecode", "--python", venv]
        subprocess.run([*uv, *install, *requirements], check=True)
        (venv / "ready").touch()
    return venv / "bin"


def floor(state: Path) -> list[object]:
    return [installed("floor", "cryptography") / "python", HERE / "floor.py", state, *SERVER]


def fastmcp(state: Path) -> list[object]:
    """A plain proxy: no decision, no evidence."""
    program = (
        "from fastmcp.server import create_proxy;"
        "from fastmcp.client.transports import StdioTransport as T;"
        f"create_proxy(T({SERVER[0]!r}, {SERVER[1:]!r})).run(show_banner=False)"
    )
    return [installed("fastmcp", "fastmcp==4.2.12") / "python", "-c", program]


def obsigno(state: Path) -> list[object]:
    """Policy and a signed entry after the result, never flushed."""
    rules = [{"id": tool, "effect": "allow", "tool": tool} for tool in ("echo", "blob")]
    (state / "policy.json").write_text(json.dumps({"rules": rules}))
    program = installed("obsigno", "obsigno==0.3.0") / "obsigno-mcp"
    return [program, "--policy", "policy.json", "--server-id", "s", "--", *SERVER]


def vaara(state: Path) -> list[object]:
    """Policy and signed receipts before and after the call, flushed now and then."""
    curve = ["-algorithm", "EC", "-pkeyopt", "ec_paramgen_curve:P-256"]
    subprocess.run(["openssl", "genpkey", *curve, "-out", state / "key.pem"], check=True)
    return [
        installed("vaara", "vaara==2.15.0", "cbor2", "cryptography", "rfc8785") / "vaara-mcp-proxy",
        *("--upstream", SERVER[0], "--upstream-arg", SERVER[1], "--db", "audit.db"),
        *("--allow-tool", "echo", "--allow-tool", "blob"),
        *("--attest-signing-key", "key.pem", "--attest-receipts-dir", "receipts"),
    ]


PEERS: dict[str, Callable[[Path], list[object]]] = {
    "direct": lambda state: list(SERVER),
    **{peer.__name__: peer for peer in (floor, fastmcp, obsigno, vaara)},
}


def measure(name: str, ours: list[str], calls: int) -> Figures:
    with tempfile.TemporaryDirectory(dir="/var/tmp") as state:
        command = ours if name == "ours" else [*OFFLINE, *map(str, PEERS[name](Path(state)))]
        run = subprocess.run(
            [sys.executable, HERE / "drive.py", "--json", f"--calls={calls}", "--", *command],
            cwd=state,
            env=None if name == "ours" else QUIET | {"HOME": state},
            capture_output=True,
            text=True,
        )
    if run.returncode:
        sys.exit(f"{name} failed: {run.stderr[-1500:]}")
    figures: Figures = json.loads(run.stdout)
    return figures


def compare(peers: list[str], ours: list[str], rounds: int, calls: int) -> dict[str, Figures]:
    """The median of each figure over the rounds."""
    names = [*peers, "ours"]
    runs: dict[str, list[Figures]] = {name: [] for name in names}
    for seed in range(rounds):
        for name in random.Random(seed).sample(names, len(names)):
            runs[name].append(measure(name, ours, calls))
    return {
        name: {key: statistics.median(run[key] for run in done) for key in done[0]}
        for name, done in runs.items()
    }
