"""`connect` and the launcher's comings and goings."""

import fcntl
import json
import os
import signal
import subprocess

import psutil
import pytest

from harness.client import META, Client, code_of, eventually, text_of
from harness.deployment import BIN
from harness.gateway import puppet

WAIT = "while not os.path.exists('go'): time.sleep(0.01)"


def test_with_no_gateway_the_client_is_told_what_to_run(tmp_path):
    client = Client([BIN / "ecl-sidecar", "connect", "p", "--home", tmp_path], "legacy")
    assert f"ecl-sidecar --home {tmp_path} install" in client.hello["error"]["message"]
    client.close()


def test_a_connection_waits_out_a_stopped_launcher(root, deploy):
    gateway = deploy(puppet(), serve=False)
    client = gateway.client()
    message = client.call("echo")["error"]["message"]
    assert f"sudo ecl-sidecar --home {gateway.home} serve" in message and "not sent" in message
    gateway.serve()
    assert "result" in client.call("echo")


@pytest.mark.parametrize("era", ["modern", "legacy"])
def test_an_unknown_name_says_how_to_add_it(deploy, era):
    client = deploy().client("absent", era)
    answer = client.hello if era == "legacy" else client.request("server/discover")
    assert "add absent" in answer["error"]["message"]


def test_a_stop_lets_a_call_finish_and_the_client_finds_the_next_launcher(deploy):
    gateway = deploy(puppet())
    client = gateway.client(era="legacy")
    slow = client.start("run", code=WAIT)
    eventually(gateway.received)
    gateway.launcher.send_signal(signal.SIGTERM)
    eventually(lambda: "stopping" in gateway.service_log())
    assert "stopping" in client.call("echo")["error"]["message"]
    (gateway.home / "servers/p/go").touch()
    assert text_of(client.answer(slow)) == "done"
    assert gateway.launcher.wait(60) == 0
    gateway.serve()
    assert text_of(client.call("echo", text="again")) == "again"


def test_a_call_that_a_killed_launcher_held_is_reported_and_never_sent_again(root, deploy):
    gateway = deploy(puppet())
    client = gateway.client()
    slow = client.start("run", code=WAIT)
    eventually(gateway.received)
    owner = (gateway.home / "evidence").stat().st_uid
    family = psutil.Process(gateway.launcher.pid).children()
    (worker,) = (each for each in family if each.uids().real == owner)
    worker.kill()
    assert "may have run" in client.answer(slow)["error"]["message"]
    gateway.launcher.wait(60)
    assert "result" in gateway.serve().client().call("echo")
    assert [row["outcome"] for row in gateway.calls()] == ["unknown", "succeeded"]
    assert len(gateway.received()) == 2


def test_a_piped_request_is_answered_before_connect_exits(deploy):
    params = {"name": "echo", "arguments": {"text": "piped"}, "_meta": META}
    request = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
    done = subprocess.run(
        deploy(puppet()).connect_command("p"), input=request, capture_output=True, text=True
    )
    assert (done.returncode, text_of(json.loads(done.stdout))) == (0, "piped")


def test_clients_that_start_together_share_one_trial_launcher(deploy):
    gateway = deploy(puppet(), separate=False, serve=False)
    clients = [gateway.client() for _ in range(3)]
    calls = [client.start("echo", text="x") for client in clients]
    try:
        assert [text_of(c.answer(each)) for c, each in zip(clients, calls, strict=True)] == [
            "x"
        ] * 3
        assert gateway.json("status")["servers"][0]["connections"] == 3
        assert code_of(clients[0].call("absent")) == -31007
    finally:
        for client in clients:
            for launcher in psutil.Process(client.process.pid).children():
                launcher.terminate()
    folder = os.open(gateway.home / "evidence", os.O_RDONLY)
    fcntl.flock(folder, fcntl.LOCK_EX)
    os.close(folder)


def test_connect_imports_only_the_standard_library():
    code = """import sys
before = set(sys.modules)
import ecl_sidecar.__main__, ecl_sidecar.relay.main
print(*{name.split('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"""
    assert subprocess.check_output([BIN / "python", "-c", code], text=True) == "ecl_sidecar\n"
