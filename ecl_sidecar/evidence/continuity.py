"""Writing the archive only while it continues its checkpoint, and starting anew when it cannot."""

import contextlib
import os
import sqlite3
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from ecl_sidecar.ecl.canonical import verbatim
from ecl_sidecar.ecl.signing import Signer
from ecl_sidecar.ecl.timestamps import timestamp
from ecl_sidecar.errors import Problem
from ecl_sidecar.evidence.archive import Archive, Item
from ecl_sidecar.evidence.chain import NEW_CHAIN
from ecl_sidecar.evidence.checkpoint import Checkpoint, CheckpointFile
from ecl_sidecar.evidence.queries import Queries
from ecl_sidecar.evidence.salvage import PAGE
from ecl_sidecar.evidence.schema import FILE_NAME, is_damage
from ecl_sidecar.evidence.state import Changes, Halt, set_halt
from ecl_sidecar.evidence.summary import control_summary
from ecl_sidecar.files import flush_folder, make_folder

T = TypeVar("T")


class CheckedArchive:
    """The archive and its checkpoint. Its methods block, and one thread at a time may call them."""

    def __init__(
        self, lock: int, evidence: Path, outside: Path, open_archive: Callable[[Path], Archive]
    ) -> None:
        self._lock, self._evidence, self._open_archive = lock, evidence, open_archive
        self._path, self._file = evidence / FILE_NAME, CheckpointFile(outside)
        self.queries = Queries(self._path)
        self.loss: str | None = None
        """Why this chain cannot go on. Nothing is written meanwhile."""
        self.checkpoint_problem: str | None = None
        self._checkpoint: Checkpoint | None = None
        self._archive: Archive | None = None
        self._seen: object = None

    def run(self, change: Callable[[Archive], T]) -> T:
        """Checks the archive again if anyone else has touched it since the last run."""
        if self._stamp() != self._seen:
            self.close()
            self.queries.forget()
        elif self.loss:
            raise Problem(self.loss)
        try:
            result = change(self._archive or self._open())
            self._advance()
            return result
        except sqlite3.Error as error:
            if is_damage(error):
                self.loss = f"it is damaged ({error})"
            raise
        finally:
            self._seen = self._stamp()
            self.queries.only_salvage = bool(self.loss)

    def stored_state(self) -> Changes:
        """The archive's, or else what the checkpoint has of it."""
        with contextlib.suppress(Problem, OSError, sqlite3.Error):
            return dict(self.run(lambda archive: archive.state()))
        if not self.loss:  # its disk may be full or read-only
            with contextlib.suppress(Problem):
                return dict(self.queries.ends().state)
        return self._checkpoint.restrictions if self._checkpoint else {}

    def start_new_chain(self, by: str, signer: Signer, at: int) -> Path | None:
        """Returns where the old files went. If it is cut short, the loss still shows."""
        if self._folder_is_replaced():
            raise Problem("the evidence folder was replaced, so the gateway must be restarted")
        if not (why := self.loss or self.queries.check().describe()):
            raise Problem("it is whole, so no new chain is needed")
        self.close()
        if (old := self._checkpoint) is None:  # then nothing says whether calls were halted
            halt = Halt(by, timestamp(at), "The state of the earlier chain is not known.")
            self._file.write(old := Checkpoint(1, 0, "", set_halt(halt)))
        kept = self._move_aside(at)
        summary = control_summary(NEW_CHAIN, f"{by} gave up the earlier archive: {why}.", at)
        summary.by, summary.sets = by, old.restrictions
        head = f"{old.length}:{old.link}" if old.link else None
        body = verbatim({"why": why, "earlier_head": head, "kept_in": kept and str(kept)})
        with contextlib.closing(self._open_archive(self._evidence)) as archive:
            archive.add([Item(summary, body)], signer, at)
            self._file.write(archive.checkpoint() or old)
        self._seen = self.loss = None
        return kept

    def close(self) -> None:
        if self._archive:
            self._archive.close()
        self._archive = None

    def _stamp(self) -> object:
        def of(path: Path, *names: str) -> object:
            with contextlib.suppress(OSError):
                return [getattr(os.stat(path), name) for name in names]
            return None

        wal, checkpoint = Path(f"{self._path}-wal"), self._file.path
        changes = of(self._path, "st_ino", "st_size", "st_mtime_ns")
        return changes, of(wal, "st_ino"), of(checkpoint, "st_ino"), of(self._evidence, "st_ino")

    def _folder_is_replaced(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return not os.path.samestat(os.fstat(self._lock), self._evidence.stat())
        return True

    def _open(self) -> Archive:
        self.loss = self._find_loss()
        if self.loss:
            raise Problem(self.loss)
        self._archive = self._open_archive(self._evidence)
        return self._archive

    def _find_loss(self) -> str | None:
        if self._folder_is_replaced():
            return "the evidence folder was removed or replaced while the gateway ran"
        try:
            kept = self._checkpoint = self._file.read()
        except ValueError:
            return f"its checkpoint, {self._file.path}, is damaged or from a later release"
        if kept is None:  # a new gateway, or one from before there were checkpoints
            return None
        had = f", and its chain had reached entry {kept.length}" if kept.length else ""
        if not self._path.exists():
            return f"it is missing{had}"
        # SQLite would make a new archive in an emptied file, and delete its write-ahead log.
        if self._path.stat().st_size >= PAGE and self.queries.holds(kept.length, kept.link):
            return None
        return f"it was emptied, rolled back or replaced{had}"

    def _advance(self) -> None:
        """Failing at this must not make a commit look as if it had failed."""
        known = self._checkpoint
        if self._archive and (new := self._archive.checkpoint(known.length if known else 0)):
            try:
                self._file.write(new)
                self._checkpoint, self.checkpoint_problem = new, None
            except OSError as error:
                self.checkpoint_problem = f"{self._file.path}: {error.strerror}"

    def _move_aside(self, at: int) -> Path | None:
        if not (files := sorted(self._evidence.glob(f"{FILE_NAME}*"))):
            return None
        make_folder(earlier := self._evidence / "earlier", 0o700)
        kept = Path(tempfile.mkdtemp(dir=earlier, prefix=f"{timestamp(at)[:10]}-"))
        flush_folder(earlier)
        for path in files:
            path.rename(kept / path.name)
        flush_folder(kept)
        flush_folder(self._evidence)
        return kept
