"""Splits a process into a spawner, which keeps root, and a worker, which reads all the messages.

The worker can ask for one thing: to start the server with a given fingerprint, on pipes that it
supplies. What that server is, and its account, come from `find`, never from the worker.
"""

import contextlib
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Sequence

from ecl_sidecar import linux
from ecl_sidecar.claim.launch import Launch
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Instance
from ecl_sidecar.spawner.sandbox import is_within
from ecl_sidecar.spawner.supervisor import report, supervise

_DESCRIPTORS = 4  # stdin, stdout, stderr and the leash

Worker = Callable[[socket.socket], int]


def fork_worker(instance: Instance, load: Callable[[], Callable[[], int]]) -> int:
    """Forks a process that calls `load`, becomes the gateway's account, and runs what it gave.

    `load` does the imports that the spawner has no use for.
    """
    sys.stdout.flush()
    parent, child = os.getpid(), os.fork()
    if child:
        return child
    status = 1
    try:
        work = load()
        os.chdir("/")
        if not instance.same_account:
            _keep_imports_in_reach()
            linux.drop_privileges(instance.gateway.uid, instance.gateway.gid)
        linux.signal_when_orphaned(signal.SIGTERM)
        if os.getppid() == parent:
            status = work()
    except KeyboardInterrupt:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _keep_imports_in_reach() -> None:
    """Python may lie below a folder that only root can enter, so imports go by descriptor."""
    roots = sorted(filter(os.path.isdir, filter(None, sys.path)), key=len, reverse=True)
    handles = {root: f"/proc/self/fd/{os.open(root, os.O_PATH)}" for root in roots}

    def by_handle(path: str) -> str:
        root = next((root for root in roots if is_within(path, [root])), None)
        return handles[root] + path.removeprefix(root) if root else path

    sys.path[:] = [handles[root] for root in sys.path if root in handles]
    for module in list(sys.modules.values()):
        if type(paths := vars(module).get("__path__")) is list:
            paths[:] = map(by_handle, paths)


def split(
    instance: Instance,
    find: Callable[[str], Launch],
    load: Callable[[], Worker],
    handed_over: Sequence[int] = (),
) -> int:
    """Serves the worker until it ends, waits for the servers to go, and returns its status.

    `handed_over` are descriptors that only the worker keeps.
    """
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)

    def load_worker() -> Callable[[], int]:
        ours.close()
        worker = load()
        return lambda: worker(theirs)

    linux.set_subreaper()
    worker_pid = fork_worker(instance, load_worker)
    theirs.close()
    for descriptor in handed_over:
        os.close(descriptor)
    status = 1

    def reap(flags: int) -> None:
        nonlocal status
        with contextlib.suppress(ChildProcessError):
            while (child := os.waitpid(-1, flags))[0]:
                if child[0] == worker_pid:
                    status = min(abs(os.waitstatus_to_exitcode(child[1])), 1)

    worker_handle = linux.pidfd_open(worker_pid)

    def stop_worker(*_: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            linux.pidfd_send_signal(worker_handle, signal.SIGTERM)

    handlers = {
        signal.SIGCHLD: lambda *_: reap(os.WNOHANG),
        **dict.fromkeys((signal.SIGTERM, signal.SIGINT, signal.SIGHUP), stop_worker),
    }
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        with ours:
            while _serve_one(instance, find, ours):
                pass
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        reap(0)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        os.close(worker_handle)
    return status


def _serve_one(instance: Instance, find: Callable[[str], Launch], worker: socket.socket) -> bool:
    fingerprint, descriptors, _, _ = socket.recv_fds(worker, 64, _DESCRIPTORS)
    if len(descriptors) == _DESCRIPTORS:
        with socket.socket(fileno=descriptors.pop()) as leash:
            try:
                launch = find(fingerprint.decode("ascii", "replace"))
                if os.fork() == 0:
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    supervise(instance, launch, descriptors, leash)
            except Problem as problem:
                report(leash, cause=problem.cause, fix=problem.fix)
            except OSError as error:
                report(leash, cause=f"The server could not be started: {error}.", fix="Try again.")
    for descriptor in descriptors:
        os.close(descriptor)
    return bool(fingerprint)
