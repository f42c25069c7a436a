"""The digest of an installed server's files, and the check of it at each start (MG1-008).

Beside each copy lies a stamp, which only the owner of the gateway can open. It says that the files
had the pinned digest when they had a certain set of inodes and change times. No write can keep a
change time, so while the stamp holds the files need not be read again.
"""

import contextlib
import fcntl
import hashlib
import os
import stat
from collections.abc import Iterator

from ecl_sidecar.claim.launch import Package
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Instance

STAMP = ".stamp"


def entries(top: str) -> Iterator[tuple[str, os.stat_result]]:
    """The folder and all below it, in a fixed order and through no link."""
    todo = [top]
    while todo:
        path = todo.pop()
        yield path, (status := os.lstat(path))
        if stat.S_ISDIR(status.st_mode):
            todo += (f"{path}/{name}" for name in sorted(os.listdir(path), reverse=True))


def measure(folder: str) -> str:
    """Covers each entry's name, kind, mode and owner, and its content or target."""
    whole = hashlib.sha256(b"ecl-sidecar files 1\0")
    for path, status in entries(folder):
        content = ""
        if stat.S_ISLNK(status.st_mode):
            content = os.readlink(path)
        elif stat.S_ISREG(status.st_mode):
            with open(path, "rb", buffering=0) as file:
                content = hashlib.file_digest(file, "sha256").hexdigest()
        name = path.removeprefix(folder)
        whole.update(os.fsencode(f"{name}\0{status.st_mode:o}\0{status.st_uid}\0{content}\0"))
    return f"sha256:{whole.hexdigest()}"


def _stamp(package: Package) -> bytes:
    seen = [(status.st_ino, status.st_ctime_ns) for _, status in entries(package.folder)]
    return hashlib.sha256(repr((1, package.digest, seen)).encode()).hexdigest().encode()


def is_intact(package: Package) -> bool:
    """Reads every file, whatever the stamp says."""
    try:
        stamp = _stamp(package)
        if measure(package.folder) != package.digest:
            return False
    except OSError:
        return False
    with contextlib.suppress(OSError):  # the service may see this folder read-only
        descriptor = os.open(package.folder + STAMP, os.O_WRONLY | os.O_CREAT, 0o600)
        with open(descriptor, "wb") as file:
            file.write(stamp)
    return True


def altered(instance: Instance, name: str) -> Problem:
    return Problem(
        f"The installed files of {name} are not those that were reviewed.",
        f"Run `{instance.command('review', '--upgrade', name)}` to install a fresh copy.",
    )


def check_and_hold(instance: Instance, name: str, package: Package) -> None:
    """The copy is not removed while this process lives."""
    with contextlib.suppress(OSError):
        held = os.open(package.folder + STAMP, os.O_RDONLY)
        fcntl.flock(held, fcntl.LOCK_SH)
        if os.read(held, 100) == _stamp(package):
            return
    if not is_intact(package):
        raise altered(instance, name)
