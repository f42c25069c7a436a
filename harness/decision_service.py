"""A running `serve-decisions`, which desktops join through the real commands."""

import re
import subprocess
import time


class DecisionService:
    """It decides by the claim of the deployment `central`, on a free port of loopback."""

    def __init__(self, central, authority, *options):
        self.central, self.log = central, central.folder / f"decisions-{id(self)}.log"
        self.principal = central.json("desktops", "list")["principal"]
        words = ["serve-decisions", "--listen", "127.0.0.1:0", "--cert", authority.issue()]
        with self.log.open("w") as log:
            self.process = subprocess.Popen([*central.command, *words, *options], stderr=log)
        while not (url := re.search(r"https://\S+:(\d+)/decide", self.log.read_text())):
            if self.process.poll() is not None:
                raise AssertionError(f"the service did not start:\n{self.log.read_text()}")
            time.sleep(0.02)
        self.port = int(url[1])
        self.table = (
            f'[decision]\nurl = "{url[0]}"\nca_file = "{authority.ca_file}"\n'
            f'principal = "{self.principal}"\ntimeout_seconds = 60\n'
        )

    def join(self, name, desktop):
        """Returns the desktop's credential. Its claim still needs `table`."""
        ours = self.central.home / "trust-policy.json"
        desktop.run("keys", "trust", ours, "--principal", self.principal, "--purpose", "decision")
        token = self.enrol(name, desktop)
        desktop.run("secret", "set", "_decision", "TOKEN", stdin=token)
        return token

    def enrol(self, name, desktop):
        theirs = desktop.home / "trust-policy.json"
        return self.central.run("desktops", "add", name, theirs).stdout.strip()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait(60)
