"""Commands change the claim without disturbing what the operator wrote."""

import tomllib
from types import SimpleNamespace

import pytest

from ecl_sidecar.claim.editor import EMPTY, Draft, declare_server
from ecl_sidecar.errors import Problem
from harness.machine import CHECKOUT

WRITTEN = """\
# The top
format = 1

# About a
[servers.a]  # beside a
command = [
  "/bin/a",  # in a list
]

# About b
[servers.b]
npm = 'b'
tools = { read = "allow", write = { grant = "ask", safe_to_repeat = true } }
# sampling = true

# --- Limits ---

[limits]
call_seconds = 1_000

# About the tools of a
[servers.a.tools]
x = "ask"  # beside x

# The end
"""
NEW = {"pypi": "new", "share": ["/srv/new:ro"], "env": {"A": "b"}, "network": "any"}
EXAMPLES = [path.read_text() for path in sorted(CHECKOUT.glob("claims/*.toml"))]


@pytest.fixture
def edit(tmp_path):
    def edit(text, change):
        (path := tmp_path / "claim.toml").write_bytes(text.encode())
        path.chmod(0o640)
        draft = Draft(SimpleNamespace(claim_file=path))
        change(draft)
        draft.save()
        assert path.stat().st_mode & 0o777 == 0o640
        return path.read_bytes().decode()

    return edit


@pytest.mark.parametrize(
    "text",
    [EMPTY, WRITTEN, WRITTEN.replace("\n", "\r\n"), *EXAMPLES],
    ids=lambda text: str(len(text)),
)
def test_adding_a_server_and_dropping_it_leaves_the_file_as_it_was(edit, text):
    was = tomllib.loads(text)
    added = edit(text, lambda draft: declare_server(draft, "new", NEW))
    now = tomllib.loads(added)
    assert now["servers"] == was.get("servers", {}) | {"new": NEW}
    assert {"/srv/new", "network"} <= now["disclosures"].keys()
    assert added.count("\r") in (0, added.count("\n"))

    def drop(draft):
        draft.drop("servers", "new")
        for path in now["disclosures"].keys() - was.get("disclosures", {}):
            draft.drop("disclosures", path)

    assert edit(added, drop).rstrip() == text.rstrip()


def test_a_comment_stays_above_its_table(edit):
    def change(draft):
        declare_server(draft, "new", NEW)
        draft.grant("a", "y", "deny")
        draft.set("servers", "a", "grant", value="deny")

    text = edit(WRITTEN, change)
    assert "# About b\n[servers.b]" in text and "# --- Limits ---\n\n[limits]" in text
    assert "# About the tools of a\n[servers.a.tools]" in text
    assert set(WRITTEN.splitlines()) <= set(text.splitlines())


@pytest.mark.parametrize(("name", "other"), [("a", "b"), ("b", "a")])
def test_dropping_a_server_keeps_the_comments_around_it(edit, name, other):
    text = edit(WRITTEN, lambda draft: draft.drop("servers", name))
    assert tomllib.loads(text)["servers"] == {other: tomllib.loads(WRITTEN)["servers"][other]}
    assert f"# About {other}\n[servers.{other}]" in text
    assert "# --- Limits ---\n\n[limits]" in text and text.endswith("# The end\n")


def test_a_grant_keeps_a_tools_other_controls(edit):
    def change(draft):
        for tool in ("read", "write", "x.y"):
            draft.grant("b", tool, "deny")

    tools = tomllib.loads(edit(WRITTEN, change))["servers"]["b"]["tools"]
    write = {"grant": "deny", "safe_to_repeat": True}
    assert tools == {"read": "deny", "write": write, "x.y": "deny"}


@pytest.mark.parametrize(
    "text",
    [
        "",
        "format = 1",
        'servers = { a = { npm = "a" } }',
        'servers.a.npm = "a"\nlimits.call_seconds = 5\n',
        '[servers]\na.npm = "a"\n',
        'servers.a.npm = "a"\nformat = 1\nservers.a.grant = "deny"\n',
        '[disclosures]\nx = """\n\n# not a comment\n[nor.a.table]\n"""\n',
    ],
)
def test_other_layouts(edit, text):
    was = tomllib.loads(text)
    now = tomllib.loads(edit(text, lambda draft: declare_server(draft, "new", NEW)))
    assert now["servers"].pop("new") == NEW
    del now["disclosures"]["/srv/new"], now["disclosures"]["network"]
    assert {key: value for key, value in now.items() if value} == was


def test_no_change_writes_nothing(edit):
    text = "\ufeff" + WRITTEN.rstrip()
    assert edit(text, lambda draft: draft.drop("servers", "absent")) == text


def test_an_edit_made_meanwhile_is_not_overwritten(edit, tmp_path):
    def change(draft):
        draft.drop("servers", "a")
        (tmp_path / "claim.toml").write_text("# by hand\n")

    with pytest.raises(Problem, match="edited meanwhile"):
        edit(WRITTEN, change)
    assert (tmp_path / "claim.toml").read_text() == "# by hand\n"
