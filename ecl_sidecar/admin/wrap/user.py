"""The agent's account, whose files are only ever read, parsed and written with its own rights."""

import contextlib
import os
import pwd
import stat
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TypeVar

from ecl_sidecar import linux
from ecl_sidecar.admin.access import as_account
from ecl_sidecar.admin.wrap.clients import expand_pattern
from ecl_sidecar.errors import Problem
from ecl_sidecar.files import flush_folder
from ecl_sidecar.instance import Account

MAX_BYTES = 64 << 20
_TRIES = 5

T = TypeVar("T")


class AgentUser:
    """The account that the agent runs under. Each method does its work in a child without root."""

    def __init__(self, account: Account) -> None:
        self.account = account
        own = os.geteuid() == account.uid
        self.home = Path.home() if own else Path(pwd.getpwuid(account.uid).pw_dir)
        self.environment: Mapping[str, str] = (
            os.environ if own else {"HOME": str(self.home), "USER": account.name}
        )
        """Never root's environment, because a config could name any variable in it."""

    def run(self, work: Callable[[], T], result_type: type[T]) -> T:
        return as_account(self.account, work, result_type)

    def read(self, path: Path) -> str:
        """The text, with its byte-order mark and line endings."""

        def work() -> str:
            try:
                return read_regular_file(path).decode()
            except UnicodeDecodeError as error:
                cause = f"{path} is not UTF-8 (byte {error.start})."
                raise Problem(cause, "Save it as UTF-8.") from None

        return self.run(work, str)

    def glob(self, patterns: str) -> Iterator[Path]:
        """The paths that match any of these patterns of `expand_pattern`. Call it within `run`."""
        for pattern in patterns.split():
            yield from expand_pattern(pattern, self.home, self.environment)

    def can_write(self, path: Path) -> bool:
        return self.run(lambda: os.access(path, os.W_OK), bool)

    def exists(self, path: Path) -> bool:
        return self.run(path.exists, bool)

    def edit(
        self,
        path: Path,
        change: Callable[[str], str],
        before_write: Callable[[str, str], None] = lambda old, new: None,
    ) -> bool:
        """Returns whether the file changed. Starts again if another program writes it meanwhile.

        `change` runs as the user. `before_write` runs in this process, with the old and new text.
        """
        for _ in range(_TRIES):
            old = self.read(path)
            if (new := self.run(partial(change, old), str)) == old:
                return False
            before_write(old, new)
            if self.run(partial(_replace, path, old.encode(), new.encode()), bool):
                return True
        raise Problem(f"{path} keeps changing.", "Close the program that writes it, and try again.")


def read_regular_file(path: Path) -> bytes:
    """A pipe or a device is refused, not waited for."""
    flags = os.O_NONBLOCK | os.O_NOCTTY
    with open(path, "rb", opener=lambda name, mode: os.open(name, mode | flags)) as file:
        found = os.fstat(file.fileno())
        if not stat.S_ISREG(found.st_mode) or found.st_size > MAX_BYTES:
            raise Problem(f"{path} is not an ordinary file of up to {MAX_BYTES >> 20} MiB.")
        return file.read(found.st_size)


def _replace(path: Path, old: bytes, new: bytes) -> bool:
    """False, with the file left alone, if it no longer holds `old`."""
    path = Path(os.path.realpath(path))
    with path.open("r+b") as file:
        was = os.fstat(file.fileno())
        if read_regular_file(path) != old:
            return False
        ours = was.st_uid == os.geteuid() and os.access(path.parent, os.W_OK)
        if was.st_nlink == 1 and ours and not os.path.ismount(path):
            return _swap(path, was, old, new)
        # A new file would have another owner, or leave the old text under its other names.
        os.posix_fallocate(file.fileno(), 0, len(new))  # a full disk must fail before the write
        file.write(new)
        file.truncate()
        os.fsync(file.fileno())
    return True


def _swap(path: Path, was: os.stat_result, old: bytes, new: bytes) -> bool:
    with tempfile.NamedTemporaryFile(
        dir=path.parent, prefix=f".{path.name}.", suffix=".tmp", delete=False
    ) as file:
        try:
            file.write(new)
            file.flush()
            with contextlib.suppress(OSError):
                os.fchown(file.fileno(), -1, was.st_gid)
                for name in os.listxattr(path):
                    os.setxattr(file.fileno(), name, os.getxattr(path, name))
            os.fchmod(file.fileno(), stat.S_IMODE(was.st_mode))
            os.fsync(file.fileno())
            if read_regular_file(path) != old:
                return False
            # A swap keeps what it displaces, so an edit made since that check is not lost.
            if not linux.swap_files(file.name, str(path)):
                os.replace(file.name, path)
            elif read_regular_file(Path(file.name)) != old:
                linux.swap_files(file.name, str(path))
                return False
        finally:
            Path(file.name).unlink(missing_ok=True)
    flush_folder(path.parent)
    return True
