"""`verify` on an archive that was altered in each way."""

import hashlib
import json
import os

import pytest
import zstandard
from msgspec.structs import replace

from ecl_sidecar.evidence.archive import Item
from ecl_sidecar.evidence.chain import START, next_link
from ecl_sidecar.evidence.retention import pruning
from ecl_sidecar.evidence.state import ControlState
from ecl_sidecar.evidence.summary import control_summary
from ecl_sidecar.files import lock_folder
from harness.auditor import append, copy_of, database, items_of, rebuild, run, verify
from harness.gateway import puppet

FIRST_CALL = 3


@pytest.fixture(scope="module")
def gateway(deploy_for_module):
    gateway = deploy_for_module(
        puppet(more='grant = "allow"\ntools.write = "deny"'), separate=False
    )
    client = gateway.client()
    client.call("echo", text="one")
    client.call("write", path="a", text="b")
    client.call("absent")
    client.call("echo", text="x", ratio=0.5)
    client.request("resources/read", uri="file:///a")
    client.call("run", code="1 / 0")
    gateway.stop()
    return gateway


@pytest.fixture
def home(gateway, tmp_path):
    return copy_of(gateway, tmp_path)


def relink(db):
    """What anyone who can write the archive can do, with no key."""
    link = START
    rows = db.execute("SELECT position, summary, body_digest FROM entries").fetchall()
    for position, summary, digest in rows:
        link = next_link(link, summary.encode(), digest)
        db.execute("UPDATE entries SET link = ? WHERE position = ?", (link, position))
    return link


def test_an_untouched_archive_verifies_and_its_head_is_printed(home):
    found = verify(home=home)
    assert (found.status, found.json["totals"]["verified"]) == (0, 6)
    head = found.json["chain"]["signed_head"]["head"]
    assert found.json["chain"]["intact"]
    text = run("verify", home=home).out
    assert f"{head['length']}:{head['link']}" in text and "trusted-time" in text


def reviews(home):
    """Read from the file, since a command would start a launcher."""
    return [json.loads(body) for summary, body in items_of(home) if summary.outcome == "review"]


def test_each_review_is_in_the_chain_though_no_launcher_runs(deploy):
    gateway = deploy(puppet(), serve=False)
    gateway.declare(puppet(more='grant = "deny"'))
    gateway.run("remove", "p")
    locks = reviews(gateway.home)
    assert [each["version"] for each in locks] == [2, 3, 4]
    assert [each["claim"]["servers"]["p"]["grant"] for each in locks[:2]] == ["allow", "deny"]
    assert gateway.json("verify")["verdict"] == "verified"


def test_a_review_that_cannot_be_recorded_says_so_and_is_recorded_later(home):
    held = lock_folder(home / "evidence")
    removed = run("remove", "p", home=home)
    os.close(held)
    assert (removed.status, len(reviews(home))) == (0, 1)
    assert "not yet in the evidence. Another gateway holds" in removed.out
    run("status", home=home)
    assert len(reviews(home)) == 2


@pytest.mark.parametrize(
    ("change", "findings"),
    [
        (
            "UPDATE entries SET summary = replace(summary, 'is `', 'was `') WHERE position = 3",
            ["entry-edited"],
        ),
        ("UPDATE entries SET summary = '{' WHERE position = 3", ["entry-edited"]),
        ("DELETE FROM entries WHERE position = 4", ["entry-missing"]),
        ("DELETE FROM entries WHERE position = 8", ["entry-missing"]),
        ("DELETE FROM bodies WHERE position = 4", ["body-missing"]),
        ("UPDATE bodies SET zstd = x'00' WHERE position = 4", ["body-edited"]),
        (
            "UPDATE bodies SET zstd = (SELECT zstd FROM bodies LIMIT 1) WHERE position = 4",
            ["body-edited"],
        ),
        ("UPDATE entries SET subject = 99 WHERE position = 4", ["entry-edited"]),
        ('UPDATE head SET signed = replace(signed, \'"at":"2\', \'"at":"1\')', ["head-invalid"]),
        ("UPDATE head SET signed = '['", ["head-invalid"]),
        ("DELETE FROM head", ["head-invalid"]),
        ("INSERT INTO state VALUES ('standing:x', '{}')", ["state-edited"]),
        (
            "DELETE FROM bodies WHERE position = 4;"
            "INSERT INTO state VALUES ('pruned', '{\"before\": \"9999\"}')",
            ["body-missing", "state-edited"],
        ),
        (
            "UPDATE entries SET position = -position WHERE position IN (3, 4);"
            "UPDATE entries SET position = 7 + position WHERE position < 0;"
            "UPDATE bodies SET position = -position WHERE position IN (3, 4);"
            "UPDATE bodies SET position = 7 + position WHERE position < 0",
            ["entry-edited"] * 3,
        ),
    ],
)
def test_a_change_is_found(home, change, findings):
    with database(home) as db:
        db.executescript(change)
    found = verify(home=home)
    assert (found.status, found.findings, found.json["chain"]["intact"]) == (1, findings, False)


def test_an_entry_past_the_head_is_found(home):
    with database(home) as db:
        (head,) = db.execute("SELECT signed FROM head").fetchone()
    append(home, [Item(control_summary("resumed", "Nobody did.", 0), b"{}")])
    with database(home) as db:
        db.execute("UPDATE head SET signed = ?", (head,))
    assert verify(home=home).findings == ["entry-not-signed"]


def test_the_gateway_does_not_sign_over_a_rewritten_chain(home):
    with database(home) as db:
        db.execute("UPDATE entries SET summary = replace(summary, 'is `', 'was `')")
        link = relink(db)
    assert verify(home=home).findings == ["entry-edited"]
    with database(home) as db:
        db.execute("UPDATE head SET signed = json_set(signed, '$.head.link', ?)", (link.hex(),))
    assert verify(home=home).findings[0] == "archive-lost"
    (home / "checkpoint/chain.json").unlink()
    assert run("halt", home=home).status == 0
    assert verify(home=home).findings == ["head-invalid"]


@pytest.mark.parametrize(
    "edit",
    [
        {"outcome": "denied"},
        {"tool": "read"},
        {"server": "q"},
        {"at": "2020-01-01T00:00:00.000000Z"},
    ],
)
def test_a_summary_must_agree_with_its_signed_body(home, edit):
    items = items_of(home)
    summary, body = items[FIRST_CALL - 1]
    items[FIRST_CALL - 1] = Item(replace(summary, **edit), body)
    rebuild(home, items)
    found = verify(home=home)
    assert found.findings == ["summary-disagrees"]
    assert f"`{next(iter(edit))}`" in found.json["primary"]["detail"]


def test_a_body_must_agree_with_its_signatures(home):
    items = items_of(home)
    summary, body = items[FIRST_CALL - 1]
    items[FIRST_CALL - 1] = Item(summary, body.replace(b'"one"', b'"two"'))
    rebuild(home, items)
    assert [name[:4] for name in verify(home=home).findings] == ["ecl."]


def test_a_kept_head_exposes_an_archive_that_was_rolled_back(home):
    kept = verify(home=home).json["chain"]["head"]
    items = items_of(home)
    run("halt", home=home)
    assert verify("--head", kept.upper(), home=home).status == 0
    rebuild(home, items[:-1])
    assert verify(home=home).status == 0
    assert verify("--head", kept, home=home).findings == ["kept-head-absent"]


def test_a_pruning_excuses_no_later_entry(home):
    """Its cut-off lies in the future if the clock was once far ahead."""
    *items, last = items_of(home)
    rebuild(home, [*items, pruning("2999-01-01T00:00:00.000000Z", 1, ControlState(), 0), last])
    with database(home) as db:
        db.execute("DELETE FROM bodies WHERE position = ?", (FIRST_CALL,))
    assert verify(home=home).status == 0
    with database(home) as db:
        db.execute("DELETE FROM bodies WHERE position = ?", (len(items) + 2,))
    assert verify(home=home).findings == ["body-missing"]


@pytest.mark.parametrize("name", ["0" * 24, "\udcff"])
def test_a_damaged_journal_leaves_the_evidence_incomplete(home, tmp_path, name):
    (home / f"evidence/journals/{name}.journal").write_bytes(b"rubbish\n")
    found = verify(home=home)
    assert (found.json["verdict"], found.findings) == ("incomplete", ["exchanges-not-entered"])
    assert "may lack exchanges" in run("export", tmp_path / "out", home=home).out


def test_a_damaged_archive_gets_a_message_and_drives_no_terminal(home, tmp_path, capfd):
    name = items_of(home)[FIRST_CALL - 1].summary.id
    with database(home) as db:
        edit = "json_set(summary, '$.outcome', char(27) || ']0;x')"
        db.execute(f"UPDATE entries SET summary = {edit} WHERE position = 3")
        db.execute("UPDATE bodies SET zstd = ? WHERE position = 2", (zstandard.compress(b"\xff"),))
        digest = hashlib.sha256(b"\xff").digest()
        db.execute("UPDATE entries SET body_digest = ? WHERE position = 2", (digest,))
    assert "<U+001B>]0;x" in run("log", home=home).out
    assert "damaged" in run("export", tmp_path / "out", home=home).err
    with database(home) as db:
        db.execute("UPDATE entries SET summary = '{}' WHERE position = 3")
    assert "Entry 3" in run("log", home=home).out and "Entry 3" in run("show", name, home=home).err
    with database(home) as db:
        db.execute("INSERT INTO state VALUES ('pruned', '1')")
    assert run("verify", home=home).status == 1
    assert "Traceback" not in capfd.readouterr().err


def test_damaged_content_is_neither_shown_nor_exported(home, tmp_path):
    summary, body = items_of(home)[FIRST_CALL - 1]
    with database(home) as db:
        forged = zstandard.compress(body.replace(b'"one"', b'"two"'))
        db.execute("UPDATE bodies SET zstd = ? WHERE position = ?", (forged, FIRST_CALL))
    assert "damaged" in run("show", summary.id, home=home).err
    assert "damaged" in run("export", tmp_path / "out", home=home).err
    assert verify(tmp_path / "out").findings == ["body-missing"]
    assert len(json.loads(run("log", "--json", home=home).out)) == 8
