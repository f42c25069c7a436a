"""The parts of a review that concern no server: Cedar rules, others' keys and the telemetry."""

import os
from collections.abc import Collection, Iterator

from ecl_sidecar.admin.access import as_account, first_changeable
from ecl_sidecar.claim.lock import Lock, LockedServer
from ecl_sidecar.claim.model import Claim, Telemetry
from ecl_sidecar.claim.parser import read_text
from ecl_sidecar.ecl import trust as purposes
from ecl_sidecar.ecl.canonical import has_noncharacter
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Instance
from ecl_sidecar.keystore.keys import read_trust_policy
from ecl_sidecar.telemetry.otlp import load_protobuf
from ecl_sidecar.text import brief

_PURPOSES = {
    "decision": purposes.DECISION_RESPONSE,
    "approval": purposes.APPROVAL,
    "witness": purposes.OBSERVATION,
}


def rules_text(instance: Instance, claim: Claim) -> str | None:
    if claim.rules is None:
        return None
    path = instance.claim_file.parent / claim.rules
    if not path.is_file():
        raise Problem(f"The rules file {path} does not exist.", "Write it, or correct `rules`.")
    text = read_text(path).replace("\r\n", "\n")
    if has_noncharacter(text.encode()):
        raise Problem(f"{path} holds a Unicode noncharacter.", "Write it as \\u{…}.")
    return text


def pinned_rules(
    instance: Instance, claim: Claim, servers: dict[str, LockedServer], claimed: Collection[str]
) -> str | None:
    if text := rules_text(instance, claim):
        from ecl_sidecar.decision.cedar.validator import validate

        try:
            validate(text, servers, claimed)
        except Problem as problem:
            raise Problem(f"{claim.rules}: {problem.cause}", problem.fix) from None
    return text


def rules_news(instance: Instance, lock: Lock) -> Iterator[str]:
    """What `status` says when the rules file differs from the reviewed rules."""
    try:
        if rules_text(instance, lock.claim) != lock.rules:
            review = instance.command("review")
            yield f"{lock.claim.rules} has edits that are not in force. Run `{review}`."
    except Problem as problem:
        yield f"{problem.cause} The rules as they were reviewed stay in force."
    except PermissionError:  # an operator who is not root
        pass


def check_telemetry(instance: Instance, telemetry: Telemetry) -> None:
    if not (file := telemetry.file):
        return load_protobuf()
    folder, account = os.path.dirname(file), instance.gateway

    def is_writable() -> bool:
        if os.path.lexists(file):
            is_plain = os.path.isfile(file) and not os.path.islink(file)
            return is_plain and os.access(file, os.R_OK | os.W_OK) and os.access(folder, os.R_OK)
        return os.access(f"{folder}/", os.R_OK | os.W_OK | os.X_OK)

    fix = f"Name a file in a folder that only {account.name} can write, such as one in /var/log."
    if not as_account(account, is_writable, bool):
        raise Problem(f"{account.name} cannot write the telemetry to {file}.", fix)
    if not instance.same_account and (place := first_changeable(instance.agent, [folder])):
        raise Problem(f"{instance.agent.name} could change the telemetry, at {place}.", fix)
    return None


def check_parties(instance: Instance, claim: Claim) -> None:
    """Each party that the claim accepts needs a key with the purpose of its role."""
    if claim.needs_second_operator and instance.same_account:
        raise Problem("A trial has one account, so it has no second operator.", "Remove `changes`.")
    parties = [(claim.decision.principal, "decision")] if claim.decision else []
    parties += [(who, each.verifier) for each in claim.obligations.values() for who in each.issuers]
    keys = read_trust_policy(instance).keys.values() if parties else ()
    for principal, use in parties:
        if principal == instance.actor.id:
            raise Problem(f"{principal} is the agent, which cannot be an issuer.", "Remove it.")
        if not any(key.principal == principal and _PURPOSES[use] in key.purposes for key in keys):
            trust = instance.command(
                "keys", "trust", "FILE", "--principal", principal, "--purpose", use
            )
            raise Problem(
                f"The trust policy has no {use} key of {brief(principal, 200)}.",
                f"With that party's trust policy as FILE, run `{trust}`.",
            )
