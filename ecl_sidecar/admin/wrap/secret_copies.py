"""Finding copies of secrets, where clients, editors and shells are known to keep them."""

import contextlib
import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ecl_sidecar.admin.wrap.user import AgentUser, read_regular_file
from ecl_sidecar.credentials import is_credential, searchable_forms
from ecl_sidecar.errors import Problem

_HISTORIES = (
    ".claude/backups/*",
    ".config/Claude/logs/*",
    ".config/*/User/History/*/*",
    ".config/Code*/Backups/*/*/*",
    ".vscode-server/data/User/History/*/*",
    ".*_history",
    ".local/share/fish/fish_history",
)
_SETTINGS = (
    ".claude/settings*.json",
    ".config/*/User/sync/mcp/*",
    ".gemini/.env",
    ".codex/.env",
    ".env",
    ".*shrc",
    ".*profile",
    ".zshenv",
    ".config/fish/config.fish",
    ".config/environment.d/*",
)
_BACKUP = re.compile(
    r"(?i)[~#]$|[ ._(-](bak|backup|old|orig|save|tmp|copy|corrupted)(?![a-z])|\.(json|toml|env)\.\d"
)


class Secret(NamedTuple):
    server: str
    variable: str
    value: str

    @property
    def label(self) -> str:
        return f"{self.variable} of {self.server}"

    def is_in(self, text: str) -> bool:
        """A weak password, such as `postgres`, counts only where it is given as this variable."""
        if forms := searchable_forms(self.variable, self.value):
            return any(form in text for form in forms)
        given = rf"""{self.variable}["'\\ ]*[=:]["'\\ ]*{re.escape(self.value)}"""
        return is_credential(self.variable, self.value) and bool(re.search(given, text))


def find_copies(user: AgentUser, files: list[Path], secrets: list[Secret]) -> dict[Path, list[str]]:
    """For each file that the user can read, the labels of the secrets in it."""

    def search() -> Iterator[tuple[Path, list[str]]]:
        places = *_beside(files), *_in(user.home, _HISTORIES + _SETTINGS)
        for path in map(Path, dict.fromkeys(map(os.path.realpath, places))):
            with contextlib.suppress(OSError, Problem):
                text = read_regular_file(path).decode(errors="replace")
                if labels := {each.label for each in secrets if each.is_in(text)}:
                    yield path, sorted(labels)

    return dict(user.run(lambda: [*search()], list[tuple[Path, list[str]]])) if secrets else {}


def history_files(home: Path, in_use: list[Path]) -> set[Path]:
    """The backups, logs and histories, which no program takes its settings from."""
    found = [each for each in _beside(in_use) if _BACKUP.search(each.name)] + _in(home, _HISTORIES)
    # A link may lead to a file that is in use.
    kept = {os.path.realpath(each) for each in found if not each.is_symlink()}
    return set(map(Path, kept - {*map(os.path.realpath, in_use)}))


def _in(home: Path, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in home.glob(pattern)]


def _beside(files: Iterable[Path]) -> Iterator[Path]:
    for file in files:
        for each in (file, Path(os.path.realpath(file))):
            yield from each.parent.glob(f"*{glob.escape(each.stem)}*")
            yield from each.parent.glob(".env*")
        if file.parent.name.startswith("."):  # such as a project's .vscode
            yield from file.parent.parent.glob(".env*")


def repositories_of(user: AgentUser, path: Path) -> list[Path]:
    """The git repositories that hold the file, innermost first."""

    def search() -> list[Path]:
        return [e for e in Path(os.path.realpath(path)).parents if os.path.exists(e / ".git")]

    return user.run(search, list[Path])
