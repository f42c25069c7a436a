"""The supervisor: the process that starts one server and ends its whole process tree.

On a control socket it tells the launcher that the server started, could not start or ended. When
the launcher closes that socket, it ends the server. If the server needs the adapter, the
supervisor runs that too, but loads it only after it has given up root.
"""

import contextlib
import os
import pwd
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ecl_sidecar import linux
from ecl_sidecar.claim.launch import Launch, ServerLimits
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Instance
from ecl_sidecar.process import call_in_child, fork, import_by_descriptor
from ecl_sidecar.spawner import cgroup, image, path_check, sandbox, seccomp
from ecl_sidecar.spawner.git_config import read_git_settings, write_git_settings
from ecl_sidecar.spawner.home import furnish
from ecl_sidecar.spawner.messages import SupervisorMessage
from ecl_sidecar.spawner.watchdog import INTERVAL_SECONDS, Watchdog

PATH = "/usr/local/bin:/usr/bin:/bin"
_GRACE_SECONDS = 1.0


def start_supervisor(
    instance: Instance, launch: Launch, stdio: list[int], control: socket.socket, home: str = ""
) -> int:
    """Forks, and returns the pid. `home` takes the place of the server's own."""
    home = home or str(instance.server_homes / launch.name)
    return fork(lambda: _supervise(instance, launch, stdio, control, home))


def _supervise(
    instance: Instance, launch: Launch, stdio: list[int], control: socket.socket, home: str
) -> None:
    with _reporting_failure(launch, control):
        os.setsid()
        for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        linux.close_all_but(*stdio, control.fileno())
        git = None
        is_own_home = home.startswith(str(instance.server_homes))
        user_home = os.path.realpath(
            Path.home() if instance.same_account else pwd.getpwuid(instance.agent.uid).pw_dir
        )
        if (launch.share or instance.same_account) and is_own_home:
            git = read_git_settings(instance.agent, PATH)  # before this process holds a secret
        secrets: dict[str, str] = {}
        if launch.secrets:  # in a child, so that the store's key is never in this process
            secrets = call_in_child(lambda: _secrets(instance, launch), dict[str, str])
        if (account := launch.account) is None:  # a remote server: there is nothing to start
            SupervisorMessage(secrets).send(control)
            return
        if launch.package:
            from ecl_sidecar.spawner.integrity import check_and_hold  # hashlib loads OpenSSL

            check_and_hold(instance, launch.name, launch.package)

        # The launcher queues the adapter's settings before it makes its request.
        adapted = bool(select.select([control], [], [], 0)[0])

        def run_server(*descriptors: int, shares: tuple[str, ...] = ()) -> None:
            watchdog = None if instance.same_account else Watchdog(limits, home, group)
            if watchdog and (limit := watchdog.why_not_start()):
                fix = "Make room, or raise the limit in the claim."
                SupervisorMessage(cause=limit, fix=fix, limit=limit).send(control)
                return
            if git:
                write_git_settings(git, Path(home))
            if is_own_home:
                secrets.update(furnish(Path(home).resolve(), launch, user_home, secrets))
            children_changed, pump = _wake_on_child_exit(), None
            if adapted and (settings := control.recv(1 << 20)):
                stdio[0], stdio[1], pump = _load_adapter()(settings, stdio[0], stdio[1])
            server = _start(launch, account.name, home, secrets, stdio)
            if pump:
                linux.return_freed_memory()
                pump.start()
            SupervisorMessage(secrets={}, share_mounts=shares).send(control, *descriptors)
            _watch(server.pid, control, children_changed, watchdog)
            if pump:
                pump.join()  # the server's last answer may still be on its way

        def run_in_sandbox() -> None:
            """As the first process of a PID namespace, so that the whole tree dies with it."""
            with _reporting_failure(launch, control):
                descriptors = sandbox.build(launch, hidden, mounts)
                if shares := sandbox.share_mounts(launch):
                    descriptors.insert(0, os.open("/proc/self/mountinfo", os.O_RDONLY))
                for pipe in stdio:  # so that the server can open /dev/stderr
                    os.fchown(pipe, account.uid, account.gid)
                if in_image := launch.image:
                    image.assemble(in_image, account, home, launch.share)
                others = [*groups.values()]
                linux.drop_privileges(account.uid, account.gid, adapted, others, bool(in_image))
                if adapted:  # the account may be unable to read this installation
                    _load_adapter()
                if in_image:  # last, so that nothing of the image is loaded into this process
                    sys.path.clear()
                    os.chdir(image.ROOT)
                    os.chroot(".")
                linux.drop_capabilities()
                if not all(each.endswith(":ro") for each in launch.share):
                    seccomp.forbid_set_user_id()
                for folder in import_folders:  # they lead out of the sandbox
                    os.close(folder)
                run_server(*descriptors, shares=shares)

        limits, group = launch.limits or ServerLimits(), None
        if instance.same_account:
            linux.set_subreaper()
            run_server()
        else:
            group = cgroup.confine(launch.name, limits) if cgroup.is_available() else None
            Path("/proc/self/oom_score_adj").write_text("500")  # a server goes before the gateway
            hidden = sandbox.hidden_folders(instance)
            groups = sandbox.share_groups(instance, launch)
            mounts = sandbox.clone_mounts(instance, launch, account, home, groups)
            import_folders = import_by_descriptor() if adapted else []
            linux.unshare(sandbox.namespaces(launch))
            fork(run_in_sandbox)


@contextlib.contextmanager
def _reporting_failure(launch: Launch, control: socket.socket) -> Iterator[None]:
    try:
        yield
    except Problem as problem:
        SupervisorMessage(cause=problem.cause, fix=problem.fix).send(control)
    except OSError as error:
        cause = f"The sandbox of {launch.name} could not be made: {error}."
        fix = "Separate accounts need root with CAP_SYS_ADMIN, on Linux 5.12 or later."
        SupervisorMessage(cause=cause, fix=fix).send(control)


def _load_adapter() -> Callable[[bytes, int, int], tuple[int, int, threading.Thread]]:
    from ecl_sidecar.adapter.pump import interpose

    return interpose


def _secrets(instance: Instance, launch: Launch) -> dict[str, str]:
    from ecl_sidecar.keystore.secrets import Secrets

    store = Secrets(instance)
    return {variable: store.get(launch.name, variable) for variable in launch.secrets}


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
    if launch.project:  # the repository's other worktrees are out of its sight, and not gone
        basics["GIT_CONFIG_PARAMETERS"] = "'gc.worktreePruneExpire=never'"
    if launch.cwd and not os.access(launch.cwd, os.X_OK):
        raise Problem(f"It cannot enter {launch.cwd}.", "Put that back, or correct `cwd`.")
    try:
        return subprocess.Popen(
            launch.started_as or launch.command,
            stdin=stdio[0],
            stdout=stdio[1],
            stderr=stdio[2],
            cwd=launch.cwd or home,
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


def _watch(
    server: int, control: socket.socket, children_changed: int, watchdog: Watchdog | None
) -> None:
    """Once `control` closes, the server has a moment to exit on EOF, then on SIGTERM."""
    poll = select.poll()
    poll.register(children_changed, select.POLLIN)
    poll.register(control, select.POLLIN)
    ended: dict[int, int] = {}
    told: set[str] = set()

    def is_within_limits() -> bool:
        if watchdog is None:
            return True
        fatal = watchdog.why_end()
        for limit in *watchdog.limits_reached(), fatal:
            if limit and limit not in told:
                told.add(limit)
                SupervisorMessage(limit=limit).send(control)
        return not fatal

    def wait(seconds: float) -> bool:
        """Whether a process is left."""
        poll.poll(seconds * 1000)
        with contextlib.suppress(BlockingIOError):
            os.read(children_changed, 4096)
        try:
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if child[0] == server:
                    ended[server] = os.waitstatus_to_exitcode(child[1])
                    is_within_limits()  # one of them may be why it ended
                    SupervisorMessage(status=ended[server]).send(control)
        except ChildProcessError:
            return False
        return True

    allowed, next_check = True, time.monotonic() + INTERVAL_SECONDS
    while allowed and not ended and _is_wanted(control):
        wait(max(0, next_check - time.monotonic()))
        if time.monotonic() >= next_check:
            allowed, next_check = is_within_limits(), time.monotonic() + INTERVAL_SECONDS
    poll.unregister(control)
    deadline = time.monotonic() + _GRACE_SECONDS * allowed
    while not ended and time.monotonic() < deadline:
        wait(0.05)
    _signal_tree(signal.SIGTERM)
    deadline = time.monotonic() + _GRACE_SECONDS
    while wait(0.01):
        if time.monotonic() > deadline:
            _signal_tree(signal.SIGKILL)


def _is_wanted(control: socket.socket) -> bool:
    """Until the launcher closes the socket. Meanwhile it may send sockets to check paths on."""
    if not select.select([control], [], [], 0)[0]:
        return True
    try:
        message, descriptors, _, _ = socket.recv_fds(control, 1, 1)
    except OSError:
        return False
    for descriptor in descriptors:
        path_check.answer_soon(descriptor)
    return bool(message)


def _signal_tree(number: int) -> None:
    if os.getpid() == 1:
        with contextlib.suppress(ProcessLookupError):
            os.kill(-1, number)  # every other process of this namespace, at once
        return
    import psutil

    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)
