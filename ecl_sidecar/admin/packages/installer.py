"""Locked copies of servers from npm and PyPI: installing, keeping and removing them."""

import contextlib
import fcntl
import importlib.metadata
import os
import pwd
import re
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

import msgspec

from ecl_sidecar.admin.access import first_changeable
from ecl_sidecar.admin.packages import registries
from ecl_sidecar.admin.packages.build_sandbox import BuildSandbox, remove_tree
from ecl_sidecar.admin.packages.programs import code_of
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

_SPECS = {
    "npm": r"((?:@\w[\w.~-]*/)?\w[\w.~-]*)(?:@[\w .+*^~<>=|-]+)?",
    "pypi": r"(\w[\w.-]*) *(?:\[[\w., -]*\])? *(?:[<>=!~][\w .,+*<>=!~-]+|@[\w.+!-]+)?",
}
_ARCHIVES = (".tgz", ".tar", ".tar.gz", ".whl", ".zip")
_EXAMPLES = {"npm": "@scope/name or name@1.2.3", "pypi": "name or name==1.2.3"}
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


class _Manifest(msgspec.Struct):
    version: str
    bin: str | dict[str, str] = {}


def _parse_spec(server: Server) -> tuple[str, str, str]:
    """The registry, the package as it is asked for, and its name."""
    kind, spec = ("npm", server.npm) if server.npm else ("pypi", str(server.pypi))
    named = re.fullmatch(_SPECS[kind], spec.strip(), re.ASCII)
    if not named or named[0].endswith(_ARCHIVES):
        shown = brief(registries.USER_IN_URL.sub("…@", spec))
        raise Problem(
            f"{shown} does not name a package of the registry.",
            f"Write {_EXAMPLES[kind]}. For code from elsewhere, install it and give `-- COMMAND`.",
        )
    return kind, named[0], named[1]


def install_package(
    instance: Instance, name: str, server: Server, account: Account, kept: Package | None
) -> tuple[Package, str]:
    """The copy and its program. `kept` serves again if it is what the claim still asks for."""
    kind, spec, title = _parse_spec(server)
    if kept and kept.source == f"{kind}:{spec}":
        if not is_intact(kept):
            raise altered(instance, name)
        return kept, _program(kind, title, Path(kept.folder), server.program)[1]
    _say(f"Installing {spec} for {name}…")
    make_folder(instance.packages, 0o700)
    folder = instance.packages / f"{name}.{os.urandom(4).hex()}"
    build = BuildSandbox(instance, name, account, folder)
    (_install_npm if kind == "npm" else _install_pypi)(instance, build, spec)
    build.seal()
    version, program = _program(kind, title, folder, server.program)
    package = Package(str(folder), measure(str(folder)), version, f"{kind}:{spec}")
    is_intact(package)  # leaves the stamp
    return package, program


def _say(text: str) -> None:
    print(visible(text), file=sys.stderr, flush=True)


def _install_npm(instance: Instance, build: BuildSandbox, spec: str) -> None:
    """Registry credentials are present only in the step in which no install script may run."""
    node, cli = _find_node()
    code, plain = {str(node), str(cli.parents[1])}, registries.for_scripts()
    foreign = not instance.same_account and first_changeable(instance.agent, sorted(code))
    if foreign:
        _say(f"Copying Node from {node}. {instance.agent.name} could have changed it before now.")
    place = "cp" if foreign or hidden_paths(instance, code) else "ln -s"
    script = f'mkdir bin && {place} "$0" bin/node && echo {{}} > package.json'
    build.run("Providing Node", "", ["/bin/sh", "-c", script, str(node)], plain, code)
    npm = [f"{build.folder}/bin/node", str(cli), "--prefix", str(build.folder), "--global=false"]
    npm.append("--cache=~/.npm")
    npm += ["--no-audit", "--no-fund", "--no-update-notifier", "--no-color", "--bin-links"]
    # npm runs the `prepare` script of a dependency from git despite --ignore-scripts.
    download = ["install", "--ignore-scripts", "--git=/bin/false"]
    download += ["--omit-lockfile-registry-resolved", "--", spec]
    settings = registries.for_npm()
    build.run(f"Downloading {spec}", _DOWNLOAD_FIX, [*npm, *download], settings, code)
    chosen = re.findall(r"(?m)^ignore-scripts *= *(\w+)", settings.files[".npmrc"])
    chosen += (text for key, text in settings.env.items() if key.lower().endswith("ignore_scripts"))
    if chosen[-1:] != ["true"]:
        fix = "Install what it says is missing, such as a compiler."
        build.run(f"An install script of {spec}", fix, [*npm, "rebuild"], plain, code)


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


def _install_pypi(instance: Instance, build: BuildSandbox, spec: str) -> None:
    from uv import find_uv_bin

    uv, python = os.path.realpath(find_uv_bin()), _find_python(instance)
    code, plain = {uv, *code_of((python,))}, registries.for_scripts()
    own = f"{build.folder}/bin/python"
    common = ["--no-python-downloads", "--color=never", "--quiet"]
    make = [uv, "venv", *common, "--no-project", "--allow-existing", "--python", python, "."]
    build.run("Making a Python environment", "", make, plain, code)
    settings, fix = registries.for_pypi(), _DOWNLOAD_FIX
    install = [uv, "pip", "install", *common, "--python", own, "--link-mode=copy"]
    install += settings.options
    if settings.hold_credentials():  # a build would run the package's code beside them
        install.append("--no-build")
        fix += " While those hold credentials, only wheels are installed."
    requirement = spec.removesuffix("@latest").replace("@", "==")  # as uvx takes it
    build.run(f"Installing {spec}", fix, [*install, "--", requirement], settings, code)
    # The server cannot write bytecode. Some packages ship files that do not compile.
    compiling = (
        "import compileall, py_compile; compileall.compile_dir('lib', quiet=2, workers=0,"
        " invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)"
    )
    build.run(f"Compiling {spec}", "", [own, "-I", "-c", compiling], plain, code)


def _find_python(instance: Instance) -> str:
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


def _program(kind: str, name: str, folder: Path, wanted: str | None) -> tuple[str, str]:
    """The installed version, and the path of the program to run."""
    try:
        version, offered = (_metadata_npm if kind == "npm" else _metadata_pypi)(name, folder)
    except (OSError, ValueError, StopIteration):
        raise Problem(f"{name} was installed without readable metadata.") from None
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
    return brief(version), str(programs / str(wanted))


def _folded(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _inside(folder: Path, path: Path) -> Path:
    """A script may have left a link to something that only root can read."""
    path.resolve().relative_to(folder)
    return path


def _metadata_npm(name: str, folder: Path) -> tuple[str, list[str]]:
    text = _inside(folder, folder / "node_modules" / name / "package.json").read_text("utf-8-sig")
    manifest = msgspec.json.decode(text, type=_Manifest)
    names = [name] if isinstance(manifest.bin, str) else manifest.bin
    return manifest.version, [each.rpartition("/")[2] for each in names]


def _metadata_pypi(name: str, folder: Path) -> tuple[str, list[str]]:
    found = folder.glob("lib/*/site-packages/*.dist-info")
    info = next(each for each in found if _folded(each.name.partition("-")[0]) == _folded(name))
    for each in info.iterdir():
        _inside(folder, each)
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
