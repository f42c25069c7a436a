"""The totals of a run of `verify`, and the report that `--json` prints."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct

from ecl_sidecar.audit import chain_verifier
from ecl_sidecar.audit.exchange_verifier import failed
from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.findings import Finding
from ecl_sidecar.ecl.models.common import PolicyReference
from ecl_sidecar.ecl.report import VerificationReport, coverage, split_reason
from ecl_sidecar.ecl.timestamps import timestamp
from ecl_sidecar.ecl.trust import Trust
from ecl_sidecar.evidence.summary import Summary
from ecl_sidecar.text import visible

VERDICTS = ("invalid", "incomplete", "current-trust-failed", "verified")
"""The worst first."""
PRUNED, LEFT_OUT, CONTROL = "pruned", "left-out", "control-changes"

_STATUSES = (*reversed(VERDICTS), PRUNED, LEFT_OUT, CONTROL)
_MAX_LISTED = 1000


class Result(NamedTuple):
    """The result for one entry or file. `status` is a verdict, or why there is none."""

    subject: str
    status: str
    report: VerificationReport | None = None
    summary: Summary | None = None


class ChainStatus(Struct):
    intact: bool
    head: str
    signed_head: Json | None
    kept_head: str | None
    filter: dict[str, str]


class RunReport(Struct, kw_only=True):
    """The whole of a run, as `verify --json` prints it."""

    format: int = 1
    verdict: str
    primary: dict[str, str] | None
    evaluation_time: str | None
    profile: str | None
    trust_policy: PolicyReference | None
    totals: dict[str, int]
    chain: ChainStatus | None
    evidence_levels: dict[str, int]
    completion_after_window: bool
    established: dict[str, int]
    coverage: dict[str, Json]
    unchecked: dict[str, int]
    not_established: dict[str, int]
    notes: dict[str, int]
    limits: list[str]
    results: list[Json]
    results_not_listed: int


@dataclass
class Tally:
    """The running totals. It also lists the first failures, or with `lists_all` every result."""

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
    """The records and messages that passed with no signature."""
    listed: list[Result] = field(default_factory=list)
    unlisted: int = 0
    chain: ChainStatus | None = None
    examined: int = 0
    """The results that `established`, `unchecked` and `notes` count."""
    chain_is_broken: bool = False
    loss: Summary | None = None
    """The entry by which the chain began anew."""

    def add(self, result: Result) -> None:
        self.totals[result.status] += 1
        if report := result.report:
            self.profile = self.profile or report.profile
            self.levels.update(report.evidence_levels.values())
            self.late += report.completion_after_window
            self.unsigned += report.passed and not report.profile
            if report.established or self.lists_all:
                self.examined += 1
                self.established.update(report.established)
                self.unchecked.update(report.unchecked)
                self.notes.update(report.notes)
            if report.verdict == "invalid" and report.primary:
                self.chain_is_broken |= report.primary.id.startswith(chain_verifier.CHAIN_FINDING)
            if self.lists_all or not report.passed:
                if self.lists_all or self.totals[result.status] <= _MAX_LISTED:
                    self.listed.append(result)
                else:
                    self.unlisted += 1
        self.watch(result)

    def add_finding(self, subject: str, finding: Finding) -> None:
        report = failed(finding)
        self.add(Result(subject, report.verdict, report))

    @property
    def verdict(self) -> str:
        return next((each for each in VERDICTS if self.totals[each]), "verified")


def counted(items: Counter[str], examined: int) -> list[str]:
    """Each item, and how many results it holds for unless that is all of them."""
    return [
        name if n >= examined else f"{name} ({n:,} of {examined:,})" for name, n in items.items()
    ]


def run_report(tally: Tally, trust: Trust | None, *, from_export: bool) -> RunReport:
    """`from_export` says that the export supplied its own trust policy."""
    chain, limits = tally.chain, []
    if tally.unsigned:
        limits.append(
            f"Records or messages checked without their bundle: {tally.unsigned:,}."
            " Nothing signs those, so anyone could have written them."
        )
    if tally.late:
        limits.append(
            f"Answers that came after their authorization had ended: {tally.late:,}."
            " That is not a finding (completion_after_window)."
        )
    if loss := tally.loss:
        limits.append(f"This chain holds nothing from before {loss.at[:19]}Z, when {loss.why}")
    if chain is None:
        limits.append("With no chain, nothing shows whether other exchanges were removed.")
    elif not chain.kept_head:
        limits.append("Entries cut from the end show only against a head kept elsewhere (--head).")
    if chain and chain.filter:
        chosen = ", ".join(f"{name} {value}" for name, value in chain.filter.items())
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
    results: list[Json] = [
        {"subject": visible(each.subject), "id": each.summary and each.summary.id}
        | each.report.as_json()
        for each in tally.listed
        if each.report
    ]
    not_established: Counter[str] = Counter()
    for item, count in tally.unchecked.items():
        not_established[split_reason(item)[0]] += count
    return RunReport(
        verdict=tally.verdict,
        primary=next((r["primary"] for r in results if r["verdict"] == tally.verdict), None),
        evaluation_time=timestamp(trust.at) if trust else None,
        profile=tally.profile,
        trust_policy=trust.policy.reference if trust else None,
        totals={name: tally.totals[name] for name in _STATUSES},
        chain=chain,
        evidence_levels=dict(tally.levels),
        completion_after_window=bool(tally.late),
        established=dict(tally.established),
        coverage=coverage(tally.established),
        unchecked=dict(tally.unchecked),
        not_established=dict(not_established),
        notes=dict(tally.notes),
        limits=limits,
        results=results,
        results_not_listed=tally.unlisted,
    )
