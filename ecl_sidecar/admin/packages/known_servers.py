"""What the gateway knows of popular servers, as read from `known_servers.toml`."""

import os
import re
from pathlib import Path
from typing import Literal

import msgspec

from ecl_sidecar.claim.launch import split_share
from ecl_sidecar.claim.model import Server


class DataPlace(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A file or folder in which a server keeps the user's data."""

    direct: list[str]
    """Where it may be without the gateway, below `{home}`, `{cwd}` or `{package}`, in order."""
    gateway: str
    """Where it is below the server's own home."""
    setting: str = ""
    """The variable or option with which the user can choose another place."""


class KnownServer(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    offline: bool = False
    """It needs no network."""
    env: dict[str, str] = {}
    """Defaults that it needs because its own files are read-only. `{home}` is its own home."""
    data: list[DataPlace] = []
    project: bool = False
    """It works on the client's project, unless its arguments name a folder."""
    saves_in_roots: bool = False
    """It saves files only below the roots that its client gives it."""
    allow: list[str] = []
    """The tools that only read, or add to the server's own notes."""
    ask_once: dict[str, list[str]] = {}
    """The tools that act on a destination, each with the arguments that name it."""


class _Table(msgspec.Struct, forbid_unknown_fields=True):
    format: Literal[1]
    npm: dict[str, KnownServer]
    pypi: dict[str, KnownServer]


_TABLE = msgspec.toml.decode(Path(__file__).with_suffix(".toml").read_bytes(), type=_Table)
IN_NODE_MODULES = re.compile(r".*/node_modules/((?:@[^/]+/)?[^/.][^/]*)")


def known_server(server: Server) -> KnownServer | None:
    """By the server's package, or by the installed program that its command runs."""
    if folder := npm_folder(server):
        return _TABLE.npm.get(folder.rpartition("/node_modules/")[2])
    if server.npm:
        return _TABLE.npm.get(re.split("(?<=.)@", server.npm.strip())[0])  # `_` is not `-` here
    return _TABLE.pypi.get(
        package_name(server.pypi or os.path.basename("".join(server.command[:1])))
    )


def vouched_for(server: Server) -> bool:
    """Whether it is a known package's own program, from the registry. A path proves nothing."""
    return bool((server.npm or server.pypi) and not server.program and known_server(server))


def package_name(spec: str) -> str:
    """A package's name in its normal form, without a version or extras."""
    return re.split(r"(?<=.)[@=<>~!\[ ]", spec.strip())[0].lower().replace("_", "-")


def npm_folder(server: Server) -> str | None:
    """The folder of the npm package that the server's command runs, if it runs one."""
    found = (IN_NODE_MODULES.match(os.path.realpath(word)) for word in server.command[:2])
    return next((each[0] for each in found if each), None)


def default_env(server: Server, home: Path) -> dict[str, str]:
    env = known.env if (known := known_server(server)) else {}
    return {variable: text.format(home=home) for variable, text in env.items()}


def default_roots(server: Server) -> tuple[str, ...]:
    known = known_server(server) or KnownServer()
    shares = map(split_share, server.share if known.saves_in_roots else ())
    return tuple(folder for folder, read_only in shares if not read_only)
