"""Pruning: the bodies of old entries go, and their summaries and links stay."""

from pathlib import Path

from ecl_sidecar.ecl.canonical import verbatim
from ecl_sidecar.evidence.archive import Archive, Item
from ecl_sidecar.evidence.chain import PRUNED
from ecl_sidecar.evidence.journal import SUFFIX
from ecl_sidecar.evidence.state import ControlState, prune
from ecl_sidecar.evidence.state import pruned_before as pruned_before
from ecl_sidecar.evidence.summary import control_summary
from ecl_sidecar.files import flush_folder


def pruning(before: str, keep_days: int, state: ControlState, at: int) -> Item:
    """The entry that must be in the chain before any body dated `before` that time may go."""
    why = f"Content from before {before[:19]}Z was pruned, as `keep_days = {keep_days}` asks."
    summary = control_summary(PRUNED, why, at)
    summary.sets = prune(state, before)
    return Item(summary, verbatim({"before": before, "keep_days": keep_days}))


def remove_settled(archive: Archive, settled: Path) -> None:
    """Removes the copies that recovery kept of exchanges whose bodies have gone."""
    for path in settled.glob(f"*{SUFFIX}"):
        if archive.was_pruned(path.stem):
            path.unlink()
    flush_folder(settled)
