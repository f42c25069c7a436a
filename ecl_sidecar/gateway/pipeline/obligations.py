"""Obtaining and checking the proofs of pre-release obligations (MG1-013)."""

from typing import NamedTuple

from ecl_sidecar.claim.model import Obligation
from ecl_sidecar.claim.register import operator_uri
from ecl_sidecar.decision.approvals import Pending, weight_of
from ecl_sidecar.decision.http_binding import wait_out_skew
from ecl_sidecar.decision.remote import NoAnswer
from ecl_sidecar.ecl import obligations as shared
from ecl_sidecar.ecl import trust as purposes
from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.dcmp import OBLIGATION_OF_VERIFIER, deferred_witness, same_attempt
from ecl_sidecar.ecl.ebmp import names
from ecl_sidecar.ecl.envelope import open_envelope
from ecl_sidecar.ecl.events import Attempt
from ecl_sidecar.ecl.findings import OBLIGATION_UNPROVEN, Invalid
from ecl_sidecar.ecl.refusals import Refusal
from ecl_sidecar.ecl.semantics import author, own_time
from ecl_sidecar.ecl.signing import Signed
from ecl_sidecar.ecl.timestamps import SECOND, instant, timestamp
from ecl_sidecar.evidence.entries import Role
from ecl_sidecar.evidence.journal import new_id
from ecl_sidecar.gateway.context import Gateway, Session
from ecl_sidecar.gateway.pipeline import approval
from ecl_sidecar.gateway.pipeline.authorize import ask_service
from ecl_sidecar.gateway.pipeline.bind import Bound
from ecl_sidecar.gateway.pipeline.exchange import Exchange
from ecl_sidecar.gateway.pipeline.release import unproven
from ecl_sidecar.text import brief
from ecl_sidecar.wire import rpc

_KINDS = "https://externalcontrollayer.ai/ns/proof-kind/"


class _Verifier(NamedTuple):
    purpose: str
    role: Role
    kind: str
    told: str
    """What the agent learns of a failure."""


_VERIFIERS = {
    "approval": _Verifier(
        purposes.EVIDENCE_EVENT,
        "proof",
        f"{_KINDS}approval-event",
        "This call needs a person's approval, and none was given for it.",
    ),
    "witness": _Verifier(
        purposes.OBSERVATION,
        "observation",
        f"{_KINDS}witness-observation",
        "This call needs a witness to confirm a state first, and none did.",
    ),
}


def _bad(why: str) -> Invalid:
    return Invalid(OBLIGATION_UNPROVEN, why)


class Proofs:
    """For one admit."""

    def __init__(
        self,
        gateway: Gateway,
        session: Session,
        exchange: Exchange,
        bound: Bound,
        attempt: Attempt,
        admit: Signed,
    ) -> None:
        self._gateway, self._session, self._exchange = gateway, session, exchange
        self._bound, self._request, self._admit = bound, attempt.request, admit
        self._declared, self._clock = exchange.policy.lock.claim.obligations, gateway.clock
        self._carried = {admit.id: admit.digest}

    def check_declared(self, obligations: list[Json], response: Signed) -> None:
        for obligation in obligations:
            if lacking := self._lacking(obligation, response.payload):
                why = "The decision carries an obligation that the claim does not declare."
                raise unproven(why, f"The claim does not declare {brief(lacking, 300)}.")

    def _lacking(self, obligation: Json, response: Json) -> str | None:
        declared, value = self._declared.get(obligation["type"]), obligation["value"]
        if declared is None:
            return f"the obligation type {obligation['type']}"
        if declared.verifier == "approval":
            approver = rpc.member(value, "approver")
            known = isinstance(approver, str) and (declared.url or approver in declared.approvers)
            return None if known else f"the approver {approver}"
        if not isinstance(value, str) or (declared.witnesses and value not in declared.witnesses):
            return f"a source for the witness {value}"
        source = shared.named_issuer(obligation, response)
        return f"the issuer {source}" if source and source not in declared.issuers else None

    async def discharge(self, obligations: list[Json], exchange: Exchange) -> list[Json]:
        """Approvals come first, so that no witness goes stale while a person thinks."""
        witness = deferred_witness(self._admit.payload)
        deferred = witness and witness.reference.uri
        entries: dict[int, Json] = {}
        witnessed: Json | None = None
        for place, obligation in sorted(
            enumerate(obligations), key=lambda each: self._declared[each[1]["type"]].verifier
        ):
            of_deferred = (obligation["type"], obligation["value"]) == (
                OBLIGATION_OF_VERIFIER["witness"],
                deferred,
            )
            if of_deferred and witnessed and obligation["id"] == deferred:
                entries[place] = witnessed | {"obligation_id": deferred}
                continue
            entries[place] = await self._prove(obligation, self._declared[obligation["type"]])
            witnessed = entries[place] if of_deferred else witnessed
        return [entries[place] for place in sorted(entries)]

    async def _prove(self, obligation: Json, declared: Obligation) -> Json:
        verifier = _VERIFIERS[declared.verifier]
        try:
            obtain = self._from_source if declared.url else self._from_operator
            envelope = await obtain(obligation, declared)
            obtained = self._clock.wall()
            proof = open_envelope(envelope, self._exchange.policy.trust, purpose=verifier.purpose)
            await wait_out_skew(self._clock, own_time(proof.payload))
            entry = self._checked(proof, obligation, declared, obtained)
        except NoAnswer as error:
            raise self._refusal(declared, f"Its source {error}.") from None
        except Invalid as invalid:
            raise self._refusal(declared, invalid.detail) from None
        self._exchange.add(verifier.role, proof)
        return entry

    def _refusal(self, declared: Obligation, why: str) -> Refusal:
        detail = f"The {declared.verifier} was not proven. {brief(why, 600)}"
        return unproven(_VERIFIERS[declared.verifier].told, detail)

    async def _from_source(self, obligation: Json, declared: Obligation) -> Json:
        gateway, exchange = self._gateway, self._exchange
        question = {
            "format": 1,
            "obligation": obligation,
            "request": self._request.envelope(),
            "response": self._admit.envelope(),
        }
        return await ask_service(
            gateway, exchange, obligation["type"], question, declared.timeout_seconds
        )

    async def _from_operator(self, obligation: Json, declared: Obligation) -> Json:
        """The answer binds this request, so it cannot wait for a later call as a challenge can."""
        approvals, exchange = self._gateway.approvals, self._exchange
        weight, most = weight_of(exchange.call.line), exchange.policy.limits.pending_approvals
        if self._gateway.store.state.halt or self._gateway.stopping:
            raise _bad("The gateway is halted or stopping.")
        if not approvals.has_room(weight, most, self._clock.wall()):
            raise _bad("No more calls can wait for approval (`pending_approvals`, or their size).")
        approver = obligation["value"]["approver"]
        operator = declared.approvers[approver]
        why = f"the decision needs the approval of {operator}"
        about = approval.about(self._session, exchange, self._bound, why)
        deadline = instant(self._admit.payload["authorization"]["valid_until"])
        # A second approval of one call needs an id of its own.
        first = len(self._carried) == 1 and "continues" not in self._request.payload
        name = exchange.id if first else new_id()
        pending = Pending(name, name, about, self._request, self._admit, None, deadline, weight)
        pending.approver = approver, operator_uri(self._gateway.instance, operator)
        approvals.add(pending)
        try:
            await approval.wait_for_answer(self._session, exchange, pending)
            lapse = "The request was withdrawn." if pending.ended.is_set() else ""
        finally:
            approvals.withdraw(pending)
        if pending.answer is None:
            raise _bad(exchange.call.withdrawn or lapse or f"{operator} gave no answer in time.")
        if not pending.approved:
            raise _bad("The operator rejected it.")
        return pending.answer.envelope()

    def _checked(
        self, proof: Signed, obligation: Json, declared: Obligation, obtained: int
    ) -> Json:
        """The proof's entry in the discharge. Raises `Invalid`."""
        policy, record, now = self._exchange.policy, proof.payload, self._clock.wall()
        verifier, issuer = _VERIFIERS[declared.verifier], author(record)
        if issuer not in (declared.issuers or [policy.approver.principal["id"]]):
            raise _bad(f"The claim does not accept {issuer} as its issuer.")
        again = self._carried.get(proof.id) == proof.digest
        if proof.digest["value"] in self._gateway.used_proofs and not again:
            raise _bad("The proof was already used.")
        trust = self._gateway.policies.current().trust  # a key may have been revoked meanwhile
        keys = trust.acceptable_keys(proof.signatures, purpose=verifier.purpose, at=now)
        said = record.get("event", {}).get("decision") or record.get("event", {}).get("operation")
        if said and said not in ("pass", "approve"):
            raise _bad(f"{issuer} answered `{said}`.")
        fresh_until = _fresh_until(record, declared)
        entry = {
            "obligation_id": obligation["id"],
            "type": obligation["type"],
            "result": "satisfied",
            "proof": {
                "kind": verifier.kind,
                "reference": proof.id,
                "digest": proof.digest,
                "issuer": issuer,
                "obtained_at": timestamp(min(obtained, now)),
            },
            "checked_at": timestamp(now),
            "fresh_until": timestamp(fresh_until),
        }
        if problem := shared.proof_problem(
            entry,
            proof,
            keys,
            obligation=obligation | {"type": OBLIGATION_OF_VERIFIER[declared.verifier]},
            request=self._request,
            response=self._admit.payload,
            # As if it were released now. The release order checks again, with the guard.
            released={"observed_at": entry["checked_at"], "event": {"release_guard_ms": 0}},
        ):
            raise _bad(problem)
        if not own_time(record) <= now < fresh_until:
            raise _bad(
                "The proof is stale." if now >= fresh_until else "It is dated in the future."
            )
        if not again:
            self._check_fit(proof, is_own=not declared.url)
        self._carried[proof.id] = proof.digest
        self._gateway.used_proofs.use(proof.digest["value"], now, fresh_until)
        return entry

    def _check_fit(self, proof: Signed, is_own: bool) -> None:
        """A proof that would make the exchange's bundle invalid or incomplete is refused."""
        record, workflow = proof.payload, proof.payload["workflow"]
        ours = proof.id.startswith(f"{self._gateway.instance.urn}:")
        if proof.id in self._carried or (ours and not is_own):
            raise _bad("The proof's id is taken, or is one of the gateway's own.")
        earlier = [each for each in (self._request, self._admit) if names(record, each)]
        if (
            len(earlier) != len(workflow["causal_predecessors"])
            or not same_attempt(record, self._request.payload)
            or any(each.payload["workflow"]["sequence"] >= workflow["sequence"] for each in earlier)
        ):
            raise _bad("The proof does not follow the request in its workflow.")


def _fresh_until(record: Json, declared: Obligation) -> int:
    longest, event = declared.max_age_seconds * SECOND, record.get("event", {})
    if "expires_at" not in event:
        return own_time(record) + longest
    given = min(own_time(record), instant(event["issued_at"]))
    return min(given + longest, instant(event["expires_at"]))
