"""Settling the journals that a stopped gateway left, by what they hold (MG1-016)."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from ecl_sidecar.clock import Clock
from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.events import NOT_WRITTEN, STATE_OF_OUTCOME, Attempt
from ecl_sidecar.ecl.signing import Signer
from ecl_sidecar.ecl.timestamps import instant, timestamp
from ecl_sidecar.evidence.archive import Archive, Item
from ecl_sidecar.evidence.entries import Damaged, Roles, Trail, entry, whole_lines
from ecl_sidecar.evidence.journal import Journal, Journals
from ecl_sidecar.evidence.summary import summary
from ecl_sidecar.text import visible

DECISION, COMPLETION = "recovery-decision", "recovery-completion"
_UNCERTAIN = "The gateway stopped after the release. Whether the server acted is not known."


@dataclass
class Report:
    settled: list[Json] = field(default_factory=list)
    damaged: list[Json] = field(default_factory=list)


class _Decided(NamedTuple):
    ended_at: float
    journal: Journal
    item: Item


def recover(journals: Journals, archive: Archive, signer: Signer, clock: Clock) -> Report:
    """Safe to stop anywhere and run again. It sends nothing to any server."""
    report = Report()
    decided: list[_Decided] = []
    finished: list[Journal] = []
    for journal in journals.leftovers():
        if not journal.id.isascii():  # perhaps not even text
            report.damaged.append({"journal": visible(journal.path), "reason": "it is misnamed"})
            continue
        try:
            data = journals.read(journal)
        except OSError as error:
            reason = f"it cannot be read ({error.strerror})"
            report.damaged.append({"journal": journal.path, "reason": reason})
            continue
        if not data.strip(b"\0"):
            journals.discard_blank(journal)
            continue
        archived = archive.has(journal.id)
        try:
            one = _decide(journal, data, archived, signer, clock.wall())
        except Damaged as damage:
            if archived:  # the gateway stopped while it was blanking the file
                finished.append(journal)
            else:
                report.damaged.append({"journal": journal.path, "reason": str(damage)})
            continue
        journal.flush()  # cuts a torn line off, then appends the decision
        decided.append(one) if one else finished.append(journal)
    decided.sort(key=lambda each: each.ended_at)  # so that no older call clears a newer `unknown`
    if decided:
        archive.add([each.item for each in decided], signer, clock.wall())
    for _, journal, item in decided:
        journal.lines.append(entry(journal.id, len(journal.lines), COMPLETION, {}, [], {}))
        journal.flush()
        finished.append(journal)
        report.settled.append({"id": journal.id, "outcome": item.summary["outcome"]})
    journals.keep_settled(finished)
    return report


def _decide(
    journal: Journal, data: bytes, archived: bool, signer: Signer, at: int
) -> _Decided | None:
    """Adds a decision unless the journal has one. None if nothing is left to write."""
    journal.resume(whole_lines(data))
    trail = Trail(journal.id, journal.lines)
    if not trail.kinds or COMPLETION in trail.kinds or (archived and DECISION not in trail.kinds):
        return None
    try:
        if DECISION not in trail.kinds:
            journal.lines.append(_decision(trail, signer, at))
            trail.add(journal.lines[-1])
        item = Item(summary(journal.id, trail.note), b"".join(journal.lines))
        ended_at = instant(trail.record()["terminal"]["observed_at"])
    except (AttributeError, LookupError, TypeError, ValueError):
        raise Damaged("its entries lack what an exchange needs") from None
    return _Decided(math.inf if trail.note.get("uncertain") else ended_at, journal, item)


def _decision(trail: Trail, signer: Signer, at: int) -> bytes:
    """It holds the terminal event itself, so that a second run finds it and signs none."""
    recovery = {"recovered_at": timestamp(at), "classification": "outcome-recorded"}
    record: Json = {"recovery": recovery}
    note: Json = {"recovered": True, "writes": [f"records/{trail.id}", f"bundles/{trail.id}"]}
    signed: Roles = []
    if not trail.signed("terminal"):
        attempt = _resume(trail, signer)
        if released := trail.signed("released"):
            recovery["classification"] = "outcome-unknown"
            record["forwarded"] = {"forwarded_at": released.payload["observed_at"]}
            state, residual, reason = "unknown", _UNCERTAIN, None
            note |= {"why": _UNCERTAIN, "uncertain": True}
        else:
            recovery["classification"] = "not-released"
            state, residual, reason = _unreleased(attempt)
            note["why"] = "The gateway stopped before the release. The call was not sent."
        terminal = attempt.terminal(
            at, state, reason=reason, residual=residual, recovered_at=timestamp(at)
        )
        signed.append(("terminal", terminal))
        note["outcome"] = state
    return entry(trail.id, len(trail.kinds), DECISION, record, signed, note)


def _resume(trail: Trail, signer: Signer) -> Attempt:
    request = trail.signed("decision_request")
    if request is None:
        raise Damaged("it holds no decision request")
    attempt = Attempt(signer, request)
    if response := trail.signed("decision_response"):
        attempt.answered(response)
    if last := trail.signed("consumed", "prepared", "released"):
        attempt.take_authority()
        attempt.last = last
    return attempt


def _unreleased(attempt: Attempt) -> tuple[str, str, str | None]:
    """The state, residual state and reason of an exchange that was not sent."""
    if attempt.response is None:
        return "denied", "", "ecl.error.dependency-unavailable.v1"
    outcome = attempt.response.payload["outcome"]
    if outcome == "admit":
        return "cancelled", NOT_WRITTEN, None
    return STATE_OF_OUTCOME[outcome], "", None
