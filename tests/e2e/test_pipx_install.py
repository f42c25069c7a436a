"""Installed outside the checkout, it does the same job."""

import os
import shutil
import subprocess
import sys

import pytest

from harness.client import text_of
from harness.gateway import Gateway, puppet
from harness.machine import CHECKOUT

UV = CHECKOUT / ".tools/bin/uv"
PACKAGED = ("pyproject.toml", "README.md", "ecl_sidecar", "systemd")


def run(*command, **options):
    subprocess.run(command, check=True, capture_output=True, **options)


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_from_a_wheel_and_from_a_git_url(private_machine, open_folder, way):
    source, venv = open_folder / "source", open_folder / "venv"
    source.mkdir()
    run("cp", "-a", *PACKAGED, source, cwd=CHECKOUT)
    uv = [UV, "--cache-dir", CHECKOUT / ".tools/cache"]
    if way == "wheel":
        run(*uv, "build", "--wheel", "--out-dir", open_folder, source)
        (package,) = open_folder.glob("*.whl")
    else:
        author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        for step in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
            run("git", *step, cwd=source)
        package = f"git+{source.as_uri()}"
    run(*uv, "venv", "--python", os.path.realpath(sys.executable), venv)
    pins = ["--constraints", CHECKOUT / "requirements/dev.txt", "--no-verify-hashes"]
    run(*uv, "pip", "install", "--compile-bytecode", "--python", venv, *pins, package, umask=0o022)
    shutil.rmtree(source)

    with Gateway(private_machine, venv / "bin/ecl-sidecar") as gateway:
        gateway.declare(puppet())
        assert (
            text_of(gateway.serve().client(era="legacy").call("echo", text="installed"))
            == "installed"
        )
        assert "Verdict: verified" in gateway.run("verify").stdout
        gateway.run("export", open_folder / "export", "--html")
