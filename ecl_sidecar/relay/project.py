"""Finding the project that the client was started in. The gateway checks whatever is named."""

import contextlib
import os


def project_folders() -> list[str]:
    """The working folder, then the top of its git checkout, and the repository of a worktree."""
    found: list[str] = []
    with contextlib.suppress(OSError, ValueError):
        found.append(top := os.getcwd())
        while top != "/" and not os.path.exists(f"{top}/.git"):
            top = os.path.dirname(top)
        found.append(top)
        found.append(_named_in(top, ".git"))  # it is a file only in a worktree or a submodule
        found[-1] = _named_in(found[-1], "commondir")
    return found


def _named_in(folder: str, name: str) -> str:
    with open(f"{folder}/{name}", "rb") as file:
        text = os.fsdecode(file.read(4096)).rstrip("\r\n")
    return os.path.realpath(os.path.join(folder, text.removeprefix("gitdir: ")))
