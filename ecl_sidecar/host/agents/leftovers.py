"""Other copies of moved secrets, where clients, editors and shells are known to keep them."""

import glob
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import quote

from ecl_sidecar.errors import Problem
from ecl_sidecar.host.agents.user import User, content_of

_IN_HOME = (
    ".claude/backups/*",
    ".claude/settings*.json",
    ".config/Claude/logs/*",
    ".config/*/User/History/*/*",
    ".config/*/User/sync/mcp/*",
    ".config/Code*/Backups/*/*/*",
    ".vscode-server/data/User/History/*/*",
    ".gemini/.env",
    ".codex/.env",
    ".env",
    ".*_history",
    ".*shrc",
    ".*profile",
    ".zshenv",
    ".config/fish/config.fish",
    ".config/environment.d/*",
)


def copies(
    user: User, files: Iterable[Path], secrets: Iterable[tuple[str, str]]
) -> dict[str, list[str]]:
    """For each file that the user can read, the labels of the secrets in it."""
    spellings = [
        (label, {form.encode() for form in (value, json.dumps(value)[1:-1], quote(value, safe=""))})
        for label, value in secrets
    ]

    def search() -> dict[str, list[str]]:
        found = {}
        for path in dict.fromkeys(map(os.path.realpath, _places(user.home, files))):
            try:
                data = content_of(Path(path))
            except (OSError, Problem):
                continue
            labels = {label for label, forms in spellings if any(form in data for form in forms)}
            if labels:
                found[os.fsencode(path).decode(errors="replace")] = sorted(labels)
        return found

    return dict(user.does(search)) if spellings else {}


def _places(home: Path, files: Iterable[Path]) -> Iterator[Path]:
    for file in files:
        for each in (file, Path(os.path.realpath(file))):
            yield from each.parent.glob(f"*{glob.escape(each.stem)}*")
            yield from each.parent.glob(".env*")
    for pattern in _IN_HOME:
        yield from home.glob(pattern)


def repository_of(user: User, path: Path) -> str | None:
    def search() -> str | None:
        folders = Path(os.path.realpath(path)).parents
        return next((str(each) for each in folders if os.path.exists(each / ".git")), None)

    found: str | None = user.does(search)
    return found
