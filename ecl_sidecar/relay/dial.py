"""Opening a connection to the launcher, and starting one if this is a trial."""

import json
import os
import socket
import sys
import time

from ecl_sidecar.errors import Problem
from ecl_sidecar.paths import AGENT_SOCKET, IDENTITY_FILE, Layout, SocketAddress
from ecl_sidecar.relay.project import project_folders
from ecl_sidecar.wire import mcp

_START_SECONDS = 20
_IDLE_SECONDS = "60"


def dial(layout: Layout, name: str) -> socket.socket:
    if not (
        0 < len(name) <= 64 and name.isascii() and name.replace("-", "").replace("_", "").isalnum()
    ):
        status = _command(layout, "status")
        raise Problem(f"{name!a} is not the name of a server.", f"`sudo {status}` lists them.")
    try:
        return _open(layout, name)
    except PermissionError:
        raise Problem(
            f"This account may not use the gateway in {layout.config}.",
            "Run the client as the account that was given to `ecl-sidecar init --agent`.",
        ) from None
    except OSError:
        pass
    if not layout.exists():
        install = _command(layout, "install")  # `sudo` does not find the program before this
        raise Problem(
            f"There is no gateway in {layout.config}.",
            f"Ask the user to run `{install}` and then `add` this server, or to correct --home.",
        )
    with open(os.path.join(layout.config, IDENTITY_FILE), "rb") as file:
        if json.load(file).get("same_account"):
            return _start_trial(layout, name)
    serve = f"sudo {_command(layout, 'serve')}"
    install = "" if "--home" in layout.options else "`sudo ecl-sidecar install` or "
    raise Problem("The gateway is not running.", f"Ask the user to run {install}`{serve}`.")


def _command(layout: Layout, word: str) -> str:
    import shlex

    return shlex.join(["ecl-sidecar", *layout.options, word])


def _open(layout: Layout, name: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        with SocketAddress(layout.run, AGENT_SOCKET) as address:
            connection.connect(address)
    except OSError:
        connection.close()
        raise
    # As a notification, which a launcher that knows of no projects ignores.
    project = {"jsonrpc": "2.0", "method": mcp.PROJECT, "params": {"folders": project_folders()}}
    try:
        connection.sendall(f"{mcp.GREETING}{name}\n{json.dumps(project)}\n".encode())
    except OSError:  # the launcher has turned it away already, and says why
        return connection
    return connection


def _start_trial(layout: Layout, name: str) -> socket.socket:
    """Of several clients that start at once, one launcher gets the lock, and all use it."""
    import subprocess

    log = os.path.join(layout.state, "serve.log")
    command = [sys.executable, "-P", "-m", "ecl_sidecar", *layout.options, "serve"]
    launcher, next_start, deadline = None, 0.0, time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline:
        if (launcher is None or launcher.poll() is not None) and time.monotonic() > next_start:
            next_start = time.monotonic() + 2
            with open(log, "ab") as output:
                launcher = subprocess.Popen(
                    [*command, "--idle-exit", _IDLE_SECONDS],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    cwd="/",
                    start_new_session=True,
                )
        try:
            return _open(layout, name)
        except OSError:
            time.sleep(0.02)
    raise Problem("The gateway did not start.", f"Ask the user to read {log}.")
