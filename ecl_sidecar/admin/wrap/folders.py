"""What a server needs of the user's files, going by its entry. All of it runs as the user."""

import os
import re
from os.path import exists
from pathlib import Path
from typing import TypedDict

from ecl_sidecar.admin.packages.loaded_code import CODE_VARIABLES
from ecl_sidecar.admin.packages.programs import SCRIPTS, code_of, locate_program
from ecl_sidecar.admin.wrap.credentials import is_secret_name
from ecl_sidecar.errors import Problem
from ecl_sidecar.spawner.supervisor import PATH
from ecl_sidecar.text import brief

_OWN_PROGRAMS = (".local/bin", ".cargo/bin", "go/bin", ".bun/bin", ".deno/bin", ".volta/bin")
_PROJECT_MARKS = ("package.json", "pyproject.toml", "requirements.txt")
_PREFIX = re.compile(r"(--?[\w-]+=)?(file://|sqlite:///)?")


class Needs(TypedDict):
    program: str
    args: list[str]
    env: dict[str, str]
    share: list[str]
    code: list[str]
    notes: list[str]
    existing: list[int]
    """The positions of the arguments that name something in the file system."""


class Search:
    """`start` is the folder that the client would have started the server in, if it has one."""

    def __init__(self, home: Path, start: Path | None, shares_given: bool) -> None:
        self._home, self._start, self._shares_given = home, start, shares_given
        self._share: dict[str, bool] = {}
        self._code: list[str] = []
        self._notes: list[str] = []

    def needs(
        self, program: str, args: list[str], env: dict[str, str], path: str, in_folder: bool
    ) -> Needs:
        """`program` is empty for a package. `in_folder` says that the entry has a `cwd`."""
        program = program and self._program(program, path)
        placed = [self._word(word, args[n - 1] if n else "") for n, word in enumerate(args)]
        env = {name: self._variable(name, value) for name, value in env.items()}
        if in_folder and self._start:
            if "-m" in args and os.path.basename(program).startswith("python"):
                env.setdefault("PYTHONPATH", self._variable("PYTHONPATH", str(self._start)))
            elif not self._code:
                self._use(self._start, "cwd")
            self._notes.append(f"It will start in its own home, not in {self._start}.")
        words = [new or old for new, old in zip(placed, args, strict=True)]
        if program:
            code_of((program, *words))  # fails if it leads where this user cannot go
        return Needs(
            program=program,
            args=words,
            env=env,
            share=[each + ("" if writes else ":ro") for each, writes in self._share.items()],
            code=list(dict.fromkeys(self._code)),
            notes=self._notes,
            existing=[position for position, word in enumerate(placed) if word],
        )

    def _program(self, word: str, path: str) -> str:
        if "/" in word:
            word = str(self._path(word) or word)
        own = [self._home / each for each in _OWN_PROGRAMS]
        own += sorted(self._home.glob(".nvm/versions/node/*/bin"), reverse=True)
        folders = [*path.split(":"), *PATH.split(":"), *map(str, own)]
        return locate_program(word, ":".join(filter(os.path.isabs, folders)))

    def _path(self, text: str) -> Path | None:
        if text == "~" or text.startswith(("~/", "/")):
            return Path(str(self._home) + text[1:] if text[0] == "~" else text)
        relative = text in (".", "..") or text.startswith(("./", "../"))
        if relative and not self._start:
            raise Problem(
                f"{brief(text)} depends on the folder that the client is started in.",
                "Write the full path in the entry.",
            )
        # A bare word such as `serve` may only happen to be the name of a folder.
        if self._start and (relative or (re.search("[/.]", text) and exists(self._start / text))):
            return self._start / text
        return None

    def _word(self, word: str, before: str) -> str | None:
        """With its path spelled as the server will find it, or None if it names no file."""
        prefix = _PREFIX.match(word)[0]  # type: ignore[index]
        path = self._path(word.removeprefix(prefix))
        if path is None or not (exists(path) or (exists(path.parent) and len(path.parts) > 2)):
            return None
        path = Path(os.path.realpath(path))
        if path.suffix in SCRIPTS and path.is_file():
            self._code += self._project_of(path)
        else:
            self._use(path, prefix or (before if before.startswith("-") else ""))
        return prefix + str(path)

    def _variable(self, name: str, value: str) -> str:
        if name in CODE_VARIABLES:
            paths = [
                os.path.realpath(self._path(each) or each) for each in value.split(":") if each
            ]
            self._code += filter(exists, paths)
            return ":".join(paths)
        return ",".join(self._word(each, f"-{name}") or each for each in value.split(","))

    def _project_of(self, script: Path) -> list[str]:
        if "node_modules" in script.parts or script.stat().st_uid != os.geteuid():
            return [*code_of((str(script),))]
        folders = [each for each in script.parents if self._is_own(each) and each != self._home]
        marked = (each for each in folders if any(exists(each / mark) for mark in _PROJECT_MARKS))
        return [str(next(marked, script.parent if script.parent in folders else script))]

    def _is_own(self, folder: Path) -> bool:
        return folder.stat().st_uid == os.geteuid() and folder not in self._home.parents

    def _use(self, path: Path, label: str) -> None:
        folder = Path(os.path.realpath(path if path.is_dir() else path.parent))
        credential = path.is_file() and is_secret_name(label)
        if credential:
            self._notes.append(f"The agent can still read {path}, which may hold a credential.")
        if self._shares_given:
            return
        if not self._is_own(folder):
            if os.access(folder, os.W_OK) or self._home in path.parents:
                self._notes.append(f"{folder} is not the user's own, so only --share shares it.")
        elif folder == self._home.resolve() and not path.is_dir():
            raise Problem(
                f"To reach {path}, it would need the whole home folder.",
                "Move that file to a folder of its own, or choose with --share.",
            )
        else:
            self._share[str(folder)] = self._share.get(str(folder), False) or not credential
