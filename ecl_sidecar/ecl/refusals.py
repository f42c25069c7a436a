"""The profile's error table (MG1-006)."""

from enum import Enum
from typing import Any

from ecl_sidecar.ecl import findings
from ecl_sidecar.ecl.canonical import Json

REPLAY = "ecl.error.replay.v1"
_INVALID = findings.RESPONSE_INVALID, findings.INTEGRITY_INVALID, findings.REQUEST_BINDING_INVALID


class Cause(Enum):
    """A row of the table: its code and its reasons. A decision gives its own reason."""

    DENIED = -31001
    HELD = -31002
    CHALLENGED = -31003
    DECISION_UNAVAILABLE = -31004, "ecl.error.dependency-unavailable.v1"
    DECISION_INVALID = -31005, *_INVALID
    AUTHORIZATION_UNUSABLE = -31006, findings.EXPIRED, REPLAY, findings.CLOCK_REGRESSED
    NOT_MAPPED = -31007, "ecl.error.binding-unsupported.v1"
    UNREVIEWED_CHANGE = -31008, "ecl.error.control-change-unreviewed.v1"
    FORWARD_FAILED = -31009, "ecl.error.dependency-unavailable.v1"
    OBLIGATION_UNPROVEN = -31010, findings.OBLIGATION_UNPROVEN
    EVIDENCE_UNAVAILABLE = -31011, "ecl.error.evidence-unavailable.v1"

    def __init__(self, code: int, *reasons: str) -> None:
        self.code, self.reasons = code, reasons
        self.reason = reasons[0] if len(reasons) == 1 else None
        self.label = self.name.lower().replace("_", "-")


CODES = frozenset(cause.code for cause in Cause)
CAUSE_OF_OUTCOME = {"deny": Cause.DENIED, "hold": Cause.HELD, "challenge": Cause.CHALLENGED}


class Refusal(Exception):
    """A refused call: its row of the error table, why, and what the agent should do next.

    `why` and `advice` go to the agent. `detail` is for the operator alone.
    """

    def __init__(
        self, cause: Cause, why: str, advice: str, reason: str | None = None, detail: str = ""
    ) -> None:
        super().__init__(why)
        self.cause = cause
        self.why = why
        self.advice = advice
        self.reason = reason or cause.reason
        self.detail = detail
        sent = cause is Cause.FORWARD_FAILED
        self.fate = "The call was sent and may have run." if sent else "The call was not sent."

    def response(self, identifier: Any, request_id: str | None) -> Json:
        """A model often sees only `message`, so that says whether the call was sent."""
        ecl = {"code": self.cause.label, "reason": self.reason, "request_id": request_id}
        error = {
            "code": self.cause.code,
            "message": f"ecl-sidecar: {self.why} {self.fate} {self.advice}",
            "data": {"ecl": {name: value for name, value in ecl.items() if value}},
        }
        return {"jsonrpc": "2.0", "id": identifier, "error": error}
