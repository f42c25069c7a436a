"""The state that outlives a restart: the halt, approvals, unknown outcomes and quarantine.

It changes only through entries of the chain, so that `verify` can replay it. An entry carries its
`Changes`, which the functions here build and `ControlState` applies.
"""

from collections.abc import Container, Iterable
from typing import TypeVar

import msgspec
from msgspec import Struct

from ecl_sidecar.ecl.canonical import Json

Changes = dict[str, Json | None]
"""The stored form: each name gets a value, or is removed if that is None."""

_HALT, _PRUNED = "halt", "pruned"
_APPROVED, _UNKNOWN = "standing:", "uncertain:"
_QUARANTINED, _RELEASED = "quarantined:", "released:"
_REMEMBERED = "remembered:"
RESTRICTIONS = _HALT, f"{_UNKNOWN}*"
"""Patterns of the names that hold calls back, and so must outlive a lost archive."""

T = TypeVar("T")


class Halt(Struct, frozen=True):
    by: str
    at: str
    reason: str


class TimedApproval(Struct, frozen=True):
    server: str
    tool: str
    until: str
    by: str
    reviewed_as: str


class RememberedAnswer(TimedApproval, frozen=True):
    """An approval of one value that a bound of the tool does not cover."""

    id: str
    bound: str
    argument: str
    value: str
    request: str
    """The exchange whose approval it was given with."""


class UnknownOutcome(Struct, frozen=True):
    """A call that was sent and never answered, which a person should look into."""

    id: str
    at: str
    server: str | None
    method: str | None
    tool: str | None


class QuarantinedResult(Struct, frozen=True):
    server: str
    tool: str
    id: str
    at: str
    digest: str
    bytes: int


class ControlState:
    """The typed view of the stored state. Only the evidence store calls `apply`."""

    def __init__(self) -> None:
        self.halt: Halt | None = None
        self.timed_approvals: dict[str, TimedApproval] = {}  # by mapping id
        self.remembered: dict[str, RememberedAnswer] = {}  # by id
        self.unknown_outcomes: dict[str, UnknownOutcome] = {}  # by the call's fingerprint
        self.quarantined: dict[str, QuarantinedResult] = {}  # by exchange id
        self.released: dict[str, QuarantinedResult] = {}  # by exchange id
        self.pruned_before = ""

    def apply(self, changes: Changes) -> None:
        """Raises ValueError for a malformed restriction. A malformed permission grants nothing."""
        for name, value in changes.items():
            kind, colon, key = name.partition(":")
            kind += colon
            if name == _HALT:
                self.halt = None if value is None else msgspec.convert(value, Halt)
            elif name == _PRUNED:
                self.pruned_before = str((value or {}).get("before", ""))
            elif kind == _UNKNOWN and value is not None:
                self.unknown_outcomes[key] = msgspec.convert(value, UnknownOutcome)
            elif kind == _UNKNOWN:
                self.unknown_outcomes.pop(key, None)
            elif kind == _APPROVED:
                _put(self.timed_approvals, key, value, TimedApproval)
            elif kind == _REMEMBERED:
                _put(self.remembered, key, value, RememberedAnswer)
            elif kind == _QUARANTINED:
                _put(self.quarantined, key, value, QuarantinedResult)
            elif kind == _RELEASED:
                _put(self.released, key, value, QuarantinedResult)


def _put(table: dict[str, T], key: str, value: Json | None, kind: type[T]) -> None:
    try:
        table[key] = msgspec.convert(value, kind)
    except msgspec.ValidationError:  # None, which removes it, or malformed
        table.pop(key, None)


def set_halt(halt: Halt | None) -> Changes:
    return {_HALT: msgspec.to_builtins(halt)}


def set_timed_approval(mapping_id: str, approval: TimedApproval | None) -> Changes:
    return {_APPROVED + mapping_id: msgspec.to_builtins(approval)}


def set_remembered(
    kept: Iterable[RememberedAnswer], dropped: Iterable[RememberedAnswer]
) -> Changes:
    changes: Changes = {_REMEMBERED + each.id: None for each in dropped}
    return changes | {_REMEMBERED + each.id: msgspec.to_builtins(each) for each in kept}


def set_unknown_outcome(fingerprint: str, outcome: UnknownOutcome | None) -> Changes:
    return {_UNKNOWN + fingerprint: msgspec.to_builtins(outcome)}


def start_quarantine(result: QuarantinedResult) -> Changes:
    return {_QUARANTINED + result.id: msgspec.to_builtins(result)}


def end_quarantine(result: QuarantinedResult, *, release: bool) -> Changes:
    released = msgspec.to_builtins(result) if release else None
    return {_QUARANTINED + result.id: None, _RELEASED + result.id: released}


def starts_quarantine(changes: Changes, exchange_id: str) -> bool:
    return _QUARANTINED + exchange_id in changes


def prune(state: ControlState, before: str, spared: Container[str]) -> Changes:
    """Records how far pruning has reached, and forgets the results whose content it removes."""
    changes: Changes = {
        kind + result.id: None
        for kind, results in ((_QUARANTINED, state.quarantined), (_RELEASED, state.released))
        for result in results.values()
        if result.at < before and result.id not in spared
    }
    return changes | {_PRUNED: {"before": max(before, state.pruned_before)}}


def pruned_before(stored: dict[str, Json]) -> str:
    """For a verifier, which compares the stored form as it is."""
    return str(stored.get(_PRUNED, {}).get("before", ""))
