"""Disk space held back, so that evidence can be written when something else fills the disk."""

import contextlib
import os
import tempfile
from pathlib import Path

_MAX_BYTES, _SLICE_BYTES = 256 << 20, 8 << 20


class Ballast:
    """An allocated file without a name, so it is in no backup and goes with this process."""

    def __init__(self, folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        self._size = 0

    def refill(self, free: int, disk_size: int) -> None:
        """Takes up to a sixteenth of the disk, and only if as much again stays free."""
        wanted = min(_MAX_BYTES, disk_size // 16) // _SLICE_BYTES * _SLICE_BYTES
        if self._size < wanted <= free // 2:
            self._size = wanted  # what a failed call did allocate must be released too
            with contextlib.suppress(OSError):
                os.posix_fallocate(self._file.fileno(), 0, wanted)

    def release(self) -> bool:
        """Frees one slice, so that whatever fills the disk cannot take it all. False if empty."""
        if not self._size:
            return False
        self._size -= _SLICE_BYTES
        self._file.truncate(self._size)
        return True
