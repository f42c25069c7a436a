"""What a claim declares to the core standard and its protocols, and where it departs from them."""

from ecl_sidecar.admin.trust import in_use
from ecl_sidecar.claim.model import Claim
from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.timestamps import timestamp
from ecl_sidecar.ecl.trust import TrustPolicy
from ecl_sidecar.instance import Instance
from ecl_sidecar.keystore import keys

_YEAR_DAYS = 366
OF_EVERY_DEPLOYMENT = (
    "FR-004, DCMP2-022, DCMP2-025: `halt` uses the operators' own socket and accounts, not a"
    " separate emergency plane, and no review must follow it. A halt, a cancellation or a"
    " revocation is recorded, but not as a DCMP-2 control message.",
    "FR-008, ECL1N-0101, ECL1N-0146, ECL1N-0191 to ECL1N-0193: No degraded mode, restricted mode"
    " or dependency model is declared. A failure refuses the calls that it touches until it ends,"
    " and an integrity failure brings no halt.",
    "ECL1N-0052, ECL1N-0053, ECL1N-0097, ECL1N-0167: No timing case or detection is declared."
    " The archive is verified only when someone runs `verify`, and a finding triggers nothing."
    " Each desktop's lock and trust policy are changed on that desktop, with no staged rollout.",
    "FR-005, ECL1N-0024, ECL1N-0071, ECL1N-0129, ECL1N-0148: No level was scored, and there is no"
    " checklist, traceability matrix or reviewer's signature. These are the assessor's to add.",
    "ECL1N-0007, ECL1N-0172: The register gives no data class, approval threshold or largest"
    " aggregate effect. The grants and rate limits are in the lock.",
    "ECL1N-0048, ECL1N-0145: All evidence is of the standard tier, also for a denial or a fault.",
    "EBMP2-017, ECL1N-0174: A timed approval or a remembered answer lets later calls through that"
    " nobody is shown, so it is bound to a reviewed tool or a value, and not to one transaction.",
    "DCMP2-057: An approval holds until it expires, even if its operator has left the group.",
    "EBMP2-038, EBMP2-041, ECL1N-0195 to ECL1N-0199: Only a pruning has a lifecycle event, and an"
    " export or a verification has none. There is no legal hold, and no removal of one exchange."
    " `verify`, not this claim, says which evidence was pruned or lost.",
    "IE1-021, IE1-022: An export is a folder in this product's own layout. The standard's offline"
    " package is neither written nor read.",
)


def core_declarations(claim: Claim) -> Json:
    found: Json = {
        "release_boundary": "the write of the call to its server (ECL1N-0185). The effect comes"
        " later, at the server, and no bound on that delay is declared",
        "consequential_fields": "for every action class: the server, the tool or method, the"
        " target, the project and all parameters other than `_meta` (ECL1N-0174)",
        "evidence_kept": f"{days} days" if (days := claim.evidence.keep_days) else "for good",
    }
    if claim.telemetry:
        found["telemetry"] = {
            "export_key": "none, so records carry no digest and are matched by id (OE1-010)",
            "declared_attributes": dict(claim.telemetry.declare),
        }
    return found


def key_inventory(instance: Instance, trust: TrustPolicy) -> Json:
    """ECL1N-0155. Another party's key store and plans are that party's to declare."""
    used, inventory = in_use(instance, trust), {}
    for name, key in trust.keys.items():
        holder, retirement = "that principal, outside this gateway", key.valid_until
        if name in used.values():
            who = "root" if name == used.get(keys.REVIEW) else "root and the launcher"
            holder = f"{who}, as the file {keys.key_file(instance, name)}"
            retirement = keys.rotate_by(key)
        elif key.principal.startswith(instance.urn):
            holder = "nobody: it was replaced"
        inventory[name] = {
            "principal": key.principal,
            "purposes": sorted(key.purposes),
            "held_by": holder,
            "active_from": timestamp(key.valid_from),
            "retires": "not stated" if retirement is None else timestamp(retirement),
            "revoked": key.revoked_at is not None,
        }
    return inventory


def core_departures(claim: Claim, overdue_keys: list[str]) -> list[str]:
    """From what level 1 requires, and from the telemetry's profile."""
    days = claim.evidence.keep_days
    tables = [
        t for each in claim.servers.values() for t in (*each.tools.values(), *each.methods.values())
    ]
    undeclared = " and ".join(
        ["where a symbolic link leads"] * any(each.bounds() for each in tables)
        + ["the time of day"] * bool(claim.rules)
    )
    found = (
        "FR-001, ECL1N-0056, ECL1N-0142: This host's root can alter both the agent and the gateway,"
        " so no independence class is satisfied, and no level is reached.",
        "ECL1N-0166, ECL1N-0170: One operator can still tighten a control, rotate or revoke a key,"
        " change a secret, acknowledge an unknown outcome, start a new chain or uninstall. Root can"
        " go round the rule for two. A loosened lock, such as a grant of `allow`, has no expiry."
        if claim.needs_second_operator
        else "ECL1N-0166, ECL1N-0170: One operator can change or loosen a control, with no second"
        " person's approval and no EBMP2-064 event, and a grant of `allow` has no expiry.",
        *OF_EVERY_DEPLOYMENT,
        undeclared
        and f"ECL1N-0178, ECL1N-0181: A decision can read {undeclared}, which the register does not"
        " declare as an input. That can only make it stricter.",
        claim.telemetry
        and "OE1-004, OE1-005: The telemetry also carries the chain's head, with its signature and"
        " a link that is not keyed.",
        days
        and days < _YEAR_DAYS
        and f"ECL1N-0050: Bundles are pruned after {days} days, which is less than 12 months.",
        overdue_keys
        and f"ECL1N-0158: These keys are past their lifetime: {', '.join(overdue_keys)}.",
    )
    return [each for each in found if isinstance(each, str) and each]
