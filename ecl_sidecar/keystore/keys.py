"""The instance's signing keys, and the trust policy that says what each may sign."""

import base64
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import orjson
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec import to_builtins

from ecl_sidecar.ecl.findings import Invalid
from ecl_sidecar.ecl.models.common import Principal
from ecl_sidecar.ecl.models.integrity import Revocation, TrustDocument, TrustedKey
from ecl_sidecar.ecl.signing import ED25519, Signer
from ecl_sidecar.ecl.timestamps import SECOND, timestamp
from ecl_sidecar.ecl.trust import MAX_POLICY_BYTES, Key, TrustPolicy
from ecl_sidecar.errors import Problem
from ecl_sidecar.files import replace_file
from ecl_sidecar.instance import Instance


class Role(NamedTuple):
    """A part of the product that signs. No key serves two roles (TP1-009)."""

    name: str
    principal_type: str
    purposes: tuple[str, ...]

    def principal(self, instance: Instance) -> Principal:
        return Principal(f"{instance.urn}:{self.name}", f"ecl.principal.{self.principal_type}.v1")


GATEWAY = Role("gateway", "enforcement-point", ("decision-request", "evidence-event"))
DECISION = Role("decision", "service", ("decision-response",))
REVIEW = Role("review", "service", ("control",))
APPROVAL = Role("approval", "service", ("evidence-event", "approval"))
ROLES = (GATEWAY, DECISION, REVIEW, APPROVAL)

LIFETIME_DAYS = 730


def rotate_by(key: Key) -> int:
    """The end of one of our keys' declared lifetime (ECL1N-0158).

    It is not the key's `valid_until`, which would stop calls and distrust all that the key signed.
    """
    return key.valid_from + LIFETIME_DAYS * 86_400 * SECOND


def make_key(instance: Instance, role: Role, epoch: int, at: int) -> TrustedKey:
    """Stores a new private key, and returns its entry for the trust policy."""
    key, name = Ed25519PrivateKey.generate(), f"{role.name}-{epoch}"
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    if role is REVIEW:  # a launcher that could sign a lock could make the spawner run anything
        replace_file(instance.keys / f"{name}.pem", pem, 0o600)
    else:
        instance.write_for_gateway(instance.keys / f"{name}.pem", pem)
    return TrustedKey(
        key_id=f"{instance.urn}:key:{name}",
        suite_id=ED25519,
        public_key=base64.b64encode(key.public_key().public_bytes_raw()).decode(),
        principal=role.principal(instance).id,
        purposes=[f"ecl.purpose.{purpose}.v1" for purpose in role.purposes],
        valid_from=timestamp(at),
    )


def write_trust_policy(
    instance: Instance, epoch: int, keys: list[TrustedKey], revocations: list[Revocation]
) -> None:
    uri, method = f"{instance.urn}:trust-policy", "ecl.revocation.offline-bundle.v1"
    policy = TrustDocument("ecl_trust_policy_v1", uri, str(epoch), epoch, method, keys, revocations)
    text = orjson.dumps(to_builtins(policy), option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)
    try:
        TrustPolicy.load(text)
    except Invalid as error:
        raise Problem(
            f"That would not be a valid trust policy: {error.detail}", "It is unchanged."
        ) from None
    if instance.trust_policy_file.exists():  # evidence names the version that it was signed under
        before = instance.earlier_policies / f"{epoch - 1}.json"
        replace_file(before, instance.trust_policy_file.read_bytes(), 0o644)
    replace_file(instance.trust_policy_file, text, 0o644)


def load_policy(path: Path, fix: str = "Name a gateway's trust-policy.json.") -> TrustPolicy:
    with path.open("rb") as file:
        data = file.read(MAX_POLICY_BYTES + 1)
    try:
        return TrustPolicy.load(data)
    except Invalid as error:
        raise Problem(f"{path} is not a valid trust policy: {error}", fix) from None


def earlier_versions(paths: Iterable[Path], trust: TrustPolicy) -> list[TrustPolicy]:
    """The earlier versions of `trust` among these files, newest first."""
    paths = filter(Path.is_file, paths)  # a pipe in a stranger's folder would never end
    found = [load_policy(path, "Restore it, or move it away.") for path in paths]
    found.sort(key=lambda each: -each.document.epoch)
    same = (each for each in found if each.reference.id == trust.reference.id)
    return [each for each in same if each.document.epoch < trust.document.epoch]


def key_file(instance: Instance, key_id: str) -> Path:
    return instance.keys / f"{key_id.rpartition(':')[2]}.pem"


def read_trust_policy(instance: Instance) -> TrustPolicy:
    return load_policy(instance.trust_policy_file, "Restore it from a backup or an export.")


def signer(instance: Instance, trust: TrustPolicy, role: Role) -> Signer:
    """Signs with the role's newest key."""
    principal, policy = role.principal(instance), trust.document
    key_ids = [key.key_id for key in policy.keys if key.principal == principal.id]
    if not key_ids:
        raise Problem(
            f"The trust policy has no {role.name} key.", "Restore it from a backup or an export."
        )
    path = key_file(instance, key_ids[-1])
    if path.stat().st_mode & 0o007:
        raise Problem(
            f"Every account can read the signing key {path}.",
            f"Run `chmod o= {path}`, and replace the key if someone may have copied it.",
        )
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), None)
    except (ValueError, TypeError):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise Problem(f"{path} is not an Ed25519 private key.", "Restore it from a backup.")
    return Signer(key, key_ids[-1], principal, trust.reference, policy.revocation_policy)
