"""Parsing a command such as `npx` or `uvx` into the locked install that takes its place."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from msgspec import UNSET

from ecl_sidecar.admin.packages.programs import DOWNLOADERS, downloader_in
from ecl_sidecar.claim.model import Server
from ecl_sidecar.errors import Problem
from ecl_sidecar.text import brief

SOURCE_KEYS = ("npm", "pypi", "with_packages", "python", "registry", "extra_registries", "program")
"""The settings of a server that say what is installed."""
_OPTIONS = {
    "npm": {"package": "-p|--package", "registry": "--registry"},
    "pypi": {
        "package": "--from|--spec",
        "with": "-w|--with",
        "python": "-p|--python",
        "registry": "-i|--index-url|--default-index",
        "extra": "--index|--extra-index-url",
        "ignored": "--refresh-package|--link-mode|--color",
    },
}
_VARIABLES = {
    "npm": {"registry": "(?i)npm_config_registry"},
    "pypi": {
        "python": "UV_PYTHON",
        "registry": "(UV|PIP)_INDEX_URL|UV_DEFAULT_INDEX",
        "extra": "(UV|PIP)_EXTRA_INDEX_URL|UV_INDEX",
    },
}
_IGNORED_FLAGS = re.compile(
    r"-[yqn]+|--(yes|quiet|silent|bun|isolated|refresh|no-cache|no-progress|prefer-o(n|ff)line"
    r"|native-tls|system-certs)"
)
_OTHER_REGISTRY = re.compile(r"(?i)npm_config_.*registry|(uv|pip)_(\w*index\w*|find_links)")
_BY_HAND = "Remove that if the package does not need it, or install it yourself and use `add`."


def parse_download(
    command: Sequence[str], env: dict[str, str], secrets: Sequence[str]
) -> Server | None:
    """The server's source, program and arguments."""
    if not (found := downloader_in(command)):
        return None
    runner, words = found
    kind = DOWNLOADERS[runner].removeprefix("--")
    given: dict[str, list[str]] = {key: [] for key in _OPTIONS["pypi"]}
    for name in (*env, *secrets):
        if name in env and (key := _meaning(_VARIABLES[kind], name)):
            given[key] += env[name].split()
        elif _OTHER_REGISTRY.fullmatch(name):
            # The usual registry may hold a stranger's package of the same name.
            raise Problem(f"{brief(name)} chooses another registry.", _BY_HAND)
    remaining = iter(words)
    for word in remaining:
        option, has_value, value = word.partition("=")
        if not word.startswith("-"):
            args = list(remaining)
            args = args[1:] if runner == "npm exec" and args[:1] == ["--"] else args
            return _server(kind, word, args, given)
        if key := _meaning(_OPTIONS[kind], option):
            given[key].append(value if has_value else next(remaining, ""))
        elif word != "--" and not _IGNORED_FLAGS.fullmatch(option):
            raise Problem(f"A locked install has no `{runner} {brief(option)}`.", _BY_HAND)
    raise Problem(f"`{runner}` is given no package.", "Correct the entry.")


def without_uv_run(command: Sequence[str], start: Path | None) -> list[str] | None:
    """The same command from the project's `.venv`, since `uv run` would write to a locked copy."""
    if os.path.basename(command[0]) != "uv" or "run" not in command:
        return None
    remaining, project = iter(command[1:]), None
    for word in remaining:
        option, has_value, value = word.partition("=")
        if option in ("--directory", "--project"):
            folder = (start or Path()) / (value if has_value else next(remaining, ""))
            start, project = (folder, project) if option == "--directory" else (start, folder)
        elif not word.startswith("-") and word != "run":
            programs = (project or start or Path()) / ".venv/bin"
            if not (programs.is_absolute() and programs.is_dir()):
                fix = "Run `uv sync` in its project, and name that with --directory."
                raise Problem("It has secrets, so it needs a .venv that can be copied.", fix)
            words = ["python", word] if word.endswith(".py") else [word]
            program, *args = (*words, *remaining)
            args = [str(start / e) if start and e.endswith(".py") else e for e in args]
            return [str(programs / program), *args]
        elif not re.fullmatch("run|--(frozen|locked|no-sync|quiet|offline)?|-q", word):
            fix = "Add what it needs to its project, and remove that."
            raise Problem(f"A locked copy has no `uv run {brief(option)}`.", fix)
    return None


def _meaning(patterns: dict[str, str], name: str) -> str | None:
    return next((key for key, pattern in patterns.items() if re.fullmatch(pattern, name)), None)


def _server(kind: str, word: str, args: list[str], given: dict[str, list[str]]) -> Server:
    package, *others = given["package"] or [word]
    for each in given["with"]:  # a comma also parts a package's extras, and its versions
        others += re.split(r",(?= *\w)(?![^\[]*\])", each)
    python = re.sub(r"^(.*/)?c?python[@-]?|^[>=~]=", "", "".join(given["python"][-1:]))
    return Server(
        npm=package if kind == "npm" else None,
        pypi=package if kind == "pypi" else None,
        with_packages=tuple(others) or UNSET,
        python=UNSET if python in ("", "3") else python,
        registry="".join(given["registry"][-1:]) or UNSET,
        extra_registries=tuple(given["extra"]) or UNSET,
        program=word if given["package"] else None,
        args=tuple(args),
    )
