"""Making folders and replacing files so that a crash leaves the old state or the new one."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ecl_sidecar.errors import Problem


def flush_folder(folder: Path | str) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(folder: Path, mode: int, uid: int = -1, gid: int = -1) -> None:
    """Missing parents are made too, open to all. A folder that exists is left as it is."""
    if folder.is_dir():
        return
    make_folder(folder.parent, 0o755)
    folder.mkdir(0o700)
    os.chown(folder, uid, gid)
    folder.chmod(mode)
    flush_folder(folder.parent)


def replace_file(path: Path, data: bytes, mode: int, uid: int = -1, gid: int = -1) -> None:
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "wb") as file:
            os.fchown(descriptor, uid, gid)
            os.fchmod(descriptor, mode)
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        os.replace(temporary, path)
    except BaseException:
        os.unlink(temporary)
        raise
    flush_folder(path.parent)


@contextlib.contextmanager
def file_lock(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Holds a lock file that only this account can open. Raises BlockingIOError unless `wait`."""
    descriptor = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may still share the descriptor
        os.close(descriptor)


def lock_folder(folder: Path) -> int:
    """Takes the exclusive lock of MG1-016. It lasts until the descriptor returned is closed."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise Problem(
            f"Another gateway holds the evidence in {folder}.",
            "Use that one, or stop it first.",
        ) from None
    return descriptor
