"""Stages 1 to 3 of EBMP2-068: the input, the payloads, and each object's own rules."""

from ecl_sidecar.ecl import basis
from ecl_sidecar.ecl.bundle.contents import BundleContents, BundleObject
from ecl_sidecar.ecl.envelope import parse_payload, read_payload
from ecl_sidecar.ecl.extensions import DECISION_BASIS, extension_findings
from ecl_sidecar.ecl.findings import (
    INTEGRITY_INVALID,
    LIMIT_EXCEEDED,
    SCHEMA_INVALID,
    SEMANTIC_INVALID,
    Finding,
    Invalid,
    ranked,
    rule,
    violations,
)
from ecl_sidecar.ecl.models import parse_as
from ecl_sidecar.ecl.models.dcmp import DecisionRequest, DecisionResponse
from ecl_sidecar.ecl.models.ebmp import Event
from ecl_sidecar.ecl.models.integrity import Bundle, Envelope
from ecl_sidecar.ecl.semantics import has_malformed, semantic_findings
from ecl_sidecar.ecl.signing import Signed
from ecl_sidecar.ecl.strict_json import MAX_VALUES, count_values, parse_strict

MAX_ENVELOPES = 256

_BASIS_REQUIRED = rule("decision-basis-required", 176)
_IDENTIFIERS_UNIQUE = rule("bundle-object-identifiers-unique", 200)


def read_envelopes(data: bytes) -> list[BundleObject]:
    """Stages 1 and 2, and the schemas of stage 3. Raises `Invalid` with the primary finding."""
    bundle = parse_as(parse_strict(data), Bundle, "bundle")
    evidence, observations = bundle.envelopes, bundle.observations or []
    if max(len(evidence), len(observations)) > MAX_ENVELOPES:
        raise Invalid(LIMIT_EXCEEDED, f"The bundle has over {MAX_ENVELOPES} envelopes of one kind.")
    envelopes = [(parse_as(one, Envelope, "envelope"), one) for one in evidence + observations]

    held, found, remaining = [], [], MAX_VALUES
    for position, (envelope, received) in enumerate(envelopes):
        try:
            payload = parse_payload(read_payload(envelope, received["payload"], remaining))
            signed = Signed(payload, envelope.payload, envelope.payload_digest, envelope.signatures)
            is_observation = position >= len(evidence)
            held.append(BundleObject(received, envelope, signed, is_observation))
        except Invalid as invalid:
            if invalid.id == LIMIT_EXCEEDED:
                raise
            found.append(invalid.finding)
        if len(data) > MAX_VALUES:  # A smaller bundle cannot use up the limit (EBMP2-062).
            remaining -= count_values(envelope.payload)
    if found:
        raise Invalid(*ranked(found, (INTEGRITY_INVALID, SCHEMA_INVALID))[0])
    return held


def object_findings(
    contents: BundleContents, register: basis.DeclaredInputs | None
) -> list[Finding]:
    """The rest of stage 3."""
    found = []
    by_id: dict[str, BundleObject] = {}
    for one in contents.objects:
        if by_id.setdefault(one.signed.id, one) is not one:
            found.append(Finding(_IDENTIFIERS_UNIQUE, f"{one.signed.id} is in the bundle twice."))
    for one in contents.objects:
        payload = one.signed.payload
        own = semantic_findings(payload)
        found += own + extension_findings(one.envelope)
        if isinstance(payload, DecisionResponse):
            found += _basis_findings(payload, by_id, register, has_malformed(own))
        if one.is_observation and not (
            isinstance(payload, Event) and payload.event_type == "verification"
        ):
            found.append(Finding(SEMANTIC_INVALID, "An observation is not a verification event."))
    if not found:
        contents.by_id = by_id
    return ranked(found)


def _basis_findings(
    response: DecisionResponse,
    by_id: dict[str, BundleObject],
    register: basis.DeclaredInputs | None,
    malformed: bool,
) -> list[Finding]:
    if not DECISION_BASIS.find(response):
        return [Finding(_BASIS_REQUIRED, "A response records no decision basis.")]
    asked = by_id.get(response.request_id)
    if asked is None or not asked.signed.of_type(DecisionRequest):
        return []
    rules = {basis.ONE_WAY: lambda request: basis.request_problem(response, request)}
    if register:
        rules[basis.MATCHES_REGISTER] = lambda request: register.problem(response, request)
    return violations(rules, asked.signed.payload, malformed=malformed)
