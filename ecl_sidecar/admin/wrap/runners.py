"""Commands such as `npx` and `uvx`, read as the package that they would download."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ecl_sidecar.admin.packages.programs import DOWNLOADERS, downloader_in
from ecl_sidecar.errors import Problem
from ecl_sidecar.text import brief

_NAMES_PACKAGE = {"npm": ("-p", "--package"), "pypi": ("--from", "--spec")}
_NAMES_PYTHON = ("-p", "--python")
_NO_MATTER = re.compile(
    r"-[yqn]+|--(yes|quiet|silent|bun|isolated|refresh|no-cache|no-progress|prefer-o(n|ff)line)"
)
_OTHER_REGISTRY = re.compile(r"(?i)npm_config_.*registry|(uv|pip)_(\w*index\w*|find_links)")
_OFFLINE = re.compile(
    r"(@modelcontextprotocol/|mcp-)server-(filesystem|memory|sequential-thinking|git|time|sqlite)"
    r"([@=<>~].*)?"
)


class Download(NamedTuple):
    kind: str
    package: str
    program: str | None
    args: list[str]


def download_in(command: Sequence[str], variables: Iterable[str]) -> Download | None:
    if not (found := downloader_in(command)):
        return None
    runner, words = found
    kind, package = DOWNLOADERS[runner].removeprefix("--"), None
    by_hand = f"Install it yourself and use `add`, or take that out if --{kind} alone will do."
    for name in filter(_OTHER_REGISTRY.fullmatch, variables):
        # The usual registry may hold a stranger's package of the same name.
        raise Problem(f"{brief(name)} chooses another registry.", by_hand)
    remaining = iter(words)
    for word in remaining:
        option, given, value = word.partition("=")
        if not word.startswith("-"):
            args = list(remaining)
            args = args[1:] if runner == "npm exec" and args[:1] == ["--"] else args
            return Download(kind, package or word, word if package else None, args)
        if option in _NAMES_PACKAGE[kind] and not package:
            package = value if given else next(remaining, "")
        elif kind == "pypi" and option in _NAMES_PYTHON:
            _ = given or next(remaining, "")
        elif word != "--" and not _NO_MATTER.fullmatch(option):
            raise Problem(f"A locked install has nothing like `{runner} {brief(option)}`.", by_hand)
    raise Problem(f"`{runner}` is given no package.", "Correct the entry.")


def works_offline(package_or_program: str) -> bool:
    """The reference servers that are known to need no network."""
    return bool(_OFFLINE.fullmatch(package_or_program))
