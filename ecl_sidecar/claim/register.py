"""The mappings of MG1-003, and the Consequential Action Register that they are declared with."""

from typing import Literal, NamedTuple
from urllib.parse import quote

from msgspec import UNSET, to_builtins

from ecl_sidecar.claim.lock import Lock, LockedServer
from ecl_sidecar.claim.model import Claim, Tool
from ecl_sidecar.ecl.models.common import Digest, PinnedResource, Resource
from ecl_sidecar.ecl.models.record import Mapping, Server
from ecl_sidecar.ecl.models.register import (
    ActionClass,
    CapabilityPath,
    InputDeclaration,
    OpenPath,
    Register,
)
from ecl_sidecar.ecl.timestamps import SECOND, instant, timestamp
from ecl_sidecar.instance import Instance

EVIDENCE_PROFILE = "ecl.evidence.standard.v1"
DISCLOSURE_LIFETIME = 365 * 86_400 * SECOND
_ALWAYS_OPEN = {
    "agent-account": "What the agent does without MCP, with a shell or a browser, is not governed.",
    "administration": "Root and the kernel are shared with the agent's host, and are trusted.",
}
_YEAR_SECONDS = 31_622_400
_RISK = "Root and the host's kernel can go round the gateway, and so can each path in the annex."
_TRIAL_RISK = "The gateway runs under the agent's own account, so the agent can go round it."


class DecisionInput(NamedTuple):
    """Something that the decision point consults besides the request (ECL1N-0178)."""

    name: str
    source: str
    required: bool
    kind: Literal["verifiable", "actor_supplied"] = "verifiable"

    @property
    def uri(self) -> str:
        return f"urn:ecl-sidecar:input:{self.name}"

    @property
    def source_uri(self) -> str:
        return f"urn:ecl-sidecar:source:{self.source}"


GRANT = DecisionInput("grant", "lock", required=True)
CALLER = DecisionInput("caller", "authentication", required=True)
CONTROLS = DecisionInput("controls", "gateway", required=True)
APPROVAL = DecisionInput("approval", "operator", required=False)
ARGUMENTS = DecisionInput("arguments", "agent", required=False, kind="actor_supplied")
RULES = DecisionInput("rules", "agent", required=False, kind="actor_supplied")
"""What the reviewed rules make of the arguments, which the agent chose."""
DECISION_INPUTS = (GRANT, CALLER, CONTROLS, APPROVAL, ARGUMENTS, RULES)


def uri_part(text: str) -> str:
    """Any name as a piece of a URI or token, short enough for both."""
    quoted = quote(text, safe="/")
    return quoted if len(quoted) <= 200 else f"sha256-{Digest.of(text.encode()).value}"


def server_uri(name: str) -> str:
    """The same on every desktop, so that one decision service can hold the mappings of all."""
    return f"urn:ecl-sidecar:server:{name}"


def pinned(uri: str, value: object) -> PinnedResource:
    """A reference to part of a lock, by the digest of its stored form."""
    return PinnedResource(uri=uri, digest=Digest.of_json(to_builtins(value)))


def mapping(server: Server, kind: str, name: str, definition: bytes, tool: Tool) -> Mapping:
    """`kind` is `tool` or `method`. Unless the claim names a target, that is the target."""
    uri = f"{server.id}:{kind}:{uri_part(name)}"
    return Mapping(
        mapping_id=f"{uri}:mapping",
        server_id=server.id,
        server_name=server.name,
        server_version=server.version,
        tool=name,
        tool_definition_digest=Digest.of(definition),
        action_class=tool.action_class,
        operation=uri_part(name),
        risk_class=tool.risk_class,
        evidence_profile=EVIDENCE_PROFILE,
        target_argument=tool.target_argument or UNSET,
        target_uri=UNSET if tool.target_argument else tool.target_uri or uri,
    )


def register(
    instance: Instance,
    claim: Claim,
    servers: dict[str, LockedServer],
    version: int,
    reviewer: str,
    at: int,
) -> Register | None:
    """Every tool counts as consequential: its own annotations never choose (MG1-003)."""
    by_class: dict[str, dict[str, LockedServer]] = {}
    for name, server in servers.items():
        for tool in server.all_mapped():
            by_class.setdefault(tool.mapping.action_class, {})[name] = server
    if not by_class:
        return None
    operator = operator_uri(instance, reviewer)
    claim_reference = pinned(f"{instance.urn}:claim", claim)
    return Register(
        schema_version="ecl_action_register_v1",
        register_id=f"{instance.urn}:register",
        register_version=str(version),
        system_of_interest=Resource(uri=instance.actor.id),
        generated_at=timestamp(at),
        capability_inventory=pinned(f"{instance.urn}:servers", servers),
        entries=[
            _action_class(instance, action_class, members, operator, at)
            for action_class, members in by_class.items()
        ],
        negative_boundary_annex=[
            OpenPath(
                path_id=f"{instance.urn}:open-path:{uri_part(path)}",
                exclusion_predicates=[f"What happens through `{path[:900]}` is not governed."],
                rationale=rationale[:8192] or "None given.",
                evidence=[claim_reference],
                reviewer=operator,
                reviewed_at=timestamp(at),
                expires_at=timestamp(at + DISCLOSURE_LIFETIME),
            )
            for path, rationale in annex(claim).items()
        ],
    )


def annex(claim: Claim) -> dict[str, str]:
    """ECL1N-0010: the claim's disclosures, and the paths that every deployment leaves open."""
    return claim.disclosures | {
        path: why for path, why in _ALWAYS_OPEN.items() if path not in claim.disclosures
    }


def annex_has_expired(lock: Lock, at: int) -> bool:
    entries = lock.register.negative_boundary_annex if lock.register else ()
    return any(instant(entry.expires_at) <= at for entry in entries)


def operator_uri(instance: Instance, name: str) -> str:
    return f"{instance.urn}:operator:{uri_part(name)}"


def _action_class(
    instance: Instance, action_class: str, servers: dict[str, LockedServer], operator: str, at: int
) -> ActionClass:
    return ActionClass(
        action_class_id=action_class,
        classification="consequential",
        rationale="A call to an MCP server may change state or disclose data.",
        consequence_dimensions=["external_state_mutation", "nonpublic_data_disclosure"],
        affected_resources=[server.identity.id for server in servers.values()],
        actor_subject_classes=[instance.actor.id, operator],
        data_classes=[],
        # Hard enforcement needs a trust root of its own, and the gateway shares the host's kernel.
        enforcement_class="soft",
        evidence_profile=EVIDENCE_PROFILE,
        decision_inputs=[
            InputDeclaration(each.uri, each.kind, each.required, each.source_uri, _YEAR_SECONDS)
            for each in DECISION_INPUTS
        ],
        capability_paths=[
            CapabilityPath(
                path_id=f"{server.identity.id}:path",
                entry_point=f"ecl-sidecar connect {name}",
                effect_boundary="The server's execution of the call.",
                interceptor=Resource(uri=f"{instance.urn}:gateway"),
                # A review sees the server; only `verify-claim` probes for ways round the gateway.
                interception_result="indeterminate",
                last_tested_at=timestamp(at),
                residual_bypass_risk=_TRIAL_RISK if instance.same_account else _RISK,
                evidence=[pinned(server.identity.id, server)],
            )
            for name, server in servers.items()
        ],
    )
