"""The background task that applies `evidence.keep_days` while the launcher serves."""

import logging

import anyio
import anyio.to_thread

from ecl_sidecar.ecl.timestamps import SECOND, timestamp
from ecl_sidecar.errors import Problem
from ecl_sidecar.evidence.retention import DAY, HOUR, ClockHistory, Reading, pruning, remove_settled
from ecl_sidecar.evidence.store import READER_SECONDS, Store
from ecl_sidecar.gateway.context import Gateway

_PAUSE_SECONDS = HOUR // SECOND + 1

log = logging.getLogger(__name__)


async def prune_forever(gateway: Gateway) -> None:
    """Prunes once an hour, and whenever the lock changes, until cancelled."""
    while True:
        days = gateway.policies.current().lock.claim.evidence.keep_days
        changed = gateway.policy_changed
        try:
            done = await prune(gateway.store, days, gateway.clock.wall())
        except (Problem, OSError) as problem:
            if days is not None:
                log.error("nothing could be pruned: %s", problem)
            done = False
        with anyio.move_on_after(_PAUSE_SECONDS if done else READER_SECONDS):
            await changed.wait()


async def prune(store: Store, days: int | None, now: int) -> bool:
    """False if it must wait for a reader. A run that was cut short is finished by the next."""
    await store.maintain()
    last = await store.write(lambda archive: archive.checkpoint())
    history = ClockHistory.read(history_file := store.outside / "clock.json")
    reading = Reading(now, last.length + 1 if last else 1)
    await anyio.to_thread.run_sync(history.note, reading, history_file)
    if days is None:
        return True
    cutoff = max(0, min(now, history.earliest()) - days * DAY)
    before = timestamp(cutoff)
    # An entry is no older than one before it in the chain, whatever the clock said at the time.
    below = await store.write(lambda archive: archive.first_dated(before, timestamp(now)))
    below = min([below, *(jump.position for jump in history.jumps if jump.wall >= cutoff)])
    if await store.write(lambda archive: archive.has_prunable(before, below)):
        spared = await store.write(lambda archive: archive.spared(before, below))
        if store.has_reader():
            return False
        await store.record(pruning(before, days, store.state, now, spared))
        if store.has_reader():  # it took the head just before that entry
            return False
        while await store.write(lambda archive: archive.drop_bodies(before, below)):
            pass
    if not store.state.pruned_before:
        return True
    await store.write(lambda archive: remove_settled(archive, store.journals.settled))
    return await store.write(lambda archive: archive.truncate_wal())
