"""A throwaway gateway, set up and run through the real commands."""

import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from ecl_sidecar.admin.accounts import find_account
from harness.machine import make_user

BIN = Path(sys.executable).parent


class Deployment:
    """With `separate`, which needs `machine.enter`, each part has its own account."""

    def __init__(self, separate, program=BIN / "ecl-sidecar", within="/var/tmp"):
        self.folder = Path(tempfile.mkdtemp(prefix="ecl-", dir=within))
        self.folder.chmod(0o755)
        self.home, self.separate = self.folder / "gateway", separate
        self.command = [str(program), "--home", str(self.home)]
        self.launcher = None
        self.agent_home = self.folder / "agent"
        if separate:
            name = f"agent-{secrets.token_hex(3)}"
            make_user(name, self.agent_home)
            self.agent = find_account(name)
            ids = [f"--reuid={self.agent.uid}", f"--regid={self.agent.gid}", "--clear-groups"]
            self.as_agent = [shutil.which("setpriv"), *ids, "--inh-caps=-all", "--"]
            self.run("init", "--agent", name)
        else:
            self.agent_home.mkdir()
            self.as_agent = []
            self.run("init", "--same-account")

    def run(self, *words, stdin="", check=True):
        """One command, as the operator."""
        command = [*self.command, *map(str, words)]
        done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=170)
        if (check and done.returncode) or "Traceback" in done.stderr:
            raise AssertionError(f"{words} gave {done.returncode}:\n{done.stdout}{done.stderr}")
        return done

    def json(self, *words):
        return json.loads(self.run(*words, "--json").stdout)

    def declare(self, claim):
        """Replaces the claim, and reviews it."""
        (self.home / "claim.toml").write_text(claim)
        return self.run("review", "--yes")

    def connect_command(self, name):
        return [*self.as_agent, *self.command, "connect", name]

    def serve(self, env=None):
        """Returns when the launcher says that it is ready."""
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.bind("")
            manager.settimeout(0.2)
            notify = {"NOTIFY_SOCKET": "@" + manager.getsockname()[1:].decode()}
            with open(self.folder / "serve.log", "ab") as log:
                self.launcher = subprocess.Popen(
                    [*self.command, "serve"],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=os.environ | notify | (env or {}),
                )
            while self.launcher.poll() is None:
                try:
                    manager.recv(64)
                except TimeoutError:
                    continue
                return self
        raise AssertionError(f"the launcher did not start:\n{self.service_log()}")

    def service_log(self):
        log = self.folder / "serve.log"
        return log.read_text() if log.exists() else ""

    def stop(self):
        if self.launcher:
            self.launcher.send_signal(signal.SIGTERM)
            self.launcher.wait(60)
            self.launcher = None

    def close(self):
        self.stop()
        shutil.rmtree(self.folder)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
