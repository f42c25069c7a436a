"""Which orders in a tool's definition have a meaning, and what a review keeps of the last."""

import pytest
from msgspec import UNSET, structs

from ecl_sidecar.claim.definitions import are_equivalent
from ecl_sidecar.claim.lock import Launch
from ecl_sidecar.claim.lock_builder import lock_server
from ecl_sidecar.claim.model import Server, Tool
from ecl_sidecar.claim.survey import Survey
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


def locked(version="1", before=None, **seen):
    survey = Survey(era="modern", name="s", version=version, **seen)
    return lock_server(Server(), Launch(name="s"), survey, before)


def test_a_late_tool_lapses_with_the_version_unless_the_claim_names_it():
    before = locked(tools={"t": '{"name":"t"}'}, late=("t",))
    for version, named, kept in ("1", {}, True), ("2", {}, False), ("2", {"t": Tool()}, True):
        seen = Survey(era="modern", name="s", version=version, tools={})
        assert ("t" in seen.continuing(before, Server(tools=named)).tools) is kept


def test_the_offer_of_apps_alone_is_no_change_to_an_earlier_lock():
    earlier = structs.replace(locked(tools={}), offered_apps=UNSET)
    assert locked("1", earlier, tools={}) == earlier
    assert locked("2", earlier, tools={}).offered_apps
