"""What is kept outside the evidence folder: how far the chain has come, and a halt that waits."""

import contextlib
import os
import pwd
from pathlib import Path
from typing import Literal

import msgspec

from ecl_sidecar.clock import Clock
from ecl_sidecar.ecl.timestamps import timestamp
from ecl_sidecar.evidence.state import Changes, Halt
from ecl_sidecar.files import flush_folder, replace_file

_SECTOR = 512


class Checkpoint(msgspec.Struct, frozen=True):
    """A head that the archive has durably reached, and the halt and unknown outcomes there."""

    format: Literal[1]
    length: int
    link: str
    restrictions: Changes


class CheckpointFile:
    """It is written after the archive's commit, so a crash can only leave it behind the archive."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "chain.json"

    def read(self) -> Checkpoint | None:
        """Raises ValueError if it is damaged."""
        try:
            return msgspec.json.decode(self.path.read_bytes(), type=Checkpoint)
        except FileNotFoundError:
            return None

    def write(self, checkpoint: Checkpoint) -> None:
        """A new head alone changes one sector, unflushed, so that no call's flush waits for it."""
        new = msgspec.json.encode(checkpoint)
        with contextlib.suppress(FileNotFoundError), open(self.path, "r+b", buffering=0) as file:
            old, start = file.readall(), new.index(b'"restrictions"')
            if old[start:] == new[start:] and old[:start].startswith(b'{"format":1,"length":'):
                os.pwrite(file.fileno(), new[:_SECTOR], 0)
                return
        replace_file(self.path, new, 0o600)


class _Request(msgspec.Struct):
    format: Literal[1] = 1
    by: str = ""
    reason: str = ""


class HaltFile:
    """A halt that no launcher recorded when it was given. While the file exists, no call leaves."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, str(folder / "halt.json")

    def leave(self, by: str, reason: str) -> None:
        """An empty file halts too, so it holds at once and on a full disk."""
        with contextlib.suppress(FileExistsError), open(self._path, "xb", buffering=0) as file:
            os.fchmod(file.fileno(), 0o644)
            with contextlib.suppress(OSError, UnicodeEncodeError):
                file.write(msgspec.json.encode(_Request(1, by, reason)))
            os.fsync(file.fileno())
        flush_folder(self._folder)

    def read(self, clock: Clock) -> Halt | None:
        """Costs one `access` call if there is none. Only root may name another person."""
        if not os.access(self._path, os.F_OK):
            return None
        by, reason = "an operator", ""
        with contextlib.suppress(OSError, KeyError, ValueError):
            by = pwd.getpwuid(owner := os.stat(self._path).st_uid).pw_name
            request = msgspec.json.decode(Path(self._path).read_bytes(), type=_Request)
            by, reason = by if owner else request.by[:64], request.reason
        return Halt(by, timestamp(clock.wall()), reason[:400])

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path)
            flush_folder(self._folder)
