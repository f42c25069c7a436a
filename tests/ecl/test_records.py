"""Each record rule, broken in ways that no shared vector breaks it."""

import pytest

from ecl_sidecar.ecl.canonical import canonical, content, parse
from ecl_sidecar.ecl.record import check_record
from harness.exchanges import (
    APPROVAL,
    DELETE,
    OTHER_DIGEST,
    OWN,
    RESULT,
    Exchange,
    b64,
    error,
    extension,
    primary,
    rule,
    time,
)

SCHEMA, BASIS = error("schema-invalid"), rule("decision-basis-one-way")
FAILURE, REVIEWED = rule("mcp-decision-failure-not-forwarded"), rule("mcp-tool-mapped-and-reviewed")
REQUEST, ADMIT = rule("mcp-request-from-call"), rule("mcp-forward-requires-admit")
DISCHARGED, REFUSAL = rule("mcp-obligations-discharged"), rule("mcp-refusal-defined")
BOUND = rule("mcp-result-bound")
TABLE_ERROR = {"error": {"code": -31001, "message": "The server's own."}}
RECOVERED = {"returned": DELETE, "returned_at": DELETE}


def finding(exchange, changes=None):
    return primary(check_record(exchange.record(changes)))


def recovery(classification):
    return {"recovery": {"recovered_at": time(900), "classification": classification}}


@pytest.mark.parametrize(
    ("ending", "changes", "expected"),
    [
        ("answered", {"schema_version": OWN}, SCHEMA),
        ("answered", {"surplus": 1}, SCHEMA),
        ("answered", {"returned": DELETE}, SCHEMA),
        ("answered", {"call.id": True}, SCHEMA),
        ("answered", {"call": lambda call: {"rfc8785": b64(canonical(call))}}, SCHEMA),
        ("answered", {"call": {"rfc8785": "not base64"}}, SCHEMA),
        ("answered", {"tool_definition.name": DELETE}, SCHEMA),
        ("answered", {"returned.result": DELETE}, SCHEMA),
        ("answered", {"released.event.release_guard_ms": DELETE}, SCHEMA),
        ("answered", {"decision.status": "invalid"}, FAILURE),
        ("answered", {"server.version": "1.1"}, REVIEWED),
        ("answered", {"tool_definition": DELETE}, REVIEWED),
        ("answered", {"mapping.tool": "other"}, REVIEWED),
        ("answered", {"mapping.target_uri": "urn:test:other"}, REQUEST),
        ("answered", {"mapping.mapping_id": "urn:test:other"}, REQUEST),
        ("answered", {"call.extra": 1, "forwarded.request.extra": 1}, REQUEST),
        ("answered", {"call.params.arguments.count": True}, REQUEST),
        ("answered", {"forwarded.request.params.arguments.count": True}, ADMIT),
        ("answered", {"forwarded.request.id": "7"}, ADMIT),
        ("answered", {"forwarded.request.params.task": {}}, ADMIT),
        ("answered", {"forwarded.forwarded_at": time(20)}, ADMIT),
        ("answered", {"prior_uses": 1}, ADMIT),
        ("answered", {"release_guard_milliseconds": 100}, ADMIT),
        ("answered", {"returned.result.content": []}, BOUND),
        ("answered", {"server_response.result.content": []}, BOUND),
        ("answered", {"forwarded.forward_completed_at": DELETE}, BOUND),
        ("answered", {"terminal": DELETE}, BOUND),
        ("answered", {"terminal.event.state": "failed"}, BOUND),
        ("answered", {"terminal.event.authority.digest": OTHER_DIGEST}, BOUND),
        ("answered", RECOVERED | recovery("outcome-unknown"), BOUND),
        ("answered", RECOVERED | recovery("outcome-recorded"), None),
        ("unanswered", {"returned": {"jsonrpc": "2.0", "id": 7, "result": RESULT}}, BOUND),
        ("deny", {"returned": {"jsonrpc": "2.0", "id": 7, "result": RESULT}}, REFUSAL),
        ("deny", {"returned.error.data": DELETE}, REFUSAL),
        ("deny", {"returned.error.data.ecl.request_id": "urn:test:other"}, REFUSAL),
        ("deny", {"server_response": {"jsonrpc": "2.0", "id": 7, "result": RESULT}}, BOUND),
        (
            "hold",
            {"returned.error.code": -31001, "returned.error.data.ecl.code": "denied"},
            REFUSAL,
        ),
        ("hold", {"terminal.event.state": "denied"}, BOUND),
        ("unavailable", {"server.name": "other"}, REFUSAL),
        ("cancelled", {"terminal.event.state": "expired_before_release"}, BOUND),
        ("cancelled", {"prepared": DELETE}, BOUND),
        ("cancelled", {"returned.error.data.ecl.reason": error("replay")}, BOUND),
        ("cancelled", RECOVERED | recovery("not-released"), BOUND),
        (
            "cancelled",
            RECOVERED
            | recovery("not-released")
            | {"terminal.extensions.0.value.recovered_at": time(900)},
            None,
        ),
    ],
)
def test_edited_record(ending, changes, expected):
    assert finding(Exchange(ending), changes) == expected


@pytest.mark.parametrize(
    ("step", "changes", "expected"),
    [
        ("request", {"extensions.0.critical": False}, REQUEST),
        ("request", {"action.parameters.count": 2}, rule("parameters-digest-matches")),
        ("response", {"extensions": []}, BASIS),
        ("response", {"extensions.0.value.inputs.0.source": "URN:TEST:agent"}, BASIS),
        ("response", {"authorization.audience": "urn:test:other"}, ADMIT),
        ("response", {"authorization.valid_until": time(280)}, ADMIT),
        ("response", {"authorization.valid_until": time(281)}, None),
        ("response", {"obligations": [APPROVAL, APPROVAL]}, ADMIT),
        ("response", {"obligations": [APPROVAL]}, DISCHARGED),
        ("terminal", {"extensions.0.value.released_after_valid_until": True}, ADMIT),
        ("terminal", {"extensions.0.value.method": "ping"}, rule("extension-value-valid")),
        (
            "terminal",
            {"extensions": lambda old: [*old, extension("urn:test:unknown", 1, critical=True)]},
            rule("unknown-critical-extension-rejected"),
        ),
    ],
)
def test_altered_object(step, changes, expected):
    assert finding(Exchange(changes={step: changes})) == expected


def test_a_refusal_of_an_admit_with_an_open_obligation_says_so():
    assert finding(Exchange("cancelled", obligations=[APPROVAL])) == REFUSAL


def test_the_record_repeats_the_discharge_of_its_release():
    exchange = Exchange(obligations=[APPROVAL])
    assert finding(exchange) is None
    assert finding(exchange, {"obligation_discharge": DELETE}) == DISCHARGED


def test_a_server_error_with_a_code_of_the_table_is_recoded():
    exchange = Exchange(answer=TABLE_ERROR)
    assert finding(exchange) is None
    assert finding(exchange, {"returned.error.code": -31001}) == BOUND


def test_a_request_for_input_is_no_success():
    answer = {"result": {"resultType": "input_required"}}
    assert finding(Exchange(answer=answer)) is None
    assert finding(Exchange(answer=answer), {"terminal.event.state": "succeeded"}) == BOUND


def test_encoded_content_is_compared_as_json_not_as_python():
    exchange = Exchange(answer=parse(b'{"result":{"isError":false,"share":0.5}}'))
    assert finding(exchange) is None
    other = parse(b'{"jsonrpc":"2.0","id":7,"result":{"isError":0,"share":0.5}}')
    assert finding(exchange, {"returned": content(other).held()}) == BOUND


def test_a_number_that_is_not_exact_gets_no_decision():
    params = {"name": "write_note", "_meta": {"serial": 2**53}}
    assert finding(Exchange(params=params)) == REQUEST
