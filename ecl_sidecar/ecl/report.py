"""The result of verifying a record, a bundle or both."""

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
        return asdict(self) | {
            "primary": self.primary._asdict() if self.primary else None,
            "secondary": [finding._asdict() for finding in self.secondary],
        }
