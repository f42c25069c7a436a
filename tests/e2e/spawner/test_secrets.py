import os
import pty
import re
import subprocess

import pytest

from ecl_sidecar.errors import Problem
from ecl_sidecar.keystore.secrets import as_secret
from harness.client import NS, code_of
from harness.gateway import PUPPET, PYTHON, puppet
from harness.inside import below, value

CORE = "c0rrect-h0rse"
SECRET = f'{CORE}/"ba+tt&ery é'
WITH_TOKEN = 'grant = "allow"\nsecrets = ["TOKEN"]'
BACKWARDS = "os.environ.get('TOKEN', '')[::-1]"
MASK = "[secret TOKEN]"


@pytest.fixture(scope="module")
def gateway(deploy_for_module):
    gateway = deploy_for_module(serve=False)
    gateway.run("secret", "set", "p", "TOKEN", stdin=SECRET + "\r\n")
    gateway.run("secret", "set", "later", "TOKEN", stdin="the-first-value")
    gateway.declare(puppet(more=WITH_TOKEN) + puppet("later", more=WITH_TOKEN) + puppet("other"))
    (credentials := gateway.folder / "credentials").mkdir(0o700)
    (credentials / "later.TOKEN").write_text("from-systemd\n")
    (credentials / "other.TOKEN").write_text("never-claimed\n")
    return gateway.serve({"CREDENTIALS_DIRECTORY": str(credentials)})


def test_a_secret_reaches_only_its_server(gateway):
    assert value(gateway.client(), BACKWARDS) == SECRET[::-1]
    assert value(gateway.client("other"), BACKWARDS) == ""
    assert not any(CORE in " ".join(each.cmdline()) for each in below(gateway))


def test_a_secret_set_later_from_systemd_or_missing(gateway):
    gateway.run("secret", "set", "later", "TOKEN", stdin="the-second-value")
    assert value(gateway.client("later"), BACKWARDS)[::-1] == "the-second-value"
    gateway.run("secret", "remove", "later", "TOKEN")
    assert value(gateway.client("later"), BACKWARDS)[::-1] == "from-systemd"
    (gateway.folder / "credentials" / "later.TOKEN").unlink()
    refusal = gateway.client("later").call("echo", text="x")
    assert code_of(refusal) == -31008
    assert "TOKEN of later is not set" in refusal["error"]["message"]
    assert "secret set later TOKEN" in refusal["error"]["message"]


def test_a_stored_secret_cannot_be_moved_to_another_server(gateway):
    moved = gateway.home / "secrets" / "later.TOKEN"
    moved.write_bytes((gateway.home / "secrets" / "p.TOKEN").read_bytes())
    assert "is damaged" in gateway.client("later").call("echo", text="x")["error"]["message"]
    moved.unlink()


def test_an_echoed_secret_is_masked_and_kept_nowhere(gateway):
    client, token = gateway.client(), "t = os.environ['TOKEN']\n"
    answer = client.call("run", code=token + "result = text('is ' + t)")
    mask = answer["result"]["content"][0]["text"].removeprefix("is ")
    assert re.fullmatch(r"\[secret TOKEN]\[masked-\w{8}]", mask)
    error = client.call("run", code=token + "error = dict(code=1, message=t, data=dict(a=[t]))")
    assert error["error"]["data"] == {"a": [mask]}
    progress = "dict(progressToken=request['params']['_meta']['progressToken'], progress=1"
    code = f"{token}send(method='notifications/progress', params={progress}, message=t))"
    meta = {"progressToken": 7, NS + "logLevel": "info"}
    client.request("tools/call", name="run", arguments={"code": code}, _meta=meta)
    assert client.notice("notifications/progress")["params"]["message"] == mask
    client.call("run", code=token + "raw(t + '\\n'); raw('{\"x\": ' + t + '}\\n')")
    client.call("run", code=token + "print('dying with', t, file=sys.stderr); os._exit(3)")

    gateway.instruct(on={"tools/list": token + "print('bad', t, file=sys.stderr); os._exit(3)"})
    failed = gateway.run("review", "p", "--yes", check=False)
    gateway.instruct()
    assert f"bad {MASK}" in failed.stderr

    gateway.run("export", gateway.folder / "export")
    shown = [failed.stderr, b"".join(client.lines).decode()]
    shown += [gateway.run(*words).stdout for words in (["log"], ["status"], ["secret", "list"])]
    assert not any(CORE in each for each in shown)
    files = [each for each in gateway.folder.rglob("*") if each.is_file()]
    assert any(MASK.encode() in each.read_bytes() for each in files if "export" in each.parts)
    assert [each for each in files if CORE.encode() in each.read_bytes()] == []


def test_add_names_a_missing_secret_or_asks_for_it(gateway):
    words = ["add", "new", "--secret", "KEY", "--grant", "allow", "--", PYTHON, str(PUPPET)]
    assert "secret set new KEY" in gateway.run(*words, check=False).stderr
    terminal, inner = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), inner)
    with subprocess.Popen([*gateway.command, *words], **streams, start_new_session=True) as add:
        os.close(inner)
        seen = b""
        for prompt, typed in ((b"Value of KEY", b"typed-at-add\n"), (b"Sign this?", b"y\n")):
            while prompt not in seen:
                seen += os.read(terminal, 4096)
            os.write(terminal, typed)
    os.close(terminal)
    assert add.returncode == 0 and b"typed-at-add" not in seen
    assert value(gateway.client("new"), "os.environ['KEY'][::-1]")[::-1] == "typed-at-add"


@pytest.mark.parametrize("data", [b"", b" \n", b"a\0bcdefg", b"\xff" * 9, b"x" * 40_000])
def test_a_value_that_cannot_be_a_secret_is_refused(data):
    with pytest.raises(Problem, match="TOKEN"):
        as_secret(data, "TOKEN")
