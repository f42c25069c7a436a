"""`evidence.keep_days`."""

import json
import secrets
import time

import pytest
from msgspec.structs import replace

from ecl_sidecar.ecl.envelope import open_envelope
from ecl_sidecar.ecl.timestamps import SECOND, instant, timestamp
from ecl_sidecar.ecl.trust import EVIDENCE_EVENT
from ecl_sidecar.evidence.archive import Item
from ecl_sidecar.evidence.retention import ClockHistory, Reading
from ecl_sidecar.keystore.keys import read_trust_policy
from harness import schemas
from harness.auditor import database, instance_at, items_of, rebuild, run, verify
from harness.client import eventually
from harness.gateway import puppet

DAY = 86_400 * SECOND
SERVERS = puppet(more='grant = "allow"\ntools.echo = "ask"\ntools.run.output = "quarantine"')


def aged(item, days):
    """Its `received_at` is the one time in a body that a summary repeats, and is not signed."""
    summary, body = item
    then = timestamp(instant(summary.at) - days * DAY)
    for about in summary.sets.values():
        about["at"] = then
    body = body.replace(
        b'"received_at":"%b' % summary.at.encode(), b'"received_at":"%b' % then.encode()
    )
    return Item(replace(summary, at=then), body)


def stored_bodies(home):
    with database(home) as db:
        return dict(db.execute("SELECT id, zstd FROM entries JOIN bodies USING (position)"))


def on_disk(home):
    return b"".join(path.read_bytes() for path in home.glob("evidence/**/*") if path.is_file())


@pytest.fixture
def gateway(deploy):
    """It has an approved call and a quarantined result from 10 days ago, and a call from today."""
    gateway = deploy(SERVERS, separate=False)
    client = gateway.client()
    asked = client.start("echo", text=secrets.token_hex(100_000))
    (pending,) = eventually(lambda: run("pending", "--json", home=gateway.home).json)
    gateway.run("approve", pending["id"])
    client.answer(asked)
    client.call("run", code="result = text(os.urandom(500).hex())")
    client.call("write", path="new", text="today")
    gateway.stop()
    *old, new = items_of(gateway.home)
    rebuild(gateway.home, [*(aged(item, 10) for item in old), new])
    history = ClockHistory()
    for hours_ago in range(24, -1, -1):
        reading = Reading(time.time_ns() - hours_ago * DAY // 23, len(old) + 1)
        history.note(reading, gateway.home / "checkpoint/clock.json")
    for summary, body in (old[-1], new):
        (gateway.home / f"evidence/settled/{summary.id}.journal").write_bytes(body)
    return gateway


def test_old_content_leaves_the_disk_only_when_the_claim_says_so(gateway, tmp_path):
    home, before = gateway.home, stored_bodies(gateway.home)
    assert run("export", tmp_path / "earlier", home=home).status == 0
    size = (home / "evidence/archive.sqlite").stat().st_size
    gateway.serve()
    assert run("status", "--json", home=home).json["quarantined"]
    gateway.declare(SERVERS + "[evidence]\nkeep_days = 11")
    run("status", home=home)
    time.sleep(0.2)
    assert stored_bodies(home).keys() > before.keys()
    assert all(zstd[100:140] in on_disk(home) for zstd in before.values())

    gateway.declare(SERVERS + "[evidence]\nkeep_days = 8")
    run("status", home=home)
    eventually(lambda: len(list(home.glob("evidence/settled/*"))) == 1)
    gone = before.keys() - stored_bodies(home).keys()
    rows = run("log", "--json", home=home).json
    assert [row.get("tool") for row in rows if row["id"] in gone] == ["echo", "echo", "run"]
    pieces = [
        before[name][at : at + 24] for name in gone for at in range(20, len(before[name]) - 24, 997)
    ]
    kept = b"".join(stored_bodies(home).values())
    pieces = [piece for piece in pieces if piece not in kept]
    eventually(lambda: (disk := on_disk(home)) and not any(piece in disk for piece in pieces))
    assert (home / "evidence/archive.sqlite").stat().st_size < size - 100_000
    assert [row["outcome"] for row in rows].count("pruned") == 1
    assert run("status", "--json", home=home).json["quarantined"] == []
    assert "pruned" in run("show", min(gone), home=home).out

    for name in ("later", "earlier"):
        assert run("export", tmp_path / name, home=home).status == 0
    for place, totals in [
        ((), (1, 2)),
        ((tmp_path / "later",), (1, 2)),
        ((tmp_path / "earlier",), (3, 0)),
    ]:
        found = verify(*place, home=home)
        assert found.status == 0, found.out
        assert (found.json["totals"]["verified"], found.json["totals"]["pruned"]) == totals

    gateway.stop()
    gateway.evidence_is_sound = False
    with database(home) as db:
        db.execute("DELETE FROM bodies WHERE position = 2 OR prunable_at NOT NULL")
    assert verify(home=home).findings == ["body-missing"] * 2


def test_pruning_waits_for_the_telemetry_and_emits_its_lifecycle_event(gateway, tmp_path):
    home, before, file = gateway.home, stored_bodies(gateway.home), tmp_path / "logs/out.jsonl"
    file.parent.mkdir()
    gateway.declare(SERVERS + f'[evidence]\nkeep_days = 8\n[telemetry]\nfile = "{file}"')
    file.parent.rmdir()
    gateway.serve()
    eventually(lambda: "telemetry waits" in gateway.service_log())
    time.sleep(0.3)
    assert stored_bodies(home).keys() > before.keys()

    file.parent.mkdir()
    eventually(lambda: b'"problem":null' in (home / "evidence/telemetry-cursor.json").read_bytes())
    assert file.read_text().count('"ecl.ebmp.execution_terminal"') >= 3
    gateway.stop()
    gateway.serve()
    eventually(lambda: '"ecl.ebmp.lifecycle_transition"' in file.read_text())
    eventually(lambda: before.keys() - stored_bodies(home).keys())
    envelope = json.loads(items_of(home)[-1].body)["event"]
    schemas.check_bundle({"schema_version": "ecl_evidence_bundle_v1", "envelopes": [envelope]})
    trust = read_trust_policy(instance_at(home))
    event = open_envelope(envelope, trust, purpose=EVIDENCE_EVENT).payload.event
    assert (event.operation, event.policy.id.endswith(":lock")) == ("destroy", True)
    with database(home) as db:
        _, (link,) = db.execute("SELECT link FROM entries ORDER BY position DESC LIMIT 2")
    assert event.prior_digest.value == link.hex()
