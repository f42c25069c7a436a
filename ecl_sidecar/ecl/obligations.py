"""The discharge of pre-release obligations, and the proofs that it carries (EBMP2-070)."""

from collections.abc import Sequence

from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.dcmp import (
    APPROVAL_OBLIGATION,
    WITNESS_OBLIGATION,
    deferred_witness,
    pre_release_obligations,
)
from ecl_sidecar.ecl.ebmp import names
from ecl_sidecar.ecl.extensions import DISCHARGE, extension
from ecl_sidecar.ecl.signing import Signed
from ecl_sidecar.ecl.timestamps import MILLISECOND, instant
from ecl_sidecar.ecl.trust import APPROVAL, Key


def entries_of(released: Json) -> list[Json]:
    entries: list[Json] = extension(released, DISCHARGE).get("obligations", [])
    return entries


def obligation_of(entry: Json, response: Json) -> Json | None:
    carried: list[Json] = pre_release_obligations(response) + response["obligations"]
    for obligation in carried:
        if obligation["id"] == entry["obligation_id"] and obligation["type"] == entry["type"]:
            return obligation
    return None


def undischarged(entries: list[Json], response: Json) -> list[str]:
    """The identifiers of the pre-release obligations that have no entry."""
    listed = {(entry["obligation_id"], entry["type"]) for entry in entries}
    pending = pre_release_obligations(response)
    return [one["id"] for one in pending if (one["id"], one["type"]) not in listed]


def _latest_write(released: Json) -> int:
    guard_ms: int = released["event"]["release_guard_ms"]
    return instant(released["observed_at"]) + guard_ms * MILLISECOND


def discharge_problem(released: Json, response: Json) -> str | None:
    """The conditions that need no proof at hand: 1 to 4, and the first test of 7."""
    return listing_problem(released, response) or staleness_problem(released)


def listing_problem(released: Json, response: Json) -> str | None:
    """Conditions 1 to 4."""
    entries = entries_of(released)
    if missing := undischarged(entries, response):
        return f"The release records no discharge of {missing[0]}."
    if len({(entry["obligation_id"], entry["type"]) for entry in entries}) < len(entries):
        return "The discharge names an obligation twice."
    for entry in entries:
        name, checked = entry["obligation_id"], instant(entry["checked_at"])
        if not obligation_of(entry, response):
            return f"The discharge names {name}, which the decision does not carry."
        if not instant(response["issued_at"]) <= checked <= instant(released["observed_at"]):
            return f"The proof of {name} was not checked between the decision and the release."
        if instant(entry["proof"]["obtained_at"]) > checked:
            return f"The proof of {name} was checked before it was obtained."
    return None


def staleness_problem(released: Json) -> str | None:
    """The first test of condition 7."""
    for entry in entries_of(released):
        if "fresh_until" in entry and instant(entry["fresh_until"]) <= _latest_write(released):
            return f"The proof of {entry['obligation_id']} was no longer fresh at the release."
    return None


def named_issuer(obligation: Json, response: Json) -> str | None:
    """The source that the decision gives for the witness of an obligation, if any."""
    witness = deferred_witness(response)
    if witness and obligation["type"] == WITNESS_OBLIGATION:
        source: str | None = witness.get("source")
        return source if obligation["value"] == witness["reference"]["uri"] else None
    return None


def approves(record: Json, request_id: str) -> bool:
    event = record.get("event", {})
    is_approval = (
        record.get("event_type") == "human_intervention" and event["operation"] == "approve"
    )
    return bool(is_approval and event["target_id"] == request_id)


def signer_problem(keys: Sequence[Key], request: Json, *, approval: bool) -> str | None:
    """Condition 5, apart from the issuer."""
    for key in keys:
        if key.principal == request["actor"]["id"]:
            return f"The key {key.key_id} signs a proof for its own request."
        if approval and APPROVAL not in key.purposes:
            return f"The key {key.key_id} signs an approval without the purpose to."
    return None


def proof_problem(
    entry: Json,
    proof: Signed,
    keys: Sequence[Key],
    *,
    obligation: Json,
    request: Signed,
    response: Json,
    released: Json,
) -> str | None:
    """Conditions 5 to 8, for a proof that the bundle carries in a valid envelope."""
    name, record = entry["obligation_id"], proof.payload
    approval = obligation["type"] == APPROVAL_OBLIGATION
    if entry["proof"]["digest"] != proof.digest:
        return f"The discharge gives the proof of {name} another digest."
    if not _admitted_as_proof(record, obligation, request.id) or not names(record, request):
        return f"The proof of {name} is not of that obligation and this request."
    issuer = named_issuer(obligation, response)
    if issuer and any(key.principal != issuer for key in keys):
        return f"The proof of {name} is not signed by {issuer}."
    if record["event_type"] == "human_intervention":
        expires = instant(record["event"]["expires_at"])
        if expires <= _latest_write(released):
            return f"The proof of {name} had expired at the release."
        if "fresh_until" in entry and instant(entry["fresh_until"]) > expires:
            return f"The discharge holds the proof of {name} fresh past its expiry."
    return signer_problem(keys, request.payload, approval=approval)


def _admitted_as_proof(record: Json, obligation: Json, request_id: str) -> bool:
    if "event" not in record:
        return False
    event, value = record["event"], obligation["value"]
    if obligation["type"] == APPROVAL_OBLIGATION:
        approver = value.get("approver") if isinstance(value, dict) else None
        return approves(record, request_id) and event["actor"]["id"] == approver
    if obligation["type"] == WITNESS_OBLIGATION:
        passed = record["event_type"] == "verification" and event["decision"] == "pass"
        return bool(passed and event["subject"]["uri"] == value)
    return True
