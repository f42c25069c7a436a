"""Runs the official suite's server scenarios on one server, directly and through the gateway.

The suite speaks only HTTP, so a bridge stands before the stdio command in both cases. The script
fails if the gateway loses a check that docs/compatibility.md does not explain.
"""

import contextlib
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ecl_sidecar import linux
from harness import machine
from harness.deployment import Deployment
from harness.sdks import NODE

SUITE = machine.CHECKOUT / ".tools" / "conformance"
REFEREE = SUITE / "node_modules" / "@modelcontextprotocol" / "conformance"
BRIDGE = SUITE / "node_modules" / "supergateway" / "dist" / "index.js"
PORT = 8000

SERVERS = {"2025-11-25": ("legacy", "modern"), "2026-07-28": ("modern",)}
"""For each revision of the client, the eras of the fixture. The first is also run directly."""

EXPLAINED = [
    ("Unknown methods", "-method-not-found-404", "code -31007"),
    ("Older methods", "-method-not-found-404-(initialize|ping)$", "HTTP 200 and code undefined"),
    ("Deadlines", "-no-independent-requests-on-stream$", "Failed to receive"),
    ("Deadlines", "-no-log-without-loglevel$", "failed to yield"),
    ("Deadlines", "-subscription-(ack|id)$", "Failed to open"),
]
"""Rows of docs/compatibility.md, each with a pattern for a check's id and words of its failure."""


def fixture(era):
    return [NODE, str(SUITE / "fixture.mjs"), era]


@contextlib.contextmanager
def bridged(command):
    """The URL at which a stdio command is served."""
    options = ["--outputTransport", "streamableHttp", "--stateful", "--logLevel", "none"]
    options += ["--port", str(PORT), "--stdio", f"exec {shlex.join(command)}"]
    with subprocess.Popen([NODE, BRIDGE, *options], stdin=subprocess.PIPE, cwd="/") as bridge:
        try:
            while True:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", PORT)) == 0:
                        break
                if bridge.poll() is not None:
                    sys.exit("The bridge did not start.")
                time.sleep(0.1)
            yield f"http://127.0.0.1:{PORT}/mcp"
        finally:
            bridge.terminate()


def scored_scenarios(revision):
    requirements = (REFEREE / "requirements" / f"{revision}.yaml").read_text()
    return re.search(r"^server:\n((?:  - .+\n)+)", requirements, re.M)[1].split()[1::2]


def failures(revision, command):
    """For each scenario that the revision requires, its failed checks and their messages."""
    with bridged(command) as url, tempfile.TemporaryDirectory() as folder:
        options = ["--url", url, "--requirements", revision, "--timeout", "120000", "-o", folder]
        done = subprocess.run(
            [NODE, REFEREE / "dist" / "index.js", "server", *options],
            capture_output=True,
            text=True,
        )
        found = {}
        for scenario in scored_scenarios(revision):
            reports = list(Path(folder).glob(f"server-{scenario}-????-??-??T*/checks.json"))
            if not reports:
                sys.exit(f"The suite did not run {scenario}:\n{done.stderr[-3000:]}")
            found[scenario] = {
                check["id"]: check.get("errorMessage", "")
                for check in json.loads(reports[0].read_text())
                if check["status"] == "FAILURE"
            }
        return found


def explanation(check, message):
    rows = (row for row, ids, words in EXPLAINED if re.search(ids, check) and words in message)
    return next(rows, None)


def report(title, found, direct):
    """Prints the score, and returns the number of losses that nothing explains."""
    print(f"{title}: {sum(not failed for failed in found.values())} of {len(found)}")
    unexplained = 0
    for scenario, failed in found.items():
        for check, message in failed.items():
            verdict = explanation(check, message) or (check in direct[scenario] and "Also directly")
            unexplained += not verdict
            print(f"  {verdict or 'UNEXPLAINED'}: {scenario}, {check}: {message!r:.240}")
    sys.stdout.flush()
    return unexplained


def main():
    revisions = sys.argv[1:] or SERVERS
    if set(revisions) - set(SERVERS):
        sys.exit(f"usage: scripts/conformance [{' | '.join(SERVERS)}]")
    if os.geteuid() != 0 or not machine.enter(NODE):
        sys.exit("Run this as root: it makes accounts and a network that only it can see.")
    linux.unshare(linux.NEW_NETWORK)  # the bridge listens on every interface that there is
    linux.enable_loopback()
    unexplained = 0
    with Deployment(separate=True) as gateway:
        gateway.declare(
            "".join(
                f'[servers.{era}]\ncommand = {json.dumps(fixture(era))}\ngrant = "allow"\n'
                'sampling = true\nroots = ["/test/root"]\n'
                for era in ("legacy", "modern")
            )
        )
        gateway.serve()
        for revision in revisions:
            direct = failures(revision, fixture(SERVERS[revision][0]))
            report(f"{revision} client, directly", direct, direct)
            for era in SERVERS[revision]:
                found = failures(revision, gateway.connect_command(era))
                unexplained += report(f"{revision} client, gateway, {era} server", found, direct)
        gateway.run("verify")
    sys.exit(f"Checks lost without an explanation: {unexplained}." if unexplained else 0)


if __name__ == "__main__":
    main()
