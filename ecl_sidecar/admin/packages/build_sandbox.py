"""Running an installer's steps in a server's sandbox, with one folder that they can write."""

import os
import shutil
import socket
import stat
from collections.abc import Iterable
from pathlib import Path

import msgspec

from ecl_sidecar import linux
from ecl_sidecar.admin.packages.registries import USER_IN_URL, Settings
from ecl_sidecar.claim.launch import Launch, ServerLimits
from ecl_sidecar.errors import Problem
from ecl_sidecar.files import make_folder, replace_file
from ecl_sidecar.instance import Account, Instance
from ecl_sidecar.spawner.integrity import entries
from ecl_sidecar.spawner.messages import SupervisorMessage
from ecl_sidecar.spawner.sandbox import hidden_paths
from ecl_sidecar.spawner.supervisor import PATH, start_supervisor

_OUTPUT_KEPT, _LINES_SHOWN = 64 << 10, 25
_LIMITS = ServerLimits(memory_mib=16_384, temp_mib=8192, home_mib=65_536)  # for a large build


class StepFailed(Problem):
    """A build step that failed, with the end of its output."""

    def __init__(self, cause: str, fix: str, output: str) -> None:
        super().__init__(cause, fix)
        self.output = output


class BuildSandbox:
    """Where a package is installed. Each step has a fresh home, and no process outlives it."""

    def __init__(self, instance: Instance, name: str, account: Account, folder: Path) -> None:
        self._instance, self._name, self._account = instance, name, account
        self.folder = folder
        make_folder(folder, 0o700, account.uid, account.gid)

    def run(
        self, what: str, fix: str, command: list[str], settings: Settings, code: Iterable[str] = ()
    ) -> None:
        """`what` names the step, and `code` is what it must read besides the system."""
        home = self.folder / f".home-{os.urandom(8).hex()}"
        owner = self._account.uid, self._account.gid
        make_folder(home, 0o700, *owner)
        for name, text in settings.files.items():
            for parent in reversed(Path(name).parents):
                make_folder(home / parent, 0o700, *owner)
            replace_file(home / name, text.encode(), 0o600, *owner)
        # TMPDIR stays /tmp: below the home, a socket's path would be over the limit of 107 bytes.
        env = {"HOME": str(home), "PATH": f"{self.folder}/bin:{PATH}"}
        env["UV_CACHE_DIR"] = str(home / "cache")
        launch = Launch(
            name=self._name,
            account=self._account,
            command=tuple(command),
            env=settings.env | env,
            code=hidden_paths(self._instance, {*code, *map(os.path.realpath, settings.paths())}),
            network="any",
            limits=_LIMITS,
        )
        try:
            last, output = self._supervised(launch)
        finally:
            remove_tree(home)
        if last.cause:
            raise Problem(last.cause, last.fix)
        if last.status != 0:
            lines = USER_IN_URL.sub("…@", output.decode(errors="replace")).strip().split("\n")
            raise StepFailed(f"{what} failed.", fix, "\n".join(lines[-_LINES_SHOWN:]))

    def _supervised(self, launch: Launch) -> tuple[SupervisorMessage, bytes]:
        """The supervisor's last message, and the end of the output."""
        control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        nothing, (readable, writable) = os.pipe(), os.pipe()
        linux.set_subreaper()
        stdio = [nothing[0], writable, os.dup(writable)]
        child = start_supervisor(self._instance, launch, stdio, theirs, str(self.folder))
        for descriptor in (*stdio, nothing[1], theirs.detach()):
            os.close(descriptor)
        last, output = SupervisorMessage(), b""
        with control, open(readable, "rb", buffering=0) as pipe:
            try:
                while chunk := pipe.read(_OUTPUT_KEPT):
                    output = output[-_OUTPUT_KEPT:] + chunk
            except KeyboardInterrupt:
                control.shutdown(socket.SHUT_WR)
                raise
            finally:  # root must not touch the folder while a script still can
                while message := control.recv(1 << 16):
                    last = msgspec.json.decode(message, type=SupervisorMessage)
                    output += f"\n{last.limit}".encode() if last.limit else b""
        os.waitpid(child, 0)
        return last, output

    def seal(self) -> None:
        """Hands every file to the gateway's owner, readable by the server and writable by none."""
        for path, status in entries(str(self.folder)):
            mode = status.st_mode
            if not (stat.S_ISDIR(mode) or stat.S_ISREG(mode) or stat.S_ISLNK(mode)):
                os.unlink(path)
                continue
            os.lchown(path, os.geteuid(), os.getegid())
            if stat.S_ISDIR(mode):
                os.chmod(path, 0o755)
            elif stat.S_ISREG(mode):
                os.chmod(path, 0o555 if mode & stat.S_IXUSR else 0o444)


def remove_tree(path: Path) -> None:
    """Removes it, even if a script has closed its folders or replaced it with a link."""
    if os.path.lexists(path):
        for each, status in entries(str(path)) if os.geteuid() else ():
            if stat.S_ISDIR(status.st_mode):
                os.chmod(each, 0o700)
        shutil.rmtree(path) if stat.S_ISDIR(path.lstat().st_mode) else path.unlink()
