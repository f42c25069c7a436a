"""Signing payloads into ECL-IE-1 envelopes."""

import base64
import importlib
from functools import cache
from typing import Any, NamedTuple

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from ecl_sidecar.ecl.canonical import Json, canonical, digest

ED25519 = "ecl.sig.ed25519.v1"
PAYLOAD_TYPES = {
    "DCMP-2": "application/vnd.ecl.dcmp+json",
    "EBMP-2": "application/vnd.ecl.ebmp+json",
}
TIME_POLICIES = {"DCMP-2": "ecl.time.issued-at.v1", "EBMP-2": "ecl.time.observed-at.v1"}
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


class Signed(NamedTuple):
    """A DCMP-2 message or EBMP-2 record with the bytes that were signed."""

    payload: Json
    data: bytes
    digest: Json
    signatures: list[Json]

    @property
    def id(self) -> str:
        identifier: str = self.payload.get("message_id") or self.payload["object_id"]
        return identifier

    def envelope(self) -> Json:
        return {
            "envelope_version": "ECL-IE-1",
            "payload_type": PAYLOAD_TYPES[self.payload["protocol"]],
            "payload": base64.b64encode(self.data).decode(),
            "payload_digest": self.digest,
            "signatures": self.signatures,
        }


class Signer:
    """One key, speaking for one principal under one version of the trust policy."""

    def __init__(
        self,
        key: Ed25519PrivateKey,
        key_id: str,
        principal: Json,
        trust_policy: Json,
        revocation_policy: str,
    ) -> None:
        self._key = key
        self._expanded_key = key.private_bytes_raw() + key.public_key().public_bytes_raw()
        self.key_id = key_id
        self.principal = principal
        self._integrity_policies = {
            protocol: {
                "required": True,
                "accepted_suites": [ED25519],
                "required_key_ids": [key_id],
                "eligible_key_ids": [key_id],
                "threshold": 1,
                "trust_policy": trust_policy,
                "verification_time_policy": time_policy,
                "revocation_policy": revocation_policy,
            }
            for protocol, time_policy in TIME_POLICIES.items()
        }

    def signature(self, payload_type: str, data: bytes) -> Json:
        """One entry of an envelope's `signatures`."""
        message = signing_input(payload_type, data)
        if len(message) <= SHORT_MESSAGE:
            signature = sodium().crypto_sign(message, self._expanded_key)[:64]
        else:
            signature = self._key.sign(message)
        value = base64.b64encode(signature).decode()
        return {"key_id": self.key_id, "suite_id": ED25519, "signature": value}

    def sign(self, payload: Json) -> Signed:
        """Adds the integrity policy to the payload, and signs it."""
        protocol = payload["protocol"]
        payload["integrity_policy"] = self._integrity_policies[protocol]
        data = canonical(payload)
        return Signed(payload, data, digest(data), [self.signature(PAYLOAD_TYPES[protocol], data)])
