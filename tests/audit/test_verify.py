"""`verify` on loose files, with no gateway."""

import json
import shutil

import pytest

from harness.auditor import run, verify
from harness.shared import SHARED, needs_shared

pytestmark = needs_shared
VECTORS = SHARED / "ecl-1/vectors"
POLICY = ("--trust-policy", VECTORS / "evidence/trust-policy.json")
BUNDLE, AT = VECTORS / "evidence/succeeded.json", ("--at", "2026-10-01T00:00:00Z")


def vectors(folder):
    paths = sorted(VECTORS.glob(f"{folder}/*.json"))
    paths = [path for path in paths if path.stem not in ("expected", "trust-policy")]
    return pytest.mark.parametrize("path", paths or [None], ids=lambda path: path and path.stem)


def check(path, primary, *options):
    found, text = verify(path, *options), run("verify", path, *options)
    assert found.status == text.status == (1 if primary else 0)
    assert (found.json["primary"] or {}).get("id") == primary
    assert (primary or "Verdict: verified") in text.out
    assert "recorded-times-true" in found.json["unchecked"] and "recorded-times-true" in text.out
    return found.json


def expected_of(path):
    return json.loads(path.with_name("expected.json").read_bytes())[path.name]


@vectors("mcp-gateway")
def test_a_published_record(path):
    assert "envelope-signatures" in check(path, expected_of(path)["primary"])["unchecked"]


@vectors("evidence")
def test_a_published_bundle(path):
    expected = expected_of(path)
    found = check(path, expected["error"], *POLICY, "--at", expected["verify_at"])
    assert "trusted-time" in found["unchecked"]


@vectors("claims")
def test_another_document_is_no_evidence(path):
    assert "neither" in check(path, "ecl.error.schema-invalid.v1")["primary"]["detail"]


def test_each_of_several_files_gets_its_verdict():
    found = verify(BUNDLE, BUNDLE.with_stem("tampered"), BUNDLE.with_stem("denied"), *POLICY, *AT)
    assert [each["verdict"] for each in found.json["results"]] == [
        "verified",
        "invalid",
        "verified",
    ]
    assert (found.status, found.json["verdict"]) == (1, "invalid")


def test_a_bundle_without_its_end_is_incomplete(tmp_path):
    bundle = json.loads(BUNDLE.with_stem("denied").read_bytes())
    bundle["envelopes"] = [e for e in bundle["envelopes"] if "dcmp" in e["payload_type"]]
    (tmp_path / "cut.json").write_text(json.dumps(bundle))
    found = check(tmp_path / "cut.json", "ecl.error.causal-closure-incomplete.v1", *POLICY, *AT)
    assert found["verdict"] == "incomplete"


def test_the_time_is_the_one_asked_for():
    check(BUNDLE, "ecl.error.clock-regressed.v1", *POLICY, "--at", "2001-01-01")


@pytest.mark.parametrize("data", [b"", b"[]", b"\xff", b"[" * 100_000, b'{"envelopes":1}'])
def test_rubbish_is_invalid(tmp_path, data):
    (tmp_path / "\x1b[2J.json").write_bytes(data)
    done = run("verify", tmp_path / "\x1b[2J.json", *POLICY)
    assert done.status == 1 and "<U+001B>[2J.json: invalid" in done.out


def test_another_gateways_folder_has_no_chain_to_check(tmp_path):
    assert "not an export" in run("verify", tmp_path).err
    (tmp_path / "bundles").mkdir()
    shutil.copy(BUNDLE, tmp_path / "bundles")
    found = verify(tmp_path, *POLICY, *AT)
    assert (found.status, found.json["chain"], found.json["totals"]["verified"]) == (0, None, 1)


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ((), 1, "--trust-policy"),
        (("--trust-policy", BUNDLE), 1, "not a valid trust policy"),
        (("--at", "soon"), 2, "write a time"),
        (("--head", "12"), 2, "64 digits"),
        (("--head", "1:" + "0" * 64), 2, "needs the archive"),
        ((VECTORS,), 2, "one folder"),
    ],
)
def test_wrong_use_is_explained(options, status, words):
    done = run("verify", BUNDLE, *options)
    assert done.status == status and words in done.err
