"""Signing payloads into ECL-IE-1 envelopes."""

import base64
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast, overload

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from ecl_sidecar.ecl.canonical import Json, canonical, parse
from ecl_sidecar.ecl.findings import Invalid
from ecl_sidecar.ecl.models import dcmp, ebmp, parse_as
from ecl_sidecar.ecl.models.common import (
    Digest,
    IntegrityPolicy,
    Payload,
    PinnedResource,
    PolicyReference,
    Principal,
)
from ecl_sidecar.ecl.models.ebmp import B, Event, is_event
from ecl_sidecar.ecl.models.integrity import Signature

if TYPE_CHECKING:  # COMPAT
    from typing_extensions import TypeVar as _TypeVar

    P = _TypeVar("P", bound=Payload, covariant=True, default=Any)
else:
    P = TypeVar("P", bound=Payload, covariant=True)
Q = TypeVar("Q", bound=Payload)

ED25519 = "ecl.sig.ed25519.v1"
PAYLOAD_TYPES = {
    "DCMP-2": "application/vnd.ecl.dcmp+json",
    "EBMP-2": "application/vnd.ecl.ebmp+json",
}
TIME_POLICIES = {"DCMP-2": "ecl.time.issued-at.v1", "EBMP-2": "ecl.time.observed-at.v1"}


def signing_input(payload_type: str, payload: bytes) -> bytes:
    """The DSSE pre-authentication encoding (IE1-009)."""
    kind = payload_type.encode()
    return b"DSSEv1 %d %b %d %b" % (len(kind), kind, len(payload), payload)


@dataclass(frozen=True, slots=True)
class Signed(Generic[P]):
    """A message or an event, with the bytes that were signed. Nothing encodes it a second time."""

    payload: P
    data: bytes
    digest: Digest
    signatures: list[Signature]

    # COMPAT begin
    def __post_init__(self) -> None:
        me: Any = self
        put = object.__setattr__
        if type(me.digest) is dict:
            put(self, "digest", Digest(**me.digest))
        if me.signatures and type(me.signatures[0]) is dict:
            put(self, "signatures", [Signature(**each) for each in me.signatures])
        if type(me.payload) is dict:
            try:
                name = me.payload.get("message_type") or me.payload["object_type"]
                model = (dcmp.BY_TYPE | ebmp.BY_TYPE)[name]
                put(
                    self, "payload", parse_as(parse(canonical(me.payload), 200, 10**7), model, name)
                )
            except (Invalid, KeyError, TypeError):
                pass

    # COMPAT end
    @property
    def id(self) -> str:
        if type(loose := cast(Any, self.payload)) is dict:  # COMPAT
            return str(loose.get("message_id") or loose["object_id"])  # COMPAT
        return self.payload.id

    @property
    def reference(self) -> PinnedResource:
        return PinnedResource(uri=self.id, digest=self.digest)

    def of_type(self, model: "type[Q]") -> "Signed[Q] | None":
        """This object, if its payload is of that type."""
        return cast("Signed[Q]", self) if isinstance(self.payload, model) else None

    def of_event(self, body: type[B]) -> "Signed[Event[B]] | None":
        """This object, if it is an event with a body of that type."""
        return cast("Signed[Event[B]]", self) if is_event(self.payload, body) else None

    def envelope(self) -> Json:
        """The ECL-IE-1 envelope, as the JSON that is sent or stored."""
        protocol = (
            self.payload["protocol"] if type(self.payload) is dict else self.payload.protocol
        )  # COMPAT
        return {
            "envelope_version": "ECL-IE-1",
            "payload_type": PAYLOAD_TYPES[protocol],
            "payload": base64.b64encode(self.data).decode(),
            "payload_digest": msgspec.to_builtins(self.digest),
            "signatures": msgspec.to_builtins(self.signatures),
        }


class Signer:
    """A private key that signs for one principal, under one version of the trust policy."""

    def __init__(
        self,
        key: Ed25519PrivateKey,
        key_id: str,
        principal: Principal | Json,
        trust_policy: PolicyReference,
        revocation_policy: str,
    ) -> None:
        self._key = key
        self.key_id = key_id
        self.principal = parse_as(principal, Principal, "principal")  # COMPAT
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
        signature = self._key.sign(signing_input(payload_type, data))
        return Signature(self.key_id, ED25519, base64.b64encode(signature).decode())

    @overload
    def sign(self, payload: Q) -> Signed[Q]: ...
    @overload
    def sign(self, payload: Json) -> Signed[Any]: ...
    def sign(self, payload: Any) -> Signed[Any]:
        loose: Any = payload  # COMPAT
        if type(loose) is dict:  # COMPAT
            loose["integrity_policy"] = self.integrity_policies[loose["protocol"]]  # COMPAT
        data = canonical(payload)
        protocol = loose["protocol"] if type(loose) is dict else loose.protocol
        signature = self.signature(PAYLOAD_TYPES[protocol], data)
        return Signed(loose, data, Digest.of(data), [signature])
