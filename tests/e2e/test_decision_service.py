"""`serve-decisions` and two desktops, set up through the real commands."""

import contextlib
import http.client
import json
import re
import socket
import time

import psutil
import pytest

from ecl_sidecar.decision.http_binding import with_approval
from ecl_sidecar.ecl.builders import continuation
from ecl_sidecar.ecl.envelope import restore_signed
from ecl_sidecar.ecl.models import to_json
from ecl_sidecar.ecl.timestamps import SECOND, timestamp
from ecl_sidecar.gateway.pending import Pending, signed_answer
from ecl_sidecar.instance import Instance
from ecl_sidecar.keystore import keys
from ecl_sidecar.paths import Layout
from harness.client import PATIENCE, code_of, eventually, text_of
from harness.decision_service import DecisionService
from harness.exchanges import digest, resign
from harness.gateway import puppet
from harness.parties import PINNED, Party, opened

RULES = """@id("not-ann") forbid (principal == Desktop::"ann", action == Action::"echo", resource)
when { context.arguments has text && context.arguments.text == "forbidden" };"""


class Team:
    def __init__(self, service, deploy, authority):
        self.service, self.authority = service, authority
        self.desktop, self.other = deploy(serve=False), deploy(serve=False)
        policy = self.desktop.home / "trust-policy.json"
        early = service.central.run("desktops", "add", "ann", policy, check=False)
        assert "keys trust" in early.stderr
        self.token, self.other_token = (
            service.join("ann", self.desktop),
            service.join("bo", self.other),
        )
        claim = service.table + puppet(more='grant = "allow"\ntools = { read = "ask" }')
        for desktop in self.desktop, self.other:
            desktop.declare(claim)
        self.client, self.other_client = self.desktop.serve().client(), self.other.serve().client()

    def approved(self, tool, **arguments):
        sent = self.client.start(tool, **arguments)
        self.desktop.run("approve", eventually(lambda: self.desktop.json("pending"))[0]["id"])
        return self.client.answer(sent)

    def post(self, body, **changes):
        """The status, and the decision's outcome or the error."""
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"authorization": f"Bearer {self.token}", "content-type": "application/json"}
        headers["content-length"] = len(body)
        headers |= {name.replace("_", "-"): value for name, value in changes.items()}
        context = self.authority.client_context()
        connection = http.client.HTTPSConnection("127.0.0.1", self.service.port, context=context)
        connection.putrequest("POST", "/decide")
        for name, value in headers.items():
            if value is not None:
                connection.putheader(name, value)
        connection.endheaders(body)
        response = connection.getresponse()
        answer = json.loads(response.read())
        connection.close()
        return response.status, answer.get("error") or opened(answer).payload.outcome

    def signer(self, role):
        instance = Instance.open(Layout.under(str(self.desktop.home)))
        return keys.signer(instance, keys.read_trust_policy(instance), role)

    def signed(self, request, signer=None, **changes):
        """As the desktop's gateway would sign it."""
        signer = signer or self.signer(keys.GATEWAY)
        members = request | changes | {"integrity_policy": signer.integrity_policies["DCMP-2"]}
        return resign(signer, restore_signed(request, []), members).envelope()


@pytest.fixture(scope="module")
def team(deploy_for_module, authority):
    central = deploy_for_module(serve=False)
    (central.home / "team.cedar").write_text(RULES)
    grants = 'grant = "allow"\ntools = { run = "ask", write = "deny" }'
    central.declare('rules = "team.cedar"\n' + puppet(more=grants))
    with DecisionService(central, authority) as service:
        team = Team(service, deploy_for_module, authority)
        yield team
    assert service.process.returncode == 0
    assert not any(each in service.log.read_text() for each in ("Traceback", team.token))


def test_the_teams_grants_and_rules_decide(team):
    assert text_of(team.client.call("echo", text="x" * 1_000_000)) == "x" * 1_000_000
    assert code_of(team.client.call("write", path="a", text="b")) == -31001
    assert code_of(team.client.call("echo", text="forbidden")) == -31001
    assert "the rule `not-ann`" in team.desktop.calls()[-1]["why"]
    assert len(team.desktop.received()) == 1
    assert text_of(team.other_client.call("echo", text="forbidden")) == "forbidden"


def test_the_service_runs_without_privilege(team, root):
    (worker,) = psutil.Process(team.service.process.pid).children()
    assert 0 not in worker.uids()


def test_either_sides_ask_is_answered_by_the_desktops_operator(team):
    assert "result" in team.approved("read", path="received")
    assert text_of(team.approved("run", code="")) == "done"
    assert re.search(r"ann \S+ run: admit, because \S+ approved it", team.service.log.read_text())


def test_an_approval_serves_one_action_once(team):
    team.approved("run", code="1")
    request, now = team.desktop.last_call()["record"]["decision_request"], time.time_ns()
    request["expires_at"] = timestamp(now + 600 * SECOND)
    asked = opened(team.signed(request, message_id="urn:test:asked", constraints={}))
    challenge = opened(Party("service").decide(asked, now, "challenge"))
    approval = signed_answer(
        team.signer(keys.APPROVAL),
        Pending("id", "", {}, asked, challenge, now),
        "approve",
        operator="urn:test:operator",
        authority=PINNED,
        shown="",
        shown_at=now,
        at=now,
        expires_at=now + 600 * SECOND,
    )
    again = to_json(
        with_approval(continuation(asked.payload, asked, challenge, approval), asked, approval)
    )
    other = {"parameters": {"code": "2"}, "parameters_digest": digest(b'{"code":"2"}')}
    assert team.post(team.signed(again, action=again["action"] | other)) == (200, "challenge")
    assert team.post(team.signed(again)) == (200, "admit")
    assert team.post(team.signed(again)) == (200, "challenge")


def test_a_bad_request_gets_the_status_of_its_cause(team):
    team.client.call("echo", text="hi")
    request = team.desktop.last_call()["record"]["decision_request"]
    now = time.time_ns()
    request |= {"issued_at": timestamp(now), "expires_at": timestamp(now + 600 * SECOND)}
    good = team.signed(request)
    assert team.post(good) == (200, "admit")
    assert team.post(good, authorization=f"Bearer {team.other_token}")[0] == 400
    for credential in (None, "Bearer wrong", f"Basic {team.token}"):
        assert team.post(b"", authorization=credential)[0] == 401
    assert team.post(b"", content_length=None)[0] == 411
    assert team.post(b"0\r\n\r\n", content_length=None, transfer_encoding="chunked")[0] == 411
    for framing in ({"content_length": "-1"}, {"transfer_encoding": "gzip"}):
        assert team.post(b"", **framing)[0] == 411
    assert team.post(b"", content_length=1 << 30)[0] == 413
    assert team.post(b"", content_type="text/plain")[0] == 400
    stranger = Party("stranger", "decision-request").signer(opened(good))
    audience = request["authority_request"] | {"audience": "urn:test:other"}
    past = {name: timestamp(now - n * SECOND) for name, n in (("issued_at", 9), ("expires_at", 8))}
    for cause, body in {
        "json-strict-syntax": b"{",
        "schema-invalid": b"[]",
        "resource-limit-exceeded": good | {"signatures": good["signatures"] * 17},
        "signature-policy-invalid": team.signed(request, stranger),
        "audience-mismatch": team.signed(request, authority_request=audience),
        "expired": team.signed(request, **past),
        "clock-regressed": team.signed(request, issued_at=timestamp(now + 500 * SECOND)),
        "request-binding-invalid": team.signed(request, extensions=[]),
    }.items():
        status, error = team.post(body)
        assert (status, error.split(".")[2]) == (400, cause)
    (binding,) = request["extensions"]
    unreviewed = binding | {"value": binding["value"] | {"server_version": "2"}}
    assert team.post(team.signed(request, extensions=[unreviewed])) == (200, "deny")


def test_a_stranger_cannot_hold_a_connection_open(team):
    plain = socket.create_connection(("127.0.0.1", team.service.port), PATIENCE)
    with team.authority.client_context().wrap_socket(plain, server_hostname="127.0.0.1") as held:
        held.sendall(b"POST /decide HTTP/1.1\r\n")
        assert held.recv(1) == b""


def test_connections_past_the_cap_wait_and_idle_ones_make_way(team):
    def connect(port):
        context = team.authority.client_context()
        return http.client.HTTPSConnection("127.0.0.1", port, context=context, timeout=PATIENCE)

    def held(port):
        (worker,) = psutil.Process(capped.process.pid).children()
        return [each for each in worker.net_connections() if each.laddr.port == port and each.raddr]

    team.client.call("echo", text="x")
    body = json.dumps(team.desktop.last_call()["bundle"]["envelopes"][0])
    headers = {"authorization": f"Bearer {team.token}", "content-type": "application/json"}
    with (
        DecisionService(team.service.central, team.authority, "--max-connections", "4") as capped,
        contextlib.ExitStack() as stack,
    ):
        for _ in range(10):  # none is closed on this side
            connection = stack.enter_context(contextlib.closing(connect(capped.port)))
            connection.request("POST", "/decide", body, headers)
            response = connection.getresponse()
            assert (response.status, bool(response.read())) == (200, True)
            assert len(held(capped.port)) <= 4
        silent = [socket.create_connection(("127.0.0.1", capped.port)) for _ in range(10)]
        ports = {stack.enter_context(each).getsockname()[1] for each in silent}

        def strangers():
            return sum(each.raddr.port in ports for each in held(capped.port))

        eventually(lambda: strangers() >= 2)
        time.sleep(0.2)
        assert (strangers(), len(held(capped.port))) == (2, 4)
    assert (capped.process.returncode, "Traceback" in capped.log.read_text()) == (0, False)


def test_a_desktop_is_enrolled_again_after_a_rotation_and_can_be_removed(team):
    team.desktop.run("keys", "rotate")
    assert code_of(team.client.call("echo", text="hi")) == -31004
    assert "ann is enrolled with version 2" in team.desktop.calls()[-1]["why"]
    assert team.service.enrol("ann", team.desktop) == ""
    assert text_of(team.client.call("echo", text="hi")) == "hi"
    team.desktop.run("verify", "--accept-current-trust-failures")
    team.service.central.run("desktops", "remove", "ann")
    assert code_of(team.client.call("echo", text="hi")) == -31004
    assert text_of(team.other_client.call("echo", text="hi")) == "hi"
