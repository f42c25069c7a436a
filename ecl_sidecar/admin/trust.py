"""Changes to the trust policy: trusting another party's keys, rotation and revocation.

Each step leaves a policy, a lock and keys that work together, so a crash can come anywhere.
"""

import re
from collections.abc import Collection, Iterator, Sequence

from msgspec.structs import replace

from ecl_sidecar.admin.review.workflow import changing, lock_in_force
from ecl_sidecar.admin.second_operator import confirm
from ecl_sidecar.claim.lock import read_lock, write_lock
from ecl_sidecar.clock import Clock
from ecl_sidecar.control.client import record_change
from ecl_sidecar.ecl import trust as purposes
from ecl_sidecar.ecl.models import parse_as
from ecl_sidecar.ecl.models.integrity import Revocation, TrustedKey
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
_CLOCK_SKEW = 86_400 * SECOND
_NOTICE = 90 * 86_400 * SECOND


def trust_keys(
    instance: Instance, theirs: TrustPolicy, principal: str, uses: Sequence[str]
) -> list[str]:
    """Copies the principal's keys for these uses, and its revocations. Returns what changed."""
    if principal.startswith(instance.urn):
        raise Problem(f"{principal} is a part of this gateway.", "Name another party.")
    offered = _offered(theirs, principal, uses)
    with changing(instance):
        trust = keys.read_trust_policy(instance)
        entries = {key.key_id: key for key in trust.document.keys}
        revoked, changed = _revocations(trust), []
        for key in offered:
            known = entries.get(name := key.key_id, key)
            is_same = (known.public_key, known.principal) == (key.public_key, key.principal)
            if name.startswith(instance.urn) or not is_same:
                fix = "Ask that party for a key with a new id."
                raise Problem(f"The key id {brief(name, 200)} belongs to another key.", fix)
            merged = replace(key, purposes=sorted({*key.purposes, *known.purposes}))
            if entries.get(name) != merged:
                entries[name] = merged
                changed.append(name)
        for name, each in _revocations(theirs).items():
            held = name in entries and entries[name].principal == principal
            if held and _is_earlier(each.effective_at, revoked.get(name)):
                revoked[name] = each
                changed.append(name)
        if changed:
            before = {key.key_id: key for key in trust.document.keys}
            if new := [key for key in entries.values() if before.get(key.key_id) != key]:
                what = f"trust keys of {principal}"
                confirm(instance, lock_in_force(instance), "trust-policy", what, new)
            _publish(instance, trust, list(entries.values()), revoked.values())
    return list(dict.fromkeys(changed))


def _offered(theirs: TrustPolicy, principal: str, uses: Sequence[str]) -> list[TrustedKey]:
    """Each key gets only the purposes asked for, whatever else its owner lets it sign."""
    own, who = [e for e in theirs.document.keys if e.principal == principal], brief(principal, 200)
    if not own:
        named = ", ".join(sorted({key.principal for key in theirs.keys.values()}))
        raise Problem(f"That policy has no key of {who}.", f"It names {brief(named, 800)}.")
    granted: dict[str, set[str]] = {}
    for needed in (PURPOSES[use] for use in uses):
        if not (fit := [key for key in own if {*needed} <= {*key.purposes}]):
            fix = "Check the purpose, or ask that party for a key that does."
            raise Problem(f"No key of {who} holds {' and '.join(needed)}.", fix)
        for key in fit:
            granted.setdefault(key.key_id, set()).update(needed)
    return [replace(e, purposes=sorted(granted[e.key_id])) for e in own if e.key_id in granted]


def rotate(instance: Instance, retire: bool) -> list[str]:
    """Replaces every key of the gateway's own. Returns the ids of the new ones.

    Evidence is `verified` only while its keys are acceptable (EBMP2-060), so the old ones stay
    so unless `retire`. An old review key signs no evidence, and always ends.
    """
    with changing(instance):
        made = _add_keys(instance, keys.ROLES)
        _retire_keys(instance, keys.ROLES if retire else [keys.REVIEW])
    return made


def revoke(
    instance: Instance, name: str, since: int | None, reason: str
) -> tuple[Revocation, list[str]]:
    """A key in use is replaced first. Returns the revocation, and the ids of any new keys."""
    if since is not None and not 0 <= since <= Clock().wall():
        fix = "Give the earliest time of a compromise."
        raise Problem("That time is in the future, or before 1970.", fix)
    with changing(instance):
        trust = keys.read_trust_policy(instance)
        key_id = _find_key(trust, name)
        before = _revocations(trust).get(key_id)
        asked = timestamp(Clock().wall() if since is None else since)
        if before and not _is_earlier(asked, before):
            fix = "Only an earlier --since changes that."
            raise Problem(f"{key_id} is already revoked, from {before.effective_at}.", fix)
        roles = [role for role, used in in_use(instance, trust).items() if used == key_id]
        made = _add_keys(instance, roles) if roles else []
        # Without --since, it takes effect only once the new key is in use.
        revocation = Revocation(
            key_id, timestamp(Clock().wall()) if since is None else asked, reason
        )
        _retire_keys(instance, [keys.REVIEW], revocation)
    return revocation, made


def in_use(instance: Instance, trust: TrustPolicy) -> dict[keys.Role, str]:
    """The key with which each part of the gateway signs."""
    newest = {key.principal: key.key_id for key in trust.keys.values()}
    principals = {role: role.principal(instance).id for role in keys.ROLES}
    return {role: newest[name] for role, name in principals.items() if name in newest}


def overdue(instance: Instance, trust: TrustPolicy, at: int) -> list[str]:
    """The keys in use whose lifetime has ended by then."""
    used = in_use(instance, trust).values()
    return [key_id for key_id in used if keys.rotate_by(trust.keys[key_id]) <= at]


def key_warnings(instance: Instance, now: int) -> Iterator[str]:
    """What `status` says, from 90 days before, of our own keys' lifetime and others' validity."""
    trust, soon = keys.read_trust_policy(instance), now + _NOTICE
    if due := overdue(instance, trust, soon):
        end = min(keys.rotate_by(trust.keys[key_id]) for key_id in due)
        yield (
            f"The lifetime of {', '.join(short_name(instance, each) for each in due)}"
            f" {'ended' if end <= now else 'ends'} on {timestamp(end)[:10]}. Calls go on, but"
            f" ECL-1 wants new keys by then. Run `{instance.command('keys', 'rotate')}`."
        )
    held = [key for key in trust.keys.values() if not key.revoked(now)]
    lasting = {(key.principal, key.purposes) for key in held if not key.ended(soon)}
    for key in held:
        if key.valid_until and (key.principal, key.purposes) not in lasting:
            if key.principal.startswith(instance.urn) or now > key.valid_until + _NOTICE:
                continue
            yield (
                f"The key {key.key_id} is valid only until {timestamp(key.valid_until)[:10]}, and"
                " calls that need it stop then. Get its successor, and run `keys trust`."
            )


def short_name(instance: Instance, key_id: str) -> str:
    return key_id.removeprefix(f"{instance.urn}:key:")


def _find_key(trust: TrustPolicy, name: str) -> str:
    if name in trust.keys:
        return name
    found = [key_id for key_id in trust.keys if key_id.lower().endswith(f":{name.lower()}")]
    if len(found) != 1:
        count = "More than one" if found else "No"
        raise Problem(f"{count} key is named {brief(name)}.", "`ecl-sidecar keys list` has them.")
    return found[0]


def _revocations(trust: TrustPolicy) -> dict[str, Revocation]:
    return {each.key_id: each for each in trust.document.revocations}


def _is_earlier(time: str, revocation: Revocation | None) -> bool:
    return revocation is None or instant(time) < instant(revocation.effective_at)


def _add_keys(instance: Instance, roles: Sequence[keys.Role]) -> list[str]:
    """The old keys stay valid meanwhile, because one of them has signed the lock."""
    trust = keys.read_trust_policy(instance)
    epoch, start = trust.document.epoch + 1, Clock().wall() - _CLOCK_SKEW
    made = [parse_as(keys.make_key(instance, e, epoch, start), TrustedKey, "key") for e in roles]
    _publish(instance, trust, trust.document.keys + made, trust.document.revocations)
    return [key.key_id for key in made]


def _retire_keys(instance: Instance, roles: Sequence[keys.Role], *revocations: Revocation) -> None:
    """Deletes each private key that has a successor, and ends the validity of those of `roles`."""
    if lock_in_force(instance):
        _, signed = read_lock(instance, keys.read_trust_policy(instance), Clock().wall())
        write_lock(instance, signed)
        record_change(instance)
    trust, now = keys.read_trust_policy(instance), Clock().wall()
    used = in_use(instance, trust)
    entries, ending = [], {trust.keys[used[role]].principal for role in roles if role in used}
    for key in trust.document.keys:
        if key.principal in ending and key.key_id not in used.values() and not key.valid_until:
            key = replace(key, valid_until=timestamp(max(now, instant(key.valid_from) + SECOND)))
        entries.append(key)
    revoked = _revocations(trust) | {each.key_id: each for each in revocations}
    _publish(instance, trust, entries, revoked.values())
    needed = {keys.key_file(instance, key_id) for key_id in used.values()}
    for path in set(instance.keys.iterdir()) - needed:
        if _KEY_FILE.fullmatch(path.name):
            path.unlink()
    flush_folder(instance.keys)


def _publish(
    instance: Instance,
    trust: TrustPolicy,
    entries: list[TrustedKey],
    revoked: Collection[Revocation],
) -> None:
    """A full policy drops retired keys, then the oldest replaced. Earlier versions hold them."""
    needed = {each.key_id for each in revoked} | {*in_use(instance, trust).values()}
    spare = [e for e in entries if e.principal.startswith(instance.urn) and e.key_id not in needed]
    spare.sort(key=lambda key: not key.valid_until)
    dropped = spare[: max(0, len(entries) - _MOST_KEYS)]
    kept = [key for key in entries if key not in dropped]
    keys.write_trust_policy(instance, trust.document.epoch + 1, kept, list(revoked))
    record_change(instance)  # at each step, so that the launcher never mixes two versions
