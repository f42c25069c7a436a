"""Finding the project that the client was started in. The gateway checks whatever is named."""

import contextlib
import os
import re


def project_folders() -> list[str]:
    """The working folder, then the top of its git checkout, and the repository of a worktree."""
    found: list[str] = []
    with contextlib.suppress(OSError, ValueError):
        found.append(top := os.getcwd())
        while top != "/" and not os.path.exists(f"{top}/.git"):
            top = os.path.dirname(top)
        found.append(top)
        found += _repository_of(top)
    return found


def _repository_of(top: str) -> list[str]:
    """Of a worktree or a submodule, whose `.git` is a file that names a folder elsewhere.

    A server can write that file, so the folder counts only if it names this checkout in turn.
    """
    if not (named := _text(f"{top}/.git").removeprefix("gitdir: ")):
        return []
    folder = _resolved(top, named)
    repository, _, name = folder.rpartition("/worktrees/")
    if "/" not in name and _resolved(folder, _text(f"{folder}/gitdir")) == f"{top}/.git":
        return [repository] if os.path.isdir(f"{repository}/objects") else []
    checkout = re.search(r'(?m)^\s*worktree = "?(.*?)"?$', _text(f"{folder}/config"))
    return [folder] if checkout and _resolved(folder, checkout[1]) == top else []


def _resolved(folder: str, path: str) -> str:
    return os.path.realpath(os.path.join(folder, path))


def _text(path: str) -> str:
    if not os.path.isfile(path):  # a pipe would never answer
        return ""
    with open(path, "rb") as file:
        return os.fsdecode(file.read(8192)).rstrip("\r\n")
