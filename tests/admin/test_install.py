"""The parts of `install` that need no running systemd. `scripts/systemd-test` has the rest."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from ecl_sidecar.admin.install import code_copy, libraries, units
from ecl_sidecar.admin.install import service as installing
from ecl_sidecar.admin.packages.programs import connect_command
from ecl_sidecar.admin.wrap import undo
from ecl_sidecar.cli.main import commands
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Account, Identity, Instance
from ecl_sidecar.launcher import DRAIN_SECONDS
from ecl_sidecar.paths import Layout
from harness.machine import CHECKOUT
from harness.manual import documented_steps


def instance_of(name="alice", home=None, operators=None):
    accounts = Account(name, 1234, 1234), Account("ecl-0123ab", 999, 999)
    layout = Layout.under(home) if home else Layout.of_system(name)
    return Instance(layout, Identity(1, "0123abcd4567ef89", *accounts, False, operators))


def settings(instance):
    found = units.drop_ins(instance).items()
    return {path.parent.name: text.splitlines()[1:] for path, text in found}


@pytest.fixture
def unit_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(units, "UNIT_FOLDER", tmp_path)
    return tmp_path


def mark_installed(instance):
    for template in units.TEMPLATES:
        shutil.copy(units.shipped_templates() / template, units.UNIT_FOLDER)
    for path, text in units.drop_ins(instance).items():
        path.parent.mkdir()
        path.write_text(text)


def test_the_templates_agree_with_the_code():
    service, agent, operator = (
        (units.shipped_templates() / name).read_text() for name in units.TEMPLATES
    )
    run = Layout.of_system("%i").run
    assert f"ListenStream={run}/agent.sock\n" in agent
    assert f"ListenStream={run}/operator.sock\n" in operator
    assert f"ExecStart={units.CURRENT}/bin/ecl-sidecar " in service
    assert int(re.search(r"TimeoutStopSec=(\d+)", service)[1]) >= DRAIN_SECONDS + 10


def test_the_readme_has_the_steps_that_are_tried_under_systemd():
    assert f"```sh\n{documented_steps()}```" in (CHECKOUT / "README.md").read_text()


def test_operators_get_only_their_socket():
    assert settings(instance_of(operators="root")) == {
        "ecl-sidecar@alice.service.d": [],
        "ecl-sidecar-operator@alice.socket.d": ["[Socket]", "SocketGroup=0", "SocketMode=0660"],
    }
    assert settings(instance_of(operators="a-deleted-group")) == {"ecl-sidecar@alice.service.d": []}


def test_a_gateway_with_a_home_has_units_of_its_own():
    found = settings(instance_of(home="/srv/ecl"))
    assert "Environment=ECL_SIDECAR_HOME=/srv/ecl" in found["ecl-sidecar@alice-0123abcd.service.d"]
    assert found["ecl-sidecar@alice-0123abcd.socket.d"][1:] == [
        "ListenStream=",
        "ListenStream=/srv/ecl/run/agent.sock",
        "SocketUser=1234",
    ]


@pytest.mark.parametrize(
    "options",
    [{"name": name} for name in ("a b", "corp\\al", "é")]
    + [{"home": f"/srv/{name}"} for name in ("a b", "a\nUser=x", "%h", "a:b", "x" * 85)],
)
def test_text_that_systemd_would_interpret_is_refused(options):
    with pytest.raises(Problem, match="cannot"):
        units.drop_ins(instance_of(**options))


def test_an_instance_has_the_templates_and_its_own_drop_ins(unit_folder):
    alice, bob = instance_of(), instance_of("bob")
    mark_installed(bob)
    assert units.unit_files(alice) == units.service_code(alice) == []
    mark_installed(alice)
    (edit := unit_folder / "ecl-sidecar@alice.service.d/override.conf").touch()
    found = units.unit_files(alice)
    assert {edit, edit.parent, *(unit_folder / name for name in units.TEMPLATES)} < set(found)
    assert not any("bob" in str(path.relative_to(unit_folder)) for path in found)
    assert units.installed_services() == ["ecl-sidecar@alice.service", "ecl-sidecar@bob.service"]
    assert connect_command(alice, "git") == ["/usr/local/bin/ecl-sidecar", "connect", "git"]


def test_a_config_never_names_a_program_closed_to_the_agent(root, deploy, tmp_path, monkeypatch):
    gateway = deploy(serve=False)
    instance = Instance.open(Layout.under(str(gateway.home)))
    monkeypatch.setattr(sys, "argv", [gateway.command[0]])
    assert connect_command(instance, "git")[0] == gateway.command[0]
    tmp_path.chmod(0o700)
    monkeypatch.setattr(sys, "argv", [shutil.copy(gateway.command[0], tmp_path)])
    assert connect_command(instance, "git")[0] == str(units.PROGRAM)
    refusal = gateway.run("install", check=False)  # this test's /run is empty
    assert refusal.returncode == 1 and "not started by systemd" in refusal.stderr


def test_uninstall_says_that_wrapped_entries_remain(deploy, monkeypatch):
    gateway = deploy(separate=False, serve=False)
    monkeypatch.setattr(installing, "require_systemd", lambda _: None)
    words = [*gateway.command[1:], "uninstall"]
    assert "unwrap" not in CliRunner().invoke(commands, words, catch_exceptions=False).output
    undo_log = undo.UndoLog(entries=[undo.WrappedEntry("/a", False, ("a",), "a", {}, {}, "", "")])
    undo_log.save(Instance.open(Layout.under(str(gateway.home))))
    assert "run `unwrap`" in CliRunner().invoke(commands, words, catch_exceptions=False).output


def test_what_others_can_change_or_cannot_reach_is_not_roots_alone(tmp_path):
    assert code_copy.is_roots_alone(Path("/usr/bin/env"))
    assert not code_copy.is_roots_alone(Path("/tmp/not-made-yet"))
    (tmp_path / "link").symlink_to("/usr/bin/env")
    assert not code_copy.is_roots_alone(tmp_path / "link")


@pytest.mark.parametrize("tags", ["--enable-new-dtags", "--disable-new-dtags"])
def test_a_copied_binary_loads_nothing_from_the_original(tmp_path, tags):
    if not shutil.which("cc"):
        pytest.skip("it needs a C compiler")
    home, stale, copy = (tmp_path / name for name in ("home", "stale", "copy"))

    def build(source, output, *options):
        output.parent.mkdir(exist_ok=True)
        command = ["cc", "-xc", "-", "-o", output, *options]
        subprocess.run(command, input=source, text=True, check=True)

    for number, folder in enumerate((home, stale, copy), 1):
        build(f"int where(void) {{ return {number}; }}", folder / "libwhere.so", "-shared")
    program, source = copy / "program", "int where(void); int main(void) { return where(); }"
    build(source, program, f"-L{home}", "-lwhere", f"-Wl,{tags},-rpath,.:{stale}:{home}")
    assert subprocess.run(program, cwd=home).returncode == 1
    libraries.rewrite_rpath(program, {home: copy}.get)
    assert subprocess.run(program, cwd=home).returncode == 3


def test_a_release_stands_alone(tmp_path):
    umask = os.umask(0o077)
    try:
        release = code_copy.copy_installation(tmp_path / "code")
    finally:
        os.umask(umask)
    assert subprocess.check_output([release / "bin/ecl-sidecar", "--version"], cwd="/")
    with_extra = "from ecl_sidecar.telemetry import otlp; otlp.load_protobuf()"
    subprocess.run([release / "bin/python", "-I", "-c", with_extra], check=True)
    (site,) = release.glob("lib/*/site-packages")
    assert sorted(os.listdir(site / "ecl_sidecar/systemd")) == sorted(units.TEMPLATES)
    assert not (site / "pytest").exists() and not list(site.glob("*.pth"))
    for path in units.code_of_release(release):
        assert path.is_relative_to(tmp_path) or code_copy.is_roots_alone(path)
    modes = {path.stat().st_mode & 0o7777 for path in (tmp_path / "code").rglob("*")}
    assert modes == {0o644, 0o755}
    shutil.rmtree(tmp_path / "code")


def test_a_copy_that_does_not_work_is_not_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(code_copy, "_interpreter", lambda _: Path(sys.executable).resolve())
    monkeypatch.setattr(code_copy, "_distributions", list)
    with pytest.raises(Problem, match="does not work: ModuleNotFoundError"):
        code_copy.copy_installation(tmp_path)
    assert not list(tmp_path.iterdir())
