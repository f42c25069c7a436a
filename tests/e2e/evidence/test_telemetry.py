"""The evidence as OpenTelemetry logs, to a collector on loopback and to a file."""

import base64
import gzip
import json
import os
import secrets
import shutil

import pytest
from google.protobuf.json_format import MessageToDict, Parse
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as service
from opentelemetry.proto.logs.v1.logs_pb2 import LogsData

from ecl_sidecar.claim.parser import parse_claim
from ecl_sidecar.ecl.timestamps import instant
from ecl_sidecar.errors import Problem
from harness.auditor import run, verify
from harness.client import eventually
from harness.gateway import puppet
from harness.scripted_https import Scripted

SERVERS = puppet(more='grant = "allow"\ntools.write = "deny"')
HEAD = "ecl_sidecar.chain.head"


class Collector(Scripted):
    """It takes OTLP over HTTPS while `status` is 200."""

    def __init__(self, authority):
        super().__init__(authority.server_context(), self.take)
        self.status, self.rejects, self.taken = 200, 0, []
        self.table = f'[telemetry]\nurl = "{self.origin}"\nca_file = "{authority.ca_file}"\n'

    def take(self, request):
        if self.status != 200 or request.path != "/v1/logs":
            return request.answer(self.status)
        assert request.headers["content-type"] == "application/x-protobuf"
        self.taken.append(
            service.ExportLogsServiceRequest.FromString(gzip.decompress(request.body))
        )
        partial = {"rejected_log_records": self.rejects} if self.rejects else None
        answer = service.ExportLogsServiceResponse(partial_success=partial)
        return request.answer(200, answer.SerializeToString())


@pytest.fixture
def collector(authority):
    with Collector(authority) as running:
        yield running


def records_in(messages):
    """Each record, with its attributes by key."""
    return [
        (record, {each.key: MessageToDict(each.value) for each in record.attributes})
        for message in list(messages)
        for logs in message.resource_logs
        for scope in logs.scope_logs
        for record in scope.log_records
    ]


def ids_in(messages):
    found = (said.get("ecl.object.id") for _, said in records_in(messages))
    return [each["stringValue"] for each in found if each]


def lines_of(path):
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [Parse(line, LogsData()) for line in lines if line.endswith("]}]}]}")]


def signed_objects(gateway):
    shown = (run("show", row["id"], "--json", home=gateway.home).json for row in gateway.calls())
    payloads = [
        json.loads(base64.b64decode(envelope["payload"]))
        for each in shown
        for envelope in each["bundle"]["envelopes"]
    ]
    return {each.get("message_id") or each["object_id"]: each for each in payloads}


def test_a_collector_gets_each_signed_object_once_and_no_content(deploy, collector):
    token, private = secrets.token_hex(20), secrets.token_hex(20)
    headers = 'headers = { Authorization = "Bearer ${TOKEN}" }\n'
    gateway = deploy(SERVERS + collector.table + headers, serve=False)
    gateway.run("secret", "set", "_telemetry", "TOKEN", stdin=token)
    client = gateway.serve().client()
    client.call("echo", text=private)
    client.call("write", path=private, text=private)
    client.call("run", code="os._exit(1)")
    objects = signed_objects(gateway)
    eventually(lambda: {*ids_in(collector.taken)} == objects.keys())
    assert len(ids_in(collector.taken)) == len(objects)
    assert {headers["authorization"] for _, _, headers, _ in collector.seen} == {f"Bearer {token}"}

    severities = {}
    for record, said in records_in(collector.taken):
        if record.event_name == HEAD:
            continue
        signed = objects[said["ecl.object.id"]["stringValue"]]
        kind = signed.get("message_type") or signed["event_type"]
        assert record.event_name == f"ecl.{signed['protocol'][:4].lower()}.{kind}"
        assert record.time_unix_nano == instant(signed.get("issued_at") or signed["observed_at"])
        assert record.observed_time_unix_nano >= record.time_unix_nano
        assert said["ecl.workflow.sequence"] == {"intValue": str(signed["workflow"]["sequence"])}
        assert not record.HasField("body")
        assert not {"ecl.actor.id", "ecl.action.target", "ecl.object.digest"} & said.keys()
        if result := said.get("ecl.decision.outcome") or said.get("ecl.event.state"):
            severities[result["stringValue"]] = record.severity_number, record.severity_text
    assert severities["admit"] == severities["succeeded"] == (9, "INFO")
    assert severities["deny"] == severities["denied"] == (13, "WARN")
    assert severities["unknown"] == (17, "ERROR")
    sent = "".join(map(str, collector.taken))
    digests = [e["action"]["parameters_digest"]["value"] for e in objects.values() if "action" in e]
    assert not any(text in sent for text in (private, token, *digests))
    assert token not in (gateway.home / "claim.lock").read_text() + gateway.service_log()


def test_nothing_is_lost_or_repeated_across_an_outage_and_a_restart(deploy, collector):
    gateway = deploy(SERVERS + collector.table, separate=False)
    client = gateway.client()
    client.call("echo", text="first")
    objects = signed_objects(gateway)
    eventually(lambda: {*ids_in(collector.taken)} == objects.keys())
    collector.status = 503
    for _ in range(120):  # more than one batch
        assert "result" in client.call("echo", text="meanwhile")
    eventually(
        lambda: "HTTP 503" in str(run("status", "--json", home=gateway.home).json["attention"])
    )
    gateway.stop()
    collector.status = 200
    gateway.serve()
    eventually(lambda: len(ids_in(collector.taken)) >= 121 * len(objects))
    assert len(ids_in(collector.taken)) == len({*ids_in(collector.taken)}) == 121 * len(objects)

    collector.rejects = 2
    gateway.client().call("echo", text="unwanted")
    eventually(lambda: "rejected 2 records" in run("status", home=gateway.home).out)
    assert run("status", "--json", home=gateway.home).json["telemetry_problem"] is None


def test_a_file_gets_json_lines_with_the_declared_identifiers(deploy, open_folder):
    gateway, file = deploy(SERVERS), open_folder / "evidence.jsonl"
    gateway.client().call("echo", text="before it was set up")
    table = f'[telemetry]\nfile = "{file}"\ndeclare = {{ "ecl.action.target" = "internal" }}\n'
    if gateway.separate:
        (gateway.home / "claim.toml").write_text(SERVERS + table)
        assert "cannot write" in gateway.run("review", "--yes", check=False).stderr
        os.chown(open_folder, (gateway.home / "evidence").stat().st_uid, -1)
    gateway.declare(SERVERS + table)
    objects = signed_objects(gateway)
    eventually(lambda: {*ids_in(lines_of(file))} == objects.keys())
    first = json.loads(file.read_text().split("\n")[0])["resourceLogs"][0]["scopeLogs"][0]
    request = first["logRecords"][0]
    assert (type(request["timeUnixNano"]), request["severityNumber"]) == (str, 9)
    said = {each["key"]: each["value"] for each in request["attributes"]}
    assert said["ecl.action.target"] == {"stringValue": "urn:ecl-sidecar:server:p:tool:echo"}
    assert "ecl.actor.id" not in said

    with file.open("a") as torn:
        torn.write('{"resourceLogs":[{"reso')
    gateway.client().call("echo", text="after a torn line")
    objects = signed_objects(gateway)
    eventually(lambda: {*ids_in(lines_of(file))} == objects.keys())


def test_the_collected_heads_expose_a_rollback_that_the_gateway_went_on_from(deploy, tmp_path):
    file = tmp_path / "evidence.jsonl"
    gateway = deploy(SERVERS + f'[telemetry]\nfile = "{file}"', separate=False)
    home = gateway.home

    def call_and_stop():
        gateway.client().call("echo", text="x")
        objects = signed_objects(gateway)
        eventually(lambda: {*ids_in(lines_of(file))} >= objects.keys())
        gateway.stop()

    call_and_stop()
    backup = shutil.copytree(home, tmp_path / "backup", ignore=shutil.ignore_patterns("*.sock"))
    gateway.serve()
    call_and_stop()
    found = verify("--heads", file, home=home)
    assert (found.status, found.json["chain"]["kept_head"]) == (0, found.json["chain"]["head"])

    head = json.dumps(found.json["chain"]["signed_head"])
    (values := tmp_path / "values").write_text(f"\ufeff{head}\r\n")
    run("export", tmp_path / "export", home=home)
    assert verify(tmp_path / "export", "--heads", values).status == 0
    values.write_text(head.replace('"length": ', '"length": 1'))
    assert verify("--heads", values, home=home).findings == ["head-invalid"]
    values.write_text(head[:-1])
    assert "Line 1" in verify("--heads", values, home=home).err
    values.write_text(head.replace("urn:ecl-sidecar:", "urn:ecl-sidecar:another"))
    assert "holds no head" in verify("--heads", values, home=home).err

    shutil.rmtree(home)
    shutil.copytree(backup, home)
    for _ in range(2):
        gateway.serve()
        call_and_stop()
    assert verify(home=home).status == 0
    assert verify("--heads", file, home=home).findings == ["kept-head-absent"]


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ("", "needs one destination"),
        ('url = "https://a.example"\nfile = "/a"', "needs one destination"),
        ('url = "http://127.0.0.1:4318"', "must start with https://"),
        ('file = "/a"\nheaders = { A = "b" }', "only a `url` uses"),
        ('file = "/a"\ndeclare = { "ecl.actor" = "x" }', "Did you mean `ecl.actor.id`"),
        (
            'url = "https://a.example"\nheaders.Authorization = "Bearer 9fK2xQ7pLm4Zt8Rw1Vb6"',
            "seems to hold a credential",
        ),
    ],
)
def test_a_mistake_in_the_settings_is_named(settings, said):
    with pytest.raises(Problem) as refused:
        parse_claim(f"[telemetry]\n{settings}", "claim.toml")
    assert said in str(refused.value)
