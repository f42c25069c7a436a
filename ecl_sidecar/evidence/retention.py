"""Pruning: the bodies of old entries go, and their summaries and links stay."""

import contextlib
from collections.abc import Container
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from ecl_sidecar.ecl.canonical import Json, verbatim
from ecl_sidecar.ecl.timestamps import SECOND
from ecl_sidecar.evidence.archive import Archive, Item
from ecl_sidecar.evidence.chain import PRUNED
from ecl_sidecar.evidence.journal import SUFFIX
from ecl_sidecar.evidence.state import ControlState, prune
from ecl_sidecar.evidence.summary import control_summary
from ecl_sidecar.files import flush_folder, replace_file

HOUR = 3600 * SECOND
DAY = 24 * HOUR
_READINGS, _MOST_JUMPS = 25, 1000


class Reading(NamedTuple):
    """A time that the clock showed, and the first position that may have been entered after it."""

    wall: int
    position: int


class ClockHistory(msgspec.Struct):
    """The clock's last hourly readings, so that no pruning rests on a single one."""

    format: Literal[1] = 1
    readings: list[Reading] = []
    jumps: list[Reading] = []
    """The time after each leap forward, with the first entry that a slow clock may have dated."""

    @classmethod
    def read(cls, path: Path) -> "ClockHistory":
        """Losing the file only puts pruning off."""
        with contextlib.suppress(FileNotFoundError, ValueError):
            return msgspec.json.decode(path.read_bytes(), type=cls)
        return cls()

    def note(self, now: Reading, path: Path) -> None:
        """Keeps the reading unless it is within an hour of the last."""
        step = now.wall - self.readings[-1].wall if self.readings else HOUR
        if abs(step) < HOUR:
            return
        if step > DAY:
            self.jumps.append(Reading(now.wall, self.readings[0].position))
        self.readings = [*self.readings, now][-_READINGS:]
        latest = max(self.readings).wall  # a leap past this was itself the wrong reading
        self.jumps = [each for each in self.jumps if each.wall <= latest][-_MOST_JUMPS:]
        replace_file(path, msgspec.json.encode(self), 0o600)

    def earliest(self) -> int:
        """A time that has passed by every one of a full day's readings."""
        return min(self.readings).wall if len(self.readings) == _READINGS else 0


def pruning(
    before: str,
    keep_days: int,
    state: ControlState,
    at: int,
    spared: Container[str] = (),
    event: Json | None = None,
) -> Item:
    """The entry that must be in the chain before any body dated `before` that time may go."""
    why = f"Content from before {before[:19]}Z was pruned, as `keep_days = {keep_days}` asks."
    summary = control_summary(PRUNED, why, at)
    summary.sets = prune(state, before, spared)
    return Item(summary, verbatim({"before": before, "keep_days": keep_days, "event": event}))


def remove_settled(archive: Archive, settled: Path) -> None:
    """Removes the copies that recovery kept of exchanges whose bodies have gone."""
    for path in settled.glob(f"*{SUFFIX}"):
        if archive.was_pruned(path.stem):
            path.unlink()
    flush_folder(settled)
