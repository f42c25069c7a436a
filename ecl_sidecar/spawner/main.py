"""`serve`: it opens the sockets, starts the launcher and becomes the spawner."""

import contextlib
import errno
import os
import resource
import socket
from collections.abc import Callable, Iterator
from pathlib import Path

from ecl_sidecar.clock import Clock
from ecl_sidecar.errors import Problem
from ecl_sidecar.files import file_lock, flush_folder, lock_folder, make_folder
from ecl_sidecar.instance import Instance
from ecl_sidecar.paths import AGENT_SOCKET, CHECKPOINT_FOLDER, OPERATOR_SOCKET, SocketAddress
from ecl_sidecar.spawner import cgroup, monitor
from ecl_sidecar.spawner.allowlist import Allowlist

_FIRST_SYSTEMD_DESCRIPTOR = 3
_SYSTEMD_PID = 1


@contextlib.contextmanager
def evidence_mutex(instance: Instance, *, wait: bool = True) -> Iterator[None]:
    """Held while a command has the evidence to itself, so that `serve` waits and does not fail."""
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(file_lock(instance.state / "turn.lock", wait=wait))
        except OSError as error:
            if error.errno != errno.EROFS:
                raise
        yield


def prepare_folders(instance: Instance) -> None:
    """Makes the checkpoint's folder. Operators may add the halt file to it, and change nothing."""
    owner, operators = instance.gateway, instance.operator_gid()
    outside = instance.state / CHECKPOINT_FOLDER
    wanted = {outside: (0o700, owner.gid) if operators is None else (0o1770, operators)}
    if os.path.exists(outside / "chain.json") and not instance.evidence.exists():
        wanted[instance.evidence] = 0o700, owner.gid  # the launcher then reports the loss
    for folder, (mode, gid) in wanted.items():
        with contextlib.suppress(OSError):  # on a read-only disk, the evidence can still be read
            if not folder.is_dir():
                folder.mkdir(0o700)
            if folder.stat().st_uid == os.geteuid():  # new, or a start was cut short here
                folder.chmod(mode)  # first, since the service cannot once it is another's
                os.chown(folder, owner.uid, gid)
                flush_folder(folder.parent)


def serve(instance: Instance, idle_seconds: float | None) -> int:
    instance.require_owner("run the gateway")
    with evidence_mutex(instance):
        prepare_folders(instance)
        lock = lock_folder(instance.evidence)
        agent, operator = _from_systemd() or _listen(instance)
    if not instance.same_account:
        cgroup.take_over()
    os.umask(0o077)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 16_384), most))
    descriptors = agent.detach(), operator.detach()

    def load() -> monitor.Worker:
        from ecl_sidecar import launcher

        sockets = [socket.socket(fileno=descriptor) for descriptor in descriptors]
        listeners = launcher.Listeners(sockets[0], sockets[1], _notify_ready, idle_seconds)
        return lambda spawner: launcher.run(instance, lock, spawner, listeners)

    return monitor.split(instance, Allowlist(instance, Clock()).find, load, (lock, *descriptors))


def serve_one_operator(instance: Instance) -> tuple[socket.socket, int]:
    """For when no launcher runs: a connection to one that takes no calls, and its pid."""
    prepare_folders(instance)
    lock = lock_folder(instance.evidence)
    ours, theirs = socket.socketpair()

    def load() -> Callable[[], int]:
        from ecl_sidecar import launcher

        ours.close()
        os.umask(0o077)
        return lambda: launcher.run(instance, lock, socket.socket(socket.AF_UNIX), theirs)

    with theirs:
        pid = monitor.fork_worker(instance, load)
    os.close(lock)
    return ours, pid


def _listen(instance: Instance) -> tuple[socket.socket, socket.socket]:
    make_folder(instance.run, 0o700 if instance.same_account else 0o755)
    if _is_held_by_systemd(instance.run / OPERATOR_SOCKET):
        raise Problem(
            "systemd holds this gateway's sockets, and runs it.",
            f"To run it by hand, first stop ecl-sidecar@{instance.unit_instance}.socket.",
        )
    agent = _bind(instance.run / AGENT_SOCKET, 0o600, instance.agent.uid, -1)
    gid = instance.operator_gid()
    mode = 0o600 if gid is None else 0o660
    return agent, _bind(instance.run / OPERATOR_SOCKET, mode, -1, -1 if gid is None else gid)


def _is_held_by_systemd(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe, SocketAddress(str(path.parent), path.name) as at:
        probe.setblocking(False)
        reached = probe.connect_ex(at) == 0
        return reached and probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED) == _SYSTEMD_PID


def _bind(path: Path, mode: int, uid: int, gid: int) -> socket.socket:
    path.unlink(missing_ok=True)  # the lock shows that nobody serves on it
    listener = socket.socket(socket.AF_UNIX)
    with SocketAddress(str(path.parent), path.name) as address:
        listener.bind(address)
    os.chown(path, uid, gid)
    path.chmod(mode)
    listener.listen(128)
    return listener


def _from_systemd() -> tuple[socket.socket, socket.socket] | None:
    if os.environ.get("LISTEN_PID") != str(os.getpid()):
        return None
    count = int(os.environ["LISTEN_FDS"])
    given = (socket.socket(fileno=_FIRST_SYSTEMD_DESCRIPTOR + index) for index in range(count))
    by_name = {os.path.basename(each.getsockname()): each for each in given}
    if by_name.keys() != {AGENT_SOCKET, OPERATOR_SOCKET}:
        raise Problem("systemd did not pass both sockets.", "Run `sudo ecl-sidecar install` again.")
    return by_name[AGENT_SOCKET], by_name[OPERATOR_SOCKET]


def _notify_ready() -> None:
    """Tells systemd that the service is ready (sd_notify)."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.sendto(b"READY=1", "\0" + address[1:] if address.startswith("@") else address)
