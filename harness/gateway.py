"""A deployment for tests, whose evidence is all checked when it closes."""

import json
import shutil
import sys
import tempfile
import time
from pathlib import Path

from ecl_sidecar.ecl.trust import Trust, TrustPolicy
from ecl_sidecar.ecl.verification import verify_exchange
from harness import schemas
from harness.client import Client
from harness.deployment import Deployment

PUPPET = Path(__file__).with_name("puppet.py")
PYTHON = str(Path(sys.executable).resolve())


def puppet(name="p", era="modern", more='grant = "allow"'):
    """The claim's table for a puppet. `more` is further TOML."""
    return f"[servers.{name}]\ncommand = {json.dumps([PYTHON, '-IS', str(PUPPET), era])}\n{more}\n"


class Gateway(Deployment):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.clients = []
        self.evidence_is_sound = True
        """A test that damages evidence on purpose clears this."""

    def client(self, name="p", era="modern", **options):
        self.clients.append(Client(self.connect_command(name), era, **options))
        return self.clients[-1]

    def instruct(self, name="p", **settings):
        """Writes a puppet's `puppet.json`. Its first review makes its home."""
        (self.home / "servers" / name / "puppet.json").write_text(json.dumps(settings))

    def received(self, name="p", method="tools/call"):
        """What a puppet has been sent."""
        lines = (self.home / "servers" / name / "received").read_bytes().split(b"\n")[:-1]
        return [each for each in map(json.loads, lines) if method in (None, each.get("method"))]

    def calls(self):
        return [row for row in self.json("log", "-n", "0") if row["kind"] == "call"]

    def last_call(self):
        """Its `summary`, `record` and `bundle`."""
        return self.json("show", self.calls()[-1]["id"])

    def check_evidence(self):
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        self.run("export", folder)
        policy = (folder / "trust-policy.json").read_bytes()
        schemas.check_trust_policy(json.loads(policy))
        trust = TrustPolicy.load(policy)
        earlier = [
            TrustPolicy.load(path.read_bytes()) for path in folder.glob("earlier-policies/*")
        ]
        for path in folder.glob("*records/*.json"):
            record, bundle = path.read_bytes(), (folder / "bundles" / path.name).read_bytes()
            schemas.check_bundle(json.loads(bundle))
            if path.parent.name == "records":
                schemas.check_record(json.loads(record))
            at = time.time_ns()
            report = verify_exchange(
                record, bundle, Trust(trust, earlier, at, accept_failures=True)
            )
            assert report.passed, (report.primary, record[:6000])
        shutil.rmtree(folder)

    def close(self):
        try:
            for client in self.clients:
                client.close()
            if self.evidence_is_sound and (self.home / "evidence" / "archive.sqlite").exists():
                self.check_evidence()
            self.stop()
            assert "Traceback" not in self.service_log(), self.service_log()
        finally:
            super().close()
