"""Schemas as servers really write them: what passes, what a refusal says and what review notes."""

import enum
from typing import Annotated, Literal

import jsonschema_rs
import orjson
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ecl_sidecar.admin.review.schema_notes import schema_notes
from ecl_sidecar.decision.schema_normalizer import normalize
from ecl_sidecar.decision.schemas import SchemaChecker, find_mismatch

TEXT, WHOLE, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}
DOUBLE = {"type": "double"}
DRAFT_4, DRAFT_7 = (f"http://json-schema.org/draft-0{n}/schema#" for n in (4, 7))


def mismatch(schema, value):
    return find_mismatch(orjson.dumps(schema), orjson.dumps(value))


def tool(argument, **more):
    return {"type": "object", "properties": {"a": argument}} | more


def flaws(schema):
    return [each.place for each in normalize(schema).flaws]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        # OpenAPI and its converters
        (tool(TEXT | {"nullable": True}), [None, "x"], [1]),
        (tool(TEXT | {"x-nullable": True}), [None], [1]),
        (tool(TEXT | {"nullable": False}), ["x"], [None]),
        (tool(TEXT | {"enum": ["x"], "nullable": True}), [None, "x"], ["y"]),
        (tool({"allOf": [TEXT], "nullable": True}), [None], [1]),
        (tool(TEXT | {"default": None}), [None], [1]),
        (tool({"oneOf": [TEXT | {"nullable": True}, WHOLE | {"nullable": True}]}), [None], [[]]),
        (tool({"oneOf": [tool(TEXT), tool(TEXT)], "discriminator": {}}), [{"a": "x"}], [1]),
        (tool({"oneOf": [WHOLE, {"minimum": 2}]}), [1], [2]),
        (tool(WHOLE | {"minimum": 0, "exclusiveMinimum": True}), [1], [0]),
        (tool(WHOLE | {"maximum": 9, "exclusiveMaximum": False}), [9], [10]),
        (tool(WHOLE | {"exclusiveMinimum": True, "format": "int64"}), [0], ["0"]),
        (tool({"$ref": "#/components/schemas/A"}, components={"schemas": {"A": TEXT}}), ["x"], [1]),
        (tool(TEXT | {"maxLength": 9223372036854776000, "required": False}), ["x"], [1]),
        (tool(TEXT | {"maxLength": 1e21}), ["x"], [1]),
        # older drafts, declared or not
        (tool({"items": [TEXT, WHOLE]}), [["x", 1, None]], [[1]]),
        (tool({"items": [TEXT], "additionalItems": False}), [["x"]], [["x", 1]]),
        (tool({"items": [TEXT], "unevaluatedItems": False}), [["x"]], [["x", 1]]),
        (tool({"items": [], "additionalItems": WHOLE}), [[1]], [["x"]]),
        (tool({"items": TEXT, "additionalItems": False}), [["x", "y"]], [[1]]),
        (tool({"exclusiveMinimum": 0}, **{"$schema": DRAFT_4}), [1], [0]),
        (tool({"dependencies": {"b": ["c"]}}), [{"b": 1, "c": 1}], [{"b": 1}]),
        (tool({"dependencies": {"b": {"required": ["c"]}}}), [{"c": 1}], [{"b": 1}]),
        (tool({"$ref": "#/definitions/a~1b%20c"}, definitions={"a/b c": TEXT}), ["x"], [1]),
        (tool({"$ref": "#/x", "minLength": 2}, x=TEXT), ["xy"], ["x", 1]),
        (tool({"$ref": "#/x", "minLength": 2}, x=TEXT, **{"$schema": DRAFT_7}), ["x"], [1]),
        (tool({"$ref": "#/x", "nullable": True}, x=TEXT, **{"$schema": DRAFT_7}), [None], [1]),
        (tool({"$ref": "#name"}, definitions={"n": TEXT | {"id": "#name"}}), ["x"], [1]),
        (tool({"$recursiveRef": "#"}), [{"a": {}}], [{"a": 1}]),
        # Zod and TypeBox
        (tool({"items": [TEXT, {"$ref": "#/properties/a/items/0"}]}), [["x", "y"]], [["x", 1]]),
        (tool({"anyOf": [{"not": {}}, TEXT]}), ["x"], [1]),
        (tool({"id": "Tree", "items": {"$ref": "#"}}), [[{}]], [[[]]]),
        (tool({"$id": "T0", "type": "array", "items": {"$ref": "T0"}}), [[[]]], [[1]]),
        (tool(TEXT | {"contentEncoding": "base64"}, **{"$schema": DRAFT_7}), ["a-_"], [1]),
        # Go
        (tool({"type": "object", "required": None, "properties": None}), [{}], [1]),
        (tool({"additionalProperties": {"not": {}}}), [{}], [{"b": 1}]),
        (tool({"$ref": "#/$defs/A"}, **{"$id": "urn:x:y", "$defs": {"A": TEXT}}), ["x"], [1]),
        (tool({"type": ["null", "null"], "required": ["b", "b"]}), [None], [1]),
        # patterns
        (tool({"pattern": r"^[\w-.]+$"}), ["a-b.c", 1], ["a b", "a\n"]),
        (tool({"pattern": r"^\_\-\@$"}), ["_-@"], ["x"]),
        (tool({"pattern": r"^\p{L}\u{1F600}$"}), ["é\U0001f600"], ["1\U0001f600"]),
        (tool({"pattern": r"^(?<x>[^])\k<x>(?<!b)$"}), ["\n\n"], ["bb", "ab"]),
        (tool({"pattern": r"^\\p[\w-.]$"}), ["\\p."], ["p."]),
        (tool({"pattern": r"^\d$"}), ["1"], ["\u0661"]),
        (tool({"propertyNames": {"pattern": r"^[\w-.]+$"}}), [{"a.b": 1}], [{"a b": 1}]),
        (
            tool({"patternProperties": {r"^[\w-.]+$": WHOLE}, "additionalProperties": False}),
            [{}, {"a.b": 1}, {f"n{n}": n for n in range(20_000)}],
            [{"a.b": "x"}, {"a b": 1}, {"": 1}, {"é(": 1, "x y": 1, "z z": 1}],
        ),
        (tool({"patternProperties": {"^x": WHOLE, "x$": {"minimum": 2}}}), [{"x": 2}], [{"x": 1}]),
    ],
)
def test_a_dialect_is_understood(schema, good, bad):
    assert flaws(schema) == []
    assert [mismatch(schema, {"a": each}) for each in good] == [None] * len(good)
    assert all(mismatch(schema, {"a": each}).startswith("`a") for each in bad)


@pytest.mark.anyio
async def test_an_argument_may_match_as_pydantic_reads_a_pattern_but_an_output_may_not():
    class Person(pydantic.BaseModel):
        name: Annotated[str, pydantic.Field(pattern=r"^\w+$")]
        code: Annotated[str, pydantic.Field(pattern=r"^[a-z]*$")] = ""

    schema, checker = orjson.dumps(Person.model_json_schema()), SchemaChecker()
    good = [Person(name=each).model_dump_json().encode() for each in ("José", "山田")]
    bad = map(orjson.dumps, [{"name": "José M"}, {"name": "José", "code": "é"}])
    try:
        assert [await checker.argument_mismatch(schema, each) for each in good] == [None, None]
        assert all([await checker.argument_mismatch(schema, each) for each in bad])
        assert await checker.mismatch(schema, good[0])
    finally:
        checker.close()


@pytest.mark.parametrize(
    ("flawed", "place", "value"),
    [
        (DOUBLE, "type", 1),
        ({"type": ["string", "int"]}, "type", 1),
        ({"type": {"type": "string"}}, "type", 1),
        ({"type": []}, "type", 1),
        ({"$ref": "#/$defs/gone"}, "$ref", 1),
        ({"$ref": "https://example.com/a.json"}, "$ref", 1),
        ({"$ref": "http://[/"}, "$ref", 1),
        ({"$ref": "#/type"}, "$ref", 1),
        ({"$ref": 1}, "$ref", 1),
        (
            {"$dynamicRef": "#n", "x": [{"$dynamicAnchor": "n", "type": "null"}] * 2},
            "$dynamicRef",
            1,
        ),
        ({"required": True}, "required", {}),
        ({"minLength": "2"}, "minLength", "x"),
        ({"multipleOf": 0}, "multipleOf", 1),
        ({"enum": "x"}, "enum", 1),
        ({"anyOf": []}, "anyOf", 1),
        ({"items": "string"}, "items", [1]),
        ({"pattern": "("}, "pattern", "x"),
        ({"pattern": "|".join(["ab"] * 200_000)}, "pattern", "x"),
        ({"pattern": "(?i)^a$"}, "pattern", "A"),
        ({"pattern": "(?P<a>a)"}, "pattern", "a"),
        ({"pattern": r"\Aa\z"}, "pattern", "a"),
        ({"pattern": "^[[:alpha:]]+$"}, "pattern", "a"),
        ({"pattern": r"^[\w-.\p{L}]+$"}, "pattern", "é"),
        ({"pattern": "^a{,2}$"}, "pattern", "a"),
        # Each of these would refuse more if the flawed keyword were only left out.
        ({"oneOf": [DOUBLE, TEXT]}, "oneOf/0/type", "x"),
        ({"not": DOUBLE}, "not/type", "x"),
        ({"if": DOUBLE, "then": WHOLE}, "if/type", "x"),
        ({"contains": DOUBLE, "maxContains": 1}, "contains/type", [1, "x"]),
        ({"properties": [], "additionalProperties": False}, "properties", {"b": 1}),
        (
            {"patternProperties": {"(": {}}, "additionalProperties": False},
            "patternProperties",
            {"b": 1},
        ),
        ({"$ref": "#/gone", "unevaluatedProperties": False}, "$ref", {"b": 1}),
    ],
)
def test_a_flaw_disables_only_its_keyword(flawed, place, value):
    schema = {"type": "object", "properties": {"a": flawed | {"maxItems": 2}, "b": WHOLE}}
    assert flaws(schema) == [f"properties/a/{place}"]
    assert mismatch(schema, {"a": value}) is None
    assert mismatch(schema, {"a": [1, 2, 3]}) == "`a` must have a length of at most 2"
    assert mismatch(schema, {"b": "x"}) == "`b` must be an integer"
    (note,) = schema_notes({"inputSchema": schema})
    assert f"`properties/a/{place}`" in note and "is not checked" in note


@pytest.mark.parametrize(
    ("kind", "listed", "value"),
    [
        ("integer", ["1", "2"], 1),
        ("boolean", ["true"], True),
        ("string", [1, 2], "2"),
        ("array", ["a"], ["a"]),
    ],
)
def test_an_enum_of_another_type_takes_its_values_in_either(kind, listed, value):
    schema = tool({"type": kind, "enum": listed})
    assert flaws(schema) == ["properties/a/type"]
    assert mismatch(schema, {"a": value}) is mismatch(schema, {"a": listed[0]}) is None
    assert all(mismatch(schema, {"a": each}) for each in (3, False, "other", ["other"]))
    sound = tool({"type": kind, "enum": [*listed, value]})
    assert not flaws(sound) and mismatch(sound, {"a": listed[0]})


def test_a_flaw_behind_references_relaxes_only_the_keywords_that_reach_it():
    refs = {name: {"$ref": f"#/$defs/{name}"} for name in ("near", "far", "sound")}
    schema = {
        "properties": {"a": {"not": refs["near"]}, "b": {"not": refs["sound"]}},
        "$defs": {"near": {"anyOf": [refs["far"]]}, "far": DOUBLE, "sound": TEXT},
    }
    assert flaws(schema) == ["$defs/far/type"]
    assert mismatch(schema, {"a": "x"}) is None
    assert mismatch(schema, {"b": "x"})


class Colour(enum.Enum):
    red = "red"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    name: str


class Order(pydantic.BaseModel, extra="forbid"):
    count: Annotated[int, pydantic.Field(gt=0, le=9)]
    note: Annotated[str, pydantic.Field(max_length=3, pattern="^[a-z]*$")] | None = None
    colour: Colour | None = None
    pair: tuple[int, str] = (1, "")
    tags: set[str] = set()
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")] | None = None


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ({"count": "SECRET"}, "`count` must be an integer"),
        ({"count": 0}, "`count` must be more than 0"),
        ({"count": 10}, "`count` must be at most 9"),
        ({"count": ...}, "`count` must be given"),
        ({"note": 1}, "`note` must be a string or null"),
        ({"note": "secret"}, "`note` must have a length of at most 3"),
        ({"note": "SEC"}, "`note` must match the pattern ^[a-z]*$"),
        ({"colour": "SECRET"}, '`colour` must be one of ["red"] or null'),
        ({"pair": [1, 2]}, "`pair/1` must be a string"),
        ({"tags": ["SECRET"] * 2}, "`tags` must not repeat an item"),
        ({"pet": {"kind": "dog", "name": 1}}, "`pet/name` must be a string"),
        ({"pet": {"kind": "SECRET"}}, '`pet/kind` must be "cat" or "dog"'),
        ({"pet": "SECRET"}, "`pet` must be an object or null"),
        ({"\x1b[2J": "SECRET"}, "`<U+001B>[2J` must be left out, as the schema lacks it"),
    ],
)
def test_a_refusal_names_the_argument_and_what_was_wanted(arguments, told):
    given = {name: value for name, value in ({"count": 1} | arguments).items() if value is not ...}
    assert mismatch(Order.model_json_schema(), given) == told


def test_review_says_what_a_strict_client_may_refuse():
    assert schema_notes({"inputSchema": Order.model_json_schema()}) == []
    pair = tool({"items": [TEXT]})
    assert schema_notes({"inputSchema": pair | {"$schema": DRAFT_7}}) == []
    for_input, for_output = schema_notes({"inputSchema": pair, "outputSchema": tool(DOUBLE)})
    assert "breaks JSON Schema draft 2020-12 at `properties/a/items`" in for_input
    assert "output schema has a flaw: `properties/a/type`" in for_output


NAMES = st.sampled_from(["a", "b"])
VALUES = st.recursive(
    st.none() | st.integers(0, 2) | NAMES,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=4,
)
KEYWORDS = {
    "not": lambda inner: inner,
    **dict.fromkeys(("if", "then", "else", "items", "contains"), lambda inner: inner),
    **dict.fromkeys(("additionalProperties", "unevaluatedProperties"), lambda inner: inner),
    **dict.fromkeys(
        ("oneOf", "anyOf", "allOf", "prefixItems"), lambda i: st.lists(i, min_size=1, max_size=2)
    ),
    **dict.fromkeys(
        ("properties", "patternProperties"), lambda inner: st.dictionaries(NAMES, inner, max_size=2)
    ),
    "maxContains": lambda _: st.just(1),
}
SCHEMAS = st.recursive(
    st.sampled_from([TEXT, WHOLE, NULL, {}, False, {"required": ["a"]}, {"$ref": "#/$defs/x"}]),
    lambda inner: st.lists(
        st.one_of([st.tuples(st.just(name), of(inner)) for name, of in KEYWORDS.items()]),
        max_size=3,
    ).map(dict),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(SCHEMAS, st.lists(VALUES, min_size=3, max_size=3))
def test_a_sound_schema_keeps_its_meaning_and_a_flaw_never_refuses_more(schema, values):
    sound = {"allOf": [schema], "$defs": {"x": WHOLE}}
    flawed = orjson.loads(orjson.dumps(sound).replace(b'"integer"', b'"int"'))
    for value in values:
        valid = jsonschema_rs.Draft202012Validator(sound).is_valid(value)
        assert (mismatch(sound, value) is None) == valid
        assert not valid or mismatch(flawed, value) is None
