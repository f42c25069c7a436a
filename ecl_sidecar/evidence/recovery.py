"""Settling the journals that a stopped gateway left, by what they hold (MG1-016)."""

from dataclasses import dataclass, field

from ecl_sidecar.clock import Clock
from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.events import NOT_WRITTEN, STATE_OF_OUTCOME, Attempt
from ecl_sidecar.ecl.signing import Signer
from ecl_sidecar.ecl.times import timestamp
from ecl_sidecar.evidence.archive import Archive, Item
from ecl_sidecar.evidence.journal import Journal, Journals
from ecl_sidecar.evidence.summary import summary
from ecl_sidecar.evidence.trail import Damaged, Roles, Trail, entry, whole_lines

DECISION, COMPLETION = "recovery-decision", "recovery-completion"
_UNCERTAIN = "The gateway stopped after the release. Whether the server acted is not known."


@dataclass
class Report:
    settled: list[Json] = field(default_factory=list)
    damaged: list[Json] = field(default_factory=list)


def recover(journals: Journals, archive: Archive, signer: Signer, clock: Clock) -> Report:
    """Safe to stop anywhere and run again. It sends nothing to any server."""
    report = Report()
    decided: list[tuple[Journal, Trail]] = []
    for journal, data in journals.leftovers():
        archived = archive.has(journal.id)
        try:
            journal.resume(whole_lines(data))
            trail = Trail(journal.id, journal.lines)
            if trail.kinds and DECISION not in trail.kinds and not archived:
                decision = _decision(trail, signer, clock.wall())
                trail.add(decision)
                journal.lines.append(decision)
        except Damaged as damage:
            if not archived:  # if it is, the gateway stopped while it was blanking the file
                report.damaged.append({"journal": journal.path, "reason": str(damage)})
                continue
            journals.keep_settled(journal)
            continue
        journal.flush()
        if DECISION in trail.kinds and COMPLETION not in trail.kinds:
            decided.append((journal, trail))
        else:
            journals.keep_settled(journal)
    items = [Item(summary(each.id, trail.note), b"".join(each.lines)) for each, trail in decided]
    if items:
        archive.add(items, signer, clock.wall())
    for journal, trail in decided:
        journal.lines.append(entry(journal.id, len(journal.lines), COMPLETION, {}, [], {}))
        journal.flush()
        journals.keep_settled(journal)
        report.settled.append({"id": journal.id, "outcome": trail.note["outcome"]})
    return report


def _decision(trail: Trail, signer: Signer, at: int) -> bytes:
    """It holds the terminal event itself, so that a second run finds it and signs none."""
    recovery = {"recovered_at": timestamp(at), "classification": "outcome-recorded"}
    record: Json = {"recovery": recovery}
    note: Json = {"recovered": True, "writes": [f"records/{trail.id}", f"bundles/{trail.id}"]}
    signed: Roles = []
    try:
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
        summary(trail.id, trail.note | note)
    except (KeyError, TypeError):
        raise Damaged("its entries lack what an exchange needs") from None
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
