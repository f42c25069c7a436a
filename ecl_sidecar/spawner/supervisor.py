"""The process that starts one server and ends its whole tree.

It holds a leash, a socket to the launcher. It reports on it that the server started, could not
start or ended, and when the launcher lets go it ends the server. What only some servers need
is imported after the fork, so that the spawner stays small.
"""

import contextlib
import os
import select
import signal
import socket
import subprocess
import time
from typing import NoReturn

import orjson

from ecl_sidecar import linux
from ecl_sidecar.claim.launch import Launch
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Account, Instance
from ecl_sidecar.spawner import sandbox

PATH = "/usr/local/bin:/usr/bin:/bin"
PATIENCE_SECONDS = 1.0


def report(leash: socket.socket, *descriptors: int, **news: object) -> None:
    with contextlib.suppress(OSError):
        socket.send_fds(leash, [orjson.dumps(news)], descriptors)
    for descriptor in descriptors:
        os.close(descriptor)


def supervise(
    instance: Instance, launch: Launch, stdio: list[int], leash: socket.socket, home: str = ""
) -> NoReturn:
    """Runs in a fresh fork of the spawner. `home` takes the place of the server's own."""
    try:
        os.setsid()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        linux.close_all_but(*stdio, leash.fileno())
        secrets = _secrets(instance, launch) if launch.secrets else {}
        if launch.account is None:  # a remote server: there is nothing to start
            report(leash, secrets=secrets)
            os._exit(0)
        home = home or str(instance.server_homes / launch.name)
        if launch.package:
            from ecl_sidecar.spawner.integrity import check_and_hold

            check_and_hold(instance, launch.name, launch.package)
        network: list[int] = []
        if instance.same_account:
            linux.set_subreaper()
        else:
            network = _confine(instance, launch, launch.account, home, stdio)
        children_changed = _wake_on_child_exit()
        server = _start(launch, launch.account.name, home, secrets, stdio)
        report(leash, *network, secrets=secrets)
        _watch(server.pid, leash, children_changed)
    except Problem as problem:
        report(leash, cause=problem.cause, fix=problem.fix)
    except OSError as error:
        fix = "Separate accounts need root with CAP_SYS_ADMIN, on Linux 5.12 or later."
        report(leash, cause=f"The sandbox of {launch.name} could not be made: {error}.", fix=fix)
    finally:
        os._exit(0)


def _secrets(instance: Instance, launch: Launch) -> dict[str, str]:
    from ecl_sidecar.keystore.secrets import Secrets

    store = Secrets(instance)
    return {variable: store.get(launch.name, variable) for variable in launch.secrets}


def _confine(
    instance: Instance, launch: Launch, account: Account, home: str, stdio: list[int]
) -> list[int]:
    """Returns in a process that is the first of its PID namespace, so the tree dies with it."""
    hidden = sandbox.hidden_folders(instance)
    trees = sandbox.gather(instance, launch, account, home)
    linux.unshare(sandbox.namespaces(launch))
    if os.fork():
        os._exit(0)
    network = sandbox.furnish(launch, hidden, trees)
    for pipe in stdio:  # so that the server can open /dev/stderr
        os.fchown(pipe, account.uid, account.gid)
    linux.drop_privileges(account.uid, account.gid)
    return network


def _wake_on_child_exit() -> int:
    readable, writable = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    return readable


def search_path(launch: Launch) -> str:
    """`#!/usr/bin/env node` must find the Node that the program was installed with."""
    own = f"{launch.package.folder}/bin" if launch.package else os.path.dirname(launch.command[0])
    return launch.env.get("PATH", PATH if own in PATH.split(":") else f"{own}:{PATH}")


def _start(
    launch: Launch, name: str, home: str, secrets: dict[str, str], stdio: list[int]
) -> subprocess.Popen[bytes]:
    basics = {"HOME": home, "USER": name, "LOGNAME": name, "LANG": "C.UTF-8"}
    basics["PATH"] = search_path(launch)
    if launch.package:
        basics["PYTHONDONTWRITEBYTECODE"] = "1"
    try:
        return subprocess.Popen(
            launch.command,
            stdin=stdio[0],
            stdout=stdio[1],
            stderr=stdio[2],
            cwd=home,
            env=basics | launch.env | secrets,
            start_new_session=True,
            umask=0o022,
        )
    except OSError as error:
        raise Problem(
            f"The account {name} cannot run {launch.command[0]}: {error.strerror}.",
            "Check that it and its interpreter exist and are readable and executable by all.",
        ) from None
    finally:
        for pipe in stdio:
            os.close(pipe)


def _watch(server: int, leash: socket.socket, children_changed: int) -> None:
    """After the leash goes, the server has a moment to exit on EOF, then on SIGTERM."""
    poll = select.poll()
    poll.register(children_changed, select.POLLIN)
    poll.register(leash, select.POLLIN)
    ended: dict[int, int] = {}

    def wait(seconds: float | None) -> bool:
        """Whether a process is left."""
        poll.poll(None if seconds is None else seconds * 1000)
        with contextlib.suppress(BlockingIOError):
            os.read(children_changed, 4096)
        try:
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if child[0] == server:
                    ended[server] = os.waitstatus_to_exitcode(child[1])
                    report(leash, status=ended[server])
        except ChildProcessError:
            return False
        return True

    while not ended and not select.select([leash], [], [], 0)[0]:
        wait(None)
    poll.unregister(leash)
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not ended and time.monotonic() < deadline:
        wait(0.05)
    _signal_tree(signal.SIGTERM)
    deadline = time.monotonic() + PATIENCE_SECONDS
    while wait(0.01):
        if time.monotonic() > deadline:
            _signal_tree(signal.SIGKILL)


def _signal_tree(number: int) -> None:
    if os.getpid() == 1:
        with contextlib.suppress(ProcessLookupError):
            os.kill(-1, number)  # every other process of this namespace, at once
        return
    import psutil

    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)
