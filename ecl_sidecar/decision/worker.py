"""Runs checks that could stall the launcher in a process that can be killed."""

import contextlib
import gc
import os
import resource
import signal
import socket
from collections.abc import Callable
from typing import Any

import anyio
import orjson

from ecl_sidecar.linux import close_all_but
from ecl_sidecar.process import fork
from ecl_sidecar.wire.channel import Channel, NotWritten, PartlyWritten

CHECK_SECONDS = 2
_MEMORY = 1 << 30

Check = Callable[[bytes, bytes], Any]
"""Takes two lines of JSON, and gives a short value that JSON can hold."""


class CheckAborted(Exception):
    def __str__(self) -> str:
        return f"did not finish within {CHECK_SECONDS} s and its memory limit"


class Worker:
    """A child process that makes one check at a time. It starts when it is first needed."""

    def __init__(self, check: Check) -> None:
        self._check = check
        self._process: tuple[int, Channel] | None = None
        self._lock = anyio.Lock(fast_acquire=True)

    async def ask(self, first: bytes, second: bytes) -> Any:
        """Raises `CheckAborted`."""
        async with self._lock:
            answer = None
            try:
                with anyio.move_on_after(CHECK_SECONDS):
                    _, channel = self._process = self._process or _fork(self._check)
                    await channel.send(first + b"\n" + second)
                    answer = await channel.receive()
            except (EOFError, NotWritten, PartlyWritten, OSError):
                pass
            finally:
                if not isinstance(answer, bytes):
                    self.close()
        if not isinstance(answer, bytes):
            raise CheckAborted
        return orjson.loads(answer)

    def is_busy(self) -> bool:
        return self._lock.locked()

    def close(self) -> None:
        if self._process:
            (pid, channel), self._process = self._process, None
            channel.close()
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _fork(check: Check) -> tuple[int, Channel]:
    """Not a new interpreter: the gateway's account may be unable to run one."""
    ours, theirs = socket.socketpair()
    with theirs:
        pid = fork(lambda: _serve_checks(theirs.fileno(), check))
    descriptor = ours.detach()
    return pid, Channel(descriptor, descriptor, 1 << 16)


def _serve_checks(parent: int, check: Check) -> None:
    with contextlib.suppress(Exception):  # the parent reports a check that did not finish
        gc.disable()  # finalizers would close descriptors that are no longer theirs
        signal.set_wakeup_fd(-1)
        close_all_but(parent)
        with open("/proc/self/statm") as usage:
            limit = int(usage.read().split()[0]) * resource.getpagesize() + _MEMORY
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with open(parent, "rb") as lines:
            while first := lines.readline():
                signal.alarm(2 * CHECK_SECONDS)  # in case the launcher is gone
                answer = check(first, lines.readline())
                signal.alarm(0)
                os.write(parent, orjson.dumps(answer) + b"\n")
