"""Every storage operation of the journal, on one object that a test can replace."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

import anyio.to_thread

from ecl_sidecar.files import flush_folder, make_folder


def give_way() -> None:
    """Yields the CPU in a background loop, so that a call on the same core need not wait."""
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
