"""Signing payloads into ECL-IE-1 envelopes."""

import base64
import importlib
from binascii import b2a_base64
from functools import cache, cached_property
from typing import Any, Generic, TypeVar, cast

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from ecl_sidecar.ecl.canonical import Json, canonical
from ecl_sidecar.ecl.models.common import (
    Digest,
    IntegrityPolicy,
    Payload,
    PinnedResource,
    PolicyReference,
    Principal,
)
from ecl_sidecar.ecl.models.dcmp import DecisionRequest
from ecl_sidecar.ecl.models.ebmp import B, Event, is_event
from ecl_sidecar.ecl.models.integrity import Signature

P = TypeVar("P", bound=Payload, covariant=True)
Q = TypeVar("Q", bound=Payload)

ED25519 = "ecl.sig.ed25519.v1"
PAYLOAD_TYPES = {
    "DCMP-2": "application/vnd.ecl.dcmp+json",
    "EBMP-2": "application/vnd.ecl.ebmp+json",
    "time-attestation": "application/vnd.ecl.time-attestation+json",
}
TIME_POLICIES = {
    "DCMP-2": "ecl.time.issued-at.v1",
    "EBMP-2": "ecl.time.observed-at.v1",
    "time-attestation": "ecl.time.issued-at.v1",
}
SHORT_MESSAGE = 16_384
"""libsodium is quicker on the curve, and OpenSSL at the hashing that a longer message needs."""


@cache
def sodium() -> Any:
    """Imported when first used, since many commands need no signature."""
    return importlib.import_module("nacl.bindings")


def signing_input(payload_type: str, payload: bytes) -> bytes:
    """The DSSE pre-authentication encoding (IE1-009)."""
    kind = payload_type.encode()
    return b"DSSEv1 %d %b %d %b" % (len(kind), kind, len(payload), payload)


class Signed(msgspec.Struct, Generic[P], frozen=True, dict=True):
    """A message or an event, with the bytes that were signed. Nothing encodes it a second time."""

    payload: P
    data: bytes
    digest: Digest
    signatures: list[Signature]
    id: str = ""
    """Always the payload's."""

    def __post_init__(self) -> None:
        msgspec.structs.force_setattr(self, "id", self.payload.heading()[1])

    @property
    def reference(self) -> PinnedResource:
        return PinnedResource(uri=self.id, digest=self.digest)

    @cached_property
    def scope_digest(self) -> Digest:
        """Of a decision request (DCMP2-044). It covers the arguments, so it is computed once."""
        action = cast(DecisionRequest, self.payload).action
        return Digest.of_json({"action": action, "request_id": self.id})

    def of_type(self, model: "type[Q]") -> "Signed[Q] | None":
        """This object, if its payload is of that type."""
        return cast("Signed[Q]", self) if isinstance(self.payload, model) else None

    def of_event(self, body: type[B]) -> "Signed[Event[B]] | None":
        """This object, if it is an event with a body of that type."""
        return cast("Signed[Event[B]]", self) if is_event(self.payload, body) else None

    def envelope(self) -> Json:
        signatures = msgspec.to_builtins(self.signatures)
        return envelope_of(self.payload.protocol, self.data, self.digest, signatures)


def envelope_of(protocol: str, data: bytes, digest: Digest, signatures: list[Json]) -> Json:
    """An ECL-IE-1 envelope, as the JSON that is sent or stored."""
    return {
        "envelope_version": "ECL-IE-1",
        "payload_type": PAYLOAD_TYPES[protocol],
        "payload": base64.b64encode(data).decode(),
        "payload_digest": msgspec.to_builtins(digest),
        "signatures": signatures,
    }


class Signer:
    """A private key that signs for one principal, under one version of the trust policy."""

    def __init__(
        self,
        key: Ed25519PrivateKey,
        key_id: str,
        principal: Principal,
        trust_policy: PolicyReference,
        revocation_policy: str,
    ) -> None:
        self._key = key
        self._key_pair = key.private_bytes_raw() + key.public_key().public_bytes_raw()
        self.key_id = key_id
        self.principal = principal
        self.integrity_policies = {
            protocol: IntegrityPolicy(
                required=True,
                accepted_suites=[ED25519],
                required_key_ids=[key_id],
                eligible_key_ids=[key_id],
                threshold=1,
                trust_policy=trust_policy,
                verification_time_policy=time_policy,
                revocation_policy=revocation_policy,
            )
            for protocol, time_policy in TIME_POLICIES.items()
        }
        """What a payload must carry for this key to sign it, by protocol."""

    def signature(self, payload_type: str, data: bytes) -> Signature:
        message = signing_input(payload_type, data)
        if len(message) <= SHORT_MESSAGE:
            signature = sodium().crypto_sign(message, self._key_pair)[:64]
        else:
            signature = self._key.sign(message)
        return Signature(self.key_id, ED25519, b2a_base64(signature, newline=False).decode())

    def sign(self, payload: Q) -> Signed[Q]:
        data = canonical(payload)
        signature = self.signature(PAYLOAD_TYPES[payload.protocol], data)
        return Signed(payload, data, Digest.of(data), [signature])
