"""The bounds on arguments that a claim states without Cedar, such as `inside` and `one_of`."""

import posixpath
import re
from collections.abc import Collection, Iterator
from decimal import Decimal
from typing import Any

import msgspec

from ecl_sidecar.claim.model import Bound, Range, Tool
from ecl_sidecar.claim.register import ARGUMENTS
from ecl_sidecar.decision import destinations
from ecl_sidecar.decision.destinations import quoted
from ecl_sidecar.decision.numbers import by_value
from ecl_sidecar.decision.verdict import POLICY, Unlisted, Verdict, deny
from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.text import brief
from ecl_sidecar.wire.numbers import decode

LINKED = "a symbolic link leads it elsewhere"
_NO_VALUE = "an argument is left out or empty, which only `optional` in the claim can allow"
_EMPTY: tuple[object, ...] = (None, "", [])
_MOST_VALUES, _LONGEST_VALUE, _LONGEST_TEXT = 100, 4096, 256 << 10
_NAME_MAX = 255

# Also as a server would see it that trims a path, decodes it, or takes a backslash for a slash.
_SLASH, _TRIMMED = r"[/\\]|%2f|%5c", r"[\s\"']*+"
_PARENT_STEP = re.compile(rf"(?:{_SLASH}){_TRIMMED}(?:\.|%2e){{2}}{_TRIMMED}(?:{_SLASH}|\Z)", re.I)


def out_of_bounds(
    controls: Tool, arguments: Json, declared: Collection[str], linked: Collection[str] = ()
) -> Verdict | None:
    """`linked` holds the paths and values that a symbolic link leads elsewhere."""
    if not (bounds := controls.bounds()):
        return None
    if denial := deny_lookalike({argument for _, argument, _ in bounds}, arguments, declared):
        return denial
    unlisted: dict[Unlisted, None] = {}
    for bound, name, limit in bounds:
        if name in (controls.optional or ()) and arguments.get(name) in _EMPTY:
            continue
        for value, obstacle in _outside(bound, limit, arguments, name, linked):
            if controls.otherwise != "ask":
                held_to = (
                    brief(limit, 200)
                    if bound == "inside"
                    else "its ends"
                    if bound == "range"
                    else "its list"
                )
                linked_out = f", and {LINKED}" if obstacle == LINKED else ""
                return deny(POLICY, f"`{bound}` holds `{brief(name)}` to {held_to}{linked_out}")
            if arguments.get(name) in _EMPTY:
                obstacle = _NO_VALUE
            elif len(value) > _LONGEST_VALUE:
                value, obstacle = value[:_LONGEST_VALUE], obstacle or "it is too long"
            unlisted[Unlisted(bound, name, value, obstacle)] = None
            if len(unlisted) > _MOST_VALUES:
                unlisted[Unlisted(bound, name, "…", "the call has too many new values")] = None
                break
    return ask_about(tuple(unlisted)) if unlisted else None


def ask_about(unlisted: tuple[Unlisted, ...]) -> Verdict:
    names = ", ".join(dict.fromkeys(f"`{brief(each.argument)}`" for each in unlisted))
    return Verdict(
        "challenge", POLICY, f"the bounds do not cover {names}", ARGUMENTS, unlisted=unlisted
    )


def _outside(
    bound: Bound, limit: Any, arguments: Json, name: str, linked: Collection[str]
) -> Iterator[tuple[str, str]]:
    """Each value of one argument that one bound does not cover, and any `Unlisted.obstacle`."""
    if bound == "link_hosts":
        text = "\n".join(_texts(arguments.get(name)))
        if len(text) > _LONGEST_TEXT:
            yield "…", "the text is too long to search for links"
        else:
            hosts = dict.fromkeys(destinations.link_hosts(text))
            yield from ((host, "") for host in hosts if not destinations.is_listed(host, limit))
        return
    if name not in arguments:  # the server's default for it could be anything
        yield "", _NO_VALUE
        return
    listed = msgspec.to_builtins(list(limit)) if bound == "one_of" else []
    choices = set(map(quoted, decode(listed, False, by_value)))
    for value in _values(arguments[name]):
        if bound == "inside":
            if not _is_inside(value, "/"):
                yield quoted(value), "it is not a plain absolute path"
            elif value in linked or not _is_inside(value, limit):
                yield quoted(value), LINKED if value in linked else ""
        elif bound == "url_host" and isinstance(value, str):
            if not destinations.is_listed(host := destinations.url_host(value), limit):
                yield host, ""
        elif bound == "mail_domain" and isinstance(value, str):
            found = destinations.addresses(value)
            yield from ((a, "") for a in found if not destinations.is_listed_address(a, limit))
        elif not (_is_in_range(value, limit) if bound == "range" else quoted(value) in choices):
            yield quoted(value), LINKED if isinstance(value, str) and value in linked else ""


def paths_to_resolve(controls: Tool, arguments: Json) -> list[tuple[str, str]]:
    """Each path that `inside` might pass, and the folder in which it must really lie.

    A path outside its folder may have been remembered, and must then be what it says.
    """
    return [
        (path, folder if _is_inside(path, folder) else path)
        for name, folder in controls.inside.items()
        for path in _values(arguments.get(name))
        if _is_inside(path, "/" if controls.otherwise == "ask" else folder)
    ]


def values_to_resolve(controls: Tool, arguments: Json) -> list[tuple[str, str]]:
    """The same for what `one_of` may have remembered, since any such text could be a path."""
    unlisted = dict.fromkeys(
        value
        for name, listed in (controls.one_of.items() if controls.otherwise == "ask" else ())
        for value in _values(arguments.get(name))
        if isinstance(value, str) and value not in listed and _could_be_path(value)
    )
    return [(value, value) for value in unlisted][: _MOST_VALUES + 1]  # any more ask anyway


def _could_be_path(text: str) -> bool:
    if not 0 < len(text) <= _LONGEST_VALUE or "\0" in text:
        return False
    return max(map(len, text.encode(errors="replace").split(b"/"))) <= _NAME_MAX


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


def _values(value: Any) -> list[Any]:
    """An empty list stands for itself, because a server may read it as "all"."""
    return value if isinstance(value, list) and value else [value]


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _texts(item)


def _is_in_range(value: Any, ends: Range) -> bool:
    if value is None or isinstance(value, bool | str | list | dict):
        return False
    return Decimal(ends.min or "-inf") <= Decimal(quoted(value)) <= Decimal(ends.max or "inf")


def _parts(path: str) -> list[str]:
    return [part for part in path.split("/") if part not in ("", ".")]


def _is_inside(path: Any, folder: str) -> bool:
    """No `..` is resolved, because after a symbolic link it leads where the text does not say."""
    if not isinstance(path, str) or not path.startswith("/") or "\0" in path:
        return False
    within = _parts(posixpath.normpath(folder))
    return _parts(path)[: len(within)] == within and not _PARENT_STEP.search(path)
