import json
import math
import random
import struct

import pytest
import rfc8785
from hypothesis import given, settings
from hypothesis import strategies as st

from ecl_sidecar.ecl.canonical import MAX_SAFE_INTEGER, canonical, content, parse, verbatim
from ecl_sidecar.ecl.findings import Invalid
from ecl_sidecar.ecl.models.common import Extension
from ecl_sidecar.ecl.strict_json import count_values, parse_strict
from harness.exchanges import error, rule

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)

# These sort differently in UTF-8 and UTF-16, need an escape, or are noncharacters.
AWKWARD = '"\\/,[]{}\x00\b\x1f\x7f\x80a\u2028\ud7ff\ue000\ufb33\ufdd0\uffff\U00010000\U0001f600'
texts = st.text(AWKWARD, max_size=4) | st.text(max_size=8)
numbers = st.integers(-MAX_SAFE_INTEGER, MAX_SAFE_INTEGER) | st.floats(
    allow_nan=False, allow_infinity=False
)
values = st.recursive(
    st.none() | st.booleans() | numbers | texts,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(texts, inner, max_size=5),
    max_leaves=12,
)


def within(value):
    yield value
    for inner in (
        value.values() if isinstance(value, dict) else value if type(value) is list else ()
    ):
        yield from within(inner)


@seeded
@given(values, st.booleans(), st.sampled_from([None, 1]))
def test_any_spelling_of_a_value_has_the_reference_form(value, escaped, indent):
    text = json.dumps(value, ensure_ascii=escaped, indent=indent).encode()
    assert canonical(parse(text)) == rfc8785.dumps(value)
    assert json.loads(verbatim(parse(text))) == value
    assert count_values(text) == len(list(within(value)))


@seeded
@given(values)
def test_restricted_content_is_what_the_strict_reader_accepts(value):
    read = content(parse(json.dumps(value).encode()))
    try:
        accepted = parse_strict(read.canonical) == value
    except Invalid:
        accepted = False
    assert accepted == read.restricted


def test_doubles_and_long_integers_have_the_reference_form():
    source = random.Random(8785)
    doubles = [struct.unpack("d", source.randbytes(8))[0] for _ in range(3000)]
    doubles += [source.uniform(-10, 10) * 10.0 ** source.randint(-9, 23) for _ in range(3000)]
    doubles += [sign * 10.0**power for power in range(-9, 24) for sign in (1, -1)]
    integers = [source.getrandbits(source.randint(50, 90)) for _ in range(1000)]
    for number in [*filter(math.isfinite, doubles), *integers]:
        assert canonical(parse(repr(number).encode())) == rfc8785.dumps(float(number))


SYNTAX, REPEATED = rule("json-strict-syntax"), rule("json-no-duplicate-members")
NUMBERS, LIMIT = rule("json-restricted-numbers"), error("resource-limit-exceeded")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (b"", SYNTAX),
        (b"\xef\xbb\xbf{}", SYNTAX),
        (b"[NaN]", SYNTAX),
        (b"[1,]", SYNTAX),
        (b"{} {}", SYNTAX),
        (b'"\xff"', SYNTAX),
        (b'"\\ud800"', SYNTAX),
        (b'"\xef\xbf\xbf"', SYNTAX),
        (b'{"\\ufdd0":1}', SYNTAX),
        (b'{"a":1,"a":1}', REPEATED),
        (b'{"a":1,"\\u0061":2}', REPEATED),
        (b"[1.5]", NUMBERS),
        (b"[1.0]", NUMBERS),
        (b"[1e2]", NUMBERS),
        (b"[-0]", NUMBERS),
        (b"[9007199254740992]", NUMBERS),
        (b"[-9007199254740992]", NUMBERS),
        (b"[" + b"9" * 5000 + b"]", NUMBERS),
        (b"[" * 202 + b"]" * 202, LIMIT),
        (b"[" * 100_000, LIMIT),
        # IE1-037 fixes which of several defects is reported, wherever each lies.
        (b"[" * 300 + b"]" * 299, SYNTAX),
        (b'[1.5,{"a":1,"a":1}]', REPEATED),
        (b'[{"a":1,"a":1},"\\uffff"]', SYNTAX),
        (b'["\\uffff",' + b"[" * 300 + b"]" * 301, LIMIT),
    ],
    ids=lambda value: str(value)[:30],
)
def test_strict_json_finding(text, expected):
    with pytest.raises(Invalid) as raised:
        parse_strict(text)
    assert raised.value.id == expected


@pytest.mark.parametrize(("limit", "most"), [("max_bytes", 9), ("max_values", 4)])
def test_strict_json_is_read_up_to_a_limit_and_no_further(limit, most):
    assert parse_strict(b'[1,"-",3]', **{limit: most}) == [1, "-", 3]
    with pytest.raises(Invalid) as raised:
        parse_strict(b'[1,"-",3]', **{limit: most - 1})
    assert raised.value.id == LIMIT


@pytest.mark.parametrize(
    "text",
    ['{"b":1.0,"a":[1e2,-0.0]}', '{"\ufb33":1,"\U0001f600":2,"a":"\\u001f\x7f\u2028"}', "null"],
)
def test_a_model_is_written_as_its_members_are(text):
    model = Extension("urn:a:b", 1, False, parse(text.encode()))
    members = {"id": "urn:a:b", "version": 1, "critical": False, "value": json.loads(text)}
    assert canonical(model) == rfc8785.dumps(members)
    assert canonical({"z": [model], "\ufb33": 1}) == rfc8785.dumps({"z": [members], "\ufb33": 1})
    assert text.encode() in verbatim([model])
