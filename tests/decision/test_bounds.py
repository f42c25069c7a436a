"""`inside` and `one_of`."""

import pytest

from ecl_sidecar.claim.model import Tool
from ecl_sidecar.decision.bounds import out_of_bounds

INSIDE, ONE_OF = Tool(inside={"path": "/srv/data/"}), Tool(one_of={"mode": ("read", 1)})


@pytest.mark.parametrize(
    "path",
    [
        "/srv/data",
        "/srv/data/a",
        "//srv/./data//a/",
        "/srv/data/..a",
        "/srv/data/a.. b/100%",
        ["/srv/data/a"],
    ],
)
def test_a_path_in_the_folder_passes(path):
    assert out_of_bounds(INSIDE, {"path": path}, ()) is None


@pytest.mark.parametrize(
    "path",
    [
        "/srv/data/../secret",
        "/srv/data//..//secret",
        "/srv/data/link/../a",
        "/tmp/link/../../srv/data/a",
        "/srv/data/.. ",
        "/srv/data/%2e%2E%2fsecret",
        "/srv/data/..\\secret",
        "/srv/database",
        "/srv",
        "srv/data/a",
        "~/srv/data",
        "file:///srv/data/a",
        "/srv/data/a\0",
        "",
        None,
        7,
        [],
        ["/srv/data/a", "/etc/passwd"],
        [["/srv/data/a"]],
        {"path": "/srv/data/a"},
    ],
)
def test_any_other_value_is_denied(path):
    assert "`inside` holds `path`" in out_of_bounds(INSIDE, {"path": path}, ()).detail


def test_one_of_compares_json_values():
    for mode in ("read", 1, ["read", 1]):
        assert out_of_bounds(ONE_OF, {"mode": mode}, ()) is None
    for mode in ("Read", "1", True, None, [], ["read", "write"], {"read": 1}):
        assert out_of_bounds(ONE_OF, {"mode": mode}, ()).outcome == "deny"


def test_a_bounded_argument_must_be_given():
    assert [out_of_bounds(each, {}, ()).outcome for each in (INSIDE, ONE_OF)] == ["deny"] * 2


@pytest.mark.parametrize("twin", ["PATH", "path\0x", "pa_th", "Pa-th"])
def test_a_twin_in_another_spelling_is_denied_unless_the_tool_declares_it(twin):
    arguments = {"path": "/srv/data/a", twin: "/etc/passwd"}
    assert out_of_bounds(INSIDE, arguments, {"path"}).outcome == "deny"
    assert out_of_bounds(INSIDE, arguments, {"path", twin}) is None
