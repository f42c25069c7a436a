"""Changing the trust policy: another party's keys, rotation and revocation.

Each step leaves a policy, a lock and keys that work together, so a crash can come anywhere.
"""

import re
from collections.abc import Sequence

from ecl_sidecar.admin.review.workflow import changing, lock_in_force
from ecl_sidecar.claim.lock import write_lock
from ecl_sidecar.clock import Clock
from ecl_sidecar.control.client import record_change
from ecl_sidecar.ecl import trust as purposes
from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.timestamps import SECOND, instant, timestamp
from ecl_sidecar.ecl.trust import TrustPolicy
from ecl_sidecar.errors import Problem
from ecl_sidecar.files import flush_folder
from ecl_sidecar.instance import Instance
from ecl_sidecar.keystore import keys
from ecl_sidecar.text import brief

PURPOSES = {
    "decision": (purposes.DECISION_RESPONSE,),
    "approval": (purposes.EVIDENCE_EVENT, purposes.APPROVAL),
    "witness": (purposes.OBSERVATION,),
}
"""What another party can be trusted for, and the registered purposes that its key must hold."""

_MOST_KEYS = 128
_KEY_FILE = re.compile(rf"\.?({'|'.join(role.name for role in keys.ROLES)})-[0-9]+\.pem(\..*)?")
"""Also the temporary file that a crash can leave."""
_CLOCK_ALLOWANCE = 86_400 * SECOND


def trust_keys(
    instance: Instance, theirs: TrustPolicy, principal: str, uses: Sequence[str]
) -> list[str]:
    """Copies the principal's keys for these uses, and its revocations. Returns what changed."""
    if principal.startswith(instance.urn):
        raise Problem(f"{principal} is a part of this gateway.", "Name another party.")
    offered = _offered(theirs, principal, uses)
    with changing(instance):
        trust = keys.read_trust_policy(instance)
        entries = {key["key_id"]: key for key in trust.document["keys"]}
        revoked = {each["key_id"]: each for each in trust.document["revocations"]}
        changed = []
        for key in offered:
            name = key["key_id"]
            known = entries.get(name, key)
            if name.startswith(instance.urn) or any(
                known[member] != key[member] for member in ("public_key", "principal")
            ):
                raise Problem(
                    f"The key id {brief(name, 200)} belongs to another key.",
                    "Ask that party for a key with a new id.",
                )
            key["purposes"] = sorted({*key["purposes"], *known["purposes"]})
            if entries.get(name) != key:
                changed.append(name)
            entries[name] = key
        for each in theirs.document["revocations"]:
            name = each["key_id"]
            held = name in entries and entries[name]["principal"] == principal
            if held and _is_earlier(each["effective_at"], revoked.get(name)):
                revoked[name] = each
                changed.append(name)
        if changed:
            _publish(instance, trust, list(entries.values()), list(revoked.values()))
    return list(dict.fromkeys(changed))


def _offered(theirs: TrustPolicy, principal: str, uses: Sequence[str]) -> list[Json]:
    """Each key gets only the purposes asked for, whatever else its owner lets it sign."""
    own = [key for key in theirs.document["keys"] if key["principal"] == principal]
    if not own:
        named = ", ".join(sorted({key.principal for key in theirs.keys.values()}))
        raise Problem(
            f"That policy has no key of {brief(principal, 200)}.", f"It names {brief(named, 800)}."
        )
    granted: dict[str, set[str]] = {}
    for use in uses:
        fit = [key for key in own if {*PURPOSES[use]} <= {*key["purposes"]}]
        if not fit:
            raise Problem(
                f"No key of {brief(principal, 200)} holds {' and '.join(PURPOSES[use])}.",
                "Check the purpose, or ask that party for a key that does.",
            )
        for key in fit:
            granted.setdefault(key["key_id"], set()).update(PURPOSES[use])
    return [
        key | {"purposes": sorted(granted[key["key_id"]])}
        for key in own
        if key["key_id"] in granted
    ]


def rotate(instance: Instance, retire: bool) -> list[str]:
    """Replaces every key of the gateway's own. Returns the ids of the new ones.

    Evidence is `verified` only while its keys are acceptable (EBMP2-060), so the old ones stay
    so unless `retire`. An old review key signs no evidence, and always ends.
    """
    with changing(instance):
        made = _bring_in(instance, keys.ROLES)
        _put_away(instance, keys.ROLES if retire else [keys.REVIEW], None)
    return made


def revoke(instance: Instance, name: str, since: int | None, reason: str) -> tuple[Json, list[str]]:
    """A key in use is replaced first. Returns the revocation, and the ids of any new keys."""
    if since is not None and not 0 <= since <= Clock().wall():
        raise Problem(
            "That time is in the future, or before 1970.", "Give the earliest time of a compromise."
        )
    with changing(instance):
        trust = keys.read_trust_policy(instance)
        key_id = _named(trust, name)
        before = next((r for r in trust.document["revocations"] if r["key_id"] == key_id), None)
        asked = timestamp(Clock().wall() if since is None else since)
        if before and not _is_earlier(asked, before):
            raise Problem(
                f"{key_id} is already revoked, from {before['effective_at']}.",
                "Only an earlier --since changes that.",
            )
        roles = [role for role, used in in_use(instance, trust).items() if used == key_id]
        made = _bring_in(instance, roles) if roles else []
        effective = timestamp(Clock().wall() if since is None else since)
        revocation = {"key_id": key_id, "effective_at": effective, "reason": reason}
        _put_away(instance, [keys.REVIEW], revocation)
    return revocation, made


def in_use(instance: Instance, trust: TrustPolicy) -> dict[keys.Role, str]:
    """The key with which each part of the gateway signs."""
    newest = {key.principal: key.key_id for key in trust.keys.values()}
    principals = {role: role.principal(instance)["id"] for role in keys.ROLES}
    return {role: newest[name] for role, name in principals.items() if name in newest}


def short_name(instance: Instance, key_id: str) -> str:
    return key_id.removeprefix(f"{instance.urn}:key:")


def _named(trust: TrustPolicy, name: str) -> str:
    if name in trust.keys:
        return name
    found = [key_id for key_id in trust.keys if key_id.lower().endswith(f":{name.lower()}")]
    if len(found) != 1:
        count = "More than one" if found else "No"
        raise Problem(f"{count} key is named {brief(name)}.", "`ecl-sidecar keys list` has them.")
    return found[0]


def _is_earlier(time: str, revocation: Json | None) -> bool:
    return revocation is None or instant(time) < instant(revocation["effective_at"])


def _bring_in(instance: Instance, roles: Sequence[keys.Role]) -> list[str]:
    """The old keys stay good meanwhile, because one of them has signed the lock."""
    trust = keys.read_trust_policy(instance)
    epoch, start = trust.document["epoch"] + 1, Clock().wall() - _CLOCK_ALLOWANCE
    made = [keys.make_key(instance, role, epoch, start) for role in roles]
    _publish(instance, trust, trust.document["keys"] + made, trust.document["revocations"])
    return [key["key_id"] for key in made]


def _put_away(instance: Instance, retired: Sequence[keys.Role], revocation: Json | None) -> None:
    """Destroys each private key that has a successor, and ends those of the `retired` roles."""
    if lock := lock_in_force(instance):
        write_lock(instance, lock)
        record_change(instance)
    trust, now = keys.read_trust_policy(instance), Clock().wall()
    used = set(in_use(instance, trust).values())
    entries, ending = [], {role.principal(instance)["id"] for role in retired}
    for key in trust.document["keys"]:
        if key["principal"] in ending and key["key_id"] not in used:
            end = timestamp(max(now, instant(key["valid_from"]) + SECOND))
            key = key | {"valid_until": key.get("valid_until", end)}
        entries.append(key)
    revoked = {each["key_id"]: each for each in trust.document["revocations"]}
    if revocation:
        revoked[revocation["key_id"]] = revocation
    _publish(instance, trust, entries, list(revoked.values()))
    needed = {keys.key_file(instance, key_id) for key_id in used}
    for path in set(instance.keys.iterdir()) - needed:
        if _KEY_FILE.fullmatch(path.name):
            path.unlink()
    flush_folder(instance.keys)


def _publish(
    instance: Instance, trust: TrustPolicy, entries: list[Json], revocations: list[Json]
) -> None:
    """A full policy drops retired keys, then the oldest replaced. Earlier versions hold them."""
    needed = {each["key_id"] for each in revocations} | {*in_use(instance, trust).values()}
    spare = [
        key
        for key in entries
        if key["principal"].startswith(instance.urn) and key["key_id"] not in needed
    ]
    spare.sort(key=lambda key: "valid_until" not in key)
    dropped = spare[: max(0, len(entries) - _MOST_KEYS)]
    kept = [key for key in entries if key not in dropped]
    keys.write_trust_policy(instance, trust.document["epoch"] + 1, kept, revocations)
    record_change(instance)  # at each step, so that the launcher never reads halves of two
