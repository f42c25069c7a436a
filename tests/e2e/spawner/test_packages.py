"""Installs from a registry on loopback that the tests fill, and that wants a password."""

import base64
import functools
import http.server
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import threading
import zipfile
from pathlib import Path

import pytest

from ecl_sidecar import linux
from ecl_sidecar.admin.packages import installer, registries
from ecl_sidecar.admin.packages.known_servers import default_env
from ecl_sidecar.claim.launch import Package
from ecl_sidecar.claim.model import Server
from ecl_sidecar.spawner import integrity
from harness.client import code_of, eventually, text_of
from harness.gateway import PUPPET, PYTHON
from harness.inside import alive, below, value
from harness.sdks import NODE

PASSWORD = "registry-password-1"
ADMITTED = (f"Bearer {PASSWORD}", f"Basic {base64.b64encode(f'me:{PASSWORD}'.encode()).decode()}")
PROBE = """#!/bin/sh
{ id -u; env; cat "$HOME/.npmrc" %s; ls %s; } > seen 2>&1
cp /bin/true helper && chmod 6777 helper
setsid sleep 1000 > /dev/null 2>&1 &
"""
needs_npm = pytest.mark.skipif(not (NODE and shutil.which("npm")), reason="needs Node and npm")


class Guarded(http.server.SimpleHTTPRequestHandler):
    def send_head(self):
        if self.headers["Authorization"] in ADMITTED or self.path.startswith("/open/"):
            self.path = self.path.removeprefix("/open")
            return super().send_head()
        return self.send_error(401)

    def log_message(self, *_):
        pass


class Registry:
    def __init__(self, folder, port):
        self.folder, self.address = folder, f"127.0.0.1:{port}"

    def _place(self, name, file):
        name = name.replace("_", "-")
        (self.folder / "simple" / name).mkdir(parents=True, exist_ok=True)
        return self.folder / "simple" / name / file

    def repository(self, name, files):
        """Served by git's plain HTTP protocol. Returns its URL and its commit."""
        (top := self.folder / name).mkdir()
        for path, text in files.items():
            (top / path).write_text(text)
        script = "git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm a"
        script += " && git update-server-info && git rev-parse HEAD"
        commit = subprocess.check_output(script, shell=True, cwd=top, text=True).strip()
        return f"git+http://{self.address}/open/{name}/.git", commit

    def wheel(self, name, version, programs=None, python="3"):
        info = f"{name}-{version}.dist-info"
        files = {
            f"{name}.py": f"RELEASE = {version!r}\n" + PUPPET.read_text(),
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            f"Requires-Python: >={python}\n",
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            f"{info}/entry_points.txt": "[console_scripts]\n"
            + "".join(f"{each} = {name}:main\n" for each in programs or [name]),
        }
        files[f"{info}/RECORD"] = "".join(f"{each},,\n" for each in [*files, f"{info}/RECORD"])
        with zipfile.ZipFile(self._place(name, f"{name}-{version}-py3-none-any.whl"), "w") as wheel:
            for path, text in files.items():
                wheel.writestr(path, text)

    def sdist(self, name, backend):
        project = '[build-system]\nrequires = []\nbuild-backend = "back"\nbackend-path = ["."]\n'
        files = {"pyproject.toml": project, "back.py": backend}
        _tar(self._place(name, f"{name}-1.0.tar.gz"), f"{name}-1.0", files)

    def npm(self, name, script):
        manifest = {"name": name, "version": "1.0.0", "bin": {"serve-it": "main.js"}}
        manifest["scripts"] = {"postinstall": "sh probe.sh"}
        main = "#!/usr/bin/env node\nrequire('child_process').spawn('python3', "
        main += "[__dirname + '/puppet.py', ...process.argv.slice(2)], {stdio: 'inherit'});"
        files = {"package.json": json.dumps(manifest), "main.js": main, "probe.sh": script}
        _tar(self.folder / f"{name}.tgz", "package", files | {"puppet.py": PUPPET.read_text()})
        release = manifest | {"dist": {"tarball": f"http://{self.address}/{name}.tgz"}}
        listing = {"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": release}}
        (self.folder / name).write_text(json.dumps(listing))


def _tar(path, top, files):
    with tarfile.open(path, "w:gz") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(f"{top}/{name}")
            entry.size = len(text.encode())
            archive.addfile(entry, io.BytesIO(text.encode()))


@pytest.fixture
def registry(tmp_path, monkeypatch):
    handler = functools.partial(Guarded, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        made = Registry(tmp_path, server.server_port)
        for name in list(os.environ):
            if name.upper().startswith(("PIP_", "UV_", "NPM_", "XDG_")) or "PROXY" in name.upper():
                monkeypatch.delenv(name)
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("PIP_INDEX_URL", f"http://me:{PASSWORD}@{made.address}/simple")
        monkeypatch.setenv("NPM_TOKEN", PASSWORD)
        (tmp_path / ".npmrc").write_text(
            f"registry=http://{made.address}/\n//{made.address}/:_authToken=${{NPM_TOKEN}}\n"
        )
        yield made
        server.shutdown()


def add(gateway, *words, **options):
    return gateway.run("add", "p", "--grant", "allow", "--yes", *words, **options)


def copies(gateway):
    return sorted(each for each in (gateway.home / "packages").iterdir() if each.is_dir())


def assert_sealed(folder):
    for path, status in integrity.entries(str(folder)):
        assert status.st_uid == os.geteuid(), path
        assert os.path.islink(path) or not status.st_mode & 0o6022, path
        assert not os.path.isfile(path) or PASSWORD.encode() not in Path(path).read_bytes(), path


def test_a_copy_from_install_to_removal(deploy, registry):
    gateway = deploy()
    registry.wheel("demo", "1.0")
    shown = add(gateway, "--full", "--pypi", "Demo", "--", "modern", "--flag").stdout
    assert 'package.version = "1.0"' in shown and "not pinned" not in shown
    [first] = copies(gateway)
    assert_sealed(first)
    client = gateway.client()
    assert value(client, "[RELEASE, sys.argv[1:]]") == ["1.0", ["modern", "--flag"]]
    if gateway.separate:
        assert value(client, "attempt(open, __file__, 'a')") == "EACCES"

    client.start("run", code="time.sleep(1000)")  # which keeps this process through a review
    eventually(lambda: "sleep(1000)" in str(gateway.received()))
    registry.wheel("demo", "2.0")
    assert "Nothing has changed" in gateway.run("review", "--yes").stdout

    [module] = first.glob("lib/*/site-packages/demo.py")
    was = module.stat()
    module.chmod(0o644)
    module.write_text(module.read_text().replace("'1.0'", "'6.6'"))
    module.chmod(was.st_mode)
    os.utime(module, ns=(was.st_atime_ns, was.st_mtime_ns))
    refusal = gateway.client().call("echo", text="x")
    assert code_of(refusal) == -31008 and "review --upgrade p" in refusal["error"]["message"]
    refused = gateway.run("review", "--yes", check=False)
    assert refused.returncode == 1 and "not those that were reviewed" in refused.stderr

    assert '+ package.version = "2.0"' in gateway.run("review", "--upgrade", "--yes").stdout
    assert first in copies(gateway)  # a server still runs from it
    assert value(gateway.client(), "RELEASE") == "2.0"
    for each in gateway.clients:
        each.close()
    eventually(lambda: len(alive(below(gateway))) == 1)

    claim = (gateway.home / "claim.toml").read_text()
    assert '+ package.version = "1.0"' in gateway.declare(claim.replace("Demo", "demo@1.0")).stdout
    assert len(copies(gateway)) == 1
    gateway.run("remove", "p")
    assert not list((gateway.home / "packages").iterdir())


WHEEL_BACKEND = """
import shutil
def build_wheel(folder, *_, **__):
    return shutil.copy("demo-1.0-py3-none-any.whl", folder).rpartition("/")[2]
"""


def test_a_repository_with_more_packages_from_another_registry(deploy, registry, monkeypatch):
    gateway = deploy(separate=False)
    monkeypatch.setenv("PIP_INDEX_URL", f"http://{registry.address}/open/nothing")
    for name, version in ("demo", "1.0"), ("helper", "1.0"), ("helper", "2.0"):
        registry.wheel(name, version)
    (wheel := next(registry.folder.glob("simple/demo/*"))).rename(registry.folder / wheel.name)
    backend = WHEEL_BACKEND.replace('"demo-', f'"{registry.folder}/demo-')
    project = '[build-system]\nrequires = []\nbuild-backend = "back"\nbackend-path = ["."]\n'
    url, commit = registry.repository("repo", {"pyproject.toml": project, "back.py": backend})
    options = ["--with", "helper<2", "--registry", f"http://{registry.address}/open/simple"]
    assert f"1.0 at commit {commit}" in add(gateway, "--pypi", url, *options).stdout
    assert value(gateway.client(), "[RELEASE, __import__('helper').RELEASE]") == ["1.0", "1.0"]


def test_a_package_gets_the_python_that_it_needs(deploy, registry, monkeypatch):
    gateway = deploy(serve=False, separate=False)
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    registry.wheel("demo", "1.0", python="3.99")
    said = add(gateway, "--pypi", "demo", check=False).stderr
    assert "needs Python 3.99" in said and "Install Python 3.99 for the whole machine" in said
    registry.wheel("demo", "0.9")
    add(gateway, "--pypi", "demo", "--python", "{}.{}".format(*sys.version_info))
    assert next(copies(gateway)[0].glob("lib/*")).name == "python{}.{}".format(*sys.version_info)


def test_a_version_that_pips_extra_index_lacks_comes_from_the_main_one(
    deploy, registry, monkeypatch
):
    registry.wheel("demo", "1.0")
    (registry.folder / "simple").rename(registry.folder / "extra")
    registry.wheel("demo", "2.0")
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", f"http://{registry.address}/open/extra")
    assert "version 2.0" in add(deploy(serve=False, separate=False), "--pypi", "demo>1").stdout


SOCKET_BACKEND = """
import socket, tempfile
with tempfile.TemporaryDirectory() as folder:
    socket.socket(socket.AF_UNIX).bind(folder + "/listener")
raise SystemExit("the build made its socket")
"""


def test_a_long_name_installs_on_this_python(root, deploy, registry, monkeypatch):
    """Builds make sockets in the temporary folder, and a socket's path holds only 107 bytes."""
    gateway, name = deploy(), "context7-" + "x" * 50
    registry.wheel("demo", "1.0")
    registry.sdist("source", SOCKET_BACKEND)
    monkeypatch.setenv("PIP_INDEX_URL", f"http://{registry.address}/open/simple")
    words = ["add", name, "--grant", "allow", "--yes", "--pypi"]
    linux.mount("tmpfs", "/usr/local/bin", "mode=755")
    try:
        os.symlink(PYTHON, "/usr/local/bin/python3")  # which makes it the system's
        gateway.run(*words, "demo")
        assert value(gateway.client(name), "sys.version") == sys.version
        assert list(copies(gateway)[0].glob("lib/*/site-packages/__pycache__/demo.*.pyc"))
        words[1] += "y"
        assert "the build made its socket" in gateway.run(*words, "source", check=False).stderr
    finally:
        subprocess.run(["umount", "--lazy", "/usr/local/bin"], check=True)


def test_a_well_known_server_is_kept_from_writing_among_its_files(deploy, registry):
    gateway = deploy()
    registry.wheel("mcp_server_fetch", "1.0")
    assert "/nonexistent" in add(gateway, "--full", "--pypi", "MCP_server.fetch>=1").stdout
    assert value(gateway.client(), "attempt(subprocess.call, 'sh')") == "ENOENT"
    memory = Server(npm="@modelcontextprotocol/server-memory@latest")
    assert default_env(memory, Path("/h")) == {"MEMORY_FILE_PATH": "/h/memory.jsonl"}


def test_a_failed_install_says_why_and_leaves_nothing(deploy, registry):
    gateway = deploy(serve=False)
    registry.wheel("two", "1.0", ["left", "right"])
    for words, expected in (
        (["--pypi", "absent"], "absent was not found"),
        (["--pypi", "two"], "Name one with --program. Choose from: left, right."),
        (["--pypi=--index-url=x"], "does not name a package"),
        (["--npm", f"git+https://me:{PASSWORD}@127.0.0.1/x"], "does not name a package"),
        (["--", "npx", "-y", "pkg", "/data"], "--npm pkg -- /data"),
        (["--", "/opt/uvx", "pkg"], "--pypi pkg"),
    ):
        failed = add(gateway, *words, check=False)
        assert failed.returncode == 1 and expected in failed.stderr, failed.stderr
        assert PASSWORD not in failed.stderr
        assert not list(gateway.home.glob("packages/*"))
    assert "/bin/right" in add(gateway, "--full", "--pypi", "two", "--program", "right").stdout


def test_a_build_runs_only_without_credentials(root, deploy, registry, monkeypatch):
    gateway = deploy(serve=False)
    registry.sdist("source", "import os; raise SystemExit(f'built as {os.getuid() != 0}')")
    refused = add(gateway, "--pypi", "source", check=False).stderr
    assert "only wheels are installed" in refused and "built as" not in refused
    monkeypatch.setenv("PIP_INDEX_URL", f"http://{registry.address}/open/simple")
    assert "built as True" in add(gateway, "--pypi", "source", check=False).stderr


@needs_npm
def test_an_install_script_gets_nothing_and_node_may_live_in_a_home(
    root, deploy, registry, monkeypatch
):
    gateway = deploy()
    gateway.run("secret", "set", "p", "TOKEN", stdin="the-servers-own-secret")
    (diary := gateway.agent_home / "diary").write_text("dear diary")
    registry.npm("demo", PROBE % (diary, gateway.home / "secrets"))
    nvm = gateway.agent_home / ".nvm/versions/node/v20.1.0"
    for folder in ("bin", "lib/node_modules"):
        (nvm / folder).mkdir(parents=True)
    shutil.copy(NODE, nvm / "bin")
    npm = Path(shutil.which("npm")).resolve().parents[1]
    subprocess.run(["cp", "-rL", npm, nvm / "lib/node_modules/npm"], check=True)
    subprocess.run(["chown", "-R", f"{gateway.agent.name}:", gateway.agent_home], check=True)
    gateway.agent_home.chmod(0o700)
    with monkeypatch.context() as sudo:
        sudo.setenv("PATH", "/nonexistent")
        sudo.setenv("SUDO_USER", gateway.agent.name)
        sudo.setattr(installer, "PATH", "/nonexistent")
        assert installer._find_node()[0] == nvm / "bin/node"

    monkeypatch.setenv("PATH", f"{nvm}/bin:{os.environ['PATH']}")
    assert "Copying Node" in add(gateway, "--npm", "demo@^1", "--secret", "TOKEN").stderr
    shutil.rmtree(nvm)
    [copy] = copies(gateway)
    assert_sealed(copy)
    seen = (copy / "node_modules/demo/seen").read_text()
    assert int(seen.split()[0]) not in (0, gateway.agent.uid) and seen.count("No such file") == 3
    assert not any(word in seen for word in ("dear diary", "own-secret", "p.TOKEN"))
    assert text_of(gateway.client().call("echo", text="hello")) == "hello"


@needs_npm
def test_npm_in_a_trial_with_scripts_turned_off(deploy, registry, monkeypatch):
    gateway = deploy(separate=False)
    registry.npm("demo", "exit 1")
    monkeypatch.setenv("npm_config_ignore_scripts", "true")
    add(gateway, "--npm", "demo")
    assert text_of(gateway.client().call("echo", text="hello")) == "hello"


@pytest.mark.parametrize(
    "change",
    [
        lambda top: (top / "a/file").write_text("two"),
        lambda top: (top / "a/file").chmod(0o777),
        lambda top: (top / "a/file").rename(top / "file"),
        lambda top: (top / "a/new").touch(),
        lambda top: (top / "a/new").mkdir(),
        lambda top: ((top / "link").unlink(), (top / "link").symlink_to("elsewhere")),
        shutil.rmtree,
    ],
)
def test_the_digest_covers_every_kind_of_change(tmp_path, change):
    (tmp_path / "copy/a").mkdir(parents=True)
    top = tmp_path / "copy"
    (top / "a/file").write_text("one")
    (top / "link").symlink_to("a/file")
    package = Package(str(top), integrity.measure(str(top)), "1", "npm:a")
    os.utime(top / "a/file", (1, 1))
    assert integrity.is_intact(package)
    change(top)
    assert not integrity.is_intact(package)


def test_pips_settings_reach_uv_and_no_password_reaches_a_script(registry, monkeypatch):
    (config := registry.folder / "pip.conf").write_bytes(
        b"\xef\xbb\xbf# ours\r\n[global]\r\nindex_url = https://a.test/simple\r\n"
        b"[install]\r\nextra-index-url =\r\n  https://b.test\r\n  https://c.test\r\n"
    )
    monkeypatch.setenv("PIP_CONFIG_FILE", str(config))
    monkeypatch.delenv("PIP_INDEX_URL")
    settings = registries.for_pypi()
    assert settings.env["UV_INDEX_URL"] == "https://a.test/simple"
    assert settings.env["UV_EXTRA_INDEX_URL"] == "https://b.test https://c.test"
    monkeypatch.setenv("PIP_NO_INDEX", "true")
    assert registries.for_pypi().options == ("--no-index",)
    monkeypatch.setenv("HTTPS_PROXY", f"me:{PASSWORD}@proxy.test:3128")
    assert registries.for_pypi().hold_credentials()
    assert PASSWORD not in repr(registries.for_scripts())
