"""The background task that applies `evidence.keep_days` while the launcher serves."""

import logging

import anyio

from ecl_sidecar.ecl.timestamps import SECOND, timestamp
from ecl_sidecar.errors import Problem
from ecl_sidecar.evidence.retention import pruning, remove_settled
from ecl_sidecar.evidence.store import READER_SECONDS, Store
from ecl_sidecar.gateway.context import Gateway

_DAY = 86_400 * SECOND
_PAUSE_SECONDS = 3600

log = logging.getLogger(__name__)


async def prune_forever(gateway: Gateway) -> None:
    """Prunes once an hour, and whenever the lock changes, until cancelled."""
    while True:
        days = gateway.policies.current().lock.claim.evidence.keep_days
        changed = gateway.policy_changed
        try:
            done = days is None or await _prune(gateway.store, days, gateway.clock.wall())
        except Problem as problem:
            log.error("nothing could be pruned: %s", problem.cause)
            done = False
        with anyio.move_on_after(_PAUSE_SECONDS if done else READER_SECONDS):
            await changed.wait()


async def _prune(store: Store, days: int, now: int) -> bool:
    """False if it must wait for a reader. A run that was cut short is finished by the next."""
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
