"""Finding a server's program, and the folders that it needs in order to run."""

import contextlib
import os
import shlex
import shutil
import stat
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from ecl_sidecar.admin.access import as_account
from ecl_sidecar.admin.install import units
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Instance
from ecl_sidecar.spawner.sandbox import is_within
from ecl_sidecar.spawner.supervisor import PATH
from ecl_sidecar.text import brief

SCRIPTS = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".pl", ".jar")
_MAX_LINKS = 40
DOWNLOADERS = {
    **dict.fromkeys(("npx", "npm exec", "pnpx", "pnpm dlx", "yarn dlx", "bunx"), "--npm"),
    **dict.fromkeys(("uvx", "uv tool run", "pipx run"), "--pypi"),
}


def locate_program(word: str, path: str | None = None) -> str:
    """An absolute path, because a server gets none of the caller's environment."""
    found = shutil.which(word, path=path) or shutil.which(word, path=PATH)
    if found is None:
        raise Problem(
            f"There is no program {brief(word, 200)} that can be run.",
            "Give its full path, or have it installed with --npm or --pypi.",
        )
    return os.path.abspath(found)


def downloader_in(command: Sequence[str]) -> tuple[str, list[str]] | None:
    """The one of `DOWNLOADERS` that starts the command, and the words after it."""
    words = [os.path.basename(command[0]), *command[1:]]
    for runner in DOWNLOADERS:
        if words[: len(runner.split())] == runner.split():
            return runner, words[len(runner.split()) :]
    return None


def refuse_downloader(command: Sequence[str]) -> None:
    """Such a command would run whatever the registry holds on the day."""
    if os.path.basename(command[0]) in ("docker", "podman") and "run" in command[1:3]:
        raise Problem(
            "A server's unprivileged account cannot start a container.",
            "Have its image unpacked into the sandbox instead: `add NAME --image REF`.",
        )
    if not (found := downloader_in(command)):
        return
    runner, rest = found
    while rest[:1] in (["-y"], ["--yes"]):
        del rest[0]
    if not rest or rest[0].startswith("-"):
        rest = ["PKG"]
    instead = shlex.join([DOWNLOADERS[runner], rest[0], *(["--", *rest[1:]] if rest[1:] else [])])
    instead = "--url URL" if rest[0].partition("@")[0] == "mcp-remote" else instead
    raise Problem(
        f"{runner} downloads code each time that it starts, so no review could pin it.",
        f"Install a locked copy instead: `add NAME {brief(instead, 300)}`.",
    )


def code_words(command: Sequence[str]) -> dict[int, str]:
    """The program and its script, by where they stand in a command."""
    operands = [index for index, word in enumerate(command) if index and not word.startswith("-")]
    scripts = [index for index in operands[:1] if command[index].endswith(SCRIPTS)]
    return {index: command[index] for index in (0, *scripts) if os.path.isabs(command[index])}


def past_hidden_links(file: str, hidden: list[str]) -> Iterator[str]:
    """The file, then each path that it resolves to, up to one that a server can open.

    A server cannot see a lone symlink in a home, such as those that pipx puts in `~/.local/bin`.
    """
    yield file
    step = Path(file)
    for _ in range(_MAX_LINKS):
        real = Path(os.path.realpath(step.parent), step.name)
        is_hidden = is_within(str(step), hidden) or is_within(str(real), hidden)
        is_lone_link = real.is_symlink() and _installation(real) == real
        step = next(_leads_to(real)) if is_lone_link else real
        if is_hidden:
            yield str(step)
        if not is_lone_link:
            return


def code_of(command: tuple[str, ...]) -> set[str]:
    """The installations that the program, its interpreter and its script are part of."""
    found: set[str] = set()
    seen: set[Path] = set()
    todo = [Path(file) for file in code_words(command).values()]
    while todo and len(seen) < _MAX_LINKS:
        file = todo.pop()
        if file in seen or not _is_file(file):
            continue
        seen.add(file)
        found.add(str(_installation(Path(os.path.realpath(file.parent), file.name))))
        todo += _leads_to(file)
    return found


def _is_file(path: Path) -> bool:
    """Raises for a path that may not be looked at, which `Path.is_file` hides from Python 3.14."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return stat.S_ISREG(path.stat().st_mode)
    return False


def _leads_to(file: Path) -> Iterator[Path]:
    if file.is_symlink():
        yield Path(os.path.normpath(Path(os.path.realpath(file.parent), file.readlink())))
        return
    with file.open("rb") as opened:
        first = opened.readline(4096)
    if first.startswith(b"#!") and (words := os.fsdecode(first[2:]).split()):
        yield Path(words[0])
    # A launcher in a virtual environment may reach its interpreter through a shell.
    if (file.parent.parent / "pyvenv.cfg").is_file():
        yield file.parent / "python"


def _installation(file: Path) -> Path:
    """The outermost `node_modules`, the prefix of a `bin`, or else the one file."""
    for folder in reversed(file.parents):
        if folder.name == "node_modules":
            return folder
    prefix = file.parent.parent
    if str(file.parent) in PATH.split(":"):  # the system's own, which is not one program's
        return file
    self_contained = ("pyvenv.cfg", "include/node", "lib/pkgconfig/python3.pc", "conda-meta")
    if file.parent.name == "bin" and any((prefix / mark).exists() for mark in self_contained):
        return prefix
    if file.parent.name == "bin" and any(prefix.glob("lib/python3*/os.py")):
        return prefix
    return file


def connect_command(instance: Instance, name: str) -> list[str]:
    """What an agent's config runs to reach a server.

    That is the command that `install` provides, or until then this one, if the agent can run it.
    """
    script = shutil.which("ecl-sidecar", path=os.path.dirname(sys.argv[0]) or None)
    program = [os.path.abspath(script)] if script else [sys.executable, "-m", "ecl_sidecar"]

    def can_run() -> bool:
        runs = all(os.access(each, os.X_OK) for each in (program[0], sys.executable))
        return runs and all(os.access(each, os.R_OK) for each in (__file__, os.__file__))

    if not instance.same_account and (
        units.is_installed(instance)
        or (os.geteuid() == 0 and not as_account(instance.agent, can_run, bool))
    ):
        program = [str(units.PROGRAM)]
    return [*program, *instance.home_options, "connect", name]
