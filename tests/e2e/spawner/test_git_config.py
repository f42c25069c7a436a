"""The real git server commits through the gateway as it does directly."""

import shlex
import subprocess

import pytest

from harness.client import Client, text_of
from harness.sdks import server_command

CONFIG = """
[user]
    name = Zoë O'Neil
    email = zoe@home.example
[core]
    excludesFile = ~/.gitignore_global
    autocrlf = input
    hooksPath = ~/hooks
    sshCommand = ssh -i own-key
[includeIf "gitdir:~/code/work/"]
    path = .config/work.inc
[commit]
    gpgSign
[filter "vault"]
    clean = tr a-z n-za-m
[http]
    extraHeader = Authorization: Bearer own-token
"""
FILES = {".env": "KEY=1\n", "dos.txt": "a\r\n", "kept.bat": "b\r\n", "notes.log": "c\n"}


@pytest.fixture(scope="module", params=["separate", "trial"])
def gateway(request, deploy_for_module):
    if request.param == "separate":
        request.getfixturevalue("root")
    gateway = deploy_for_module(separate=request.param == "separate", serve=False)
    gateway.command = ["env", f"HOME={gateway.agent_home}", *gateway.command]
    gateway.serve()
    write(gateway, ".gitconfig", CONFIG)
    write(gateway, ".config/work.inc", '[user]\nemail = zoe@work.example\nname = "Zoë (work)"\n')
    write(gateway, ".gitignore_global", ".env\n")
    write(gateway, ".config/git/attributes", "*.bat -text\n*.secret filter=vault\n")
    shell(gateway, "git init -q code/first")
    options = ["--grant", "allow", "--share", gateway.agent_home / "code", "--yes"]
    done = gateway.run("add", "git", *options, "--", *server_command("git"))
    gateway.said = done.stdout + done.stderr
    return gateway


def as_user(gateway):
    return [*gateway.as_agent, "env", f"HOME={gateway.agent_home}"]


def shell(gateway, line, text=""):
    command, folder = [*as_user(gateway), "sh", "-ec", line], gateway.agent_home
    done = subprocess.run(command, cwd=folder, input=text.encode(), capture_output=True, check=True)
    return done.stdout.decode()


def write(gateway, name, text):
    shell(gateway, f'f={shlex.quote(name)}; mkdir -p "$(dirname "$f")"; cat > "$f"', text)


def commit(gateway, client, folder, files=FILES):
    """The author, committer and tree of a first commit, or the error of `git_add`."""
    shell(gateway, f"git init -q {folder}")
    for name, text in files.items():
        write(gateway, f"{folder}/{name}", text)
    path = str(gateway.agent_home / folder)
    if (added := client.call("git_add", repo_path=path, files=["."]))["result"].get("isError"):
        return text_of(added)
    client.call("git_commit", repo_path=path, message="First")
    return shell(gateway, f"git -C {folder} show --name-only --format='%an %ae %cn %ce %T'")


def test_a_commit_has_the_same_author_and_files_as_a_direct_one(gateway):
    direct = Client([*as_user(gateway), *server_command("git")])
    wrapped = gateway.client("git")
    try:
        for folder, email in ("code", "zoe@home.example"), ("code/work", "zoe@work.example"):
            expected = commit(gateway, direct, f"{folder}/direct")
            assert commit(gateway, wrapped, f"{folder}/wrapped") == expected
            assert email in expected and "dos.txt" in expected and ".env" not in expected
    finally:
        direct.close()
    assert "vault" in commit(gateway, wrapped, "code/filtered", {"a.secret": "plain"})


def test_what_runs_code_or_holds_a_credential_is_left_out_and_said(gateway):
    copied = "".join(each.read_text() for each in (gateway.home / "servers/git").glob(".git*"))
    assert "zoe@work.example" in copied
    assert not any(each in copied for each in ("own-key", "own-token", "hooks", "gpg", "tr a-z"))
    assert all(each in gateway.said for each in ("not be signed", "hooks will not run", "`vault`"))


def test_later_changes_need_no_review_and_a_broken_config_commits_nothing(gateway):
    write(gateway, ".gitignore_global", ".env\n*.log\n")
    assert "notes.log" not in commit(gateway, gateway.client("git"), "code/later")
    write(gateway, ".gitconfig", "[user\n")
    folder = str(gateway.agent_home / "code/first")
    answer = gateway.client("git").call("git_add", repo_path=folder, files=["."])
    assert answer.get("error") or answer["result"]["isError"]
