"""Checks of the storage that the journal's guarantees rest on."""

import os
import shlex
import stat
import tempfile
import time

import psutil

from ecl_sidecar.admin.assessment.target import Faults, NotCheckable, Target
from ecl_sidecar.claim.model import MIB
from ecl_sidecar.errors import Problem
from ecl_sidecar.spawner.sandbox import is_within

_VOLATILE = ("tmpfs", "ramfs")
_LOCAL = ("ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "zfs", "bcachefs")
_MIN_FREE_BYTES = 64 * MIB
"""A few exchanges of the largest size."""
_FLUSHES = 3


def is_private(target: Target) -> Faults:
    top, gateway = target.instance.evidence, target.instance.gateway
    for folder in (top, *filter(os.path.isdir, top.iterdir())):
        status, quoted = folder.lstat(), shlex.quote(str(folder))
        if folder.is_symlink():
            yield Problem(f"{folder} is a symbolic link.", "Mount the storage there instead.")
        elif status.st_uid != gateway.uid or stat.S_IMODE(status.st_mode) & 0o777 != 0o700:
            yield Problem(
                f"{folder} is not accessible to {gateway.name} alone.",
                f"Run `sudo chown {gateway.name}: {quoted} && sudo chmod 700 {quoted}`.",
            )


def survives_a_crash(target: Target) -> Faults:
    folder = os.path.realpath(target.instance.evidence)
    mounts = {each.mountpoint.rstrip("/"): each for each in psutil.disk_partitions(all=True)}
    mount = mounts.get(max((m for m in mounts if is_within(folder, [m])), key=len, default=""))
    if mount is None:
        raise NotCheckable("The evidence is on no listed filesystem.")
    unsafe = {"nobarrier", "barrier=0", "volatile"} & {*mount.opts.split(",")}
    if mount.fstype in _VOLATILE or unsafe:
        yield Problem(
            f"The evidence is on {' '.join((mount.fstype, *unsafe))}, so a crash can lose it.",
            f"Keep {folder} on a disk that honours flushes.",
        )
    elif mount.fstype not in _LOCAL:
        raise NotCheckable(f"What a flush on {mount.fstype} survives depends on what is behind it.")


def has_room(target: Target) -> Faults:
    folder = target.instance.evidence
    usage = os.statvfs(folder)
    if usage.f_flag & os.ST_RDONLY:
        yield Problem(f"{folder} is read-only, so every call is refused.", "Mount it writable.")
    elif (free := usage.f_bavail * usage.f_frsize) < _MIN_FREE_BYTES:
        yield Problem(
            f"Only {free // MIB} MiB is free for evidence, and calls stop when it runs out.",
            f"Make at least {_MIN_FREE_BYTES // MIB} MiB free.",
        )


def flushes_within_the_guard(target: Target) -> Faults:
    """A flush lies between the final observation and the write. The fastest of a few counts."""
    guard, took = target.claim.limits.release_guard_ms, []
    # The file has no name, so nothing is entered in a folder that a launcher may hold.
    with tempfile.TemporaryFile(dir=target.instance.evidence, buffering=0) as file:
        for _ in range(_FLUSHES):
            start = time.perf_counter()
            os.pwrite(file.fileno(), os.urandom(4096), 0)
            os.fdatasync(file.fileno())
            took.append((time.perf_counter() - start) * 1000)
    if min(took) >= guard:
        yield Problem(
            f"A flush takes {min(took):.0f} ms, so no call meets the release guard of {guard} ms.",
            "Raise `limits.release_guard_ms`, or use faster storage.",
        )
