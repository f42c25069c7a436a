"""An archive that is lost, rolled back, damaged or on read-only media, and a frozen launcher."""

import contextlib
import grp
import json
import os
import pwd
import random
import shutil
import subprocess

import psutil
import pytest

from ecl_sidecar.control.client import halt_calls
from ecl_sidecar.evidence.queries import FIRST, Queries
from ecl_sidecar.process import fork
from ecl_sidecar.spawner.main import evidence_mutex
from harness.auditor import copy_of, instance_at, run, verify
from harness.client import code_of, eventually, text_of
from harness.gateway import puppet

CALLS, PAGE = 30, 4096
ARCHIVE = "evidence/archive.sqlite"


@pytest.fixture(scope="module")
def halted(deploy_for_module):
    """Stopped after some calls and a halt. `backup` is its evidence folder from before those."""
    gateway = deploy_for_module(puppet(), separate=False, serve=False)
    gateway.backup = shutil.copytree(gateway.home / "evidence", gateway.folder / "backup")
    client = gateway.serve().client()
    for number in range(CALLS):
        client.call("echo", text=str(number))
    gateway.run("halt", "for now")
    gateway.stop()
    return gateway


@pytest.fixture
def home(halted, tmp_path):
    return copy_of(halted, tmp_path)


def restore_backup(home, backup):
    shutil.rmtree(home / "evidence")
    shutil.copytree(backup, home / "evidence")


LOSSES = {
    "deleted": lambda home, backup: (home / ARCHIVE).unlink(),
    "emptied": lambda home, backup: (home / ARCHIVE).write_bytes(b""),
    "overwritten": lambda home, backup: (home / ARCHIVE).write_bytes(b"rubbish\n" * 2000),
    "folder deleted": lambda home, backup: shutil.rmtree(home / "evidence"),
    "folder restored": restore_backup,
}


def attention(home):
    return " ".join(run("status", "--json", home=home).json["attention"])


@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_fails_verify_and_lifts_no_halt(halted, home, loss):
    head = verify(home=home).json["chain"]["head"]
    LOSSES[loss](home, halted.backup)
    left = [path.read_bytes() for path in home.glob(ARCHIVE)]
    found = verify(home=home)
    assert (found.status, found.findings[0]) == (1, "archive-lost")
    assert "Halted by" in attention(home) and "recover --new-chain" in attention(home)
    assert run("resume", home=home).status == run("recover", home=home).status == 1

    assert "Calls are halted" in run("recover", "--new-chain", home=home).out
    assert [each.read_bytes() for each in home.glob("evidence/earlier/*/archive.sqlite")] == left
    rows = run("log", "--json", home=home).json
    assert [row["outcome"] for row in rows] == ["new-chain", "trust-policy", "review"]
    assert run("show", rows[0]["id"], "--json", home=home).json["change"]["earlier_head"] == head
    found = verify(home=home)
    assert found.status == 0 and "earlier archive" in " ".join(found.json["limits"])
    assert run("resume", home=home).status == 0


def test_a_whole_archive_is_not_given_up_and_gains_a_checkpoint(home):
    shutil.rmtree(home / "checkpoint")  # as 0.1.0 left it
    assert "no new chain is needed" in run("recover", "--new-chain", home=home).err
    (home / ARCHIVE).rename(home / "away")
    assert verify(home=home).findings[0] == "archive-lost"
    (home / "away").rename(home / ARCHIVE)
    assert verify(home=home).status == 0


def test_a_loss_under_a_running_gateway_stops_calls_until_a_new_chain(deploy):
    gateway = deploy(puppet())
    client = gateway.client()
    client.call("echo", text="lost")
    gateway.run("status")
    (gateway.home / ARCHIVE).unlink()
    assert "it is missing" in gateway.run("status").stdout
    refused = client.call("echo", text="refused")
    assert code_of(refused) == -31011 and "status" in refused["error"]["message"]
    gateway.run("recover", "--new-chain")
    assert text_of(client.call("echo", text="again")) == "again"
    assert [row["outcome"] for row in gateway.calls()] == ["denied", "succeeded"]
    assert gateway.json("verify")["verdict"] == "verified"


def entries(path):
    queries, found = Queries(path), {}
    while page := queries.page(max(found, default=FIRST)):
        found |= {each.position: each.entry() for each in page}
    return found


@pytest.mark.parametrize("filling", [bytes, random.Random(1).randbytes])
def test_any_bad_page_costs_only_the_entries_on_it_and_those_are_named(home, filling):
    path = home / ARCHIVE
    data, whole = path.read_bytes(), entries(path)
    for start in range(0, len(data), PAGE):
        path.write_bytes(data[:start] + filling(PAGE) + data[start + PAGE :])
        damage, found = Queries(path).check(), entries(path)
        named = {n for first, last in damage.unreadable for n in range(first, last + 1)}
        lost = {n for n in whole if n not in found or found[n].body != whole[n].body}
        assert damage.describe() and named == lost and len(lost) <= 3, (start // PAGE, lost)


def test_the_commands_save_what_a_damaged_archive_still_has(home, tmp_path):
    call = run("log", "--json", "--tool", "echo", home=home).json[0]["id"]
    with open(home / ARCHIVE, "r+b") as file:
        file.write(bytes(PAGE))
    assert "is damaged" in attention(home) and "Halted by" in attention(home)
    listed = run("log", "--json", "--tool", "echo", home=home)
    assert (listed.status, len(listed.json), "is damaged" in listed.err) == (1, CALLS, True)
    assert "succeeded" in run("show", call, home=home).out
    found = verify(home=home)
    assert (found.status, found.json["totals"]["verified"]) == (1, CALLS)
    assert "is damaged" in run("export", tmp_path / "out", home=home).err
    assert verify(tmp_path / "out").json["totals"]["verified"] == CALLS
    assert verify(tmp_path / "out").status == 0
    assert run("recover", "--new-chain", home=home).status == verify(home=home).status == 0


@contextlib.contextmanager
def read_only(folder):
    subprocess.run(["mount", "--bind", "-o", "ro", folder, folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", folder], check=True)


@pytest.mark.parametrize("crash", ["none", "log", "log and index"])
def test_read_only_media_are_read_in_full(root, home, tmp_path, crash):
    if crash != "none":
        with Queries(home / ARCHIVE)._connected():  # a reader keeps the commit in the log
            run("resume", home=home)
        assert (home / f"{ARCHIVE}-wal").stat().st_size
    if crash == "log":
        (home / f"{ARCHIVE}-shm").unlink()
        (home / "turn.lock").unlink()
    with read_only(home):
        last = run("log", "--json", home=home).json[-1]
        assert last["outcome"] == ("halted" if crash == "none" else "resumed")
        assert run("show", last["id"], home=home).status == 0
        assert verify(home=home).json["verdict"] == "verified"
        assert run("export", tmp_path / "out", home=home).out.startswith(f"Exported {CALLS} ")
    assert verify(tmp_path / "out").status == 0


@pytest.mark.parametrize("then", ["resume", "kill"])
def test_a_halt_holds_on_a_frozen_launcher(deploy, then):
    gateway = deploy(puppet())
    client = gateway.client()
    client.call("echo", text="before")
    [launcher] = psutil.Process(gateway.launcher.pid).children()[:1]
    launcher.suspend()
    try:
        waiting = client.start("echo", text="while frozen")
        assert "does not answer" in gateway.run("halt", "it is stuck").stdout
    finally:
        getattr(launcher, then)()
    if then == "kill":
        gateway.launcher.wait(60)
        client.close()
        client = gateway.serve().client()
    else:
        assert "halted" in json.dumps(client.answer(waiting)["error"])
    assert "halted" in client.call("echo", text="after")["error"]["message"]
    assert len(gateway.received()) == 1
    [row] = eventually(lambda: gateway.json("log", "--outcome", "halted"))
    assert "it is stuck" in row["why"]
    gateway.run("resume")
    assert text_of(client.call("echo", text="again")) == "again"


def test_a_halt_does_not_wait_for_another_command(home):
    run("resume", home=home)
    with evidence_mutex(instance_at(home)):
        assert run("halt", home=home).status == 0
    assert "Halted by" in attention(home)


@pytest.mark.parametrize("left", [b"", b"\n"])
def test_an_emptied_archive_is_a_loss_though_its_log_holds_the_head(home, left):
    with Queries(home / ARCHIVE)._connected():
        run("resume", home=home)
    wal = (home / f"{ARCHIVE}-wal").read_bytes()
    (home / ARCHIVE).write_bytes(left)
    assert verify(home=home).findings[:1] == ["archive-lost"]
    assert (home / f"{ARCHIVE}-wal").read_bytes() == wal


def test_an_operator_who_is_not_root_halts_a_frozen_launcher(root, deploy):
    gateway = deploy(puppet(), serve=False)
    identity, nobody = gateway.home / "instance.json", pwd.getpwnam("nobody")
    group = {"operator_group": grp.getgrgid(nobody.pw_gid).gr_name}
    identity.write_text(json.dumps(json.loads(identity.read_text()) | group))
    shutil.rmtree(gateway.home / "checkpoint")
    client = gateway.serve().client()
    client.call("echo", text="before")
    launcher = psutil.Process(gateway.launcher.pid).children()[0]
    instance = instance_at(gateway.home)

    def as_operator():
        os.setgid(nobody.pw_gid)
        os.setuid(nobody.pw_uid)
        return 0 if "does not answer" in halt_calls(instance, "") else 1

    launcher.suspend()
    try:
        waiting = client.start("echo", text="while frozen")
        assert os.waitpid(fork(as_operator), 0)[1] == 0
    finally:
        launcher.resume()
    assert "halted" in client.answer(waiting)["error"]["message"]
    assert gateway.json("status")["halted"]["by"] == "nobody"
    gateway.run("resume")
    assert "result" in client.call("echo", text="again")
