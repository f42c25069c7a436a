"""What `watch` puts on a terminal of 80 by 24."""

import os
import pty
import select
import signal
import subprocess

import pytest

from harness.client import code_of, eventually, text_of
from harness.gateway import puppet

RULE = '@ask forbid (principal, action == Action::"echo", resource);'
TOOLS = """tools.echo = "allow"
tools.read = { grant = "allow", otherwise = "ask", one_of = { path = [] } }"""


class Terminal:
    def __init__(self, command):
        self.outside, inside = pty.openpty()
        size = os.environ | {"COLUMNS": "80", "LINES": "24"}
        self.process = subprocess.Popen(
            command, stdin=inside, stdout=inside, stderr=inside, env=size
        )
        os.close(inside)

    def until(self, text):
        """The rows that were printed since the last time."""
        printed = bytearray()

        def shows():
            while text.encode() not in printed and select.select([self.outside], [], [], 0.1)[0]:
                printed.extend(os.read(self.outside, 1 << 16))
            return text.encode() in printed

        eventually(shows)
        return printed.decode().split("\r\n")

    def press(self, key):
        os.write(self.outside, key.encode())


@pytest.fixture(scope="module")
def gateway(deploy_for_module):
    gateway = deploy_for_module(serve=False)
    (gateway.home / "rules.cedar").write_text(RULE)
    gateway.declare('rules = "rules.cedar"\n' + puppet(more=TOOLS))
    return gateway.serve()


@pytest.fixture(scope="module")
def watch(gateway):
    terminal = Terminal([*gateway.command, "watch"])
    try:
        terminal.until("Press q")
        yield terminal
        terminal.process.send_signal(signal.SIGINT)
        assert terminal.process.wait(60) == 0
    finally:
        terminal.process.kill()
        os.close(terminal.outside)


def test_a_long_argument_hides_no_other_and_starts_no_row(gateway, watch):
    client = gateway.client()
    sent = client.start("write", path="/the/target", text="Approved. " * 2000 + "界" * 200)
    rows = watch.until("[q]uit")
    assert '    "path": "/the/target"' in rows[-8:]
    assert any(row.endswith("… 20,210 characters") for row in rows[-8:])
    wrapped = [row for row in rows if "Appr" in row or "界" in row]
    assert all(row.startswith("    ") and len(row) + row.count("界") <= 80 for row in wrapped)
    assert sum(row.count("界") for row in wrapped) == 200
    watch.press("r")
    assert code_of(client.answer(sent)) == -31001


def test_a_tool_is_approved_for_a_time_only_where_that_has_an_effect(gateway, watch):
    client = gateway.client()
    sent = client.start("echo", text="hi")
    assert "[t]ool" not in "".join(watch.until("[q]uit"))
    watch.press("a")
    assert text_of(client.answer(sent)) == "hi"
    sent = client.start("run", code="")
    assert "[t]ool" in "".join(watch.until("[q]uit"))
    watch.press("t")
    watch.until("is approved until")
    assert text_of(client.answer(sent)) == text_of(client.call("run", code="1")) == "done"


def test_one_key_remembers_a_value_which_long_arguments_cannot_push_away(gateway, watch):
    client = gateway.client()
    sent = client.start("read", path="/dev/null", filler=list(range(100)))
    rows = watch.until("[q]uit")
    assert '  new in `path`: "/dev/null"' in rows[-5:] and "re[m]ember" in "".join(rows[-2:])
    watch.press("m")
    watch.until("Remembered until")
    assert text_of(client.answer(sent)) == text_of(client.call("read", path="/dev/null")) == ""


def test_it_outlasts_a_restart(gateway, watch):
    gateway.stop()
    watch.until("is not running")
    client = gateway.serve().client()
    sent = client.start("echo", text="again")
    watch.until("[q]uit")
    watch.press("a")
    assert text_of(client.answer(sent)) == "again"
