"""The decision point as a service for many desktops: from a request's bytes to a signed answer."""

from ecl_sidecar.clock import Clock
from ecl_sidecar.decision.engine import Answer, Circumstances, Desktop
from ecl_sidecar.decision.http_binding import approved_request, read_envelope, wait_out_skew
from ecl_sidecar.decision.policy import Policy
from ecl_sidecar.decision.replay import ReplayCache
from ecl_sidecar.decision_service.desktops import Enrolled, read_desktops, token_digest
from ecl_sidecar.ecl import findings
from ecl_sidecar.ecl import trust as purposes
from ecl_sidecar.ecl.canonical import canonical
from ecl_sidecar.ecl.ebmp import links_to
from ecl_sidecar.ecl.envelope import open_envelope
from ecl_sidecar.ecl.extensions import binding_of
from ecl_sidecar.ecl.findings import Invalid
from ecl_sidecar.ecl.models.common import PinnedResource
from ecl_sidecar.ecl.models.dcmp import DecisionRequest, DecisionResponse
from ecl_sidecar.ecl.models.ebmp import Intervention
from ecl_sidecar.ecl.obligations import approves
from ecl_sidecar.ecl.signing import Signed
from ecl_sidecar.ecl.timestamps import SECOND, instant
from ecl_sidecar.ecl.trust import TrustPolicy
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Instance, change_stamp
from ecl_sidecar.keystore import keys
from ecl_sidecar.wire import rpc


class Caller:
    """An enrolled desktop that has shown its bearer token."""

    def __init__(self, name: str, enrolled: Enrolled) -> None:
        self.name, self.enrolled = name, enrolled
        self._loaded: tuple[Policy, Desktop] | None = None

    def desktop(self, instance: Instance, policy: Policy) -> Desktop:
        """Loaded anew under each policy, because the service's own keys may have changed."""
        if not self._loaded or self._loaded[0] is not policy:
            trust = TrustPolicy.load(canonical(self.enrolled.trust_policy))
            try:
                signer = keys.signer(instance, trust, keys.DECISION)
            except FileNotFoundError:
                cause = f"{self.name} trusts only a retired key of this service."
                raise Problem(cause, "Run `keys trust` on it, then `desktops add` here.") from None
            self._loaded = policy, Desktop(self.name, trust, signer)
        return self._loaded[1]


class Service:
    """Authenticates desktops, and answers the requests of each under its own trust policy."""

    def __init__(self, instance: Instance, clock: Clock) -> None:
        self._instance, self._clock, self._started = instance, clock, clock.wall()
        self._stamp: object = ()
        self._callers: dict[str, Caller] = {}
        self._approvals = ReplayCache()

    def authenticate(self, token: bytes) -> Caller | None:
        """DHB1-002. A change to the enrolment holds from the next request."""
        if (stamp := change_stamp(self._instance.desktops_file)) != self._stamp:
            enrolled = read_desktops(self._instance).items()
            self._callers = {each.token_sha256: Caller(name, each) for name, each in enrolled}
            self._stamp = stamp
        return self._callers.get(token_digest(token))

    async def decide(
        self, caller: Caller, body: bytes, policy: Policy
    ) -> tuple[Signed[DecisionRequest], Signed[DecisionResponse]]:
        """The request and its response. Raises `Invalid` before anything is issued (DHB1-004)."""
        desktop, principal = caller.desktop(self._instance, policy), caller.enrolled.principal
        envelope = read_envelope(body, policy.limits.decision_bytes)
        opened = open_envelope(envelope, desktop.trust, purpose=purposes.DECISION_REQUEST)
        if (signed := opened.of_type(DecisionRequest)) is None:
            raise Invalid(
                findings.REQUEST_BINDING_INVALID, "The message is not a decision request."
            )
        request = signed.payload
        if not request.issuer.id == request.authority_request.audience == principal:
            raise Invalid(
                findings.AUDIENCE_MISMATCH, "The request is not from the credential's desktop."
            )
        if binding_of(request) is None:
            raise Invalid(findings.REQUEST_BINDING_INVALID, "The request is not for an MCP call.")
        await wait_out_skew(self._clock, request.time)
        if (now := self._clock.wall()) < request.time:
            raise Invalid(
                findings.CLOCK_REGRESSED, "The desktop's clock is ahead of the service's."
            )
        if now >= instant(request.expires_at):
            raise Invalid(findings.EXPIRED, "The request has expired, by the service's clock.")
        desktop.trust.acceptable_keys(signed.signatures, purpose=purposes.DECISION_REQUEST, at=now)
        known = Circumstances(
            caller=PinnedResource(uri=principal, digest=desktop.trust.reference.digest),
            answer=self._approval(request, desktop.trust, policy.limits.approval_seconds, now),
            desktop=desktop,
        )
        return signed, policy.point.respond(signed, known, await policy.point.judge(request, known))

    def _approval(
        self, request: DecisionRequest, trust: TrustPolicy, lifetime_seconds: int, now: int
    ) -> Answer | None:
        """The approval that a continuation carries, if it is for this action and is unused.

        Without one the request is decided like any other (DCMP2-057).
        """
        event, rest = (rpc.member(request.constraints, "approval", k) for k in ("event", "request"))
        if not (request.continues and isinstance(event, dict) and isinstance(rest, dict)):
            return None
        try:
            opened = open_envelope(event, trust, purpose=purposes.EVIDENCE_EVENT)
            asked, approval = approved_request(request, rest), opened.of_event(Intervention)
        except Invalid:
            return None
        if not (
            approval
            and asked.id == request.continues.request_id
            and approves(opened.payload, asked.id)
            and links_to(approval.payload, asked)
            and links_to(request, approval)
        ):
            return None
        # Uses are kept in memory, so an approval from before this start may have been used.
        given = instant(approval.payload.event.issued_at)
        until = given + lifetime_seconds * SECOND
        fresh = self._started <= given and now < until
        return approval if fresh and self._approvals.use(asked.digest.value, now, until) else None
