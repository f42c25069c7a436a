"""One journal file for each exchange (MG1-016).

Creating a file costs more than all the signatures of a call, so files are made ahead, filled with
zeros and named for the exchange that will take them. A blank file is not yet a journal.
"""

import contextlib
import errno
import os
import secrets
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from ecl_sidecar.evidence.disk import Disk

BLANK_BYTES = 16 << 10
SUFFIX = ".journal"
_FEWEST_BLANKS, _MOST_BLANKS = 64, 512


def new_id() -> str:
    return secrets.token_hex(12)


class Journal:
    """Not safe for two threads at once; one exchange does one thing at a time."""

    def __init__(self, disk: Disk, folder: str, exchange: str) -> None:
        self._disk, self._folder = disk, folder
        self.id = exchange
        self.path = f"{folder}/{exchange}{SUFFIX}"
        self.lines: list[bytes] = []
        self.size = 0
        """Of the lines that are durable."""
        self.owns_file = False
        self.torn = False
        self._durable = 0

    def resume(self, lines: list[bytes]) -> None:
        """Takes up a journal that an earlier process left, with whatever followed these lines."""
        self.lines, self._durable, self.size = lines, len(lines), sum(map(len, lines))
        self.owns_file = self.torn = True

    def unflushed_bytes(self) -> int:
        return sum(map(len, self.lines[self._durable :]))

    def retract(self) -> None:
        """Forgets the last line, if it never became durable."""
        if len(self.lines) > self._durable:
            self.lines.pop()

    def flush(self) -> None:
        """Makes every line durable. If it raises, the file holds only those that already were."""
        descriptor = self._open()
        try:
            if self.torn:
                self._disk.truncate(descriptor, self.size)
                self._disk.flush(descriptor)
            self.torn = True
            for line in self.lines[self._durable :]:
                self._disk.write_all(descriptor, line, self.size)
                self._disk.flush(descriptor)
                self.size += len(line)
                self._durable += 1
            self.torn = False
        except Exception:
            with contextlib.suppress(Exception):
                self._disk.truncate(descriptor, self.size)
            raise
        finally:
            self._disk.close(descriptor)

    def _open(self) -> int:
        """By name each time, so that a journal that has gone missing is noticed."""
        if self.owns_file:
            return self._disk.open(self.path, os.O_WRONLY)
        try:
            descriptor, made = self._disk.open(self.path, os.O_RDWR), False
        except FileNotFoundError:
            flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
            descriptor, made = self._disk.open(self.path, flags, 0o600), True
        try:
            if self._disk.read(descriptor, 1, 0).strip(b"\0"):
                raise FileExistsError(errno.EEXIST, "the exchange already has a journal")
            if made:
                self._disk.flush_folder(self._folder)
        except Exception:
            if made:  # or a second try would take its name for durable
                with contextlib.suppress(Exception):
                    self._disk.remove(self.path)
            self._disk.close(descriptor)
            raise
        self.owns_file = True
        return descriptor


class Journals:
    """The folder of journals. `begin` may run beside the other methods, which block."""

    def __init__(self, disk: Disk, evidence: Path) -> None:
        self._disk = disk
        self.folder, self.settled = evidence / "journals", evidence / "settled"
        self._folder = str(self.folder)
        self._blanks: deque[str] = deque()
        disk.make_folder(self.folder)
        disk.make_folder(self.settled)

    def begin(self) -> Journal:
        return Journal(self._disk, self._folder, self._blanks.pop() if self._blanks else new_id())

    def leftovers(self) -> Iterator[tuple[Journal, bytes]]:
        """What earlier processes left, oldest first. Only for use before the first `replenish`."""
        for path in sorted(self.folder.glob(f"*{SUFFIX}"), key=os.path.getmtime):
            data = path.read_bytes()
            if data.strip(b"\0"):
                yield Journal(self._disk, self._folder, path.stem), data
            else:
                self._disk.remove(path)

    def keep_settled(self, journal: Journal) -> None:
        """Recovery deletes no journal; this only spares the next start from reading it."""
        self._disk.rename(journal.path, self.settled / f"{journal.id}{SUFFIX}")

    def replenish(self, archived: list[Journal]) -> None:
        """Turns journals that the archive now holds into blanks, and makes more if few are left."""
        fresh: list[str] = []
        for journal in archived:
            if not journal.owns_file:
                continue
            with contextlib.suppress(FileNotFoundError):
                crowded = len(self._blanks) + len(fresh) >= _MOST_BLANKS
                if crowded or journal.torn or journal.size > BLANK_BYTES:
                    self._disk.remove(journal.path)
                    continue
                self._blank(journal.path, 0)
                fresh.append(new_id())
                self._disk.rename(journal.path, f"{self._folder}/{fresh[-1]}{SUFFIX}")
        while len(self._blanks) + len(fresh) < _FEWEST_BLANKS:
            fresh.append(new_id())
            self._blank(f"{self._folder}/{fresh[-1]}{SUFFIX}", os.O_CREAT | os.O_EXCL)
        if fresh:
            self._disk.flush_folder(self._folder)
            self._blanks.extend(fresh)

    def _blank(self, path: str, flags: int) -> None:
        descriptor = self._disk.open(path, os.O_WRONLY | flags, 0o600)
        try:
            self._disk.write_all(descriptor, bytes(BLANK_BYTES), 0)
            self._disk.flush(descriptor)
        except Exception:
            if flags:
                self._disk.remove(path)
            raise
        finally:
            self._disk.close(descriptor)
