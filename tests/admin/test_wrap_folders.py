"""The project, working folder and files that `wrap` chooses for an entry."""

import json
import os
import pwd

import pytest

from ecl_sidecar.admin.packages.loaded_code import loaded_by
from ecl_sidecar.admin.wrap.configs import find_configs, scan_configs
from ecl_sidecar.admin.wrap.convert import Overrides, convert
from ecl_sidecar.admin.wrap.server_data import find_data
from ecl_sidecar.admin.wrap.user import AgentUser
from ecl_sidecar.claim.launch import Launch, Projects
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Account

USER, PROJECT = ".claude.json", "src/app/.mcp.json"
DESKTOP = ".config/Claude/claude_desktop_config.json"
GIT = {"command": "uvx", "args": ["mcp-server-git"]}


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in "src/app/server.py", ".aws/config", ".kube/config", "test.db":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("text\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def user():
    return AgentUser(Account(pwd.getpwuid(os.geteuid()).pw_name, os.geteuid(), os.getegid()))


def converted(home, config, entry, **options):
    (home / config).parent.mkdir(parents=True, exist_ok=True)
    (home / config).write_text(json.dumps({"mcpServers": {"a": entry}}))
    configs = find_configs(user(), [home / "src/app"])
    [found] = scan_configs(user(), {home / config: configs[home / config]}).entries
    return convert(found, user(), Overrides(**options))


@pytest.mark.parametrize(
    ("config", "entry", "projects", "share", "cwd"),
    [
        (USER, GIT, ["src"], [], None),
        (PROJECT, GIT, ["src"], [], None),
        (DESKTOP, GIT, [], ["src"], None),
        (
            USER,
            {"command": "uvx", "args": ["mcp-server-git", "-r", "~/src/app"]},
            [],
            ["src/app"],
            None,
        ),
        (USER, {"command": "uvx", "args": ["other"]}, [], [], None),
        (USER, {"command": "uvx", "args": ["other", "--root=."]}, ["src"], [], None),
        (USER, {"command": "uvx", "args": ["other", "${CLAUDE_PROJECT_DIR}"]}, ["src"], [], None),
        (USER, GIT | {"cwd": "~/src/app"}, [], ["src/app"], "src/app"),
        (PROJECT, {"command": "sh", "args": ["server.py"]}, [], ["src/app"], "src/app"),
        (
            USER,
            {"command": "uvx", "args": ["a"], "env": {"AWS_PROFILE": "w"}},
            [],
            [".aws:ro"],
            None,
        ),
    ],
)
def test_an_entry_gets_the_folders_that_it_works_on(home, config, entry, projects, share, cwd):
    server = converted(home, config, entry).server
    assert server.projects == tuple(str(home / each) for each in projects)
    assert server.share == tuple(str(home / each) for each in share)
    assert server.cwd == (cwd and str(home / cwd))


@pytest.mark.parametrize(
    ("line", "counts"),
    [("python3 -m a", True), ("node a.js", True), ("bun /a.js", True), ("python3 -u /a.py", False)],
)
def test_a_project_counts_as_code_where_the_command_loads_from_it(line, counts):
    command = tuple(f"/opt/bin/{line}".split())
    launch = Launch(name="a", command=command, projects=Projects(("/srv/src",), "/none", True))
    assert ("/srv/src" in loaded_by(launch)) == counts


def test_without_a_folder_of_projects_it_asks_for_one(home):
    (home / "src").rename(home / "elsewhere")
    with pytest.raises(Problem, match="--projects"):
        converted(home, USER, GIT)
    assert converted(home, USER, GIT, projects=["/srv"]).server.projects == ("/srv",)


def test_a_credential_file_is_offered_to_the_broker(home):
    entry = {"command": "uvx", "args": ["a"], "env": {"KUBECONFIG": f"{home}/.kube/config"}}
    assert "--broker-files" in converted(home, USER, entry).notes[0]
    moved = converted(home, USER, entry, broker_files=True)
    assert moved.secrets == {"KUBECONFIG": "text\n"} and not moved.server.share
    assert moved.server.secret_files == {"KUBECONFIG": "~/.kube/config"}


def test_a_database_in_the_home_itself_moves_with_its_server(home):
    entry = {"command": "uvx", "args": ["mcp-server-sqlite", "--db-path", "~/test.db"]}
    server = converted(home, USER, entry).server
    [link] = find_data(user(), server, None, trial=False)
    assert (link.direct, link.exists, link.gateway) == (home / "test.db", True, "test.db")
    assert server.args[-1] == "~/test.db" and not server.share


def test_a_project_directly_in_the_home_does_not_open_the_home(home, monkeypatch):
    (app := home / "app").mkdir()
    monkeypatch.chdir(app)
    assert converted(home, DESKTOP, GIT).server.share == (str(app), f"{home}/src")
    assert converted(home, USER, GIT).server.projects == (f"{app}:itself", f"{home}/src")
    assert converted(home, "app/.mcp.json", GIT).server.projects == (f"{app}:itself",)


def test_the_user_is_told_that_a_server_loses_local_hosts(home):
    entry = {"command": "uvx", "args": ["mcp-server-fetch"]}
    assert any("--network a=any" in each for each in converted(home, USER, entry).notes)
    assert not any("localhost" in e for e in converted(home, USER, entry, network="any").notes)


def test_a_folder_is_not_both_a_read_only_and_a_writable_volume(home):
    args = ["run", "-v", "~/src:/in:ro", "-v", "~/src:/out", "image"]
    with pytest.raises(Problem, match="both read-only and writable"):
        converted(home, USER, {"command": "docker", "args": args})


@pytest.mark.parametrize("command", [["uvx", "other"], ["python3", "-m", "other"]])
def test_starting_in_the_home_does_not_open_it(home, command):
    found = converted(home, USER, {"command": command[0], "args": command[1:], "cwd": "~"})
    assert not (found.server.share or found.server.code or found.server.cwd)
    assert f"It will start in its own home, not in {home}." in found.notes
