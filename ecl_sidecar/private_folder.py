"""Writing private files into a folder whose path another account may control."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ecl_sidecar.errors import Problem

_FOLDER = os.O_RDONLY | os.O_DIRECTORY
_ELSEWHERE = "Choose a new folder."


class PrivateFolder:
    """An open folder. All access is by descriptor, so no link or rename can redirect a write."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self.path, self.descriptor = path, descriptor

    @classmethod
    @contextlib.contextmanager
    def opened(cls, path: Path) -> Iterator["PrivateFolder"]:
        """Makes what is missing. It follows only links that root or this account made."""
        here, descriptor = Path(), os.open("/" if path.is_absolute() else ".", os.O_PATH)
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, descriptor)
            for name in path.parts:
                here /= name
                stack.callback(os.close, descriptor := _enter(descriptor, name, here))
            stack.callback(os.close, descriptor := os.open(".", _FOLDER, dir_fd=descriptor))
            yield cls(path, descriptor)

    @contextlib.contextmanager
    def inner(self, name: str) -> Iterator["PrivateFolder"]:
        with contextlib.suppress(FileExistsError):
            os.mkdir(name, 0o700, dir_fd=self.descriptor)
        descriptor = self._open_own(name, _FOLDER)
        try:
            os.fchmod(descriptor, 0o700)
            yield PrivateFolder(self.path / name, descriptor)
        finally:
            os.close(descriptor)

    def names(self) -> set[str]:
        return set(os.listdir(self.descriptor))

    def read(self, name: str) -> BinaryIO:
        return open(self._open_own(name, os.O_RDONLY | os.O_NONBLOCK), "rb")

    def create(self, name: str) -> BinaryIO:
        """Always a new file, so that nothing is written through a link of either kind."""
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        return open(os.open(name, flags, 0o600, dir_fd=self.descriptor), "wb")

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self.descriptor)

    @contextlib.contextmanager
    def replacing(self, name: str) -> Iterator[BinaryIO]:
        self.remove(partial(name))
        with self.create(partial(name)) as file:
            yield file
        os.rename(partial(name), name, src_dir_fd=self.descriptor, dst_dir_fd=self.descriptor)

    def write(self, name: str, data: bytes) -> None:
        """An earlier copy stays whole until the new one is."""
        try:
            with self.create(name) as file:
                file.write(data)
        except FileExistsError:
            with self.replacing(name) as file:
                file.write(data)

    def _open_own(self, name: str, flags: int) -> int:
        path = self.path / name
        try:
            descriptor = os.open(name, flags | os.O_NOFOLLOW, dir_fd=self.descriptor)
        except OSError as error:
            if error.errno not in (errno.ELOOP, errno.ENOTDIR):
                raise
            cause = f"{path} is a link, or not what an export puts there."
            raise Problem(cause, _ELSEWHERE) from None
        if os.fstat(descriptor).st_uid != os.geteuid():
            os.close(descriptor)
            raise Problem(f"{path} belongs to another account.", _ELSEWHERE)
        return descriptor


def partial(name: str) -> str:
    return f".{name}.partial"


def _enter(parent: int, name: str, shown: Path) -> int:
    try:
        with contextlib.suppress(FileExistsError):
            os.mkdir(name, 0o700, dir_fd=parent)
        descriptor = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)
        found = os.fstat(descriptor)
        if not stat.S_ISLNK(found.st_mode):
            return descriptor
        try:
            if found.st_uid not in (0, os.geteuid()):
                raise Problem(f"{shown} is a link that another account made.", _ELSEWHERE)
            return os.open(os.readlink("", dir_fd=descriptor), os.O_PATH, dir_fd=parent)
        finally:
            os.close(descriptor)
    except OSError as error:
        error.filename = str(shown)
        raise
