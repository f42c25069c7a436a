"""The embedded decision point: it decides from the reviewed lock, and signs with its own key."""

from collections import defaultdict
from typing import NamedTuple

import msgspec

from ecl_sidecar.claim.lock import Lock, LockedServer, Mapped
from ecl_sidecar.claim.register import APPROVAL, CALLER, CONTROLS, GRANT, DecisionInput
from ecl_sidecar.clock import Clock
from ecl_sidecar.decision.bounds import out_of_bounds
from ecl_sidecar.decision.schemas import SchemaChecker
from ecl_sidecar.decision.verdict import (
    NO_AUTHORITY,
    OUT_OF_SCOPE,
    POLICY,
    SCHEMA_INVALID,
    UNCERTAIN_REPEAT,
    Verdict,
    deny,
)
from ecl_sidecar.ecl import trust as purposes
from ecl_sidecar.ecl.canonical import Json, canonical, digest_of, parse
from ecl_sidecar.ecl.envelope import open_envelope
from ecl_sidecar.ecl.findings import Invalid
from ecl_sidecar.ecl.messages import binding_of, decision_response
from ecl_sidecar.ecl.signing import Signed, Signer
from ecl_sidecar.ecl.times import instant
from ecl_sidecar.ecl.trust import TrustPolicy

_OWN_TASK_METHODS = ("tasks/get", "tasks/cancel")
_ADMIT = Verdict("admit", POLICY, "the grant is `allow`")


class Circumstances(NamedTuple):
    """What the gateway knows besides the request."""

    caller: Json
    """A reference to who asks, as the kernel or a bearer credential vouches."""
    stop: Verdict | None = None
    """A halt or a limit that holds for this call."""
    uncertain: bool = False
    """The same call had an unknown outcome."""
    standing: Json | None = None
    """An approval of the tool for a time, which is in force."""
    answer: Signed | None = None
    """The operator's answer to the challenge that this request continues."""


class _Entry(NamedTuple):
    server: LockedServer
    mapped: Mapped
    schema: bytes | None
    grant: Json


class DecisionPoint:
    def __init__(
        self, lock: Lock, lock_digest: Json, trust: TrustPolicy, signer: Signer, clock: Clock
    ) -> None:
        self._lock, self._trust, self._signer, self._clock = lock, trust, signer, clock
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
        self._entries = {
            mapped.mapping["mapping_id"]: _entry(server, mapped)
            for server in lock.servers.values()
            for mapped in (*server.tools.values(), *server.methods.values())
        }
        self.checkers: defaultdict[str, SchemaChecker] = defaultdict(SchemaChecker)

    async def judge(self, request: Json, known: Circumstances) -> Verdict:
        """An admit rests on the grant. Everything else can only make it stricter (DCMP2-053)."""
        _, binding = binding_of(request) or ("", {})
        entry = self._entries.get(binding.get("mapping_id", ""))
        if entry is None or not _as_mapped(request["action"], binding, entry.mapped.mapping):
            return deny(NO_AUTHORITY, "the mapping is not one that was reviewed")  # MG1-004
        controls, method = entry.mapped.controls, binding["method"]
        if known.stop:
            return known.stop
        if controls.grant == "deny":
            return deny(POLICY, "the grant is `deny`")
        if any(root not in entry.server.launch.root_list() for root in _roots(request)):
            return deny(OUT_OF_SCOPE, "it offers the server roots that the claim does not name")
        if method in _OWN_TASK_METHODS:
            return Verdict("admit", POLICY, "the task is the connection's own")
        verdict = _ADMIT
        if method != "tasks/update":
            verdict = (
                await self._on_arguments(entry, request["action"].get("parameters")) or verdict
            )
        if verdict.outcome == "deny":
            return verdict
        if known.answer:
            return self._on_answer(request, known.answer)
        if known.uncertain and not controls.safe_to_repeat:
            return Verdict("challenge", UNCERTAIN_REPEAT, "the same call had an unknown outcome")
        if verdict.outcome == "challenge" or controls.grant == "allow":
            return verdict
        if known.standing:
            return Verdict("admit", POLICY, f"the tool is approved until {known.standing['until']}")
        return Verdict("challenge", POLICY, "the grant is `ask`")

    async def _on_arguments(self, entry: _Entry, arguments: Json | None) -> Verdict | None:
        name, controls = entry.server.launch.name, entry.mapped.controls
        if not isinstance(arguments, dict):
            return deny(SCHEMA_INVALID, "the request does not carry its arguments")
        if entry.schema:
            mismatch = await self.checkers[name].mismatch(entry.schema, canonical(arguments))
            if mismatch:
                return deny(SCHEMA_INVALID, mismatch)
            if self._lock.claim.servers[name].require_read_back and not (
                controls.read_only or controls.read_back
            ):
                return deny(POLICY, "`require_read_back` is set, and the tool has no `read_back`")
        return out_of_bounds(controls, arguments)

    def _on_answer(self, request: Json, answer: Signed) -> Verdict:
        """An approval is one input of a fresh evaluation, for one request alone (DCMP2-057)."""
        now, event = self._clock.wall(), answer.payload["event"]
        operator = event["actor"]["id"].rpartition(":")[2]
        if event["operation"] != "approve":
            return deny(NO_AUTHORITY, f"{operator} rejected it")
        try:
            opened = open_envelope(answer.envelope(), self._trust, purpose=purposes.EVIDENCE_EVENT)
            for each in opened.signatures:
                key = each["key_id"], each["suite_id"]
                self._trust.acceptable_key(*key, purpose=purposes.APPROVAL, at=now)
        except Invalid as error:
            return Verdict("challenge", POLICY, f"the approval no longer holds: {error.id}")
        if now >= instant(event["expires_at"]):
            return Verdict("challenge", POLICY, "the approval has expired")
        if request.get("continues", {}).get("request_id") != event["target_id"]:
            return deny(NO_AUTHORITY, "the approval is for another request")
        return Verdict("admit", POLICY, f"{operator} approved it")

    def respond(self, request: Signed, known: Circumstances, verdict: Verdict) -> Signed:
        _, binding = binding_of(request.payload) or ("", {})
        entry = self._entries.get(binding.get("mapping_id", ""))
        admit = verdict.outcome == "admit"
        effect = "supports" if admit else "none"
        controls = [known.stop and known.stop.detail, known.uncertain, known.standing]
        state = {"uri": f"{self._lock.instance}:controls", "digest": digest_of(controls)}
        approval = {"uri": known.answer.id, "digest": known.answer.digest} if known.answer else None
        restricts = verdict is known.stop or verdict.reason == UNCERTAIN_REPEAT
        inputs = [
            _input(GRANT, entry and entry.grant, effect),
            _input(CALLER, known.caller, effect),
            _input(CONTROLS, state, "restricts" if restricts else effect),
            _input(APPROVAL, approval, effect),
        ]
        lifetime = request.payload["authority_request"]["requested_validity_seconds"]
        if verdict.outcome == "challenge":  # DCMP2-018: the deadline for an answer
            lifetime = self._lock.claim.limits.approval_seconds
        response = decision_response(
            request,
            verdict.outcome,
            issuer=self._signer.principal,
            policy=self.policy,
            reasons=[{"code": verdict.reason, "detail": verdict.detail[:2048]}],
            obligations=[],
            basis={"register": self._register, "inputs": inputs},
            at=self._clock.wall(),
            lifetime_seconds=lifetime,
        )
        return self._signer.sign(response)

    def close(self) -> None:
        for checker in self.checkers.values():
            checker.close()


def _entry(server: LockedServer, mapped: Mapped) -> _Entry:
    is_tool = server.tools.get(mapped.mapping["tool"]) is mapped
    schema = (
        canonical(parse(mapped.definition.encode()).get("inputSchema", {})) if is_tool else None
    )
    grant = digest_of(msgspec.to_builtins(mapped.controls))
    return _Entry(server, mapped, schema, {"uri": mapped.mapping["mapping_id"], "digest": grant})


def _as_mapped(action: Json, binding: Json, mapping: Json) -> bool:
    named = ("server_id", "server_name", "server_version", "tool", "tool_definition_digest")
    parameters = action.get("parameters")
    target = mapping.get("target_uri")
    if target is None and isinstance(parameters, dict):
        target = parameters.get(mapping["target_argument"])
    return (
        all(binding.get(name) == mapping[name] for name in named)
        and all(
            action[name] == mapping[name] for name in ("action_class", "operation", "risk_class")
        )
        and (action["target"]["uri"] == target or binding["method"].startswith("tasks/"))
    )


def _roots(request: Json) -> list[Json]:
    offered = request["constraints"].get("roots", [])
    return [{"uri": uri} for uri in (offered if isinstance(offered, list) else [offered])]


def _input(declared: DecisionInput, reference: Json | None, effect: str) -> Json:
    if reference is None:
        return declared.declaration() | {"status": "unavailable", "effect": "none"}
    return declared.declaration() | {
        "status": "available",
        "reference": reference,
        "effect": effect,
    }
