"""The background task that applies `evidence.keep_days` while the launcher serves."""

import logging

import anyio
import anyio.to_thread

from ecl_sidecar.decision.policy import Policy
from ecl_sidecar.ecl.builders import event_record
from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.models.common import SHA256, Digest, Resource, Workflow
from ecl_sidecar.ecl.models.ebmp import Lifecycle
from ecl_sidecar.ecl.timestamps import SECOND, timestamp
from ecl_sidecar.errors import Problem
from ecl_sidecar.evidence.journal import new_id
from ecl_sidecar.evidence.retention import DAY, HOUR, ClockHistory, Reading, pruning, remove_settled
from ecl_sidecar.evidence.store import READER_SECONDS, Store
from ecl_sidecar.gateway.context import Gateway
from ecl_sidecar.telemetry.cursor import read_cursor

_PAUSE_SECONDS = HOUR // SECOND + 1

log = logging.getLogger(__name__)


async def prune_forever(gateway: Gateway) -> None:
    """Prunes once an hour, and whenever the lock changes, until cancelled."""
    while True:
        policy, changed = gateway.policies.current(), gateway.policy_changed
        try:
            done = await prune(gateway.store, policy, gateway.clock.wall())
        except (Problem, OSError) as problem:
            if policy.lock.claim.evidence.keep_days is not None:
                log.error("nothing could be pruned: %s", problem)
            done = False
        with anyio.move_on_after(_PAUSE_SECONDS if done else READER_SECONDS):
            await changed.wait()


async def prune(store: Store, policy: Policy, now: int) -> bool:
    """False if it must wait for a reader. A run that was cut short is finished by the next."""
    await store.maintain()
    last = await store.write(lambda archive: archive.checkpoint())
    history = ClockHistory.read(history_file := store.outside / "clock.json")
    reading = Reading(now, last.length + 1 if last else 1)
    await anyio.to_thread.run_sync(history.note, reading, history_file)
    if (days := policy.lock.claim.evidence.keep_days) is None or last is None:
        return True
    cutoff = max(0, min(now, history.earliest()) - days * DAY)
    before = timestamp(cutoff)
    # An entry is no older than one before it in the chain, whatever the clock said at the time.
    below = await store.write(lambda archive: archive.first_dated(before, timestamp(now)))
    below = min([below, *(jump.position for jump in history.jumps if jump.wall >= cutoff)])
    if policy.lock.claim.telemetry:  # the archive is its queue
        below = min(
            below, 1 + (await anyio.to_thread.run_sync(read_cursor, store.queries)).position
        )
    if await store.write(lambda archive: archive.has_prunable(before, below)):
        spared = await store.write(lambda archive: archive.spared(before, below))
        if store.has_reader():
            return False
        event = _lifecycle_event(policy, last.link, now)
        await store.record(pruning(before, days, store.state, now, spared, event))
        if store.has_reader():  # it took the head just before that entry
            return False
        while await store.write(lambda archive: archive.drop_bodies(before, below)):
            pass
    if not store.state.pruned_before:
        return True
    await store.write(lambda archive: remove_settled(archive, store.journals.settled))
    return await store.write(lambda archive: archive.truncate_wal())


def _lifecycle_event(policy: Policy, link: str, at: int) -> Json:
    """EBMP2-038, 039. The lock is the lifecycle policy, and the chain's link the prior digest."""
    archive = f"{policy.lock.instance}:archive"
    name = f"{archive}:pruning:{new_id()}"
    body = Lifecycle(Resource(uri=archive), "destroy", policy.point.policy, Digest(SHA256, link))
    workflow = Workflow(name, name, attempt=1, sequence=1, causal_predecessors=[])
    signed = event_record(policy.signer, name, workflow, "lifecycle_transition", body, at, [])
    return signed.envelope()
