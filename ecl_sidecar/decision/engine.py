"""The decision point: it decides from the reviewed lock, and signs with its own key."""

from typing import NamedTuple

import msgspec

from ecl_sidecar.claim.lock import Lock, Mapping
from ecl_sidecar.claim.model import Tool
from ecl_sidecar.claim.register import (
    APPROVAL,
    ARGUMENTS,
    CALLER,
    CONTROLS,
    DECISION_INPUTS,
    GRANT,
    RULES,
    DecisionInput,
)
from ecl_sidecar.clock import Clock
from ecl_sidecar.decision.restrictions import LOCAL, Entry, Restrictions
from ecl_sidecar.decision.verdict import (
    GRANT_ASKS,
    NO_AUTHORITY,
    OUT_OF_SCOPE,
    POLICY,
    REPEAT_OF_UNKNOWN,
    SCHEMA_INVALID,
    Verdict,
    deny,
)
from ecl_sidecar.ecl import trust as purposes
from ecl_sidecar.ecl.canonical import Json, digest, digest_of
from ecl_sidecar.ecl.dcmp import APPROVAL_OBLIGATION, WITNESS_OBLIGATION
from ecl_sidecar.ecl.envelope import open_envelope
from ecl_sidecar.ecl.findings import Invalid
from ecl_sidecar.ecl.messages import binding_of, decision_response
from ecl_sidecar.ecl.signing import Signed, Signer
from ecl_sidecar.ecl.timestamps import instant
from ecl_sidecar.ecl.trust import TrustPolicy
from ecl_sidecar.evidence.state import TimedApproval

_OWN_TASK_METHODS = ("tasks/get", "tasks/cancel")


class Desktop(NamedTuple):
    """A gateway that asks. Its decisions are signed under its own trust policy."""

    name: str
    trust: TrustPolicy
    signer: Signer


class Circumstances(NamedTuple):
    """What the decision point knows besides the request."""

    caller: Json
    """A reference to who asks, as the kernel or a bearer credential vouches."""
    stop: Verdict | None = None
    """A halt or a limit that holds for this call."""
    unknown_outcome: bool = False
    """The same call had an unknown outcome."""
    timed_approval: TimedApproval | None = None
    """An approval of the tool for a time, which is in force."""
    answer: Signed | None = None
    """The operator's answer to the challenge that this request continues."""
    desktop: Desktop | None = None
    """Set when another gateway asks."""


class DecisionPoint:
    def __init__(
        self, lock: Lock, lock_digest: Json, trust: TrustPolicy, signer: Signer, clock: Clock
    ) -> None:
        self._lock, self._clock, self._own = lock, clock, Desktop(LOCAL, trust, signer)
        self.principal: str = signer.principal["id"]
        self.policy = {
            "id": f"{lock.instance}:lock",
            "version": str(lock.version),
            "digest": lock_digest,
            "epoch": lock.version,
        }
        self._register = {
            "uri": f"{lock.instance}:register",
            "version": str(lock.version),
            "digest": digest_of(lock.register),
        }
        self._restrictions = Restrictions(lock)
        self.checkers, self.retire = self._restrictions.checkers, self._restrictions.retire
        self._grants = {
            name: {"uri": name, "digest": digest_of(msgspec.to_builtins(entry.mapped.controls))}
            for name, entry in self._restrictions.entries.items()
        }
        self._rules = (
            {"uri": f"{lock.instance}:rules", "digest": digest(lock.rules.encode())}
            if lock.rules
            else None
        )

    async def judge(self, request: Json, known: Circumstances) -> Verdict:
        """An admit rests on verifiable inputs. The rest can only make it stricter (DCMP2-053)."""
        _, binding = binding_of(request) or ("", {})
        entry = self._restrictions.entries.get(binding.get("mapping_id", ""))
        if entry is None or not _as_mapped(request["action"], binding, entry.mapped.mapping):
            why = "the mapping is not one that was reviewed"  # MG1-004
            if known.desktop:
                why = "the decision service has not reviewed this server, version and tool"
            return deny(NO_AUTHORITY, why)
        alone = self._on_verifiable(entry, binding["method"], request, known)
        if alone.outcome == "deny":
            return alone
        stricter = await self._on_supplied(entry, binding["method"], request, known)
        if stricter is None:
            return alone
        # Only an answer to this very call meets a rule's `ask`. An approval for a time does not.
        if stricter.outcome == "challenge" and (known.answer or alone.reason == REPEAT_OF_UNKNOWN):
            return alone
        return stricter._replace(alone=alone.outcome)

    def _on_verifiable(
        self, entry: Entry, method: str, request: Json, known: Circumstances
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
            return _on_answer(request, known.answer, trust, self._clock.wall())
        if known.unknown_outcome and not controls.safe_to_repeat:
            why = "the same call had an unknown outcome"
            return Verdict("challenge", REPEAT_OF_UNKNOWN, why, CONTROLS)
        if controls.grant == "allow":
            return Verdict("admit", POLICY, "the grant is `allow`")
        if known.timed_approval:
            until = known.timed_approval.until
            return Verdict("admit", POLICY, f"the tool is approved until {until}")
        return Verdict("challenge", POLICY, GRANT_ASKS, GRANT)

    async def _on_supplied(
        self, entry: Entry, method: str, request: Json, known: Circumstances
    ) -> Verdict | None:
        # Roots are folders of one machine, so each desktop checks its own.
        if not known.desktop and any(
            root not in entry.server.launch.root_list() for root in _roots(request)
        ):
            why = "it offers the server roots that the claim does not name"
            return Verdict("deny", OUT_OF_SCOPE, why, ARGUMENTS)
        if method.startswith("tasks/"):  # the call that made the task was checked
            return None
        if not isinstance(arguments := request["action"].get("parameters"), dict):
            why = "the request does not carry its arguments"
            return Verdict("deny", SCHEMA_INVALID, why, ARGUMENTS)
        desktop = known.desktop or self._own
        return await self._restrictions.check(entry, arguments, desktop.name, self._clock.wall())

    def respond(self, request: Signed, known: Circumstances, verdict: Verdict) -> Signed:
        _, binding = binding_of(request.payload) or ("", {})
        mapping_id, obligations = binding.get("mapping_id", ""), []
        if verdict.outcome == "admit" and binding["method"] not in _OWN_TASK_METHODS:
            controls = self._restrictions.entries[mapping_id].mapped.controls
            obligations = _obligations(request.id, controls)
        lifetime = request.payload["authority_request"]["requested_validity_seconds"]
        if verdict.outcome == "challenge":  # DCMP2-018: the deadline for an answer
            lifetime = self._lock.claim.limits.approval_seconds
        signer = (known.desktop or self._own).signer
        response = decision_response(
            request,
            verdict.outcome,
            issuer=signer.principal,
            policy=self.policy,
            reasons=[{"code": verdict.reason, "detail": verdict.detail[:2048]}],
            obligations=obligations,
            basis=self._basis(request.payload["action"], mapping_id, known, verdict),
            at=self._clock.wall(),
            lifetime_seconds=lifetime,
        )
        return signer.sign(response)

    def _basis(self, action: Json, mapping_id: str, known: Circumstances, verdict: Verdict) -> Json:
        state = [
            known.stop and known.stop.detail,
            known.unknown_outcome,
            msgspec.to_builtins(known.timed_approval),
        ]
        answer = known.answer
        references: dict[DecisionInput, Json | None] = {
            GRANT: self._grants.get(mapping_id),
            CALLER: known.caller,
            CONTROLS: {"uri": f"{self._lock.instance}:controls", "digest": digest_of(state)},
            APPROVAL: {"uri": answer.id, "digest": answer.digest} if answer else None,
            ARGUMENTS: {"uri": action["action_id"], "digest": action["parameters_digest"]},
            RULES: self._rules,
        }
        return {
            "register": self._register,
            "inputs": [_input(each, references[each], verdict) for each in DECISION_INPUTS],
            "verifiable_only_outcome": verdict.alone or verdict.outcome,
        }

    def close(self) -> None:
        self._restrictions.close()


def _on_answer(request: Json, answer: Signed, trust: TrustPolicy, now: int) -> Verdict:
    """An approval is one input of a fresh evaluation, for one request alone (DCMP2-057)."""
    event = answer.payload["event"]
    operator = event["actor"]["id"].rpartition(":")[2]
    if event["operation"] != "approve":
        return Verdict("deny", NO_AUTHORITY, f"{operator} rejected it", APPROVAL)
    try:
        opened = open_envelope(answer.envelope(), trust, purpose=purposes.EVIDENCE_EVENT)
        trust.acceptable_keys(opened.signatures, purpose=purposes.APPROVAL, at=now)
    except Invalid as error:
        return Verdict("challenge", POLICY, f"the approval no longer holds: {error.id}", APPROVAL)
    if now >= instant(event["expires_at"]):
        return Verdict("challenge", POLICY, "the approval has expired", APPROVAL)
    if request.get("continues", {}).get("request_id") != event["target_id"]:
        return Verdict("deny", NO_AUTHORITY, "the approval is for another request", APPROVAL)
    return Verdict("admit", POLICY, f"{operator} approved it")


def _obligations(request_id: str, controls: Tool) -> list[Json]:
    """The witness comes last, so that it is still fresh after a wait for a person."""
    wanted = (
        ("approval", APPROVAL_OBLIGATION, controls.approver and {"approver": controls.approver}),
        ("witness", WITNESS_OBLIGATION, controls.witness),
    )
    return [
        {"id": f"{request_id}:{name}", "type": kind, "value": value}
        | {"satisfaction": "before_release"}
        for name, kind, value in wanted
        if value
    ]


def _as_mapped(action: Json, binding: Json, mapping: Mapping) -> bool:
    named = ("server_id", "server_name", "server_version", "tool", "tool_definition_digest")
    parameters = action.get("parameters")
    target = mapping.target_uri
    if mapping.target_argument and isinstance(parameters, dict):
        target = parameters.get(mapping.target_argument)
    return (
        all(binding.get(name) == getattr(mapping, name) for name in named)
        and all(
            action[name] == getattr(mapping, name)
            for name in ("action_class", "operation", "risk_class")
        )
        and (action["target"]["uri"] == target or binding["method"].startswith("tasks/"))
    )


def _roots(request: Json) -> list[Json]:
    offered = request["constraints"].get("roots", [])
    return [{"uri": uri} for uri in (offered if isinstance(offered, list) else [offered])]


def _input(declared: DecisionInput, reference: Json | None, verdict: Verdict) -> Json:
    if reference is None:
        return declared.declaration() | {"status": "unavailable", "effect": "none"}
    effect = "none"
    if declared is verdict.restricted_by and verdict.outcome != verdict.alone:
        effect = "restricts"
    elif declared.kind == "verifiable" and (verdict.alone or verdict.outcome) == "admit":
        effect = "supports"
    available = {"status": "available", "reference": reference, "effect": effect}
    return declared.declaration() | available
