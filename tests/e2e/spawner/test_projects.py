"""A connection's project, and what a server finds in its home."""

import json
import os
import pwd
import subprocess
import sys

import pytest

from ecl_sidecar.claim.launch import Launch, Projects
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Instance
from ecl_sidecar.paths import Layout
from ecl_sidecar.relay.project import project_folders
from ecl_sidecar.spawner import sandbox
from ecl_sidecar.spawner.project import with_project
from harness.client import text_of
from harness.gateway import PUPPET, puppet
from harness.inside import value

FILES = """
mkdir -p src/one/lib src/two app/lib .ssh .aws other
echo region > .aws/config; ln -s ../other src/link
cd src/one; git init -q; git -c user.name=A -c user.email=a@example.com commit -qm 1 --allow-empty
git worktree add -q ../tree; git clone -q . ../../main
git -C ../../main worktree add -q ../src/stray
"""
TOKEN = "r7Kq2mXw9ZpL4vNc8TbY3hJd"


@pytest.fixture(scope="module")
def gateway(root, deploy_for_module):
    gateway = deploy_for_module(serve=False)
    home = gateway.agent_home
    subprocess.run([*gateway.as_agent, "sh", "-ec", FILES], cwd=home, check=True)
    (team := gateway.folder / "team").mkdir()
    group = f"team-{gateway.agent.name}"
    subprocess.run(["/usr/sbin/groupadd", "-U", gateway.agent.name, group], check=True)
    subprocess.run(["chown", f"root:{group}", team], check=True)
    team.chmod(0o2770)
    gateway.run("secret", "set", "q", "CACHE", stdin=json.dumps({"access_token": TOKEN}))
    more = f"""grant = "allow"
        share = ["{home}/.aws", "{team}"]
        projects = ["~/src:ro"]
        cwd = "{team}"
        code = ["{sys.base_prefix}", "{PUPPET}"]
        secrets = ["CACHE"]
        secret_files.CACHE = "~/.aws/cache"
    """
    # A runner with secrets may not start in a project, so this one has a program of its own.
    (program := gateway.folder / "server").write_text(
        "#!/bin/sh\nexec " + " ".join(json.loads(puppet().split("\n")[1].partition("=")[2]))
    )
    program.chmod(0o755)
    own = f'[servers.q]\ncommand = ["{program}"]\n{more}'
    gateway.declare(puppet(more='grant = "allow"\nprojects = ["~/src", "~/app:itself"]') + own)
    return gateway.serve()


def test_a_connection_gets_only_its_own_project_and_the_evidence_names_it(gateway):
    src = gateway.agent_home / "src"
    look = f"os.getcwd(), sorted(os.listdir('{src}')), attempt(os.mkdir, 'made')"
    for start, top in ("one/lib", "one"), ("two", "two"):
        client = gateway.client(cwd=src / start)
        assert value(client, f"[{look}]") == [str(src / start), [top], "ok"]
        assert value(client, f"attempt(os.rename, 'made', '{src}/{top}/moved')") == "ok"
        assert (src / top / "moved").stat().st_uid == gateway.agent.uid
    # Only the first line of a connection can name one.
    client.post(method="ecl-sidecar/project", params={"folders": [str(src / "one")]})
    assert value(client, "os.getcwd()") == str(src / "two")
    calls = [each for each in gateway.json("log") if each.get("server") == "p"]
    assert any(f"{src}/one/lib" in gateway.run("show", each["id"]).stdout for each in calls)


def test_a_worktree_has_its_repository_and_not_the_main_checkout(gateway):
    src = gateway.agent_home / "src"
    git = "subprocess.getoutput('git log --format=%s; git config gc.worktreePruneExpire')"
    seen = value(gateway.client(cwd=src / "tree"), f"[{git}, os.listdir('{src}/one')]")
    assert seen == ["1\nnever", [".git"]]


def test_outside_a_project_the_agent_is_told_why(gateway):
    client = gateway.client(cwd=gateway.agent_home / "other")
    assert client.request("tools/list")["result"]["tools"]
    message = client.call("run", code="")["error"]["message"]
    assert f"not beneath {gateway.agent_home}/src" in message and "--projects" in message


@pytest.mark.parametrize(
    "folder", ["", "/.ssh", "/.ssh/x", "/..", "/a/../.ssh", "/a/", "/a/..:ro", "/a\n", "-2/a"]
)
def test_the_spawner_makes_its_own_checks(gateway, folder):
    instance, home = Instance.open(Layout.under(str(gateway.home))), str(gateway.agent_home)
    launch = Launch(name="p", projects=Projects((home,), "/none", True))
    assert with_project(instance, launch, [f"{home}/a"]).share == (f"{home}/a",)
    for folders in [home + folder], [f"{home}/a", home + folder]:
        with pytest.raises(Problem):
            with_project(instance, launch, folders)
    with pytest.raises(Problem):
        with_project(instance, Launch(name="p"), [f"{home}/a"])


@pytest.mark.parametrize(("name", "why"), [("link", "symbolic link"), ("roots", "owns")])
def test_a_link_or_another_owners_folder_is_not_mounted(gateway, name, why):
    instance, src = Instance.open(Layout.under(str(gateway.home))), gateway.agent_home / "src"
    (src / "roots").mkdir(exist_ok=True)
    launch = Launch(name="p", projects=Projects((str(src),), "/none", True))
    with pytest.raises(Problem, match=why):
        given = launch.in_project([str(src / name)])
        sandbox.clone_mounts(instance, given, instance.gateway, str(src), {})


def test_shares_are_under_the_home_and_a_secret_file_stays_out_of_them(gateway):
    client = gateway.client("q", cwd=(two := gateway.agent_home / "src/two"))
    read = "open(os.path.expanduser('~/.aws/config')).read()"
    seen = value(client, f"[{read}, os.environ['CACHE'][-11:], attempt(os.mkdir, '{two}/x')]")
    assert seen[0] == "region\n" and seen[1] == "/.aws/cache"
    token = "result = text(json.load(open(os.environ['CACHE']))['access_token'])"
    assert text_of(client.call("run", code=token)).startswith("[secret CACHE]")
    assert seen[2] == "EROFS"
    assert os.listdir(gateway.agent_home / ".aws") == ["config"]
    value(client, "open(os.environ['CACHE'], 'w').write('refreshed')")
    cache = "open(os.environ['CACHE']).read()"
    assert value(gateway.client("q"), cache) == "refreshed"  # with shares, it needs no project
    gateway.run("secret", "set", "q", "CACHE", stdin="new")
    assert value(gateway.client("q"), cache) == "new"


def test_a_folder_of_another_of_the_users_groups_can_be_written(gateway):
    team = gateway.folder / "team"
    seen = value(gateway.client("q"), f"[attempt(os.mkdir, '{team}/new'), os.getgroups()]")
    assert seen[0] == "ok" and team.stat().st_gid not in seen[1]
    made = (team / "new").stat()
    assert (made.st_uid, made.st_gid) == (gateway.agent.uid, team.stat().st_gid)


def test_a_folder_can_be_reviewed_as_a_project_itself(gateway):
    app = gateway.agent_home / "app"
    seen = value(gateway.client(cwd=app), "[os.getcwd(), os.path.isdir('lib'), os.listdir('..')]")
    assert seen == [str(app), True, ["app"]]
    instance = Instance.open(Layout.under(str(gateway.home)))
    launch = Launch(name="p", projects=Projects(("/a:itself:ro", "/b"), "/none", True))
    assert with_project(instance, launch, ["/a/lib", "/a"]).share == ("/a:ro",)
    for folder in "/b", "/ab", "/b/c:itself":
        with pytest.raises(Problem):
            with_project(instance, launch, [folder])


def test_a_read_only_folder_of_projects_stays_so_inside_a_writable_one():
    launch = Launch(name="p", projects=Projects(("/src", "/src/a/vendor:ro"), "/none", True))
    assert launch.in_project(["/src/a/vendor"]).share == ("/src/a/vendor:ro",)
    assert launch.in_project(["/src/a"]).share == ("/src/a", "/src/a/vendor:ro")
    assert launch.in_project(["/src/b"]).share == ("/src/b",)


def test_the_home_of_a_user_whom_the_directory_does_not_list_is_known(gateway, monkeypatch):
    monkeypatch.setattr(pwd, "getpwall", list)  # as with SSSD
    instance = Instance.open(Layout.under(str(gateway.home)))
    assert str(gateway.agent_home) in sandbox.personal_homes(instance)


def test_a_server_cannot_leave_a_program_that_runs_as_the_user(gateway):
    client = gateway.client(cwd=(two := gateway.agent_home / "src/two"))
    tries = """[
        attempt(os.open, 'a', os.O_CREAT, 0o4755), attempt(os.mknod, 'b', 0o104755),
        attempt(os.open, '.', os.O_TMPFILE | os.O_RDWR, 0o4755),
        attempt(os.open, 'c', os.O_CREAT, 0o644), attempt(os.chmod, 'c', 0o4755),
        attempt(os.chmod, os.open('c', os.O_RDONLY, 0o4755), 0o4755),
        attempt(lambda: os.chmod('c', 0o4755, dir_fd=os.open('.', os.O_RDONLY))),
        attempt(os.chmod, 'c', 0o755), attempt(os.mkdir, 'd'), attempt(os.chmod, 'd', 0o2775)]"""
    assert value(client, tries) == [*["EPERM"] * 3, "ok", *["EPERM"] * 3, *["ok"] * 3]
    assert not any(each.stat().st_mode & 0o4000 for each in two.iterdir())


def test_a_failed_call_says_that_the_repository_was_left_out(gateway):
    fail = "result = text('failed') | {'isError': True}"
    told = gateway.client(cwd=gateway.agent_home / "src/stray").call("run", code=fail)
    assert f"{gateway.agent_home}/main/.git" in told["result"]["content"][-1]["text"]
    whole = gateway.client(cwd=gateway.agent_home / "src/tree").call("run", code=fail)
    assert len(whole["result"]["content"]) == 1


def test_a_server_cannot_name_another_project_as_its_repository(tmp_path, monkeypatch):
    git = "git -c user.name=A -c user.email=a@example.com -c protocol.file.allow=always"
    script = f"""git init -q other; cd other; {git} commit -qm 1 --allow-empty
        git worktree add -q ../tree; git clone -q . ../outer; mkdir -p worktrees/mine
        cd ../outer; {git} submodule -q add {tmp_path}/other sub"""
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, check=True)
    for start, repository in ("tree", "other/.git"), ("outer/sub", "outer/.git/modules/sub"):
        monkeypatch.chdir(tmp_path / start)
        assert project_folders()[-1] == str(tmp_path / repository)
    monkeypatch.chdir(mine := tmp_path / "other/worktrees/mine")
    (mine / "commondir").write_text("../..")
    (mine / "gitdir").write_text(f"{mine}/.git")
    for named in "other", "other/.git", "other/.git/worktrees/tree", "outer/.git/modules/sub", mine:
        (mine / ".git").write_text(f"gitdir: {tmp_path / named}")
        assert {*project_folders()} == {str(mine)}
