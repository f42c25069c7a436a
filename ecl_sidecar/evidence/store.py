"""The evidence folder of a running gateway: journals on a call's path, the archive behind it."""

import contextlib
import logging
import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import anyio
import anyio.to_thread
import msgspec

from ecl_sidecar.clock import Clock
from ecl_sidecar.ecl.signing import Signer
from ecl_sidecar.ecl.timestamps import SECOND
from ecl_sidecar.errors import Problem
from ecl_sidecar.evidence.archive import Archive, Item
from ecl_sidecar.evidence.ballast import Ballast
from ecl_sidecar.evidence.checkpoint import HaltFile
from ecl_sidecar.evidence.continuity import CheckedArchive
from ecl_sidecar.evidence.disk import Disk
from ecl_sidecar.evidence.journal import Journal, Journals
from ecl_sidecar.evidence.recovery import RecoveryReport, recover
from ecl_sidecar.evidence.state import Changes, ControlState, Halt, set_halt
from ecl_sidecar.evidence.summary import Summary, control_summary
from ecl_sidecar.paths import CHECKPOINT_FOLDER

RESERVE_BYTES = 4 << 20
"""Left free for the exchanges under way to end in, and for their archiving."""

_BATCH, _BATCH_SECONDS, _RETRY_SECONDS = 64, 0.2, 0.5
BLANKS = 3 * _BATCH
"""Enough for the calls that come while a batch is being archived."""
_BACKLOG, _BACKLOG_BYTES = 1024, 128 << 20
_INLINE_BYTES = 4 << 20
READER_SECONDS = 60

log = logging.getLogger(__name__)
T = TypeVar("T")


class Unavailable(Exception):
    """An entry could not be made durable (MG1-017)."""


def _unavailable(journal: Journal, error: Exception) -> Unavailable:
    """MG1-017: every error of the sink becomes this one."""
    log.error("exchange %s: the journal failed: %s", journal.id, error)
    return Unavailable(getattr(error, "strerror", None) or str(error))


class Store:
    """The one owner of the evidence folder, and of the control state that it records.

    `lock` is the descriptor that `lock_folder` gave. Call
    `maintain` once, then run `archive_forever`.
    """

    def __init__(
        self,
        lock: int,
        folder: Path,
        disk: Disk,
        open_archive: Callable[[Path], Archive],
        signer: Signer,
        clock: Clock,
        blanks: int,
    ) -> None:
        self._lock, self._disk, self._clock = lock, disk, clock
        self.outside = outside = folder.with_name(CHECKPOINT_FOLDER)
        self.archive = CheckedArchive(lock, folder, outside, open_archive)
        self.halt_file = HaltFile(outside)
        self.signer = signer
        self.journals = Journals(disk, folder, blanks)
        self.queries = self.archive.queries
        self.recovery: RecoveryReport | None = None
        self._ballast: Ballast | None = None
        self.problem: str | None = None
        """Why the archive cannot be written."""
        self._open = self._backlog_bytes = self._read_until = 0
        self._finished: list[tuple[Item, Journal | None]] = []
        self._writer = anyio.Lock(fast_acquire=True)
        self._has_work, self._batch_full = anyio.Event(), anyio.Event()
        self._take_state(self.archive.stored_state())

    def space(self) -> tuple[int, int]:
        return self._disk.space(self._lock)

    def hold_space(self, ballast: Ballast) -> None:
        self._ballast = ballast
        ballast.refill(*self.space())

    def _make_room(self, size: int) -> None:
        """Gives up ballast until that much can be written with the reserve still free."""
        while self._ballast and self.space()[0] < RESERVE_BYTES + size and self._ballast.release():
            log.warning("the disk is full, so space that was held for the evidence is being used")

    def _disk_problem(self) -> str | None:
        if self._disk.is_read_only(self._lock):
            return "its disk is read-only"
        return "its disk is full" if self.space()[0] < RESERVE_BYTES else None

    def begin(self) -> Journal:
        """A journal for a new exchange, which must later be given to `finish`."""
        self._open += 1
        return self.journals.begin()

    def check_can_open(self, journal: Journal) -> None:
        """Raises `Unavailable` for what is known before a use is consumed (MG1-016)."""
        try:
            self._check_unopened(journal)
        except Exception as error:
            raise _unavailable(journal, error) from error

    def _check_unopened(self, journal: Journal) -> None:
        if not journal.owns_file:
            self._check_room()
            journal.check_unused()

    async def flush(self, journal: Journal) -> None:
        try:
            self._make_room(size := journal.unflushed_bytes())
            self._check_unopened(journal)
            if size >= _INLINE_BYTES or not journal.owns_file:
                await anyio.to_thread.run_sync(journal.flush)  # writing or creating it is slow too
            elif self._open > 1:
                await journal.flush_soon()
            else:  # with no other call to run meanwhile, blocking is quickest
                journal.flush()
        except Exception as error:
            raise _unavailable(journal, error) from error

    def _check_room(self) -> None:
        if self.archive.loss:
            raise Unavailable(
                "its archive is lost or damaged; `ecl-sidecar status` says what to do"
            )
        if self.space()[0] < RESERVE_BYTES:
            self._make_room(0)
            if self.space()[0] < RESERVE_BYTES:
                raise Unavailable("its disk is full")
        if self.recovery is None or (self.problem and self._is_backlogged()):
            raise Unavailable(self._disk_problem() or "its archive cannot be written")

    def _is_backlogged(self) -> bool:
        return len(self._finished) > _BACKLOG or self._backlog_bytes > _BACKLOG_BYTES

    async def wait_for_backlog(self) -> None:
        """Holds a new call back while the archive is far behind."""
        if self._is_backlogged() and not self.problem:
            await self.maintain()

    def finish(self, journal: Journal, summary: Summary) -> None:
        """Queues an exchange for the archive, from memory, even if its journal failed."""
        self._open -= 1
        if journal.owns_file or not (self.problem and self._is_backlogged()):
            self.queue(Item(summary, b"".join(journal.lines)), journal)
        else:
            log.error("exchange %s was refused, and there is no room to record it", journal.id)

    def queue(self, item: Item, journal: Journal | None = None) -> None:
        """Applies what the item sets at once, and archives it soon."""
        self.state.apply(item.summary.sets)
        self._finished.append((item, journal))
        self._backlog_bytes += len(item.body)
        self._has_work.set()
        if len(self._finished) >= _BATCH:
            self._batch_full.set()

    def halt(self, halt: Halt) -> None:
        """It takes hold before it is recorded. One that also came by the halt file counts once."""
        if (old := self.state.halt) is None or (old.by, old.reason) != (halt.by, halt.reason):
            why = f"{halt.by} halted all calls. {halt.reason}".strip()
            summary = control_summary("halted", why, self._clock.wall())
            summary.by, summary.sets = halt.by, set_halt(halt)
            self.queue(Item(summary, msgspec.json.encode(halt)))

    def is_halted(self) -> bool:
        """Also takes up a halt that was given while this process did not answer."""
        if self.state.halt is None and (halt := self.halt_file.read(self._clock)):
            self.halt(halt)
        return self.state.halt is not None

    async def record(self, item: Item) -> None:
        """Archives a control change, and only then applies what it sets."""
        await self.maintain()  # so that the chain has things in the order they happened
        await self.write(lambda archive: archive.add([item], self.signer, self._clock.wall()))
        for each in (item, *(later for later, _ in self._finished)):  # such as a halt meanwhile
            self.state.apply(each.summary.sets)

    async def write(self, change: Callable[[Archive], T]) -> T:
        """Runs something that writes the archive, off the event loop."""
        try:
            async with self._writer:
                self._make_room(0)
                return await anyio.to_thread.run_sync(self.archive.run, change)
        except Exception as error:
            fix = "Make room on the disk that holds the evidence, then try again."
            if self.archive.loss:
                fix = "`ecl-sidecar status` says what to do."
            raise Problem(f"The archive cannot be written: {error}.", fix) from error

    async def start_new_chain(self, by: str) -> Path | None:
        """Returns where the rest of the old archive is kept."""
        await self.maintain()
        async with self._writer:
            start, now = self.archive.start_new_chain, self._clock.wall()
            try:
                kept = await anyio.to_thread.run_sync(start, by, self.signer, now)
            except (Problem, OSError, sqlite3.Error) as error:
                raise Problem(f"The archive was not given up: {error}.") from None
            self._take_state(await anyio.to_thread.run_sync(self.archive.stored_state))
        return kept

    def _take_state(self, stored: Changes) -> None:
        state = ControlState()
        for changes in (stored, *(item.summary.sets for item, _ in self._finished)):
            state.apply(changes)
        self.state = state

    def unarchived(self) -> list[str]:
        """The ids of what waits for an archive that cannot be written. It blocks."""
        ids = {item.summary.id for item, _ in self._finished[:]}
        if self.recovery is None:
            ids |= self.journals.written()
        with contextlib.suppress(Problem):
            return self.queries.lacking(ids)
        return sorted(ids)

    def note_reader(self) -> None:
        """Holds pruning back, since a reader would miss a body pruned after the head it took."""
        self._read_until = self._clock.monotonic() + READER_SECONDS * SECOND

    def has_reader(self) -> bool:
        return self._clock.monotonic() < self._read_until

    async def maintain(self) -> None:
        """Recovers if that is still to do, archives what has finished, and readies journals."""
        self.is_halted()
        with anyio.CancelScope(shield=True):
            async with self._writer:
                try:
                    if self._ballast:
                        self._ballast.refill(*self.space())
                    self._make_room(2 * self._backlog_bytes)
                    if self.recovery is None:
                        await self._recover()
                    await self._archive_finished()
                except Exception as error:
                    problem = self.archive.loss or self._disk_problem() or str(error)
                    problem = problem.rstrip(".") or type(error).__name__
                    if self.problem is None:
                        log.error("the archive cannot be written: %s", problem)
                    self.problem = problem
                    self._has_work.set()
                else:
                    if self.problem:
                        log.warning("the archive can be written again")
                    self.problem = None

    async def _recover(self) -> None:
        def settle(archive: Archive) -> tuple[RecoveryReport, Changes]:
            return recover(self.journals, archive, self.signer, self._clock), dict(archive.state())

        report, stored = await anyio.to_thread.run_sync(self.archive.run, settle)
        self._take_state(stored)
        self.recovery = report
        for each in report.settled:
            log.warning("exchange %s was recovered as %s", each.id, each.outcome)
        for damaged in report.damaged:
            log.error("%s is damaged, and kept: %s", damaged.journal, damaged.reason)

    async def _archive_finished(self) -> None:
        batch = self._finished[:]
        items, now = [item for item, _ in batch], self._clock.wall()

        def add(archive: Archive) -> None:
            if items:
                archive.add(items, self.signer, now)

        await anyio.to_thread.run_sync(self.archive.run, add)
        del self._finished[: len(batch)]
        self._backlog_bytes -= sum(len(item.body) for item in items)
        archived = [journal for _, journal in batch if journal]
        await anyio.to_thread.run_sync(self.journals.replenish, archived)

    async def close(self) -> None:
        await self.maintain()
        self.archive.close()

    async def archive_forever(self) -> None:
        """Archives in batches until cancelled, and sleeps when there is nothing to do."""
        while True:
            await self._has_work.wait()
            if self.problem:
                await anyio.sleep(_RETRY_SECONDS)
            elif len(self._finished) < _BATCH:
                self._batch_full = anyio.Event()
                with anyio.move_on_after(_BATCH_SECONDS):
                    await self._batch_full.wait()
            self._has_work = anyio.Event()
            await self.maintain()
