"""The servers that the spawner may start: those in a lock whose signature it has checked itself.

A short-lived child does the checking, without root, so the spawner holds neither the libraries for
it nor the lock's tool definitions. The result is cached until a file or a key's validity changes.
"""

import importlib
from bisect import bisect

import msgspec

from ecl_sidecar.claim.launch import Launch
from ecl_sidecar.clock import Clock
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Instance, files_stamp
from ecl_sidecar.process import call_in_child, switch_account


class _Verified(msgspec.Struct):
    launches: dict[str, Launch]
    """By fingerprint."""
    at: int
    key_changes: list[int]
    """The instants at which a key becomes valid, expires or is revoked."""

    def is_current(self, now: int) -> bool:
        return bisect(self.key_changes, now) == bisect(self.key_changes, self.at)


class Allowlist:
    """The reviewed servers, looked up by the fingerprint of their launch settings."""

    def __init__(self, instance: Instance, clock: Clock) -> None:
        self._instance, self._clock = instance, clock
        self._verified: _Verified | None = None
        self._stamp: object = None

    def find(self, fingerprint: str) -> Launch:
        stamp, now = files_stamp(self._instance), self._clock.wall()
        if not (self._verified and stamp == self._stamp and self._verified.is_current(now)):
            self._verified = call_in_child(lambda: _verify(self._instance, now), _Verified)
            self._stamp = stamp
        if fingerprint not in self._verified.launches:
            raise Problem("A review has just changed this server.", "Make the call again.")
        return self._verified.launches[fingerprint]


def _verify(instance: Instance, now: int) -> _Verified:
    if not instance.same_account:  # the launcher cannot trace this process, which is not dumpable
        switch_account(instance.gateway, lambda: importlib.import_module("ecl_sidecar.claim.lock"))
    from ecl_sidecar.claim.lock import read_lock
    from ecl_sidecar.keystore.keys import read_trust_policy

    try:
        trust = read_trust_policy(instance)
        lock, _ = read_lock(instance, trust, now)
    except OSError as error:
        cause = f"The spawner could not check the lock: {error}."
        raise Problem(cause, "Restore that file.") from None
    key_changes = {
        instant
        for key in trust.keys.values()
        for instant in (key.valid_from, key.valid_until, key.revoked_at)
        if instant is not None
    }
    launches = {each.fingerprint(): each for each in lock.launches()}
    return _Verified(launches, now, sorted(key_changes))
