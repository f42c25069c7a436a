"""Each requirement of the profile with its checks, and how their results combine."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import msgspec

from ecl_sidecar.admin.assessment.checks import (
    bypasses,
    claim,
    lock,
    permissions,
    privileges,
    servers,
    storage,
)
from ecl_sidecar.admin.assessment.target import Faults, NotCheckable, Target
from ecl_sidecar.errors import Problem

Status = Literal["pass", "fail", "not checkable here"]
NOT_CHECKABLE: Status = "not checkable here"


class Requirement(NamedTuple):
    title: str
    not_shown: str
    per_call: bool = False
    """It says what happens during a call, so a deployment can fail it but not show it met."""


def _per_call(title: str) -> Requirement:
    return Requirement(title, "It concerns each call. `verify` checks the evidence.", per_call=True)


_DECLARED = "That each call keeps to it, which `verify` checks in the evidence."
REQUIREMENTS = {
    1: Requirement(
        "The gateway is out of the agent's reach; open paths are disclosed",
        "Ways to root other than sudo and known groups (polkit, doas, a stolen password),"
        " configs of other clients or in folders that no client lists, servers that an editor's"
        " extension or a hosted account adds, and code that a server finds by itself.",
    ),
    2: Requirement("Each method on offer is mapped or listed", _DECLARED),
    3: Requirement("Each tool has a signed mapping", "That its action class and target are apt."),
    4: _per_call("A decision binds the whole call"),
    5: Requirement("The decision point is trusted", _DECLARED),
    6: _per_call("A refusal has its defined code"),
    7: _per_call("Without a decision, nothing is forwarded"),
    8: Requirement(
        "The claim and the servers are as reviewed",
        "What a tool does. Only the code of an installed package is pinned.",
    ),
    9: Requirement(
        "The broker alone holds the credentials",
        "Credentials that neither the broker nor an entry holds (SSH keys, browser sessions)."
        " Not searched: keyrings, compressed or encrypted files, git history, the files of"
        " projects other than `.env` and `.git/config`, and anything outside the usual places.",
    ),
    10: _per_call("Each call leaves signed evidence"),
    11: Requirement(
        "Remote peers, if any, are authenticated",
        "That the trust anchors are well chosen. A local server is reached over pipes, not TLS.",
    ),
    12: _per_call("Records fit the published schema"),
    13: Requirement("Declared obligations, if any, have trusted issuers", _DECLARED),
    14: Requirement("The release guard can be met", _DECLARED),
    15: _per_call("Release times are recorded as observed"),
    16: Requirement(
        "The journal is private and on durable storage",
        "That the device honours a flush. Recovery is not run.",
    ),
    17: _per_call("Without evidence, nothing is released"),
}


class Check(NamedTuple):
    requirement: int
    statement: str
    faults: Callable[[Target], Faults]


CHECKS = {
    "claim": Check(1, "The claim is valid and names a server.", claim.is_valid),
    "annex": Check(1, "Shared folders and networks are disclosed.", claim.annex_is_complete),
    "annex-age": Check(1, "No disclosure has expired.", lock.annex_is_current),
    "accounts": Check(1, "Each part has its own account.", privileges.accounts_are_separate),
    "files": Check(1, "The agent cannot change the claim.", permissions.gateway_files_are_fixed),
    "units": Check(1, "The agent cannot change the units.", permissions.units_are_fixed),
    "code": Check(1, "The agent cannot change the gateway.", permissions.gateway_code_is_fixed),
    "server-code": Check(1, "The agent cannot change a server.", permissions.server_code_is_fixed),
    "signal": Check(1, "The agent cannot stop the gateway.", privileges.cannot_signal_the_gateway),
    "operator": Check(1, "The agent cannot act as operator.", privileges.is_no_operator),
    "sudo": Check(1, "The agent has no passwordless sudo.", privileges.has_no_passwordless_sudo),
    "groups": Check(1, "No group or socket makes the agent root.", privileges.has_no_root_group),
    "configs": Check(1, "No config holds a direct server.", bypasses.configs_are_wrapped),
    "copies": Check(1, "No server also runs as the agent.", bypasses.no_copy_runs),
    "methods": Check(2, "Servers offer the mapped methods.", servers.offer_what_is_mapped),
    "lock": Check(3, "A review signed the lock.", lock.is_signed),
    "mappings": Check(3, "Mappings fit tools and register.", lock.mappings_are_whole),
    "decider": Check(5, "The decision point has a valid key.", lock.decider_is_trusted),
    "edits": Check(8, "No edit waits for review.", lock.edits_are_reviewed),
    "starts": Check(8, "Each server starts as locked.", servers.all_start),
    "pins": Check(8, "Each server matches its pins.", servers.match_their_pins),
    "plain-secrets": Check(9, "The claim shows no credential.", claim.holds_no_credential),
    "secrets-set": Check(9, "Each secret is in the store.", lock.secrets_are_set),
    "secrets-closed": Check(9, "The agent cannot read a secret.", permissions.secrets_are_closed),
    "keys-closed": Check(9, "The agent cannot read a key.", permissions.keys_are_closed),
    "launcher-keys": Check(
        9, "Root's keys are root's alone.", permissions.launcher_has_only_its_keys
    ),
    "config-secrets": Check(
        9, "No file of the agent's holds a secret.", bypasses.configs_hold_no_secret
    ),
    "environments": Check(
        9, "No process of the agent's has a secret.", bypasses.no_process_holds_a_secret
    ),
    "own-keys": Check(10, "Each role has a fit key.", lock.own_keys_work),
    "controls": Check(10, "The output controls can work.", claim.controls_can_work),
    "tls": Check(11, "No peer uses plain HTTP.", claim.uses_tls),
    "remotes": Check(11, "Each remote peer answers.", servers.remote_servers_answer),
    "issuers": Check(13, "Each issuer has a fit key.", lock.issuers_are_trusted),
    "agent-key": Check(13, "No key of the agent's is trusted.", lock.agent_is_not_trusted),
    "guard": Check(14, "Proofs outlast the guard.", claim.guard_leaves_time),
    "flush": Check(14, "A flush fits in the guard.", storage.flushes_within_the_guard),
    "evidence-mode": Check(16, "The evidence is the gateway's alone.", storage.is_private),
    "evidence-closed": Check(
        16, "The agent cannot read the evidence.", permissions.evidence_is_closed
    ),
    "durable": Check(16, "The evidence is on a local disk.", storage.survives_a_crash),
    "room": Check(17, "The journal has room.", storage.has_room),
}


class Fault(msgspec.Struct):
    cause: str
    fix: str


class CheckResult(msgspec.Struct):
    check: str
    statement: str
    status: Status
    faults: list[Fault]
    why_unchecked: str | None


class RequirementResult(msgspec.Struct):
    requirement: str
    title: str
    status: Status
    checks: list[CheckResult]
    not_shown: str


def run_check(name: str, target: Target) -> CheckResult:
    """A check passes only by running to its end without a fault."""
    check, problems, why = CHECKS[name], list[Problem](), None
    try:
        for problem in check.faults(target):
            problems.append(problem)
    except NotCheckable as unchecked:
        why = str(unchecked)
    except Problem as problem:
        problems.append(problem)
    except OSError as error:
        cause = f"{error.filename or name}: {error.strerror or error}."
        problems.append(Problem(cause, "Restore it, or correct its path."))
    status: Status = "fail" if problems else NOT_CHECKABLE if why else "pass"
    faults = [Fault(each.cause, each.fix) for each in problems]
    return CheckResult(name, check.statement, status, faults, why)


def check_requirements(target: Target) -> list[RequirementResult]:
    found = []
    for number, requirement in REQUIREMENTS.items():
        own = [name for name, check in CHECKS.items() if check.requirement == number]
        results = [run_check(name, target) for name in own]
        statuses = {each.status for each in results}
        shown = statuses == {"pass"} and target.deployed and not requirement.per_call
        status: Status = "fail" if "fail" in statuses else "pass" if shown else NOT_CHECKABLE
        found.append(
            RequirementResult(
                f"MG1-{number:03}", requirement.title, status, results, requirement.not_shown
            )
        )
    return found
