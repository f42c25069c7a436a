"""The discharge of pre-release obligations, and the proofs that it carries (EBMP2-070)."""

from collections.abc import Sequence
from typing import TypeGuard

from ecl_sidecar.ecl.dcmp import (
    APPROVAL_OBLIGATION,
    WITNESS_OBLIGATION,
    deferred_witness,
    pre_release_obligations,
)
from ecl_sidecar.ecl.ebmp import links_to
from ecl_sidecar.ecl.extensions import DISCHARGE
from ecl_sidecar.ecl.models.common import Payload
from ecl_sidecar.ecl.models.dcmp import DecisionRequest, DecisionResponse, Obligation
from ecl_sidecar.ecl.models.ebmp import Event, Execution, Intervention, Verification, is_event
from ecl_sidecar.ecl.models.extensions import DischargeEntry
from ecl_sidecar.ecl.signing import Signed
from ecl_sidecar.ecl.timestamps import MILLISECOND, instant
from ecl_sidecar.ecl.trust import APPROVAL, Key


def entries_of(released: Event[Execution]) -> list[DischargeEntry]:
    discharge = DISCHARGE.of(released)
    return discharge.obligations if discharge else []


def obligation_of(entry: DischargeEntry, response: DecisionResponse) -> Obligation | None:
    for obligation in pre_release_obligations(response) + response.obligations:
        if obligation.id == entry.obligation_id and obligation.type == entry.type:
            return obligation
    return None


def undischarged(entries: list[DischargeEntry], response: DecisionResponse) -> list[str]:
    """The identifiers of the pre-release obligations that have no entry."""
    listed = {(entry.obligation_id, entry.type) for entry in entries}
    pending = pre_release_obligations(response)
    return [one.id for one in pending if (one.id, one.type) not in listed]


def write_deadline(released: Event[Execution]) -> int:
    """The last instant at which a release may begin to write the call."""
    return released.time + (released.event.release_guard_ms or 0) * MILLISECOND


def listing_problem(released: Event[Execution], response: DecisionResponse) -> str | None:
    """Conditions 1 to 4."""
    entries = entries_of(released)
    if missing := undischarged(entries, response):
        return f"The release records no discharge of {missing[0]}."
    if len({(entry.obligation_id, entry.type) for entry in entries}) < len(entries):
        return "The discharge names an obligation twice."
    for entry in entries:
        name, checked = entry.obligation_id, instant(entry.checked_at)
        if not obligation_of(entry, response):
            return f"The discharge names {name}, which the decision does not carry."
        if not response.time <= checked <= released.time:
            return f"The proof of {name} was not checked between the decision and the release."
        if instant(entry.proof.obtained_at) > checked:
            return f"The proof of {name} was checked before it was obtained."
    return None


def staleness_problem(released: Event[Execution]) -> str | None:
    """The first test of condition 7."""
    for entry in entries_of(released):
        if entry.fresh_until and instant(entry.fresh_until) <= write_deadline(released):
            return f"The proof of {entry.obligation_id} was no longer fresh at the release."
    return None


def named_issuer(obligation: Obligation, response: DecisionResponse) -> str | None:
    """The source that the decision gives for the witness of an obligation, if any."""
    witness = deferred_witness(response)
    if witness and (obligation.type, obligation.value) == (
        WITNESS_OBLIGATION,
        witness.reference.uri,
    ):
        return witness.source or None
    return None


def approves(record: Payload, request_id: str) -> TypeGuard[Event[Intervention]]:
    if not is_event(record, Intervention):
        return False
    return record.event.operation == "approve" and record.event.target_id == request_id


def signer_problem(keys: Sequence[Key], request: DecisionRequest, *, approval: bool) -> str | None:
    """Condition 5, apart from the issuer."""
    for key in keys:
        if key.principal == request.actor.id:
            return f"The key {key.key_id} signs a proof for its own request."
        if approval and APPROVAL not in key.purposes:
            return f"The key {key.key_id} signs an approval without the purpose to."
    return None


def proof_problem(
    entry: DischargeEntry,
    proof: Signed[Payload],
    keys: Sequence[Key],
    *,
    obligation: Obligation,
    request: Signed[DecisionRequest],
    response: DecisionResponse,
    latest_write: int,
) -> str | None:
    """Conditions 5 to 8, for a proof that the bundle carries in a valid envelope."""
    name, record = entry.obligation_id, proof.payload
    approval = obligation.type == APPROVAL_OBLIGATION
    if entry.proof.digest != proof.digest:
        return f"The discharge gives the proof of {name} another digest."
    if not _admitted_as_proof(record, obligation, request.id) or not links_to(record, request):
        return f"The proof of {name} is not of that obligation and this request."
    issuer = named_issuer(obligation, response)
    if issuer and any(key.principal != issuer for key in keys):
        return f"The proof of {name} is not signed by {issuer}."
    if is_event(record, Intervention):
        expires = instant(record.event.expires_at)
        if expires <= latest_write:
            return f"The proof of {name} had expired at the release."
        if entry.fresh_until and instant(entry.fresh_until) > expires:
            return f"The discharge holds the proof of {name} fresh past its expiry."
    return signer_problem(keys, request.payload, approval=approval)


def _admitted_as_proof(record: Payload, obligation: Obligation, request_id: str) -> bool:
    value = obligation.value
    if obligation.type == APPROVAL_OBLIGATION:
        approver = value.get("approver") if isinstance(value, dict) else None
        return approves(record, request_id) and record.event.actor.id == approver
    if obligation.type == WITNESS_OBLIGATION:
        seen = record.event if is_event(record, Verification) else None
        return seen is not None and seen.decision == "pass" and seen.subject.uri == value
    return isinstance(record, Event)
