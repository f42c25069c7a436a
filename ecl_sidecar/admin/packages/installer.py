"""Locked copies of servers from npm and PyPI: installing, keeping and removing them."""

import contextlib
import fcntl
import importlib.metadata
import os
import pwd
import re
import shutil
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec

from ecl_sidecar.admin.access import first_changeable
from ecl_sidecar.admin.packages import registries
from ecl_sidecar.admin.packages.build_sandbox import BuildSandbox, StepFailed, remove_tree
from ecl_sidecar.admin.packages.programs import code_of
from ecl_sidecar.admin.packages.sources import Source, source_of
from ecl_sidecar.claim.launch import Launch, Package
from ecl_sidecar.claim.model import Server
from ecl_sidecar.claim.parser import suggestion
from ecl_sidecar.errors import Problem
from ecl_sidecar.files import make_folder
from ecl_sidecar.instance import Account, Instance
from ecl_sidecar.paths import invoking_user
from ecl_sidecar.spawner.integrity import STAMP, altered, is_intact, measure
from ecl_sidecar.spawner.sandbox import hidden_paths
from ecl_sidecar.spawner.supervisor import PATH
from ecl_sidecar.text import brief, visible

_NODE_MANAGERS = (
    ".nvm/versions/node/*/bin/node",
    ".config/nvm/versions/node/*/bin/node",
    ".local/share/fnm/node-versions/*/installation/bin/node",
    ".local/share/mise/installs/node/*/bin/node",
    ".asdf/installs/nodejs/*/bin/node",
    ".volta/tools/image/node/*/bin/node",
)
_NPM = "lib/node_modules/npm/bin/npm-cli.js"
_DOWNLOAD_FIX = "Check the package's name and version, and root's registry settings."
_NEEDED_PYTHON = re.compile(r"(?:satisfy|requires|depends\s+on)\s+Python\s*(?:>=|==|~=)\s*(3\.\d+)")
_COPY_NODE = r"""cp "$0" bin/node && ldd "$0" | sed -n 's/.* => \(.*\) (0x.*/\1/p' |
while read -r file; do case $file in "$1"/*) mkdir -p lib && cp "$file" lib/;; esac; done"""
"""With the libraries of its own installation, such as a shared `libnode`."""


class _Manifest(msgspec.Struct):
    version: str
    bin: str | dict[str, str] = {}


class _NpmLockEntry(msgspec.Struct):
    resolved: str = ""
    dependencies: dict[str, str] = {}


class _NpmLock(msgspec.Struct):
    packages: dict[str, _NpmLockEntry]


class _Revision(msgspec.Struct):
    commit_id: str


class _DirectUrl(msgspec.Struct):
    url: str
    vcs_info: _Revision | None = None
    subdirectory: str | None = None


def locked_copy(
    instance: Instance,
    name: str,
    account: Account,
    source: str,
    kept: Package | None,
    fill: Callable[[BuildSandbox], None],
    finish: Callable[[Path], str],
) -> Package:
    """`kept` serves again if it is of this source. `finish` gives a sealed copy's version."""
    if kept and kept.source == source:
        if not is_intact(kept):
            raise altered(instance, name)
        return kept
    _say(f"Installing {source.partition(':')[2]} for {name}…")
    make_folder(instance.packages, 0o700)
    folder = instance.packages / f"{name}.{os.urandom(4).hex()}"
    fill(build := BuildSandbox(instance, name, account, folder))
    build.seal()
    version = finish(folder)
    package = Package(str(folder), measure(str(folder)), version, source)
    is_intact(package)  # leaves the stamp
    return package


def install_package(
    instance: Instance, name: str, server: Server, account: Account, kept: Package | None
) -> tuple[Package, str]:
    """The copy of an npm or PyPI package, and its program."""
    source = source_of(server)

    def fill(build: BuildSandbox) -> None:
        (_install_npm if server.npm else _install_pypi)(instance, build, source)

    def finish(folder: Path) -> str:
        return _program(source, folder, server.program)[0]

    package = locked_copy(instance, name, account, str(source), kept, fill, finish)
    return package, _program(source, Path(package.folder), server.program)[1]


def check_installable(instance: Instance, server: Server) -> None:
    """What can be known of an install before anything is downloaded."""
    if source_of(server).uses_git() and not shutil.which("git", path=PATH):
        raise Problem("It comes from a repository, and git was not found.", "Install git.")
    _ = _find_node() if server.npm else find_python(instance)


def _say(text: str) -> None:
    print(visible(text), file=sys.stderr, flush=True)


def _install_npm(instance: Instance, build: BuildSandbox, source: Source) -> None:
    """Registry credentials are present only in a step in which no install script may run."""
    node, cli = _find_node()
    code, plain = {str(node), str(cli.parents[1])}, registries.for_scripts()
    foreign = not instance.same_account and first_changeable(instance.agent, sorted(code))
    if foreign:
        _say(f"Copying Node from {node}. {instance.agent.name} could have changed it before now.")
    place = _COPY_NODE if foreign or hidden_paths(instance, code) else 'ln -s "$0" bin/node'
    script = f"mkdir bin && echo {{}} > package.json && {place}"
    command = ["/bin/sh", "-c", script, str(node), str(node.parents[1])]
    libraries = map(str, filter(Path.is_dir, [node.parents[1] / "lib"]))
    build.run("Providing Node", "", command, plain, {*code, *filter(_is_real, libraries)})
    npm = [f"{build.folder}/bin/node", str(cli), "--prefix", str(build.folder), "--global=false"]
    npm.append("--cache=~/.npm")
    npm += ["--no-audit", "--no-fund", "--no-update-notifier", "--no-color", "--bin-links"]
    settings, spec = registries.for_npm(), source.spec
    scripts = registries.for_npm_scripts(settings)
    download = ["install", "--omit-lockfile-registry-resolved"]
    download += [f"--registry={each}" for each in source.registries]
    # npm runs the `prepare` script of a package from git despite --ignore-scripts.
    if source.uses_git():
        settings = registries.for_npm_git(settings)
        download.append(f"--ignore-scripts={str(not scripts).lower()}")
    else:
        download += ["--ignore-scripts", "--git=/bin/false"]
    download += ["--", spec, *source.others]
    build.run(f"Downloading {spec}", _DOWNLOAD_FIX, [*npm, *download], settings, code)
    if scripts:
        fix = "Install what it says is missing, such as a compiler."
        build.run(f"An install script of {spec}", fix, [*npm, "rebuild"], scripts, code)


def _is_real(path: str) -> bool:
    return os.path.realpath(path) == path


def _find_node() -> tuple[Path, Path]:
    """Node and its npm: on the caller's PATH, the system's, or in the home of who ran sudo."""
    folders = f"{os.environ.get('PATH', '')}:{PATH}".split(":")
    candidates = [Path(folder, "node") for folder in folders if os.path.isabs(folder)]
    with contextlib.suppress(KeyError):
        home = Path(pwd.getpwnam(invoking_user()).pw_dir)
        managed = (node for pattern in _NODE_MANAGERS for node in home.glob(pattern))
        candidates += sorted(managed, key=lambda node: _version(node.relative_to(home)))[::-1]
    for node in candidates:
        if shutil.which(node):
            beside = (node.resolve().parents[1] / _NPM, node.with_name("npm"))
            for cli in map(Path.resolve, beside):
                if cli.name == "npm-cli.js" and cli.is_file():
                    return node.resolve(), cli
    raise Problem(
        "Node and npm were not found.",
        'Install both for the whole machine, or name yours: sudo env "PATH=$PATH" ecl-sidecar …',
    )


def _version(path: Path) -> list[int]:
    return [int(digits) for digits in re.findall("[0-9]+", str(path))]


def _install_pypi(instance: Instance, build: BuildSandbox, source: Source) -> None:
    try:
        _install_on_python(instance, build, source)
    except StepFailed as failure:
        if source.python or not (needed := _NEEDED_PYTHON.findall(failure.output)):
            raise
        python = max(needed, key=lambda each: _version(Path(each)))
        _say(f"{source.spec} needs Python {python}.")
        for each in build.folder.iterdir():
            remove_tree(each)
        _install_on_python(instance, build, source._replace(python=python))


def _install_on_python(instance: Instance, build: BuildSandbox, source: Source) -> None:
    from uv import find_uv_bin

    uv, spec = os.path.realpath(find_uv_bin()), source.spec
    python = _python_of_version(instance, source.python) if source.python else find_python(instance)
    code, plain = {uv, *code_of((python or uv,))}, registries.for_scripts()
    own = f"{build.folder}/bin/python"
    common = ["--color=never", "--quiet"]
    make = [uv, "venv", *common, "--no-project", "--allow-existing", "."]
    if python:
        make += ["--no-python-downloads", "--python", python]
        build.run("Making a Python environment", "", make, plain, code)
    else:  # uv checks its download against a digest that it carries
        make += ["--managed-python", "--python", source.python]
        fix = f"Install Python {source.python} for the whole machine."
        settings = registries.for_python(build.folder / "python")
        build.run(f"Downloading Python {source.python}", fix, make, settings, code)
    settings, fix = registries.for_pypi(), _DOWNLOAD_FIX
    install = [uv, "pip", "install", *common, "--no-python-downloads", "--python", own]
    install += ["--link-mode=copy", *settings.options]
    install += [f"--default-index={each}" for each in source.registries]
    install += [f"--index={each}" for each in source.extra_registries]
    if settings.hold_credentials():  # a build would run the package's code beside them
        install.append("--no-build")
        fix += " While those hold credentials, only wheels are installed."
    wanted = [  # as uvx takes them
        each if "git+" in each else each.removesuffix("@latest").replace("@", "==")
        for each in (spec, *source.others)
    ]
    build.run(f"Installing {spec}", fix, [*install, "--", *wanted], settings, code)
    # The server cannot write bytecode. Some packages ship files that do not compile.
    compiling = (
        "import compileall, py_compile; compileall.compile_dir('lib', quiet=2, workers=0,"
        " invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)"
    )
    build.run(f"Compiling {spec}", "", [own, "-I", "-c", compiling], plain, code)


def _python_of_version(instance: Instance, version: str) -> str | None:
    """One on this machine that the agent cannot change."""
    folders = filter(os.path.isabs, f"{PATH}:{os.environ.get('PATH', '')}".split(":"))
    found = (Path(each, f"python{version}").resolve() for each in folders)
    for path in (*found, Path(sys.executable).resolve()):
        if path.name == f"python{version}" and path.is_file():
            with path.open("rb") as file:
                is_shim = file.read(2) == b"#!"
            code = [] if instance.same_account else sorted(code_of((str(path),)))
            if not (is_shim or (code and first_changeable(instance.agent, code))):
                return str(path)
    return None


def find_python(instance: Instance) -> str:
    """The system's, if it is recent, or else the gateway's own if the agent cannot change it."""
    names = [shutil.which("python3", path=PATH), *(Path("/usr/bin").glob("python3.*[0-9]"))]
    system = [Path(name).resolve() for name in names if name]
    recent = [each for each in system if _version(Path(each.name)) >= [3, 11]]
    if recent:
        return str(recent[0])
    own = os.path.realpath(sys.executable)
    if instance.same_account or not first_changeable(instance.agent, sorted(code_of((own,)))):
        return own
    raise Problem(
        f"There is no Python 3.11 or later that {instance.agent.name} cannot change.",
        "Install one for the whole machine. It needs neither pip nor venv.",
    )


def _program(source: Source, folder: Path, wanted: str | None) -> tuple[str, str]:
    """The installed version, and the path of the program to run."""
    kind, name, commit = source.kind, source.name, ""
    try:
        if not name:
            name, commit = (_from_git_npm if kind == "npm" else _from_git_pypi)(source, folder)
        version, offered = (_metadata_npm if kind == "npm" else _metadata_pypi)(name, folder)
    except (OSError, ValueError, KeyError, StopIteration):
        raise Problem(f"{source.spec} was installed without readable metadata.") from None
    programs = folder / ("node_modules/.bin" if kind == "npm" else "bin")
    offered = [each for each in offered if "/" not in each and (programs / each).is_file()]
    if not offered:
        raise Problem(f"{name} has no program to run.", "Check that it is an MCP server.")
    matching = [each for each in offered if _folded(each) == _folded(name.rpartition("/")[2])]
    if wanted is None and (matching or len({(programs / each).resolve() for each in offered}) < 2):
        wanted = (matching or offered)[0]
    if wanted not in offered:
        cause = f"has no program {brief(wanted)}" if wanted else "has several programs"
        raise Problem(f"{name} {cause}.", f"Name one with --program. {suggestion('', offered)}")
    return brief(version) + f" at commit {brief(commit)}" * bool(commit), str(
        programs / str(wanted)
    )


def _folded(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def inside(folder: Path, path: Path) -> Path:
    """A script may have left a link to something that only root can read."""
    path.resolve().relative_to(folder)
    return path


def _from_git_npm(source: Source, folder: Path) -> tuple[str, str]:
    """The name of the package that the repository held, and the commit."""
    text = inside(folder, folder / "package-lock.json").read_bytes()
    entries = msgspec.json.decode(text, type=_NpmLock).packages
    repository = "/".join(re.split("[/:]", source.spec.partition("#")[0])[-2:]).removesuffix(".git")
    name = next(name for name, spec in entries[""].dependencies.items() if repository in spec)
    return name, entries[f"node_modules/{name}"].resolved.rpartition("#")[2]


def _from_git_pypi(source: Source, folder: Path) -> tuple[str, str]:
    for marker in sorted(folder.glob("lib/*/site-packages/*.dist-info/direct_url.json")):
        origin = msgspec.json.decode(inside(folder, marker).read_bytes(), type=_DirectUrl)
        place = re.search(r"subdirectory=([^&]+)", source.spec)
        is_asked = origin.url in source.spec and origin.subdirectory == (place and place[1])
        if origin.vcs_info and is_asked:
            return marker.parent.name.partition("-")[0], origin.vcs_info.commit_id
    raise KeyError(source.spec)


def _metadata_npm(name: str, folder: Path) -> tuple[str, list[str]]:
    text = inside(folder, folder / "node_modules" / name / "package.json").read_text("utf-8-sig")
    manifest = msgspec.json.decode(text, type=_Manifest)
    names = [name] if isinstance(manifest.bin, str) else manifest.bin
    return manifest.version, [each.rpartition("/")[2] for each in names]


def _metadata_pypi(name: str, folder: Path) -> tuple[str, list[str]]:
    found = folder.glob("lib/*/site-packages/*.dist-info")
    info = next(each for each in found if _folded(each.name.partition("-")[0]) == _folded(name))
    for each in info.iterdir():
        inside(folder, each)
    distribution = importlib.metadata.PathDistribution(info)
    programs = [each.name for each in distribution.files or () if each.match("../bin/*")]
    return info.stem.partition("-")[2], programs


def remove_unused(instance: Instance, launches: Iterable[Launch]) -> None:
    """A copy that a server still runs from is left for a later review."""
    used = {each.package.folder for each in launches if each.package}
    for folder in {str(each).removesuffix(STAMP) for each in instance.packages.glob("*")} - used:
        with contextlib.suppress(OSError), open(folder + STAMP, "ab") as stamp:
            fcntl.flock(stamp, fcntl.LOCK_EX | fcntl.LOCK_NB)
            remove_tree(Path(folder))
            os.unlink(folder + STAMP)
