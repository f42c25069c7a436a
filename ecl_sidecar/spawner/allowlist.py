"""The servers that the spawner may start: those in a lock whose signature it has checked itself.

A short-lived child does the checking, so the process that stays holds neither the libraries for it
nor the lock's tool definitions. Its answer is kept only while a new check could not differ.
"""

import os
from bisect import bisect

import msgspec

from ecl_sidecar.claim.launch import Launch
from ecl_sidecar.clock import Clock
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Instance, files_stamp


class _Verified(msgspec.Struct, tag=True):
    launches: dict[str, Launch]
    """By fingerprint."""
    at: int
    turns: list[int]
    """The instants at which a key becomes valid, expires or is revoked."""

    def holds(self, now: int) -> bool:
        return bisect(self.turns, now) == bisect(self.turns, self.at)


class _Refused(msgspec.Struct, tag=True):
    cause: str
    fix: str


class Reviewed:
    def __init__(self, instance: Instance, clock: Clock) -> None:
        self._instance, self._clock = instance, clock
        self._verified: _Verified | None = None
        self._stamp: object = None

    def find(self, fingerprint: str) -> Launch:
        stamp, now = files_stamp(self._instance), self._clock.wall()
        if not (self._verified and stamp == self._stamp and self._verified.holds(now)):
            self._verified, self._stamp = _verify_in_child(self._instance, now), stamp
        if fingerprint not in self._verified.launches:
            raise Problem("A review has just changed this server.", "Make the call again.")
        return self._verified.launches[fingerprint]


def _verify_in_child(instance: Instance, now: int) -> _Verified:
    """The spawner's handler of SIGCHLD reaps the child."""
    readable, writable = os.pipe()
    with open(readable, "rb") as theirs, open(writable, "wb") as ours:
        if os.fork() == 0:
            try:
                ours.write(msgspec.json.encode(_verify(instance, now)))
                ours.flush()
            finally:
                os._exit(0)
        ours.close()
        said = theirs.read()
    try:
        outcome: _Verified | _Refused = msgspec.json.decode(said, type=_Verified | _Refused)
    except msgspec.DecodeError:
        raise Problem("The spawner could not check the lock.", "Try again.") from None
    if isinstance(outcome, _Refused):
        raise Problem(outcome.cause, outcome.fix)
    return outcome


def _verify(instance: Instance, now: int) -> _Verified | _Refused:
    from ecl_sidecar.claim.lock import read_lock
    from ecl_sidecar.keystore.keys import read_trust_policy

    try:
        trust = read_trust_policy(instance)
        lock, _ = read_lock(instance, trust, now)
    except Problem as problem:
        return _Refused(problem.cause, problem.fix)
    except OSError as error:
        return _Refused(f"The spawner could not check the lock: {error}.", "Restore that file.")
    turns = {
        instant
        for key in trust.keys.values()
        for instant in (key.valid_from, key.valid_until, key.revoked_at)
        if instant is not None
    }
    return _Verified({each.fingerprint(): each for each in lock.launches()}, now, sorted(turns))
