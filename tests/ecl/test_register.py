"""A decision basis against the register that the verifier's caller supplies (DCMP2-053)."""

import pytest

from ecl_sidecar.ecl.basis import DeclaredInputs
from ecl_sidecar.ecl.bundle import verify_bundle
from ecl_sidecar.ecl.canonical import canonical
from ecl_sidecar.ecl.findings import Invalid
from ecl_sidecar.ecl.trust import Trust
from harness.exchanges import (
    LATER,
    TRUST,
    Exchange,
    digest_of,
    edit,
    members_of,
    plain,
    primary,
    rule,
    time,
)

INPUT, DIFFERS = "entries.0.decision_inputs.0", rule("decision-basis-matches-register")
BASIS = "extensions.0.value"


def register(changes):
    request, response = map(members_of, Exchange().signed[:2])
    (used,) = response["extensions"][0]["value"]["inputs"]
    declared = {name: used[name] for name in ("input", "class", "required", "source")}
    entry = {
        "action_class_id": request["action"]["action_class"],
        "decision_inputs": [declared | {"maximum_age_seconds": 1, "deadline_milliseconds": 5}],
    }
    whole = {
        "schema_version": "ecl_action_register_v1",
        "register_id": "urn:test:register",
        "register_version": "1",
        "entries": [entry],
    }
    return edit(plain(whole), changes)


def times(obtained, value):
    return {
        f"{BASIS}.received_at": time(1),
        f"{BASIS}.inputs.0.obtained_at": time(obtained),
        f"{BASIS}.inputs.0.value_at": time(value),
    }


@pytest.mark.parametrize(
    ("declared", "recorded", "expected"),
    [
        ({}, times(6, -990), None),
        ({}, times(7, 0), DIFFERS),
        ({}, times(6, -991), DIFFERS),
        ({}, {f"{BASIS}.register.version": "2"}, DIFFERS),
        ({f"{INPUT}.class": "judgment"}, {}, DIFFERS),
        ({f"{INPUT}.source": "urn:test:other"}, {}, DIFFERS),
        ({"entries.0.decision_inputs": []}, {}, DIFFERS),
    ],
)
def test_a_basis_must_agree_with_the_register(declared, recorded, expected):
    supplied = register(declared)
    named = {f"{BASIS}.register": {"uri": "urn:test:register", "digest": digest_of(supplied)}}
    bundle = Exchange(changes={"response": named | recorded}).bundle()
    trust = Trust(TRUST, [], LATER, register=DeclaredInputs.load(canonical(supplied)))
    report = verify_bundle(bundle, trust)
    assert primary(report) == expected
    assert ("decision-basis-register" in report.as_json()["coverage"]) == (expected is None)


@pytest.mark.parametrize(
    "changes",
    [
        {"entries": lambda old: old * 2},
        {"entries.0.decision_inputs": lambda old: old * 2},
        {f"{INPUT}.derived_from": ["urn:test:absent"]},
    ],
)
def test_a_register_that_contradicts_itself_is_refused(changes):
    with pytest.raises(Invalid, match="register-declarations-consistent"):
        DeclaredInputs.load(canonical(register(changes)))
