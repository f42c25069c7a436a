"""The official SDK clients with published servers."""

import json
import subprocess

import pytest

from harness.client import code_of, text_of
from harness.sdks import call, drive, server_command
from tests.markers import needs_node

CLIENTS = [
    ("python", "modern"),
    ("python", "legacy"),
    pytest.param("typescript", "modern", marks=needs_node),
    pytest.param("typescript", "legacy", marks=needs_node),
]


@pytest.fixture(scope="module")
def gateway(deploy_for_module):
    gateway = deploy_for_module()
    gateway.project = gateway.agent_home / "project"
    subprocess.run([*gateway.as_agent, "git", "init", "-q", gateway.project], check=True, cwd="/")
    return gateway


def add(gateway, name, *arguments, options=()):
    options = ["--grant", "allow", "--share", gateway.project, *options]
    return gateway.run(
        "add", name, *options, "--full", "--yes", "--", *server_command(name), *arguments
    )


@pytest.fixture(scope="module")
def time_and_git(gateway):
    add(gateway, "time", "--local-timezone", "UTC")
    add(gateway, "git")


@pytest.fixture(scope="module")
def filesystem(gateway):
    review = add(gateway, "filesystem", gateway.project).stdout
    assert '"decimalStrings":{"head":true,"tail":true}' in review


@pytest.mark.parametrize(("sdk", "era"), CLIENTS)
def test_time(gateway, time_and_git, sdk, era):
    zones = {"source_timezone": "UTC", "target_timezone": "Asia/Tokyo"}
    steps = [("tools/list", {}), call("convert_time", time="01:00", **zones), call("absent")]
    listed, converted, absent = drive(sdk, era, gateway.connect_command("time"), steps)
    assert {tool["name"] for tool in listed["result"]["tools"]} == {
        "get_current_time",
        "convert_time",
    }
    assert "T10:00:00+09:00" in json.loads(text_of(converted))["target"]["datetime"]
    assert code_of(absent) == -31007


@pytest.mark.parametrize(("sdk", "era"), CLIENTS)
def test_git(gateway, time_and_git, sdk, era):
    (gateway.project / f"{sdk}-{era}").write_text("new")
    steps = [call("git_status", repo_path=str(gateway.project))]
    (status,) = drive(sdk, era, gateway.connect_command("git"), steps)
    assert f"{sdk}-{era}" in text_of(status)


@needs_node
@pytest.mark.parametrize(("sdk", "era"), CLIENTS)
def test_filesystem(gateway, filesystem, sdk, era):
    path = gateway.project / f"{sdk}-{era}.txt"
    steps = [
        ("tools/list", {}),
        call("write_file", path=str(path), content="one\ntwo\n"),
        call("read_text_file", path=str(path), head=1),
        call("list_allowed_directories"),
    ]
    *_, read, allowed = drive(
        sdk, era, gateway.connect_command("filesystem"), steps, ["file:///etc"]
    )
    assert text_of(read) == "one"
    assert path.stat().st_uid == gateway.project.stat().st_uid
    assert text_of(allowed).split("\n")[1:] == [str(gateway.project)]  # not the client's root
