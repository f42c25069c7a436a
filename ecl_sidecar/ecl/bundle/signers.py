"""Stage 4 of EBMP2-068: whether each signer was trusted then, and still is (TP1-006)."""

from ecl_sidecar.ecl import trust as purposes
from ecl_sidecar.ecl.bundle.contents import BundleContents, BundleObject
from ecl_sidecar.ecl.envelope import check_signers
from ecl_sidecar.ecl.findings import (
    CLOCK_REGRESSED,
    EXPIRED,
    INTEGRITY_INVALID,
    REVOKED,
    SIGNATURE_POLICY_INVALID,
    THRESHOLD_NOT_MET,
    Finding,
    Invalid,
    ranked,
)
from ecl_sidecar.ecl.report import Dependency
from ecl_sidecar.ecl.timestamps import timestamp
from ecl_sidecar.ecl.trust import Key, Trust, TrustPolicy

_ORDER = (
    CLOCK_REGRESSED,
    SIGNATURE_POLICY_INVALID,
    REVOKED,
    EXPIRED,
    INTEGRITY_INVALID,
    THRESHOLD_NOT_MET,
)
_PURPOSES = {
    "decision_request": purposes.DECISION_REQUEST,
    "decision_response": purposes.DECISION_RESPONSE,
    "event_record": purposes.EVIDENCE_EVENT,
}


def check_versions(trust: Trust) -> None:
    """The part of stage 1 that concerns the caller's policies (TP1-001)."""
    current = trust.policy.document
    for policy in trust.earlier:
        if policy.document.policy_id != current.policy_id or policy.document.epoch > current.epoch:
            detail = "A policy given as earlier is not an earlier version of the current one."
            raise Invalid(SIGNATURE_POLICY_INVALID, detail)


def signer_findings(contents: BundleContents, trust: Trust) -> list[Finding]:
    found = []
    for one in contents.objects:
        try:
            _evaluate(one, contents, trust)
        except Invalid as invalid:
            found.append(Finding(invalid.id, f"{one.signed.id}: {invalid.detail}"))
    contents.distrusted_now = ranked(contents.distrusted_now, _ORDER)
    return ranked(found, _ORDER)


def _evaluate(one: BundleObject, contents: BundleContents, trust: Trust) -> None:
    signed, payload = one.signed, one.signed.payload
    signed_at = payload.time
    if signed_at > trust.at:
        raise Invalid(CLOCK_REGRESSED, "The object is dated after the time of this verification.")
    purpose = purposes.OBSERVATION if one.is_observation else _PURPOSES.get(payload.type_name)
    if purpose is None:
        raise Invalid(SIGNATURE_POLICY_INVALID, f"A bundle cannot carry a {payload.type_name}.")
    named = payload.integrity_policy.trust_policy
    policy = next((version for version in trust.versions if version.reference == named), None)
    if policy is None:
        detail = f"Version {named.version} of {named.id}, as signed, was not supplied."
        raise Invalid(SIGNATURE_POLICY_INVALID, detail)

    counted = check_signers(signed, policy, purpose, signed_at, every_key=True)
    keys = [policy.keys[entry.key_id] for entry in signed.signatures]
    revoked = None
    for key in keys:
        revoked_at = key.revoked_at if policy is trust.policy else _revoked_at(key, trust.policy)
        historical = None if key in counted else INTEGRITY_INVALID
        if revoked_at is not None and revoked_at <= signed_at:
            historical, revoked = REVOKED, key
        current = _current_finding(key, trust.policy, purpose, trust.at)
        contents.distrusted_now += [current] if current else []
        contents.dependencies.append(
            Dependency(
                object_id=signed.id,
                key_id=key.key_id,
                at=payload.heading()[3],
                policy_version=named.version,
                historical_status=historical,
                current_policy_version=trust.policy.reference.version,
                current_status=current.id if current else None,
                revoked_at=None if revoked_at is None else timestamp(revoked_at),
            )
        )
    if revoked:
        raise Invalid(REVOKED, f"The key {revoked.key_id} is revoked from before it signed.")
    one.keys = keys


def _revoked_at(key: Key, trust: TrustPolicy) -> int | None:
    """A revocation in the current policy reaches a key by its identifier or by its material."""
    times = [
        other.revoked_at
        for other in trust.keys.values()
        if other.revoked_at is not None
        and (other.key_id == key.key_id or other.public_key == key.public_key)
    ]
    return min(times, default=None)


def _current_finding(key: Key, trust: TrustPolicy, purpose: str, at: int) -> Finding | None:
    now = trust.keys.get(key.key_id, key)
    if now.public_key != key.public_key or now.principal != key.principal:
        return Finding(SIGNATURE_POLICY_INVALID, f"The key {key.key_id} has been replaced.")
    try:
        trust.acceptable_key(key.key_id, key.suite_id, purpose=purpose, at=at)
    except Invalid as invalid:
        return invalid.finding
    return None
