"""The EBMP-2 events of one attempt, each signed and linked to the one before (MG1-010)."""

from ecl_sidecar.ecl.canonical import Json, digest_of
from ecl_sidecar.ecl.messages import binding_of, extension, workflow_after
from ecl_sidecar.ecl.signing import Signed, Signer
from ecl_sidecar.ecl.timestamps import timestamp

NOT_WRITTEN = "The request was not written to the server."
STATE_OF_OUTCOME = {"deny": "denied", "hold": "held", "challenge": "challenged"}


def event_record(
    signer: Signer,
    object_id: str,
    workflow: Json,
    event_type: str,
    event: Json,
    at: int,
    extensions: list[Json],
) -> Signed:
    return signer.sign(
        {
            "protocol": "EBMP-2",
            "schema_version": "2.0",
            "object_type": "event_record",
            "object_id": object_id,
            "workflow": workflow,
            "producer": signer.principal,
            "observed_at": timestamp(at),
            "event_type": event_type,
            "event": event,
            "extensions": extensions,
        }
    )


class Attempt:
    """One decision request and what came of it. Identifiers derive from the request's (MG1-016)."""

    def __init__(self, signer: Signer, request: Signed) -> None:
        self.signer = signer
        self.request = self.last = request
        self.response: Signed | None = None
        self.authority: Json | None = None
        """Set once a use is consumed: a non-release state must not name it (EBMP2-053)."""

    def answered(self, response: Signed) -> None:
        self.response = self.last = response

    def take_authority(self) -> Json:
        authorization = self.response.payload["authorization"] if self.response else {}
        self.authority = {
            "uri": authorization["authorization_id"],
            "digest": digest_of(authorization),
        }
        return self.authority

    def consumed(self, at: int, use_count: int) -> Signed:
        event = {
            "kind": "authority",
            "authorization_id": self.take_authority()["uri"],
            "state": "consumed",
            "use_count": use_count,
        }
        return self._sign("authority_consumed", "consumed", event, at, [])

    def prepared(self, at: int) -> Signed:
        return self._sign("release_prepared", "prepared", self._execution("prepared"), at, [])

    def released(self, at: int, guard_ms: int, discharge: Json | None) -> Signed:
        event = self._execution("released") | {"release_guard_ms": guard_ms}
        name = "ecl.ext.obligation-discharge.v1"
        proofs = [extension(name, discharge, critical=True)] if discharge else []
        return self._sign("execution_released", "released", event, at, proofs)

    def terminal(
        self,
        at: int,
        state: str,
        *,
        reason: str | None = None,
        residual: str = "",
        **observed: object,
    ) -> Signed:
        """`observed` joins the request's MCP binding, such as `response_digest` (EBMP2-075)."""
        event = self._execution(state)
        if residual:
            event |= {"side_effects": [], "residual_state": residual}
        extensions = []
        if binding := binding_of(self.request.payload):
            late = "released_after_valid_until" in observed
            extensions.append(extension(binding[0], binding[1] | observed, critical=late))
        if reason:
            extensions.append(extension("ecl.ext.outcome-reason.v1", {"code": reason}))
        return self._sign("execution_terminal", "terminal", event, at, extensions)

    def _execution(self, state: str) -> Json:
        event: Json = {
            "kind": "execution",
            "action_id": self.request.payload["action"]["action_id"],
            "attempt_id": f"{self.request.id}:attempt",
            "state": state,
        }
        if self.response:
            event["decision"] = {"uri": self.response.id, "digest": self.response.digest}
        if self.authority:
            event["authority"] = self.authority
        return event

    def _sign(self, event_type: str, name: str, event: Json, at: int, more: list[Json]) -> Signed:
        identifier, workflow = f"{self.request.id}:{name}", workflow_after(self.last)
        self.last = event_record(self.signer, identifier, workflow, event_type, event, at, more)
        return self.last
