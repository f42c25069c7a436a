"""Envelopes, trust policies and bundles."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import UNSET, Meta

from ecl_sidecar.ecl.models.common import (
    Count,
    Digest,
    Extensions,
    IntegrityPolicy,
    KeyTime,
    Maybe,
    MediaType,
    Model,
    Principal,
    Registered,
    Resource,
    Timestamp,
    Token,
    Uri,
    distinct,
    require,
    size,
)

PUBLISHED_BYTES = 12 * 2**20
"""The published schema's limit on one base64 member."""
MAX_PAYLOAD_BYTES = 16 * 2**20
"""Our own limit, so that a larger request has evidence too. The report notes such a payload."""

_BASE64 = r"\A(?:[A-Za-z0-9+/]{4})*+(?:[A-Za-z0-9+/]{2}[A-Za-z0-9+/=]=)?\Z"


class Signature(Model):
    key_id: Uri
    suite_id: Registered
    signature: Annotated[str, size(4, PUBLISHED_BYTES // 3 * 4), Meta(pattern=_BASE64)]
    """Kept as text, because IE1-040 checks its encoding at a later step."""


class SignedPayload(Model):
    envelope_version: Literal["ECL-IE-1"]
    payload_type: MediaType
    payload: Annotated[bytes, size(1, MAX_PAYLOAD_BYTES)]
    payload_digest: Digest
    signatures: Annotated[list[Signature], size(1, 32)]


class Countersignature(Model):
    counter_id: Uri
    claim: Registered
    attestation: SignedPayload


class CoveredSignature(Model):
    key_id: Uri
    suite: Registered
    signature_digest: Digest


class Covered(Model):
    media_type: MediaType
    digest: Digest
    signatures: Annotated[list[CoveredSignature], size(1, 32)]


class TimeAttestation(Model):
    """A time authority's word that a payload and its signatures existed by then (IE1-033)."""

    protocol: ClassVar[str] = "time-attestation"
    type_name: ClassVar[str] = "time_attestation"

    schema_version: Literal["ecl_time_attestation_v1"]
    attestation_id: Uri
    claim: Literal["ecl.claim.trusted-time.v1"]
    covered: Covered
    issuer: Principal
    issued_at: Timestamp
    integrity_policy: IntegrityPolicy

    @property
    def author(self) -> str:
        return self.issuer.id


class Envelope(SignedPayload):
    verification_material: Maybe[Annotated[list[Resource], size(0, 64)]] = UNSET
    time_evidence: Maybe[Annotated[list[Resource], size(0, 16)]] = UNSET
    extensions: Maybe[Extensions] = UNSET
    envelope_artifact_version: Maybe[Annotated[int, Meta(ge=2, le=64)]] = UNSET
    countersignatures: Maybe[Annotated[list[Countersignature], size(1, 16)]] = UNSET

    def __post_init__(self) -> None:
        if self.countersignatures:
            require(self.envelope_artifact_version, "A countersigned envelope has no version")


class Bundle(Model):
    """The outside of a bundle, which EBMP2-068 checks before it counts and checks the envelopes."""

    schema_version: Literal["ecl_evidence_bundle_v1"]
    envelopes: Annotated[list[Any], Meta(min_length=1)]
    observations: Maybe[list[Any]] = UNSET


class TrustedKey(Model):
    key_id: Uri
    suite_id: Registered
    public_key: Annotated[str, size(1, 4096)]
    principal: Uri
    purposes: Annotated[list[Registered], size(1, 16)]
    valid_from: KeyTime
    valid_until: Maybe[KeyTime] = UNSET

    def __post_init__(self) -> None:
        distinct(self.purposes)


class Revocation(Model):
    key_id: Uri
    effective_at: KeyTime
    reason: Annotated[str, size(1, 2048)]


class TrustDocument(Model):
    schema_version: Literal["ecl_trust_policy_v1"]
    policy_id: Uri
    version: Token
    epoch: Count
    revocation_policy: Registered
    keys: Annotated[list[TrustedKey], size(1, 128)]
    revocations: Annotated[list[Revocation], size(0, 128)]
