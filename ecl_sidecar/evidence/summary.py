"""The line that the log keeps of an exchange or a control change: ids and outcomes, no bodies."""

from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.timestamps import timestamp
from ecl_sidecar.evidence.journal import new_id

UNCERTAIN = "uncertain:"
"""With a call's fingerprint, names an unknown outcome that a person should look at."""
QUARANTINED = "quarantined:"
"""With an exchange's id, names a result that the operator has not yet released or dismissed."""
RELEASED = "released:"
STANDING = "standing:"
"""With a mapping's id, names an approval of that tool for a time."""
HALT = "halt"

_REQUIRED = ("at", "server", "method", "outcome", "why")
_OPTIONAL = ("tool", "code", "ms", "by", "connection", "related", "read_back", "recovered")


def summary(exchange: str, note: Json) -> Json:
    """From the notes of an exchange's entries."""
    line = {"id": exchange, "kind": "call"} | {name: note[name] for name in _REQUIRED}
    line |= {name: note[name] for name in _OPTIONAL if name in note}
    sets = dict(note.get("sets", {}))
    if note.get("uncertain"):
        about = {name: line.get(name) for name in ("id", "at", "server", "method", "tool")}
        sets[UNCERTAIN + note["fingerprint"]] = about
    return line | {"sets": sets} if sets else line


def control(outcome: str, why: str, at: int, **more: object) -> Json:
    """`more` may give `by`, `server`, `tool`, `related`, `sets`, and an `id` that never repeats."""
    line = {"id": new_id(), "kind": "control", "at": timestamp(at), "outcome": outcome, "why": why}
    return line | more
