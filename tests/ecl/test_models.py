"""The shapes, which are written for speed, accept what the published schemas accept."""

import json
import random

import jsonschema_rs
import pytest

from ecl_sidecar.ecl.canonical import verbatim
from ecl_sidecar.ecl.envelope import parse_payload
from ecl_sidecar.ecl.findings import Invalid
from ecl_sidecar.ecl.models import is_uri, parse_as
from ecl_sidecar.ecl.models.integrity import Envelope, TrustDocument
from ecl_sidecar.ecl.record.parser import read_record
from harness.exchanges import OWN, POLICY, members_of, plain
from harness.fuzzing import reshaped, samples
from harness.shared import SHARED, needs_shared


def validator(name):
    schemas = {path.name: json.loads(path.read_bytes()) for path in SHARED.glob("ecl-1/schemas/*")}
    registry = jsonschema_rs.Registry([(one["$id"], one) for one in schemas.values()])
    formats = {"uri": is_uri}  # IE1-038 defines it, and not as RFC 3986 does.
    schema = schemas[f"{name}.schema.json"]
    return jsonschema_rs.validator_for(
        schema, registry=registry, validate_formats=True, formats=formats
    )


def objects(protocol):
    signed = [one for each in samples() for one in each.signed + each.observations]
    return [members_of(one) for one in signed if one.payload.protocol == protocol]


def records():
    return [plain(each.members) for each in samples() if each.members["schema_version"] != OWN]


FORMATS = {
    "dcmp-2": (lambda: objects("DCMP-2"), parse_payload),
    "ebmp-2": (lambda: objects("EBMP-2"), parse_payload),
    "ecl-binding-mcp-gateway-exchange-v1": (
        records,
        lambda value: read_record(verbatim(value), {}),
    ),
    "ecl-integrity-envelope-v1": (
        lambda: [samples()[0].signed[0].envelope()],
        lambda value: parse_as(value, Envelope, "envelope"),
    ),
    "ecl-trust-policy-v1": (
        lambda: [POLICY],
        lambda value: parse_as(value, TrustDocument, "policy"),
    ),
}


@needs_shared
@pytest.mark.parametrize("name", FORMATS)
def test_a_shape_agrees_with_its_schema(name, rounds=1000):
    published, source, (make, read) = validator(name), random.Random(name), FORMATS[name]
    originals = make()
    assert all(map(published.is_valid, originals))
    for _ in range(rounds):
        original = source.choice(originals)
        value = reshaped(source, original)
        if value.get("protocol") != original.get("protocol"):
            continue  # The envelope's media type decides this, before any shape is chosen.
        try:
            read(value)
        except Invalid as invalid:
            # MG1-012 asks more of encoded content than a schema can.
            assert not published.is_valid(value) or b"rfc8785" in verbatim(value), invalid
        else:
            published.validate(value)


@pytest.mark.parametrize(
    "text",
    ["urn:a", "file:///a%20b", "a+b:c?d#e", "http://u@[::1]:80/", "x://[v1.a]", "x://[::1.2.3.4]"],
)
def test_uri(text):
    assert is_uri(text)


@pytest.mark.parametrize(
    "text",
    [
        *("/a/path", "a:", "a://", "a:?b", "1a:b", "a:b c", "a:%2", "a:\u00e9", "a:b\n", None),
        *("x://[", "x://a[b]", "x://[::1]a", "x://[1:2]", "x://[::01.2.3.4]", "a:" + "b" * 511),
    ],
)
def test_not_a_uri(text):
    assert not is_uri(text)
