"""A copy of the running installation that only root can change.

A release is a virtual environment with this package and its dependencies. An interpreter that is
not the system's is copied beside it. Each is named after its content, and never edited once made.
"""

import contextlib
import hashlib
import os
import platform
import shutil
import ssl
import stat
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

import ecl_sidecar
from ecl_sidecar.admin.install import libraries
from ecl_sidecar.admin.install.units import OUTSIDE_CODE, shipped_templates
from ecl_sidecar.errors import Problem
from ecl_sidecar.files import make_folder, replace_file
from ecl_sidecar.text import brief

Files = dict[Path, Path]
"""The source of each file, by its place in the copy."""

RELEASE_PREFIX = "release-"
_PYTHON = f"python{sysconfig.get_config_var('VERSION')}{'t' * ('t' in sys.abiflags)}"
_SITE = Path("lib", _PYTHON, "site-packages")
_UNUSED_IN_STDLIB = ("site-packages", "test", "idlelib", "tkinter", "turtledemo")
_COMPLETE = ".made"
_ANOTHER_PYTHON = (
    "Install it again with the system's Python: `pipx install --python /usr/bin/python3`."
)
_PROGRAM = "#!{python} -I\nfrom ecl_sidecar.__main__ import main\n\nmain()\n"
_IMPORT_ALL = """
import importlib, pkgutil, sys, ecl_sidecar
for module in pkgutil.walk_packages(ecl_sidecar.__path__, "ecl_sidecar."):
    importlib.import_module(module.name)
for line in open("/proc/self/maps"):
    if "x" in line.split()[1] and "/" in line:
        print(line[line.index("/"):-1])
print(*sys.path, sep="\\n")
"""


def is_roots_alone(path: Path) -> bool:
    """Whether all can reach it, and only root can change it or the way to it."""
    for way in (path, Path(os.path.realpath(path))):
        for each in filter(Path.exists, (way, *way.parents)):
            found = each.stat()
            closed = stat.S_ISDIR(found.st_mode) and not found.st_mode & stat.S_IXOTH
            if found.st_uid or found.st_mode & (stat.S_IWGRP | stat.S_IWOTH) or closed:
                return False
    return True


def copy_installation(root: Path) -> Path:
    """The release under `root` that holds what is running now, made if it is not there."""
    if Path(sys.prefix).parent == root:
        return Path(sys.prefix)
    make_folder(root, 0o755)
    python = _interpreter(root)
    files = _package_files()
    release = root / f"{RELEASE_PREFIX}{_digest(files, python)}"
    if not (release / _COMPLETE).exists():
        with _building(release):
            _copy(files, release, python.parent.parent)
            settings = f"home = {python.parent}\ninclude-system-site-packages = false\n"
            replace_file(release / "pyvenv.cfg", os.fsencode(settings), 0o644)
            make_folder(release / "bin", 0o755)
            (release / "bin/python").symlink_to(python)
            program = _PROGRAM.format(python=release / "bin/python")
            replace_file(release / "bin/ecl-sidecar", os.fsencode(program), 0o755)
            _compile(release / "bin/python", release / _SITE)
            _check_imports(release, python)
    return release


def _interpreter(root: Path) -> Path:
    """The running one if it is root's alone, or else a copy of it."""
    python, stdlib = Path(os.path.realpath(sys.executable)), Path(os.__file__).parent
    prefix = Path(sys.base_prefix)
    if (prefix / "bin" / _PYTHON).exists():  # a virtual environment may hold a copy of it
        python = Path(os.path.realpath(prefix / "bin" / _PYTHON))
    if is_roots_alone(python) and is_roots_alone(stdlib):
        return python
    # OpenSSL reads its settings, which can name code, from a folder that is built into it.
    if not is_roots_alone(settings := Path(ssl.get_default_verify_paths().openssl_cafile).parent):
        raise Problem(
            f"This Python takes its TLS settings from {settings}, which is not root's alone.",
            _ANOTHER_PYTHON,
        )
    skipped = [*_UNUSED_IN_STDLIB, *(each.name for each in stdlib.glob("config-*"))]
    files = _tree(stdlib, Path(sys.platlibdir, _PYTHON), skipped)
    shared = (each for each in (prefix / "lib").glob("*.so*") if each.is_file())
    files |= {Path("lib", each.name): each for each in shared}
    files[Path("bin", _PYTHON)] = python
    copy = root / f"python-{platform.python_version()}-{_digest(files)}"
    if not (copy / _COMPLETE).exists():
        with _building(copy):
            _copy(files, copy, copy)
            _compile(copy / "bin" / _PYTHON, copy)
    return copy / "bin" / _PYTHON


def _package_files() -> Files:
    """By each distribution's own list of files, so that nothing else in its folder comes along."""
    files: Files = {}
    for distribution in _distributions():
        listed = distribution.files if distribution.read_text("RECORD") else None
        if listed is None:
            files |= _system_package_files(distribution)
        for name in listed or ():
            source = Path(str(name.locate()))
            if name.suffix in (".pyc", ".pth") or name.parts[0] == "ecl_sidecar":
                continue
            if name.parts[0] != "..":
                files[_SITE / name] = source
            elif name.parent.name == "bin" and libraries.is_binary(source):
                files[Path("bin", name.name)] = source
    package = _SITE / "ecl_sidecar"  # an editable installation lists none of it
    files |= _tree(Path(ecl_sidecar.__file__).parent, package)
    return files | _tree(shipped_templates(), package / "systemd")


def _system_package_files(distribution: metadata.Distribution) -> Files:
    """Debian's own packages have no list of files, and `pip install --user` relies on them."""
    site, name = Path(str(distribution.locate_file(""))), distribution.name.replace("-", "_")
    packages = [site / each for each in (distribution.read_text("top_level.txt") or name).split()]
    if not all(each.is_dir() for each in packages):
        cause = f"{distribution.name} was installed without a list of its files."
        raise Problem(cause, _ANOTHER_PYTHON)
    files: Files = {}
    for folder in (*packages, *site.glob(f"{name}-*-info")):
        files |= _tree(folder, _SITE / folder.name)
    return files


def _distributions() -> Iterator[metadata.Distribution]:
    """This package's, and all that it needs. The extra `otel` comes along if it is installed."""
    todo, seen = [("ecl-sidecar", "")], set()
    todo += [("ecl-sidecar", "otel") for _ in metadata.distributions(name="opentelemetry-proto")]
    while todo:
        name, extra = wanted = todo.pop()
        if wanted in seen:
            continue
        seen.add(wanted)
        try:
            distribution = metadata.distribution(name)
        except metadata.PackageNotFoundError:
            fix = "Install ecl-sidecar again, with its dependencies."
            raise Problem(f"The package {name} is not installed.", fix) from None
        yield distribution
        for needed in map(Requirement, distribution.requires or ()):
            if not needed.marker or needed.marker.evaluate({"extra": extra}):
                todo += [(needed.name, each) for each in ("", *needed.extras)]


def _tree(source: Path, place: Path, skipped_at_top: list[str] | None = None) -> Files:
    files: Files = {}
    for folder, folders, names in os.walk(source):
        within = Path(folder).relative_to(source)
        skipped = ["__pycache__", *(() if within.parts else skipped_at_top or ())]
        folders[:] = [name for name in folders if name not in skipped]
        files |= {place / within / name: Path(folder, name) for name in names}
    return {name: file for name, file in files.items() if file.is_file()}


def _digest(files: Files, *more: Path) -> str:
    whole = hashlib.sha256(b"\0".join(map(bytes, more)))
    for name, source in sorted(files.items()):
        with source.open("rb") as file:
            whole.update(b"\0%b\0%b" % (bytes(name), hashlib.file_digest(file, "sha256").digest()))
    return whole.hexdigest()[:12]


@contextlib.contextmanager
def _building(folder: Path) -> Iterator[None]:
    """Marks the folder as complete only when all of it is on the disk."""
    shutil.rmtree(folder, ignore_errors=True)
    make_folder(folder, 0o755)
    umask = os.umask(0o022)
    try:
        yield
        _run("/bin/sync", "--file-system", folder)
        replace_file(folder / _COMPLETE, b"", 0o644)
    except BaseException:
        shutil.rmtree(folder)
        raise
    finally:
        os.umask(umask)


def _copy(files: Files, copy: Path, prefix: Path) -> None:
    """`prefix` is where the interpreter's files are to be found from now on."""

    def place_for(folder: Path) -> Path | None:
        if folder.is_relative_to(copy) or is_roots_alone(folder):
            return folder
        real, old_prefix = folder.resolve(), Path(sys.base_prefix).resolve()
        return prefix / real.relative_to(old_prefix) if real.is_relative_to(old_prefix) else None

    for name, source in files.items():
        target = copy / name
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
        target.chmod(0o755 if source.stat().st_mode & stat.S_IXUSR else 0o644)
        if libraries.is_binary(target):
            libraries.rewrite_rpath(target, place_for)


def _compile(python: Path, folder: Path) -> None:
    """The service cannot write bytecode. A file that does not compile here is never imported."""
    with contextlib.suppress(Problem):
        _run(python, "-I", "-m", "compileall", "-qq", "-j0", folder)


def _check_imports(release: Path, python: Path) -> None:
    """Imports every module in the copy, and checks and notes what it loads from elsewhere."""
    loaded = _run(release / "bin/python", "-I", "-c", _IMPORT_ALL).splitlines()
    outside = {python, *(Path(each) for each in loaded if not Path(each).is_relative_to(release))}
    for path in outside:
        if not path.is_relative_to(release.parent) and not is_roots_alone(path):
            cause = f"A copy of this Python would still load {path}, which is not root's alone."
            raise Problem(cause, _ANOTHER_PYTHON)
    outermost = (each for each in outside if each.exists() and outside.isdisjoint(each.parents))
    replace_file(release / OUTSIDE_CODE, b"\n".join(map(bytes, sorted(outermost))), 0o644)


def _run(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, cwd="/", env={}, check=False)
    if done.returncode:
        said = os.fsdecode(done.stderr).strip().rpartition("\n")[2]
        cause = f"The copy of ecl-sidecar does not work: {brief(said, 300)}."
        raise Problem(cause, "The service is as it was. Install ecl-sidecar afresh, and try again.")
    return os.fsdecode(done.stdout)
