"""A decision service over real TLS that misbehaves (DCMP2-HTTP-1, MG1-007, MG1-011)."""

import contextlib
import json

import pytest

from ecl_sidecar.clock import Clock
from ecl_sidecar.ecl.timestamps import SECOND
from harness.client import code_of, text_of
from harness.exchanges import members_of
from harness.parties import ENTITLEMENT, Party, Service, opened, trusting
from harness.rig import CLAIM, Rig
from harness.tls import Authority

DECIDER, OTHER = Party("decider", "decision-response"), Party("other", "decision-response")
TWICE = [
    {
        "id": "urn:test:o",
        "type": "ecl.obligation.x.v1",
        "value": n,
        "satisfaction": "before_release",
    }
    for n in (1, 2)
]


def table(url, authority, seconds=60):
    return (
        f'[decision]\nurl = "{url}/decide"\nca_file = "{authority.ca_file}"\n'
        f'principal = "{DECIDER.id}"\ntimeout_seconds = {seconds}\n'
    )


@pytest.fixture
def rig(service, authority):
    with Rig(CLAIM + table(service.url, authority), prepare=trusting(DECIDER, OTHER)) as rig:
        service.answers["/decide"] = lambda asked: DECIDER.decide(opened(asked), rig.clock.wall())
        yield rig


def refused(rig, code, words):
    sent = len(rig.server.received)
    assert code_of(rig.call()) == code
    last = rig.last()
    assert words in last.summary["why"]
    assert last.record["decision"]["status"] == {-31004: "unavailable", -31005: "invalid"}[code]
    assert len(last.history.bundle()["envelopes"]) == 2  # the request and its end (DHB1-008)
    assert len(rig.server.received) == sent


def test_one_post_with_the_credential_gets_the_decision(rig, service):
    assert text_of(rig.call(text="hi")) == "hi"
    ((_, headers, body),) = service.seen
    assert headers["authorization"] == "Bearer token-of-the-rig"
    assert (headers["content-type"], headers["transfer-encoding"]) == ("application/json", None)
    record = rig.last().record
    assert members_of(opened(body)) == record["decision_request"]
    assert record["decision"]["response"]["issuer"]["id"] == DECIDER.id


@pytest.mark.parametrize(
    ("outcome", "code"), [("deny", -31001), ("hold", -31002), ("challenge", -31003)]
)
def test_a_refusal_reaches_the_agent_without_the_services_words(rig, service, outcome, code):
    service.answers["/decide"] = lambda r: DECIDER.decide(opened(r), rig.clock.wall(), outcome)
    response = rig.call()
    assert (code_of(response), rig.server.received, rig.ask("pending", [])) == (code, [], [])
    assert "own words" not in json.dumps(response) and "own words" in rig.last().summary["why"]


def test_a_service_that_fails_or_redirects_is_asked_once(rig, service):
    admit = service.answers["/moved"] = service.answers["/decide"]
    for status in (201, 302, 307, 308, 401, 500, 503):
        headers = {"location": f"{service.url}/moved", "retry-after": "0"}
        service.answers["/decide"] = lambda asked, head=(status, headers): (
            *head,
            json.dumps(admit(asked)).encode(),
        )
        refused(rig, -31004, f"HTTP {status}")
    service.answers["/decide"] = lambda asked: None
    refused(rig, -31004, "before it had answered")
    assert service.paths() == ["/decide"] * 8


def test_a_service_that_is_slow_or_down_causes_no_forward(rig, service, authority):
    rig.review(CLAIM + table(service.url, authority, seconds=1))
    service.answers["/decide"] = service.stall
    refused(rig, -31004, "no answer in 1 s")
    service.close()
    refused(rig, -31004, "could not be reached")


def test_a_certificate_that_is_not_trusted_gets_no_request(rig, authority, tmp_path):
    for context in (
        Authority(tmp_path).server_context(),
        authority.server_context("other.test"),
        authority.server_context(days=-1),
    ):
        with contextlib.closing(Service(context)) as impostor:
            rig.review(CLAIM + table(impostor.url, authority))
            refused(rig, -31004, "not trusted")
            assert impostor.seen == []


def test_a_replayed_admit_causes_no_forward(rig, service):
    given, admit = [], service.answers["/decide"]
    service.answers["/decide"] = lambda asked: given.append(admit(asked)) or given[0]
    assert text_of(rig.call(text="hi")) == "hi"
    refused(rig, -31005, "another action")


def test_an_answer_that_is_oversized_wrongly_signed_or_malformed_causes_no_forward(rig, service):
    def admit(asked, party=DECIDER, ahead=0, **options):
        return party.decide(opened(asked), rig.clock.wall() + ahead, **options)

    def on_judgment(response):
        response["extensions"][0]["value"]["inputs"] = [ENTITLEMENT | {"class": "judgment"}]

    def padded(asked):
        return 200, {}, json.dumps(admit(asked)).encode() + b" " * 262_144

    def crowded(asked):
        envelope = admit(asked)
        return envelope | {"signatures": envelope["signatures"] * 17}

    def renamed(response):
        response["message_id"] = response["request_id"] + ":terminal"

    for words, answer in {
        "more than 262144 bytes": padded,
        "deeper than 32": lambda asked: admit(asked) | {"x": json.loads("[" * 40 + "]" * 40)},
        "10,000 values": lambda asked: admit(asked) | {"x": [0] * 10_000},
        "payload cannot be read": lambda asked: admit(
            asked, obligations=[TWICE[0] | {"value": [0] * 10_000}]
        ),
        "over 16 signatures": crowded,
        "not one JSON value": lambda asked: (200, {}, b"<html>"),
        "does not verify": lambda asked: admit(asked, Party("decider", "decision-response")),
        "is not from": lambda asked: admit(asked, OTHER),
        "not signed as": lambda asked: asked,
        "before the request": lambda asked: admit(asked, ahead=-1000),
        "clock is ahead": lambda asked: admit(asked, ahead=10 * SECOND),
        "no decision basis": lambda asked: admit(asked, edit=lambda r: r["extensions"].clear()),
        "not verifiable": lambda asked: admit(asked, edit=on_judgment),
        "obligation twice": lambda asked: admit(asked, obligations=TWICE),
        "gateway's own": lambda asked: admit(asked, edit=renamed),
    }.items():
        service.answers["/decide"] = answer
        refused(rig, -31005, words)


def test_a_service_whose_clock_is_a_little_ahead_is_waited_for(rig, service):
    clock = rig.clock
    clock.wall, clock.monotonic = Clock().wall, Clock().monotonic
    service.answers["/decide"] = lambda r: DECIDER.decide(opened(r), clock.wall() + SECOND // 4)
    rig.review(rig.instance.claim_file.read_text() + "[limits]\nrelease_guard_ms = 20000\n")
    assert text_of(rig.call(text="hi")) == "hi"


def test_the_local_claim_holds_whatever_the_service_would_say(rig, service, authority):
    remote = table(service.url, authority) + "[limits]\napproval_wait_seconds = 0\n"
    bounded = CLAIM.replace('asks = "ask"', 'asks = { grant = "ask", one_of = { n = [2] } }')
    rig.review(bounded + remote)
    assert [code_of(rig.call("asks", n=n)) for n in (1, 2)] == [-31001, -31003]
    assert code_of(rig.call("denied")) == -31001
    rig.ask("halt", "")
    assert code_of(rig.call()) == -31001
    rig.ask("resume")
    rig.review(CLAIM + remote + "calls_per_connection = 1\n")
    assert code_of(rig.call()) == -31001
    assert (service.seen, rig.server.received) == ([], [])


def test_an_approved_call_still_needs_the_services_admit(rig, service):
    assert text_of(rig.call_and_approve(text="hi")) == "hi"
    service.answers["/decide"] = lambda r: DECIDER.decide(opened(r), rig.clock.wall(), "deny")
    assert code_of(rig.call_and_approve(text="hi")) == -31001
    assert (len(service.seen), len(rig.server.received)) == (2, 1)


def test_a_halt_while_the_service_decides_stops_the_call(rig, service):
    admit = service.answers["/decide"]
    service.answers["/decide"] = lambda asked: rig.ask("halt", "") or admit(asked)
    assert (code_of(rig.call()), rig.server.received) == (-31006, [])


def test_the_request_is_durable_before_it_leaves(rig, service):
    images, admit = [], service.answers["/decide"]
    service.answers["/decide"] = lambda asked: images.append(rig.disk.image()) or admit(asked)
    rig.call()
    rig.restart(images[0])
    last = rig.last()
    assert last.record["decision_request"] == members_of(opened(service.seen[0][2]))
    assert last.terminal["state"] == "denied"

    rig.disk.fail("flush", "decision_request")
    assert (code_of(rig.call()), len(service.seen)) == (-31011, 1)
