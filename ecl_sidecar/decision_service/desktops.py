"""The desktops that a decision service answers: each one's trust policy and bearer credential."""

import hashlib
import secrets
from typing import Literal

import msgspec

from ecl_sidecar.ecl.models import decode_text
from ecl_sidecar.ecl.models.integrity import TrustDocument
from ecl_sidecar.ecl.trust import DECISION_REQUEST, TrustPolicy
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Instance
from ecl_sidecar.keystore import keys


class Enrolled(msgspec.Struct, frozen=True):
    """What is stored of one desktop. Its bearer token is kept only as a digest."""

    principal: str
    token_sha256: str
    trust_policy: TrustDocument


class _File(msgspec.Struct):
    format: Literal[1]
    desktops: dict[str, Enrolled]


def token_digest(token: bytes) -> str:
    return hashlib.sha256(token).hexdigest()


def read_desktops(instance: Instance) -> dict[str, Enrolled]:
    path = instance.desktops_file
    try:
        return msgspec.json.decode(path.read_bytes(), type=_File, dec_hook=decode_text).desktops
    except FileNotFoundError:
        return {}
    except msgspec.DecodeError as error:
        raise Problem(f"{path} is damaged: {error}.", "Restore it from a backup.") from None


def write_desktops(instance: Instance, desktops: dict[str, Enrolled]) -> None:
    instance.write_for_gateway(instance.desktops_file, msgspec.json.encode(_File(1, desktops)))


def enrol(instance: Instance, name: str, theirs: TrustPolicy, new_token: bool) -> str | None:
    """Returns the desktop's credential, unless it keeps the one that it has."""
    desktops, principal = read_desktops(instance), _gateway_principal(theirs)
    own = keys.signer(instance, keys.read_trust_policy(instance), keys.DECISION)
    if own.key_id not in theirs.keys:
        trust = f"keys trust FILE --principal {own.principal.id} --purpose decision"
        raise Problem(
            "That desktop does not trust this service's key.",
            f"Copy {instance.trust_policy_file} to it as FILE, and run `ecl-sidecar {trust}` there."
            " Then bring its trust policy here again.",
        )
    for other, each in desktops.items():
        if (other == name) != (each.principal == principal):
            cause = "already enrolled as" if other != name else "not the one enrolled as"
            remove = instance.command("desktops", "remove", other)
            raise Problem(f"That desktop is {cause} {other}.", f"To replace it, run `{remove}`.")
    before = desktops.get(name)
    if before and theirs.document.epoch < before.trust_policy.epoch:
        raise Problem("That is an older trust policy than the one enrolled.", "Bring the newest.")
    token = secrets.token_urlsafe(32)
    kept = before.token_sha256 if before and not new_token else None
    desktops[name] = Enrolled(principal, kept or token_digest(token.encode()), theirs.document)
    write_desktops(instance, desktops)
    return None if kept else token


def _gateway_principal(trust: TrustPolicy) -> str:
    principals = {key.principal for key in trust.keys.values() if DECISION_REQUEST in key.purposes}
    if len(principals) != 1:
        raise Problem("That is not one gateway's trust policy.", "Use its trust-policy.json.")
    return principals.pop()
