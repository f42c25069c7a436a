"""The spawner's loop, and the fork that splits it from the unprivileged worker.

The worker can ask for two things. One is to start the server with a given fingerprint, on pipes
that it supplies. What that server is, and its account, come from `find`, never from the worker,
which can only choose its project. The other is for hashes of the secrets, by which it masks them.
"""

import contextlib
import os
import signal
import socket
import stat
from collections.abc import Callable, Sequence

from ecl_sidecar import linux
from ecl_sidecar.claim.launch import Launch
from ecl_sidecar.errors import Problem
from ecl_sidecar.files import make_folder
from ecl_sidecar.instance import Instance
from ecl_sidecar.process import fork, switch_account
from ecl_sidecar.spawner.messages import HASH_SECRETS, SupervisorMessage
from ecl_sidecar.spawner.project import with_project
from ecl_sidecar.spawner.supervisor import start_supervisor

_DESCRIPTORS = 4  # stdin, stdout, stderr and the control socket

Worker = Callable[[socket.socket], int | None]


def fork_worker(instance: Instance, load: Callable[[], Callable[[], int | None]]) -> int:
    """Forks a process that becomes the gateway's account, calls `load`, and runs what it gives.

    `load` does the imports, so that root never runs them.
    """
    parent = os.getpid()

    def main() -> int | None:
        work = load() if instance.same_account else switch_account(instance.gateway, load)
        os.chdir("/")
        linux.signal_when_orphaned(signal.SIGTERM)
        return work() if os.getppid() == parent else 1

    return fork(main)


def split(
    instance: Instance,
    find: Callable[[str], Launch],
    load: Callable[[], Worker],
    handed_over: Sequence[int] = (),
) -> int:
    """Serves the worker until it ends, waits for the servers to go, and returns its status.

    `handed_over` are descriptors that only the worker keeps.
    """
    with contextlib.suppress(OSError):  # a full disk must not stop the gateway
        make_folder(instance.late_tools, 0o700, instance.gateway.uid, instance.gateway.gid)
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)

    def load_worker() -> Callable[[], int | None]:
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
    request, descriptors, _, _ = socket.recv_fds(worker, 8192, _DESCRIPTORS)
    if request == HASH_SECRETS and descriptors:
        with contextlib.suppress(OSError):  # the worker sees that it got no hashes
            fork(lambda: _hash_secrets(instance, descriptors[0]))
    elif len(descriptors) == _DESCRIPTORS:
        with socket.socket(fileno=descriptors.pop()) as control:
            try:
                fingerprint, *project = request.decode(errors="surrogateescape").split("\0")
                launch = with_project(instance, find(fingerprint), project)
                if launch.account:
                    _require_own_pipes(instance, descriptors)
                start_supervisor(instance, launch, descriptors, control)
            except Problem as problem:
                SupervisorMessage(cause=problem.cause, fix=problem.fix).send(control)
            except OSError as error:
                cause = f"The server could not be started: {error}."
                SupervisorMessage(cause=cause, fix="Try again.").send(control)
    for descriptor in descriptors:
        os.close(descriptor)
    return bool(request)


def _require_own_pipes(instance: Instance, descriptors: list[int]) -> None:
    """Root gives these to the server's account, which must never get one of the machine's files."""
    for status in map(os.fstat, descriptors):
        if not stat.S_ISFIFO(status.st_mode) or status.st_uid != instance.gateway.uid:
            raise Problem("A server starts only on the launcher's own pipes.")


def _hash_secrets(instance: Instance, file: int) -> None:
    """Root only reads the store. The hashing is done after root is given up."""
    from ecl_sidecar.keystore.secrets import Secrets

    def load() -> Callable[[Instance, list[tuple[str, str, str]], int], None]:
        from ecl_sidecar.upstream.secret_hasher import write_hashes

        return write_hashes

    stored = Secrets(instance).all_values()
    write = load() if instance.same_account else switch_account(instance.gateway, load)
    write(instance, stored, file)
