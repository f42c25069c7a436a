"""Other parties that sign, and a TLS service on loopback that answers as a test tells it to."""

import base64
import contextlib
import http.server
import json
import threading

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from ecl_sidecar.ecl.builders import decision_response, event_record, workflow_after
from ecl_sidecar.ecl.envelope import restore_signed
from ecl_sidecar.ecl.models import to_json
from ecl_sidecar.ecl.models.common import PolicyReference, Principal, Reason
from ecl_sidecar.ecl.models.ebmp import AnyBody
from ecl_sidecar.ecl.models.extensions import DecisionBasis
from ecl_sidecar.ecl.signing import ED25519, Signer
from ecl_sidecar.ecl.timestamps import SECOND, timestamp
from ecl_sidecar.keystore import keys
from harness.client import PATIENCE
from harness.exchanges import digest, members_of, resign, typed

PINNED = {"uri": "urn:test:pinned", "digest": digest(b"pinned")}
POLICY = {"id": "urn:test:policy", "version": "1", "digest": PINNED["digest"], "epoch": 1}
REASON = {"code": "ecl.reason.native-policy-disposition.v1"}
ENTITLEMENT = {
    "input": "urn:test:entitlement",
    "class": "verifiable",
    "required": True,
    "source": "urn:test:directory",
    "status": "available",
    "reference": PINNED,
    "effect": "supports",
}


def opened(envelope):
    return restore_signed(json.loads(base64.b64decode(envelope["payload"])), envelope["signatures"])


class Party:
    """It signs under the trust policy that the request names."""

    def __init__(self, name, *purposes):
        self.id, self.key = f"urn:test:{name}", Ed25519PrivateKey.generate()
        self.principal = {"id": self.id, "type": "ecl.principal.service.v1"}
        self.entry = {
            "key_id": f"{self.id}:key",
            "suite_id": ED25519,
            "public_key": base64.b64encode(self.key.public_key().public_bytes_raw()).decode(),
            "principal": self.id,
            "purposes": [f"ecl.purpose.{each}.v1" for each in purposes],
            "valid_from": "2020-01-01T00:00:00Z",
        }

    def signer(self, request):
        named = request.payload.integrity_policy
        policy = named.trust_policy, named.revocation_policy
        return Signer(self.key, self.entry["key_id"], typed(self.principal, Principal), *policy)

    def decide(self, request, at, outcome="admit", obligations=(), more=(), edit=None):
        effect = {"effect": "supports" if outcome == "admit" else "restricts"}
        signer = self.signer(request)
        response = decision_response(
            signer,
            request,
            outcome,
            policy=typed(POLICY, PolicyReference),
            reasons=[Reason(REASON["code"], "the service's own words")],
            obligations=[],
            basis=typed({"register": PINNED, "inputs": [ENTITLEMENT | effect]}, DecisionBasis),
            at=at,
            lifetime_seconds=60,
        )
        members = to_json(response) | {"obligations": list(obligations)}
        members["extensions"] += more
        if edit:
            edit(members)
        return resign(signer, signer.sign(response), members).envelope()

    def witness(self, question, at, **changes):
        event = {
            "kind": "verification",
            "verifier": self.principal,
            "subject": {"uri": question["obligation"]["value"]},
            "decision": "pass",
            "rules": ["ecl.rule.mcp-result-bound.v1"],
            "findings": [],
            "registry_snapshot": PINNED,
            "evidence_boundary": "A test says so.",
        }
        return self._event(question, "verification", event, at, **changes)

    def approve(self, question, at, seconds=300, **changes):
        approver = question["obligation"]["value"]["approver"]
        event = {
            "kind": "intervention",
            "intervention_id": "urn:test:intervention",
            "actor": {"id": approver, "type": "ecl.principal.human.v1"},
            "operation": "approve",
            "target_id": opened(question["request"]).id,
            "authority": PINNED,
            "issued_at": timestamp(at),
            "expires_at": timestamp(at + seconds * SECOND),
            "reason": REASON,
        }
        return self._event(question, "human_intervention", event, at, **changes)

    def _event(self, question, kind, event, at, object_id=None, workflow=None, **changes):
        request = opened(question["request"])
        name = object_id or f"{self.id}:{digest(json.dumps(question).encode())['value']}"
        signer, context = self.signer(request), workflow_after(request)
        signed = event_record(signer, name, context, kind, typed(event, AnyBody), at, [])
        members = members_of(signed)
        members["workflow"] |= workflow or {}
        members["event"] |= changes
        return resign(signer, signed, members).envelope()


def trusting(*parties):
    """For `Rig(prepare=…)`."""

    def prepare(instance):
        held = keys.read_trust_policy(instance).document.keys
        keys.write_trust_policy(instance, 2, held + [each.entry for each in parties], [])

    return prepare


class Service:
    """`answers[path]` gets the body's JSON. It returns JSON, (status, headers, bytes) or None."""

    def __init__(self, context):
        self.answers, self.seen, self.stalling = {}, [], threading.Event()
        service = self

        class Handler(http.server.BaseHTTPRequestHandler):
            protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["content-length"])))
                service.seen.append((self.path, self.headers, body))
                answer = service.answers[self.path](body)
                self.close_connection = not isinstance(answer, dict)
                if answer is None:
                    return
                if not isinstance(answer, tuple):
                    answer = 200, {}, json.dumps(answer).encode()
                self.send_response(answer[0])
                closing = {"connection": "close"} if self.close_connection else {}
                for header in (answer[1] | closing | {"content-length": len(answer[2])}).items():
                    self.send_header(*header)
                self.end_headers()
                with contextlib.suppress(OSError):
                    self.wfile.write(answer[2])

            def log_message(self, *_):
                pass

        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        self._server.handle_error = lambda *_: None
        self.url = f"https://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def stall(self, _):
        self.stalling.wait(PATIENCE)

    def paths(self):
        return [path for path, _, _ in self.seen]

    def close(self):
        self.stalling.set()
        self._server.shutdown()
        self._server.server_close()
