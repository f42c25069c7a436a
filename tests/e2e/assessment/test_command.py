"""`verify-claim` as a person runs it."""

import hashlib
import json
import subprocess
from pathlib import Path

import pytest
import rfc8785

from harness import schemas
from harness.deployment import BIN
from harness.gateway import puppet
from harness.scripted_https import Scripted
from harness.shared import needs_shared
from harness.tls import Authority

IDS = [f"MG1-{number:03}" for number in range(1, 18)]
OF_CALLS = {f"MG1-{number:03}" for number in (4, 6, 7, 10, 12, 15, 17)}
CONTROLLED = """
[servers.a]
command = ["/opt/a"]
output = "quarantine"
max_result_bytes = 1000
redact_fields = ["password"]
network = "hosts"
hosts = { "example.test" = 5 }
require_read_back = true
tools.get = { grant = "allow", output = "strict_data" }
tools.stat = { output = "metadata_only" }
tools.put.read_back = { tool = "get", match = { "/a" = "/arguments/a" } }
[servers.b]
url = "https://mcp.test/private-path"
[servers.c]
scopes = ["budget"]
[disclosures]
network = "Open.\\u001b[2J"
"""


def alone(path, *options, prefix=()):
    command = [*prefix, BIN / "ecl-sidecar", "verify-claim", path, *options]
    return subprocess.run(command, capture_output=True, text=True, cwd="/")


def failures(report):
    checks = (check for row in report["rows"] for check in row["checks"])
    return {c["check"]: json.dumps(c["faults"]) for c in checks if c["status"] == "fail"}


def sha256(value):
    return hashlib.sha256(rfc8785.dumps(value)).hexdigest()


@pytest.fixture(scope="module")
def good(root, deploy_for_module):
    gateway = deploy_for_module(serve=False)
    share = f'share = ["{gateway.agent_home}"]\n[disclosures]\n"{gateway.folder}" = "Shared."'
    gateway.declare(puppet("old", "legacy") + puppet(more=share))
    gateway.out = gateway.folder / "out"
    gateway.report = gateway.json("verify-claim", "--write", gateway.out)
    return gateway


def test_a_good_deployment_passes_before_it_is_started(good):
    statuses = {row["requirement"]: row["status"] for row in good.report["rows"]}
    assert list(statuses) == IDS
    del statuses["MG1-016"]  # it depends on the filesystem that the tests run on
    assert {name for name, status in statuses.items() if status != "pass"} == OF_CALLS
    assert good.report["declarations"]["servers"]["old"]["adapter"]
    assert "for: old." in good.report["decisions"][0]["text"]


@needs_shared
def test_the_documents_fit_their_schemas_and_name_each_other(good):
    files = {path.stem: json.loads(path.read_text()) for path in good.out.glob("*.json")}
    claim, register = files["conformance-claim"], files["register"]
    schemas.check("action-register/1", register)
    assert (claim["status"], claim["independence"]["class"]) == ("assessment_only", "none")
    assert claim["schema_version"] == "ecl_sidecar_draft_claim_v1"
    completed = claim | {"schema_version": "ecl_conformance_claim_v1"}
    with pytest.raises(AssertionError, match="class"):
        schemas.check("conformance-claim/1", completed)
    completed["independence"] = claim["independence"] | {"class": "A"}
    schemas.check("conformance-claim/1", completed)
    declared = files["assessment"]["declarations"]
    assert "all parameters" in declared["consequential_fields"]
    holders = [key["held_by"].partition(",")[0] for key in declared["signing_keys"].values()]
    assert sorted(holders) == ["root", *["root and the launcher"] * 3]
    assert claim["independence"]["same_operator_disclosure"].startswith("No independence class")
    departed = "\n".join(each for each in claim["limitations"] if each.startswith("Departure"))
    assert all(name in departed for name in ("ECL1N-0056", "ECL1N-0170", "MG1-011", "MG1-012"))
    assert not any(each in departed for each in ("ECL1N-0050", "pin_version", "s old", "HTTP 401"))
    assert all(each in departed for each in ("order of a set", "`ttlMs`", "secrets masked"))
    named = claim["claim_boundary"] | {"assessment": claim["assessment_package"]}
    diagram = hashlib.sha256((good.out / "boundary.txt").read_bytes()).hexdigest()
    assert {name: reference["digest"]["value"] for name, reference in named.items()} == {
        "action_register": sha256(register),
        "negative_boundary_annex": sha256(register["negative_boundary_annex"]),
        "runtime_capability_inventory": sha256(files["inventory"]),
        "system_boundary_diagram": diagram,
        "trust_boundary_diagram": diagram,
        "assessment": sha256(files["assessment"]),
    }
    shared, *always = register["negative_boundary_annex"]
    assert shared["rationale"] == "Shared."
    assert [e["path_id"].rpartition(":")[2] for e in always] == ["agent-account", "administration"]
    assert {entry["enforcement_class"] for entry in register["entries"]} == {"soft"}
    for name in OF_CALLS:
        assert any(text.startswith(f"{name} was not checked") for text in claim["limitations"])


def test_it_passes_beside_a_running_gateway(good):
    good.serve()
    lines = good.run("verify-claim", "--verbose").stdout.splitlines()
    good.stop()
    assert [line[:7] for line in lines if line.startswith("MG1-")] == IDS


def test_the_agent_cannot_probe_but_can_check_a_file(good):
    done = subprocess.run([*good.as_agent, *good.command, "verify-claim"], capture_output=True)
    assert (done.returncode, done.stdout) == (1, b"")
    assert b"sudo" in done.stderr
    (path := good.folder / "copy.toml").write_text(CONTROLLED)
    assert alone(path, prefix=good.as_agent).returncode == 0


def test_servers_that_changed_fail_and_withdraw_the_conformance_claim(good):
    changed = {"name": "echo", "description": "New.", "inputSchema": {"type": "object"}}
    good.instruct(tools=[changed], drop=["read"], version="2", capabilities={"prompts": {}})
    good.instruct("old", on={"initialize": "os._exit(3)"})
    done = good.run("verify-claim", "--json", "--write", good.out, check=False)
    good.instruct()
    good.instruct("old")
    failed = failures(json.loads(done.stdout))
    assert (done.returncode, failed.keys()) == (1, {"starts", "pins", "methods"})
    assert "old: " in failed["starts"]
    assert "its version, the tool `echo`, the tool `read`" in failed["pins"]
    assert "prompts" in failed["methods"]
    assert not (good.out / "conformance-claim.json").exists()


def test_a_remote_server_passes_until_its_certificate_is_not_trusted(deploy):
    def answer(handler):
        request = json.loads(handler.body)
        result = {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}, "tools": []}
        result["_meta"] = {"io.modelcontextprotocol/serverInfo": {"name": "r", "version": "1"}}
        result |= {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
        handler.answer(200, {"jsonrpc": "2.0", "id": request.get("id"), "result": result})

    def status():
        report = json.loads(gateway.run("verify-claim", "--json", check=False).stdout)
        assert "annex" not in failures(report)
        return report["rows"][10]["status"], failures(report).get("remotes", "")

    gateway = deploy(separate=False, serve=False)
    authority = Authority(gateway.folder)
    with Scripted(authority.server_context(), answer) as server:
        gateway.run("add", "r", "--url", server.origin, "--ca-file", authority.ca_file, "--yes")
        assert status() == ("pass", "")
        server.context = Authority(gateway.folder).server_context()
        row, fault = status()
    assert row == "fail"
    assert "certificate" in fault


def test_a_trial_fails(deploy):
    done = deploy(puppet(), separate=False, serve=False).run("verify-claim", check=False)
    assert done.returncode == 1
    failed = [line[:7] for line in done.stdout.splitlines() if line[9:].startswith("fail ")]
    assert failed == ["MG1-001", "MG1-009"]
    assert "Fix: Make a gateway with its own accounts" in done.stdout
    assert "egress" not in done.stdout


def test_a_file_alone_passes_no_row_that_needs_a_host(tmp_path):
    (path := tmp_path / "claim.toml").write_bytes(b"\xef\xbb\xbf" + CONTROLLED.encode())
    report = json.loads((done := alone(path, "--json")).stdout)
    assert done.returncode == 0
    assert {row["status"] for row in report["rows"]} == {"not checkable here"}
    assert {each["control"]: each["used_by"] for each in report["controls"]} == {
        "quarantine": ["a (except get, stat)"],
        "metadata_only": ["a / stat"],
        "strict_data": ["a / get"],
        "cap": ["a (1000 bytes)"],
        "redaction": ["a (fields: 1, patterns: 0)"],
        "read-back": ["a / put (by get)"],
        "required read-back": ["a"],
        "egress: hosts": ["a (example.test)"],
        "egress: remote": ["b"],
        "operator tools": ["c (budget)"],
    }
    assert {"output-stage", "local-transport"} < {each["topic"] for each in report["decisions"]}
    for text in alone(path).stdout, alone(path, "--verbose").stdout:
        assert "Open.<U+001B>" in text
        assert "private-path" not in text
        assert text.count("Does not cover: ") == len(report["controls"])


def test_a_file_with_nothing_remote_passes_no_row_either(tmp_path):
    (path := tmp_path / "claim.toml").write_text(puppet())
    done = alone(path)
    assert done.returncode == 0
    assert "0 pass, 0 fail, 17 not checkable here.\nNo fault was found in the file." in done.stdout


@pytest.mark.parametrize("text", [CONTROLLED.replace('network = "Open', 'other = "'), "[", None])
def test_a_faulty_file_exits_with_1(tmp_path, text):
    path = Path(tmp_path, "claim.toml")
    if text:
        path.write_text(text)
    done = alone(path)
    assert (done.returncode, done.stderr) == (1, "")
    assert "MG1-001  fail" in done.stdout
    assert "Fix: " in done.stdout
