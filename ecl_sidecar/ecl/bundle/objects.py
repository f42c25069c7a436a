"""Stages 1 to 3 of EBMP2-068: the input, the payloads, and each object's own rules."""

from ecl_sidecar.ecl import basis
from ecl_sidecar.ecl.bundle.contents import Contents, Held
from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.envelope import decode_payload, read_payload
from ecl_sidecar.ecl.extensions import DECISION_BASIS, extension_findings, occurrence
from ecl_sidecar.ecl.findings import (
    LIMIT_EXCEEDED,
    SEMANTIC_INVALID,
    Finding,
    Invalid,
    ranked,
    rule,
    violations,
)
from ecl_sidecar.ecl.models import check
from ecl_sidecar.ecl.models.integrity import Bundle
from ecl_sidecar.ecl.semantics import check_shape, has_malformed, semantic_findings, type_of
from ecl_sidecar.ecl.strict_json import MAX_VALUES, count_values, parse_strict

MAX_ENVELOPES = 256

_BASIS_REQUIRED = rule("decision-basis-required", 176)
_IDENTIFIERS_UNIQUE = rule("bundle-object-identifiers-unique", 200)


def read_envelopes(data: bytes) -> list[Held]:
    """Stages 1 and 2. Raises `Invalid` with their primary finding."""
    bundle = parse_strict(data)
    check(bundle, Bundle, "bundle")
    envelopes, observations = bundle["envelopes"], bundle.get("observations", [])
    if max(len(envelopes), len(observations)) > MAX_ENVELOPES:
        raise Invalid(LIMIT_EXCEEDED, f"The bundle has over {MAX_ENVELOPES} envelopes of one kind.")
    decoded = [(envelope, decode_payload(envelope)) for envelope in envelopes + observations]

    held, damaged, remaining = [], [], MAX_VALUES
    for position, (envelope, payload) in enumerate(decoded):
        try:
            signed = read_payload(envelope, payload, remaining)
            held.append(Held(envelope, signed, is_observation=position >= len(envelopes)))
        except Invalid as invalid:
            if invalid.id == LIMIT_EXCEEDED:
                raise
            damaged.append(invalid.finding)
        if len(data) > MAX_VALUES:  # A smaller bundle cannot use up the limit (EBMP2-062).
            remaining -= count_values(payload)
    if damaged:
        raise Invalid(*min(damaged))
    return held


def object_findings(contents: Contents) -> list[Finding]:
    """Stage 3."""
    found = []
    for one in contents.held:
        try:
            check_shape(one.signed.payload)
        except Invalid as invalid:
            found.append(invalid.finding)
    if found:
        return ranked(found)

    by_id: dict[str, Held] = {}
    for one in contents.held:
        if by_id.setdefault(one.signed.id, one) is not one:
            found.append(Finding(_IDENTIFIERS_UNIQUE, f"{one.signed.id} is in the bundle twice."))
    for one in contents.held:
        payload = one.signed.payload
        own = semantic_findings(payload)
        found += own + extension_findings(one.envelope)
        if type_of(payload) == "decision_response":
            found += _basis_findings(payload, by_id, has_malformed(own))
        if one.is_observation and payload.get("event_type") != "verification":
            found.append(Finding(SEMANTIC_INVALID, "An observation is not a verification event."))
    if not found:
        contents.by_id = by_id
    return ranked(found)


def _basis_findings(response: Json, by_id: dict[str, Held], malformed: bool) -> list[Finding]:
    if not occurrence(response, DECISION_BASIS):
        return [Finding(_BASIS_REQUIRED, "A response records no decision basis.")]
    asked = by_id.get(response["request_id"])
    if asked is None or type_of(asked.signed.payload) != "decision_request":
        return []
    rules = {basis.ONE_WAY: lambda request: basis.request_problem(response, request)}
    return violations(rules, asked.signed.payload, malformed=malformed)
