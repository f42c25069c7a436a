"""All the code that a server is seen to load. Whoever can change some can act as the server."""

import os
import re
import shlex
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from ecl_sidecar.admin.packages.programs import SCRIPTS, code_of
from ecl_sidecar.claim.launch import Image, Launch, split_share
from ecl_sidecar.spawner.sandbox import is_within
from ecl_sidecar.spawner.supervisor import PATH, search_path

RUNNER = (
    r"python[\d.]*|node(js)?|tsx|deno|bunx?|p?npx|p?npm|yarn|uvx?|pipx|poetry|java|dotnet|php|ruby"
    r"|perl|(ba|da|z)?sh|env|exec|dlx|tool|run"
)
"""The programs, and their subcommands, that run code which a later word names."""
CODE_VARIABLES = ("PYTHONPATH", "NODE_PATH", "LD_LIBRARY_PATH", "LD_PRELOAD")
PATH_LISTS = (*CODE_VARIABLES, "PYTHONHOME", "CLASSPATH", "RUBYLIB", "PERL5LIB", "BASH_ENV")
_PRELOADS = ("-r", "--require", "--import", "--loader", "--env-file", "-cp", "-classpath")


def loaded_by(launch: Launch) -> set[str]:
    """Going by its command and `env`. What its own code goes on to open cannot be seen."""
    if launch.image:
        return {launch.image.root, *_run_from_shares(launch, launch.image)}
    folders = list(filter(os.path.isabs, search_path(launch).split(":")))
    found = {*launch.code, *([launch.package.folder] if launch.package else [])}
    # Of a folder that other programs share, what matters is whether one can be put there.
    own = set(launch.env.get("PATH", "").split(":")) - set(PATH.split(":"))
    found.update(each if each in own else f"{each}/.new" for each in folders)
    for name in PATH_LISTS:
        found.update(filter(os.path.isabs, launch.env.get(name, "").split(":")))
    if not launch.package and _loads_from_working_folder(launch.command):
        within = launch.projects.within if launch.projects else ()
        starts = [launch.cwd] if launch.cwd else [split_share(each)[0] for each in within]
        found.update(starts)
    for command in launch.command, ("node", *_words(launch.env.get("NODE_OPTIONS", ""))):
        for file in files_run(command):
            interpreters = _through_env(file, ":".join(folders))
            found.update([file], _beside(Path(os.path.realpath(file))))
            found.update(*(code_of((each,)) for each in (file, *interpreters)))
    return found


def _run_from_shares(launch: Launch, image: Image) -> Iterator[str]:
    """An image's command may name a script that is not the image's own."""
    places = {each: each for each, _ in map(split_share, launch.folders())} | image.volumes
    words = [
        os.path.join(launch.cwd or "/", e) if e.endswith(SCRIPTS) else e for e in launch.command
    ]
    for file in words[0], *(each for each in words if each.endswith(SCRIPTS)):
        yield from (source for target, source in places.items() if is_within(file, [target]))


def _loads_from_working_folder(command: Sequence[str]) -> bool:
    """A runner finds modules there, except Python or Node when given a script's full path."""
    program = os.path.basename(command[0])
    script = next((each for each in command[1:] if not re.fullmatch("-[BEIOPSsu]+", each)), "")
    is_plain = re.fullmatch(r"python[\d.]*|node(js)?", program) and os.path.isabs(script)
    return bool(re.fullmatch(RUNNER, program)) and not is_plain


def _words(line: str) -> list[str]:
    try:
        return shlex.split(line)
    except ValueError:
        return line.split()


def files_run(command: Sequence[str]) -> Iterator[str]:
    """The program and, after a runner, each path up to its script. Later paths are data."""
    todo, before = list(reversed(command)), ""
    while todo:
        word = todo.pop()
        if before == "-c" and " " in word:  # a shell's own command
            todo += reversed(_words(word.replace(";", " ; ")))
            before = ""
            continue
        if "=" in word and not word.startswith("/"):
            before, _, word = word.partition("=")
        yield from filter(os.path.isabs, [word] if os.path.exists(word) else word.split(":"))
        leads_on = re.fullmatch(rf"{RUNNER}|-.*|cd|&&|;", os.path.basename(word))
        is_setting = before.startswith("-") or before == "cd" or before.isupper()
        is_script = os.path.isabs(word) and os.path.isfile(word) and before not in _PRELOADS
        if before == "-m" or (not leads_on and (is_script or not is_setting)):
            return
        before = word if leads_on else ""


def _through_env(file: str, path: str) -> list[str]:
    """The interpreter that a line such as `#!/usr/bin/env node` finds."""
    if not os.path.isfile(file):
        return []
    with open(file, "rb") as opened:
        named = re.match(rb"#! *\S*/env +(?:-\S+ +)*([\w.-]+)", opened.readline(4096))
    return list(filter(None, [named and shutil.which(named[1].decode(), path=path)]))


def _beside(script: Path) -> Iterator[str]:
    """The modules that a script can import because of where it lies."""
    if script.suffix in SCRIPTS and script.is_file():
        folder = script.parent
        modules = [each for each in folder.iterdir() if each.suffix in SCRIPTS]
        modules += (each.parent for each in folder.glob("*/__init__.py"))
        modules += filter(Path.exists, (each / "node_modules" for each in script.parents))
        yield from map(str, modules)
