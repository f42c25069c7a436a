"""Envelopes, trust policies and bundles."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from ecl_sidecar.ecl.models.common import (
    ABSENT,
    TO_THE_SECOND,
    Closed,
    Count,
    Digest,
    Extensions,
    MediaType,
    Registered,
    Resource,
    Text,
    Token,
    Uri,
    distinct,
    require,
    size,
)

PUBLISHED_BYTES = 12 * 2**20
"""The most that the published schema lets one base64 member hold."""
MAX_PAYLOAD_BYTES = 16 * 2**20
"""A gateway keeps the evidence of a larger request too. A report says when it read one."""

# msgspec reads `bytes` from padded base64, much faster than a pattern could check the text.
Base64 = Annotated[bytes, size(1, PUBLISHED_BYTES)]


class KeyTime(Text, form=TO_THE_SECOND + r"(?:\.\d{3}|\.\d{6})?Z", most=27): ...


class Signature(Closed):
    key_id: Uri
    suite_id: Registered
    signature: Base64


class SignedPayload(Closed):
    envelope_version: Literal["ECL-IE-1"]
    payload_type: MediaType
    payload: Annotated[bytes, size(1, MAX_PAYLOAD_BYTES)]
    payload_digest: Digest
    signatures: Annotated[list[Signature], size(1, 32)]


class Countersignature(Closed):
    counter_id: Uri
    claim: Registered
    attestation: SignedPayload


class Envelope(SignedPayload):
    verification_material: Annotated[list[Resource], size(0, 64)] = ABSENT
    time_evidence: Annotated[list[Resource], size(0, 16)] = ABSENT
    extensions: Extensions = ABSENT
    envelope_artifact_version: Annotated[int, Meta(ge=2, le=64)] = ABSENT
    countersignatures: Annotated[list[Countersignature], size(1, 16)] = ABSENT

    def __post_init__(self) -> None:
        if self.countersignatures:
            require(self.envelope_artifact_version, "A countersigned envelope has no version")


class Bundle(Closed):
    """The outside of a bundle, which EBMP2-068 checks before it counts and checks the envelopes."""

    schema_version: Literal["ecl_evidence_bundle_v1"]
    envelopes: Annotated[list[Any], Meta(min_length=1)]
    observations: list[Any] = ABSENT


class TrustedKey(Closed):
    key_id: Uri
    suite_id: Registered
    public_key: Annotated[str, size(1, 4096)]
    principal: Uri
    purposes: Annotated[list[Registered], size(1, 16)]
    valid_from: KeyTime
    valid_until: KeyTime = ABSENT

    def __post_init__(self) -> None:
        distinct(self.purposes)


class Revocation(Closed):
    key_id: Uri
    effective_at: KeyTime
    reason: Annotated[str, size(1, 2048)]


class TrustDocument(Closed):
    schema_version: Literal["ecl_trust_policy_v1"]
    policy_id: Uri
    version: Token
    epoch: Count
    revocation_policy: Registered
    keys: Annotated[list[TrustedKey], size(1, 128)]
    revocations: Annotated[list[Revocation], size(0, 128)]
