"""The decision point: it decides from the reviewed lock, and signs with its own key."""

from collections.abc import Callable
from functools import lru_cache
from typing import Literal, NamedTuple

from ecl_sidecar.claim import register
from ecl_sidecar.claim.lock import Lock
from ecl_sidecar.claim.model import Tool
from ecl_sidecar.claim.register import APPROVAL, ARGUMENTS, CONTROLS, GRANT, DecisionInput, pinned
from ecl_sidecar.clock import Clock
from ecl_sidecar.decision import verdict as reasons
from ecl_sidecar.decision.bounds import LINKED, ask_about
from ecl_sidecar.decision.restrictions import LOCAL, Checks, LinkedPaths, Restrictions
from ecl_sidecar.decision.verdict import (
    NO_AUTHORITY,
    POLICY,
    REPEAT_OF_UNKNOWN,
    Unlisted,
    Verdict,
    deny,
)
from ecl_sidecar.ecl import trust as purposes
from ecl_sidecar.ecl.builders import decision_response
from ecl_sidecar.ecl.dcmp import APPROVAL_OBLIGATION, WITNESS_OBLIGATION
from ecl_sidecar.ecl.envelope import open_envelope
from ecl_sidecar.ecl.extensions import binding_of
from ecl_sidecar.ecl.findings import Invalid
from ecl_sidecar.ecl.models.common import Digest, Outcome, PinnedResource, PolicyReference, Reason
from ecl_sidecar.ecl.models.dcmp import Action, DecisionRequest, DecisionResponse, Obligation
from ecl_sidecar.ecl.models.ebmp import Event, Intervention
from ecl_sidecar.ecl.models.extensions import CallBinding, DecisionBasis, Input
from ecl_sidecar.ecl.models.record import Mapping
from ecl_sidecar.ecl.signing import Signed, Signer
from ecl_sidecar.ecl.timestamps import instant
from ecl_sidecar.ecl.trust import TrustPolicy
from ecl_sidecar.evidence.state import RememberedAnswer, TimedApproval

Answer = Signed[Event[Intervention]]
_OWN_TASK_METHODS = ("tasks/get", "tasks/cancel")


class Desktop(NamedTuple):
    """A gateway that asks. Its decisions are signed under its own trust policy."""

    name: str
    trust: TrustPolicy
    signer: Signer


class Circumstances(NamedTuple):
    """What the decision point knows besides the request."""

    caller: PinnedResource
    """A reference to who asks, as the kernel or a bearer credential vouches."""
    stop: Verdict | None = None
    """A halt or a limit that holds for this call."""
    unknown_outcome: bool = False
    """The same call had an unknown outcome."""
    timed_approval: TimedApproval | None = None
    """An approval of the tool for a time, which is in force."""
    answer: Answer | None = None
    """The operator's answer to the challenge that this request continues."""
    desktop: Desktop | None = None
    """Set when another gateway asks."""
    remembered: Callable[[Unlisted], RememberedAnswer | None] | None = None
    """Finds the remembered answer about a value, if one is in force."""
    shown: tuple[Unlisted, ...] = ()
    """The values that `answer` was asked about."""
    linked_paths: LinkedPaths | None = None
    """Set for a server on this machine."""


class DecisionPoint:
    """Decides requests by one lock. `judge` gives the verdict, and `respond` signs it."""

    def __init__(
        self, lock: Lock, lock_digest: Digest, trust: TrustPolicy, signer: Signer, clock: Clock
    ) -> None:
        self._lock, self._clock, self._own = lock, clock, Desktop(LOCAL, trust, signer)
        self.principal, urn, version = signer.principal.id, lock.instance, str(lock.version)
        self.policy = PolicyReference(f"{urn}:lock", version, lock_digest, lock.version)
        digest = Digest.of_json(lock.register)
        self._register = PinnedResource(uri=f"{urn}:register", version=version, digest=digest)
        self._restrictions = Restrictions(lock)
        self.checkers, self.retire = self._restrictions.checkers, self._restrictions.retire
        entries = self._restrictions.entries.items()
        self._grants = {name: pinned(name, entry.mapped.controls) for name, entry in entries}
        rules = lock.rules and lock.rules.encode()
        self._rules = PinnedResource(uri=f"{urn}:rules", digest=Digest.of(rules)) if rules else None

    async def judge(self, request: DecisionRequest, known: Circumstances) -> Verdict:
        """An admit rests on verifiable inputs. The rest can only make it stricter (DCMP2-053)."""
        binding = binding_of(request)
        entry = self._restrictions.entries.get(binding.mapping_id if binding else "")
        if not (binding and entry and _is_as_mapped(request.action, binding, entry.mapped.mapping)):
            why = "the mapping is not one that was reviewed"  # MG1-004
            if known.desktop:
                why = "the decision service has not reviewed this server, version and tool"
            return deny(NO_AUTHORITY, why)
        base = self._by_verifiable_inputs(entry, binding.method, request, known)
        if base.outcome == "deny":
            return base
        stricter = await self._by_supplied_inputs(entry, binding.method, request, known)
        if stricter is None:
            return base
        if stricter.outcome == "challenge":
            return _by_approvals(base, stricter, known)
        return stricter._replace(verifiable_outcome=base.outcome)

    def _by_verifiable_inputs(
        self, entry: Checks, method: str, request: DecisionRequest, known: Circumstances
    ) -> Verdict:
        controls = entry.mapped.controls
        if known.stop:
            return known.stop._replace(restricted_by=CONTROLS)
        if forbidden := self._restrictions.forbidden(entry):
            return forbidden._replace(restricted_by=GRANT)
        if method in _OWN_TASK_METHODS:
            return Verdict("admit", POLICY, "the task is the connection's own")
        if known.answer:
            trust = (known.desktop or self._own).trust
            return _by_answer(request, known.answer, trust, self._clock.wall())
        if known.unknown_outcome and not controls.safe_to_repeat:
            why = "the same call had an unknown outcome"
            return Verdict("challenge", REPEAT_OF_UNKNOWN, why, CONTROLS)
        if controls.grant == "allow":
            return Verdict("admit", POLICY, "the grant is `allow`")
        if timed := known.timed_approval:
            return _by_timed_approval(timed)
        return Verdict("challenge", POLICY, reasons.GRANT_ASKS, GRANT)

    async def _by_supplied_inputs(
        self, entry: Checks, method: str, request: DecisionRequest, known: Circumstances
    ) -> Verdict | None:
        # Roots are folders of one machine, so each desktop checks its own.
        offered = [] if known.desktop else request.constraints.get("roots", [])
        launch = entry.server.launch
        launch = launch.in_project(request.constraints.get("project", ())) if offered else launch
        if any({"uri": uri} not in launch.root_list() for uri in offered):
            why = "it offers the server roots that the claim does not name"
            return Verdict("deny", reasons.OUT_OF_SCOPE, why, ARGUMENTS)
        if method.startswith("tasks/"):  # the call that made the task was checked
            return None
        if not isinstance(arguments := request.action.parameters, dict):
            why = "the request does not carry its arguments"
            return Verdict("deny", reasons.SCHEMA_INVALID, why, ARGUMENTS)
        desktop, now = (known.desktop or self._own).name, self._clock.wall()
        return await self._restrictions.check(entry, arguments, desktop, now, known.linked_paths)

    def respond(
        self, request: Signed[DecisionRequest], known: Circumstances, verdict: Verdict
    ) -> Signed[DecisionResponse]:
        binding, signer = binding_of(request.payload), (known.desktop or self._own).signer
        mapping_id, obligations = binding.mapping_id if binding else "", []
        if binding and verdict.outcome == "admit" and binding.method not in _OWN_TASK_METHODS:
            controls = self._restrictions.entries[mapping_id].mapped.controls
            obligations = _obligations(request.id, controls)
        lifetime = request.payload.authority_request.requested_validity_seconds
        if verdict.outcome == "challenge":  # DCMP2-018: the deadline for an answer
            lifetime = self._lock.claim.limits.approval_seconds
        response = decision_response(
            signer,
            request,
            verdict.outcome,
            policy=self.policy,
            reasons=[Reason(verdict.reason, verdict.detail[:2048])],
            obligations=obligations,
            basis=self._basis(request.payload.action, mapping_id, known, verdict),
            at=self._clock.wall(),
            lifetime_seconds=lifetime,
        )
        return signer.sign(response)

    def _basis(
        self, action: Action, mapping_id: str, known: Circumstances, verdict: Verdict
    ) -> DecisionBasis:
        state = known.stop and known.stop.detail, known.unknown_outcome, known.timed_approval
        earlier = verdict.approvals and pinned(
            f"{self._lock.instance}:approvals", verdict.approvals
        )
        references = {
            GRANT: self._grants.get(mapping_id),
            register.CALLER: known.caller,
            CONTROLS: _pinned_controls(self._lock.instance, state),
            APPROVAL: known.answer.reference if known.answer else earlier or None,
            ARGUMENTS: PinnedResource(uri=action.action_id, digest=action.parameters_digest),
            register.RULES: self._rules,
        }
        outcomes = verdict.outcome, verdict.verifiable_outcome, verdict.restricted_by
        inputs = [_input(each, references[each], *outcomes) for each in register.DECISION_INPUTS]
        return DecisionBasis(self._register, inputs, verdict.verifiable_outcome or verdict.outcome)

    def close(self) -> None:
        self._restrictions.close()


def _by_approvals(base: Verdict, asks: Verdict, known: Circumstances) -> Verdict:
    """Whether the operator has met the `ask` of a bound or a rule. At best `base` then stands."""
    answers = {
        each: known.remembered(each) if known.remembered and not each.obstacle else None
        for each in asks.unlisted
    }
    new = tuple(each for each, answer in answers.items() if not answer)
    relinked = any(each.obstacle == LINKED and each not in known.shown for each in new)
    if base.reason == REPEAT_OF_UNKNOWN or (known.answer and not relinked):
        return base._replace(unlisted=new)
    if asks.restricted_by is register.RULES:  # only an answer to this very call meets it
        return asks._replace(verifiable_outcome=base.outcome, unlisted=new)
    if known.timed_approval and not known.answer:
        return _by_timed_approval(known.timed_approval)
    if new:
        return ask_about(new)._replace(verifiable_outcome=base.outcome)
    if base.outcome != "admit":
        return base
    used = tuple(filter(None, answers.values()))
    named = ", ".join(f"{each.id[:8]} of {each.by}" for each in used)
    return base._replace(detail=f"it passes on the remembered answer {named}", approvals=used)


def _by_timed_approval(timed: TimedApproval) -> Verdict:
    detail = f"the tool is approved until {timed.until}, by {timed.by}"
    return Verdict("admit", POLICY, detail, approvals=(timed,))


def _by_answer(request: DecisionRequest, answer: Answer, trust: TrustPolicy, now: int) -> Verdict:
    """An approval is one input of a fresh evaluation, for one request alone (DCMP2-057)."""
    event = answer.payload.event
    operator = event.actor.id.rpartition(":")[2]
    if event.operation != "approve":
        return Verdict("deny", NO_AUTHORITY, f"{operator} rejected it", APPROVAL)
    try:
        opened = open_envelope(answer.envelope(), trust, purpose=purposes.EVIDENCE_EVENT)
        trust.acceptable_keys(opened.signatures, purpose=purposes.APPROVAL, at=now)
    except Invalid as error:
        return Verdict("challenge", POLICY, f"the approval no longer holds: {error.id}", APPROVAL)
    if now >= instant(event.expires_at):
        return Verdict("challenge", POLICY, "the approval has expired", APPROVAL)
    if not request.continues or request.continues.request_id != event.target_id:
        return Verdict("deny", NO_AUTHORITY, "the approval is for another request", APPROVAL)
    return Verdict("admit", POLICY, f"{operator} approved it")


def _obligations(request_id: str, controls: Tool) -> list[Obligation]:
    """The witness comes last, so that it is still fresh after a wait for a person."""
    wanted = (
        ("approval", APPROVAL_OBLIGATION, controls.approver and {"approver": controls.approver}),
        ("witness", WITNESS_OBLIGATION, controls.witness),
    )
    return [
        Obligation(f"{request_id}:{name}", kind, value, "before_release")
        for name, kind, value in wanted
        if value
    ]


def _is_as_mapped(action: Action, binding: CallBinding, mapping: Mapping) -> bool:
    target: object = mapping.target_uri
    if mapping.target_argument and isinstance(action.parameters, dict):
        target = action.parameters.get(mapping.target_argument)
    return (
        binding.reviewed() == mapping.reviewed()
        and (action.action_class, action.operation) == (mapping.action_class, mapping.operation)
        and action.risk_class == mapping.risk_class
        and (action.target.uri == target or binding.method.startswith("tasks/"))
    )


@lru_cache(maxsize=64)
def _pinned_controls(urn: str, state: tuple[object, ...]) -> PinnedResource:
    return pinned(f"{urn}:controls", list(state))


@lru_cache(maxsize=64)  # all but the arguments are the same from one call to the next
def _input(
    of: DecisionInput,
    reference: PinnedResource | None,
    outcome: Outcome,
    verifiable_outcome: Outcome | None,
    restricted_by: DecisionInput | None,
) -> Input:
    """What one input did to the verdict."""
    if reference is None:
        return Input(of.uri, of.kind, of.required, "unavailable", "none", of.source_uri)
    effect: Literal["supports", "restricts", "none"] = "none"
    if of is restricted_by and outcome != verifiable_outcome:
        effect = "restricts"
    elif of.kind == "verifiable" and (verifiable_outcome or outcome) == "admit":
        effect = "supports"
    return Input(of.uri, of.kind, of.required, "available", effect, of.source_uri, reference)
