"""The verdict of a check on a call, and the reason codes that it can give."""

from typing import NamedTuple

from ecl_sidecar.claim.model import Bound
from ecl_sidecar.claim.register import DecisionInput
from ecl_sidecar.ecl.models.common import Digest, Outcome
from ecl_sidecar.evidence.state import TimedApproval

POLICY = "ecl.reason.native-policy-disposition.v1"
NO_AUTHORITY = "ecl.error.no-authority.v1"
SCHEMA_INVALID = "ecl.error.schema-invalid.v1"
QUOTA_EXHAUSTED = "ecl.error.quota-exhausted.v1"
HALTED = "ecl.error.emergency-halt.v1"
STOPPING = "ecl.error.safe-state-required.v1"
OUT_OF_SCOPE = "ecl.error.scope-mismatch.v1"
REPEAT_OF_UNKNOWN = "ecl.error.replay-detected.v1"

GRANT_ASKS = "the grant is `ask`"


class Unlisted(NamedTuple):
    """A value that one bound does not cover."""

    bound: Bound
    argument: str
    value: str
    """A host or an address, or else the value as JSON. Empty if the argument was left out."""
    obstacle: str = ""
    """Why an answer about it cannot be remembered."""

    def answer_id(self, server: str, tool: str) -> str:
        """What a remembered answer about it is filed under."""
        return Digest.of_json([server, tool, self.bound, self.argument, self.value]).value


class Verdict(NamedTuple):
    """An outcome and its cause. `detail` is signed and logged, so it holds no argument's value."""

    outcome: Outcome
    reason: str
    detail: str
    restricted_by: DecisionInput | None = None
    verifiable_outcome: Outcome | None = None
    """The outcome from verifiable inputs alone, if what the agent supplied made it stricter."""
    unlisted: tuple[Unlisted, ...] = ()
    """The values that made a bound ask."""
    approvals: tuple[TimedApproval, ...] = ()
    """The timed approval, or the remembered answers, that an admit rests on."""


def deny(reason: str, detail: str) -> Verdict:
    return Verdict("deny", reason, detail)
