"""The bounds on arguments that a claim states without Cedar: `inside` and `one_of`."""

import posixpath
from typing import Any

from ecl_sidecar.claim.model import Tool
from ecl_sidecar.decision.verdict import POLICY, Verdict, deny
from ecl_sidecar.ecl.canonical import Json, canonical
from ecl_sidecar.text import brief


def out_of_bounds(controls: Tool, arguments: Json) -> Verdict | None:
    """A bounded argument must be given, since the server's default for it could be anything."""
    for name, folder in controls.inside.items():
        if name not in arguments or not all(_inside(v, folder) for v in _each(arguments[name])):
            return deny(POLICY, f"`inside` holds `{brief(name)}` to {brief(folder, 200)}")
    for name, choices in controls.one_of.items():
        allowed = set(map(canonical, choices))
        if name not in arguments or not allowed >= set(map(canonical, _each(arguments[name]))):
            return deny(POLICY, f"`one_of` holds `{brief(name)}` to its list")
    return None


def _each(value: Any) -> list[Any]:
    """An empty list stands for itself, because a server may read it as "all"."""
    return value if isinstance(value, list) and value else [value]


def _parts(path: str) -> list[str]:
    return [part for part in posixpath.normpath(path).split("/") if part]


def _inside(path: Any, folder: str) -> bool:
    if not isinstance(path, str) or not path.startswith("/") or "\0" in path:
        return False
    within = _parts(folder)
    return _parts(path)[: len(within)] == within
