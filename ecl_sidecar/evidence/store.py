"""The evidence folder of a running gateway: journals on a call's path, the archive behind it."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import anyio
import anyio.to_thread

from ecl_sidecar.clock import Clock
from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.signing import Signer
from ecl_sidecar.errors import Problem
from ecl_sidecar.evidence.archive import Archive, Item
from ecl_sidecar.evidence.disk import Disk
from ecl_sidecar.evidence.journal import Journal, Journals
from ecl_sidecar.evidence.queries import Queries
from ecl_sidecar.evidence.recovery import Report, recover

RESERVE_BYTES = 4 << 20
"""Left free for the exchanges under way to end in, and for their archiving."""

_BATCH, _BATCH_SECONDS, _RETRY_SECONDS = 32, 0.2, 0.5
_BACKLOG, _BACKLOG_BYTES = 1024, 128 << 20
_INLINE_BYTES = 4 << 20

log = logging.getLogger(__name__)
T = TypeVar("T")


class Unavailable(Exception):
    """An entry could not be made durable (MG1-017)."""


class Store:
    """`lock` is the descriptor that `lock_folder` gave. Call `maintain` once, then run `keep`."""

    def __init__(
        self, lock: int, folder: Path, disk: Disk, archive: Archive, signer: Signer, clock: Clock
    ) -> None:
        self._lock, self._disk, self._archive, self._clock = lock, disk, archive, clock
        self.signer = signer
        self.journals = Journals(disk, folder)
        self.queries = Queries(archive.path)
        self.state = archive.state()
        self.recovery: Report | None = None
        self.trouble: str | None = None
        self._open = self._backlog_bytes = 0
        self._finished: list[tuple[Item, Journal | None]] = []
        self._writer = anyio.Lock(fast_acquire=True)
        self._has_work, self._batch_full = anyio.Event(), anyio.Event()

    def space(self) -> tuple[int, int]:
        return self._disk.space(self._lock)

    def begin(self) -> Journal:
        """Every journal begun is given to `finish`."""
        self._open += 1
        return self.journals.begin()

    async def flush(self, journal: Journal) -> None:
        try:
            if not journal.owns_file:
                self._check_room()
            # A thread costs about as much as the flush, and helps only if other calls can go on.
            if self._open == 1 and journal.unflushed_bytes() < _INLINE_BYTES:
                journal.flush()
            else:
                await anyio.to_thread.run_sync(journal.flush)
        except Exception as error:  # MG1-017: every error of the sink
            log.error("exchange %s: the journal failed: %s", journal.id, error)
            raise Unavailable(getattr(error, "strerror", None) or str(error)) from error

    def _check_room(self) -> None:
        if self.space()[0] < RESERVE_BYTES:
            raise Unavailable("its disk is full")
        if self.recovery is None or (self.trouble and self._behind()):
            raise Unavailable(f"the archive cannot be written: {self.trouble}")

    def _behind(self) -> bool:
        return len(self._finished) > _BACKLOG or self._backlog_bytes > _BACKLOG_BYTES

    async def catch_up(self) -> None:
        """Holds a new call back while the archive is far behind."""
        if self._behind() and not self.trouble:
            await self.maintain()

    def finish(self, journal: Journal, summary: Json) -> None:
        """The archive gets the lines from memory, whether or not the journal could take them."""
        self._open -= 1
        if journal.owns_file or not (self.trouble and self._behind()):
            self.queue(Item(summary, b"".join(journal.lines)), journal)
        else:
            log.error("exchange %s was refused, and there is no room to record it", journal.id)

    def queue(self, item: Item, journal: Journal | None = None) -> None:
        """Applies what the item sets at once, and archives it soon."""
        self._apply(item.summary)
        self._finished.append((item, journal))
        self._backlog_bytes += len(item.body)
        self._has_work.set()
        if len(self._finished) >= _BATCH:
            self._batch_full.set()

    async def record(self, item: Item) -> None:
        """Archives a control change, and only then applies what it sets."""
        await self.maintain()  # so that the chain has things in the order they happened
        await self.write(lambda archive: archive.add([item], self.signer, self._clock.wall()))
        self._apply(item.summary)

    async def write(self, change: Callable[[Archive], T]) -> T:
        """Runs something that writes the archive, off the event loop."""
        try:
            async with self._writer:
                return await anyio.to_thread.run_sync(change, self._archive)
        except Exception as error:
            fix = "Make room on the disk that holds the evidence, then try again."
            raise Problem(f"The archive cannot be written: {error}.", fix) from error

    def _apply(self, summary: Json) -> None:
        for name, value in summary.get("sets", {}).items():
            if value is None:
                self.state.pop(name, None)
            else:
                self.state[name] = value

    async def maintain(self) -> None:
        """Recovers if that is still to do, archives what has finished, and readies journals."""
        with anyio.CancelScope(shield=True):
            async with self._writer:
                try:
                    if self.recovery is None:
                        await self._recover()
                    await self._archive_finished()
                except Exception as error:
                    if self.trouble is None:
                        log.error("the archive cannot be written: %s", error)
                    self.trouble = str(error) or type(error).__name__
                    self._has_work.set()
                else:
                    if self.trouble:
                        log.warning("the archive can be written again")
                    self.trouble = None

    async def _recover(self) -> None:
        report = await anyio.to_thread.run_sync(
            recover, self.journals, self._archive, self.signer, self._clock
        )
        self.state = self._archive.state()
        for item, _ in self._finished:
            self._apply(item.summary)
        self.recovery = report
        for each in report.settled:
            log.warning("exchange %s was recovered as %s", each["id"], each["outcome"])
        for each in report.damaged:
            log.error("%s is damaged, and kept: %s", each["journal"], each["reason"])

    async def _archive_finished(self) -> None:
        batch = self._finished[:]
        if items := [item for item, _ in batch]:
            await anyio.to_thread.run_sync(
                self._archive.add, items, self.signer, self._clock.wall()
            )
            del self._finished[: len(batch)]
            self._backlog_bytes -= sum(len(item.body) for item in items)
        archived = [journal for _, journal in batch if journal]
        await anyio.to_thread.run_sync(self.journals.replenish, archived)

    async def close(self) -> None:
        await self.maintain()
        self._archive.close()

    async def keep(self) -> None:
        """Archives in batches until cancelled, and sleeps when there is nothing to do."""
        while True:
            await self._has_work.wait()
            if self.trouble:
                await anyio.sleep(_RETRY_SECONDS)
            else:
                with anyio.move_on_after(_BATCH_SECONDS):
                    await self._batch_full.wait()
            self._has_work, self._batch_full = anyio.Event(), anyio.Event()
            await self.maintain()
