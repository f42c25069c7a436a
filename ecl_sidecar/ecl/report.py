"""The result of verifying a record, a bundle or both."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Literal

from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.findings import Finding

Verdict = Literal["verified", "current-trust-failed", "incomplete", "invalid"]
Level = Literal["none", "issuer-asserted", "corroborated"]

NEVER_ESTABLISHED = (
    "recorded-times-true",
    "effects-occurred",
    "deployment-assessed",
    "statements-true",
)
NEEDS_BUNDLE = ("bindings", "causal-completeness", *NEVER_ESTABLISHED)
"""What one message or envelope cannot show."""

# Items of our own, for what is not a bundle.
MESSAGE_RULES = "message-rules"
RECORD_RULES = "record-rules"
MATCHES_BUNDLE = "record-matches-bundle"

_SIGNERS = "historical-signers current-compromise-knowledge trusted-time-countersignatures"
_CHECKS = {  # Each item's set of objects, and its checks, under their registered names.
    "envelope-signatures": f"trust-dependencies envelope-integrity time-not-after-evaluation"
    f" {_SIGNERS}",
    "current-trust": "trust-dependencies current-status",
    "trusted-time": f"object-signatures {_SIGNERS} trusted-time-coverage",
    "object-rules": "bundle-objects object-schema object-semantics observation-kind"
    " identifiers-unique decision-basis-one-way",
    "decision-basis-recorded": "decision-responses decision-basis-present",
    "decision-basis-register": "decision-responses decision-basis-register",
    "bindings": "request-response-pairs pairing continuation-history response-binding"
    " event-binding outcome-reasons",
    "release-within-authority": "released-attempts release-window",
    "causal-completeness": "bundle-objects identifiers-unique predecessors-resolved"
    " predecessor-digests graph-acyclic causal-context sequence-monotonic state-transitions"
    " terminal-per-request attempt-authority-consumed",
    "prerelease-obligations-discharge-recorded": "released-attempts obligation-discharge",
    "prerelease-obligations-proofs-verified": "discharge-entries obligation-proofs",
    MESSAGE_RULES: "bundle-objects object-schema object-semantics",
    RECORD_RULES: f"record-objects object-schema object-semantics {RECORD_RULES}",
    MATCHES_BUNDLE: f"record-objects {MATCHES_BUNDLE}",
}


def coverage(established: Iterable[str]) -> dict[str, Json]:
    """For each item, the checks that ran and the set of objects that they covered (EBMP2-076)."""
    named = {item: _CHECKS[item].split() for item in established}
    return {item: {"object_set": names[0], "checks": names[1:]} for item, names in named.items()}


def split_reason(unchecked: str) -> tuple[str, str]:
    """An entry of `unchecked` as its item, and the reason that follows in brackets if any does."""
    item, _, reason = unchecked.partition(" (")
    return item, reason.removesuffix(")")


@dataclass(frozen=True, slots=True)
class Dependency:
    """One key's signature on one object (TP1-006). A status is an error code, or None if valid."""

    object_id: str
    key_id: str
    at: str
    policy_version: str
    historical_status: str | None
    current_policy_version: str
    current_status: str | None
    revoked_at: str | None


@dataclass(frozen=True, slots=True)
class VerificationReport:
    """The verdict on one record, bundle or exchange, with its findings and its scope."""

    verdict: Verdict
    primary: Finding | None = None
    secondary: tuple[Finding, ...] = ()
    established: tuple[str, ...] = ()
    """The checks that were made and held, as EBMP2-076 names them."""
    unchecked: tuple[str, ...] = ()
    """What was not checked or did not hold. EBMP2-076 has it shown wherever the verdict is."""
    notes: tuple[str, ...] = ()
    object_sets: dict[str, list[str]] = field(default_factory=dict)
    """The identifiers in each set of objects that `coverage` names."""
    # The rest is known only of a bundle.
    profile: str | None = None
    evaluation_time: str | None = None
    evidence_levels: dict[str, Level] = field(default_factory=dict)
    """By the identifier of each terminal event (EBMP2-061)."""
    dependencies: tuple[Dependency, ...] = ()
    unresolved_predecessor_ids: tuple[str, ...] = ()
    completion_after_window: bool = False

    @property
    def passed(self) -> bool:
        return self.verdict == "verified"

    def as_json(self) -> Json:
        members, reasons = asdict(self), dict(map(split_reason, self.unchecked))
        sets = members.pop("object_sets")
        return members | {
            "not_established": list(reasons),
            "reasons": {item: reason for item, reason in reasons.items() if reason},
            "coverage": {
                item: ran | {"objects": sets[ran["object_set"]]}
                for item, ran in coverage(self.established).items()
            },
            "primary": self.primary._asdict() if self.primary else None,
            "secondary": [finding._asdict() for finding in self.secondary],
        }
