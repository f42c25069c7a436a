"""`inside` and `one_of`."""

import pytest

from ecl_sidecar.claim.model import Tool
from ecl_sidecar.decision.bounds import out_of_bounds

INSIDE, ONE_OF = Tool(inside={"path": "/srv/data/"}), Tool(one_of={"mode": ("read", 1)})


@pytest.mark.parametrize(
    "path", ["/srv/data", "/srv/data/a", "//srv/./data//a/", "/srv/data/..a", ["/srv/data/a"]]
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


def test_a_twin_in_other_letter_case_is_denied_unless_the_tool_declares_it():
    arguments = {"path": "/srv/data/a", "PATH": "/etc/passwd"}
    assert out_of_bounds(INSIDE, arguments, {"path"}).outcome == "deny"
    assert out_of_bounds(INSIDE, arguments, {"path", "PATH"}) is None
