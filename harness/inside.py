"""Looking at the machine from inside a puppet, and at its processes from outside."""

import json
import textwrap

import psutil

from harness.client import text_of

_PRELUDE = """
import errno, socket, subprocess
def attempt(work, *arguments):
    try:
        work(*arguments)
    except OSError as error:
        return errno.errorcode.get(error.errno, type(error).__name__)
    return "ok"
"""


def value(client, expression, before=""):
    """What the expression is, in the server. `attempt(f, …)` gives `ok` or the error's name."""
    code = f"{_PRELUDE}\n{textwrap.dedent(before)}\nresult = text([{expression}])"
    response = client.call("run", code=code)
    assert not response.get("result", {}).get("isError"), response
    return json.loads(text_of(response))[0]


def alive(processes):
    def running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(running, processes))


def below(gateway):
    return psutil.Process(gateway.launcher.pid).children(recursive=True)


def launcher_of(gateway):
    """The spawner's first child."""
    children = psutil.Process(gateway.launcher.pid).children()
    return min(children, key=lambda child: (child.create_time(), child.pid))
