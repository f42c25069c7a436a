"""The current code opens, verifies and serves the deployments that earlier releases made.

`scripts/store-release` made each one with a release's own code. They are what users have on disk,
so a failure here calls for a change in the product, and the stored files stay as they are. The
tests use only the command line, the MCP wire and files, so they hold however the code is arranged.
They need root, to restore each deployment at its own paths and with its own accounts.
"""

import contextlib
import hashlib
import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from harness.client import Client, code_of, eventually, text_of

STORED = Path(__file__).parents[1] / "fixtures/released"
DEPLOYMENTS = sorted(STORED.glob("*/*.tar.gz"))
TOP = "/srv/ecl-sidecar"
PROGRAM, HOME, CLOCK = f"{TOP}/bin/ecl-sidecar", f"{TOP}/alice", f"{TOP}/clock"
CONFIG, EXPORT = f"{HOME}/.cursor/mcp.json", f"{HOME}/export"
ENVIRONMENT = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8"}
NAMESPACES = ["--mount", "--net", "--pid"]
DENIED = -31001
MINUTE, YEAR = 60, 365 * 86_400

# The covered folders keep their other subfolders, since the checkout may be in one of them.
RESTORE = f"""
ip link set lo up
for top in /srv /var/lib; do
    cd $top
    mount -t tmpfs -o mode=755 tmpfs $top
    for each in *; do
        if [ -d "$each" ] && [ "$each" != ecl-sidecar ]; then
            mount --mkdir --no-canonicalize --rbind "$each" "$top/$each"
        fi
    done
done
mount -t tmpfs -o mode=755 tmpfs /run
cp -a /etc /run/etc
mount --bind /run/etc /etc
rm -rf /etc/ecl-sidecar /etc/shadow /etc/gshadow
tar --extract --preserve-permissions --numeric-owner --touch --directory / --file "$1"
ln -s "$2" {PROGRAM}
echo restored
read -r _
"""

# Linux has no namespace for the date, so Python loads this as `sitecustomize` to change it. It
# takes effect only if the launcher inherits PYTHONPATH and reads the date from the module `time`.
SET_CLOCK = """
import time
real = time.time_ns
shift = {date} * 10**9 - {now}
time.time_ns = lambda: real() + shift
time.time = lambda: time.time_ns() / 10**9
"""


class Restored:
    """A stored deployment at its own paths, in private namespaces that have only loopback.

    `facts` holds what the release was given and what it said. With `age`, the gateway's clock
    starts that many seconds after the deployment was stored.
    """

    def __init__(self, tar, age=None):
        self.facts = json.loads(tar.with_name(tar.name.replace(".tar.gz", ".json")).read_text())
        self._tar, self._age = tar, age
        self._cleanup = contextlib.ExitStack()

    def __enter__(self):
        with self._cleanup:
            program = Path(sys.executable).with_name("ecl-sidecar")
            unshare = ["unshare", *NAMESPACES, "--kill-child", "--mount-proc"]
            command = [*unshare, "sh", "-ec", RESTORE, "sh", self._tar, program]
            self._holder = self._start(command, stdin=subprocess.PIPE)
            assert self._holder.stdout.readline() == "restored\n"
            if self._age is not None:
                date = self.facts["stored_at"] + self._age
                self.path(CLOCK).mkdir()
                self.path(CLOCK).chmod(0o755)
                clock = self.path(CLOCK, "sitecustomize.py")
                clock.write_text(SET_CLOCK.format(date=date, now=time.time_ns()))
                clock.chmod(0o644)
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._holder.stdin.close()  # This ends every process in the namespaces.
        self._cleanup.close()

    def _start(self, command, **options):
        options |= {"stdout": subprocess.PIPE, "text": True, "env": ENVIRONMENT}
        return self._cleanup.enter_context(subprocess.Popen(command, **options))

    def _inside(self, user, *command):
        spaces = f"/proc/{self._holder.pid}/ns"
        entered = [f"--mount={spaces}/mnt", f"--net={spaces}/net"]
        entered += [f"--pid={spaces}/pid_for_children", f"--setuid={user}", f"--setgid={user}"]
        account = [f"HOME={HOME}"] if user else ["HOME=/", "SUDO_USER=alice"]
        return ["nsenter", *entered, "env", f"PYTHONPATH={CLOCK}", *account, *command]

    def path(self, *parts):
        """Returns the path by which this process reaches a file in the namespaces."""
        return Path(f"/proc/{self._holder.pid}/root{Path(*parts)}")

    def run(self, *words):
        """Runs a command as the operator, and returns its output."""
        command = self._inside(self.facts["operator_id"], PROGRAM, *words)
        done = subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT, timeout=60)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def json(self, *words):
        return json.loads(self.run(*words, "--json"))

    def serve(self):
        """Starts the remote server and the gateway, and returns when both take connections."""
        remote = self._start(self._inside(0, *self.facts["remote_command"]))
        service = self._start(self._inside(self.facts["operator_id"], PROGRAM, "serve"))
        assert remote.stdout.readline() == "ready\n"
        sockets = Path(f"/proc/{self._holder.pid}/net/unix")

        def listening():
            assert service.poll() is None, "the gateway did not start"
            return all(name in sockets.read_text() for name in ("agent.sock", "operator.sock"))

        eventually(listening)
        return self

    def connect(self, *command, era="modern"):
        client = Client(self._inside(self.facts["agent_id"], *command), era, env=ENVIRONMENT)
        self._cleanup.callback(client.close)
        return client

    def client(self, server):
        return self.connect(PROGRAM, "connect", server)

    def presented_tokens(self):
        """Returns the OAuth tokens that the remote server has been shown, oldest first."""
        return self.path(TOP, "servers/presented").read_text().splitlines()


def label(tar):
    return f"{tar.parent.name}-{tar.name.removesuffix('.tar.gz')}"


def sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


@pytest.fixture(scope="module", params=DEPLOYMENTS, ids=label)
def tar(request, root):
    return request.param


@pytest.fixture(params=sorted(STORED.glob("*/separate-accounts.tar.gz")), ids=label)
def one_tar(request, root):
    """Approvals and tokens expire alike in both layouts, so one of each release is enough."""
    return request.param


@pytest.fixture(scope="module")
def halted(tar):
    """This one is served as it was stored, and no test lifts its halt."""
    with Restored(tar) as deployment:
        yield deployment.serve()


@pytest.fixture(scope="module")
def resumed(tar):
    """This one is served after `resume`. Its old and new evidence must verify in the end."""
    with Restored(tar) as deployment:
        lock = deployment.path(deployment.facts["config"], "claim.lock")
        reviewed = lock.read_bytes()
        deployment.serve().run("resume")
        yield deployment
        assert lock.read_bytes() == reviewed
        head = deployment.facts["chain"]["head"]
        deployment.run("export", EXPORT)
        assert deployment.json("verify", EXPORT, "--head", head)["verdict"] == "verified"


def test_a_release_is_stored():
    assert DEPLOYMENTS


def test_status_has_the_stored_lock_and_state(halted):
    status, stored = halted.json("status"), halted.facts["status"]
    for name in ("lock_version", "lock_problem", "halted", "quarantined", "damaged"):
        assert status[name] == stored[name], name
    for name in ("name", "account", "grants", "problem"):
        assert [s[name] for s in status["servers"]] == [s[name] for s in stored["servers"]]
    assert not [line for line in status["attention"] if "claim" in line]


def test_the_log_has_every_stored_entry(halted):
    log, stored = halted.json("log", "-n", "0"), halted.facts["log"]
    assert [{name: row[name] for name in stored[0]} for row in log[: len(stored)]] == stored


def test_the_archive_verifies_through_the_stored_head(halted):
    report = halted.json("verify", "--head", halted.facts["chain"]["head"])
    assert (report["verdict"], report["chain"]["intact"]) == ("verified", True)


def test_the_stored_export_verifies(halted):
    report = halted.json("verify", EXPORT)
    assert report["verdict"] == "verified"
    assert report["chain"]["head"] == halted.facts["chain"]["head"]


def test_the_halt_still_holds(halted):
    response = halted.client("modern").call("echo", text="hello")
    assert code_of(response) == DENIED
    assert "halted" in response["error"]["message"]


def test_the_open_journal_is_recovered_as_unknown_and_not_sent_again(halted):
    facts = halted.facts
    (row,) = halted.json("log", "--outcome", "unknown")
    assert (row["id"], row["needs_a_look"]) == (facts["open_exchange"], True)
    received = halted.path(facts["state"], "servers/modern/stalled").read_text()
    assert received.splitlines() == [facts["stalled_text"]]


def test_the_modern_server_gets_its_secret_and_keeps_its_grants(resumed):
    client = resumed.client("modern")
    digest = text_of(client.call("secret_digest", text="TOKEN"))
    assert digest == sha256(resumed.facts["secrets"]["modern"])
    assert code_of(client.call("forbidden", text="hello")) == DENIED


def test_the_wrapped_entry_reaches_the_legacy_server_with_its_secret(resumed):
    entry = json.loads(resumed.path(CONFIG).read_text())["mcpServers"]["legacy"]
    assert entry["command"] == PROGRAM
    client = resumed.connect(entry["command"], *entry["args"], era="legacy")
    digest = text_of(client.call("secret_digest", text="TOKEN"))
    assert digest == sha256(resumed.facts["secrets"]["legacy"])


def test_the_remote_server_answers_with_no_new_sign_in(resumed):
    assert text_of(resumed.client("remote").call("echo", text="hello")) == "hello"
    assert resumed.presented_tokens()[0] in resumed.facts["tokens"].values()


def test_the_quarantined_result_can_be_released(resumed):
    held, client = resumed.facts["quarantined"], resumed.client("modern")
    assert client.call("ecl_fetch_released", quarantine_id=held["id"])["result"]["isError"]
    resumed.run("quarantine", "release", held["id"])
    assert text_of(client.call("ecl_fetch_released", quarantine_id=held["id"])) == held["text"]


def test_a_minute_later_the_timed_approval_and_the_access_token_serve(one_tar):
    with Restored(one_tar, age=MINUTE) as deployment:
        facts = deployment.facts
        deployment.serve().run("resume")
        local, remote = deployment.client("modern"), deployment.client("remote")
        assert deployment.json("status")["standing"] == facts["status"]["standing"]
        assert text_of(local.call("guarded", text="hello")) == "hello"
        assert text_of(remote.call("echo", text="hello")) == "hello"
        assert set(deployment.presented_tokens()) == {facts["tokens"]["access_token"]}


def test_years_later_the_approval_has_ended_and_the_refresh_token_serves(one_tar):
    with Restored(one_tar, age=30 * YEAR) as deployment:
        deployment.serve().run("resume")
        local, remote = deployment.client("modern"), deployment.client("remote")
        local.start("guarded", text="hello")
        assert text_of(remote.call("echo", text="hello")) == "hello"
        assert deployment.presented_tokens()[0] == deployment.facts["tokens"]["refresh_token"]
        (waiting,) = eventually(lambda: deployment.json("pending"))
        assert waiting["tool"] == "guarded"


def test_unwrap_restores_the_config(tar):
    with Restored(tar) as deployment:
        config, unwrapped = deployment.path(CONFIG), deployment.facts["unwrapped"]
        assert config.read_text() != unwrapped
        deployment.run("unwrap", "--yes")
        assert config.read_text() == unwrapped
        servers = deployment.json("status")["servers"]
        assert [each["name"] for each in servers] == ["modern", "remote"]
