"""The lock and trust policy in force, picked up anew whenever either file changes."""

import logging
from collections.abc import Callable

import anyio

from ecl_sidecar import linux
from ecl_sidecar.claim.lock import Lock, read_lock
from ecl_sidecar.claim.model import Claim
from ecl_sidecar.clock import Clock
from ecl_sidecar.decision.engine import DecisionPoint
from ecl_sidecar.ecl.models.common import Digest
from ecl_sidecar.ecl.timestamps import timestamp
from ecl_sidecar.ecl.trust import TrustPolicy
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Instance, files_stamp
from ecl_sidecar.keystore import keys

log = logging.getLogger(__name__)


class Policy:
    """One snapshot of the lock and the trust policy, with the decision point for them.

    A lock that does not verify counts as one that maps nothing.
    """

    def __init__(self, instance: Instance, clock: Clock) -> None:
        self.trust: TrustPolicy = keys.read_trust_policy(instance)
        self.signer, self.approver, self._decider = (
            keys.signer(instance, self.trust, role)
            for role in (keys.GATEWAY, keys.APPROVAL, keys.DECISION)
        )
        self._instance, self._clock = instance, clock
        try:
            self._enforce(*read_lock(instance, self.trust, clock.wall()))
            self.problem: Problem | None = None
        except Problem as problem:
            self.deny_all(problem)

    def _enforce(self, lock: Lock, lock_digest: Digest) -> None:
        self.point = DecisionPoint(lock, lock_digest, self.trust, self._decider, self._clock)
        self.lock, self.limits = lock, lock.claim.limits

    def deny_all(self, problem: Problem) -> None:
        log.error("no call can be made: %s", problem)
        self.problem = problem
        now = timestamp(self._clock.wall())
        empty = Lock(
            instance=self._instance.urn, version=1, reviewed_at=now, reviewed_by="", claim=Claim()
        )
        self._enforce(empty, Digest.of(b""))


class Policies:
    """Holds the policy in force, and loads a new one when its files change."""

    def __init__(self, instance: Instance, clock: Clock) -> None:
        self._instance, self._clock = instance, clock
        self._stamp = files_stamp(instance)
        self._policy = Policy(instance, clock)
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
            checkers = self._policy.point.checkers  # a call may be waiting for one
            self._policy.point.retire()
            try:
                self._policy = Policy(self._instance, self._clock)
            except Problem as problem:  # the old keys can still sign refusals
                self._policy.deny_all(problem)
            except OSError as error:
                self._stamp = ()
                self._policy.deny_all(Problem(f"{error.filename}: {error.strerror}."))
            self._policy.point.checkers = checkers
            self.on_change(self._policy)
        return self._policy
