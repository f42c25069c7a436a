from msgspec.structs import replace

from ecl_sidecar.decision.uses import UseCounter
from ecl_sidecar.ecl.models.dcmp import Authorization
from ecl_sidecar.ecl.timestamps import SECOND


def single(name):
    return Authorization(f"urn:example:{name}", "urn:example:a", None, "", "", "single_use")


def test_a_use_is_remembered_for_as_long_as_its_authorization_is_valid():
    uses, ends = UseCounter(), {"a": 60, "b": 5, "c": 61, "d": 62, "e": 600, "f": 30}
    for name, end in ends.items():
        assert uses.consume(single(name), 0, end * SECOND)
    for name in sorted(ends, key=ends.get):
        assert not uses.consume(single(name), ends[name] * SECOND - 1, ends[name] * SECOND)
    assert uses.consume(single("later"), 602 * SECOND, 662 * SECOND)
    assert [name for name in ends if uses.count(single(name))] == []


def test_a_restored_use_can_be_consumed_once_more():
    uses, twice = UseCounter(), replace(single("a"), use_policy="bounded_multi_use", max_uses=2)
    assert [uses.consume(twice, 0, SECOND) for _ in range(3)] == [True, True, False]
    uses.restore(twice)
    assert [uses.consume(twice, 0, SECOND) for _ in range(2)] == [True, False]
