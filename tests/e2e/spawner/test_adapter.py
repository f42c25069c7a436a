"""The adapter of an older server runs on the server's side, and gives the server nothing."""

import os

import psutil
import pytest

from harness.client import eventually, text_of
from harness.gateway import puppet
from harness.inside import value


@pytest.fixture(scope="module")
def gateway(root, deploy_for_module):
    return deploy_for_module(puppet("modern", "modern") + puppet("legacy", "legacy"))


def server_and_supervisor(client):
    namespace = value(client, "os.readlink('/proc/self/ns/pid')")

    def is_inside(process):
        try:
            return os.readlink(f"/proc/{process.pid}/ns/pid") == namespace
        except OSError:
            return False

    supervisor, server = sorted(filter(is_inside, psutil.process_iter()), key=psutil.Process.ppid)
    return (server, supervisor) if server.ppid() == supervisor.pid else (supervisor, server)


def test_it_has_the_servers_account_and_no_way_out_of_the_sandbox(gateway):
    server, supervisor = server_and_supervisor(client := gateway.client("legacy"))
    assert supervisor.uids() == server.uids()
    assert server.uids().real != 0
    assert supervisor.num_threads() == 2
    for thread in supervisor.threads():
        with open(f"/proc/{supervisor.pid}/task/{thread.id}/status") as status:
            assert "CapPrm:\t0000000000000000" in status.read()
    held = [entry.path for entry in os.scandir(f"/proc/{supervisor.pid}/fd")]
    assert not [os.readlink(each) for each in held if os.path.isdir(each)]
    for private in ("os.listdir('/proc/1/fd')", "open('/proc/1/mem')"):
        assert "PermissionError" in text_of(client.call("run", code=private))


def test_a_current_server_is_joined_to_the_launcher_directly(gateway):
    _, supervisor = server_and_supervisor(gateway.client("modern"))
    assert supervisor.num_threads() == 1


def test_an_answer_written_just_before_the_servers_exit_arrives_whole(gateway):
    _, supervisor = server_and_supervisor(client := gateway.client("legacy"))
    code = "send(id=request['id'], result=text('x' * 3_000_000)); os._exit(0)"
    assert len(text_of(client.call("run", code=code))) == 3_000_000
    eventually(lambda: not supervisor.is_running())


def test_a_large_answer_does_not_stay_in_memory(gateway):
    _, supervisor = server_and_supervisor(client := gateway.client("legacy"))
    before = supervisor.memory_full_info().uss
    client.call("run", code="result = text('x' * 10_000_000)")
    client.call("echo", text="x")
    eventually(lambda: supervisor.memory_full_info().uss - before < 3 << 20)
