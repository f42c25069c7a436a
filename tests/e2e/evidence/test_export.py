"""`export`, and what a stranger can learn from its folder."""

import base64
import hashlib
import json
import os
import re
import shutil

import pytest
import rfc8785
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from harness.auditor import copy_of, items_of, rebuild, run, verify
from harness.gateway import puppet

HOSTILE = "</script><img src=x onerror=alert(1)><!--\u202e"
HELD = 'grant = "allow"\noutput = "quarantine"'
STRANGER = 64_999


@pytest.fixture(scope="module")
def gateway(deploy_for_module):
    gateway = deploy_for_module(puppet() + puppet("q", more=HELD), separate=False)
    client = gateway.client()
    client.call("echo", text="first-words")
    client.call(HOSTILE)
    gateway.client("q").call("run", code="result = text('held' + '-back')")
    gateway.stop()
    assert run("export", gateway.folder / "export", home=gateway.home).status == 0
    return gateway


@pytest.fixture
def out(gateway, tmp_path):
    return shutil.copytree(gateway.folder / "export", tmp_path / "out")


def contents(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def lines_of(out):
    return [json.loads(line) for line in (out / "chain.jsonl").read_bytes().splitlines()]


def file_of(out, kind, number=3):
    return out / kind / f"{json.loads(lines_of(out)[number]['summary'])['id']}.json"


def test_it_verifies_with_no_gateway_and_is_private(gateway):
    out = gateway.folder / "export"
    found = verify(out, home=out / "nowhere")
    assert (found.status, found.json["totals"]["verified"]) == (0, 3)
    assert found.json["chain"]["head"] == verify(home=gateway.home).json["chain"]["head"]
    assert any("export's own" in limit for limit in found.json["limits"])
    assert not any(path.stat().st_mode & 0o077 for path in (out, *out.rglob("*")))


def test_a_quarantined_result_stays_out(out):
    assert b"first-words" in contents(out) and b"held-back" not in contents(out)
    assert verify(out).json["unchecked"]["chain-body-digest"] == 1


def test_the_chain_can_be_checked_from_its_description_alone(out):
    (header, *entries), link = lines_of(out), bytes(32)
    for position, entry in enumerate(entries, 1):
        digest = bytes.fromhex(entry["body_digest"])
        assert entry["body"] is None or hashlib.sha256(entry["body"].encode()).digest() == digest
        link = hashlib.sha256(link + digest + entry["summary"].encode()).digest()
        assert (entry["position"], entry["link"]) == (position, link.hex())
    head, signature = header["head"]["head"], header["head"]["signature"]
    assert (head["length"], head["link"]) == (len(entries), link.hex())
    keys = json.loads((out / "trust-policy.json").read_bytes())["keys"]
    (key,) = (each["public_key"] for each in keys if each["key_id"] == signature["key_id"])
    kind, data = b"application/vnd.ecl-sidecar.chain-head+json", rfc8785.dumps(head)
    Ed25519PublicKey.from_public_bytes(base64.b64decode(key)).verify(
        base64.b64decode(signature["signature"]),
        b"DSSEv1 %d %b %d %b" % (len(kind), kind, len(data), data),
    )


def replace_in(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))


def drop_line(out, number):
    lines = (out / "chain.jsonl").read_bytes().splitlines(keepends=True)
    (out / "chain.jsonl").write_bytes(b"".join(lines[:number] + lines[number + 1 :]))


def drop_control_bodies(out):
    """Behind a filter that every call passes."""
    header, policy, review, *calls = lines_of(out)
    header["filter"] = {"since": json.loads(calls[0]["summary"])["at"]}
    lines = [header, policy | {"body": None}, review | {"body": None}, *calls]
    (out / "chain.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


@pytest.mark.parametrize(
    ("change", "findings"),
    [
        (lambda out: file_of(out, "records").unlink(), ["body-missing"]),
        (
            lambda out: replace_in(file_of(out, "records"), b"first", b"other"),
            ["ecl.rule.parameters-digest-matches.v1"],
        ),
        (
            lambda out: replace_in(file_of(out, "records", 4), b"ecl-sidecar: ", b"Fooled: "),
            ["file-differs"],
        ),
        (
            lambda out: shutil.copy(file_of(out, "bundles"), out / "bundles/more.json"),
            ["entry-not-signed"],
        ),
        (
            lambda out: shutil.copy(file_of(out, "records"), out / "records/more.JSON"),
            ["entry-not-signed"],
        ),
        (lambda out: (out / "records/\udcff.json").touch(), ["entry-not-signed"]),
        (drop_control_bodies, ["exchanges-left-out"]),
        (lambda out: drop_line(out, 3), ["entry-missing", "entry-not-signed", "entry-not-signed"]),
        (
            lambda out: replace_in(out / "chain.jsonl", b'{"position":2', b"{"),
            ["entry-edited", "entry-missing"],
        ),
        (lambda out: replace_in(out / "chain.jsonl", b"first-", b"other-"), ["body-edited"]),
        (
            lambda out: replace_in(out / "chain.jsonl", b'_before":""', b'_before":"9"'),
            ["body-missing"],
        ),
        (lambda out: (out / "chain.jsonl").unlink(), ["entry-missing"]),
    ],
)
def test_a_change_is_found(out, change, findings):
    change(out)
    found = verify(out)
    assert (found.status, found.findings) == (1, findings)


def test_a_record_is_checked_with_its_bundle_when_both_are_named(out):
    files = file_of(out, "records"), file_of(out, "bundles")
    (result,) = verify(*files, "--trust-policy", out / "trust-policy.json").json["results"]
    assert {"record-matches-bundle", "envelope-signatures"} <= {*result["established"]}


def test_they_are_paired_however_their_paths_are_written(out, monkeypatch):
    record, policy = file_of(out, "records"), ("--trust-policy", out / "trust-policy.json")
    shutil.copy(file_of(out, "records", 4), record)
    monkeypatch.chdir(record.parent)
    assert verify(record.name, f"../bundles/{record.name}", *policy).json["verdict"] == "invalid"
    assert "anyone could have written" in verify(record.name, *policy).json["limits"][0]


def test_a_folder_stripped_of_all_that_is_signed_does_not_pass(out):
    shutil.rmtree(out / "bundles")
    (out / "chain.jsonl").unlink()
    (out / "trust-policy.json").unlink()
    done = verify(out)
    assert done.status == 1 and "--trust-policy" in done.err


def test_no_pipe_or_link_in_the_folder_is_opened(out):
    os.mkfifo(out / "earlier-policies/0.json")
    assert verify(out).status == 0
    record = file_of(out, "records")
    record.symlink_to(record.rename(out.parent / "elsewhere"))
    assert "not a plain file" in verify(out).err


def test_the_verdict_comes_with_its_profile_levels_and_scope(out):
    found, text = verify(out).json, run("verify", out).out
    assert found["evidence_levels"] == {"issuer-asserted": 3}
    assert found["established"]["release-within-authority"] == 2
    assert found["profile"] == "ecl.verification-profile.reference.v1" and found["profile"] in text


def test_a_late_answer_is_reported_among_timely_ones(out, monkeypatch):
    late = file_of(out, "records", 4).stem
    monkeypatch.setattr(
        "ecl_sidecar.ecl.bundle.verifier.completed_after_window",
        lambda terminal, response: late in terminal.object_id,
    )
    found = verify(out)
    assert (found.status, found.json["completion_after_window"]) == (0, True)
    assert "authorization had ended: 1." in found.json["limits"][0]


def test_a_filtered_export_holds_nothing_else_and_says_that_it_is_partial(gateway, tmp_path):
    assert "1 exchange " in run("export", tmp_path, "--server", "q", home=gateway.home).out
    assert b"first-words" not in contents(tmp_path)
    found = verify(tmp_path)
    assert (found.json["verdict"], found.findings) == ("incomplete", ["exchanges-left-out"])
    found = verify(tmp_path, "--accept-partial")
    assert (found.status, found.json["totals"]["left-out"]) == (0, 4)
    assert "partial (server q)" in run("verify", tmp_path).out
    assert run("export", tmp_path, home=gateway.home).status == 0
    assert verify(tmp_path).json["totals"]["verified"] == 3
    assert "filters" in run("export", tmp_path, "--server", "q", home=gateway.home).err


def test_an_earlier_export_is_kept_from_an_archive_that_was_cut(gateway, out, tmp_path):
    home, before = copy_of(gateway, tmp_path), contents(out)
    rebuild(home, items_of(home)[:-1])
    assert "cut short" in run("export", out, home=home).err
    assert "not an export" in run("export", home, home=home).err
    assert contents(out) == before


def test_nothing_is_written_through_a_link(gateway, out, tmp_path):
    victim = tmp_path / "victim"
    victim.mkdir()
    (victim / "file").write_text("mine")
    for path in (out / "trust-policy.json", file_of(out, "records"), out / ".chain.jsonl.partial"):
        path.unlink(missing_ok=True)
        path.symlink_to(victim / "file")
    assert run("export", out, home=gateway.home).status == 0
    assert verify(out).status == 0
    shutil.rmtree(out / "bundles")
    (out / "bundles").symlink_to(victim)
    assert "is a link" in run("export", out, home=gateway.home).err
    assert contents(victim) == b"mine"


def test_root_uses_nothing_that_another_account_laid_out(root, gateway, out, tmp_path):
    (tmp_path / "victim").mkdir()
    (tmp_path / "way").symlink_to(tmp_path / "victim")
    assert run("export", tmp_path / "way/own", home=gateway.home).status == 0
    os.lchown(tmp_path / "way", STRANGER, STRANGER)
    assert "another account" in run("export", tmp_path / "way/new", home=gateway.home).err
    assert os.listdir(tmp_path / "victim") == ["own"]
    os.chown(out / "records", STRANGER, STRANGER)
    assert "another account" in run("export", out, home=gateway.home).err


def test_the_report_holds_each_verdict_and_no_markup_or_body(gateway, tmp_path):
    assert run("export", tmp_path, "--html", home=gateway.home).status == 0
    page = (tmp_path / "report.html").read_text()
    assert "<img" not in page and "\u202e" not in page and "first-words" not in page
    assert page.count("</script>") == 2 and "://" not in page
    data = json.loads(re.search(r'id="data">(.*?)</script>', page)[1])
    words = data["words"]
    calls = [(words[row[4]], words[row[7]]) for row in data["rows"][2:-1]]
    shown = HOSTILE.replace("\u202e", "<U+202E>")
    assert calls == [("echo", "verified"), (shown, "verified"), ("run", "verified")]
