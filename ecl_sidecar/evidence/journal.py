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

from ecl_sidecar.evidence.disk import Disk, give_way
from ecl_sidecar.text import visible

BLANK_BYTES = 32 << 10
"""A forwarded call with short arguments takes 19 KB."""
SUFFIX = ".journal"
_MOST_BLANKS = 512
_AT_ONCE = 16  # few, because a call's own flush may queue behind them
_ZEROS = bytes(BLANK_BYTES)


def new_id() -> str:
    return secrets.token_hex(12)


class Journal:
    """One exchange's lines and their file. Only one thread at a time may use it."""

    def __init__(self, disk: Disk, folder: str, exchange: str, *, blank: bool = False) -> None:
        self._disk, self._folder, self._blank = disk, folder, blank
        self.id = exchange
        self.path = f"{folder}/{exchange}{SUFFIX}"
        self.lines: list[bytes] = []
        self.size = 0
        """Of the lines that are durable."""
        self.owns_file = False
        self.torn = False
        self._durable = 0
        self._zero_tail = blank
        """All the rest of a blank's zeros still follow the lines."""

    def resume(self, lines: list[bytes]) -> None:
        """Takes up a journal that an earlier process left, with whatever followed these lines."""
        self.lines, self._durable, self.size = lines, len(lines), sum(map(len, lines))
        self.owns_file = self.torn = True

    def check_unused(self) -> None:
        """Raises if the exchange already has a journal."""
        with contextlib.suppress(FileNotFoundError):
            descriptor = self._disk.open(self.path, os.O_RDONLY)
            try:
                if self._disk.read(descriptor, 1, 0).strip(b"\0"):
                    raise FileExistsError(errno.EEXIST, "the exchange already has a journal")
                self.owns_file = self._blank
            finally:
                self._disk.close(descriptor)

    def unflushed_bytes(self) -> int:
        return sum(map(len, self.lines[self._durable :]))

    def bytes_to_blank(self) -> int:
        return self.size if self._zero_tail else BLANK_BYTES

    def retract(self) -> None:
        """Forgets the last line, if it never became durable."""
        if len(self.lines) > self._durable:
            self.lines.pop()

    def flush(self) -> None:
        """Makes every line durable. If it raises, the file holds only those that already were."""
        descriptor = self._open()
        try:
            for _ in self._writes(descriptor):
                self._disk.flush(descriptor)
        except Exception:
            self._cut_back(descriptor)
            raise
        finally:
            self._close(descriptor)

    async def flush_soon(self) -> None:
        """The same, letting other tasks run while the device works."""
        descriptor = self._open()
        try:
            for _ in self._writes(descriptor):
                await self._disk.flush_soon(descriptor)
        except Exception:
            self._cut_back(descriptor)
            raise
        finally:
            self._close(descriptor)

    def _cut_back(self, descriptor: int) -> None:
        self._zero_tail = False
        with contextlib.suppress(Exception):
            self._disk.truncate(descriptor, self.size)

    def _close(self, descriptor: int) -> None:
        """MG1-017: what is durable stays so, whatever closing the file reports."""
        try:
            self._disk.close(descriptor)
        except Exception:
            return

    def _writes(self, descriptor: int) -> Iterator[None]:
        """Writes the new lines, and yields wherever the file must be flushed."""
        if self.torn:
            self._zero_tail = False
            self._disk.truncate(descriptor, self.size)
            yield
        self.torn = True
        for line in self.lines[self._durable :]:
            self._disk.write_all(descriptor, line, self.size)
            yield
            self.size += len(line)
            self._durable += 1
        self.torn = False

    def _open(self) -> int:
        """Opens the file by name each time, so that a journal that has gone missing is noticed."""
        if not self.owns_file:
            self.check_unused()
        if not self.owns_file:  # only the opening entry may create it
            self._blank = self._zero_tail = False
            self._disk.close(self._disk.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600))
            self._disk.flush_folder(self._folder)
            self.owns_file = True
        return self._disk.open(self.path, os.O_WRONLY)


class Journals:
    """The folder of journals. `begin` may run beside the other methods, which block."""

    def __init__(self, disk: Disk, evidence: Path, fewest_blanks: int) -> None:
        self._disk, self._evidence, self._fewest_blanks = disk, evidence, fewest_blanks
        self.folder, self.settled = evidence / "journals", evidence / "settled"
        self._folder = str(self.folder)
        self._blanks: deque[str] = deque()
        self._spent: list[Journal] = []
        self._fresh: list[str] = []
        """Blanks whose names are not yet durable."""

    def begin(self) -> Journal:
        if self._blanks:
            return Journal(self._disk, self._folder, self._blanks.pop(), blank=True)
        return Journal(self._disk, self._folder, new_id())

    def leftovers(self) -> list[Journal]:
        """The files that earlier processes left. Only for use before the first `replenish`."""
        self._disk.make_folder(self.folder)
        self._disk.make_folder(self.settled)
        self._disk.flush_folder(self._evidence)  # whoever made them may have died before it could
        paths = sorted(self.folder.glob(f"*{SUFFIX}"))
        return [Journal(self._disk, self._folder, path.stem) for path in paths]

    def written(self) -> set[str]:
        """The ids of the files that are not blank. It changes nothing on the disk."""
        ids = set()
        for path in self.folder.glob(f"*{SUFFIX}"):
            with contextlib.suppress(FileNotFoundError):
                if path.read_bytes().strip(b"\0"):
                    ids.add(visible(path.stem))
        return ids

    def read(self, leftover: Journal) -> bytes:
        return self._disk.read_file(Path(leftover.path))

    def discard_blank(self, leftover: Journal) -> None:
        """Removes a blank that was left over, whose zeros or name may never have been flushed."""
        self._disk.remove(leftover.path)

    def keep_settled(self, journals: list[Journal]) -> None:
        """Moves journals aside, so that the next start need not read them. None is deleted."""
        for journal in journals:
            self._disk.rename(journal.path, self.settled / f"{journal.id}{SUFFIX}")
        if journals:
            self._disk.flush_folder(self.settled)
            self._disk.flush_folder(self.folder)

    def replenish(self, archived: list[Journal]) -> None:
        """Turns journals that the archive now holds into blanks, and makes more if few are left.

        After a failure, the next call goes on from the same place.
        """
        self._spent += [journal for journal in archived if journal.owns_file]
        while self._spent:
            self._recycle(self._spent[:_AT_ONCE])
            del self._spent[:_AT_ONCE]
        while (lacking := self._fewest_blanks - len(self._blanks) - len(self._fresh)) > 0:
            self._make_blanks(min(lacking, _AT_ONCE))
        if self._fresh:
            self._disk.flush_folder(self._folder)
            self._blanks.extend(self._fresh)
            self._fresh.clear()

    def _recycle(self, journals: list[Journal]) -> None:
        room = max(0, _MOST_BLANKS - len(self._blanks) - len(self._fresh))
        fit = [each for each in journals if not each.torn and each.size <= BLANK_BYTES][:room]
        for journal in fit:
            journal.torn = True  # a file that fails here is removed next time
        with contextlib.suppress(FileNotFoundError):
            self._fill(fit, 0)
            for journal in fit:
                self._disk.rename(journal.path, f"{self._folder}/{(name := new_id())}{SUFFIX}")
                journal.owns_file = False
                self._fresh.append(name)
                give_way()
        for journal in journals:
            if journal.owns_file:
                with contextlib.suppress(FileNotFoundError):
                    self._disk.remove(journal.path)

    def _make_blanks(self, count: int) -> None:
        blanks = [Journal(self._disk, self._folder, new_id()) for _ in range(count)]
        try:
            self._fill(blanks, os.O_CREAT | os.O_EXCL)
        except Exception:
            for blank in blanks:
                with contextlib.suppress(Exception):
                    self._disk.remove(blank.path)
            raise
        self._fresh += [blank.id for blank in blanks]

    def _fill(self, journals: list[Journal], flags: int) -> None:
        with contextlib.ExitStack() as opened:
            descriptors = []
            for journal in journals:
                descriptors.append(self._disk.open(journal.path, os.O_WRONLY | flags, 0o600))
                opened.callback(self._disk.close, descriptors[-1])
                self._disk.write_all(descriptors[-1], _ZEROS[: journal.bytes_to_blank()], 0)
                give_way()
            self._disk.flush_all(descriptors)
