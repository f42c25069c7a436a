"""The scope of a verdict (EBMP2-076), its notes and its evidence levels (EBMP2-061)."""

from ecl_sidecar.ecl import obligations
from ecl_sidecar.ecl.bundle.contents import BundleContents, BundleObject, continued_ids
from ecl_sidecar.ecl.dcmp import APPROVAL_OBLIGATION, pre_release_obligations, same_attempt
from ecl_sidecar.ecl.ebmp import links_to
from ecl_sidecar.ecl.extensions import extension_notes
from ecl_sidecar.ecl.models.common import Digest
from ecl_sidecar.ecl.models.dcmp import Challenge, ChallengeResponse, DecisionResponse
from ecl_sidecar.ecl.models.ebmp import Event, Execution, Verification, is_event
from ecl_sidecar.ecl.models.integrity import PUBLISHED_BYTES
from ecl_sidecar.ecl.report import NEVER_ESTABLISHED, Level
from ecl_sidecar.ecl.trust import Trust


def scope(
    contents: BundleContents, trust: Trust, *, valid: bool, complete: bool
) -> dict[str, bool]:
    """Each item that applies, in the standard's order, and whether it is established.

    Where the standard names a reason for an item that is not, it follows in brackets.
    """
    histories = contents.histories.values()
    releases = [
        (released, history.response.payload)
        for history in histories
        for released in history.executions("execution_released")
        if history.response
    ]
    all_named_held = all(
        identifier in contents.by_id
        for history in histories
        for identifier in continued_ids(history.request.payload)
    ) and all(
        one.signed.payload.request_id in contents.histories
        for one in contents.by_id.values()
        if isinstance(one.signed.payload, DecisionResponse | Challenge | ChallengeResponse)
    )
    unreleased = " (no-release-recorded)" if (valid or histories) and not releases else ""
    items = signature_items(contents) | {
        "object-rules": True,
        "decision-basis-recorded": True,
        **({"decision-basis-register": all_named_held} if trust.register else {}),
        "bindings": all_named_held,
        f"release-within-authority{unreleased}": bool(releases),
        "causal-completeness": complete,
    }
    if any(pre_release_obligations(response) for _, response in releases):
        gap = _proof_gap(releases, contents)
        items["prerelease-obligations-discharge-recorded"] = True
        items[f"prerelease-obligations-proofs-verified{gap}"] = not gap
        items["prerelease-obligations-met"] = False
    carried = (one for _, response in releases for one in response.obligations)
    if any(one.satisfaction != "before_release" for one in carried):
        items["post-release-obligations-met"] = False
    items |= dict.fromkeys(NEVER_ESTABLISHED, False)
    return items if valid else dict.fromkeys(items, False)


def signature_items(contents: BundleContents) -> dict[str, bool]:
    """As in the published vectors, a time authority's bad spare signature costs only its item."""
    unsound = {one.object_id for one in contents.dependencies if one.historical_status}
    return {
        "envelope-signatures": unsound.isdisjoint(contents.by_id),
        "current-trust": not contents.distrusted_now,
        "trusted-time": not unsound and all(one.has_trusted_time for one in contents.objects),
    }


def object_sets(contents: BundleContents) -> dict[str, list[str]]:
    """The identifiers in each set of objects that an item of the scope covers."""
    signed = list(dict.fromkeys(one.object_id for one in contents.dependencies))
    paired, released, proofs = [], [], []
    for history in contents.histories.values():
        pair = [one.id for one in (history.request, history.response) if one]
        paired += [*continued_ids(history.request.payload), *pair]
        paired += [one.object_id for one in history.events]
        if releases := history.executions("execution_released"):
            ends = history.executions("execution_terminal")
            released += pair + [one.object_id for one in releases + ends]
            proofs += [e.proof.reference for one in releases for e in obligations.entries_of(one)]
    held = contents.by_id
    return {
        "bundle-objects": list(held),
        "trust-dependencies": signed,
        "object-signatures": signed,
        "decision-responses": [
            n for n, one in held.items() if one.signed.of_type(DecisionResponse)
        ],
        "request-response-pairs": list(dict.fromkeys(paired)),
        "released-attempts": released,
        "discharge-entries": proofs,
    }


def _proof_gap(
    releases: list[tuple[Event[Execution], DecisionResponse]], contents: BundleContents
) -> str:
    gap = ""
    for released, response in releases:
        for entry in obligations.entries_of(released):
            if entry.proof.reference not in contents.by_id:
                return " (proof-not-ecl-object)"
            obligation = obligations.obligation_of(entry, response)
            named = obligation and obligations.named_issuer(obligation, response)
            if not named and entry.type != APPROVAL_OBLIGATION:
                gap = " (issuer-not-named)"
    return gap


def notes(contents: BundleContents) -> list[str]:
    found: set[str] = set()
    for one in contents.by_id.values():
        found.update(extension_notes(one.signed.payload), extension_notes(one.envelope))
        if one.envelope.verification_material or one.envelope.time_evidence:
            found.add("The material that an envelope refers to was not fetched or relied on.")
        if len(one.signed.data) > PUBLISHED_BYTES:
            found.add(f"{one.signed.id} is larger than the published envelope schema allows.")
    return sorted(found)


def evidence_levels(contents: BundleContents, *, may_corroborate: bool) -> dict[str, Level]:
    levels: dict[str, Level] = {}
    observations = [one for one in contents.objects if one.is_observation]
    for name, one in contents.by_id.items():
        record = one.signed.payload
        if is_event(record, Execution) and record.event_type == "execution_terminal":
            levels[name] = "issuer-asserted" if one.keys else "none"
            effects = record.event.side_effects
            if may_corroborate and record.event.state == "succeeded" and effects:
                seen = [_observed_effect(other, one) for other in observations]
                if all((effect.uri, effect.digest) in seen for effect in effects):
                    levels[name] = "corroborated"
    return levels


def _observed_effect(
    observation: BundleObject, terminal: BundleObject
) -> tuple[str, Digest] | None:
    """The effect of a terminal event that an observation independently confirms."""
    seen, claimed = observation.signed.payload, terminal.signed.payload
    own_keys = {key.public_key for key in terminal.keys}
    if (
        is_event(seen, Verification)
        and seen.event.decision == "pass"
        and seen.event.subject.digest
        and links_to(seen, terminal.signed)
        and same_attempt(seen, claimed)
        and seen.time >= claimed.time
        and seen.author != claimed.author
        and own_keys.isdisjoint(key.public_key for key in observation.keys)
    ):
        return seen.event.subject.uri, seen.event.subject.digest
    return None
