"""Other copies of moved secrets, where clients, editors and shells are known to keep them."""

import base64
import contextlib
import glob
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from urllib.parse import quote, quote_plus

from ecl_sidecar.admin.wrap.credentials import is_secret_name
from ecl_sidecar.admin.wrap.user import User, content_of
from ecl_sidecar.errors import Problem

_RECORDS = (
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
_COMMONPLACE = re.compile(r"[A-Za-z ._-]{0,15}|[0-9]{0,12}")
_ASSIGNED_TO = re.compile(r"""([\w-]+)["'\\]* *[=:] *["'\\]*(?:\w+ )?\Z""")


def replaced(text: str, label: str, value: str, new: Callable[[str], str]) -> str:
    """With `new(spelling)` in the place of each copy of a secret. `label` names its variable."""
    forms = [json.dumps(value)[1:-1], quote(value, safe=""), quote_plus(value), value]
    with contextlib.suppress(ValueError):  # a URL's user:password is stored as a Basic header
        if re.fullmatch(r"[!-~]*:[!-~]+", pair := base64.b64decode(value, validate=True).decode()):
            forms += [pair, ":".join(quote(each, safe="") for each in pair.split(":", 1))]
    commonplace = _COMMONPLACE.fullmatch(value)

    def copy(found: re.Match[str]) -> str:
        if commonplace:  # the password `postgres` is a secret only where it is given as one
            given = _ASSIGNED_TO.search(text, max(0, found.start() - 150), found.start())
            if not (given and (is_secret_name(given[1]) or given[1] in re.split(r"\W+", label))):
                return found[0]
        return new(found[0])

    return re.sub("|".join(map(re.escape, forms)), copy, text)


def copies(
    user: User, files: Iterable[Path], secrets: Iterable[tuple[str, str]]
) -> dict[str, list[str]]:
    """For each file that the user can read, the labels of the secrets in it."""
    wanted = list(secrets)

    def search() -> dict[str, list[str]]:
        found = {}
        for path in dict.fromkeys(map(os.path.realpath, _places(user.home, files))):
            try:
                text = content_of(Path(path)).decode(errors="replace")
            except (OSError, Problem):
                continue
            labels = {each[0] for each in wanted if replaced(text, *each, lambda _: "") != text}
            if labels:
                found[_printable(path)] = sorted(labels)
        return found

    return dict(user.does(search)) if wanted else {}


def records(user: User, files: Iterable[Path]) -> set[str]:
    """The backups, logs and histories, which no program takes its settings from."""

    def search() -> list[str]:
        live = [*files]
        found = [each for each in _beside(live) if _BACKUP.search(each.name)]
        found += _in(user.home, _RECORDS)
        # A link may lead to a file that is in use.
        kept = {os.path.realpath(each) for each in found if not each.is_symlink()}
        return [_printable(each) for each in kept - {*map(os.path.realpath, live)}]

    return set(user.does(search))


def _printable(path: str) -> str:
    return os.fsencode(path).decode(errors="replace")


def _places(home: Path, files: Iterable[Path]) -> Iterator[Path]:
    yield from _beside(files)
    yield from _in(home, _RECORDS + _SETTINGS)


def _in(home: Path, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in home.glob(pattern)]


def _beside(files: Iterable[Path]) -> Iterator[Path]:
    for file in files:
        for each in (file, Path(os.path.realpath(file))):
            yield from each.parent.glob(f"*{glob.escape(each.stem)}*")
            yield from each.parent.glob(".env*")
        if file.parent.name.startswith("."):  # such as a project's .vscode
            yield from file.parent.parent.glob(".env*")


def repository_of(user: User, path: Path) -> str | None:
    def search() -> str | None:
        folders = Path(os.path.realpath(path)).parents
        return next((str(each) for each in folders if os.path.exists(each / ".git")), None)

    found: str | None = user.does(search)
    return found
