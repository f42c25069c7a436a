"""Verifying an ECL-IE-1 envelope, in the steps of IE1-040."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from ecl_sidecar.ecl import trust as purposes
from ecl_sidecar.ecl.canonical import Json, canonical
from ecl_sidecar.ecl.extensions import extension_findings
from ecl_sidecar.ecl.findings import (
    EXPIRED,
    INTEGRITY_INVALID,
    LIMIT_EXCEEDED,
    REVOKED,
    SCHEMA_INVALID,
    SIGNATURE_POLICY_INVALID,
    THRESHOLD_NOT_MET,
    Invalid,
    ranked,
)
from ecl_sidecar.ecl.keys import is_canonical_base64
from ecl_sidecar.ecl.models import dcmp, ebmp, parse_as
from ecl_sidecar.ecl.models.common import Digest, IntegrityPolicy, Payload
from ecl_sidecar.ecl.models.integrity import Envelope, Signature, SignedPayload, TimeAttestation
from ecl_sidecar.ecl.semantics import semantic_findings
from ecl_sidecar.ecl.signing import PAYLOAD_TYPES, TIME_POLICIES, Signed, signing_input
from ecl_sidecar.ecl.strict_json import MAX_VALUES, parse_canonical
from ecl_sidecar.ecl.trust import Key, TrustPolicy, bad_signature

_PROTOCOLS = {PAYLOAD_TYPES[protocol]: protocol for protocol in ("DCMP-2", "EBMP-2")}
_EVIDENCE = (purposes.EVIDENCE_EVENT, purposes.OBSERVATION)
PURPOSES = {  # IE1-039
    "decision_request": (purposes.DECISION_REQUEST,),
    "challenge_response": (purposes.DECISION_REQUEST,),
    "decision_response": (purposes.DECISION_RESPONSE,),
    "challenge": (purposes.DECISION_RESPONSE,),
    "control": (purposes.CONTROL,),
    "event_record": _EVIDENCE,
    "bundle_manifest": _EVIDENCE,
    "time_attestation": (purposes.TRUSTED_TIME,),
}
_KEY_PROBLEMS = (SIGNATURE_POLICY_INVALID, REVOKED, EXPIRED)


class SignedAttestation(NamedTuple):
    """What `Signed` is for a message or an event."""

    id: str
    payload: TimeAttestation
    data: bytes
    signatures: list[Signature]


def open_envelope(received: Json, trust: TrustPolicy, *, purpose: str) -> Signed[Payload]:
    """The payload of a valid envelope, with the signatures that count. Raises `Invalid`.

    Keys are judged at the object's own time. Countersignatures are neither relied on nor kept.
    """
    envelope, signed = read_envelope(received)
    payload = signed.payload
    keys = check_signers(signed, trust, purpose, payload.time)
    if found := semantic_findings(payload) + extension_findings(envelope):
        raise Invalid(*ranked(found)[0])
    if len(keys) == len(signed.signatures):
        return signed
    # A bundle that held a signature which does not count could be invalid (EBMP2-057).
    counted = {(key.key_id, key.suite_id) for key in keys}
    kept = [one for one in signed.signatures if (one.key_id, one.suite_id) in counted]
    return replace(signed, signatures=kept)


def read_envelope(received: Json) -> tuple[Envelope, Signed[Payload]]:
    """Steps 1 to 3, and the payload's schema. Raises `Invalid`."""
    envelope = parse_as(received, Envelope, "envelope")
    members = read_payload(envelope, received["payload"])
    try:
        payload = parse_payload(members)
    except Invalid:
        _check_policy_shape(members["integrity_policy"])
        raise
    return envelope, Signed(payload, envelope.payload, envelope.payload_digest, envelope.signatures)


def read_attestation(envelope: SignedPayload, base64: str) -> SignedAttestation:
    """Step 3 and the schema, for the attestation of a countersignature. Raises `Invalid`."""
    if envelope.payload_type != PAYLOAD_TYPES[TimeAttestation.protocol]:
        raise Invalid(INTEGRITY_INVALID, "The payload is not of a time attestation's media type.")
    payload = parse_as(_decode(envelope, base64, MAX_VALUES), TimeAttestation, "time attestation")
    return SignedAttestation(payload.attestation_id, payload, envelope.payload, envelope.signatures)


def restore_signed(members: object, signatures: object) -> Signed[Payload]:
    """An object that was stored as JSON. Only its shape is checked. Raises `Invalid`."""
    payload, data = parse_payload(members), canonical(members)
    return Signed(
        payload, data, Digest.of(data), parse_as(signatures, list[Signature], "signature")
    )


def parse_payload(members: object) -> Payload:
    """A message or a record, as the model that its own members name. Raises `Invalid`."""
    given = members if isinstance(members, dict) else {}
    is_message = given.get("protocol") == "DCMP-2"
    name = given.get("message_type" if is_message else "object_type")
    models = dcmp.BY_TYPE if is_message else ebmp.BY_TYPE
    if not isinstance(name, str) or name not in models:
        raise Invalid(SCHEMA_INVALID, f"The payload is of no {given.get('protocol', 'ECL')} type.")
    return parse_as(members, models[name], name)


def read_payload(envelope: Envelope, base64: str, max_values: int = MAX_VALUES) -> Json:
    """Step 3. `base64` is the payload as received. Nobody is yet known to have signed it."""
    payload = _decode(envelope, base64, max_values)
    protocol = _PROTOCOLS.get(envelope.payload_type)
    if protocol is None or payload.get("protocol") != protocol:
        raise Invalid(INTEGRITY_INVALID, "The payload is not of the envelope's media type.")
    return payload


def _decode(envelope: SignedPayload, base64: str, max_values: int) -> Json:
    data = envelope.payload
    if not is_canonical_base64(base64, data):
        raise Invalid(INTEGRITY_INVALID, "The payload is not canonical base64.")
    if Digest.of(data) != envelope.payload_digest:
        raise Invalid(INTEGRITY_INVALID, "The payload does not have the envelope's digest.")
    try:
        payload = parse_canonical(data, max_values)
    except Invalid as invalid:
        if invalid.id == LIMIT_EXCEEDED:
            raise
        raise Invalid(INTEGRITY_INVALID, invalid.detail) from None
    if not isinstance(payload, dict):
        raise Invalid(INTEGRITY_INVALID, "The payload is not an object in its RFC 8785 form.")
    if not isinstance(payload.get("integrity_policy"), dict):
        raise Invalid(INTEGRITY_INVALID, "The payload has no integrity policy.")
    return payload


def check_signers(
    signed: Signed[Payload] | SignedAttestation,
    trust: TrustPolicy,
    purpose: str,
    at: int,
    *,
    every_key: bool = False,
    attested: Mapping[str, int] = {},
) -> list[Key]:
    """Steps 4 to 7. Returns the keys whose signatures count.

    With `every_key`, as in a bundle, a key must be acceptable even if the others would suffice.
    A key is judged at `at`, unless `attested` has a time for its identifier (IE1-034).
    """
    payload = signed.payload
    policy = payload.integrity_policy
    required = policy.required_key_ids or ()

    # Step 4: the policy inside the payload is usable, and is the one applied here.
    if not policy.required or policy.threshold < max(1, len(required)):
        raise Invalid(SIGNATURE_POLICY_INVALID, "The payload asks for too few signatures.")
    if policy.trust_policy != trust.reference:
        raise Invalid(SIGNATURE_POLICY_INVALID, "The payload names another trust policy version.")
    if (
        policy.verification_time_policy != TIME_POLICIES[payload.protocol]
        or policy.revocation_policy != trust.document.revocation_policy
    ):
        raise Invalid(SIGNATURE_POLICY_INVALID, "The payload has another time or revocation rule.")
    if purpose not in PURPOSES[payload.type_name]:
        raise Invalid(
            SIGNATURE_POLICY_INVALID, f"A {payload.type_name} is not signed as {purpose}."
        )

    # Step 5: no signer appears twice.
    entries = signed.signatures
    if len({(entry.key_id, entry.suite_id) for entry in entries}) < len(entries):
        raise Invalid(INTEGRITY_INVALID, "The envelope has two signatures by one key.")

    # Step 6: each signature counts, or has a reason not to.
    message = signing_input(PAYLOAD_TYPES[payload.protocol], signed.data)
    acceptable, refusals = [], []
    for entry in entries:
        try:
            when = attested.get(entry.key_id, at)
            acceptable.append((_acceptable_key(entry, payload, trust, purpose, when), entry))
        except Invalid as refusal:
            refusals.append(refusal.finding)
    if refusals and every_key:
        raise Invalid(*ranked(refusals, _KEY_PROBLEMS)[0])
    counted = {key.key_id: key for key, entry in acceptable if key.signed(entry, message)}

    # Step 7: those that count meet the policy.
    if len(counted) >= policy.threshold and counted.keys() >= set(required):
        return list(counted.values())
    if refusals:
        raise Invalid(*ranked(refusals, _KEY_PROBLEMS)[0])
    for key, _ in acceptable:
        if key.key_id not in counted:
            raise bad_signature(key)
    raise Invalid(THRESHOLD_NOT_MET, "The envelope lacks a signature that its payload asks for.")


def _acceptable_key(
    entry: Signature, payload: Payload | TimeAttestation, trust: TrustPolicy, purpose: str, at: int
) -> Key:
    key_id, suite_id, policy = entry.key_id, entry.suite_id, payload.integrity_policy
    eligible = policy.eligible_key_ids
    if suite_id not in policy.accepted_suites or (eligible and key_id not in eligible):
        raise Invalid(SIGNATURE_POLICY_INVALID, f"The payload does not accept the key {key_id}.")
    if key_id in trust.keys and trust.keys[key_id].principal != payload.author:  # TP1-005
        raise Invalid(SIGNATURE_POLICY_INVALID, f"The key {key_id} is not {payload.author}'s.")
    return trust.acceptable_key(key_id, suite_id, purpose=purpose, at=at)


def _check_policy_shape(policy: Json) -> None:
    """Step 4 has its own code for a malformed integrity policy."""
    try:
        parse_as(policy, IntegrityPolicy, "integrity policy")
    except Invalid as invalid:
        raise Invalid(SIGNATURE_POLICY_INVALID, invalid.detail) from None
