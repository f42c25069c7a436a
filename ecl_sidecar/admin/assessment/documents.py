"""The register and the draft of a conformance claim, with the files that they name."""

from importlib.metadata import version

import msgspec
import orjson

from ecl_sidecar.admin.assessment.report import Assessment
from ecl_sidecar.claim.launch import split_share
from ecl_sidecar.claim.lock import Lock
from ecl_sidecar.claim.model import Claim
from ecl_sidecar.claim.register import annex, operator_uri
from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.models.common import Digest
from ecl_sidecar.ecl.models.register import Register
from ecl_sidecar.instance import Instance

CONFORMANCE_CLAIM = "conformance-claim.json"
REGISTER = "register.json"

_NAMESPACE = "https://externalcontrollayer.ai/ns"
_PROFILE = {"uri": "urn:ecl-sidecar:profile:MCP-GATEWAY-1", "version": "1.0"}
_TELEMETRY_PROFILE = {"uri": "urn:ecl-sidecar:profile:OTEL-EVIDENCE-EXPORT-1", "version": "1.0"}
_HTTP_PROFILE = {"uri": "urn:ecl-sidecar:profile:DCMP2-HTTP-1", "version": "1.0"}
_ENVELOPE = {"uri": "urn:ecl-sidecar:protocol:INTEGRITY-ENVELOPE-1", "version": "1.0"}
_TRUST_PROFILE = {"uri": "urn:ecl-sidecar:profile:TRUST-POLICY-1", "version": "1.0"}
_COMPANIONS = {"protocol/dcmp": "2.0", "protocol/ebmp": "2.0"}
_OVERCLAIMS = (
    "liveness_guarantee",
    "business_outcome_guarantee",
    "universal_model_correctness",
    "automatic_legal_compliance",
    "framework_certification_by_mapping",
    "external_owner_endorsement",
)
_NO_CLASS = (
    "No independence class is satisfied or claimed, because one root can alter both the agent and"
    " its controls (ECL1N-0056). Every conformance claim needs a class (ECL1N-0142), so this is a"
    " draft, which the standard's schema rightly rejects."
)
_POWERS = (
    "The agent's account can alter the agent, and no control. A server's account can alter that"
    " server's home and shared folders, and no control. The operators' group can approve calls,"
    " halt the gateway and read evidence. The gateway's account enforces the controls and holds"
    " the keys that sign decisions and evidence, but cannot sign a lock. Root, and whoever controls"
    " the kernel or hypervisor, holds the secrets and the review key, and can alter all of these."
    " A compromise of the host defeats every control, and only a chain head kept elsewhere shows"
    " that earlier evidence was rewritten."
)
_LIMITATIONS = (
    "Assessment only. A program made these checks and no assessor has signed them."
    " This is not a statement of conformance.",
    _NO_CLASS,
    "Only MG1-001 to MG1-017 were checked on this host. The other departures are those known of"
    " the product at level 1, and an assessor may find more. Naming a responsibility does not say"
    " that it is met.",
    "Level 1 is what the departures are measured against, and is not met. The level that this"
    " system requires was not scored, and is likely higher.",
    "Paths were enumerated from the claim, the agent's known configs and its running processes."
    " Whatever the agent does without MCP, and whatever root does, is outside the boundary.",
    "Enforcement is soft: the gateway shares the host's kernel and root with the agent.",
)


def documents(
    instance: Instance, lock: Lock, report: Assessment, assessor: str
) -> dict[str, bytes]:
    """Each file's content by its name. A deployment that fails gets no conformance claim."""
    assessment = msgspec.to_builtins(report)
    files: Json = {"assessment.json": assessment}
    diagram = _diagram(instance, lock).encode()
    if lock.register:
        files |= {REGISTER: lock.register, "inventory.json": msgspec.to_builtins(lock.servers)}
        if not report.failed:
            files[CONFORMANCE_CLAIM] = _claim(
                instance, lock.claim, lock.register, report, diagram, assessor
            )
    layout = orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE
    written = {
        name: orjson.dumps(each, msgspec.to_builtins, option=layout) for name, each in files.items()
    }
    return written | {"boundary.txt": diagram}


def _diagram(instance: Instance, lock: Lock) -> str:
    lines = [
        "Each pair of brackets is an account, and each arrow crosses a trust boundary.",
        "",
        f"[{instance.agent.name}: agent, connect]",
        f"  --Unix socket--> [{instance.gateway.name}: launcher] <--Unix socket-- [operators]",
        "      --socket pair--> [root: spawner, secrets]",
    ]
    for name, server in lock.servers.items():
        launch = server.launch
        if launch.account:
            lines.append(f"      --pipes--> [{launch.account.name}: {name}]")
            lines.append(f"          network: {launch.network}")
            lines += (f"          folder: {split_share(each)[0]}" for each in launch.share)
            within = launch.projects.within if launch.projects else ()
            lines += (f"          folder: one project in {split_share(each)[0]}" for each in within)
        elif launch.remote:
            lines.append(f"      --HTTPS--> [remote: {name}]")
    lines += (f"      --HTTPS--> [remote: {name}]" for name in lock.services)
    lines += ["", "Open paths, outside the boundary:"]
    lines += (f"  {path}" for path in annex(lock.claim))
    return "\n".join(lines) + "\n"


def _claim(
    instance: Instance,
    claim: Claim,
    register: Register,
    report: Assessment,
    diagram: bytes,
    assessor: str,
) -> Json:
    """The draft claim. It gives no digest of a standard's text, since none was read.

    Its version and class are not the standard's, so that no program takes it for class A.
    """
    uri, open_paths = register.register_id, register.negative_boundary_annex
    versioned = {"version": register.register_version}
    drawn = {"uri": f"{instance.urn}:boundary", "digest": Digest.of(diagram)}
    unshown = [
        f"{row.requirement} passed, except for what its checks do not show: {row.not_shown}"
        if row.status == "pass"
        else f"{row.requirement} was not checked in full: {row.title}."
        for row in report.rows
    ]
    departed = [f"Departure from {each}" for each in report.departures]
    uncovered = [f"`{c.control}` does not cover: {c.does_not_cover}" for c in report.controls]
    return {
        "schema_version": "ecl_sidecar_draft_claim_v1",
        "claim_id": f"{instance.urn}:conformance-claim:{report.assessed_at}",
        "standard_id": "ECL-1",
        "system_of_interest": register.system_of_interest,
        "level": 1,
        "status": "assessment_only",
        "boundary_class": "bounded-action-class-mediation",
        "independence": {
            "class": "none",
            "assessor": {"uri": operator_uri(instance, assessor)},
            "same_operator_disclosure": (
                f"{_NO_CLASS} {_POWERS} The assessor named here is an operator, who ran"
                f" ecl-sidecar {version('ecl-sidecar')} to make these checks."
            ),
        },
        "version_set": {
            "core": {"uri": f"{_NAMESPACE}/standard/ecl-1", "version": "1.0"},
            "companions": [
                {"uri": f"{_NAMESPACE}/{name}", "version": number}
                for name, number in _COMPANIONS.items()
            ]
            + [_ENVELOPE],
            "profiles": [_PROFILE, _TRUST_PROFILE]
            + [_HTTP_PROFILE] * bool(claim.decision)
            + [_TELEMETRY_PROFILE] * bool(claim.telemetry),
            "registries": [{"uri": f"{_NAMESPACE}/registry/catalog", "version": "1.0"}],
        },
        "claim_boundary": {
            "action_register": {"uri": uri, "digest": Digest.of_json(register)} | versioned,
            "negative_boundary_annex": {"uri": f"{uri}:annex", "digest": Digest.of_json(open_paths)}
            | versioned,
            "runtime_capability_inventory": register.capability_inventory,
            "system_boundary_diagram": drawn,
            "trust_boundary_diagram": drawn,
        },
        "responsibilities": [
            "decision",
            "authority",
            "enforcement",
            "provenance",
            "verification",
            "fleet",
        ],
        "deployment_profile": _PROFILE,
        "assessment_package": {
            "uri": f"{instance.urn}:assessment:{report.assessed_at}",
            "digest": Digest.of_json(msgspec.to_builtins(report)),
        },
        "refreshed_at": report.assessed_at,
        "limitations": [*_LIMITATIONS, *departed, *unshown, *uncovered],
        "prohibited_overclaim_attestation": dict.fromkeys(_OVERCLAIMS, False),
    }
