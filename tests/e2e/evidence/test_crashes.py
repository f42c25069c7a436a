"""Recovery, the lock and a failing disk, with real processes and real filesystems."""

import contextlib
import errno
import os
import subprocess

import psutil
import pytest

from harness.client import code_of, eventually, text_of
from harness.gateway import puppet

CLAIM = "format = 1\n" + puppet() + "[limits]\napproval_wait_seconds = 0\n"
NEVER_ANSWERS = "result = None"


def journals(gateway):
    paths = (gateway.home / "evidence" / "journals").iterdir()
    return [path for path in paths if path.read_bytes().strip(b"\0")]


def kill_after_a_write(gateway):
    [launcher] = psutil.Process(gateway.launcher.pid).children()
    client, before = gateway.client(), len(gateway.received())
    client.start("run", code=f"{NEVER_ANSWERS} # {before}")
    eventually(lambda: len(gateway.received()) > before)
    launcher.kill()
    gateway.launcher.wait(60)
    gateway.launcher = None
    client.close()


def test_the_exit_of_the_gateways_process_after_the_write(deploy):
    gateway = deploy(CLAIM)
    kill_after_a_write(gateway)
    [journal] = journals(gateway)
    damaged = journal.with_name("damaged.journal")
    damaged.write_bytes(b"not a journal\n")
    done = gateway.run("recover", check=False)
    assert done.returncode == 1
    assert f"{journal.stem[:8]}  unknown" in done.stdout
    assert f"{damaged} is damaged, and kept" in done.stdout + done.stderr
    assert journals(gateway) == [damaged]
    assert len(gateway.received()) == 1


def test_a_start_after_a_crash(deploy):
    gateway = deploy(CLAIM)
    kill_after_a_write(gateway)
    [journal] = journals(gateway)
    gateway.serve()
    assert journals(gateway) == [], "it is settled by the time the gateway is ready"

    status = gateway.run("status")
    assert (
        f"The outcome of {journal.stem[:8]} (p / run) is unknown" in status.stdout + status.stderr
    )
    assert "LOOK: it may have run" in gateway.run("log", "--outcome", "unknown").stdout
    assert code_of(gateway.client().call("run", code=f"{NEVER_ANSWERS} # 0")) == -31003
    assert len(gateway.received()) == 1

    for command in ("serve", "recover"):  # a second holder of the lock
        done = gateway.run(command, check=False)
        assert done.returncode == 1
        assert "Another gateway holds the evidence" in done.stderr
    assert text_of(gateway.client().call("echo", text="still served")) == "still served"


def mount(*words):
    subprocess.run(["mount", *map(str, words)], check=True)


@pytest.fixture
def small(root, deploy):
    """A gateway that is not yet serving, whose evidence has a filesystem of 12 MiB."""
    gateway = deploy(CLAIM, serve=False)
    evidence = gateway.evidence = gateway.home / "evidence"
    owner = evidence.stat()
    options = f"size=12m,mode=700,uid={owner.st_uid},gid={owner.st_gid}"
    archive = (evidence / "archive.sqlite").read_bytes()
    (evidence / "archive.sqlite").unlink()
    mount("-t", "tmpfs", "-o", options, "tmpfs", evidence)
    (evidence / "archive.sqlite").write_bytes(archive)
    os.chown(evidence / "archive.sqlite", owner.st_uid, owner.st_gid)
    try:
        yield gateway
        gateway.check_evidence()
    finally:
        gateway.stop()
        subprocess.run(["umount", "--recursive", evidence], check=True)


@contextlib.contextmanager
def full(gateway):
    with (
        open(gateway.evidence / "filler", "wb", buffering=0) as filler,
        pytest.raises(OSError, match=os.strerror(errno.ENOSPC)),
    ):
        while True:
            filler.write(bytes(1 << 16))
    yield
    os.unlink(filler.name)


@contextlib.contextmanager
def read_only(gateway):
    """Linux remounts nothing that is open for writing, as a running gateway's archive is."""
    if gateway.launcher:
        folder = gateway.evidence / "journals"
        mount("--bind", "-o", "ro", folder, folder)
    else:
        folder = gateway.evidence
        mount("-o", "remount,ro", folder)
    yield
    mount("-o", "remount,rw" + ",bind" * (folder != gateway.evidence), folder)


def assert_refused(gateway, client, why):
    before = len(gateway.received())
    for _ in range(3):
        response = client.call("echo", text="lost")
        assert code_of(response) == -31011
        assert why in response["error"]["message"].lower()
    assert len(gateway.received()) == before


def assert_resumes(client):
    """No operator's command is run, since each makes the gateway try its disk again."""
    eventually(lambda: "result" in client.call("echo", text="back"))


def test_a_disk_that_fills_or_turns_read_only_stops_calls_until_it_is_mended(small):
    client = small.serve().client()
    assert_resumes(client)
    for trouble, why in ((full, "full"), (read_only, "read-only")):
        with trouble(small):
            assert_refused(small, client, why)
        assert text_of(client.call("echo", text="at once")) == "at once"
    assert [row.get("code") for row in small.calls()] == [None, *([-31011] * 3 + [None]) * 2]


@pytest.mark.parametrize(("trouble", "why"), [(full, "full"), (read_only, "read-only")])
def test_a_start_after_a_crash_on_such_a_disk(small, trouble, why):
    kill_after_a_write(small.serve())
    for index in small.evidence.glob("*-shm"):  # SQLite must then find room for a new one
        index.unlink()
    with trouble(small):
        client = small.serve().client()
        assert_refused(small, client, why)
        status = small.run("status")
        assert f"its disk is {why}" in status.stdout + status.stderr
    assert_resumes(client)
    outcomes = [row["outcome"] for row in small.calls()]
    assert (outcomes[0], outcomes[-1], set(outcomes[1:-1])) == ("unknown", "succeeded", {"denied"})
