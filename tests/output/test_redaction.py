"""Redaction and caps, on answers of awkward shapes."""

import json

import pytest

from ecl_sidecar.claim.model import Tool
from ecl_sidecar.output import redaction

CONTROLS = Tool(redact_fields=("password",), redact_patterns=(r"\d{4}", r"\w+@\w+"))


def clean(**result):
    return redaction.redacted({"result": result}, CONTROLS)["result"]


def clean_text(text):
    return clean(content=[{"type": "text", "text": text}])["content"][0]["text"]


@pytest.mark.parametrize(
    "text",
    [
        '{"password": @, "x": NaN}',
        '{"password": @, "x": 1, "x": 2}',
        '{"password": @}\n{"Password" : @}',
        '\ufeff{"password": @}',
        'Found:\n```json\n[{"password": @, "user": "ada"}]\n```',
    ],
)
@pytest.mark.parametrize("secret", ['"a\\", b"', "42", '{"a": ["]}", 1], "b": 2}'])
def test_a_field_is_found_in_text_that_is_not_one_json_value(text, secret):
    assert clean_text(text.replace("@", secret)) == text.replace("@", '"[redacted]"')


@pytest.mark.parametrize(
    "text",
    [
        '{"password": "hunter',
        '{"password": ["hunter", ',
        "{'password': 'hunter'}",
        '{"pass\\u0077ord": "hunter"}',
        json.dumps(json.dumps({"password": "hunter"})),
    ],
)
def test_a_field_is_found_when_cut_short_or_spelled_otherwise(text):
    assert "hunter" not in clean_text(text)


def test_json_nested_in_strings_without_end_is_taken_out():
    text = '{"password": "hunter"}'
    for _ in range(5):
        text = '{"a":' * 120 + json.dumps(text) + "}" * 120
    assert "hunter" not in clean_text(text)


def test_numbers_beside_the_protocols_members_are_redacted():
    assert clean(password=7, pin=1234) == {"password": "[redacted]", "pin": "[redacted]"}


def test_members_whose_names_are_redacted_all_stay():
    data = clean(structuredContent={"a@b": 1, "c@d": 2, "e@f": 3})["structuredContent"]
    assert list(data.values()) == [1, 2, 3] and "@" not in str(data)


def test_what_a_client_decodes_or_hands_back_is_not_broken():
    time = "2026-01-01T00:00:00Z"
    image = {"type": "image", "data": "QUJD1234", "annotations": {"lastModified": time}}
    result = {"content": [image], "taskId": "t-1234", "createdAt": time, "ttlMs": 60000}
    assert clean(**result) == result
    assert "1234" not in str(clean(structuredContent=result))
    error = {"code": -32000, "message": "no", "data": "1234"}
    assert redaction.redacted({"error": error}, CONTROLS)["error"] == error | {"data": "[redacted]"}


def test_a_number_that_a_client_expects_is_left_out_and_not_made_text():
    link = {"type": "resource_link", "uri": "a:b", "name": "b"}
    assert clean(content=[link | {"size": 12345}]) == {"content": [link]}
    assert clean(completion={"values": [], "total": 1234}) == {"completion": {"values": []}}


def test_a_pattern_that_matches_nothing_at_all_is_refused():
    with pytest.raises(ValueError, match="where there is nothing"):
        redaction.pattern(r"\d*")


def test_the_protocols_names_hide_no_bulk_from_a_cap():
    tree = {}
    for _ in range(6):
        tree = dict.fromkeys(("content", "result", "text"), tree)
    assert redaction.cut(tree, Tool(max_result_bytes=100), [])
    assert redaction.task_around({"status": "X" * 999, "ttlMs": 1}) == {"ttlMs": 1}
