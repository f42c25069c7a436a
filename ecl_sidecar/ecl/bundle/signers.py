"""Stage 4 of EBMP2-068: whether each signer was trusted then, and still is (TP1-006)."""

from collections.abc import Iterator, Mapping

from ecl_sidecar.ecl import trust as purposes
from ecl_sidecar.ecl.bundle.contents import BundleContents, BundleObject
from ecl_sidecar.ecl.envelope import PURPOSES, SignedAttestation, check_signers, read_attestation
from ecl_sidecar.ecl.findings import (
    CLOCK_REGRESSED,
    EXPIRED,
    INTEGRITY_INVALID,
    REVOKED,
    SIGNATURE_POLICY_INVALID,
    THRESHOLD_NOT_MET,
    TRUSTED_TIME_INVALID,
    TRUSTED_TIME_REQUIRED,
    Finding,
    Invalid,
    ranked,
)
from ecl_sidecar.ecl.keys import decode_base64
from ecl_sidecar.ecl.models.common import Digest, Payload
from ecl_sidecar.ecl.models.integrity import Countersignature, CoveredSignature, TimeAttestation
from ecl_sidecar.ecl.report import Dependency
from ecl_sidecar.ecl.signing import Signed
from ecl_sidecar.ecl.timestamps import instant, timestamp
from ecl_sidecar.ecl.trust import Key, Trust, TrustPolicy

_ORDER = (
    CLOCK_REGRESSED,
    SIGNATURE_POLICY_INVALID,
    TRUSTED_TIME_INVALID,
    TRUSTED_TIME_REQUIRED,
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


def signer_findings(
    contents: BundleContents, trust: Trust, *, alone: bool = False
) -> list[Finding]:
    """`alone` is for an envelope outside a bundle, to which only IE1-039 and IE1-040 apply."""
    found = []
    for one in contents.objects:
        own = list(_time_findings(one, contents, trust))
        try:
            purpose, at = _purpose(one, trust, alone), one.signed.payload.heading()[3]
            keys = _valid_keys(one.signed, purpose, at, one.attested, contents, trust, alone)
            one.keys = [] if own else keys
        except Invalid as invalid:
            own.append(invalid.finding)
        found += [Finding(finding.id, f"{one.signed.id}: {finding.detail}") for finding in own]
    contents.distrusted_now = ranked(contents.distrusted_now, _ORDER)
    return ranked(found, _ORDER)


def _purpose(one: BundleObject, trust: Trust, alone: bool) -> str:
    kind = one.signed.payload.type_name
    if alone:  # Nothing says whether an event is an observation, so its keys do.
        signers = (
            each.keys.get(s.key_id) for each in trust.versions for s in one.signed.signatures
        )
        held = {purpose for key in signers if key for purpose in key.purposes}
        return next((each for each in PURPOSES[kind] if each in held), PURPOSES[kind][0])
    if kind not in _PURPOSES:
        raise Invalid(SIGNATURE_POLICY_INVALID, f"A bundle cannot carry a {kind}.")
    return purposes.OBSERVATION if one.is_observation else _PURPOSES[kind]


def _time_findings(one: BundleObject, contents: BundleContents, trust: Trust) -> Iterator[Finding]:
    """IE1-034 and IE1-035. Sets `attested` if every countersignature is valid."""
    if one.signed.payload.time > trust.at:
        yield Finding(CLOCK_REGRESSED, "The object is dated after the time of this verification.")
    attested: dict[str, int] = {}
    valid = True
    for position, counter in enumerate(one.envelope.countersignatures or ()):
        base64 = one.received["countersignatures"][position]["attestation"]["payload"]
        try:
            signed = read_attestation(counter.attestation, base64)
            claim, at = signed.payload, instant(signed.payload.issued_at)
            if at > trust.at:
                yield Finding(
                    CLOCK_REGRESSED, "It is attested after the time of this verification."
                )
            if problem := _coverage_problem(counter, claim, one):
                raise Invalid(TRUSTED_TIME_INVALID, problem)
            _valid_keys(signed, purposes.TRUSTED_TIME, claim.issued_at, {}, contents, trust, False)
        except Invalid as invalid:
            valid = False
            detail = f"The countersignature {counter.counter_id} is invalid. {invalid.detail}"
            yield Finding(TRUSTED_TIME_INVALID, detail)
        else:
            for covered in claim.covered.signatures:
                attested[covered.key_id] = min(at, attested.get(covered.key_id, at))
    one.attested = attested if valid else {}
    if trust.needs_trusted_time and not one.has_trusted_time:
        yield Finding(TRUSTED_TIME_REQUIRED, "No time authority attests one of its signatures.")


def _coverage_problem(
    counter: Countersignature, claim: TimeAttestation, one: BundleObject
) -> str | None:
    envelope, payload, covered = one.envelope, one.signed.payload, claim.covered
    if counter.claim != claim.claim:
        return f"Its claim {counter.claim} is not registered."
    if counter.counter_id != claim.attestation_id:
        return "Its attestation has another identifier."
    if (covered.media_type, covered.digest) != (envelope.payload_type, envelope.payload_digest):
        return "It attests another payload."
    try:
        later = iter(
            [
                CoveredSignature(
                    each.key_id, each.suite_id, Digest.of(decode_base64(each.signature))
                )
                for each in envelope.signatures
            ]
        )
    except ValueError:
        return "A signature of the envelope is not canonical base64."
    if not all(each in later for each in covered.signatures):  # Each match uses up those before it.
        return "The signatures that it attests are not the envelope's, once each and in order."
    if claim.author == payload.author:
        return "Its issuer is the author of the object."
    if payload.time > instant(claim.issued_at):
        return "The object is dated after the time that it attests."
    return None


def _valid_keys(
    signed: Signed[Payload] | SignedAttestation,
    purpose: str,
    own_time: str,
    attested: Mapping[str, int],
    contents: BundleContents,
    trust: Trust,
    alone: bool,
) -> list[Key]:
    """The signers, each of which joins the dependencies. Raises `Invalid`."""
    named = signed.payload.integrity_policy.trust_policy
    policy = next((version for version in trust.versions if version.reference == named), None)
    if policy is None:
        detail = f"Version {named.version} of {named.id}, as signed, was not supplied."
        raise Invalid(SIGNATURE_POLICY_INVALID, detail)

    own = instant(own_time)
    counted = check_signers(signed, policy, purpose, own, every_key=not alone, attested=attested)
    keys = counted if alone else [policy.keys[entry.key_id] for entry in signed.signatures]
    revoked = None
    for key in keys:
        signed_at = attested.get(key.key_id, own)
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
                at=own_time if signed_at == own else timestamp(signed_at),
                policy_version=named.version,
                historical_status=historical,
                current_policy_version=trust.policy.reference.version,
                current_status=current.id if current else None,
                revoked_at=None if revoked_at is None else timestamp(revoked_at),
            )
        )
    if revoked:
        raise Invalid(REVOKED, f"The key {revoked.key_id} is revoked from before it signed.")
    return keys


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
