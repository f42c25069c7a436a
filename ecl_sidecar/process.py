"""Child processes: the one way to fork, to return a child's result and to give up root."""

import contextlib
import json
import operator
import os
import socket
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import msgspec

from ecl_sidecar import linux
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Account

T = TypeVar("T")


def fork(main: Callable[[], int | None]) -> int:
    """Runs `main` in a child, which exits with the status that it returns. Gives the pid."""
    sys.stdout.flush()
    # Python warns of forking beside threads. No child takes a lock that a thread could hold.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        if pid := os.fork():
            return pid
    status = 1
    try:
        status = main() or 0
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(status)


def collect(run: Callable[[Callable[[Callable[[], T]], None]], object], result_type: Any) -> T:
    """Calls `run(save)`, which must fork a child that calls `save(work)`, and wait for it.

    Returns what `work` returned, or raises its `Problem`. The child may be less trusted than this
    process, so the result crosses as JSON and is checked against `result_type`.
    """

    def save(work: Callable[[], T]) -> None:
        value, problem = None, None
        try:
            value = msgspec.to_builtins(work(), enc_hook=os.fspath)
        except Problem as error:
            problem = error.cause, error.fix
        except Exception as error:  # the text of another error could quote a secret
            what = error if isinstance(error, OSError) else type(error).__name__
            problem = f"A child process failed: {what}.", ""
        file.write(json.dumps([value, problem]))  # msgspec refuses names that are not UTF-8
        file.flush()

    with open(linux.memfd_create("result"), "w+") as file:
        run(save)
        file.seek(0)
        try:
            value, problem = msgspec.convert(json.load(file), tuple[Any, tuple[str, str] | None])
            if problem:
                raise Problem(*problem)
            value = msgspec.convert(value, result_type, dec_hook=operator.call, str_keys=True)
            return cast(T, value)
        except (ValueError, RecursionError, msgspec.ValidationError):
            raise Problem("A child process ended without a valid result.", "Try again.") from None


def call_in_child(work: Callable[[], T], result_type: Any) -> T:
    """What `work` returns in a child process. See `collect`."""

    def run(save: Callable[[Callable[[], T]], None]) -> None:
        child = fork(lambda: save(work))
        with contextlib.suppress(ChildProcessError):  # a handler of SIGCHLD has reaped it
            os.waitpid(child, 0)

    return collect(run, result_type)


@contextlib.contextmanager
def idle_child(prepare: Callable[[], None]) -> Iterator[int]:
    """The pid of a child that has called `prepare`, and that lives until the block ends."""
    ours, theirs = socket.socketpair()

    def idle() -> None:
        ours.close()
        with contextlib.suppress(OSError):
            prepare()
            theirs.send(b".")
            theirs.recv(1)

    with theirs:
        child = fork(idle)
    try:
        if not ours.recv(1):
            raise ChildProcessError("a helper process could not be set up")
        yield child
    finally:
        ours.close()
        os.waitpid(child, 0)


def switch_account(account: Account, load: Callable[[], T]) -> T:
    """Gives up root for good, and only then calls `load`, which imports the code to be run.

    If the account cannot read this installation, as when it is below /root, the one capability
    that reads files lasts until `load` returns.
    """
    linux.drop_privileges(account.uid, account.gid, keep_reading=True)
    files = [vars(module).get("__file__") for module in list(sys.modules.values())]
    if all(os.access(file, os.R_OK) for file in files if file):  # access() ignores capabilities
        linux.drop_capabilities()
        return load()
    import_by_descriptor()
    loaded = load()
    linux.drop_capabilities()
    # Each thread has its own capabilities. Importing caio starts one that ends in milliseconds.
    deadline = time.monotonic() + 10
    while len(os.listdir("/proc/self/task")) > 1:
        if time.monotonic() > deadline:
            raise RuntimeError("an import started a thread, which would keep the capability")
        time.sleep(0.005)
    return loaded


def import_by_descriptor() -> list[int]:
    """Keeps imports working once a folder above Python's is closed to this process, or hidden."""
    roots = sorted(filter(os.path.isdir, filter(None, sys.path)), key=len, reverse=True)
    opened = {root: os.open(root, os.O_PATH) for root in roots}
    handles = {root: f"/proc/self/fd/{descriptor}" for root, descriptor in opened.items()}

    def by_handle(path: str) -> str:
        root = next((root for root in roots if f"{path}/".startswith(f"{root}/")), None)
        return handles[root] + path.removeprefix(root) if root else path

    sys.path[:] = [handles[root] for root in sys.path if root in handles]
    for module in list(sys.modules.values()):
        if type(paths := vars(module).get("__path__")) is list:
            paths[:] = map(by_handle, paths)
    return list(opened.values())
