"""`wrap` and `unwrap` through the real commands, accounts and servers."""

import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import tomllib

import pytest

from ecl_sidecar.admin.wrap import jsonc
from harness.client import Client, text_of
from harness.gateway import PUPPET, PYTHON
from harness.sdks import MODULES, NODE
from tests.markers import needs_node

TOKEN, OTHER = "ghp_Zq81LmT5xw92KdPa70Yr", "sk-another-Value-991827"
ARGS = json.dumps(["-IS", str(PUPPET), "modern"])
RUN = f'"command": "{PYTHON}", "args": {ARGS}'


class Desk:
    """A gateway, and the home folder of the user whom it serves."""

    def __init__(self, gateway):
        self.gateway, self.home, self.written = gateway, gateway.agent_home, {}
        self.project = self.own(self.home / "project")

    def own(self, path):
        if not path.exists():
            self.own(path.parent)
            path.mkdir()
        if self.gateway.separate:
            os.lchown(path, self.gateway.agent.uid, self.gateway.agent.gid)
        return path

    def write(self, name, text):
        path = self.home / name
        self.own(path.parent)
        path.write_bytes(text.encode())
        self.written[self.own(path)] = text.encode()
        return path

    def start(self, *words, stdin=subprocess.DEVNULL, program=None):
        env = {"HOME": str(self.home), "PATH": os.environ["PATH"], "ROOTS_OWN": OTHER}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "stdin": stdin}
        command = [*(program or self.gateway.command), *map(str, words)]
        return subprocess.Popen(
            command, cwd=self.project, env=env, text=True, start_new_session=True, **pipes
        )

    def run(self, *words, status=0):
        process = self.start(*words)
        said = process.communicate()[0]
        assert process.returncode == status and "Traceback" not in said, said
        assert TOKEN not in said and OTHER not in said and "\x1b" not in said
        return said

    def claim(self):
        return tomllib.loads((self.gateway.home / "claim.toml").read_text())

    def changed(self):
        return [path for path, data in self.written.items() if path.read_bytes() != data]

    def ask(self, entry, expression):
        """What the server behind a config's entry makes of a Python expression."""
        client = Client([*self.gateway.as_agent, entry["command"], *entry["args"]])
        try:
            return text_of(client.call("run", code=f"result = text({expression})"))
        finally:
            client.close()


@pytest.fixture
def desk(deploy):
    return Desk(deploy(serve=False))


def servers(**entries):
    return '{"mcpServers": {' + ", ".join(f'"{n}": {{{e}}}' for n, e in entries.items()) + "}}"


def entries_in(path):
    data = jsonc.loads(path.read_text("utf-8-sig"))
    return data.get("mcpServers") or data["servers"]


@pytest.mark.parametrize("separate", [True, False])
def test_all_six_clients_there_and_back(deploy, private_machine, separate):
    if separate and not private_machine:
        pytest.skip("separate accounts need root")
    desk = Desk(deploy(separate=separate, serve=False))
    same = f'{RUN}, "env": {{"GITHUB_TOKEN": "{TOKEN}", "LOG_LEVEL": "verbose"}}'
    desktop = desk.write(".config/Claude/claude_desktop_config.json", "\ufeff" + servers(hub=same))
    local = {"projects": {str(desk.project): json.loads(servers(hub=same))}, "theme": "dark"}
    desk.write(".claude.json", json.dumps(local, indent=2))
    desk.write(".gemini/settings.json", "// mine\n" + servers(hub=same + ', "timeout": 9000'))
    cursor = desk.write(".cursor/mcp.json", servers(hub=same.replace(TOKEN, OTHER)))
    desk.write("project/.env", f"PORT=8080\r\nexport API_KEY='{OTHER}' # mine\r\n")
    desk.own(desk.project / "notes")
    editor = desk.write(
        "project/.vscode/mcp.json",
        f'{{\r\n\t// above\r\n\t"servers": {{\r\n\t\t"my notes/1": {{\r\n\t\t\t"type": "stdio",\r\n'
        f'\t\t\t"command": "{PYTHON}", // beside\r\n'
        f'\t\t\t"args": {ARGS[:-1]}, "${{workspaceFolder}}/notes"],\r\n'
        '\t\t\t"envFile": "${workspaceFolder}/.env",\r\n\t\t},\r\n\t},\r\n}\r\n',
    )
    codex = desk.write(
        ".codex/config.toml",
        f'model = "x"\n\n[mcp_servers.hub] # mine\ncommand = "{PYTHON}"\nargs = {ARGS}\n'
        f'\n[mcp_servers.hub.env]\nGITHUB_TOKEN = "{TOKEN}"\nLOG_LEVEL = "verbose"\n'
        "\n# About the next table\n[tui]\nanimations = false\n",
    )
    backup = desk.write(".claude/backups/.claude.json.backup.1", json.dumps(local))
    desk.write(".codex/config.toml.bak", codex.read_text())
    desk.write(".bash_history", f"claude mcp add -e GITHUB_TOKEN={TOKEN} hub\n")
    desk.write(".config/Code/User/settings.json", f'{{\n// "token": "{OTHER}"\n}}')
    empty = desk.claim()
    preview = desk.run("wrap", "--dry-run")
    assert f"keep its data in {desk.gateway.home}/servers/hub. Any in {desk.home}" in preview
    assert "moves to the broker" in preview and str(backup) in preview
    desk.run("wrap", status=1)  # nobody is there to agree
    assert not desk.changed() and desk.claim() == empty

    desk.run("wrap", "--yes", "--grant", "allow")
    declared = desk.claim()["servers"]
    assert sorted(declared) == ["hub", "hub-2", "my-notes-1"]
    assert declared["my-notes-1"]["share"] == [str(desk.project / "notes")]
    assert len(desk.changed()) == len(desk.written)
    for path in desk.gateway.folder.rglob("*"):
        if path.is_file():
            assert TOKEN.encode() not in path.read_bytes(), path
            assert OTHER.encode() not in path.read_bytes(), path
    assert (desk.gateway.home / "wrapped.sealed").stat().st_mode & 0o777 == 0o600
    assert desktop.stat().st_uid == desk.home.stat().st_uid
    assert desktop.read_text().startswith("\ufeff")
    assert all(each in editor.read_text() for each in ("// above", "// beside", '"stdio"'))
    assert editor.read_bytes().count(b"\n") == editor.read_bytes().count(b"\r\n")
    assert "# mine" in codex.read_text() and "# About the next table\n[tui]" in codex.read_text()

    desk.gateway.serve()
    backwards = "os.environ['GITHUB_TOKEN'][::-1]"  # or it would be masked
    assert (
        desk.ask(tomllib.loads(codex.read_text())["mcp_servers"]["hub"], backwards) == TOKEN[::-1]
    )
    assert desk.ask(entries_in(cursor)["hub"], backwards) == OTHER[::-1]
    writing = "str(open(sys.argv[2] + '/new', 'w').write(os.environ['PORT']))"
    desk.ask(entries_in(editor)["my notes/1"], writing)
    assert (desk.project / "notes/new").read_text() == "8080"

    wrapped = {path: path.read_bytes() for path in desk.written}
    assert "Nothing to wrap" in desk.run("wrap", "--yes")
    assert wrapped == {path: path.read_bytes() for path in desk.written}

    assert f"wrapped is in {desk.gateway.home}/servers/hub." in desk.run("unwrap", "--yes")
    assert not desk.changed()
    assert desk.claim() == empty
    assert desk.gateway.json("secret", "list") == []
    assert "Nothing to unwrap" in desk.run("unwrap", "--yes")


def test_clients_with_their_own_words_for_an_entry_there_and_back(desk):
    entry = {"type": "local", "command": [PYTHON, *json.loads(ARGS)], "environment": {"T": TOKEN}}
    opencode = desk.write(".config/opencode/opencode.json", json.dumps({"mcp": {"a": entry}}))
    goose = desk.write(
        ".config/goose/config.yaml",
        f"extensions:\n  a:\n    type: stdio\n    cmd: {PYTHON}\n    args: {ARGS}\n"
        f"    envs:\n      T: {TOKEN}\n",
    )
    desk.run("wrap", "--yes")
    assert list(desk.claim()["servers"]) == ["a"]
    entry = json.loads(opencode.read_text())["mcp"]["a"]
    assert entry == {"type": "local", "command": [*entry["command"][:-2], "connect", "a"]}
    assert TOKEN not in goose.read_text() and '"connect", "a"]' in goose.read_text()
    desk.run("unwrap", "--yes")
    assert not desk.changed()


def test_a_failing_server_is_left_and_unwrap_survives_edits(desk):
    real = desk.write(
        "dotfiles/mcp.json",
        servers(
            dies=f'"command": "/bin/false", "env": {{"TOKEN": "{OTHER}"}}',
            good=f'{RUN}, "env": {{"TOKEN": "{TOKEN}"}}',
            leaks=f'"command": "/bin/true", "args": ["--api-key", "{OTHER}"]',
            off=f'{RUN}, "disabled": true, "env": {{"TOKEN": "{OTHER}"}}',
            **{"\\u001b[2J": '"command": "\\u001b[2J"'},
        ),
    )
    real.chmod(0o600)
    link = desk.own(desk.home / ".cursor") / "mcp.json"
    link.symlink_to(real)
    profile = desk.write(".bashrc", f"export GH_TOKEN={TOKEN}\n")  # other programs need it
    desk.write(".gemini/settings.json", "{ broken")
    before = entries_in(real)
    said = desk.run("wrap", "--yes", status=1)
    assert f"{profile}: TOKEN of good" in said and "--plain=--api-key" in said
    assert "settings.json is not valid JSON" in said and "though it is disabled" in said
    assert desk.changed() == [real]
    after = entries_in(real)
    assert [name for name in before if before[name] != after[name]] == ["good"]
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o600
    assert list(desk.claim()["servers"]) == ["good"]
    assert [row["server"] for row in desk.gateway.json("secret", "list")] == ["good"]

    after["renamed"] = after.pop("good") | {"timeout": 5}
    real.write_text(json.dumps({"mcpServers": after, "new": 1}, indent=4))
    desk.gateway.run("secret", "set", "good", "TOKEN", stdin="rotated-value")
    desk.run("unwrap", "--yes")
    before["renamed"] = before.pop("good") | {"timeout": 5}
    assert json.loads(real.read_text()) == {"mcpServers": before, "new": 1}
    assert [row["state"] for row in desk.gateway.json("secret", "list")] == ["unused"]


def test_a_config_gets_nothing_of_roots(root, desk):
    closed = desk.gateway.folder / "closed"
    (closed / "node_modules").mkdir(parents=True)
    closed.chmod(0o700)
    (closed / "env").write_text(f"NAME={OTHER}\n")
    (closed / "node_modules/program").touch(0o755)
    (closed / "mcp.json").write_text(servers(hidden=RUN))
    script = desk.write("bin/script", f"#!{closed}/node_modules/program\n")
    script.chmod(0o755)
    desk.own(desk.home / ".gemini").joinpath("settings.json").symlink_to(closed / "mcp.json")
    os.mkfifo(desk.home / ".claude.json")
    desk.write(
        ".cursor/mcp.json",
        servers(
            file=f'{RUN}, "envFile": "{closed}/env"',
            variable=f'{RUN}, "env": {{"TOKEN": "${{env:ROOTS_OWN}}"}}',
            interpreter=f'"command": "{script}"',
        ),
    )
    said = desk.run("wrap", "--yes", status=1)
    assert said.count("Permission denied") == 3 and "hidden" not in said
    assert "not an ordinary file" in said and "secret set variable TOKEN" in said
    assert not desk.changed() and not desk.claim().get("servers")
    # The same holds if the script is changed later, and `add` or `review` comes to it.
    assert "Permission denied" in desk.run("add", "later", "--yes", "--", script, status=1)


def test_a_link_gets_nothing_written_that_the_user_could_not_write(root, desk):
    entry = servers(a=f'{RUN}, "env": {{"TOKEN": "{TOKEN}"}}')
    desk.write(".cursor/mcp.json", entry)
    links = {".claude.json": "config", ".cursor/mcp.json.bak": "backup"}
    for link, name in links.items():
        (desk.gateway.folder / name).write_text(entry)
        (desk.home / link).symlink_to(desk.gateway.folder / name)
    said = desk.run("wrap", "--yes", status=1)
    assert "cannot change that file" in said and "backup: TOKEN of a" in said
    assert all((desk.gateway.folder / name).read_text() == entry for name in links.values())

    # Nor if the link appears between `wrap` and `unwrap`.
    config, roots = desk.home / ".cursor/mcp.json", desk.gateway.folder / "config"
    roots.write_text(wrapped := config.read_text())
    config.unlink()
    config.symlink_to(roots)
    assert "Permission denied" in desk.run("unwrap", "--yes", status=1)
    assert roots.read_text() == wrapped and list(desk.claim()["servers"]) == ["a"]


NOTING_WHO_PARSES = """
import os, sys
from ecl_sidecar.admin.wrap import documents, env_files, convert
def noted(parse):
    return lambda *a: (os.write(2, b"parsed as %d\\n" % os.geteuid()), parse(*a))[1]
documents.Document.__init__ = noted(documents.Document.__init__)
convert.assignments = env_files.assignments = noted(env_files.assignments)
from ecl_sidecar.cli.main import main
main()
"""


def test_root_parses_none_of_the_agents_files(root, desk):
    with_env_file(desk, "a")
    desk.write(".claude.json", f'{{\n// {TOKEN}\n"projects": {{}}}}')
    program = [sys.executable, "-c", NOTING_WHO_PARSES, *desk.gateway.command[1:]]
    for words in ["wrap", "--yes"], ["verify-claim"], ["unwrap", "--yes"]:
        said = desk.start(*words, program=program).communicate()[0]
        assert set(re.findall(r"parsed as (\d+)", said)) == {str(desk.gateway.agent.uid)}, said
    assert not desk.changed()


KILLED_AT_A_WRITE = """
import os, sys
from ecl_sidecar.cli.main import commands
left, replace = int(sys.argv.pop(1)), os.replace
def counted(*paths):
    global left
    if (left := left - 1) < 0:
        os.kill(os.getpid(), 9)
    replace(*paths)
os.replace = counted
commands()
"""


@pytest.mark.parametrize(("wrap_writes", "unwrap_writes"), [(3, 1), (7, 3)])
def test_a_killed_run_loses_nothing(desk, wrap_writes, unwrap_writes):
    def killed(command, writes):
        script = [sys.executable, "-c", KILLED_AT_A_WRITE, str(writes)]
        process = desk.start(command, "--yes", program=[*script, *desk.gateway.command[1:]])
        said = process.communicate()[0]
        assert process.returncode == -signal.SIGKILL, said

    entry = servers(a=f'{RUN}, "env": {{"TOKEN": "{TOKEN}"}}')
    for name in (".claude.json", ".claude.json.backup", ".cursor/mcp.json"):
        desk.write(name, entry)
    killed("wrap", wrap_writes)
    desk.run("wrap", "--yes")
    assert list(desk.claim()["servers"]) == ["a"]
    assert not any(TOKEN in path.read_text() for path in desk.written)
    killed("unwrap", unwrap_writes)
    desk.run("unwrap", "--yes")
    assert not desk.changed() and "servers" not in desk.claim()
    assert desk.gateway.json("secret", "list") == []


def test_a_value_is_asked_for_and_an_edit_made_meanwhile_is_kept(desk):
    entry = f'{RUN}, "env": {{"TOKEN": "${{input:token}}"}}'
    config = desk.write("project/.vscode/mcp.json", f'{{"servers": {{"a": {{{entry}}}}}}}')
    keyboard, terminal = pty.openpty()
    with desk.start("wrap", "--grant", "allow", stdin=terminal) as process:
        said = ""
        for question, answer in ("[y/N]", "y"), ("for a:", TOKEN), ("Sign this?", "y"):
            while not said.endswith(question):
                said += (character := process.stdout.read(1))
                assert character, said
            config.write_text(config.read_text() + "\n// meanwhile")
            os.write(keyboard, f"{answer}\n".encode())
        said += process.stdout.read()
    os.close(keyboard)
    os.close(terminal)
    assert process.returncode == 0, said
    assert config.read_text().count("// meanwhile") == 3
    assert entries_in(config)["a"]["args"][-2:] == ["connect", "a"]
    assert desk.gateway.json("secret", "list")[0]["state"] == "in use"


def with_env_file(desk, *names):
    """Entries that take their secret from one file, which is not where `.env` files usually are."""
    file = desk.write("keys/vars", f"PORT=8080\nTOKEN={TOKEN}\n")
    entries = {name: f'{RUN}, "envFile": "{file}", "env": {{"NAME": "{name}"}}' for name in names}
    return file, desk.write(".cursor/mcp.json", servers(**entries))


def test_a_run_killed_before_it_empties_an_env_file_is_finished(desk):
    file, config = with_env_file(desk, "a")
    kill = "import os, ecl_sidecar.cli.wrap as w; w._move_env_lines = lambda *_: os._exit(9)\n"
    script = [sys.executable, "-c", f"{kill}from ecl_sidecar.cli.main import main; main()"]
    with desk.start("wrap", "--yes", program=[*script, *desk.gateway.command[1:]]) as process:
        assert process.communicate()[0] and process.returncode == 9
    assert desk.changed() == [config]
    assert f"{file}: TOKEN of a" in desk.run("wrap", "--yes", "--keep-env-files", status=1)
    if desk.gateway.separate:
        assert f"{file} holds the secret TOKEN of a" in desk.run("verify-claim", status=1)
    assert f"TOKEN will be taken out of {file}" in desk.run("wrap", "--yes")
    assert TOKEN not in file.read_text()

    # With its entry deleted and its server removed, the ledger has the only copy.
    config.unlink()
    assert "unwrap --only a" in desk.run("remove", "a")
    desk.run("unwrap", "--yes")
    assert file.read_bytes() == desk.written[file]


def test_an_env_file_gets_its_secret_back_whatever_became_of_it(desk):
    file, _ = with_env_file(desk, "a", "b")
    desk.run("wrap", "--yes")
    file.unlink()
    assert f"{file} is gone" in desk.run("unwrap", "--yes", "--only", "a", status=1)
    desk.write("keys/vars", "PORT=9090")  # without the comment that marked the place
    desk.run("unwrap", "--yes", "--only", "a")
    assert file.read_text() == f"PORT=9090\nTOKEN={TOKEN}\n"
    desk.write("keys/vars", "TOKEN=a-newer-value\n")
    desk.run("unwrap", "--yes")
    assert file.read_text() == "TOKEN=a-newer-value\n"


@needs_node
def test_the_memory_servers_data_follows_it_both_ways(desk):
    name = "@modelcontextprotocol/server-memory"
    package = desk.own(desk.home / "lib/node_modules" / name / "dist").parent
    shutil.copytree(MODULES / name, package, dirs_exist_ok=True)
    desk.own(package / "dist")
    entry = {"command": NODE, "args": [str(package / "dist/index.js")]}
    subprocess.run(["cp", "-rn", MODULES, desk.home / "lib"], check=True)  # its dependencies
    config = desk.write(".cursor/mcp.json", json.dumps({"mcpServers": {"memory": entry}}))

    def remember(word):
        """Through whatever the config now says. Returns all that the server knows."""
        now = entries_in(config)["memory"]
        client = Client([*desk.gateway.as_agent, now["command"], *now["args"]], "legacy")
        entity = {"name": word, "entityType": "word", "observations": []}
        client.call("create_entities", entities=[entity])
        graph = json.loads(text_of(client.call("read_graph")))
        client.close()
        return [each["name"] for each in graph["entities"]]

    remember("before")
    original = (package / "dist/memory.jsonl").read_bytes()
    desk.run("wrap", "--yes", "--grant", "allow")
    desk.gateway.serve()
    assert remember("wrapped") == ["before", "wrapped"]
    desk.run("unwrap", "--yes")
    assert remember("after") == ["before", "wrapped", "after"]
    desk.run("wrap", "--yes", "--grant", "allow")  # now both sides have a file
    assert remember("again") == ["before", "wrapped", "after", "again"]
    if desk.gateway.separate:
        assert (package / "dist/memory.jsonl.kept-1").read_bytes() == original
        os.chown(package / "dist", 0, 0)  # as `sudo npm install -g` leaves it
        assert "point MEMORY_FILE_PATH at that" in desk.run("unwrap", "--yes")
        assert "again" in (desk.home / "ecl-sidecar-data/memory/memory.jsonl").read_text()
