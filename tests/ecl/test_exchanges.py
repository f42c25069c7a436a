"""A record verified together with its bundle, in the published format and in the own one."""

import pytest

from ecl_sidecar.ecl.canonical import parse
from ecl_sidecar.ecl.trust import Trust
from ecl_sidecar.ecl.verification import verify_exchange
from harness.exchanges import (
    APPROVAL,
    DELETE,
    LATER,
    OTHER_DIGEST,
    OWN,
    RESULT,
    TRUST,
    Exchange,
    error,
    plain,
    primary,
    time,
)

MISMATCH, SCHEMA = error("digest-mismatch"), error("schema-invalid")
ENDINGS = "answered unanswered cancelled deny hold challenge unavailable unmapped".split()  # noqa: SIM905
METHODS = ["resources/read", "prompts/get", "completion/complete", "tasks/get", "tasks/cancel"]
RELABELLED = {"schema_version": OWN}
HALF = parse(b"0.5")
SUCCESS = {"jsonrpc": "2.0", "id": 7, "result": RESULT}


@pytest.fixture(scope="module")
def large_exchange():
    return Exchange(answer={"result": {"share": HALF, "text": "x" * (2**20 + 64)}})


def assert_verified_in_own_format(report):
    assert (report.verdict, report.primary) == ("verified", None)
    assert {"envelope-signatures", "record-matches-bundle"} <= set(report.established)
    assert "record-rules" in report.unchecked
    assert "record-rules" not in report.established


@pytest.mark.parametrize(
    "options",
    [{"ending": ending} for ending in ENDINGS] + [{"continued": True}, {"obligations": [APPROVAL]}],
    ids=str,
)
def test_every_ending_verifies_in_both_formats(options):
    report = Exchange(**options).verify()
    assert (report.verdict, report.primary) == ("verified", None)
    assert {"record-rules", "record-matches-bundle"} <= set(report.established)
    assert_verified_in_own_format(Exchange(**options, method="resources/read").verify())


@pytest.mark.parametrize("method", METHODS)
def test_another_method(method):
    report = Exchange(method=method, params={"uri": "file:///a"}).verify()
    assert_verified_in_own_format(report)
    assert not any("unknown" in note for note in report.notes)


def test_a_bundle_alone_is_held_to_the_binding_of_another_method():
    def finding(step, changes):
        return primary(Exchange(method="resources/read", changes={step: changes}).verify_bundle())

    assert finding("request", {"extensions.0.critical": False}) is None  # as in older evidence
    assert finding("terminal", {"extensions.0.value.tool": "x"}) == error(
        "decision-binding-invalid"
    )
    assert "extension-value-valid" in finding("terminal", {"extensions.0.value.tool": 1})


def test_encoded_content_over_the_published_limit(large_exchange):
    exchange = large_exchange
    assert primary(exchange.verify()) == SCHEMA
    assert_verified_in_own_format(exchange.verify(RELABELLED))
    assert primary(exchange.verify(RELABELLED | {"returned": SUCCESS})) == MISMATCH


@pytest.mark.parametrize(("ending", "method"), [("unreadable", "tools/call"), ("unmapped", "")])
def test_a_refused_call_that_is_unreadable_or_not_json_rpc(ending, method):
    exchange = Exchange(ending, method=method)
    assert_verified_in_own_format(exchange.verify())
    for changes in (
        {"call": {"text_digest": OTHER_DIGEST}},
        {"call": Exchange().call},
        {"call.id": 8},
        {"returned": SUCCESS},
        {"returned.error.code": -31001, "returned.error.data.ecl.code": "denied"},
    ):
        assert exchange.verify(changes).verdict == "invalid"


@pytest.mark.parametrize("label", [{}, RELABELLED])
@pytest.mark.parametrize("changes", [{"call.method": "prompts/get"}, {"call.method": ""}])
def test_a_call_refused_before_any_decision_cannot_be_edited(label, changes):
    assert Exchange("unmapped").verify(label | changes).verdict == "invalid"


def test_a_call_that_no_signature_covers_is_noted_and_cannot_take_the_own_format():
    exchange = Exchange("unbound")
    report = exchange.verify()
    assert report.passed and any("no signature covers" in note for note in report.notes)
    assert primary(exchange.verify(RELABELLED | {"call.method": "prompts/get"})) == MISMATCH


def test_a_request_over_the_published_envelope_limit_is_read_and_noted():
    params = {"name": "write_note", "arguments": {"text": "x" * (16 * 2**20 - 4096)}}
    report = Exchange("unavailable", params=params).verify()
    assert report.passed
    assert any("larger than the published envelope" in note for note in report.notes)


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_record_that_the_published_format_fits_cannot_take_the_own_one(ending):
    assert primary(Exchange(ending).verify(RELABELLED)) == SCHEMA


EDITS = [
    {"call.params.arguments.text": "other", "forwarded.request.params.arguments.text": "other"},
    {"call.method": "prompts/get", "forwarded.request.method": "prompts/get"},
    {"call.id": 8, "forwarded.request.id": 8},
    {"call.jsonrpc": "1.0", "forwarded.request.jsonrpc": "1.0"},
    {"forwarded.request.params.arguments.count": True},
    {"forwarded.forwarded_at": time(29)},
    {"forwarded.forward_completed_at": time(41)},
    {"forwarded": DELETE},
    {"server_response": SUCCESS | {"result": {}}, "returned": SUCCESS | {"result": {}}},
    {"server_response": DELETE},
    {"server.version": "2.0"},
    {"tool_definition.description": "Added later."},
    {"mapping.tool": "other"},
    {"mapping.operation": "notes.read"},
    {"decision_request.constraints": {"added": 1}},
    {"decision_request": DELETE},
    {"decision": {"status": "unavailable"}},
    {"prepared": DELETE},
    {"released": DELETE},
    {"terminal": DELETE},
    {"terminal.observed_at": time(51)},
]


@pytest.mark.parametrize("changes", [*EDITS, {"returned.result.content": []}], ids=str)
@pytest.mark.parametrize("method", ["tools/call", "resources/read"])
def test_an_edit_is_found_in_either_format(method, changes):
    report = Exchange(method=method).verify(changes)
    assert (report.verdict, report.established) == ("invalid", ())


@pytest.mark.parametrize(
    "changes", [*EDITS, {"prior_uses": 1}, {"mapping.target_uri": "urn:test:other"}], ids=str
)
def test_content_that_needs_the_own_format_excuses_no_edit(changes, large_exchange):
    assert large_exchange.verify(RELABELLED | changes).verdict == "invalid"


@pytest.mark.parametrize("ending", ["answered", "deny", "unavailable", "unmapped"])
def test_a_readable_call_cannot_be_hidden_behind_a_digest(ending):
    exchange = Exchange(ending)
    binding = plain(exchange.attempt.request.payload.extensions[0].value)
    hidden = {"text_digest": binding.get("text_digest", binding["params_digest"])}
    changes = {"call": hidden} | ({"forwarded.request": hidden} if ending == "answered" else {})
    assert primary(exchange.verify(RELABELLED | changes)) == MISMATCH


@pytest.mark.parametrize("ending", ["deny", "unanswered"])
@pytest.mark.parametrize(
    "changes",
    [
        {"returned": SUCCESS},
        {"returned": SUCCESS, "server_response": SUCCESS},
        {"returned.id": 8},
        {"returned.error.code": -31008, "returned.error.data.ecl.code": "unreviewed-change"},
        {"returned.jsonrpc": "1.0"},
        {"returned.error.code": lambda code: -31001 if code == -31009 else -31009},
    ],
)
def test_an_error_in_the_own_format_cannot_be_passed_off(ending, changes):
    assert primary(Exchange(ending, method="tasks/get").verify(changes)) == MISMATCH


def test_a_terminal_event_for_another_call_is_found_in_the_own_format():
    changes = {"terminal": {"extensions.0.value.params_digest": OTHER_DIGEST}}
    report = Exchange(method="tasks/get", changes=changes).verify()
    assert primary(report) == error("decision-binding-invalid")


@pytest.mark.parametrize("method", ["tools/call", "resources/read"])
def test_the_bundle_is_verified_in_full_and_must_be_the_record_s(method):
    exchange = Exchange(method=method)
    forged = exchange.bundle({"envelopes.2.signatures": exchange.signed[3].signatures})
    for bundle, expected in [
        (forged, error("signature-policy-invalid")),
        (Exchange("deny", method=method).bundle(), MISMATCH),
    ]:
        assert (
            primary(verify_exchange(exchange.record(), bundle, Trust(TRUST, [], LATER))) == expected
        )
