"""Each client's configs are found and edited in its own dialect, and secrets wherever they lie."""

import base64
import json
import os
import pwd
import random

import pytest

from ecl_sidecar.admin.wrap import clients, secret_copies, undo
from ecl_sidecar.admin.wrap.configs import find_configs, scan_configs
from ecl_sidecar.admin.wrap.convert import Overrides, convert
from ecl_sidecar.admin.wrap.documents import Document
from ecl_sidecar.admin.wrap.user import AgentUser
from ecl_sidecar.instance import Account

TOKEN = "ghp_Zq81LmT5xw92KdPa70YrUu3Nb6Vc4Xe8Tg1H"
ENTRY = {"command": "npx", "args": ["a"], "env": {"TOKEN": TOKEN}}
USUAL = {"mcpServers": {"a": ENTRY}}
PLUGIN = ".claude/plugins/cache/market/p/1.0"
CLINE = "saoudrizwan.claude-dev/settings/cline_mcp_settings.json"
OPENCODE = {"type": "local", "command": ["npx", "a"], "environment": {"TOKEN": TOKEN}}
GOOSE = f"""GOOSE_MODE: auto
extensions:
  developer: {{type: builtin, name: developer}}
  a:
    args:
    - a  # the package
    cmd: npx
    enabled: true
    envs:
      TOKEN: {TOKEN}

    # seconds
    timeout: 300
    type: stdio
"""
CONTINUE = f"""name: Mine
mcpServers:
  - command: npx
    name: a
    args: [a]
    env:
      TOKEN: "{TOKEN}"
models: []
"""
CONFIGS = {
    ".config/VSCodium/User/mcp.json": {"servers": {"a": ENTRY}},
    ".config/Code - OSS/User/profiles/1f/settings.json": {"mcp": {"servers": {"a": ENTRY}}},
    ".var/app/com.visualstudio.code/config/Code/User/mcp.json": {"servers": {"a": ENTRY}},
    ".vscode-server-insiders/data/User/mcp.json": {"servers": {"a": ENTRY}},
    "team.code-workspace": {"settings": {"mcp": {"servers": {"a": ENTRY}}}},
    f"{PLUGIN}/.mcp.json": {"a": ENTRY},
    f"{PLUGIN}/.claude-plugin/plugin.json": {"name": "p"} | USUAL,
    ".gemini/extensions/e/gemini-extension.json": {"name": "e"} | USUAL,
    ".codeium/windsurf/mcp_config.json": USUAL,
    ".config/devin/mcp_config.json": USUAL,
    ".cline/data/settings/cline_mcp_settings.json": USUAL,
    ".zed/settings.json": {
        "context_servers": {"a": {"command": {"path": "npx", "args": ["a"], "env": ENTRY["env"]}}}
    },
    ".config/zed/settings.json": {"context_servers": {"a": ENTRY}},
    f".config/Cursor/User/globalStorage/{CLINE}": USUAL,
    ".kiro/settings/mcp.json": USUAL,
    ".config/opencode/opencode.jsonc": {"mcp": {"a": OPENCODE, "off": {"enabled": False}}},
    "opencode.json": {"mcp": {"servers": {"a": OPENCODE}}},
    ".config/goose/config.yaml": GOOSE,
    ".continue/config.yaml": CONTINUE.replace("\n", "\r\n"),
    ".continue/mcpServers/more.json": USUAL,
}


@pytest.fixture
def user(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path)})
    monkeypatch.chdir(tmp_path)
    installed = {"p@market": [{"scope": "user", "installPath": str(tmp_path / PLUGIN)}]}
    write(tmp_path / ".claude/plugins/installed_plugins.json", {"version": 2, "plugins": installed})
    return AgentUser(Account(pwd.getpwuid(os.geteuid()).pw_name, os.geteuid(), os.getegid()))


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return path


def entries(user):
    scan = scan_configs(user, find_configs(user))
    assert not scan.errors
    return scan.entries


@pytest.mark.parametrize("name", CONFIGS)
def test_a_server_is_found_converted_and_rewritten_in_its_clients_dialect(user, name):
    path = write(user.home / name, CONFIGS[name])
    (entry,) = entries(user)
    conversion = convert(entry, user, Overrides())
    assert (entry.name, entry.plain_credentials) == ("a", ["TOKEN"])
    assert (conversion.server.npm, conversion.secrets) == ("a", {"TOKEN": TOKEN})

    before = Document(path, user.read(path), False)
    taken = {name: value for name, value in entry.original.items() if name != "type"}
    put = entry.client.launch_members(["ecl-sidecar", "connect", "a"])
    after = before.edited(entry.key, taken, put)
    write(path, after.text)
    assert entries(user)[0].definition.connects_to == "a" and TOKEN not in after.text
    assert after.text.count("#") == before.text.count("#")
    lines = undo.changed_lines(before.text, after.text)
    wrapped = undo.WrappedEntry(str(path), False, entry.key, "a", taken, put, *lines)
    assert wrapped.undone(after, entry.key).text == before.text


def test_a_plugin_is_followed_to_its_files_and_an_old_version_is_left(user):
    write(user.home / PLUGIN / ".claude-plugin/plugin.json", {"mcpServers": "./conf/mcp.json"})
    entry = {"command": "/bin/sh", "args": ["${CLAUDE_PLUGIN_ROOT}/run"]}
    write(user.home / PLUGIN / "conf/mcp.json", {"mcpServers": {"a": entry}})
    write(user.home / PLUGIN.replace("1.0", "0.9") / ".mcp.json", USUAL)
    (found,) = entries(user)
    assert convert(found, user, Overrides()).server.command[1] == str(user.home / PLUGIN / "run")


@pytest.mark.parametrize("text", [f"a: [{TOKEN}\n", "a: &a [*a]\n", "mcpServers: 3\n"])
def test_bad_yaml_is_an_error_that_quotes_nothing(user, text):
    write(user.home / ".continue/config.yaml", text)
    (error,) = scan_configs(user, find_configs(user)).errors
    assert "config.yaml" in error and TOKEN not in error


@pytest.mark.parametrize(
    ("name", "client"),
    [
        ("/a/claude_desktop_config.json", "claude-desktop"),
        ("/a/.cursor/mcp.json", "cursor"),
        ("/a/goose/config.yaml", "goose"),
        ("/a/own.toml", "codex"),
        ("/a/mcp.json", None),
        ("/a/config.json", None),
    ],
)
def test_a_named_file_has_a_client_only_if_its_name_says_which(tmp_path, name, client):
    assert clients.client_of(tmp_path / name) == clients.CLIENTS.get(client)


@pytest.mark.parametrize(
    ("entry", "names"),
    [
        ({"command": "a", "args": ["--api-key", "abc123xyz"]}, ["--api-key"]),
        ({"command": "a", "args": ["postgres://me:pw@db/x"]}, ["its command"]),
        ({"command": "docker", "args": ["run", "-e", "TOKEN=abc123xyz"]}, ["TOKEN"]),
        ({"url": "https://a.test/mcp?api_key=abc123xyz"}, ["url"]),
        (
            {"url": "https://a.test", "headers": {"Authorization": "Bearer x1y2z3"}},
            ["Authorization"],
        ),
        ({"settings": {"github_personal_access_token": TOKEN}}, ["github_personal_access_token"]),
        ({"command": "docker", "args": ["-e", "TOKEN", f"a@sha256:{'3f9a' * 16}"]}, []),
        ({"url": "https://a.test", "headers": {"Authorization": "Bearer ${env:T}"}}, []),
        ({"command": "a", "args": ["--no-auth", "serve"], "env": {"STAGE": "production"}}, []),
    ],
)
def test_a_plain_credential_is_told_from_a_reference_and_a_setting(user, entry, names):
    write(user.home / ".cursor/mcp.json", {"mcpServers": {"a": entry}})
    assert entries(user)[0].plain_credentials == names


def find(user):
    return secret_copies.find_copies(user, [], [secret_copies.Secret("a", "TOKEN", TOKEN)])


def test_a_secret_is_found_in_each_usual_place_and_encoding(user):
    texts = {
        ".config/gh/hosts.yml": f"oauth_token: {TOKEN}",
        ".git-credentials": f"https://me:{TOKEN}@example.com",
        ".netrc": f"password {TOKEN}",
        ".npmrc": f"_authToken={TOKEN}",
        ".aws/credentials": TOKEN,
        ".kube/config": TOKEN,
        "src/team/app/.git/config": f"url = https://{TOKEN}@example.com/a",
        ".claude/projects/-home-me/1/subagents/2.jsonl": json.dumps({"text": TOKEN}),
        ".docker/config.json": base64.b64encode(f"me:{TOKEN}".encode()).decode(),
        ".bashrc": base64.b64encode(f"a:{TOKEN}".encode()).decode(),
        ".zshrc": base64.encodebytes(f"{'x' * 40}{TOKEN}".encode()).decode(),
    }
    paths = {write(user.home / name, text) for name, text in texts.items()}
    write(user.home / ".pypirc", TOKEN[::-1])
    os.mkfifo(user.home / ".pgpass")
    assert {path for path, _ in find(user).found} == paths


def test_a_secret_is_found_at_any_offset_of_a_long_file(user, monkeypatch):
    monkeypatch.setattr(secret_copies, "_CHUNK_BYTES", 64)
    noise = base64.b64encode(random.Random(1).randbytes(300)).decode()
    paths = [user.home / f".codex/sessions/{offset}" for offset in range(200)]
    for offset, path in enumerate(paths):
        write(path, noise[:offset] + TOKEN + noise[offset:] * (offset % 2))
    assert {path for path, _ in find(user).found} == set(paths)


def test_what_the_time_did_not_allow_is_named(user, monkeypatch):
    monkeypatch.setattr(secret_copies, "SEARCH_SECONDS", 0)
    path = write(user.home / ".codex/sessions/1.jsonl", TOKEN)
    assert str(path) in find(user).shortfall
