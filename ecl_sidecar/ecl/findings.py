"""Findings: the registered errors and rules that a check can report, and their order."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

AUDIENCE_MISMATCH = "ecl.error.audience-mismatch.v1"
CLOCK_REGRESSED = "ecl.error.clock-regressed.v1"
CLOSURE_INCOMPLETE = "ecl.error.causal-closure-incomplete.v1"
DECISION_BINDING_INVALID = "ecl.error.decision-binding-invalid.v1"
DIGEST_MISMATCH = "ecl.error.digest-mismatch.v1"
EXPIRED = "ecl.error.expired.v1"
INTEGRITY_INVALID = "ecl.error.integrity-invalid.v1"
LIMIT_EXCEEDED = "ecl.error.resource-limit-exceeded.v1"
OBLIGATION_UNPROVEN = "ecl.error.obligation-unproven.v1"
REQUEST_BINDING_INVALID = "ecl.error.request-binding-invalid.v1"
RESPONSE_INVALID = "ecl.error.dependency-response-invalid.v1"
REVOKED = "ecl.error.revoked.v1"
SCHEMA_INVALID = "ecl.error.schema-invalid.v1"
SCOPE_MISMATCH = "ecl.error.scope-mismatch.v1"
SEMANTIC_INVALID = "ecl.error.semantic-invalid.v1"
SIGNATURE_POLICY_INVALID = "ecl.error.signature-policy-invalid.v1"
THRESHOLD_NOT_MET = "ecl.error.threshold-not-met.v1"
TRUSTED_TIME_INVALID = "ecl.error.trusted-time-invalid.v1"
TRUSTED_TIME_REQUIRED = "ecl.error.trusted-time-required.v1"


class Finding(NamedTuple):
    """A broken rule or an error: its registered identifier, and one sentence."""

    id: str
    detail: str


class Invalid(Exception):
    """An input fails a check. `id` is the registered error or rule, `detail` one sentence."""

    def __init__(self, id: str, detail: str) -> None:
        super().__init__(id, detail)
        self.id = id
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.detail} ({self.id})"

    @property
    def finding(self) -> Finding:
        return Finding(self.id, self.detail)


Rules = Mapping[str, Callable[[Any], str | None]]

_PRECEDENCE: dict[str, int] = {SCHEMA_INVALID: 0, LIMIT_EXCEEDED: 1}
_AFTER_EVERY_RULE = 10_000


def rule(name: str, precedence: int) -> str:
    """The identifier of a semantic rule, which `ranked` will place by its registered precedence."""
    identifier = f"ecl.rule.{name}.v1"
    _PRECEDENCE[identifier] = precedence
    return identifier


def ranked(findings: Iterable[Finding], order: tuple[str, ...] = ()) -> list[Finding]:
    """One finding for each identifier, the primary first: in `order`, or else per DCMP2-043."""
    first = {finding.id: finding for finding in sorted(findings, reverse=True)}
    if order:
        return [first[identifier] for identifier in sorted(first, key=order.index)]
    return sorted(first.values(), key=lambda one: (_PRECEDENCE.get(one.id, _AFTER_EVERY_RULE), one))


def violations(rules: Rules, subject: object, *, malformed: bool) -> list[Finding]:
    """Applies rules, each of which returns a sentence when it is broken.

    `malformed` says that an extension value failed its schema, so a rule may meet a member that
    is missing or of the wrong type. DCMP2-043 leaves such a rule out, and applies the others.
    """
    found = []
    for identifier, broken in rules.items():
        try:
            if detail := broken(subject):
                found.append(Finding(identifier, detail))
        except (AttributeError, LookupError, TypeError, ValueError):
            if not malformed:
                raise
    return found
