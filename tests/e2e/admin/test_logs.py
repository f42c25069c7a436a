"""`logs`, and what `show` adds for a call that failed."""

import os
import shlex

import pytest

from harness.client import text_of
from harness.gateway import puppet

TOKEN = "Hunter2-hunter2"


@pytest.fixture(scope="module")
def gateway(root, deploy_for_module):
    gateway = deploy_for_module(puppet())
    gateway.run("secret", "set", "p", "TOKEN", stdin=TOKEN)
    return gateway


def last_shown(gateway):
    calls = [row for row in gateway.json("log") if row["kind"] == "call"]
    return gateway.run("show", calls[-1]["id"]).stdout


def test_the_last_words_of_a_server_outlive_it(gateway):
    words = f"print('Boom \\x1b[2J', {TOKEN[::-1]!r}[::-1], file=sys.stderr, flush=True)"
    assert "error" in gateway.client("p").call("run", code=f"{words}; os._exit(3)")
    for shown in gateway.run("logs", "p").stdout, last_shown(gateway):
        assert "  | Boom <U+001B>[2J [secret TOKEN]\n" in shown
    assert "no server q" in gateway.run("logs", "q", check=False).stderr


def test_show_gives_the_commands_that_grant_what_a_call_lacked(gateway):
    for folder in (notes := gateway.agent_home / "my notes"), gateway.agent_home / ".ssh":
        folder.mkdir()
        os.chown(folder, gateway.agent.uid, gateway.agent.gid)
    client = gateway.client("p")
    code = f"open('{notes}/a', 'w')"
    failure = f"raise OSError(\"ECONNREFUSED 127.0.0.1:5432 '{notes}/a' /usr/lib/x ~/.ssh/id\")"
    client.call("run", code=failure)
    hints = [line for line in last_shown(gateway).splitlines() if line.startswith("Missing")]
    folder, private, host = (shlex.split(each.partition("that: ")[2])[4:] for each in hints)
    assert (private, host) == ([], ["network", "p", "localhost:5432"])
    gateway.run(*folder)
    assert text_of(client.call("run", code=code)) == "done"
