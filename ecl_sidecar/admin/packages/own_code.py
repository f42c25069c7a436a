"""A locked copy of a server's own files, which the agent could otherwise change (MG1-009)."""

import os
import re
import time
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from ecl_sidecar.admin.access import first_changeable
from ecl_sidecar.admin.packages import registries
from ecl_sidecar.admin.packages.build_sandbox import BuildSandbox
from ecl_sidecar.admin.packages.installer import find_python, locked_copy
from ecl_sidecar.admin.packages.loaded_code import PATH_LISTS, files_run, loaded_by
from ecl_sidecar.admin.packages.programs import code_of
from ecl_sidecar.admin.wrap.clients import CLIENTS
from ecl_sidecar.claim.launch import Launch, Package
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Account, Instance
from ecl_sidecar.spawner.sandbox import hidden_paths, is_within
from ecl_sidecar.spawner.supervisor import PATH

_COPY = r"""
import os, re, shutil, sys
top, unwanted, *roots = sys.argv[1:]
any_root = os.fsencode("|".join(map(re.escape, roots)))
named = re.compile(rb"(?<![\w./-])(?=(%s)(?![\w.-]))" % any_root)
def moved(text):
    return named.sub(lambda _: os.fsencode(top), text)
def left_out(folder, names):
    modes = {name: os.lstat(f"{folder}/{name}").st_mode >> 12 for name in names}
    special = [name for name in names if modes[name] not in (4, 8, 10)]
    return [*special, *shutil.ignore_patterns(*unwanted.split())(folder, names)]
for root in roots:
    os.makedirs(top + os.path.dirname(root), exist_ok=True)
    if os.path.isdir(root):
        shutil.copytree(root, top + root, symlinks=True, ignore=left_out)
    else:
        shutil.copy2(root, top + root)
for folder, folders, files in os.walk(top):
    os.chmod(folder, 0o700)
    for path in (f"{folder}/{name}" for name in folders + files):
        if os.path.islink(path):
            target = os.readlink(os.fsencode(path))
            os.unlink(path)
            os.symlink(moved(target), path)
        elif re.search(r"/(bin/[^/]+|pyvenv.cfg|[^/]+\.pth|__editable__[^/]+\.py)$", path):
            if os.path.isfile(path) and b"\0" not in (text := open(path, "rb").read()):
                os.chmod(path, os.stat(path).st_mode | 0o200)
                with open(path, "wb") as file:
                    file.write(moved(text))
"""
"""Links, and the paths that a virtual environment holds, are made to lead into the copy."""
_CONFIGS = {each.partition("/")[0] for client in CLIENTS.values() for each in client.project_files}
_UNWANTED = " ".join((".git", ".claude", *sorted(_CONFIGS)))
"""An agent's config may still hold the secrets of other servers."""


def to_copy(instance: Instance, launch: Launch) -> list[str]:
    """The outermost files and folders of its code that the agent can change."""
    real = {each for each in loaded_by(launch) if os.path.exists(each)}
    real = {each for each in real if os.path.realpath(each) == each}
    real = {each for each in real if not is_within(each, real - {each})}
    if instance.same_account:
        own = {each for each in real if hidden_paths(instance, {each}) or each in launch.code}
    else:
        own = {each for each in real if first_changeable(instance.agent, [each])}
    return sorted(own)


def run_from_copy(
    instance: Instance, launch: Launch, account: Account, kept: Package | None
) -> Launch:
    """`launch.code` is all of its code here. Arguments that are data still name the originals."""
    if not (roots := to_copy(instance, launch)):
        raise Problem("None of its code can be changed, so none is copied.", "Remove `copy`.")

    def fill(build: BuildSandbox) -> None:
        python = find_python(instance)
        command = [python, "-I", "-c", _COPY, f"{build.folder}/files", _UNWANTED, *roots]
        fix, code = "Check that its owner can read every file.", {*roots, *code_of((python,))}
        build.run("Copying its code", fix, command, registries.for_scripts(), code)

    def moved(text: str, among: Iterable[str]) -> str:
        def one(path: re.Match[str]) -> str:
            is_copied = path[0] in among and is_within(path[0], roots)
            return f"{package.folder}/files{path[0]}" if is_copied else path[0]

        return re.sub(r"(?<![^=:])/[^:]*", one, text)

    def finish(_: Path) -> str:
        return time.strftime("%Y-%m-%d %H:%M")

    source = f"copy:{', '.join(roots)}"
    package = locked_copy(instance, launch.name, account, source, kept, fill, finish)
    run = {*files_run(launch.command)}
    command = tuple(moved(word, run) for word in launch.command)
    env = {n: moved(v, v.split(":")) if n in PATH_LISTS else v for n, v in launch.env.items()}
    if command[0] != launch.command[0]:
        env.setdefault("PATH", f"{os.path.dirname(command[0])}:{PATH}")
    code = (package.folder, *(each for each in launch.code if not is_within(each, roots)))
    return replace(launch, command=command, env=env, code=code, package=package)
