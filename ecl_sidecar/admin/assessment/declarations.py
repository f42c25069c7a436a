"""What the profile has a claim declare, and the gateway's own decisions that apply to it."""

from collections.abc import Iterator
from urllib.parse import urlsplit

import msgspec

from ecl_sidecar.admin.assessment.core_standard import core_declarations, core_departures
from ecl_sidecar.claim.adaptation import adapted_tools
from ecl_sidecar.claim.lock import Lock, LockedServer
from ecl_sidecar.claim.model import Claim, Endpoint, Server
from ecl_sidecar.claim.register import annex
from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.models.record import OWN_VERSION
from ecl_sidecar.gateway.discovery import UNDECIDED
from ecl_sidecar.text import brief
from ecl_sidecar.wire import mcp

_LENIENT_SIGN_IN = ("oauth_issuer_alias", "oauth_assume_pkce", "oauth_omit_resource")
_COMMIT = "5f5440bb26a62e2cf3440b92da5a667efa03b267"
_TEXT = f"docs/specification/{mcp.REVISION}"
_PINS = {
    f"schema/{mcp.REVISION}/schema.json": (
        "ef70b61f99b6d2e5e3b46863822eab08dff6a45bedc7a08914e0e5b133f40203"
    ),
    f"{_TEXT}/server/tools.mdx": "ed550806a58eb7744b858fb9f26001aa5e55dac9e2babe88317cc81d9d4c490d",
    f"{_TEXT}/basic/index.mdx": "ce6b16e0b22544bb7efc201b09906b5f3efb6d55a83881766b36b8a71cfbeb95",
    f"{_TEXT}/basic/patterns/mrtr.mdx": (
        "a8671eb2a0d292c0dcbae19666ff4fc3d97f294ce8107e9f38259cc5a02a066b"
    ),
    f"{_TEXT}/basic/transports/streamable-http.mdx": (
        "22574bf11e004068493787203ce92be1162107cad717bcb805a15780d4fa69c9"
    ),
    "docs/extensions/tasks/overview.mdx": (
        "7f33873a3d20d58ccfcd3162db21b073e21c5ab34d5242887703217ce7eeb62c"
    ),
    "rfc8785.txt": "63d52294eb0e3f0014174288186d388b4ddbf2c67d1ce8af1d9726eb0c3ab240",
}


def declarations(claim: Claim, lock: Lock | None) -> Json:
    """The claim's statements, which are not checked here. Those from a review need a lock."""
    reviewed = lock.servers if lock else {}
    limits, decision = claim.limits, claim.decision
    return {
        "mcp": {"revision": mcp.REVISION, "commit": _COMMIT, "sha256": _PINS},
        "agent_transport": "stdio to `connect`, then a Unix socket that names its peer",
        "servers": {
            name: _server(server, reviewed.get(name)) for name, server in claim.servers.items()
        },
        "undecided_requests": list(UNDECIDED),
        "undecided_notifications": ["notifications/cancelled"],
        "decision_point": {
            "principal": decision.principal,
            "transport": _transport(decision),
            "timeout_seconds": decision.timeout_seconds,
        }
        if decision
        else "embedded",
        "uses_of_an_authorization": "counted by the one launcher that holds the evidence folder",
        "release_guard_ms": limits.release_guard_ms,
        "message_bytes": limits.message_bytes,
        "decision_bytes": limits.decision_bytes,
        "obligation_types": {
            kind: {
                "verifier": each.verifier,
                "issuers": list(each.issuers)
                or [f"the operator {n}" for n in each.approvers.values()],
                "max_age_seconds": each.max_age_seconds,
            }
            for kind, each in claim.obligations.items()
        },
        "journal": {
            "process_exit": "survived",
            "host_crash": "survived, on storage that honours a flush",
            "storage_failure": "not survived: calls stop, and what was not exported may be lost",
            "evidence_service_loss": "does not apply: it writes to none",
        },
        **core_declarations(claim),
        "negative_boundary_annex": annex(claim),
    }


def departures(claim: Claim, lock: Lock | None, overdue_keys: list[str]) -> list[str]:
    """Where the deployment does not do what the profile or the core standard requires."""
    servers, reviewed = claim.servers, lock.servers if lock else {}
    unpinned = ", ".join(name for name, each in servers.items() if not each.pin_version)
    remote = ", ".join(name for name, each in servers.items() if each.url)
    piped = ", ".join(name for name, each in servers.items() if not (each.url or each.scopes))
    adapted = ", ".join(
        n for n, each in reviewed.items() if each.launch.remote and _has_adapter(each)
    )
    other_methods = ", ".join(
        name for name, each in reviewed.items() if each.methods or "tasks" in each.features
    )
    signed_in = ", ".join(name for name, each in servers.items() if each.oauth)
    lenient = ", ".join(
        f"`{key}` of {name}"
        for name, each in servers.items()
        for key in _LENIENT_SIGN_IN
        if getattr(each, key)
    )
    limits = claim.limits
    reuse = limits.remote_listing_seconds()
    found = (
        *core_departures(claim, overdue_keys),
        adapted
        and "MG1-005, MG1-010: An adapter in the launcher rewrites the call and its answer, so the"
        f" evidence holds what was on the wire only by digest, for: {adapted}.",
        "MG1-006: A request of another MCP revision gets MCP's -32022 in place of -31007, and"
        " `server/discover` without its `_meta` gets -32602, so that clients can negotiate.",
        "MG1-006: A request that holds a brokered secret, or a mask, gets -31007, for which the"
        " error table has no row. A call that its client cancelled gets no response.",
        "MG1-006, MG1-010: No evidence is kept of a request that is not JSON-RPC, repeats an open"
        " id, finds its connection's queue full, is still queued when its client leaves, or comes"
        " when the secrets to mask cannot be found out. Its error, if any, has a JSON-RPC code.",
        "MG1-010: The evidence binds an answer as the agent got it: with secrets masked, and any"
        " note on a saved file. One withheld for a secret is recorded as `failed`, though it ran.",
        remote
        and "MG1-010: A call turned away with HTTP 401, 403 or 429 can get -31009 in place of the"
        " server's own error. It may be repeated unasked, on the server's word that it did not"
        f" run, for: {remote}.",
        other_methods
        and "MG1-004: Methods that the registered binding does not know are bound by a critical"
        f" extension of this product's, which other verifiers reject, for: {other_methods}.",
        "MG1-008: A definition that differs only in the order of a set, such as `required`, needs"
        " no review, and is recorded in its reviewed order.",
        piped
        and limits.tool_list_seconds
        and f"MG1-008: A tool list is reused for as long as its `ttlMs` says, up to"
        f" {limits.tool_list_seconds} s, for: {piped}.",
        unpinned
        and f"MG1-008: A new version needs no review, by `pin_version = false`, for: {unpinned}.",
        remote
        and reuse
        and f"MG1-008: Calls are compared with a tool list up to {reuse} s old, for: {remote}.",
        "MG1-009: A secret that could occur by chance, such as a weak password, is not masked.",
        piped and f"MG1-011: Pipes that the spawner made stand in for TLS, for: {piped}.",
        "MG1-012: An exchange that the published record cannot hold has a record of the version"
        f" {OWN_VERSION}: another method or revision, over 1 MiB of encoded content, or a request"
        " that is unreadable, too large or holds a secret.",
        signed_in
        and "MCP authorization: A tenant's metadata may name the issuer above it, if that issuer's"
        f" own gives the same endpoints, for: {signed_in}.",
        lenient and f"MCP authorization: A rule of the sign-in is waived by: {lenient}.",
    )
    return [each for each in found if isinstance(each, str) and each]


def _remote_listings(seconds: int) -> str:
    if not seconds:
        return "A remote server's tools are listed before each call."
    return (
        f"A remote server's tool list is reused for {seconds} s, or until it announces a change or"
        " a session begins. An unannounced change can go unnoticed for that long."
    )


def _transport(endpoint: Endpoint | Server) -> str:
    # The rest of a URL can hold a key, and this is made to be handed on.
    origin = "/".join(str(endpoint.url).split("?")[0].split("/")[:3])
    return f"{origin}, trusting {endpoint.ca_file or 'the system certificates'}"


def _has_adapter(server: LockedServer) -> bool:
    return server.era == "legacy" or bool(adapted_tools(server))


def _server(server: Server, locked: LockedServer | None) -> Json:
    local = "built in" if server.scopes else "stdio"
    remote = f"Streamable HTTP, or else HTTP+SSE, to {_transport(server)}"
    about: Json = {"transport": remote if server.url else local}
    if server.proxy:
        about["proxy"] = urlsplit(server.proxy).netloc.rpartition("@")[2]
    if locked:
        about |= msgspec.structs.asdict(locked.identity)
        about["adapter"] = _has_adapter(locked)
        about["tools_with_numbers_as_strings"] = adapted_tools(locked)
        about["tools"] = len(locked.tools)
        about["decided_methods"] = list(locked.methods)
        if locked.launch.account:
            about["account"] = locked.launch.account.name
        if locked.launch.package:
            about["package_sha256"] = locked.launch.package.digest
    return about


class DesignDecision(msgspec.Struct):
    topic: str
    text: str


def decisions(claim: Claim, lock: Lock | None, controlled: bool) -> Iterator[DesignDecision]:
    """Where the profile is silent. `controlled` is whether any output control is in use."""
    servers = lock.servers if lock else {}
    legacy = ", ".join(name for name, each in servers.items() if each.era == "legacy")
    remote = ", ".join(
        n for n, each in servers.items() if each.launch.remote and _has_adapter(each)
    )
    adapted = ", ".join(name for name, each in servers.items() if adapted_tools(each))
    unchecked = ", ".join(
        f"{name} / {brief(tool)}"
        for name, server in servers.items()
        for tool, each in server.tools.items()
        if each.controls.check_schema is False
    )
    limits = claim.limits
    texts = {
        "revision": f"Only MCP {mcp.REVISION} is spoken. `connect` upgrades an older client"
        + (f", and an adapter is part of the in-scope server for: {legacy}." if legacy else "."),
        "remote-adapter": remote
        and f"The adapter runs in the launcher for: {remote}. The evidence of a call holds the"
        " adapter's answer, and the digests of the messages that were on the wire.",
        "reviewed-text": "Discovery and tool lists come from the lock, without the denied tools.",
        "tool-lists": "A local server's tools are listed before each call, unless its own `ttlMs`"
        f" holds, up to {limits.tool_list_seconds} s.",
        "remote-tool-lists": any(each.url for each in claim.servers.values())
        and _remote_listings(limits.remote_listing_seconds()),
        "capabilities": "The claim, not the agent, chooses each server's capabilities and roots.",
        "decision-point": not claim.decision
        and "The decision point is embedded, with its own key. Rules can only tighten a grant.",
        "flushes": "The journal is flushed before the final observation, the write and the answer.",
        "errors": "An error says its cause and whether the call was sent, and quotes no rule.",
        "output-stage": controlled
        and "Output controls are a stage of the in-scope server: evidence binds their result.",
        "rates": "Each call spends rate budget, even a refused one.",
        "record-format": "Methods and sizes that the published record cannot hold get the same"
        " decision, journal and bundle, with a record in the gateway's own format.",
        "fractions": "A fraction, or an integer beyond 2^53 - 1, is refused unless the tool's"
        " reviewed definition declares that it crosses the gateway as a string."
        + (f" `connect` and the adapter convert them for: {adapted}." if adapted else ""),
        "input-schemas": unchecked
        and "By `check_schema = false`, arguments are held to the input schema only as far as a"
        f" bound or rule rests on it, for: {unchecked}.",
        "sizes": f"A message over {limits.message_bytes:,} bytes, or a decision request over"
        f" {limits.decision_bytes:,}, fails that one call.",
        "local-transport": any(not (each.url or each.scopes) for each in claim.servers.values())
        and "A local server is reached over pipes that the spawner made, in place of TLS.",
    }
    return (DesignDecision(topic, text) for topic, text in texts.items() if text)
