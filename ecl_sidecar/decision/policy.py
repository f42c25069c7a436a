"""The lock and trust policy in force, picked up anew whenever either file changes."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import anyio

from ecl_sidecar import linux
from ecl_sidecar.claim.launch import Launch
from ecl_sidecar.claim.lock import Lock, read_lock
from ecl_sidecar.claim.model import Claim, Limits
from ecl_sidecar.clock import Clock
from ecl_sidecar.decision.engine import DecisionPoint
from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.models.common import Digest
from ecl_sidecar.ecl.signing import Signer
from ecl_sidecar.ecl.timestamps import timestamp
from ecl_sidecar.ecl.trust import TrustPolicy
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Instance, files_stamp
from ecl_sidecar.keystore import keys

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Policy:
    """One immutable snapshot of the lock and the trust policy, with their decision point."""

    trust: TrustPolicy
    signer: Signer
    approver: Signer
    lock: Lock
    signed_lock: Json
    point: DecisionPoint
    problem: Problem | None
    """Why no lock verifies. `lock` is then one that maps nothing."""

    @cached_property
    def limits(self) -> Limits:
        return self.lock.claim.limits

    @cached_property
    def launches(self) -> list[Launch]:
        return self.lock.launches()


class Policies:
    """Holds the policy in force, and loads a new one when its files change."""

    def __init__(self, instance: Instance, clock: Clock) -> None:
        self._instance, self._clock = instance, clock
        self._stamp = files_stamp(instance)
        self._policy = self._load()
        self.on_change: Callable[[Policy], None] = lambda policy: None

    async def watch(self) -> None:
        """Adopts a change as it is made, so that idle clients hear of a review too."""
        try:
            events = linux.watch_folder(self._instance.layout.config)
        except OSError as error:
            log.warning("a review will be noticed only at the next request: %s", error)
            return
        with open(events, "rb", buffering=0) as changes:
            while True:
                await anyio.wait_readable(events)
                changes.read(1 << 16)
                self.current()

    @property
    def latest(self) -> Policy:
        """As `watch` or the last request found it, at no cost."""
        return self._policy

    def current(self) -> Policy:
        """Costs two `stat` calls, so every request asks."""
        if (stamp := files_stamp(self._instance)) != self._stamp:
            self._stamp = stamp
            checkers = self._policy.point.checkers  # their workers serve the next policy too
            self._policy.point.retire()
            try:
                self._policy = self._load()
            except Problem as problem:  # the old keys can still sign refusals
                self._policy = self._deny_all(problem)
            except OSError as error:
                self._stamp = ()
                self._policy = self._deny_all(Problem(f"{error.filename}: {error.strerror}."))
            self._policy.point.checkers.update(checkers)
            self.on_change(self._policy)
        return self._policy

    def _load(self) -> Policy:
        """Raises if the trust policy or a key cannot be read."""
        trust = keys.read_trust_policy(self._instance)
        roles = keys.GATEWAY, keys.APPROVAL, keys.DECISION
        self._keys = trust, [keys.signer(self._instance, trust, role) for role in roles]
        try:
            return self._snapshot(*read_lock(self._instance, trust, self._clock.wall()), None)
        except Problem as problem:
            return self._deny_all(problem)

    def _deny_all(self, problem: Problem) -> Policy:
        log.error("no call can be made: %s", problem)
        urn, now = self._instance.urn, timestamp(self._clock.wall())
        empty = Lock(instance=urn, version=1, reviewed_at=now, reviewed_by="", claim=Claim())
        return self._snapshot(empty, {}, problem)

    def _snapshot(self, lock: Lock, signed: Json, problem: Problem | None) -> Policy:
        trust, (signer, approver, decider) = self._keys
        point = DecisionPoint(lock, Digest.of_json(signed), trust, decider, self._clock)
        return Policy(trust, signer, approver, lock, signed, point, problem)
