"""Trust policies (TRUST-POLICY-1): which key may sign what, for whom, and when."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from cryptography.exceptions import InvalidSignature

from ecl_sidecar.ecl import keys
from ecl_sidecar.ecl.basis import DeclaredInputs
from ecl_sidecar.ecl.findings import (
    EXPIRED,
    INTEGRITY_INVALID,
    LIMIT_EXCEEDED,
    REVOKED,
    SCHEMA_INVALID,
    SEMANTIC_INVALID,
    SIGNATURE_POLICY_INVALID,
    Invalid,
)
from ecl_sidecar.ecl.models import parse_as
from ecl_sidecar.ecl.models.common import Digest, PolicyReference
from ecl_sidecar.ecl.models.integrity import Signature, TrustDocument, TrustedKey
from ecl_sidecar.ecl.signing import signing_input
from ecl_sidecar.ecl.strict_json import parse_strict
from ecl_sidecar.ecl.timestamps import instant

DECISION_REQUEST = "ecl.purpose.decision-request.v1"
DECISION_RESPONSE = "ecl.purpose.decision-response.v1"
CONTROL = "ecl.purpose.control.v1"
EVIDENCE_EVENT = "ecl.purpose.evidence-event.v1"
OBSERVATION = "ecl.purpose.observation.v1"
TRUSTED_TIME = "ecl.purpose.trusted-time.v1"
APPROVAL = "ecl.purpose.approval.v1"

MAX_POLICY_BYTES = 256 * 1024

_ROLES = frozenset({DECISION_REQUEST, DECISION_RESPONSE, CONTROL, OBSERVATION, TRUSTED_TIME})


@dataclass(frozen=True, slots=True)
class Key:
    """A public key of a trust policy, ready to verify with."""

    key_id: str
    suite_id: str
    public_key: bytes
    principal: str
    purposes: frozenset[str]
    valid_from: int
    valid_until: int | None
    revoked_at: int | None
    verify: keys.Verifier = field(repr=False, compare=False)

    def revoked(self, at: int) -> bool:
        return self.revoked_at is not None and self.revoked_at <= at

    def ended(self, at: int) -> bool:
        return self.revoked(at) or (self.valid_until is not None and self.valid_until <= at)

    def signed(self, entry: Signature, message: bytes) -> bool:
        """IE1-040 steps 6 (d) and (e). Raises `Invalid` for a signature in the wrong encoding."""
        try:
            self.verify(keys.decode_base64(entry.signature), message)
        except InvalidSignature:
            return False
        except ValueError:
            detail = f"The signature by {self.key_id} is not canonically encoded."
            raise Invalid(INTEGRITY_INVALID, detail) from None
        return True


def bad_signature(key: Key) -> Invalid:
    return Invalid(SIGNATURE_POLICY_INVALID, f"The signature by {key.key_id} does not verify.")


@dataclass(frozen=True, slots=True)
class TrustPolicy:
    """One version of a trust policy."""

    document: TrustDocument
    reference: PolicyReference
    """How a signed payload names this version."""
    keys: dict[str, Key]

    @classmethod
    def load(cls, data: bytes) -> Self:
        try:
            value = parse_strict(data, MAX_POLICY_BYTES)
        except Invalid as invalid:
            if invalid.id == LIMIT_EXCEEDED:  # TP1-007
                raise
            raise Invalid(SCHEMA_INVALID, invalid.detail) from None  # TP1-002
        document = parse_as(value, TrustDocument, "trust policy")
        reference = PolicyReference(
            document.policy_id, document.version, Digest.of_json(value), document.epoch
        )
        return cls(document, reference, _read_keys(document))

    def within(self, current: "TrustPolicy") -> Self:
        """This earlier version, limited to the keys and purposes that the current one has too."""
        held = {
            name: replace(key, purposes=key.purposes & now.purposes)
            for name, key in self.keys.items()
            if (now := current.keys.get(name))
            and (now.public_key, now.principal) == (key.public_key, key.principal)
        }
        return replace(self, keys=held)

    def acceptable_keys(self, signatures: list[Signature], *, purpose: str, at: int) -> list[Key]:
        """The key of each. Raises `Invalid` unless all are acceptable."""
        return [
            self.acceptable_key(each.key_id, each.suite_id, purpose=purpose, at=at)
            for each in signatures
        ]

    def acceptable_key(self, key_id: str, suite_id: str, *, purpose: str, at: int) -> Key:
        """IE1-040 steps 6 (a) to (c), as far as the trust policy decides them."""
        key = self.keys.get(key_id)
        if key is None or key.suite_id != suite_id:
            detail = f"The trust policy has no key {key_id} of the suite {suite_id}."
            raise Invalid(SIGNATURE_POLICY_INVALID, detail)
        if purpose not in key.purposes:
            raise Invalid(SIGNATURE_POLICY_INVALID, f"The key {key_id} lacks {purpose}.")
        if key.revoked(at):
            raise Invalid(REVOKED, f"The key {key_id} is revoked.")
        if at < key.valid_from or key.ended(at):
            raise Invalid(EXPIRED, f"The key {key_id} is expired or not yet valid.")
        return key

    def verify_signature(
        self, signature: object, payload_type: str, data: bytes, *, purpose: str, at: int
    ) -> Key:
        """The key that made a `Signature`, typed or as JSON, if it counts at `at`."""
        entry = parse_as(signature, Signature, "signature")
        key = self.acceptable_key(entry.key_id, entry.suite_id, purpose=purpose, at=at)
        if not key.signed(entry, signing_input(payload_type, data)):
            raise bad_signature(key)
        return key


class Trust(NamedTuple):
    """What a verifier relies on: the current policy, its earlier versions, and the time now.

    `accept_failures` passes, with a note, what a key signed before it was revoked or retired.
    `needs_trusted_time` fails a signature that no time authority attests (IE1-035).
    With a `register`, each decision basis must agree with it (DCMP2-053).
    """

    policy: TrustPolicy
    earlier: Sequence[TrustPolicy]
    at: int
    accept_failures: bool = False
    needs_trusted_time: bool = False
    register: DeclaredInputs | None = None

    @property
    def versions(self) -> tuple[TrustPolicy, ...]:
        return self.policy, *self.earlier


def _read_keys(document: TrustDocument) -> dict[str, Key]:
    """TP1-003."""
    revoked = {one.key_id: instant(one.effective_at) for one in document.revocations}
    by_id = {}
    for entry in document.keys:
        key_id = entry.key_id
        try:
            by_id[key_id] = _read_key(entry, revoked.get(key_id))
        except ValueError as error:
            raise Invalid(SEMANTIC_INVALID, f"The key {key_id} is unusable: {error}.") from None
    if len({key.public_key for key in by_id.values()}) < len(document.keys):
        raise Invalid(SEMANTIC_INVALID, "The trust policy repeats a key or a key identifier.")
    if len(revoked.keys() & by_id.keys()) < len(document.revocations):
        raise Invalid(SEMANTIC_INVALID, "The trust policy revokes an unknown key, or one twice.")
    return by_id


def _read_key(entry: TrustedKey, revoked_at: int | None) -> Key:
    purposes = frozenset(entry.purposes)
    if purposes - _ROLES - {EVIDENCE_EVENT, APPROVAL}:
        raise ValueError("a purpose is not registered")
    if len(purposes & _ROLES) > 1:
        raise ValueError("it holds two roles")  # TP1-009
    if APPROVAL in purposes and EVIDENCE_EVENT not in purposes:
        raise ValueError("it approves without the evidence-event purpose")
    start = instant(entry.valid_from)
    end = instant(entry.valid_until) if entry.valid_until else None
    if end is not None and end <= start:
        raise ValueError("its validity ends no later than it starts")
    suite, public_key = entry.suite_id, keys.decode_base64(entry.public_key)
    verify = keys.verifier(suite, public_key)
    return Key(
        entry.key_id, suite, public_key, entry.principal, purposes, start, end, revoked_at, verify
    )
