"""Applying `evidence.keep_days` while the launcher serves."""

import logging

import anyio

from ecl_sidecar.clock import Clock
from ecl_sidecar.decision.policy import Policies
from ecl_sidecar.ecl.timestamps import SECOND, timestamp
from ecl_sidecar.errors import Problem
from ecl_sidecar.evidence.retention import pruning, remove_settled
from ecl_sidecar.evidence.store import READER_SECONDS, Store

_DAY = 86_400 * SECOND
_PAUSE_SECONDS = 3600

log = logging.getLogger(__name__)


class Pruner:
    """The background task that removes old content from the archive."""

    def __init__(self, policies: Policies, store: Store, clock: Clock) -> None:
        self._policies, self._store, self._clock = policies, store, clock
        self._changed = anyio.Event()

    def look_again(self) -> None:
        self._changed.set()

    async def prune_forever(self) -> None:
        """Looks once an hour, and whenever the lock changes, until cancelled."""
        while True:
            days = self._policies.current().lock.claim.evidence.keep_days
            self._changed = anyio.Event()
            try:
                done = days is None or await self.prune(days)
            except Problem as problem:
                log.error("nothing could be pruned: %s", problem.cause)
                done = False
            with anyio.move_on_after(_PAUSE_SECONDS if done else READER_SECONDS):
                await self._changed.wait()

    async def prune(self, days: int) -> bool:
        """False if it must wait for a reader. A run that was cut short is finished by the next."""
        store, now = self._store, self._clock.wall()
        before = timestamp(max(0, now - days * _DAY))
        await store.maintain()
        oldest = await store.write(lambda archive: archive.oldest_prunable())
        if oldest is not None and oldest < before:
            if store.has_reader():
                return False
            await store.record(pruning(before, days, store.state, now))
            if store.has_reader():  # it took the head just before that entry
                return False
            while await store.write(lambda archive: archive.drop_bodies(before)):
                pass
        if not store.state.pruned_before:
            return True
        await store.write(lambda archive: remove_settled(archive, store.journals.settled))
        return await store.write(lambda archive: archive.truncate_wal())
