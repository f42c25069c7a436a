"""Pruning: the bodies of old entries go, and their summaries and links stay."""

from pathlib import Path

from ecl_sidecar.ecl.canonical import Json, verbatim
from ecl_sidecar.evidence.archive import Archive, Item
from ecl_sidecar.evidence.chain import PRUNED
from ecl_sidecar.evidence.journal import SUFFIX
from ecl_sidecar.evidence.summary import QUARANTINED, RELEASED, control
from ecl_sidecar.files import flush_folder


def pruning(before: str, keep_days: int, state: dict[str, Json], at: int) -> Item:
    """The entry that must be in the chain before any body dated `before` that time may go."""
    sets: Json = {
        name: None
        for name, about in state.items()
        if name.startswith((QUARANTINED, RELEASED)) and about["at"] < before
    }
    sets[PRUNED] = {"before": max(before, pruned_before(state))}
    why = f"Content from before {before[:19]}Z was pruned, as `keep_days = {keep_days}` asks."
    body = verbatim({"before": before, "keep_days": keep_days})
    return Item(control(PRUNED, why, at, sets=sets), body)


def pruned_before(state: dict[str, Json]) -> str:
    return str(state.get(PRUNED, {}).get("before", ""))


def remove_settled(archive: Archive, settled: Path) -> None:
    """The copies that recovery kept of exchanges whose bodies have gone."""
    for path in settled.glob(f"*{SUFFIX}"):
        if archive.was_pruned(path.stem):
            path.unlink()
    flush_folder(settled)
