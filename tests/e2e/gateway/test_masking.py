"""Brokered secrets in what servers say and agents send, with the real filesystem server."""

import base64
import contextlib
import json
import os
from pathlib import Path

import pytest

from harness.client import META, code_of, text_of
from harness.gateway import puppet
from harness.inside import launcher_of
from harness.sdks import server_command
from tests.markers import needs_node

TOKEN, IDLE_TOKEN = "ghp_Zq8x2LmN4vB7kP1sD9fG3hJ6", "xoxb-7Hq2Wm9Ke4Rt6Yb1Nc8Vd3"
NOT_MASKED = {"STAGE": "production", "DEFAULT_BRANCH": "develop", "MAX_ROWS": "100000"}
NOT_MASKED |= {"COLLECTION": "content", "PGPASSWORD": "postgres", "DB_PASSWORD": "root"}


@pytest.fixture(scope="module")
def gateway(deploy_for_module):
    gateway = deploy_for_module(serve=False)
    for variable, value in NOT_MASKED.items():
        said = gateway.run("secret", "set", "p", variable, stdin=value).stdout
        assert said.count("too weak to mask") == 1
    assert "weak" not in gateway.run("secret", "set", "idle", "TOKEN", stdin=IDLE_TOKEN).stdout
    gateway.run("secret", "set", "filesystem", "TOKEN", stdin=TOKEN)
    gateway.declare(
        puppet(more=f'grant = "allow"\nsecrets = {json.dumps([*NOT_MASKED])}')
        + puppet("idle", more='grant = "ask"\nsecrets = ["TOKEN"]')
    )
    yield gateway.serve()
    assert places_holding(gateway, TOKEN, IDLE_TOKEN) == []


def places_holding(gateway, *secrets):
    gateway.run("export", exported := gateway.folder / f"export-{len(gateway.calls())}")
    files = [*gateway.home.rglob("*"), *exported.rglob("*")]
    texts = {path: path.read_bytes() for path in files if path.is_file()}
    texts |= {each: gateway.run(each, "--json").stdout.encode() for each in ("log", "pending")}
    return [place for place, text in texts.items() if any(s.encode() in text for s in secrets)]


@pytest.mark.parametrize(
    "members",
    [
        {"arguments": {"text": f"use {TOKEN} now"}},
        {"arguments": {TOKEN: 1}},
        {"arguments": {"text": base64.b64encode(f"me:{TOKEN}".encode()).decode()}},
        {"name": IDLE_TOKEN},
        {"requestState": TOKEN},
        {"_meta": {"progressToken": TOKEN}},
    ],
)
def test_a_request_that_holds_a_token_is_refused_and_recorded_without_it(gateway, members):
    refusal = gateway.client("idle").request("tools/call", **{"name": "echo"} | members)
    assert code_of(refusal) == -31007 and "holds the secret TOKEN of" in str(refusal["error"])
    call = gateway.last_call()
    assert call["summary"]["outcome"] == "denied" and "holds the secret" in call["summary"]["why"]
    assert call["record"]["call"].keys() == {"text_digest"}
    assert gateway.received("idle") == [] and gateway.json("pending") == []


def test_a_token_as_a_method_an_id_a_name_or_in_escapes_stays_out_of_the_evidence(gateway):
    client = gateway.client("idle")
    assert code_of(client.request(TOKEN)) == -31007
    params = {"name": "echo", "arguments": {"text": "@"}, "_meta": META}
    call = {"jsonrpc": "2.0", "method": "tools/call", "params": params}
    escaped = "".join(f"\\u{ord(each):04x}" for each in TOKEN)
    client.raw(json.dumps(call | {"id": "escaped"}).replace("@", escaped))
    client.post(**call, id=TOKEN)
    client.raw(json.dumps(call | {"id": "twice"}).replace('"@"', f'1, "text": "{TOKEN}"'))
    revised = params | {"_meta": META | {"io.modelcontextprotocol/protocolVersion": TOKEN}}
    client.post(**call | {"params": revised}, id="revision")
    sent = ("escaped", TOKEN, "twice", "revision")
    answers = [client.answer(each) for each in sent]
    assert not any(TOKEN in str(each["error"]) for each in answers)
    assert list(map(code_of, answers)) == [-31007] * 4
    assert code_of(gateway.client(TOKEN).call("echo")) == -31007
    assert places_holding(gateway, TOKEN) == []


@pytest.fixture(scope="module")
def files(gateway):
    """A client of the filesystem server, which has TOKEN, and the folder that it shares."""
    (folder := gateway.agent_home / "project").mkdir()
    os.chown(folder, (owner := gateway.agent_home.stat()).st_uid, owner.st_gid)
    options = ["--grant", "allow", "--share", folder, "--secret", "TOKEN", "--yes"]
    gateway.run("add", "filesystem", *options, "--", *server_command("filesystem"), folder)

    def file(name, text):
        (folder / name).write_text(text)
        os.chown(folder / name, owner.st_uid, owner.st_gid)
        return folder / name

    return gateway.client("filesystem"), file


@needs_node
def test_a_file_with_settings_weak_passwords_and_lookalike_masks_is_unchanged(files):
    client, file = files
    text = "# for developers in production: postgres_backup, 21000005, content, root\n"
    text += (Path(__file__).parents[3] / "docs/secrets.md").read_text()
    path = file("notes.md", text)
    read = client.call("read_text_file", path=str(path))
    assert "[secret TOKEN][masked-" in text
    assert text_of(read) == read["result"]["structuredContent"]["content"] == text
    assert "result" in client.call("write_file", path=str(path), content=text + "more")
    assert path.read_text() == text + "more"


@needs_node
def test_a_file_keeps_its_tokens_when_it_is_read_and_written_back(gateway, files):
    client, file = files
    path = file(".env", text := f"OWN={TOKEN}\nOTHER={IDLE_TOKEN}\nDEBUG=0\n")
    read, notice = client.call("read_text_file", path=str(path))["result"]["content"]
    assert read["text"].count("[secret TOKEN]") == 2 and "TOKEN of idle" in notice["text"]
    assert "masked the secret TOKEN of filesystem" in gateway.run("log", "-n", "1").stdout

    mask = read["text"].splitlines()[0]
    for refusal in (
        client.call("write_file", path=str(path), content=read["text"] + "NEW=1\n"),
        client.call("edit_file", path=str(path), edits=[{"oldText": "DEBUG=0", "newText": mask}]),
    ):
        assert code_of(refusal) == -31007 and "destroy the secret" in refusal["error"]["message"]
    assert path.read_text() == text

    edits = [{"oldText": "DEBUG=0", "newText": "DEBUG=0\nNEW=1"}]
    assert "[secret TOKEN]" in text_of(client.call("edit_file", path=str(path), edits=edits))
    assert path.read_text() == text + "NEW=1\n"

    withheld = client.call("read_media_file", path=str(path))["error"]["message"]
    assert (
        "withheld" in withheld and "it ran, and the gateway withheld" in gateway.calls()[-1]["why"]
    )
    assert not any(each.encode() in b"".join(client.lines) for each in (TOKEN, IDLE_TOKEN))


def say(client, secret):
    """Has the puppet answer with the secret, which the call itself does not hold."""
    return text_of(client.call("run", code=f"result = text({secret[::-1]!r}[::-1])"))


def test_a_secret_is_masked_from_when_it_is_stored_until_it_is_removed(gateway):
    client, new = gateway.client(), "sk-Hn3Bv8Xc1Zl6Kj9Gf4Ds"
    assert say(client, new) == new
    gateway.run("secret", "set", "undeclared", "KEY", stdin=new)
    assert say(client, new).startswith("[secret KEY]")
    gateway.run("secret", "remove", "undeclared", "KEY")
    assert say(client, new) == new


def test_a_running_server_cannot_repeat_a_secret_that_was_replaced(gateway):
    gateway.run("secret", "set", "p", "STAGE", stdin="sk-Aa1Bb2Cc3Dd4Ee5Ff6Gg")
    client = gateway.client()
    for generation in range(3):
        said = text_of(client.call("run", code="result = text(os.environ['STAGE'])"))
        assert said.startswith("[secret STAGE]")
        gateway.run("secret", "set", "p", "STAGE", stdin=f"sk-Qq1Ww2Ee3Rr4Tt5Yy6U{generation}")
    gateway.run("secret", "set", "p", "STAGE", stdin=NOT_MASKED["STAGE"])


@pytest.mark.parametrize(
    "settings",
    [
        {"instructions": f"Use {IDLE_TOKEN}."},
        {"tools": [{"name": "a", "description": IDLE_TOKEN, "inputSchema": {"type": "object"}}]},
        {"tools": [{"name": IDLE_TOKEN, "inputSchema": {"type": "object"}}]},
        {"tools": [{"name": "a", "inputSchema": {"properties": {IDLE_TOKEN: {}}}}]},
    ],
)
def test_a_token_in_what_a_server_says_of_itself_fails_the_review(gateway, settings):
    gateway.instruct(**settings)
    review = gateway.run("review", "p", "--yes", check=False)
    gateway.instruct()
    assert review.returncode == 1 and " secret" in review.stderr
    assert IDLE_TOKEN not in review.stdout + review.stderr


def memory_holds(pid, text):
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            if line.split()[1].startswith("rw"):
                start, end = (int(each, 16) for each in line.split()[0].split("-"))
                with contextlib.suppress(OSError):
                    if text.encode() in os.pread(memory.fileno(), end - start, start):
                        return True
    return False


def test_the_launcher_never_holds_a_local_servers_secret(gateway, root):
    gateway.run("secret", "set", "p", "STAGE", stdin=(secret := "sk-Mm5Nn6Oo7Pp8Ll9Kk0Jj"))
    client = gateway.client()
    seen = text_of(client.call("run", code="result = text(os.environ['STAGE'][::-1])"))
    gateway.run("secret", "set", "p", "STAGE", stdin=NOT_MASKED["STAGE"])
    launcher = launcher_of(gateway).pid
    assert seen == secret[::-1] and memory_holds(launcher, str(gateway.home))
    assert not memory_holds(launcher, secret)
