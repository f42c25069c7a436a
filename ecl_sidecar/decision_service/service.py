"""The decision point as a service for many desktops: from a request's bytes to a signed answer."""

from typing import NamedTuple

from ecl_sidecar.claim.model import Limits
from ecl_sidecar.clock import Clock
from ecl_sidecar.decision.engine import Circumstances, DecisionPoint, Desktop
from ecl_sidecar.decision.http_binding import approved_request, read_envelope, wait_out_skew
from ecl_sidecar.decision.replay import ReplayCache
from ecl_sidecar.decision_service.desktops import Enrolled, read_desktops, token_digest
from ecl_sidecar.ecl import trust as purposes
from ecl_sidecar.ecl.canonical import Json, canonical
from ecl_sidecar.ecl.ebmp import names
from ecl_sidecar.ecl.envelope import open_envelope
from ecl_sidecar.ecl.findings import (
    AUDIENCE_MISMATCH,
    CLOCK_REGRESSED,
    EXPIRED,
    REQUEST_BINDING_INVALID,
    Invalid,
)
from ecl_sidecar.ecl.messages import binding_of
from ecl_sidecar.ecl.obligations import approves
from ecl_sidecar.ecl.signing import Signed
from ecl_sidecar.ecl.timestamps import SECOND, instant
from ecl_sidecar.ecl.trust import TrustPolicy
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Instance, change_stamp
from ecl_sidecar.keystore import keys
from ecl_sidecar.wire import rpc


class Caller(NamedTuple):
    name: str
    enrolled: Enrolled


class Service:
    def __init__(self, instance: Instance, clock: Clock) -> None:
        self._instance, self._clock, self._started = instance, clock, clock.wall()
        self._stamp: object = ()
        self._callers: dict[str, Caller] = {}
        self._desktops: dict[str, Desktop] = {}
        self._approvals = ReplayCache()

    def authenticate(self, token: bytes) -> Caller | None:
        """DHB1-002. A change to the enrolment holds from the next request."""
        if (stamp := change_stamp(self._instance.desktops_file)) != self._stamp:
            enrolled = read_desktops(self._instance).items()
            self._callers = {each.token_sha256: Caller(name, each) for name, each in enrolled}
            self._stamp = stamp
            self.forget_keys()
        return self._callers.get(token_digest(token))

    def forget_keys(self) -> None:
        self._desktops.clear()

    async def decide(
        self, caller: Caller, body: bytes, point: DecisionPoint, limits: Limits
    ) -> tuple[Signed, Signed]:
        """The request and its response. Raises `Invalid` before anything is issued (DHB1-004)."""
        desktop = self._desktop(caller)
        envelope = read_envelope(body, limits.decision_bytes)
        request = open_envelope(envelope, desktop.trust, purpose=purposes.DECISION_REQUEST)
        _check_request(request.payload, caller.enrolled.principal)
        await wait_out_skew(self._clock, issued := instant(request.payload["issued_at"]))
        if (now := self._clock.wall()) < issued:
            raise Invalid(CLOCK_REGRESSED, "The desktop's clock is ahead of the service's.")
        if now >= instant(request.payload["expires_at"]):
            raise Invalid(EXPIRED, "The request has expired, by the service's clock.")
        desktop.trust.acceptable_keys(request.signatures, purpose=purposes.DECISION_REQUEST, at=now)
        known = Circumstances(
            caller={"uri": caller.enrolled.principal, "digest": desktop.trust.reference["digest"]},
            answer=self._approval(request.payload, desktop.trust, limits, now),
            desktop=desktop,
        )
        return request, point.respond(request, known, await point.judge(request.payload, known))

    def _desktop(self, caller: Caller) -> Desktop:
        desktop = self._desktops.get(caller.name)
        if desktop is None or desktop.trust.document != caller.enrolled.trust_policy:
            trust = TrustPolicy.load(canonical(caller.enrolled.trust_policy))
            try:
                signer = keys.signer(self._instance, trust, keys.DECISION)
            except FileNotFoundError:
                raise Problem(
                    f"{caller.name} trusts only a retired key of this service.",
                    "Run `keys trust` on it, then `desktops add` here.",
                ) from None
            desktop = self._desktops[caller.name] = Desktop(caller.name, trust, signer)
        return desktop

    def _approval(
        self, request: Json, trust: TrustPolicy, limits: Limits, now: int
    ) -> Signed | None:
        """The approval that a continuation carries, if it is for this action and is unused.

        Without one the request is decided like any other (DCMP2-057).
        """
        shown = request["constraints"].get("approval")
        if "continues" not in request or not all(
            isinstance(rpc.member(shown, name), dict) for name in ("event", "request")
        ):
            return None
        try:
            approval = open_envelope(shown["event"], trust, purpose=purposes.EVIDENCE_EVENT)
        except Invalid:
            return None
        asked, record = approved_request(request), approval.payload
        if not (
            asked.payload.get("message_id") == request["continues"]["request_id"]
            and approves(record, asked.id)
            and names(record, asked)
            and names(request, approval)
        ):
            return None
        # Uses are kept in memory, so an approval from before this start may have been used.
        given = instant(record["event"]["issued_at"])
        until = given + limits.approval_seconds * SECOND
        fresh = self._started <= given and now < until
        return (
            approval if fresh and self._approvals.use(asked.digest["value"], now, until) else None
        )


def _check_request(request: Json, principal: str) -> None:
    if request["message_type"] != "decision_request":
        raise Invalid(REQUEST_BINDING_INVALID, "The message is not a decision request.")
    if not request["issuer"]["id"] == request["authority_request"]["audience"] == principal:
        raise Invalid(AUDIENCE_MISMATCH, "The request is not from the credential's desktop.")
    _, binding = binding_of(request) or ("", None)
    if not all(isinstance(rpc.member(binding, name), str) for name in ("mapping_id", "method")):
        raise Invalid(REQUEST_BINDING_INVALID, "The request is not for an MCP call.")
