"""Every storage operation of the journal, on one object that a test can replace."""

import fcntl
import os
import time
from collections.abc import Sequence
from pathlib import Path

from ecl_sidecar.errors import Problem
from ecl_sidecar.files import flush_folder, make_folder


def give_way() -> None:
    """For loops beside the calls: a call that shares their core would wait out a time slice."""
    time.sleep(0)


class Disk:
    open = staticmethod(os.open)
    close = staticmethod(os.close)
    read = staticmethod(os.pread)
    write = staticmethod(os.pwrite)
    flush = staticmethod(os.fdatasync)
    truncate = staticmethod(os.ftruncate)
    rename = staticmethod(os.rename)
    remove = staticmethod(os.unlink)
    flush_folder = staticmethod(flush_folder)

    async def flush_soon(self, descriptor: int) -> None:
        """Lets other tasks run meanwhile."""
        import anyio.to_thread  # only here, since the spawner needs this module and no event loop

        await anyio.to_thread.run_sync(self.flush, descriptor)

    def flush_all(self, descriptors: Sequence[int]) -> None:
        for descriptor in descriptors:
            self.flush(descriptor)

    def make_folder(self, folder: Path) -> None:
        make_folder(folder, 0o700)

    def read_file(self, path: Path) -> bytes:
        return path.read_bytes()

    def write_all(self, descriptor: int, data: bytes, offset: int) -> None:
        done = self.write(descriptor, data, offset)
        while done < len(data):
            done += self.write(descriptor, data[done:], offset + done)

    def space(self, descriptor: int) -> tuple[int, int]:
        """The bytes free, and the size, of the filesystem."""
        usage = os.fstatvfs(descriptor)
        return usage.f_bavail * usage.f_frsize, usage.f_blocks * usage.f_frsize

    def is_read_only(self, descriptor: int) -> bool:
        return bool(os.fstatvfs(descriptor).f_flag & os.ST_RDONLY)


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
