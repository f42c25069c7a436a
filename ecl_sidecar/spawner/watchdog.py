"""The supervisor's check, once a second, of a server against its limits. It runs without root.

The kernel enforces the limits on processes and temporary space, and on memory if there is a
control group. Of those the watchdog only tells. It enforces the rest by having the server ended.
"""

import contextlib
import os
import re
import resource
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from ecl_sidecar.claim.launch import ServerLimits
from ecl_sidecar.spawner import cgroup

INTERVAL_SECONDS = 1.0
_MIB = 1 << 20
_LOW_DISK, _GROWTH_WHEN_LOW = 64 * _MIB, 16 * _MIB
_RECOUNT_SECONDS, _SPARE_PROCESSES = 60, 4
_SIZE_IN_KIB = re.compile(rb"(?m)^(?:Rss|Pss_)(?:Anon|Shmem):\s*(\d+)")


class Watchdog:
    """Make it in the sandbox, just before the server starts: that sets the inherited limits."""

    def __init__(self, limits: ServerLimits, home: str, group: Path | None) -> None:
        self._limits, self._home, self._group = limits, home, group
        self._free, self._counted_at = _free_bytes(home), time.monotonic()
        self._used = self._used_at_start = _disk_use(home)
        if not group:  # this counts all of the account's processes and threads
            hard = resource.getrlimit(resource.RLIMIT_NPROC)[1]
            most = limits.processes if hard < 0 else min(limits.processes, hard)
            resource.setrlimit(resource.RLIMIT_NPROC, (most, most))

    def why_not_start(self) -> str | None:
        return self._over_disk(self._used) or self._at_processes()

    def why_end(self) -> str | None:
        self._count_home()
        limit = self._limits.memory_mib * _MIB
        if not self._group and _memory() > limit and _memory(exact=True) > limit:
            return self._reached("memory_mib", "MiB of memory")
        return self._over_disk(self._used - self._used_at_start)

    def limits_reached(self) -> Iterator[str]:
        """Those at which the kernel has stopped the server."""
        if self._group and cgroup.count_events(self._group, "memory", "oom_kill"):
            yield self._reached("memory_mib", "MiB of memory")
        if not ((temp := os.statvfs("/tmp")).f_bavail and temp.f_favail):
            yield self._reached("temp_mib", "MiB of temporary space")
        if limit := self._at_processes():
            yield limit

    def _reached(self, key: str, unit: str) -> str:
        return f"It reached its limit of {getattr(self._limits, key)} {unit} (`limits.{key}`)."

    def _at_processes(self) -> str | None:
        at_limit = cgroup.count_events(self._group, "pids", "max") if self._group else _is_full()
        return self._reached("processes", "processes and threads") if at_limit else None

    def _over_disk(self, growth: int) -> str | None:
        if self._used > self._limits.home_mib * _MIB:
            return self._reached("home_mib", f"MiB in {self._home}")
        if self._free < _LOW_DISK and growth > _GROWTH_WHEN_LOW:
            return f"The disk is nearly full, and it has {self._used // _MIB} MiB in {self._home}."
        return None

    def _count_home(self) -> None:
        """A large home is slow to count, so that waits until the disk has lost enough to matter."""
        free, room = _free_bytes(self._home), self._limits.home_mib * _MIB - self._used
        is_due = time.monotonic() - self._counted_at > _RECOUNT_SECONDS
        if free != self._free and (is_due or self._free - free > room // 2 or free < _LOW_DISK):
            self._free, self._counted_at = free, time.monotonic()
            self._used = _disk_use(self._home)


def _is_full() -> bool:
    """Whether the account is within a few processes of its limit, which only a try reveals."""
    _, most = resource.getrlimit(resource.RLIMIT_NPROC)
    resource.setrlimit(resource.RLIMIT_NPROC, (max(most - _SPARE_PROCESSES, 0), most))
    try:
        (probe := threading.Thread()).start()
    except RuntimeError:
        return True
    finally:
        resource.setrlimit(resource.RLIMIT_NPROC, (most, most))
    probe.join()
    return False


def _free_bytes(path: str) -> int:
    return (disk := os.statvfs(path)).f_bavail * disk.f_frsize


def _disk_use(top: str) -> int:
    """As `du` counts it, except that an empty file takes a block too."""
    sizes, todo = {}, [top]
    while todo:
        with contextlib.suppress(OSError), os.scandir(todo.pop()) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    sizes[entry.inode()] = max(entry.stat(follow_symlinks=False).st_blocks, 8)
                if entry.is_dir(follow_symlinks=False):
                    todo.append(entry.path)
    return sum(sizes.values()) * 512


def _memory(exact: bool = False) -> int:
    """The bytes that no file backs, over every process of this PID namespace.

    The cheap reading counts a shared page once for each process that has it.
    """
    total = 0
    for process in (Path("/proc", name) for name in os.listdir("/proc") if name.isdigit()):
        with contextlib.suppress(OSError):  # it has ended
            file = "smaps_rollup" if exact and os.access(process / "mem", os.R_OK) else "status"
            sizes = _SIZE_IN_KIB.findall((process / file).read_bytes())
            total += sum(map(int, sizes)) << 10
    return total
