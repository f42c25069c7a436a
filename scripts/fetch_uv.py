"""Puts the locked uv in .tools/bin. Debian's Python has no pip, so this cannot rely on one."""

import hashlib
import importlib.util
import io
import os
import platform
import re
import subprocess
import sys
import urllib.parse
import urllib.request
import zipfile
from pathlib import Path

PINS = Path("requirements/uv.txt")
UV = Path(".tools/bin/uv")


def with_pip() -> None:
    options = ["-qq", "--no-cache-dir", "--upgrade", "--require-hashes", "--target", ".tools"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, "-r", PINS], check=True)


def without_pip(version: str) -> None:
    index = os.environ.get("PIP_INDEX_URL", "https://pypi.org/simple").rstrip("/") + "/uv/"
    libc = "manylinux" if platform.libc_ver()[0] == "glibc" else "musllinux"
    wheel = rf'href="([^"#]*uv-{re.escape(version)}-[^"#]*{libc}[^"#]*{platform.machine()}[^"#]*)'
    link = re.search(wheel, urllib.request.urlopen(index).read().decode())
    if not link:
        sys.exit(f"The package index has no uv {version} for this machine. Install pip and retry.")
    archive = urllib.request.urlopen(urllib.parse.urljoin(index, link[1])).read()
    if hashlib.sha256(archive).hexdigest() not in PINS.read_text():
        sys.exit(f"The uv that was downloaded does not match {PINS}.")
    UV.parent.mkdir(parents=True, exist_ok=True)
    UV.write_bytes(zipfile.ZipFile(io.BytesIO(archive)).read(f"uv-{version}.data/scripts/uv"))
    UV.chmod(0o755)


def main() -> None:
    version = PINS.read_text().split()[0].removeprefix("uv==")
    if UV.exists() and version in subprocess.check_output([UV, "--version"], text=True).split():
        return
    if importlib.util.find_spec("pip"):
        with_pip()
    else:
        without_pip(version)


if __name__ == "__main__":
    main()
