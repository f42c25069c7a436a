"""Obtaining and checking the proofs of pre-release obligations (MG1-013)."""

from typing import NamedTuple

import msgspec

from ecl_sidecar.claim.model import Obligation as Declared
from ecl_sidecar.claim.register import operator_uri
from ecl_sidecar.decision.http_binding import wait_out_skew
from ecl_sidecar.decision.remote import NoAnswer
from ecl_sidecar.ecl import trust as purposes
from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.dcmp import OBLIGATION_OF_VERIFIER, deferred_witness, same_attempt
from ecl_sidecar.ecl.ebmp import links_to
from ecl_sidecar.ecl.envelope import open_envelope
from ecl_sidecar.ecl.findings import OBLIGATION_UNPROVEN, Invalid
from ecl_sidecar.ecl.models import to_json
from ecl_sidecar.ecl.models.common import Payload
from ecl_sidecar.ecl.models.dcmp import Obligation
from ecl_sidecar.ecl.models.ebmp import Intervention, Verification
from ecl_sidecar.ecl.models.extensions import Discharge, DischargeEntry, Proof
from ecl_sidecar.ecl.obligations import named_issuer, proof_problem
from ecl_sidecar.ecl.refusals import Cause, Refusal
from ecl_sidecar.ecl.signing import Signed
from ecl_sidecar.ecl.timestamps import SECOND, instant, timestamp
from ecl_sidecar.evidence.entries import Role
from ecl_sidecar.evidence.journal import new_id
from ecl_sidecar.gateway.context import Gateway
from ecl_sidecar.gateway.pipeline import approval
from ecl_sidecar.gateway.pipeline.authorize import Decision, ask_service
from ecl_sidecar.gateway.pipeline.bind import BoundCall
from ecl_sidecar.gateway.pipeline.exchange import Exchange
from ecl_sidecar.text import brief
from ecl_sidecar.wire import rpc

_KINDS = "https://externalcontrollayer.ai/ns/proof-kind/"


class _Verifier(NamedTuple):
    purpose: str
    role: Role
    kind: str
    explanation: str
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


def unproven(why: str, detail: str = "") -> Refusal:
    return Refusal(Cause.OBLIGATION_UNPROVEN, why, "Tell the user.", detail=detail)


def _invalid(why: str) -> Invalid:
    return Invalid(OBLIGATION_UNPROVEN, why)


class Prover:
    """Discharges the pre-release obligations of one admit. Its public methods raise -31010."""

    def __init__(
        self, gateway: Gateway, exchange: Exchange, bound: BoundCall, admit: Decision
    ) -> None:
        self._gateway, self._exchange, self._bound, self._admit = gateway, exchange, bound, admit
        self._request, self._response = admit.attempt.request, admit.response
        self._declared, self._clock = exchange.policy.lock.claim.obligations, gateway.clock
        self._carried = {admit.response.id: admit.response.digest}

    def check_declared(self, obligations: list[Obligation]) -> None:
        """Checks that the claim declares a way to prove each. It asks nobody."""
        for obligation in obligations:
            if undeclared := self._undeclared(obligation):
                why = "The decision carries an obligation that the claim does not declare."
                raise unproven(why, f"The claim does not declare {brief(undeclared, 300)}.")

    def _undeclared(self, obligation: Obligation) -> str | None:
        declared, value = self._declared.get(obligation.type), obligation.value
        if declared is None:
            return f"the obligation type {obligation.type}"
        if declared.verifier == "approval":
            approver = rpc.member(value, "approver")
            known = isinstance(approver, str) and (declared.url or approver in declared.approvers)
            return None if known else f"the approver {approver}"
        if not isinstance(value, str) or (declared.witnesses and value not in declared.witnesses):
            return f"a source for the witness {value}"
        source = named_issuer(obligation, self._response.payload)
        return f"the issuer {source}" if source and source not in declared.issuers else None

    async def discharge(self, obligations: list[Obligation]) -> Discharge:
        """Approvals come first, so that no witness goes stale while a person thinks."""
        witness = deferred_witness(self._response.payload)
        deferred = OBLIGATION_OF_VERIFIER["witness"], witness.reference.uri if witness else None
        entries: dict[int, DischargeEntry] = {}
        witnessed: DischargeEntry | None = None
        for place, obligation in sorted(
            enumerate(obligations), key=lambda each: self._declared[each[1].type].verifier
        ):
            is_deferred = (obligation.type, obligation.value) == deferred
            if is_deferred and witnessed and obligation.id == obligation.value:  # a shared proof
                entries[place] = msgspec.structs.replace(witnessed, obligation_id=obligation.id)
                continue
            entries[place] = await self._prove(obligation, self._declared[obligation.type])
            witnessed = entries[place] if is_deferred else witnessed
        return Discharge(obligations=[entries[place] for place in sorted(entries)])

    async def _prove(self, obligation: Obligation, declared: Declared) -> DischargeEntry:
        verifier = _VERIFIERS[declared.verifier]
        try:
            obtain = self._from_source if declared.url else self._from_operator
            envelope = await obtain(obligation, declared)
            obtained = self._clock.wall()
            proof = open_envelope(envelope, self._exchange.policy.trust, purpose=verifier.purpose)
            await wait_out_skew(self._clock, proof.payload.time)
            entry = self._check(proof, obligation, declared, obtained)
        except (NoAnswer, Invalid) as error:
            why = error.detail if isinstance(error, Invalid) else f"Its source {error}."
            detail = f"The {declared.verifier} was not proven. {brief(why, 600)}"
            raise unproven(verifier.explanation, detail) from None
        self._exchange.add(verifier.role, proof)
        return entry

    async def _from_source(self, obligation: Obligation, declared: Declared) -> Json:
        question = {
            "format": 1,
            "obligation": to_json(obligation),
            "request": self._request.envelope(),
            "response": self._response.envelope(),
        }
        seconds = declared.timeout_seconds
        return await ask_service(self._gateway, self._exchange, obligation.type, question, seconds)

    async def _from_operator(self, obligation: Obligation, declared: Declared) -> Json:
        """The answer binds this request, so it cannot wait for a later call as a challenge can."""
        approvals, exchange = self._gateway.approvals, self._exchange
        approver, authorization = obligation.value["approver"], self._response.payload.authorization
        operator = declared.approvers[approver]
        why = f"the decision needs the approval of {operator}"
        deadline = instant(authorization.valid_until) if authorization else 0
        pending = approval.new_pending(exchange, self._bound, self._admit, why, deadline)
        if self._gateway.stop_verdict():
            raise _invalid("The gateway is halted or stopping.")
        most = exchange.policy.limits.pending_approvals
        if not approvals.has_room(
            pending.question.server, pending.weight, most, self._clock.wall()
        ):
            why = "No more calls can wait for approval (`pending_approvals`, or their size)."
            raise _invalid(why)
        # A second approval of one call needs an id of its own.
        first = len(self._carried) == 1 and not self._request.payload.continues
        pending.id = pending.fingerprint = exchange.id if first else new_id()
        pending.approver = approver, operator_uri(self._gateway.instance, operator)
        approvals.add(pending)
        try:
            await approval.wait_for_answer(exchange, pending)
            ended = "The request was withdrawn." if pending.ended.is_set() else ""
        finally:
            approvals.withdraw(pending)
        if pending.answer is None:
            raise _invalid(
                exchange.call.withdrawn or ended or f"{operator} gave no answer in time."
            )
        if not pending.approved:
            raise _invalid("The operator rejected it.")
        return pending.answer.envelope()

    def _check(
        self, proof: Signed[Payload], obligation: Obligation, declared: Declared, obtained: int
    ) -> DischargeEntry:
        """The proof's entry in the discharge. Raises `Invalid`."""
        verifier = _VERIFIERS[declared.verifier]
        issuer, now = proof.payload.author, self._clock.wall()
        if issuer not in (declared.issuers or [self._exchange.policy.approver.principal.id]):
            raise _invalid(f"The claim does not accept {issuer} as its issuer.")
        again = self._carried.get(proof.id) == proof.digest
        if proof.digest.value in self._gateway.used_proofs and not again:
            raise _invalid("The proof was already used.")
        trust = self._gateway.policies.current().trust  # a key may have been revoked meanwhile
        keys = trust.acceptable_keys(proof.signatures, purpose=verifier.purpose, at=now)
        if (said := _answer_in(proof)) not in (None, "pass", "approve"):
            raise _invalid(f"{issuer} answered `{said}`.")
        fresh_until = _fresh_until(proof, declared)
        entry = DischargeEntry(
            obligation_id=obligation.id,
            type=obligation.type,
            result="satisfied",
            proof=Proof(
                kind=verifier.kind,
                reference=proof.id,
                digest=proof.digest,
                issuer=issuer,
                obtained_at=timestamp(min(obtained, now)),
            ),
            checked_at=timestamp(now),
            fresh_until=timestamp(fresh_until),
        )
        kind = OBLIGATION_OF_VERIFIER[declared.verifier]
        if problem := proof_problem(
            entry,
            proof,
            keys,
            obligation=msgspec.structs.replace(obligation, type=kind),
            request=self._request,
            response=self._response.payload,
            latest_write=instant(entry.checked_at),  # the release checks again, with the guard
        ):
            raise _invalid(problem)
        if now >= fresh_until:
            raise _invalid("The proof is stale.")
        if now < proof.payload.time:
            raise _invalid("It is dated in the future.")
        if not again:
            self._check_fits_bundle(proof, is_own=not declared.url)
        self._carried[proof.id] = proof.digest
        self._gateway.used_proofs.use(proof.digest.value, now, fresh_until)
        return entry

    def _check_fits_bundle(self, proof: Signed[Payload], is_own: bool) -> None:
        """A proof that would make the exchange's bundle invalid or incomplete is refused."""
        workflow = proof.payload.workflow
        ours = proof.id.startswith(f"{self._gateway.instance.urn}:")
        if proof.id in self._carried or (ours and not is_own):
            raise _invalid("The proof's id is taken, or is one of the gateway's own.")
        messages: list[Signed[Payload]] = [self._request, self._response]
        earlier = [each for each in messages if links_to(proof.payload, each)]
        if (
            len(earlier) != len(workflow.causal_predecessors)
            or not same_attempt(proof.payload, self._request.payload)
            or any(each.payload.workflow.sequence >= workflow.sequence for each in earlier)
        ):
            raise _invalid("The proof does not follow the request in its workflow.")


def _answer_in(proof: Signed[Payload]) -> str | None:
    if witness := proof.of_event(Verification):
        return witness.payload.event.decision
    return answer.payload.event.operation if (answer := proof.of_event(Intervention)) else None


def _fresh_until(proof: Signed[Payload], declared: Declared) -> int:
    longest = declared.max_age_seconds * SECOND
    if (answer := proof.of_event(Intervention)) is None:
        return proof.payload.time + longest
    given = min(proof.payload.time, instant(answer.payload.event.issued_at))
    return min(given + longest, instant(answer.payload.event.expires_at))
