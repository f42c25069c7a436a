"""A server that takes too much of the machine harms only itself, and `status` names it."""

import json
import os
import subprocess

import pytest

from ecl_sidecar import linux
from harness.client import eventually, text_of
from harness.gateway import puppet
from harness.inside import value

LIMITS = {
    "memory": "memory_mib = 200",
    "processes": "processes = 30",
    "temp": "temp_mib = 8",
    "home": "home_mib = 20",
    "output": "output_mib_per_second = 1",
}
FILL = """
def fill(path, mib):
    with open(path, "ab", buffering=0) as file:
        for _ in range(mib):
            file.write(bytes(1 << 20))
"""


@pytest.fixture(scope="module")
def gateway(root, deploy_for_module):
    more = 'grant = "allow"\nlimits = {%s}'
    limited = "".join(puppet(name, more=more % limit) for name, limit in LIMITS.items())
    return deploy_for_module(puppet() + limited)


def reached(gateway, name):
    servers = {each["name"]: each for each in gateway.json("status")["servers"]}
    assert servers["p"]["limit_reached"] is None
    return servers[name]["limit_reached"] or ""


def test_a_server_with_no_limits_in_the_claim_gets_the_defaults(gateway):
    temp = "(s := os.statvfs('/dev/shm')).f_blocks * s.f_frsize >> 20"
    limits = f"[{temp}, *resource.getrlimit(resource.RLIMIT_NPROC)]"
    assert value(gateway.client(), limits, "import resource") == [2048, 4096, 4096]
    lock = json.loads((gateway.home / "claim.lock").read_text())["lock"]
    assert "limits" not in lock["servers"]["p"]["launch"]  # as in a lock of the first release
    shown = gateway.run("status").stdout
    assert "4096 MiB of memory" in shown and "checked once a second" in shown
    assert "memory: 200 MiB of memory" in shown


def test_too_much_memory_ends_it_and_the_agent_is_told_why(gateway):
    client = gateway.client("memory")
    share = """
    globals()["kept"] = kept = b"x" * (90 << 20)
    for _ in range(3):
        if not os.fork():
            time.sleep(100)
    time.sleep(1.5)
    """
    assert value(client, "'shared pages count once'", share)
    failed = client.call("run", code="more = b'x' * (250 << 20); time.sleep(60)")
    assert "200 MiB of memory (`limits.memory_mib`)" in failed["error"]["message"]
    assert "200 MiB of memory" in reached(gateway, "memory")
    assert text_of(client.call("echo", text="again")) == "again"


def test_it_cannot_start_more_processes(gateway):
    client = gateway.client("processes")
    tries = value(client, "[attempt(subprocess.Popen, ['sleep', '100']) for _ in range(40)]")
    assert 20 < tries.count("ok") < 30 and tries[-1] == "EAGAIN"
    eventually(lambda: "30 processes" in reached(gateway, "processes"))
    assert value(gateway.client(), "attempt(subprocess.run, ['true'])") == "ok"
    assert "30 processes" in gateway.client("processes").call("echo", text="")["error"]["message"]


def test_the_temporary_folders_share_one_limit(gateway):
    fills = "[attempt(fill, f'{each}/big', 3) for each in ('/tmp', '/var/tmp', '/dev/shm')]"
    assert value(gateway.client("temp"), fills, FILL) == ["ok", "ok", "ENOSPC"]
    eventually(lambda: "8 MiB of temporary space" in reached(gateway, "temp"))


def test_a_full_home_ends_it_until_room_is_made(gateway):
    client = gateway.client("home")
    failed = client.call("run", code=f"{FILL}\nfill('big', 60); time.sleep(100)")
    assert "`limits.home_mib`" in failed["error"]["message"]
    assert "`limits.home_mib`" in client.call("echo", text="x")["error"]["message"]
    assert "20 MiB in" in reached(gateway, "home")
    (gateway.home / "servers/home/big").unlink()
    assert text_of(client.call("echo", text="again")) == "again"


@pytest.mark.parametrize(
    "flood",
    [
        "raw(b'\\n' * (6 << 20))",
        "raw(b'junk\\n' * 1500)",
        "sys.stderr.write('x' * (6 << 20)); sys.stderr.flush()",
    ],
    ids=["blank-lines", "short-lines", "stderr"],
)
def test_a_flood_is_slowed_and_loses_no_answer(gateway, flood):
    before = gateway.service_log().count("It was slowed")
    assert value(gateway.client("output"), "'after'", flood) == "after"
    assert gateway.service_log().count("It was slowed") == before + 1
    assert "1 MiB of output a second" in reached(gateway, "output")


def test_large_answers_are_not_a_flood(gateway):
    before, client = gateway.service_log().count("It was slowed"), gateway.client("output")
    for _ in range(3):
        assert len(value(client, "'x' * (2 << 20)")) == 2 << 20
    assert gateway.service_log().count("It was slowed") == before


def test_a_server_that_fills_the_disk_does_not_stop_the_evidence(root, deploy):
    gateway = deploy(serve=False)
    aside = gateway.home.rename(gateway.home.with_name("aside"))
    gateway.home.mkdir()
    linux.mount("tmpfs", str(gateway.home), "size=400m,mode=755")
    try:
        subprocess.run(["cp", "-a", f"{aside}/.", gateway.home], check=True)
        gateway.declare(puppet() + puppet("filler"))
        neighbour, filler = gateway.serve().client(), gateway.client("filler")
        assert text_of(neighbour.call("echo", text="before")) == "before"
        failed = filler.call("run", code=f"{FILL}\ntry: fill('big', 500)\nfinally: time.sleep(100)")
        assert "The disk is nearly full" in failed["error"]["message"]
        assert "The disk is nearly full" in filler.call("echo", text="x")["error"]["message"]
        assert os.statvfs(gateway.home).f_bavail * 4096 < 20 << 20
        for client in neighbour, gateway.client():
            assert text_of(client.call("echo", text="after")) == "after"
        assert "The disk is nearly full" in reached(gateway, "filler")
        assert len(gateway.calls()) == 5
        gateway.check_evidence()
    finally:
        gateway.stop()
        subprocess.run(["umount", "--lazy", gateway.home], check=True)
