"""Checks of what a review signed, and of the keys that the trust policy accepts."""

import msgspec

from ecl_sidecar.admin.assessment.checks.claim import endpoints
from ecl_sidecar.admin.assessment.target import Faults, Target
from ecl_sidecar.admin.review.certificates import read_anchors
from ecl_sidecar.admin.review.pins import rules_text
from ecl_sidecar.admin.trust import PURPOSES
from ecl_sidecar.claim.lock import Remote, read_lock
from ecl_sidecar.claim.register import annex_has_expired, mapping
from ecl_sidecar.ecl.findings import Invalid
from ecl_sidecar.ecl.timestamps import SECOND
from ecl_sidecar.ecl.trust import Key
from ecl_sidecar.errors import Problem
from ecl_sidecar.keystore import keys
from ecl_sidecar.keystore.secrets import Secrets

_KEY_LIFETIME = 730 * 86_400 * SECOND  # ECL1N-0158
_PROBE_TYPE = "application/vnd.ecl-sidecar.probe"


def is_signed(target: Target) -> Faults:
    try:
        read_lock(target.instance, target.trust, target.at)
    except Problem as problem:
        yield problem


def mappings_are_whole(target: Target) -> Faults:
    lock = target.lock
    registered = {
        (entry.action_class_id, resource)
        for entry in (lock.register.entries if lock.register else ())
        for resource in entry.affected_resources
    }
    for name, server in lock.servers.items():
        for kind, table in ("tool", server.tools), ("method", server.methods):
            for tool, each in table.items():
                due = mapping(server.identity, kind, tool, each.definition.encode(), each.controls)
                if each.mapping != due or (due.action_class, due.server_id) not in registered:
                    yield Problem(
                        f"The mapping of {name} / {tool} does not fit its definition or register.",
                        f"Delete {target.instance.lock_file}. {target.fix_by_running('review')}",
                    )


def annex_is_current(target: Target) -> Faults:
    if annex_has_expired(target.lock, target.at):
        yield Problem(
            "The disclosures were last reviewed over a year ago, and have expired.",
            f"See that they still hold. {target.fix_by_running('review')}",
        )


def edits_are_reviewed(target: Target) -> Faults:
    claim, lock = target.claim, target.lock
    now, then = msgspec.structs.asdict(claim), msgspec.structs.asdict(lock.claim)
    edited = [f"`{key}`" for key in now if key != "servers" and now[key] != then[key]]
    edited += [
        f"`servers.{name}`"
        for name in claim.servers | lock.claim.servers
        if claim.servers.get(name) != lock.claim.servers.get(name)
    ]
    if claim.rules == lock.claim.rules and rules_text(target.instance, claim) != lock.rules:
        edited.append(str(claim.rules))
    launches = {f"servers.{name}": each.launch for name, each in lock.servers.items()}
    launches |= {f"obligations.{kind}": each for kind, each in lock.services.items()}
    launches |= lock.services
    for key, endpoint in endpoints(lock.claim).items():
        if endpoint.ca_file and not _still_holds(endpoint.ca_file, launches[key].remote):
            edited.append(endpoint.ca_file)
    if edited:
        yield Problem(
            f"Edited since the review: {', '.join(edited)}.", target.fix_by_running("review")
        )


def _still_holds(path: str, remote: Remote | None) -> bool:
    try:
        return remote is not None and read_anchors(path) == remote.anchors
    except Problem:
        return False


def secrets_are_set(target: Target) -> Faults:
    store = Secrets(target.instance)
    for launch in target.lock.launches():
        for variable in launch.secrets:
            try:
                store.get(launch.name, variable)
            except Problem as problem:
                yield problem


def own_keys_work(target: Target) -> Faults:
    """Each role signs, and the signature is verified for each of its purposes."""
    instance, trust = target.instance, keys.read_trust_policy(target.instance)
    for role in keys.ROLES:
        signature = keys.signer(instance, trust, role).signature(_PROBE_TYPE, b"")
        purposes = {f"ecl.purpose.{purpose}.v1" for purpose in role.purposes}
        key, flaw = trust.keys[signature.key_id], ""
        if key.purposes - purposes:
            flaw = f"It also holds {', '.join(sorted(key.purposes - purposes))}."
        elif target.at - key.valid_from > _KEY_LIFETIME:
            flaw = "It has signed for over 24 months."
        try:
            for purpose in purposes:
                trust.verify_signature(signature, _PROBE_TYPE, b"", purpose=purpose, at=target.at)
        except Invalid as invalid:
            flaw = invalid.detail
        if flaw:
            yield Problem(
                f"The {role.name} key is unfit. {flaw}", target.fix_by_running("keys", "rotate")
            )


def agent_is_not_trusted(target: Target) -> Faults:
    """MG1-013: no proof may come from the governed AI system."""
    for key in _live_keys(target, target.instance.actor.id):
        yield Problem(
            f"The trust policy accepts {key.key_id}, a key of the agent's.",
            target.fix_by_running("keys", "revoke", key.key_id),
        )


def decider_is_trusted(target: Target) -> Faults:
    remote = target.claim.decision
    principal = remote.principal if remote else keys.DECISION.principal(target.instance).id
    yield from _lacks_key(target, principal, "decision")


def issuers_are_trusted(target: Target) -> Faults:
    for obligation in target.claim.obligations.values():
        for issuer in obligation.issuers:
            yield from _lacks_key(target, issuer, obligation.verifier)


def _live_keys(target: Target, principal: str) -> list[Key]:
    return [
        key
        for key in target.trust.keys.values()
        if key.principal == principal
        and not key.revoked(target.at)
        and key.valid_from <= target.at < (key.valid_until or target.at + 1)
    ]


def _lacks_key(target: Target, principal: str, use: str) -> Faults:
    if not any(key.purposes >= {*PURPOSES[use]} for key in _live_keys(target, principal)):
        own = principal.startswith(target.instance.urn)
        trust = ("trust", "FILE", "--principal", principal, "--purpose", use)
        yield Problem(
            f"The trust policy has no valid key of {principal} with {PURPOSES[use][-1]}.",
            target.fix_by_running("keys", "rotate")
            if own
            else target.fix_by_running("keys", *trust),
        )
