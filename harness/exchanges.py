"""Signed exchanges built with the product's own messages and events, for tests to alter."""

import base64
import contextlib
import copy
import hashlib

import orjson
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from ecl_sidecar.ecl import builders
from ecl_sidecar.ecl.attempt import NOT_WRITTEN, STATE_OF_OUTCOME, Attempt
from ecl_sidecar.ecl.bundle import verify_bundle
from ecl_sidecar.ecl.canonical import canonical, content, verbatim
from ecl_sidecar.ecl.envelope import parse_payload
from ecl_sidecar.ecl.extensions import MCP_BINDING, METHOD_BINDING
from ecl_sidecar.ecl.findings import Invalid
from ecl_sidecar.ecl.models import parse_as, to_json
from ecl_sidecar.ecl.models.common import Digest, Extension, PolicyReference, Principal
from ecl_sidecar.ecl.models.dcmp import Action, Obligation
from ecl_sidecar.ecl.models.ebmp import AnyBody
from ecl_sidecar.ecl.models.extensions import DecisionBasis, Discharge
from ecl_sidecar.ecl.record.responses import as_returned, terminal_state
from ecl_sidecar.ecl.refusals import CAUSE_OF_OUTCOME, Cause, Refusal
from ecl_sidecar.ecl.signing import ED25519, PAYLOAD_TYPES, Signed, Signer
from ecl_sidecar.ecl.timestamps import MILLISECOND, SECOND, instant, timestamp
from ecl_sidecar.ecl.trust import Trust, TrustPolicy
from ecl_sidecar.ecl.verification import verify_exchange


def digest(data):
    return to_json(Digest.of(data))


def digest_of(value):
    return digest(canonical(value))


def extension(identifier, value, critical=False):
    return {"id": identifier, "version": 1, "critical": critical, "value": value}


def typed(value, model):
    return parse_as(plain(value), model, "test's object")


def members_of(signed):
    return orjson.loads(signed.data)


def resign(signer, signed, members):
    """With a good signature on any JSON. If that is malformed, `payload` stays as it was."""
    data, payload = canonical(members), signed.payload
    with contextlib.suppress(Invalid):
        payload = parse_payload(plain(members))
    signature = signer.signature(PAYLOAD_TYPES[signed.payload.protocol], data)
    return Signed(payload, data, Digest.of(data), [signature])


START = instant("2027-01-01T12:00:00Z")
LATER = START + 3600 * SECOND
OWN = "ecl_sidecar_exchange_v1"
OTHER_DIGEST = digest(b"something else")
ACTOR = {"id": "urn:test:agent", "type": "ecl.principal.workload.v1"}
PERSON = {"id": "urn:test:operator", "type": "ecl.principal.human.v1"}
APPROVAL = {
    "id": "urn:test:obligation:approval",
    "type": "ecl.obligation.approval-record.v1",
    "value": {"approver": PERSON["id"]},
    "satisfaction": "before_release",
}
TOOL = {"name": "write_note", "inputSchema": {"type": "object"}}
RESULT = {"resultType": "complete", "content": [{"type": "text", "text": "Saved."}]}
PURPOSES = {
    "gateway": ["decision-request", "evidence-event"],
    "decision": ["decision-response"],
    "approval": ["evidence-event", "approval"],
    "observer": ["observation"],
}


def rule(name):
    return f"ecl.rule.{name}.v1"


def error(name):
    return f"ecl.error.{name}.v1"


def primary(report):
    return report.primary.id if report.primary else None


def at(milliseconds):
    return START + milliseconds * MILLISECOND


def time(milliseconds):
    return timestamp(at(milliseconds))


def b64(data):
    return base64.b64encode(data).decode()


DELETE = ...  # prints the same in every process, as the id of a test must


def edit(value, changes):
    """Sets members in place by dotted path. A function maps the old value to the new."""
    for path, new in changes.items():
        holder = value
        *steps, last = [int(step) if step.isdigit() else step for step in path.split(".")]
        for step in steps:
            holder = holder[step]
        if new is DELETE:
            del holder[last]
        else:
            holder[last] = new(holder[last]) if callable(new) else copy.deepcopy(new)
    return value


def plain(value):
    """A copy in which no two members share an object."""
    return orjson.loads(verbatim(value))


def private_key(name):
    return Ed25519PrivateKey.from_private_bytes(hashlib.sha256(name.encode()).digest())


POLICY = {
    "schema_version": "ecl_trust_policy_v1",
    "policy_id": "urn:test:trust-policy",
    "version": "1",
    "epoch": 1,
    "revocation_policy": "ecl.revocation.offline-bundle.v1",
    "keys": [
        {
            "key_id": f"urn:test:key:{name}",
            "suite_id": ED25519,
            "public_key": b64(private_key(name).public_key().public_bytes_raw()),
            "principal": f"urn:test:{name}",
            "purposes": [f"ecl.purpose.{purpose}.v1" for purpose in purposes],
            "valid_from": "2026-01-01T00:00:00Z",
        }
        for name, purposes in PURPOSES.items()
    ],
    "revocations": [],
}


def policy(changes):
    return TrustPolicy.load(canonical(edit(plain(POLICY), changes)))


TRUST = policy({})


class AlteringSigner(Signer):
    """Alters a payload just before it signs, so that every later object binds the altered one."""

    def __init__(self, name, changes, trust):
        principal = Principal(f"urn:test:{name}", "ecl.principal.service.v1")
        revocation = trust.document.revocation_policy
        super().__init__(
            private_key(name), f"urn:test:key:{name}", principal, trust.reference, revocation
        )
        self._changes = changes

    def sign(self, payload):
        signed = super().sign(payload)
        step = signed.id.removeprefix("urn:test:").replace("request:", "").removeprefix("1:")
        if step not in self._changes:
            return signed
        return resign(self, signed, edit(members_of(signed), self._changes[step]))


class Exchange:
    """One call that runs to the given ending.

    `changes` alters objects by step: request, response, approval, consumed, prepared, released,
    terminal, observation, and for a continuation `2:request` and so on.
    """

    def __init__(
        self,
        ending="answered",
        *,
        method="tools/call",
        params=None,
        answer=None,
        obligations=(),
        continued=False,
        trust=TRUST,
        changes=None,
    ):
        self.trust, self.signed, self.observations = trust, [], []
        self.signers = {name: AlteringSigner(name, changes or {}, trust) for name in PURPOSES}
        params = params or {"name": "write_note", "arguments": {"text": "hello", "count": 1}}
        self.call = {"jsonrpc": "2.0", "id": 7, "method": method, "params": params}
        self.answer = {"jsonrpc": "2.0", "id": 7} | (answer or {"result": RESULT})
        self._open(ending, continued)
        if ending in ("unavailable", "unbound", "unmapped", "unreadable"):
            return self._refuse_undecided(ending)
        outcome = ending if ending in STATE_OF_OUTCOME else "admit"
        response = self._decide(self.attempt, outcome, list(obligations))
        self.members["decision"] = {"status": "answered", "response": members_of(response)}
        if outcome == "admit":
            return self._release(ending, obligations)
        self._keep("terminal", self.attempt.terminal(at(50), STATE_OF_OUTCOME[outcome]))
        return self._refuse(CAUSE_OF_OUTCOME[outcome], self.attempt.request.id)

    def _open(self, ending, continued):
        gateway, call = self.signers["gateway"], self.call
        published = call["method"] in ("tools/call", "tasks/update")
        reviewed = {
            "mapping_id": "urn:test:mapping",
            "server_id": "urn:test:server",
            "server_name": "notes",
            "server_version": "1.0",
            "tool": "write_note",
            "tool_definition_digest": digest_of(TOOL),
        }
        action = {
            "action_class": "ecl.action.ai-proposed-operation.v1",
            "operation": "notes.write",
            "risk_class": "ecl.risk.high.v1",
        }
        profile, target = "ecl.evidence.standard.v1", "urn:test:notes"
        self.members = {
            "schema_version": "ecl_mcp_gateway_exchange_v1" if published else OWN,
            "mcp_revision": "2026-07-28",
            "server": {"id": "urn:test:server", "name": "notes", "version": "1.0"},
            "call": content(call).held(),
            "received_at": time(0),
            "mapping": reviewed | action | {"evidence_profile": profile, "target_uri": target},
            "tool_definition": TOOL,
        }
        arguments = call["params"].get("arguments", {})
        action |= {
            "required_evidence_profile": profile,
            "target": {"uri": target},
            "parameters": arguments,
            "parameters_digest": digest_of(arguments),
        }
        binding = extension(
            MCP_BINDING.id if published else METHOD_BINDING.id,
            reviewed
            | {"mcp_revision": "2026-07-28", "method": call["method"]}
            | {"params_digest": digest_of(call["params"])},
            critical=True,
        )

        if ending in ("unmapped", "unreadable"):  # It signs for a call that it never asks about.
            held = {"text_digest": digest(verbatim(call))}
            if ending == "unreadable":
                self.members |= {"call": dict(held), "schema_version": OWN}
            else:
                held |= {"params_digest": digest_of(call["params"]), "call_digest": digest_of(call)}
            binding = extension(METHOD_BINDING.id, held)

        def request(number):
            return builders.decision_request(
                gateway,
                f"urn:test:{number}",
                actor=typed(ACTOR, Principal),
                action=typed(action | {"action_id": "urn:test:action"}, Action),
                constraints={},
                extensions=[] if ending == "unbound" else [typed(binding, Extension)],
                at=at(0),
                validity_seconds=30,
            )

        asked = self._keep("decision_request", gateway.sign(request(1)))
        if continued:
            first = Attempt(gateway, asked)
            challenge = self._decide(first, "challenge", [])
            self.signed.append(first.terminal(at(10), "challenged"))
            again = builders.continuation(request(2), asked, challenge, self._approve(first))
            asked = self._keep("decision_request", gateway.sign(again))
        self.attempt = Attempt(gateway, asked)

    def _keep(self, role, signed):
        self.signed.append(signed)
        self.members[role] = members_of(signed)
        return signed

    def _decide(self, attempt, outcome, obligations):
        grant = {
            "input": "urn:test:input:grant",
            "class": "verifiable",
            "required": True,
            "status": "available",
            "effect": "supports" if outcome == "admit" else "restricts",
            "source": "urn:test:review",
            "reference": {"uri": "urn:test:lock", "digest": digest(b"lock")},
        }
        signer, register = (
            self.signers["decision"],
            {"uri": "urn:test:register", "digest": digest(b"register")},
        )
        response = builders.decision_response(
            signer,
            attempt.request,
            outcome,
            policy=PolicyReference("urn:test:policy", "1", Digest.of(b"policy")),
            reasons=[],
            obligations=typed(obligations, list[Obligation]),
            basis=typed({"register": register, "inputs": [grant]}, DecisionBasis),
            at=at(10),
            lifetime_seconds=15,
        )
        attempt.answered(signer.sign(response))
        self.signed.append(attempt.response)
        return attempt.response

    def _approve(self, attempt):
        event = {
            "kind": "intervention",
            "intervention_id": "urn:test:intervention",
            "actor": PERSON,
            "operation": "approve",
            "target_id": attempt.request.id,
            "authority": {"uri": "urn:test:operators"},
            "issued_at": time(10),
            "expires_at": time(60_000),
            "reason": {"code": "ecl.reason.policy.v1"},
        }
        workflow, signer = builders.workflow_after(attempt.request), self.signers["approval"]
        self.signed.append(
            builders.event_record(
                signer,
                "urn:test:approval",
                workflow,
                "human_intervention",
                typed(event, AnyBody),
                at(10),
                [],
            )
        )
        return self.signed[-1]

    def _discharge(self, obligation):
        approval = self._approve(self.attempt)
        proof = {
            "kind": "urn:test:proof-kind",
            "reference": approval.id,
            "digest": to_json(approval.digest),
            "issuer": "urn:test:approval",
            "obtained_at": time(25),
        }
        entry = {"obligation_id": obligation["id"], "type": obligation["type"], "proof": proof}
        return entry | {"result": "satisfied", "checked_at": time(26), "fresh_until": time(60_000)}

    def _release(self, ending, obligations):
        attempt, members = self.attempt, self.members
        members |= {"prior_uses": 0, "release_guard_milliseconds": 250}
        self.signed.append(attempt.consumed(at(20), 1))
        self._keep("prepared", attempt.prepared(at(21)))
        if ending == "cancelled":
            reason = error("expired")
            ended = attempt.terminal(at(50), "cancelled", reason=reason, residual=NOT_WRITTEN)
            self._keep("terminal", ended)
            return self._refuse(Cause.AUTHORIZATION_UNUSABLE, attempt.request.id, reason)
        if obligations:
            members["obligation_discharge"] = {"obligations": [self._discharge(obligations[0])]}
        discharge = obligations and typed(members["obligation_discharge"], Discharge)
        self._keep("released", attempt.released(at(30), 250, discharge))
        members["forwarded"] = {"request": members["call"], "forwarded_at": time(30)}
        if ending == "unanswered":
            self._keep("terminal", attempt.terminal(at(50), "unknown", residual="No answer."))
            return self._refuse(Cause.FORWARD_FAILED, None)
        answer, completed = content(self.answer), {"forward_completed_at": time(40)}
        state = terminal_state(self.answer)
        residual = "It asked for input." if state == "unknown" else ""
        ended = attempt.terminal(
            at(50),
            state,
            residual=residual,
            response_digest=Digest.of(answer.canonical),
            **completed,
        )
        self._keep("terminal", ended)
        members["forwarded"] |= completed
        returned = content(as_returned(self.answer)).held()
        members |= {"server_response": answer.held(), "returned": returned, "returned_at": time(60)}
        return None

    def _refuse_undecided(self, ending):
        cause = Cause.DECISION_UNAVAILABLE if ending == "unavailable" else Cause.NOT_MAPPED
        if ending == "unavailable":
            self.members["decision"] = {"status": "unavailable"}
        else:
            for name in ("decision_request", "mapping", "tool_definition"):
                del self.members[name]
        self._keep("terminal", self.attempt.terminal(at(50), "denied", reason=cause.reason))
        self._refuse(cause, None)

    def _refuse(self, cause, request_id, reason=None):
        returned = Refusal(cause, "Refused.", "Ask the operator.", reason).response(7, request_id)
        self.members |= {"returned": returned, "returned_at": time(60)}

    def observe(self, effect):
        """Adds an observer's confirmation of an effect of the terminal event."""
        signer = self.signers["observer"]
        event = {
            "kind": "verification",
            "verifier": signer.principal,
            "subject": effect,
            "decision": "pass",
            "rules": ["ecl.rule.effect-observed.v1"],
            "findings": [],
            "registry_snapshot": {"uri": "urn:test:registry", "digest": digest(b"registry")},
            "evidence_boundary": "It read the note back.",
        }
        workflow, name = builders.workflow_after(self.attempt.last), "urn:test:observation"
        seen = builders.event_record(
            signer, name, workflow, "verification", typed(event, AnyBody), at(70), []
        )
        self.observations.append(seen)
        return self

    def record(self, changes=None):
        return verbatim(edit(plain(self.members), changes or {}))

    def bundle(self, changes=None, without=()):
        kept = [one for one in self.signed if not one.id.endswith(tuple(without))]
        bundle = {
            "schema_version": "ecl_evidence_bundle_v1",
            "envelopes": [one.envelope() for one in kept],
            "observations": [one.envelope() for one in self.observations],
        }
        return verbatim(edit(plain(bundle), changes or {}))

    def verify(self, changes=None):
        """The report on the bundle and the record, which `changes` alters."""
        return verify_exchange(self.record(changes), self.bundle(), Trust(self.trust, [], LATER))

    def verify_bundle(self, changes=None, without=()):
        return verify_bundle(self.bundle(changes, without), Trust(self.trust, [], LATER))
