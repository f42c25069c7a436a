"""What a check has to say about a call."""

from typing import Literal, NamedTuple

from ecl_sidecar.claim.register import DecisionInput

POLICY = "ecl.reason.native-policy-disposition.v1"
NO_AUTHORITY = "ecl.error.no-authority.v1"
SCHEMA_INVALID = "ecl.error.schema-invalid.v1"
QUOTA_EXHAUSTED = "ecl.error.quota-exhausted.v1"
HALTED = "ecl.error.emergency-halt.v1"
STOPPING = "ecl.error.safe-state-required.v1"
OUT_OF_SCOPE = "ecl.error.scope-mismatch.v1"
REPEAT_OF_UNKNOWN = "ecl.error.replay-detected.v1"

GRANT_ASKS = "the grant is `ask`"


class Verdict(NamedTuple):
    """`detail` names what decided. It is signed and logged, so it holds no argument's value."""

    outcome: Literal["admit", "challenge", "deny"]
    reason: str
    detail: str
    restricted_by: DecisionInput | None = None
    alone: str = ""
    """What the verifiable inputs alone would give, if an input that is not made it stricter."""


def deny(reason: str, detail: str) -> Verdict:
    return Verdict("deny", reason, detail)
