"""What a server, the launcher and the agent can each do, with real accounts."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from ecl_sidecar import linux
from ecl_sidecar.admin.packages.programs import past_hidden_links
from harness.client import code_of, eventually, text_of
from harness.gateway import PUPPET, PYTHON, puppet
from harness.inside import alive, below, launcher_of, value
from harness.sdks import server_command

STUBBORN = """
import signal
signal_free = "trap '' TERM; exec sleep 1000"
subprocess.run(["setsid", "-f", "sh", "-c", signal_free], stdin=subprocess.DEVNULL)
threading.Thread(target=time.sleep, args=[1000], daemon=False).start()
"""


@pytest.fixture(scope="module")
def gateway(root, deploy_for_module):
    gateway = deploy_for_module(serve=False)
    for name in ("work", "reference"):
        as_agent(gateway, "sh", "-c", f"mkdir -m 700 {name} && echo mine > {name}/file")
    as_agent(gateway, "sh", "-c", "echo private > diary && chmod 755 .")
    shares = f'["{gateway.agent_home}/work", "{gateway.agent_home}/reference:ro"]'
    gateway.run("secret", "set", "q", "TOKEN", stdin="for-q-alone")
    claim = puppet(more=f'grant = "allow"\nshare = {shares}\nenv = {{MODE = "x"}}')
    gateway.declare(claim + puppet("q", more='grant = "allow"\nsecrets = ["TOKEN"]'))
    return gateway.serve({"OPERATORS_OWN": "setting"})


@pytest.fixture(scope="module")
def p(gateway):
    return gateway.client(env=os.environ | {"AGENTS_OWN": "key"})


def as_agent(gateway, *command, check=True):
    words = [*gateway.as_agent, *map(str, command)]
    options = {"cwd": gateway.agent_home, "env": {"PATH": "/usr/bin:/bin", "LC_ALL": "C"}}
    return subprocess.run(words, check=check, capture_output=True, text=True, **options)


def assert_unprivileged(status):
    fields = {
        name: rest.split() for name, _, rest in (s.partition(":") for s in status.split("\n"))
    }
    assert len(set(fields["Uid"])) == len(set(fields["Gid"])) == 1
    assert "0" not in fields["Uid"] + fields["Gid"]
    assert (fields["Groups"], fields["NoNewPrivs"]) == ([], ["1"])
    assert {int(fields[f"Cap{each}"][0], 16) for each in ("Inh", "Prm", "Eff", "Bnd", "Amb")} == {0}
    return int(fields["Uid"][0])


def test_each_part_has_its_own_account_and_no_privilege(gateway, p):
    look = "open('/proc/self/status').read()"
    statuses = [value(p, look), value(gateway.client("q"), look)]
    with open(f"/proc/{launcher_of(gateway).pid}/status") as launcher:
        statuses.append(launcher.read())
    assert len({gateway.agent.uid, *map(assert_unprivileged, statuses)}) == 4
    assert_unprivileged(value(p, "open('/proc/1/status').read()"))


def test_a_server_inherits_nothing(p):
    assert set(value(p, "list(os.environ)")) == {"HOME", "LANG", "LOGNAME", "MODE", "PATH", "USER"}
    links = "[os.readlink(f) for n in range(3, 999) if os.path.lexists(f := f'/proc/self/fd/{n}')]"
    assert [os.path.basename(each) for each in value(p, links)] == ["received"]
    assert len(value(p, "[name for name in os.listdir('/proc') if name.isdigit()]")) == 2
    assert value(p, "[attempt(open, f'/proc/1/{n}') for n in ('mem', 'environ')]") == ["EACCES"] * 2


def test_a_server_sees_its_own_home_and_temp_and_nobody_elses(gateway, p):
    write = "[attempt(open, f, 'w') for f in ('mine', '/tmp/p-only', '/var/tmp/p-only')]"
    assert value(p, write) == ["ok"] * 3
    assert not os.path.exists("/tmp/p-only")
    assert value(gateway.client("q"), "os.path.exists('/tmp/p-only')") is False
    assert value(p, f"sorted(os.listdir('{gateway.agent_home}'))") == ["reference", "work"]
    assert value(p, f"os.listdir('{gateway.home}') + os.listdir('..')") == ["servers", "p"]
    assert value(p, "os.listdir('/home') + os.listdir('/run')") == []
    assert value(gateway.client("q"), f"os.path.exists('{gateway.agent_home}')") is False
    assert value(p, "os.statvfs('/usr').f_flag & os.ST_RDONLY")


def test_a_server_cannot_reach_this_machines_services(p):
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(socket.AF_UNIX) as abstract:
        abstract.bind("")
        abstract.listen()
        tries = f"[attempt(socket.create_connection, {tcp.getsockname()}),"
        tries += f" attempt(socket.socket(socket.AF_UNIX).connect, {abstract.getsockname()})]"
        assert value(p, tries) == ["ECONNREFUSED"] * 2


def test_the_agent_cannot_signal_or_read_the_gateway(gateway, p):
    p.call("echo", text="x")
    for pid in (gateway.launcher.pid, *(each.pid for each in below(gateway))):
        said = as_agent(gateway, "sh", "-c", f"kill -0 {pid}; cat /proc/{pid}/environ", check=False)
        assert "not permitted" in said.stderr and "Permission denied" in said.stderr
    for name in ("keys", "secrets", "evidence", "servers/p", "claim.lock"):
        assert (gateway.home / name).exists()
        assert as_agent(gateway, "test", "-r", gateway.home / name, check=False).returncode == 1


def test_the_launcher_serves_only_the_agents_account(gateway):
    request = '{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"echo"}}\n'
    before = len(gateway.received())
    command = [*gateway.command, "connect", "p"]  # as root, which no file mode keeps out
    done = subprocess.run(command, input=request, capture_output=True, text=True, timeout=60)
    assert '"result"' not in done.stdout and gateway.agent.name in done.stdout + done.stderr
    assert len(gateway.received()) == before


def test_files_in_a_share_are_the_users(gateway, p):
    work, reference = gateway.agent_home / "work", gateway.agent_home / "reference"
    for name in ("new", "file"):
        p.call("write", path=str(work / name), text="from the server")
        status = (work / name).stat()
        assert (status.st_uid, status.st_gid) == (gateway.agent.uid, gateway.agent.gid)
        assert (work / name).read_text() == "from the server"
    assert text_of(p.call("read", path=str(reference / "file"))) == "mine\n"
    assert value(p, f"attempt(open, '{reference}/file', 'w')") == "EROFS"
    (work / "link").symlink_to(gateway.agent_home / "diary")
    assert value(p, f"attempt(open, '{work}/link')") == "ENOENT"


def test_a_share_swapped_for_a_link_gains_nothing(gateway, p):
    p.call("echo", text="started")
    as_agent(gateway, "sh", "-c", f"mv reference was && ln -s {gateway.home}/keys reference")
    try:
        for client in p, gateway.client():
            refusal = client.call("echo", text="x")
            assert code_of(refusal) == -31008 and "symbolic link" in refusal["error"]["message"]
        assert "another name for" in gateway.run("review", "p", "--yes", check=False).stderr
    finally:
        as_agent(gateway, "sh", "-c", "rm reference && mv was reference")


@pytest.mark.parametrize(
    ("replace", "ttl"),
    [("mv 'a/b é' a/old", 0), ("rm -r 'a/b é'", 10_000), ("mv a old", 10_000)],
    ids=["moved", "deleted", "parent-moved"],
)
@pytest.mark.parametrize("hidden", [True, False], ids=["in-a-home", "in-sight"])
def test_a_replaced_share_is_noticed_before_the_next_call(gateway, replace, ttl, hidden):
    if not hidden:
        linux.mount("tmpfs", "/srv", "mode=755")
    base = Path(tempfile.mkdtemp(dir=gateway.agent_home if hidden else "/srv"))
    try:
        os.chown(base, gateway.agent.uid, gateway.agent.gid)
        base.chmod(0o755)
        share, make = base / "a/b é", "mkdir -p 'a/b é' && echo %s > 'a/b é/file'"
        as_agent(gateway, "sh", "-c", f"cd {base} && {make % 'old'}")
        options = ["--share", share, "--grant", "allow", "--yes"]
        gateway.run("add", "s", *options, "--", PYTHON, "-IS", PUPPET)
        gateway.instruct("s", ttlMs=ttl)
        client = gateway.client("s")
        value(client, "1", "os.environ['SAME_PROCESS'] = 'yes'")
        as_agent(gateway, "sh", "-c", f"cd {base} && touch 'a/b é/more' && mv 'a/b é/more' a")
        assert value(client, "os.environ['SAME_PROCESS']")
        as_agent(gateway, "sh", "-c", f"cd {base} && {replace} && {make % 'new'}")
        assert text_of(client.call("read", path=str(share / "file"))) == "new\n"
        client.call("write", path=str(share / "written"), text="here")
        assert (share / "written").read_text() == "here"
    finally:
        gateway.run("remove", "s", check=False)
        if not hidden:
            subprocess.run(["umount", "--lazy", "/srv"], check=True)


def test_a_share_is_not_attached_through_a_link(gateway):
    """The swap may also come between taking a share and putting it in the server's view."""
    (link := gateway.folder / "link").symlink_to(gateway.agent_home)
    tree = linux.clone_tree(str(gateway.agent_home / "work"))
    with pytest.raises(OSError, match="symbolic links"):
        linux.attach_tree(tree, f"{link}/reference")
    os.close(tree)


def test_git_takes_a_shared_repository_as_its_own(gateway):
    repository = gateway.agent_home / "repository"
    as_agent(gateway, "sh", "-c", "git init -q repository && echo 1 > repository/a")
    options = ["--share", repository, "--grant", "allow", "--yes"]
    gateway.run("add", "git", *options, "--", *server_command("git"))
    client = gateway.client("git")
    assert "Untracked" in text_of(client.call("git_status", repo_path=str(repository)))
    client.call("git_add", repo_path=str(repository), files=["a"])
    client.call("git_commit", repo_path=str(repository), message="by the server")
    assert "by the server" in as_agent(gateway, "git", "-C", repository, "log").stdout
    assert {each.lstat().st_uid for each in repository.rglob("*")} == {gateway.agent.uid}


def test_a_filesystem_without_idmapped_mounts_is_reported_at_add(gateway):
    (folder := gateway.folder / "ram").mkdir()
    linux.mount("ramfs", str(folder))
    try:
        failed = gateway.run("add", "r", "--share", folder, "--yes", "--", PYTHON, check=False)
    finally:
        subprocess.run(["umount", folder], check=True)
    assert failed.returncode == 1 and "no idmapped mounts" in failed.stderr
    assert not (gateway.home / "servers" / "r").exists()


def test_a_forgotten_share_is_pointed_out(gateway):
    command = ["--", "/bin/ls", gateway.agent_home / "work"]
    failed = gateway.run("add", "forgot", "--yes", *command, check=False).stderr
    assert f"It cannot see what is in {gateway.agent_home}/work." in failed


def test_a_program_is_found_past_each_link_that_a_server_cannot_see(tmp_path):
    home, system = tmp_path / "home", tmp_path / "system"
    for folder in (home / "bin", home / "venv/bin", system):
        folder.mkdir(parents=True)
    for file in (home / "venv/pyvenv.cfg", home / "venv/bin/tool", system / "python"):
        file.touch()
    (home / "venv/bin/python").symlink_to(system / "python")
    (home / "bin/tool").symlink_to("../venv/bin/tool")
    (home / "bin/circle").symlink_to("circle")
    (system / "tool").symlink_to(home / "bin/tool")
    (system / "python3").symlink_to("python")
    for named, seen in {
        "home/bin/tool": "home/venv/bin/tool",
        "system/tool": "home/venv/bin/tool",
        "home/venv/bin/python": "home/venv/bin/python",  # or it would lose its environment
        "system/python3": "system/python3",
        "home/bin/circle": "home/bin/circle",
    }.items():
        *_, last = past_hidden_links(str(tmp_path / named), [str(home)])
        assert last == str(tmp_path / seen)


def test_the_spawner_holds_no_library_that_reads_messages_or_keys(gateway, p):
    assert text_of(gateway.client("q").call("echo", text="started")) == "started"
    heavy = ("cryptography", "nacl", "jiter", "uvloop", "sqlite", "_ssl", "psutil")

    def loaded(pid):
        return {name for name in heavy if name in Path(f"/proc/{pid}/maps").read_text()}

    assert {"cryptography", "jiter"} <= loaded(launcher_of(gateway).pid)
    assert not loaded(gateway.launcher.pid)


LEAF_MODULES = "__main__ claim claim.launch clock errors files instance linux paths process"
REPORT_MODULES = """
import atexit, sys
atexit.register(lambda: print("modules:", *sys.modules))  # no forked child runs this
from ecl_sidecar.__main__ import main
main()
"""


def test_root_loads_only_the_spawner_and_its_leaf_modules(root, deploy):
    gateway = deploy(serve=False)
    gateway.run("secret", "set", "p", "TOKEN", stdin="for-p-alone")
    gateway.declare(puppet(more='grant = "allow"\nsecrets = ["TOKEN"]'))
    command = gateway.command
    # This spelling of --home is read by click, which must not stay loaded either.
    gateway.command = [sys.executable, "-c", REPORT_MODULES, f"--home={gateway.home}"]
    gateway.serve().command = command
    assert text_of(gateway.client().call("echo", text="started")) == "started"
    gateway.stop()
    loaded = set(gateway.service_log().partition("modules:")[2].split())
    ours = {name.removeprefix("ecl_sidecar.") for name in loaded if name.startswith("ecl_sidecar.")}
    assert {name for name in ours if not name.startswith("spawner")} == set(LEAF_MODULES.split())
    others = {name.partition(".")[0] for name in loaded if name[0] != "_"}
    others -= {*sys.stdlib_module_names, "sitecustomize", "typing_extensions"}
    assert others == {"ecl_sidecar", "msgspec"}


def test_code_that_the_agent_can_change_is_reported_and_gets_no_secret(gateway):
    as_agent(gateway, "cp", str(PUPPET), ".")
    as_agent(gateway, "sh", "-c", "mkdir bin && ln -s ../puppet.py bin/linked.py")
    command = ["--", PYTHON, gateway.agent_home / "bin/linked.py"]
    refused = gateway.run("add", "own", "--secret", "TOKEN", "--yes", *command, check=False)
    assert "can change its code" in refused.stderr
    shown = gateway.run("add", "own", "--yes", *command).stdout
    assert "Its code is not pinned" in shown and f"{gateway.agent.name} can change its" in shown


@pytest.mark.parametrize("separate", [True, False], ids=["separate", "same-account"])
def test_the_whole_tree_ends(request, deploy, separate):
    if separate:
        request.getfixturevalue("root")
    deaf = f'["/bin/sh", "-c", "trap \'\' TERM; exec \\"$@\\"", "sh", "{PYTHON}", "-IS",'
    gateway = deploy(separate=separate, serve=False)
    claim = puppet().replace(f'["{PYTHON}", "-IS",', deaf)
    gateway.declare(claim + f'code = ["{sys.base_prefix}", "{PUPPET}"]\n')
    gateway.evidence_is_sound = False  # the other tests check it; here the launcher is killed

    def start():
        before, client = set(below(gateway)), gateway.client()
        value(client, "1", STUBBORN)
        eventually(lambda: any(each.name() == "sleep" for each in alive(below(gateway))))
        return client, set(below(gateway)) - before

    gateway.serve()
    client, tree = start()
    client.close()
    eventually(lambda: not alive(tree))

    _, tree = start()
    launcher_of(gateway).send_signal(signal.SIGKILL)
    eventually(lambda: not alive(tree))
    gateway.launcher.wait(60)

    gateway.serve()
    _, tree = start()
    gateway.launcher.kill()  # the spawner
    eventually(lambda: not alive(tree))
