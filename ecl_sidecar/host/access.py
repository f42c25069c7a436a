"""Finding out what another account can do, by trying as that account."""

import os
import stat
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import orjson

from ecl_sidecar.claim.instance import Account
from ecl_sidecar.errors import Problem


def as_account(account: Account, work: Callable[[], Any]) -> Any:
    """What `work` returns in a child with the account's ids and groups. It must be JSON.

    The child may be unable to import anything. A `Problem` or `OSError` comes back as a `Problem`.
    """
    if os.geteuid() == account.uid:
        return work()
    readable, writable = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            os.initgroups(account.name, account.gid)
            os.setresgid(account.gid, account.gid, account.gid)
            os.setresuid(account.uid, account.uid, account.uid)
            try:
                outcome = {"value": work()}
            except Problem as problem:
                outcome = {"cause": problem.cause, "fix": problem.fix}
            except OSError as error:
                outcome = {
                    "cause": f"{account.name} cannot use {error.filename}: {error.strerror}."
                }
            with open(writable, "wb") as pipe:
                pipe.write(orjson.dumps(outcome))
        finally:
            os._exit(0)
    os.close(writable)
    with open(readable, "rb") as pipe:
        outcome = orjson.loads(pipe.read() or b"{}")
    os.waitpid(child, 0)
    if "value" not in outcome:
        cause = outcome.get("cause", f"Nothing could be tried as {account.name}.")
        raise Problem(cause, outcome.get("fix", ""))
    return outcome["value"]


def first_changeable(account: Account, paths: Iterable[str]) -> str | None:
    """A file or folder through which the account could change what one of these paths holds."""

    def search() -> str | None:
        for path in paths:
            for way in dict.fromkeys((Path(path), Path(os.path.realpath(path)))):
                for entry in (way, *way.parents[:-1]):
                    if _can_replace(entry):
                        return str(entry.parent)
            if found := _changeable_within(os.path.realpath(path)):
                return found
        return None

    found: str | None = as_account(account, search)
    return found


def _can_change(path: Path | str) -> bool:
    """An owner can always make a file writable."""
    try:
        return os.lstat(path).st_uid == os.geteuid() or os.access(path, os.W_OK)
    except OSError:
        return False


def _can_replace(entry: Path) -> bool:
    if not _can_change(entry.parent):
        return False
    folder = entry.parent.stat()
    if not folder.st_mode & stat.S_ISVTX or folder.st_uid == os.geteuid():
        return True
    return not os.path.lexists(entry) or entry.lstat().st_uid == os.geteuid()


def _changeable_within(top: str) -> str | None:
    if _can_change(top):
        return top
    for folder, folders, files in os.walk(top):
        for path in (os.path.join(folder, name) for name in folders + files):
            if not os.path.islink(path) and _can_change(path):
                return path
    return None
