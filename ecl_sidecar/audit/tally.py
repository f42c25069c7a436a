"""What a run of `verify` has found, and the report of it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ecl_sidecar.audit import chain_verifier
from ecl_sidecar.audit.chain_verifier import Trust
from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.record.checker import MATCHES_BUNDLE, RECORD_RULES
from ecl_sidecar.ecl.report import Report
from ecl_sidecar.ecl.timestamps import timestamp
from ecl_sidecar.evidence.chain import Summary
from ecl_sidecar.text import visible

VERDICTS = ("invalid", "incomplete", "current-trust-failed", "verified")
"""The worst first."""
PRUNED, LEFT_OUT, CONTROL = "pruned", "left-out", "control-changes"

_MOST_LISTED = 1000


class Result(NamedTuple):
    """`status` is a verdict, or why there is none."""

    subject: str
    status: str
    report: Report | None = None
    summary: Summary | None = None


@dataclass
class Tally:
    """What a run has found. It lists the first results that `lists_all` or a failure picks."""

    watch: Callable[[Result], None] = lambda result: None
    lists_all: bool = False
    totals: Counter[str] = field(default_factory=Counter)
    established: Counter[str] = field(default_factory=Counter)
    unchecked: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    levels: Counter[str] = field(default_factory=Counter)
    profile: str | None = None
    late: int = 0
    """The results with a completion after the window (EBMP2-072)."""
    unsigned: int = 0
    """The records that passed with no bundle."""
    listed: list[Result] = field(default_factory=list)
    unlisted: int = 0
    chain: Json | None = None
    judged: int = 0
    """The results that `established`, `unchecked` and `notes` count."""
    chain_is_broken: bool = False

    def add(self, result: Result) -> None:
        self.totals[result.status] += 1
        if report := result.report:
            self.profile = self.profile or report.profile
            self.levels.update(report.evidence_levels.values())
            self.late += report.completion_after_window
            self.unsigned += (
                RECORD_RULES in report.established and MATCHES_BUNDLE not in report.established
            )
            if report.established or self.lists_all:
                self.judged += 1
                self.established.update(report.established)
                self.unchecked.update(report.unchecked)
                self.notes.update(report.notes)
            if report.verdict == "invalid" and report.primary:
                self.chain_is_broken |= report.primary.id.startswith(chain_verifier.CHAIN_FINDING)
            if self.lists_all or not report.passed:
                if self.lists_all or self.totals[result.status] <= _MOST_LISTED:
                    self.listed.append(result)
                else:
                    self.unlisted += 1
        self.watch(result)

    @property
    def verdict(self) -> str:
        return next((each for each in VERDICTS if self.totals[each]), "verified")


def counted(items: Counter[str], judged: int) -> list[str]:
    """Each item, and how many results it holds for unless that is all of them."""
    return [name if n >= judged else f"{name} ({n:,} of {judged:,})" for name, n in items.items()]


def outcome(tally: Tally, trust: Trust | None, *, from_export: bool) -> Json:
    """What `--json` prints. `from_export` says that the export supplied its own trust policy."""
    chain, limits = tally.chain, []
    if tally.unsigned:
        limits.append(
            f"Records checked without their bundle: {tally.unsigned:,}. Nothing signs those,"
            " so anyone could have written them."
        )
    if tally.late:
        limits.append(
            f"Answers that came after their authorization had ended: {tally.late:,}."
            " That is not a finding (completion_after_window)."
        )
    if chain is None:
        limits.append("With no chain, nothing shows whether other exchanges were removed.")
    elif not chain["kept_head"]:
        limits.append("Entries cut from the end show only against a head kept elsewhere (--head).")
    if chain and chain["filter"]:
        chosen = ", ".join(f"{name} {value}" for name, value in chain["filter"].items())
        limits.append(
            f"This export is partial ({chosen}). Of the rest, only the links are checked."
        )
    if trust and from_export:
        limits.append(
            "The trust policy is the export's own. Compare its digest with the operator's,"
            " or name a copy that you trust with --trust-policy."
        )
    if trust and trust.accept_failures:
        limits.append("Current trust failures were accepted, as asked.")
    results = [
        {"subject": visible(each.subject), "id": each.summary and each.summary.id}
        | each.report.as_json()
        for each in tally.listed
        if each.report
    ]
    return {
        "format": 1,
        "verdict": tally.verdict,
        "primary": next((r["primary"] for r in results if r["verdict"] == tally.verdict), None),
        "evaluation_time": trust and timestamp(trust.at),
        "profile": tally.profile,
        "trust_policy": trust and trust.policy.reference,
        "totals": {
            name: tally.totals[name] for name in (*reversed(VERDICTS), PRUNED, LEFT_OUT, CONTROL)
        },
        "chain": chain,
        "evidence_levels": dict(tally.levels),
        "completion_after_window": bool(tally.late),
        "established": dict(tally.established),
        "unchecked": dict(tally.unchecked),
        "notes": dict(tally.notes),
        "limits": limits,
        "results": results,
        "results_not_listed": tally.unlisted,
    }
