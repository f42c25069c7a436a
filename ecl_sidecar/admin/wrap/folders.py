"""Working out from an entry which of the user's folders its server needs. Runs as the user."""

import os
import re
from collections.abc import Iterable
from os.path import exists
from pathlib import Path

from ecl_sidecar.admin.packages.loaded_code import CODE_VARIABLES, RUNNER
from ecl_sidecar.admin.packages.programs import SCRIPTS, code_of, locate_program
from ecl_sidecar.admin.wrap.user import read_regular_file
from ecl_sidecar.claim.launch import ITSELF, split_share
from ecl_sidecar.credentials import is_credential_name
from ecl_sidecar.errors import Problem
from ecl_sidecar.keystore.secrets import as_secret
from ecl_sidecar.spawner.sandbox import is_within
from ecl_sidecar.spawner.supervisor import PATH
from ecl_sidecar.text import brief

_USER_BIN_FOLDERS = (".local/bin", ".cargo/bin", "go/bin", ".bun/bin", ".deno/bin", ".volta/bin")
_HIDDEN = ("/home", "/run", "/media", "/mnt", "/tmp", "/var/tmp")
_PROJECT_FILES = ("package.json", "pyproject.toml", "requirements.txt")
_USUAL_PROJECTS = ("src", "code", "dev", "git", "projects", "repos", "work", "workspace")
DATABASE_OPTION = "--db-path"
_PREFIX = re.compile(r"(--?[\w-]+=)?(file://|sqlite:///)?")


def _holds_credential(path: Path, label: str) -> bool:
    return path.is_file() and (is_credential_name(label) or label.endswith("KUBECONFIG"))


class PathResolver:
    """Makes an entry's paths absolute, and collects the shares and code that they call for.

    `start` is the folder that the client would have started the server in, if it has one.
    """

    def __init__(self, home: Path, start: Path | None, shares_given: bool) -> None:
        self._home, self._start, self._shares_given = home, start, shares_given
        self._writable: dict[str, bool] = {}
        self._named: list[str] = []
        self.code: list[str] = []
        self.notes: list[str] = []
        self.needs_project = False
        """Whether a path depends on where the client is started."""
        self.has_relative_code = False
        self.follows_client = True
        """False if the entry, or its client, fixes the folder that the server starts in."""

    @property
    def shares(self) -> list[str]:
        return [each + ("" if writable else ":ro") for each, writable in self._writable.items()]

    def left_out(self, chosen: list[str] | None) -> list[str]:
        """A note for each path of the entry's that the server will not be able to use as before."""
        shared = [split_share(each)[0] for each in (self.shares if chosen is None else chosen)]
        return [
            f"{path} is not shared, so it will not find it. To share it, use --share."
            for path in dict.fromkeys(self._named)
            if is_within(path, [str(self._home), *_HIDDEN]) and not is_within(path, shared)
        ]

    def working_folder(
        self, start: Path, command: list[str], env: dict[str, str], has_secrets: bool
    ) -> str | None:
        """Gives the server what it would have found in `start`. May add to `env`.

        Returns its `cwd`, if it can start there.
        """
        if start.resolve() != self._home.resolve():  # to start there is not to need all of it
            if "-m" in command and os.path.basename(command[0]).startswith("python"):
                env.setdefault("PYTHONPATH", self.variable("PYTHONPATH", str(start)))
            if not (self.code and has_secrets):
                self._share(start, "cwd")
        # With secrets, a runner would load code from a folder that the agent can write.
        is_runner = re.fullmatch(RUNNER, os.path.basename(command[0]))
        if os.path.realpath(start) in self._writable and not (has_secrets and is_runner):
            return os.path.realpath(start)
        self.notes.append(f"It will start in its own home, not in {start}.")
        return None

    def projects(self, used_in: Iterable[Path]) -> list[str]:
        """The folders that hold the entry's own project, or else those that the user works in.

        A project that lies directly in the home, or in another's folder, is named by itself.
        """
        home = self._home.resolve()
        found: dict[Path, str] = {}
        for each in map(Path.resolve, [self._start] if self._start else used_in):
            is_hidden = each == home or str(each).startswith(f"{home}/.")
            if is_hidden or not (each.is_dir() and self._is_own(each)) or each in home.parents:
                continue
            if each.parent != home and self._is_own(each.parent):
                found.setdefault(each.parent, "")
            elif each.parent == home or self._start:
                found[each] = ITSELF
        if not self._start:
            for each in home.iterdir():
                is_usual = each.name.lower() in _USUAL_PROJECTS and each.is_dir()
                if is_usual and not home.is_relative_to(each.resolve()):
                    found.setdefault(each.resolve(), "")
        return sorted(f"{e}{found[e]}" for e in found if found.keys().isdisjoint(e.parents))

    def credential_file(self, name: str, value: str) -> tuple[str, str] | None:
        """The place below `~` and the text of the credential file that a variable names."""
        path = self._path(value) if value.startswith(("/", "~/")) else None
        if not (path and _holds_credential(path, name) and path.is_relative_to(self._home)):
            return None
        as_secret(data := read_regular_file(path), name)
        return f"~/{path.relative_to(self._home)}", data.decode()

    def program(self, word: str, path: str) -> str:
        if "/" in word:
            word = str(self._path(word) or word)
        own = [self._home / each for each in _USER_BIN_FOLDERS]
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

    def argument(self, word: str, before: str) -> str | None:
        """The argument with its real, full path, or None if it names no file."""
        prefix = _PREFIX.match(word)[0]  # type: ignore[index]
        text = word.removeprefix(prefix)
        below = not self._start and text.startswith("./") and not text.endswith(SCRIPTS)
        if self.follows_client and (text in (".", "./") or below):
            self.needs_project = True
            return word
        path = self._path(text)
        if path is None or not (exists(path) or (exists(path.parent) and len(path.parts) > 2)):
            self._named += [str(path)] if path else []
            return None
        path = Path(os.path.realpath(path))
        if path.suffix in SCRIPTS and path.is_file():
            self.code += self._project_of(path)
            self.has_relative_code |= not text.startswith(("/", "~"))
        elif before == DATABASE_OPTION and path.parent == self._home and not self._shares_given:
            return f"~/{path.name}"  # SQLite writes beside it, so it moves to the server's home
        else:
            self._share(path, prefix or (before if before.startswith("-") else ""))
        return prefix + str(path)

    def variable(self, name: str, value: str) -> str:
        if name == "AWS_PROFILE":
            for file in filter(
                exists, [self._home / ".aws/credentials", self._home / ".aws/config"]
            ):
                self._share(file, "credentials")
        if name in CODE_VARIABLES:
            paths = [
                os.path.realpath(self._path(each) or each) for each in value.split(":") if each
            ]
            self.code += filter(exists, paths)
            return ":".join(paths)
        return ",".join(self.argument(each, f"-{name}") or each for each in value.split(","))

    def _project_of(self, script: Path) -> list[str]:
        if "node_modules" in script.parts or script.stat().st_uid != os.geteuid():
            return [*code_of((str(script),))]
        folders = [each for each in script.parents if self._is_own(each) and each != self._home]
        marked = (each for each in folders if any(exists(each / mark) for mark in _PROJECT_FILES))
        return [str(next(marked, script.parent if script.parent in folders else script))]

    def _is_own(self, folder: Path) -> bool:
        return folder.stat().st_uid == os.geteuid() and folder not in self._home.parents

    def _share(self, path: Path, label: str) -> None:
        folder = Path(os.path.realpath(path if path.is_dir() else path.parent))
        self._named.append(os.path.realpath(path))
        if credential := _holds_credential(path, label):
            offer = " --broker-files gives it to the broker." * bool(re.match("-[A-Z]", label))
            self.notes.append(
                f"The agent can still read {path}, which may hold a credential.{offer}"
            )
        if self._shares_given:
            return
        if not self._is_own(folder):
            if os.access(folder, os.W_OK) or self._home in path.parents:
                self.notes.append(f"{folder} is not the user's own. To share it, use --share.")
        elif folder == self._home.resolve() and not path.is_dir():
            raise Problem(
                f"To reach {path}, it would need the whole home folder.",
                "Move that file to a folder of its own, or choose with --share.",
            )
        else:
            self._writable[str(folder)] = self._writable.get(str(folder), False) or not credential
