"""What the gateway knows of popular servers, as read from `known_servers.toml`."""

import os
import re
import shutil
from pathlib import Path
from typing import Literal

import msgspec

from ecl_sidecar.claim.launch import split_share
from ecl_sidecar.claim.model import Server
from ecl_sidecar.spawner.supervisor import PATH


class DataPlace(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A file or folder in which a server keeps the user's data."""

    direct: list[str]
    """Where it may be without the gateway, below `{home}`, `{cwd}` or `{package}`, in order."""
    gateway: str
    """Where it is below the server's own home."""
    setting: str = ""
    """The variable or option with which the user can choose another place."""


class Browser(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The options of a server that starts Chrome."""

    headless: str
    executable: str
    """It names another program, for a machine that has Chromium and no Chrome."""
    chosen_by: str
    """A pattern for the options and variables with which the user chooses a browser."""


class KnownServer(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Unless one of `offline`, `hosts`, `public` and `database` is set, it needs any network."""

    aliases: list[str] = []
    """Its program's name and its repository, where they differ from the package's name."""
    offline: bool = False
    """It needs no network."""
    hosts: list[str] = []
    """All that it needs, besides the hosts of the URLs in its settings."""
    public: bool = False
    """It goes to public hosts that cannot be listed."""
    database: bool = False
    """It needs only the database whose URL is in its settings."""
    helpers: list[str] = []
    """Programs that it runs, each from the PyPI package of the same name."""
    browser: Browser | None = None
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
_ALIASES = {alias: known for known in _TABLE.pypi.values() for alias in known.aliases}
_CHROME = "/opt/google/chrome/chrome"
IN_NODE_MODULES = re.compile(r".*/node_modules/((?:@[^/]+/)?[^/.][^/]*)")


def known_server(server: Server) -> KnownServer | None:
    """By the server's package, or by the installed program that its command runs."""
    if folder := npm_folder(server):
        return _TABLE.npm.get(folder.rpartition("/node_modules/")[2])
    if server.npm:
        return _TABLE.npm.get(re.split("(?<=.)@", server.npm.strip())[0])  # `_` is not `-` here
    name = package_name(server.pypi or os.path.basename("".join(server.command[:1])))
    return _TABLE.pypi.get(re.sub("[-.]+", "-", name)) or _ALIASES.get(name.removesuffix(".git"))


def vouched_for(server: Server) -> bool:
    """Whether it is a known package's own program, from the registry. A path proves nothing."""
    altered = server.program or server.registry or server.extra_registries or server.with_packages
    is_listed = package_name(server.pypi) in _TABLE.pypi if server.pypi else server.npm
    is_from_git = "git+" in (server.pypi or server.npm or "")
    return bool(is_listed and not (altered or is_from_git) and known_server(server))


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


def default_args(server: Server, has_display: bool) -> list[str]:
    """What a browser server needs to start, besides the options that it was given."""
    if not ((known := known_server(server)) and (browser := known.browser)):
        return []
    given = [word.partition("=")[0] for word in (*server.command, *server.args, *server.env)]
    args = [] if has_display or any("headless" in e.lower() for e in given) else [browser.headless]
    chromium = shutil.which("chromium", path=PATH)
    is_chosen = any(re.fullmatch(browser.chosen_by, word) for word in given)
    if chromium and not (is_chosen or os.path.exists(_CHROME)):
        args.append(f"{browser.executable}={chromium}")
    return args


def with_helpers(server: Server) -> Server:
    """With the packages of its helper programs, whose folder is first on its `PATH`."""
    given, known = server.with_packages or (), known_server(server) or KnownServer()
    more = [each for each in known.helpers if each not in map(package_name, given)]
    return msgspec.structs.replace(server, with_packages=(*given, *more)) if more else server


def default_roots(server: Server) -> tuple[str, ...]:
    known = known_server(server) or KnownServer()
    shares = map(split_share, server.share if known.saves_in_roots else ())
    return tuple(folder for folder, read_only in shares if not read_only)
