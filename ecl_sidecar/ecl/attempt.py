"""The EBMP-2 events of one attempt, each signed and linked to the one before (MG1-010)."""

from collections.abc import Sequence

from msgspec import UNSET
from msgspec.structs import replace

from ecl_sidecar.ecl.builders import Body, event_record, workflow_after
from ecl_sidecar.ecl.ebmp import authorization
from ecl_sidecar.ecl.extensions import DISCHARGE, OUTCOME_REASON, binding_entry, binding_of
from ecl_sidecar.ecl.models.common import Digest, Extension, Maybe, Payload, Resource
from ecl_sidecar.ecl.models.dcmp import DecisionRequest, DecisionResponse
from ecl_sidecar.ecl.models.ebmp import (
    Authority,
    Event,
    EventType,
    Execution,
    ExecutionState,
    TerminalState,
)
from ecl_sidecar.ecl.models.extensions import Discharge, OutcomeReason
from ecl_sidecar.ecl.signing import Signed, Signer

NOT_WRITTEN = "The request was not written to the server."
STATE_OF_OUTCOME: dict[str, TerminalState] = {
    "deny": "denied",
    "hold": "held",
    "challenge": "challenged",
}


class Attempt:
    """One decision request and what came of it. Identifiers derive from the request's (MG1-016)."""

    def __init__(self, signer: Signer, request: Signed[DecisionRequest]) -> None:
        self.signer, self.request = signer, request
        self.last: Signed[Payload] = request
        self.response: Signed[DecisionResponse] | None = None
        self.authority: Resource | None = None
        """Set once a use is consumed: a non-release state must not name it (EBMP2-053)."""
        self.grounds: list[Extension] = []
        """What else the admit rested on, for `release_prepared` to carry."""

    def answered(self, response: Signed[DecisionResponse]) -> None:
        self.response = self.last = response

    def take_authority(self) -> Resource:
        if not (granted := authorization(self.response)):
            raise LookupError("The attempt was not admitted.")
        self.authority = Resource(uri=granted.authorization_id, digest=Digest.of_json(granted))
        return self.authority

    def consumed(self, at: int, use_count: int) -> Signed[Event[Authority]]:
        body = Authority(self.take_authority().uri, "consumed", use_count=use_count)
        return self._sign("authority_consumed", body, at, [])

    def prepared(self, at: int) -> Signed[Event[Execution]]:
        return self._sign("release_prepared", self._execution("prepared"), at, self.grounds)

    def released(
        self, at: int, guard_ms: int, discharge: Discharge | None
    ) -> Signed[Event[Execution]]:
        proofs = [DISCHARGE.entry(discharge, critical=True)] if discharge else []
        return self._sign("execution_released", self._execution("released", guard_ms), at, proofs)

    def terminal(
        self,
        at: int,
        state: TerminalState,
        *,
        reason: str | None = None,
        residual: str = "",
        more: Sequence[Extension] = (),
        response_digest: Maybe[Digest] = UNSET,
        forward_completed_at: Maybe[str] = UNSET,
        released_after_valid_until: Maybe[bool] = UNSET,
        recovered_at: Maybe[str] = UNSET,
    ) -> Signed[Event[Execution]]:
        """`more` adds extensions. The last four arguments join the binding (EBMP2-075)."""
        body = self._execution(state)
        if residual:
            body = replace(body, side_effects=[], residual_state=residual)
        extensions = []
        if entry := binding_entry(self.request.payload):
            value = entry.value
            if binding := binding_of(self.request.payload):
                value = replace(
                    binding,
                    response_digest=response_digest,
                    forward_completed_at=forward_completed_at,
                    released_after_valid_until=released_after_valid_until,
                    recovered_at=recovered_at,
                )
            extensions.append(Extension(entry.id, 1, bool(released_after_valid_until), value))
        if reason:
            extensions.append(OUTCOME_REASON.entry(OutcomeReason(reason)))
        return self._sign("execution_terminal", body, at, [*extensions, *more])

    def _execution(self, state: ExecutionState, guard_ms: Maybe[int] = UNSET) -> Execution:
        return Execution(
            action_id=self.request.payload.action.action_id,
            attempt_id=f"{self.request.id}:attempt",
            state=state,
            decision=self.response.reference if self.response else UNSET,
            authority=self.authority or UNSET,
            release_guard_ms=guard_ms,
        )

    def _sign(
        self, kind: EventType, body: Body, at: int, extensions: list[Extension]
    ) -> Signed[Event[Body]]:
        name = f"{self.request.id}:{kind.partition('_')[2]}"
        signed = event_record(
            self.signer, name, workflow_after(self.last), kind, body, at, extensions
        )
        self.last = signed
        return signed
