"""Parsing a command such as `npx` or `uvx` into the package that it would download."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ecl_sidecar.admin.packages.programs import DOWNLOADERS, downloader_in
from ecl_sidecar.errors import Problem
from ecl_sidecar.text import brief

_PACKAGE_OPTIONS = {"npm": ("-p", "--package"), "pypi": ("--from", "--spec")}
_PYTHON_OPTIONS = ("-p", "--python")
_IGNORED_OPTIONS = re.compile(
    r"-[yqn]+|--(yes|quiet|silent|bun|isolated|refresh|no-cache|no-progress|prefer-o(n|ff)line)"
)
_OTHER_REGISTRY = re.compile(r"(?i)npm_config_.*registry|(uv|pip)_(\w*index\w*|find_links)")


class Download(NamedTuple):
    kind: str
    package: str
    program: str | None
    args: list[str]


def parse_download(command: Sequence[str], variables: Iterable[str]) -> Download | None:
    if not (found := downloader_in(command)):
        return None
    runner, words = found
    kind, package = DOWNLOADERS[runner].removeprefix("--"), None
    by_hand = "Remove that if the package does not need it, or install it yourself and use `add`."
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
        if option in _PACKAGE_OPTIONS[kind] and not package:
            package = value if given else next(remaining, "")
        elif kind == "pypi" and option in _PYTHON_OPTIONS:
            _ = given or next(remaining, "")
        elif word != "--" and not _IGNORED_OPTIONS.fullmatch(option):
            raise Problem(f"A locked install does not support `{runner} {brief(option)}`.", by_hand)
    raise Problem(f"`{runner}` is given no package.", "Correct the entry.")
