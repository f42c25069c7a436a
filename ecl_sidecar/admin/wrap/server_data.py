"""Copying a known server's data between the user's folders and its own home, in either direction.

Each side is read and written under the account that owns it. Nothing is deleted or overwritten.
"""

import contextlib
import filecmp
import hashlib
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import msgspec

from ecl_sidecar.admin.access import as_account
from ecl_sidecar.admin.accounts import server_account
from ecl_sidecar.admin.packages.known_servers import (
    KnownServer,
    known_server,
    npm_folder,
    package_name,
)
from ecl_sidecar.admin.wrap.folders import DATABASE_OPTION
from ecl_sidecar.admin.wrap.user import AgentUser
from ecl_sidecar.claim.model import Server
from ecl_sidecar.errors import Problem
from ecl_sidecar.files import flush_folder
from ecl_sidecar.instance import Account, Instance

_GLOBAL_MODULES = (".nvm/versions/node/*/lib/node_modules", ".npm-global/lib/node_modules")
_FALLBACK_FOLDER = "ecl-sidecar-data"


class DataLink(msgspec.Struct, frozen=True):
    """One file or folder of a server's data, with and without the gateway."""

    direct: Path | None
    """None if it belongs in a package that is not installed outside the gateway."""
    exists: bool
    gateway: str
    setting: str


def find_data(user: AgentUser, server: Server, cwd: Path | None, trial: bool) -> list[DataLink]:
    """Leaves out data that stays where it is: in a folder of the entry's choice, or in a trial,
    in a package that the user installed.
    """

    def search() -> Iterator[DataLink]:
        folders = {
            "{home}": [user.home],
            "{cwd}": [cwd or user.home],
            "{package}": _package_folders(user, server, cwd or user.home),
        }
        options = {word.partition("=")[0] for word in (*server.command, *server.args)}
        known = known_server(server) or KnownServer()
        for file in server.secret_files.values():  # the broker brings it in, and `unwrap` back
            yield DataLink(user.home / file[2:], False, file[2:], "")
        for option, word in itertools.pairwise((*server.command, *server.args)):
            if option == DATABASE_OPTION and word.startswith("~/"):
                yield DataLink(path := user.home / word[2:], path.exists(), word[2:], option)
        for place in known.data:
            parts = (each.partition("/") for each in place.direct)
            paths = [folder / rest for start, _, rest in parts for folder in folders[start]]
            existing = [each for each in paths if each.exists()]
            chosen = server.env.get(place.setting)
            if chosen and not chosen.startswith("/") and place.setting in known.env:
                raise Problem(
                    f"{place.setting} is relative, so its data lies among the package's own files.",
                    "Move the data to a folder of your own, and give its full path.",
                )
            stays = trial and server.command and place.setting in known.env
            if not (chosen or stays or place.setting in options):
                direct = next(iter(existing or paths), None)
                yield DataLink(direct, bool(existing), place.gateway, place.setting)

    return user.run(lambda: [*search()], list[DataLink])


def _package_folders(user: AgentUser, server: Server, cwd: Path) -> list[Path]:
    """Where the package is installed without the gateway, in the order that `npx` looks."""
    if not server.npm:
        return [Path(folder)] if (folder := npm_folder(server)) else []
    cache = hashlib.sha512(server.npm.encode()).hexdigest()[:16]  # as npx names its folder
    modules = [cwd / "node_modules", *(e for p in _GLOBAL_MODULES for e in user.home.glob(p))]
    modules += [user.home / ".npm/_npx" / cache / "node_modules"]
    modules += user.home.glob(".cache/pnpm/dlx/*/pkg/node_modules")
    return [path for each in modules if (path := each / package_name(server.npm)).is_dir()]


class DataMover:
    """Copies the data of one server. Each method returns what to tell the user."""

    def __init__(self, instance: Instance, user: AgentUser, name: str) -> None:
        self._instance, self._user, self._name = instance, user, name
        self._account = server_account(instance, name)
        self._home = instance.server_homes / name

    def copy_in(self, link: DataLink, started_ns: int) -> list[str]:
        """A file that the server made after `started_ns`, while it was tried, gives way."""
        if not (link.direct and link.exists):
            return []
        with self._opened_home() as home:
            source, target = (self._user.account, link.direct), (self._account, home / link.gateway)
            outcome = self._copy(source, target, started_ns)
        return self._describe(outcome, link.direct, self._home / link.gateway)

    def copy_out(self, link: DataLink) -> list[str]:
        direct = link.direct
        if direct is None or (link.setting and not self._can_write(direct)):
            direct = self._user.home / _FALLBACK_FOLDER / self._name / link.gateway
        with self._opened_home() as home:
            source, target = (self._account, home / link.gateway), (self._user.account, direct)
            outcome = self._copy(source, target, 2**63)
        lines = self._describe(outcome, self._home / link.gateway, direct)
        if lines and direct != link.direct:
            why = "Its package is not installed for you"
            why = f"You cannot write {link.direct}" if link.direct else why
            lines.append(f"{why}, so point {link.setting} at that.")
        return lines

    def _can_write(self, place: Path) -> bool:
        def check() -> bool:
            return os.access(next(filter(os.path.isdir, (place, *place.parents))), os.W_OK)

        return self._user.run(check, bool)

    @contextlib.contextmanager
    def _opened_home(self) -> Iterator[Path]:
        """The server's account cannot enter the folders above its home."""
        descriptor = os.open(self._home, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            yield Path(f"/proc/self/fd/{descriptor}")
        finally:
            os.close(descriptor)

    def _copy(
        self, source: tuple[Account, Path], target: tuple[Account, Path], started_ns: int
    ) -> "_Outcome":
        with tempfile.TemporaryFile(dir=self._instance.state, buffering=0) as spool:
            files = as_account(source[0], lambda: _pack(source[1], spool), list[_File])
            return as_account(
                target[0], lambda: _unpack(files, spool, target[1], started_ns), _Outcome
            )

    def _describe(self, outcome: "_Outcome", source: Path, target: Path) -> list[str]:
        lines = [f"Copied the data of {self._name} from {source} to {target}."] * outcome.copied
        if outcome.set_aside:
            lines.append(
                f"What was there is kept beside it, as {', '.join(outcome.set_aside[:5])}."
            )
        if outcome.newer:
            lines.append(f"{target} has newer data, which stays. The older data is in {source}.")
        return lines


class _File(msgspec.Struct):
    name: str
    """Relative to the place that is copied, and "." if that is itself the file."""
    offset: int
    size: int
    modified_ns: int


class _Outcome(msgspec.Struct):
    copied: bool = False
    newer: bool = False
    set_aside: list[str] = []


def _pack(top: Path, spool: IO[bytes]) -> list[_File]:
    files = []
    for path in [top, *(Path(folder, name) for folder, _, names in os.walk(top) for name in names)]:
        if path.is_file():
            with path.open("rb") as file:
                offset, modified = spool.tell(), os.fstat(file.fileno()).st_mtime_ns
                shutil.copyfileobj(file, spool)
            files.append(_File(str(path.relative_to(top)), offset, spool.tell() - offset, modified))
    return files


def _unpack(files: list[_File], spool: IO[bytes], top: Path, started_ns: int) -> _Outcome:
    """Where both sides have a file, the newer takes the name."""
    outcome = _Outcome()
    for each in files:
        (path := top / each.name).parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}.") as draft:
            done = 0
            while done < each.size and (
                sent := os.sendfile(
                    draft.fileno(), spool.fileno(), each.offset + done, each.size - done
                )
            ):
                done += sent
            os.utime(draft.fileno(), ns=(each.modified_ns, each.modified_ns))
            os.fsync(draft.fileno())
            if path.is_file() and filecmp.cmp(draft.name, path, shallow=False):
                continue
            if path.exists() and each.modified_ns < path.stat().st_mtime_ns < started_ns:
                outcome.newer = True
                continue
            if os.path.lexists(path):
                names = (path.with_name(f"{path.name}.kept-{n}") for n in itertools.count(1))
                outcome.set_aside.append(
                    path.rename(next(itertools.filterfalse(os.path.lexists, names))).name
                )
            os.link(draft.name, path)
            outcome.copied = True
        flush_folder(path.parent)
    return outcome
