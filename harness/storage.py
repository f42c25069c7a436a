"""A disk that lists its operations, fails on demand, and knows what a crash would leave."""

import contextlib
import errno
import os
import re
import threading
from pathlib import Path
from typing import NamedTuple

from ecl_sidecar.evidence.archive import FILE_NAME, Archive
from ecl_sidecar.evidence.disk import Disk

SECTOR = 512
CHECKPOINT = "../checkpoint/chain.json"


class Step(NamedTuple):
    """One operation. For a flush, `data` is what was written since the one before."""

    name: str
    path: str
    data: bytes = b""

    @property
    def roles(self):
        """Of the signed objects in `data`, such as `prepared`, `released` and `terminal`."""
        return [each.decode() for each in re.findall(rb'"role":"(\w+)"', self.data)]


class Partly(OSError):
    """Raised by a hook: half of a write lands, or all of another operation, and then it fails."""

    def __init__(self):
        super().__init__(errno.EIO, os.strerror(errno.EIO))


def failure(number=errno.EIO):
    return OSError(number, os.strerror(number))


class _File:
    def __init__(self, durable=b""):
        self.durable, self.unflushed = durable, b""


class SimulatedDisk(Disk):
    """The files are real. A flush only notes what is durable from then on.

    Each of `hooks` is called with a `Step` before it happens, and may raise.
    """

    def __init__(self, evidence):
        self.evidence = Path(evidence)
        self.steps, self.hooks = [], []
        self.free = 1 << 40
        self._turn = threading.RLock()
        self._open = {}
        found = [path for path in self.evidence.glob("*/*") if path.is_file()]
        self._files = {str(path): _File(path.read_bytes()) for path in found}
        self._named = dict(self._files)
        self._folders = {str(path) for path in self.evidence.iterdir() if path.is_dir()}

    def when(self, name, role, action):
        """Calls `action` once, before the first such operation on an entry that holds `role`."""

        def hook(step):
            if step.name == name and role in step.roles:
                self.hooks.remove(hook)
                action()

        self.hooks.append(hook)

    def fail(self, name, role, error=None, *, for_good=False):
        """With `for_good`, every later operation fails too, until `hooks` is cleared."""

        def refuse(step=None):
            raise error or failure()

        def begin():
            if for_good:
                self.hooks.append(refuse)
            refuse()

        self.when(name, role, begin)

    @contextlib.contextmanager
    def step(self, name, path, data=b""):
        """Yields whether the operation is to fail once it has had its effect."""
        step, partly = Step(name, str(path), data), None
        self.steps.append(step)
        try:
            for hook in list(self.hooks):
                hook(step)
        except Partly as error:
            partly = error
        with self._turn:
            yield partly is not None
        if partly:
            raise partly

    def open(self, path, flags, *mode):
        with self.step("create" if flags & os.O_CREAT else "open", path) as failing:
            descriptor = os.open(path, flags, *mode)
            self._open[descriptor] = str(path), self._files.setdefault(str(path), _File())
            if failing:
                os.close(descriptor)
        return descriptor

    def close(self, descriptor):
        path, _ = self._open.pop(descriptor)
        os.close(descriptor)  # Linux frees it even when it reports an error
        with self.step("close", path):
            pass

    def read(self, descriptor, size, offset):
        with self.step("read", self._open[descriptor][0]):
            return os.pread(descriptor, size, offset)

    def read_file(self, path):
        with self.step("read", path):
            return Path(path).read_bytes()

    def write(self, descriptor, data, offset):
        path, file = self._open[descriptor]
        with self.step("write", path, data) as failing:
            data = data[: len(data) // 2] if failing else data
            file.unflushed += data
            return os.pwrite(descriptor, data, offset)

    def flush(self, descriptor):
        path, file = self._open[descriptor]
        with self.step("flush", path, file.unflushed):
            file.durable, file.unflushed = Path(f"/proc/self/fd/{descriptor}").read_bytes(), b""

    def truncate(self, descriptor, size):
        path, file = self._open[descriptor]
        with self.step("truncate", path):
            os.ftruncate(descriptor, size)
            file.unflushed = b""

    def rename(self, old, new):
        with self.step("rename", old):
            os.rename(old, new)
            self._files[str(new)] = self._files.pop(str(old), _File())

    def remove(self, path):
        with self.step("remove", path):
            os.unlink(path)
            self._files.pop(str(path), None)

    def make_folder(self, folder):
        with self.step("make_folder", folder):
            super().make_folder(folder)

    def flush_folder(self, folder):
        with self.step("flush_folder", folder):
            if Path(folder) == self.evidence:
                self._folders = {str(path) for path in self.evidence.iterdir() if path.is_dir()}
                return
            inside = f"{folder}/"
            self._named = {p: f for p, f in self._named.items() if not p.startswith(inside)}
            self._named |= {p: f for p, f in self._files.items() if p.startswith(inside)}

    def space(self, descriptor):
        return self.free, 1 << 41

    def archive(self, evidence):
        """A real archive. A commit is a step, and SQLite is trusted to make it atomic."""
        disk = self

        class Observed(Archive):
            @contextlib.contextmanager
            def transaction(self):
                with contextlib.ExitStack() as commit, super().transaction() as db:
                    yield db
                    commit.enter_context(disk.step("archive", self.path))

        return Observed(evidence)

    def image(self, how="cut", random=None):
        """The files that a crash would leave now, by their path in the evidence folder.

        `kill` loses nothing, `cut` all that was not flushed, and `tear` a `random` part of that.
        """
        with self._turn:
            files = {}
            now = {file: _contents(path) for path, file in self._files.items()}
            renamed = how == "kill" or (how == "tear" and random.random() < 0.5)
            for path, file in (self._files if renamed else self._named).items():
                if renamed or os.path.dirname(path) in self._folders:
                    new = now.get(file, file.durable)
                    files[path] = {"kill": new, "cut": file.durable}.get(how)
                    if how == "tear":
                        files[path] = _torn(file.durable, new, random)
            # The newest checkpoint is the one most likely to be ahead of the archive.
            for name in (CHECKPOINT, FILE_NAME, f"{FILE_NAME}-wal"):
                files[str(self.evidence / name)] = _contents(self.evidence / name)
        start = len(str(self.evidence)) + 1
        return {path[start:]: data for path, data in files.items() if data is not None}


def _contents(path):
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        return file.read()
    return None


def _torn(old, new, random):
    """Each sector is the old one or the new, and so is the length."""
    if new is None or old == new:
        return old
    size = random.choice([len(old), len(new)])
    both = [each.ljust(size, b"\0")[:size] for each in (old, new)]
    return b"".join(random.choice(both)[at : at + SECTOR] for at in range(0, size, SECTOR))
