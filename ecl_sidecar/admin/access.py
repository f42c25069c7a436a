"""Finding out what another account can do, by trying as that account."""

import os
import stat
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Account
from ecl_sidecar.process import T, call_in_child, import_by_descriptor

_MAX_LINKS = 40


def as_account(
    account: Account, work: Callable[[], T], result_type: Any, *, seeing_all: bool = False
) -> T:
    """What `work` returns in a child with the account's ids and groups, checked as `result_type`.

    A `Problem` or `OSError` comes back as a `Problem`. With `seeing_all` only the real ids change,
    so the child can list any folder while `os.access` answers for the account.
    """

    def attempt() -> T:
        try:
            return work()
        except OSError as error:
            place = error.filename or "the file"
            raise Problem(f"{account.name} cannot use {place}: {error.strerror}.") from None

    def switch_and_attempt() -> T:
        import_by_descriptor()
        os.initgroups(account.name, account.gid)
        os.setresgid(account.gid, account.gid, account.gid)
        os.setresuid(account.uid, *[0 if seeing_all else account.uid] * 2)
        return attempt()

    if os.geteuid() == account.uid:
        return attempt()
    return call_in_child(switch_and_attempt, result_type)


def first_changeable(account: Account, paths: Iterable[str]) -> str | None:
    """A file or folder through which the account could change what one of these paths holds."""

    def search() -> str | None:
        todo = [os.path.join(os.getcwd(), path) for path in paths][::-1]
        seen: set[str] = set()
        while todo:
            path = todo.pop()
            for entry in _lookups(path):
                if _can_replace(entry):
                    return str(entry.parent)
            for each, status in _walk(os.path.realpath(path), seen):
                if stat.S_ISLNK(status.st_mode):
                    todo.append(each)
                elif _holds_data(each, status) and _can_change(each, status):
                    return each
        return None

    return as_account(account, search, str | None, seeing_all=True)


def first_readable(account: Account, paths: Iterable[str]) -> str | None:
    """A file at or below one of these paths that the account can read."""

    def search() -> str | None:
        for path in paths:
            for each, status in _walk(os.path.realpath(path), set()):
                if os.path.isfile(each) and (os.access(each, os.R_OK) or _owns(each, status)):
                    return each
        return None

    return as_account(account, search, str | None, seeing_all=True)


def resolved(account: Account, path: str) -> str:
    """Where the path leads. A link that the account can replace may not lead beyond its reach."""
    way, real = os.path.join(os.getcwd(), path), os.path.realpath(path)

    def misleads() -> bool:
        planted = any(os.path.islink(each) and _can_replace(each) for each in _lookups(way))
        return planted and os.path.exists(real) and not os.access(real, os.F_OK)

    if real != os.path.abspath(path) and as_account(account, misleads, bool, seeing_all=True):
        raise Problem(
            f"{path} leads through a link of {account.name}'s to {real}, which is closed to it.",
            "If that is the folder you mean, name it directly.",
        )
    return real


def _lookups(path: str) -> Iterator[Path]:
    """Each entry that the kernel looks up to reach the path, through every link."""
    here, parts, links = Path("/"), list(Path(path).parts[::-1]), 0
    while parts:
        if (part := parts.pop()) == ".." or part.startswith("/"):
            here = here.parent if part == ".." else Path("/")
            continue
        yield (entry := here / part)
        if os.path.islink(entry) and (links := links + 1) <= _MAX_LINKS:
            parts += entry.readlink().parts[::-1]
        else:
            here = entry


def _walk(top: str, seen: set[str]) -> Iterator[tuple[str, os.stat_result]]:
    """The path and all below it, short of folders that the account cannot enter."""
    todo = [top]
    while todo:
        if (path := todo.pop()) in seen:
            continue
        seen.add(path)
        try:
            yield path, (status := os.lstat(path))
            if stat.S_ISDIR(status.st_mode) and os.access(path, os.X_OK):
                todo += (f"{path.rstrip('/')}/{name}" for name in os.listdir(path))
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            continue


def _holds_data(path: str, status: os.stat_result) -> bool:
    """Not a socket or device, nor the lock that uv leaves open to all in what it installs."""
    if path.endswith("/.lock") and stat.S_ISREG(status.st_mode) and not status.st_size:
        return False
    return stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)


def _owns(path: Path | str, status: os.stat_result) -> bool:
    """An owner who can reach a file can give it any mode."""
    return status.st_uid == os.getuid() and os.access(path, os.F_OK)


def _can_change(path: Path | str, status: os.stat_result) -> bool:
    return os.access(path, os.W_OK) or _owns(path, status)


def _can_replace(entry: Path) -> bool:
    if not os.path.isdir(entry.parent) or not _can_change(entry.parent, entry.parent.stat()):
        return False
    folder = entry.parent.stat()
    if not folder.st_mode & stat.S_ISVTX or folder.st_uid == os.getuid():
        return True
    return not os.path.lexists(entry) or entry.lstat().st_uid == os.getuid()
