"""Which orders in a tool's definition have a meaning."""

import pytest

from ecl_sidecar.claim.definitions import are_equivalent
from ecl_sidecar.ecl.canonical import canonical

A = {"type": "string"}


def same(one, other):
    texts = (canonical({"name": "t", "inputSchema": each}).decode() for each in (one, other))
    return are_equivalent(*texts)


@pytest.mark.parametrize(
    ("schema", "is_a_set"),
    [
        (lambda x: {"required": x}, True),
        (lambda x: {"properties": {"const": {"type": x}}}, True),
        (lambda x: {"$defs": {"d": {"items": [{"enum": x}]}}}, True),
        (lambda x: {"anyOf": [{"const": each} for each in x]}, True),
        (lambda x: {"oneOf": [{"required": x}, A]}, True),
        (lambda x: {"dependentRequired": {"n": x}}, True),
        (lambda x: {"dependencies": {"n": {"required": x}}}, True),
        (lambda x: {"uniqueItems": True, "default": x}, True),
        (lambda x: {"default": x}, False),
        (lambda x: {"const": {"required": x}}, False),
        (lambda x: {"enum": [x]}, False),
        (lambda x: {"enum": x, "enumNames": ["Keep", "Delete"]}, False),
        (lambda x: {"prefixItems": [{"const": each} for each in x]}, False),
        (lambda x: {"anyOf": [{"const": n} for n in x], "not": {"$ref": "#/anyOf/0"}}, False),
        (lambda x: {"description": " ".join(x)}, False),
    ],
)
def test_only_a_set_may_be_reordered_and_never_changed(schema, is_a_set):
    assert same(schema(["a", "b"]), schema(["b", "a"])) is is_a_set
    assert not same(schema(["a", "b"]), schema(["c", "a"]))
