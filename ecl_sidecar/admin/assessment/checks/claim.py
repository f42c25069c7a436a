"""Checks that need only the claim. Each yields its faults."""

import json
import os

from msgspec.structs import replace

from ecl_sidecar.admin.assessment.target import Faults, Target
from ecl_sidecar.admin.packages.programs import refuse_downloader
from ecl_sidecar.admin.review.validation import plain_credentials, vet
from ecl_sidecar.claim.editor import NETWORK_PATH
from ecl_sidecar.claim.launch import split_share
from ecl_sidecar.claim.lock import Launch
from ecl_sidecar.claim.lock_builder import lock_server
from ecl_sidecar.claim.model import Claim, Endpoint, Server
from ecl_sidecar.claim.parser import read_claim
from ecl_sidecar.claim.survey import Survey
from ecl_sidecar.errors import Problem
from ecl_sidecar.spawner.sandbox import is_within


def disclosed(claim: Claim, path: str) -> bool:
    """An entry with no reason discloses nothing."""
    return bool(claim.disclosures.get(path, "").strip())


def to_disclose(path: str) -> str:
    return f'add {json.dumps(path)} = "why it may stay open" under [disclosures], and review it'


def endpoints(claim: Claim) -> dict[str, Endpoint | Server]:
    """Whatever has a URL, by its key in the claim."""
    named: dict[str, Endpoint | Server | None] = {"decision": claim.decision}
    named["telemetry"] = claim.telemetry or None
    named |= {f"obligations.{kind}": each for kind, each in claim.obligations.items()}
    named |= {f"servers.{name}": each for name, each in claim.servers.items()}
    return {key: each for key, each in named.items() if each and each.url}


def is_valid(target: Target) -> Faults:
    if not (servers := read_claim(target.claim_file).servers):
        yield Problem("The claim names no server.", "Declare one with `ecl-sidecar add`.")
    for name, server in servers.items():
        try:
            if server.command:
                refuse_downloader(server.command)
        except Problem as problem:
            yield Problem(f"{name}: {problem.cause}", problem.fix)


def annex_is_complete(target: Target) -> Faults:
    claim = target.claim
    folders = [
        os.path.normpath(path).rstrip("/")
        for path in claim.disclosures
        if path.startswith(("/", "~")) and disclosed(claim, path)
    ]
    for name, server in claim.servers.items():
        for folder, _ in map(split_share, server.share + server.projects):
            if not is_within(os.path.normpath(folder), folders):
                yield Problem(
                    f"The agent can use {folder} without going through {name}.",
                    f"Stop sharing it, or {to_disclose(folder)}.",
                )
        if "DISPLAY" in server.env and not disclosed(claim, "display"):
            yield Problem(
                f"{name} can watch and drive the windows on the user's display.",
                f"Take DISPLAY out of its `env`, or {to_disclose('display')}.",
            )
        if (server.url or server.network != "none") and not disclosed(claim, NETWORK_PATH):
            yield Problem(
                f"The agent's own network may reach what {name} reaches.",
                f"To say so, {to_disclose(NETWORK_PATH)}.",
            )


def holds_no_credential(target: Target) -> Faults:
    for name, server in target.claim.servers.items():
        for place in plain_credentials(server):
            yield Problem(
                f"The claim seems to hold a credential of {name}, in {place}.",
                "Name it under `secrets`, and store it with `ecl-sidecar secret set`.",
            )


def uses_tls(target: Target) -> Faults:
    for key, endpoint in endpoints(target.claim).items():
        if endpoint.plain_http_for_testing and str(endpoint.url).lower().startswith("http:"):
            yield Problem(
                f"`{key}` uses plain HTTP, which the profile allows only for testing.",
                "Use an https:// URL, and remove `plain_http_for_testing`.",
            )


def guard_leaves_time(target: Target) -> Faults:
    claim = target.claim
    lives = {"limits.approval_seconds": claim.limits.approval_seconds} | {
        f"obligations.{kind}.max_age_seconds": each.max_age_seconds
        for kind, each in claim.obligations.items()
    }
    for key, seconds in lives.items():
        if seconds * 1000 <= claim.limits.release_guard_ms:
            yield Problem(
                f"`{key}` ends within the release guard, so no such proof is ever fresh enough.",
                "Raise it, or lower `limits.release_guard_ms`.",
            )


def controls_can_work(target: Target) -> Faults:
    """Runs the review's validation, as far as it can go without the tools' definitions."""
    for name, server in target.claim.servers.items():
        readers = [tool.read_back.tool for tool in server.tools.values() if tool.read_back]
        tools = dict.fromkeys((*server.tools, *readers, "any tool"), "{}")
        features = ("resources", "prompts", "completions")
        seen = Survey(era="modern", name=name, version="0", features=features, tools=tools)
        locked = lock_server(server, Launch(name=name), seen)
        for table in locked.tools, locked.methods:
            for tool, mapped in table.items():
                if mapped.controls.output == "strict_data" and not mapped.controls.output_schema:
                    table[tool] = replace(mapped, controls=replace(mapped.controls, output="pass"))
        try:
            vet(locked)
        except Problem as problem:
            yield problem
