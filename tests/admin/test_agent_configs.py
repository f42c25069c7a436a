"""Reading, converting and editing the entries of agents' configs, with no gateway."""

import json
import os
import pwd
import random

import pytest

from ecl_sidecar.admin.wrap import clients, migration, secret_copies, undo
from ecl_sidecar.admin.wrap.configs import scan_configs
from ecl_sidecar.admin.wrap.convert import Overrides, claim_table
from ecl_sidecar.admin.wrap.convert import convert as convert_entry
from ecl_sidecar.admin.wrap.documents import Document, at
from ecl_sidecar.admin.wrap.user import AgentUser
from ecl_sidecar.claim.model import Server
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Account

TOKEN = "ghp_Zq81LmT5xw92KdPa70Yr"
URL = "https://example.com/mcp"
CONNECT = {"command": "ecl-sidecar", "args": ["connect", "a"]}


@pytest.fixture
def convert(tmp_path):
    name = pwd.getpwuid(os.geteuid()).pw_name
    user = AgentUser(Account(name=name, uid=os.geteuid(), gid=os.getegid()))

    def convert(members, client=clients.CLIENTS["cursor"]):
        (path := tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"a": members}}))
        return convert_entry(scan_configs(user, {path: client}).entries[0], user, Overrides())

    return convert


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        ("npx -y @scope/a@latest --flag", {"npm": "@scope/a@latest", "args": ["--flag"]}),
        ("/usr/bin/npx --yes --package=a@1 b", {"npm": "a@1", "program": "b"}),
        ("npm exec -- a -- -v", {"npm": "a", "args": ["-v"]}),
        ("pnpm dlx a", {"npm": "a"}),
        ("uvx --python 3.12 a==1.0", {"pypi": "a==1.0", "python": "3.12"}),
        (f"npx --registry {URL} a", {"npm": "a", "registry": URL}),
        (f"uvx --index={URL} a", {"pypi": "a", "extra_registries": [URL]}),
        ("uvx --with b[c,d],e>1,<2 a", {"pypi": "a", "with_packages": ["b[c,d]", "e>1,<2"]}),
        (
            f"uvx --from git+{URL}@{'9f1c' * 10} b",
            {"pypi": f"git+{URL}@{'9f1c' * 10}", "program": "b"},
        ),
        ("uvx --from a[cli] b serve", {"pypi": "a[cli]", "program": "b", "args": ["serve"]}),
    ],
)
def test_a_download_becomes_a_locked_install(convert, line, settings):
    command, *args = line.split()
    for members in {"command": command, "args": args}, {"command": line}:
        table = json.loads(json.dumps(claim_table(convert(members).server)))
        assert table == settings | {"network": "any"}


@pytest.mark.parametrize(
    "line",
    [
        f"npx -y mcp-remote@latest {URL} 3334 --header Authorization:${{AUTH}} --transport sse",
        f"npx -p mcp-remote@1 mcp-remote --header Authorization:${{AUTH}} {URL}",
        f"npx -y supergateway --streamableHttp {URL} --oauth2Bearer {TOKEN}",
        f"uvx mcp-proxy --transport=streamablehttp -H Authorization ${{AUTH}} {URL}",
        f"/usr/bin/mcp-proxy {URL}",
    ],
)
@pytest.mark.parametrize("client", ["cursor", "claude-desktop", "claude-code"])
def test_a_bridge_becomes_its_remote_server(convert, line, client):
    command, *args = line.split()
    env = {"AUTH": f"Bearer {TOKEN}", "API_ACCESS_TOKEN": TOKEN, "DEBUG": "1"}
    found = convert({"command": command, "args": args, "env": env}, clients.CLIENTS[client])
    assert (found.server.url, found.secrets) == (URL, {"AUTHORIZATION": TOKEN})
    assert found.server.headers == {"Authorization": "Bearer ${AUTHORIZATION}"}
    assert any("DEBUG is left out" in note for note in found.notes)


def test_secrets_leave_the_arguments(convert):
    database = "postgres://me:pw@db/x"
    args = ["a", "--api-key", TOKEN, "-v", database, "--token=${env:MY_TOKEN}"]
    found = convert({"command": "npx", "args": args})
    assert (
        " ".join(found.server.args)
        == "--api-key ${ARG_API_KEY} -v ${ARG_SECRET} --token=${ARG_TOKEN}"
    )
    assert (found.secrets["ARG_API_KEY"], found.secrets["ARG_SECRET"]) == (TOKEN, database)


def test_a_container_becomes_an_image(convert, tmp_path):
    line = f"run -i --rm -e GH_TOKEN -e MODE=a --mount type=bind,src={tmp_path},dst=/d,ro a/b:1 -x"
    found = convert({"command": "docker", "args": line.split(), "env": {"GH_TOKEN": TOKEN}})
    server = found.server
    assert (server.image, server.args, server.env) == ("a/b:1", ("-x",), {"MODE": "a"})
    assert (server.volumes, server.share) == ({"/d": str(tmp_path)}, (f"{tmp_path}:ro",))
    assert found.secrets == {"GH_TOKEN": TOKEN}


def test_a_folder_that_is_not_shared_is_named(convert):
    notes = convert({"command": "npx", "args": ["a", "/mnt/absent/data"]}).notes
    assert any("/mnt/absent/data is not shared" in note for note in notes)


def test_uv_run_with_a_secret_runs_from_the_projects_environment(convert, tmp_path):
    (programs := tmp_path / "p/.venv/bin").mkdir(parents=True)
    (programs / "python").symlink_to("/bin/true")
    (script := tmp_path / "p/a.py").touch()
    args = ["--directory", str(script.parent), "run", "--frozen", "a.py", "-v"]
    server = convert({"command": "uv", "args": args, "env": {"TOKEN": TOKEN}}).server
    assert server.command == (str(programs / "python"), str(script), "-v")
    assert server.code == (str(script.parent),)


@pytest.mark.parametrize(
    ("wanted", "is_same"),
    [
        (Server(pypi="mcp-server-git@latest", projects=("/src",)), True),
        (Server(pypi="mcp-server-git", args=("--repository", "/a"), share=("/a",)), True),
        (Server(pypi="mcp-server-git", args=("--repository", "/b"), share=("/b",)), False),
        (Server(pypi="mcp-server-git==1"), False),
    ],
)
def test_an_entry_reuses_the_server_that_was_added_for_it(wanted, is_same):
    added = Server(pypi="mcp-server-git", share=("/a",))
    assert migration._serves_as(added, migration._as_added(wanted, added)) == is_same


def test_codex_names_variables_as_text_or_tables(convert):
    names = ["A_TOKEN", {"name": "B_TOKEN", "source": "local"}]
    found = convert({"command": "npx", "args": ["a"], "env_vars": names})
    assert found.server.secrets == ("A_TOKEN", "B_TOKEN")


def test_a_server_that_gemini_has_switched_off_is_disabled(convert, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".gemini").mkdir()
    (tmp_path / ".gemini/mcp-server-enablement.json").write_text('{"a": {"enabled": false}}')
    (path := tmp_path / "s.json").write_text('{"mcpServers": {"A": {"url": "x"}, "b": {}}}')
    user = AgentUser(Account(name="me", uid=os.geteuid(), gid=os.getegid()))
    for client, disabled in ("gemini", [True, False]), ("cursor", [False, False]):
        entries = scan_configs(user, {path: clients.CLIENTS[client]}).entries
        assert [each.disabled for each in entries] == disabled


def test_secrets_are_told_from_settings(convert):
    secrets = {"GH_TOKEN": TOKEN, "DB": "postgres://me:pw@db/x", "PGPASSWORD": "postgres"}
    plain = {"LOG_LEVEL": "verbose", "API_URL": URL, "PORT": "8080", "AUTH_MODE": "oauth2"}
    conversion = convert({"command": "npx", "args": ["a"], "env": secrets | plain})
    assert (conversion.secrets, conversion.server.env) == (secrets, plain)


@pytest.mark.parametrize(
    ("members", "url", "headers"),
    [
        ({"url": URL, "headers": {"Authorization": f"Bearer {TOKEN}"}}, URL, "Bearer ${AUTH"),
        ({"httpUrl": f"{URL}?v=1&api_key={TOKEN}"}, URL + "?v=1&api_key=${API_KEY}", ""),
        ({"url": f"{URL}/{TOKEN}"}, URL + "/${URL}", ""),
        ({"type": "sse", "url": f"{URL}/{TOKEN}/sse"}, URL + "/${URL}/sse", ""),
        ({"url": URL, "http_headers": {"X-Api-Key": TOKEN}}, URL, "${X_API_KEY}"),
    ],
)
def test_a_remote_servers_secret_leaves_its_url_and_headers(convert, members, url, headers):
    conversion = convert(members)
    assert conversion.server.url == url and headers in str(conversion.server.headers)
    assert [*conversion.secrets.values()] == [TOKEN] and TOKEN not in str(conversion.server)


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"command": "cat", "args": ["--token", TOKEN]}, "--plain=--token"),
        ({"command": "sh", "args": ["-c", f"a --token {TOKEN}"]}, "any account can read"),
        ({"command": "npx", "args": [f"git+https://{TOKEN}@example.com/a"]}, "public repository"),
        ({"command": "npx", "args": ["--call", "b", "a"]}, "npx --call"),
        ({"command": "docker", "args": ["exec", "a"]}, "docker"),
        ({"command": "docker", "args": ["run", "--privileged", "a"]}, "--privileged"),
        ({"command": "docker", "args": ["run", "-v", "notes:/data", "a"]}, "notes is not a folder"),
        ({"command": "npx", "args": "a"}, "`args` must be a list"),
        ({"command": "npx", "args": ["a", "${env:NOT_SET_HERE}"]}, "--set NOT_SET_HERE="),
        ({"command": "mcp-remote", "args": [URL, "--ignore-tool", "a"]}, "--ignore-tool"),
        ({"type": "ws", "url": URL}, "Streamable HTTP"),
        ({"url": "http://example.com/mcp"}, "not https"),
        ({}, "neither"),
    ],
)
def test_an_entry_that_cannot_be_wrapped_says_why(convert, members, cause):
    with pytest.raises(Problem) as raised:
        convert(members)
    assert cause in str(raised.value) and TOKEN not in str(raised.value)


def there_and_back(text, toml, key, drop):
    before = Document("config", text, toml)
    taken = {name: value for name, value in at(before.data, key).items() if name in drop}
    after = before.edited(key, taken, CONNECT)
    lines = undo.changed_lines(text, after.text)
    assert (
        undo.WrappedEntry("", toml, key, "a", taken, CONNECT, *lines).undone(after, key).text
        == text
    )
    return after


def test_any_layout_of_json_keeps_its_comments_and_other_members():
    chance = random.Random(1)
    members = {"command": '"npx"', "args": '[~"a//b",~"c"~]', "env": '{~"A":~"/*,"~}', "x": "1"}
    for _ in range(500):
        names = chance.sample([*members], len(members))
        entry = "~,~".join(f'"{name}":~{members[name]}' for name in names)
        parts = ('~{"servers": {"a": {~' + entry + chance.choice(["~", ",~"]) + "}}~}~").split("~")
        gaps = ["", " ", "\n  ", "\n"] + [" // c#.\n", "/* c#. */"] * chance.randrange(2)
        text = "".join(e + chance.choice(gaps).replace("#", str(n)) for n, e in enumerate(parts))
        after = there_and_back(text, False, ("servers", "a"), {"command", "args", "env"})
        assert after.data == {"servers": {"a": CONNECT | {"x": 1}}}
        assert all(f"c{n}." in after.text for n in range(len(parts)) if f"c{n}." in text), text
        if "c" not in gaps[-1] and entry + ",~" not in "~".join(parts):
            json.loads(after.text)  # strict JSON stays strict


@pytest.mark.parametrize(
    "text",
    [
        '[m.a] # one\ncommand = "npx"\nargs = ["#", # two\n]\nx = 1\n[m.a.env]\n# three\nA = "b"\n',
        '# one\n[m]\na = { command = "npx", env = { A = "b" }, x = 1 } # two\n# three\n',
        '# one\nm.a.command = "npx"\nm.a.env.A = "b" # two\nm.a.x = 1\n# three\n',
        '[m.a]\ncommand = "npx"\nx = 1 # one\n\n[z] # two\n\n[m.a.env]\nA = "b"\n\n# three\n[y]\n',
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_any_layout_of_toml_keeps_its_comments(text, newline):
    after = there_and_back(text.replace("\n", newline), True, ("m", "a"), {*CONNECT, "env"})
    assert after.data["m"] == {"a": CONNECT | {"x": 1}}
    assert all(after.text.count(f"# {each}") == 1 for each in ("one", "two", "three"))


def test_a_comment_with_a_secret_goes_with_its_member():
    text = f'{{"a": {{"command": "npx", "env": {{\n// was {TOKEN}\n}}}}}}'
    assert TOKEN not in there_and_back(text, False, ("a",), {"command", "env"}).text


@pytest.mark.parametrize(
    ("value", "text", "found"),
    [
        ('a"b/c 12xQ7', 'a\\"b/c 12xQ7', True),
        ('a"b/c 12xQ7', "a%22b%2Fc%2012xQ7", True),
        ("postgres", "docker run postgres:16", False),
        ("postgres", '{"DB_PASSWORD": "postgres"}', True),
        ("bWU6aHVudGVyMg==", "https://me:hunter2@example.com", True),
    ],
)
def test_copies_of_a_secret_are_found_as_they_are_spelled(value, text, found):
    matcher = secret_copies.SecretMatcher([secret_copies.Secret("a", "DB_PASSWORD", value)])
    assert bool(matcher.labels_in(text.encode())) == found
