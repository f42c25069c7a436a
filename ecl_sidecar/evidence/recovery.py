"""Settling the journals that a stopped gateway left, by what they hold (MG1-016)."""

import math
from typing import NamedTuple

from msgspec import Struct

from ecl_sidecar.clock import Clock
from ecl_sidecar.ecl.attempt import NOT_WRITTEN, STATE_OF_OUTCOME, Attempt
from ecl_sidecar.ecl.models.dcmp import DecisionRequest, DecisionResponse
from ecl_sidecar.ecl.models.ebmp import TerminalState
from ecl_sidecar.ecl.models.record import Recovery
from ecl_sidecar.ecl.signing import Signer
from ecl_sidecar.ecl.timestamps import instant, timestamp
from ecl_sidecar.evidence.archive import Archive, Item
from ecl_sidecar.evidence.entries import (
    Damaged,
    Forwarded,
    History,
    Note,
    RecordMembers,
    Roles,
    entry_line,
    whole_lines,
)
from ecl_sidecar.evidence.journal import Journal, Journals
from ecl_sidecar.text import visible

DECISION, COMPLETION = "recovery-decision", "recovery-completion"
_UNKNOWN = "The gateway stopped after the release. Whether the server acted is not known."


class SettledJournal(Struct):
    id: str
    outcome: str


class DamagedJournal(Struct):
    journal: str
    reason: str


class RecoveryReport(Struct):
    settled: list[SettledJournal] = []
    damaged: list[DamagedJournal] = []


class _Decided(NamedTuple):
    ended_at: float
    journal: Journal
    item: Item


def recover(journals: Journals, archive: Archive, signer: Signer, clock: Clock) -> RecoveryReport:
    """Settles every leftover journal. It can be stopped and run again, and sends nothing."""
    report = RecoveryReport()
    decided: list[_Decided] = []
    finished: list[Journal] = []
    for journal in journals.leftovers():
        if not journal.id.isascii():  # perhaps not even text
            report.damaged.append(DamagedJournal(visible(journal.path), "it is misnamed"))
            continue
        try:
            data = journals.read(journal)
        except OSError as error:
            reason = f"it cannot be read ({error.strerror})"
            report.damaged.append(DamagedJournal(journal.path, reason))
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
                report.damaged.append(DamagedJournal(journal.path, str(damage)))
            continue
        journal.flush()  # cuts a torn line off, then appends the decision
        decided.append(one) if one else finished.append(journal)
    decided.sort(key=lambda each: each.ended_at)  # so that no older call clears a newer `unknown`
    if decided:
        archive.add([each.item for each in decided], signer, clock.wall())
    for _, journal, item in decided:
        journal.lines.append(
            entry_line(journal.id, len(journal.lines), COMPLETION, RecordMembers(), [], Note())
        )
        journal.flush()
        finished.append(journal)
        report.settled.append(SettledJournal(journal.id, item.summary.outcome))
    journals.keep_settled(finished)
    return report


def _decide(
    journal: Journal, data: bytes, archived: bool, signer: Signer, at: int
) -> _Decided | None:
    """Adds a decision unless the journal has one. None if nothing is left to write."""
    journal.resume(whole_lines(data))
    history = History(journal.id, journal.lines)
    kinds = history.kinds
    if not kinds or COMPLETION in kinds or (archived and DECISION not in kinds):
        return None
    try:
        if DECISION not in history.kinds:
            journal.lines.append(_decision(history, signer, at))
            history.add(journal.lines[-1])
        item = Item(history.note.summary(journal.id), b"".join(journal.lines))
        ended_at = instant(history.record()["terminal"]["observed_at"])
    except (AttributeError, LookupError, TypeError, ValueError):
        raise Damaged("its entries lack what an exchange needs") from None
    return _Decided(math.inf if history.note.unknown_outcome else ended_at, journal, item)


def _decision(history: History, signer: Signer, at: int) -> bytes:
    """The entry of recovery's decision. It holds the terminal event, so a second run signs none."""
    record = RecordMembers(recovery=Recovery(timestamp(at), "outcome-recorded"))
    note = Note(recovered=True, writes=[f"records/{history.id}", f"bundles/{history.id}"])
    signed: Roles = []
    if not history.signed("terminal"):
        state: TerminalState
        attempt = _resume(history, signer)
        if released := history.signed("released"):
            record.recovery = Recovery(timestamp(at), "outcome-unknown")
            record.forwarded = Forwarded(timestamp(released.payload.time))
            state, residual, reason = "unknown", _UNKNOWN, None
            note.why, note.unknown_outcome = _UNKNOWN, True
        else:
            record.recovery = Recovery(timestamp(at), "not-released")
            state, residual, reason = _unreleased(attempt)
            note.why = "The gateway stopped before the release. The call was not sent."
        terminal = attempt.terminal(
            at, state, reason=reason, residual=residual, recovered_at=timestamp(at)
        )
        signed.append(("terminal", terminal))
        note.outcome = state
    return entry_line(history.id, len(history.kinds), DECISION, record, signed, note)


def _resume(history: History, signer: Signer) -> Attempt:
    request, response = history.signed("decision_request"), history.signed("decision_response")
    if not (asked := request.of_type(DecisionRequest) if request else None):
        raise Damaged("it holds no decision request")
    attempt = Attempt(signer, asked)
    if response:
        if not (answer := response.of_type(DecisionResponse)):
            raise Damaged("its decision is not a decision response")
        attempt.answered(answer)
    if last := history.signed("consumed", "prepared", "released"):
        attempt.take_authority()
        attempt.last = last
    return attempt


def _unreleased(attempt: Attempt) -> tuple[TerminalState, str, str | None]:
    """The state, residual state and reason of an exchange that was not sent."""
    if attempt.response is None:
        return "denied", "", "ecl.error.dependency-unavailable.v1"
    outcome = attempt.response.payload.outcome
    if outcome == "admit":
        return "cancelled", NOT_WRITTEN, None
    return STATE_OF_OUTCOME[outcome], "", None
