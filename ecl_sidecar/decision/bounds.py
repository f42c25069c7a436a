"""The bounds on arguments that a claim states without Cedar: `inside` and `one_of`."""

import posixpath
import re
from collections.abc import Collection
from typing import Any

import msgspec

from ecl_sidecar.claim.model import Tool
from ecl_sidecar.decision.numbers import by_value
from ecl_sidecar.decision.verdict import POLICY, Verdict, deny
from ecl_sidecar.ecl.canonical import Json, content, verbatim
from ecl_sidecar.text import brief
from ecl_sidecar.wire.numbers import decode

# Also as a server would see it that trims a path, decodes it, or takes a backslash for a slash.
_SLASH, _TRIMMED = r"[/\\]|%2f|%5c", r"[\s\"']*+"
_PARENT_STEP = re.compile(rf"(?:{_SLASH}){_TRIMMED}(?:\.|%2e){{2}}{_TRIMMED}(?:{_SLASH}|\Z)", re.I)


def out_of_bounds(controls: Tool, arguments: Json, declared: Collection[str]) -> Verdict | None:
    """A bounded argument must be given, since the server's default for it could be anything."""
    for name, folder in controls.inside.items():
        within = _parts(posixpath.normpath(folder))
        if name not in arguments or not all(
            _is_inside(v, within) for v in _values(arguments[name])
        ):
            return deny(POLICY, f"`inside` holds `{brief(name)}` to {brief(folder, 200)}")
    for name, choices in controls.one_of.items():
        allowed = set(map(_identity, decode(msgspec.to_builtins(list(choices)), False, by_value)))
        if name not in arguments or not allowed.issuperset(
            map(_identity, _values(arguments[name]))
        ):
            return deny(POLICY, f"`one_of` holds `{brief(name)}` to its list")
    return deny_lookalike({*controls.inside, *controls.one_of}, arguments, declared)


def fold_name(name: str) -> str:
    """Parsers in Go, C and Java can ignore letter case, `_`, `-` and what follows a NUL."""
    return name.partition("\0")[0].replace("_", "").replace("-", "").upper().casefold()


def deny_lookalike(guarded: set[str], arguments: Json, declared: Collection[str]) -> Verdict | None:
    """Some servers would read `PATH` as the argument `path`."""
    by_folded = {fold_name(name): name for name in guarded}
    for name in arguments if guarded else ():
        if (
            name not in guarded
            and name not in declared
            and (meant := by_folded.get(fold_name(name)))
        ):
            return deny(POLICY, f"an argument is `{brief(meant)}` in other case or spelling")
    return None


def _identity(value: Any) -> bytes:
    """Equal only for equal values. RFC 8785 alone would round a long number."""
    held = content(value)
    return held.canonical if held.exact else verbatim(value)


def _values(value: Any) -> list[Any]:
    """An empty list stands for itself, because a server may read it as "all"."""
    return value if isinstance(value, list) and value else [value]


def _parts(path: str) -> list[str]:
    return [part for part in path.split("/") if part not in ("", ".")]


def _is_inside(path: Any, within: list[str]) -> bool:
    """No `..` is resolved, because after a symbolic link it leads where the text does not say."""
    if not isinstance(path, str) or not path.startswith("/") or "\0" in path:
        return False
    return _parts(path)[: len(within)] == within and not _PARENT_STEP.search(path)
