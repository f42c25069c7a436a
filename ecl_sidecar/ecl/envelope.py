"""Verifying an ECL-IE-1 envelope, in the steps of IE1-040."""

from ecl_sidecar.ecl import trust as purposes
from ecl_sidecar.ecl.canonical import Json, digest
from ecl_sidecar.ecl.extensions import extension_findings
from ecl_sidecar.ecl.findings import (
    EXPIRED,
    INTEGRITY_INVALID,
    LIMIT_EXCEEDED,
    REVOKED,
    SIGNATURE_POLICY_INVALID,
    THRESHOLD_NOT_MET,
    Invalid,
    ranked,
)
from ecl_sidecar.ecl.keys import is_canonical_base64
from ecl_sidecar.ecl.models import check
from ecl_sidecar.ecl.models.common import IntegrityPolicy
from ecl_sidecar.ecl.models.integrity import Envelope
from ecl_sidecar.ecl.semantics import author, check_shape, own_time, semantic_findings, type_of
from ecl_sidecar.ecl.signing import PAYLOAD_TYPES, TIME_POLICIES, Signed, signing_input
from ecl_sidecar.ecl.strict_json import MAX_VALUES, parse_canonical
from ecl_sidecar.ecl.trust import Key, TrustPolicy, bad_signature

__all__ = ["check_signers", "decode_payload", "open_envelope", "read_payload"]

_PROTOCOLS = {media_type: protocol for protocol, media_type in PAYLOAD_TYPES.items()}
_EVIDENCE = (purposes.EVIDENCE_EVENT, purposes.OBSERVATION)
_PURPOSES = {  # IE1-039
    "decision_request": (purposes.DECISION_REQUEST,),
    "challenge_response": (purposes.DECISION_REQUEST,),
    "decision_response": (purposes.DECISION_RESPONSE,),
    "challenge": (purposes.DECISION_RESPONSE,),
    "control": (purposes.CONTROL,),
    "event_record": _EVIDENCE,
    "bundle_manifest": _EVIDENCE,
}
_KEY_PROBLEMS = (SIGNATURE_POLICY_INVALID, REVOKED, EXPIRED)


def open_envelope(
    envelope: Json, trust: TrustPolicy, *, purpose: str, at: int | None = None
) -> Signed:
    """The payload of a valid envelope, with the signatures that count. Raises `Invalid`.

    Keys are judged at `at`, or else at the object's own time.
    """
    signed = read_payload(envelope, decode_payload(envelope))
    payload = signed.payload
    try:
        check_shape(payload)
    except Invalid:
        _check_policy_shape(payload["integrity_policy"])
        raise
    keys = check_signers(signed, trust, purpose, own_time(payload) if at is None else at)
    if found := semantic_findings(payload) + extension_findings(envelope):
        raise Invalid(*ranked(found)[0])
    if len(keys) == len(signed.signatures):
        return signed
    # A bundle that held a signature which does not count could be invalid (EBMP2-057).
    counted = {(key.key_id, key.suite_id) for key in keys}
    entries = [one for one in signed.signatures if (one["key_id"], one["suite_id"]) in counted]
    return Signed(payload, signed.data, signed.digest, entries)


def decode_payload(envelope: Json) -> bytes:
    """Steps 1 and 2."""
    return check(envelope, Envelope, "envelope").payload


def read_payload(envelope: Json, data: bytes, max_values: int = MAX_VALUES) -> Signed:
    """Step 3. The result is not yet known to be signed by anyone."""
    if not is_canonical_base64(envelope["payload"], data):
        raise Invalid(INTEGRITY_INVALID, "The payload is not canonical base64.")
    if digest(data) != envelope["payload_digest"]:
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
    protocol = _PROTOCOLS.get(envelope["payload_type"])
    if protocol is None or payload.get("protocol") != protocol:
        raise Invalid(INTEGRITY_INVALID, "The payload is not of the envelope's media type.")
    return Signed(payload, data, envelope["payload_digest"], envelope["signatures"])


def check_signers(
    signed: Signed, trust: TrustPolicy, purpose: str, at: int, *, every_key: bool = False
) -> list[Key]:
    """Steps 4 to 7, for a payload of the right shape. Returns the keys whose signatures count.

    With `every_key`, as in a bundle, a key must be acceptable even if the others would suffice.
    """
    payload = signed.payload
    policy = payload["integrity_policy"]
    required = policy.get("required_key_ids", ())

    # Step 4: the policy inside the payload is usable, and is the one applied here.
    if not policy["required"] or policy["threshold"] < max(1, len(required)):
        raise Invalid(SIGNATURE_POLICY_INVALID, "The payload asks for too few signatures.")
    if policy["trust_policy"] != trust.reference:
        raise Invalid(SIGNATURE_POLICY_INVALID, "The payload names another trust policy version.")
    if (
        policy.get("verification_time_policy") != TIME_POLICIES[payload["protocol"]]
        or policy.get("revocation_policy") != trust.document["revocation_policy"]
    ):
        raise Invalid(SIGNATURE_POLICY_INVALID, "The payload has another time or revocation rule.")
    if purpose not in _PURPOSES[type_of(payload)]:
        raise Invalid(SIGNATURE_POLICY_INVALID, f"A {type_of(payload)} is not signed as {purpose}.")

    # Step 5: no signer appears twice.
    entries = signed.signatures
    if len({(entry["key_id"], entry["suite_id"]) for entry in entries}) < len(entries):
        raise Invalid(INTEGRITY_INVALID, "The envelope has two signatures by one key.")

    # Step 6: each signature counts, or has a reason not to.
    message = signing_input(PAYLOAD_TYPES[payload["protocol"]], signed.data)
    acceptable, refusals = [], []
    for entry in entries:
        try:
            acceptable.append((_acceptable_key(entry, payload, trust, purpose, at), entry))
        except Invalid as refusal:
            refusals.append(refusal.finding)
    if refusals and every_key:
        raise Invalid(*ranked(refusals, _KEY_PROBLEMS)[0])
    counted = {key.key_id: key for key, entry in acceptable if key.signed(entry, message)}

    # Step 7: those that count meet the policy.
    if len(counted) >= policy["threshold"] and counted.keys() >= set(required):
        return list(counted.values())
    if refusals:
        raise Invalid(*ranked(refusals, _KEY_PROBLEMS)[0])
    for key, _ in acceptable:
        if key.key_id not in counted:
            raise bad_signature(key)
    raise Invalid(THRESHOLD_NOT_MET, "The envelope lacks a signature that its payload asks for.")


def _acceptable_key(entry: Json, payload: Json, trust: TrustPolicy, purpose: str, at: int) -> Key:
    key_id, suite_id, policy = entry["key_id"], entry["suite_id"], payload["integrity_policy"]
    eligible = policy.get("eligible_key_ids")
    if suite_id not in policy["accepted_suites"] or (eligible and key_id not in eligible):
        raise Invalid(SIGNATURE_POLICY_INVALID, f"The payload does not accept the key {key_id}.")
    if key_id in trust.keys and trust.keys[key_id].principal != author(payload):  # TP1-005
        raise Invalid(SIGNATURE_POLICY_INVALID, f"The key {key_id} is not {author(payload)}'s.")
    return trust.acceptable_key(key_id, suite_id, purpose=purpose, at=at)


def _check_policy_shape(policy: Json) -> None:
    """Step 4 has its own code for a malformed integrity policy."""
    try:
        check(policy, IntegrityPolicy, "integrity policy")
    except Invalid as invalid:
        raise Invalid(SIGNATURE_POLICY_INVALID, invalid.detail) from None
