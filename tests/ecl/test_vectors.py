"""The published vectors, read where they lie."""

import json

import pytest
import rfc8785

from ecl_sidecar.ecl.bundle import verify_bundle
from ecl_sidecar.ecl.canonical import canonical
from ecl_sidecar.ecl.record import check_record
from ecl_sidecar.ecl.strict_json import parse_strict
from ecl_sidecar.ecl.timestamps import instant
from ecl_sidecar.ecl.trust import Trust, TrustPolicy
from harness.exchanges import primary
from harness.shared import SHARED, needs_shared

pytestmark = needs_shared
VECTORS = SHARED / "ecl-1/vectors"


def each(folder):
    paths = sorted(VECTORS.glob(f"{folder}/*.json"))
    paths = [path for path in paths if path.stem not in ("expected", "trust-policy")]
    return pytest.mark.parametrize("path", paths or [None], ids=lambda path: path and path.stem)


def expected_of(path):
    return json.loads(path.with_name("expected.json").read_bytes())[path.name]


@each("mcp-gateway")
def test_record(path):
    report, expected = check_record(path.read_bytes()), expected_of(path)
    assert report.passed == (expected["expected"] == "pass")
    assert primary(report) == expected["primary"]
    assert [finding.id for finding in report.secondary] == expected["secondary"]


@each("evidence")
def test_bundle(path):
    expected = expected_of(path)
    trust = TrustPolicy.load(path.with_name("trust-policy.json").read_bytes())
    report = verify_bundle(path.read_bytes(), Trust(trust, [], instant(expected["verify_at"])))
    assert report.passed == (expected["expected"] == "pass")
    assert primary(report) == expected["error"]


@each("claims")
def test_document_is_strict_json_with_the_reference_canonical_form(path):
    data = path.read_bytes()
    assert canonical(parse_strict(data)) == rfc8785.dumps(json.loads(data))
