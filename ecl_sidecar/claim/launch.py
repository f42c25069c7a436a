"""The part of the lock that the spawner needs. It stays small by importing next to nothing."""

from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Annotated, Literal

import msgspec

from ecl_sidecar.instance import Account

Network = Literal["none", "any", "public", "hosts"]
Zone = Literal["loopback", "private"]
ITSELF = ":itself"
"""After a folder of `projects`, and before any `:ro`: the folder is a project too."""
Size = Annotated[int, msgspec.Meta(ge=1, le=4_000_000, description="a number from 1 to 4000000")]


class ServerLimits(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """What one local server may use of the machine. The defaults leave room for a browser."""

    memory_mib: Size = 4096
    processes: Size = 4096
    temp_mib: Size = 2048
    home_mib: Size = 10_240
    output_mib_per_second: Size = 16


class Package(msgspec.Struct, frozen=True):
    """An installed copy of a server, with the digest that its files had at review."""

    folder: str
    digest: str
    version: str
    source: str
    """What the claim asked for, such as `npm:name@1`."""


class Image(msgspec.Struct, frozen=True):
    """An unpacked container image, which is the server's root folder."""

    root: str
    volumes: dict[str, str]
    """Each place in the image, with the shared folder that is seen there."""


class Remote(msgspec.Struct, frozen=True):
    """An HTTPS endpoint, with the trust anchors as they were at review."""

    url: str
    anchors: str | None
    headers: dict[str, str] = {}
    oauth: bool = False
    proxy: str | msgspec.UnsetType = msgspec.UNSET


class Projects(msgspec.Struct, frozen=True):
    """Where a server's projects may lie. Each connection gets one of them."""

    within: tuple[str, ...]
    """Written as shares are, perhaps with `ITSELF`."""
    empty: str
    """A folder in the server's home that stands in for a project, as it does at a review."""
    required: bool
    """Whether calls are refused while there is no project."""


class Launch(msgspec.Struct, frozen=True, kw_only=True):
    """All that is needed to reach a server. Without a command, the spawner gives only secrets."""

    name: str
    account: Account | None = None
    command: tuple[str, ...] = ()
    env: dict[str, str] = {}
    secrets: tuple[str, ...] = ()
    share: tuple[str, ...] = ()
    code: tuple[str, ...] = ()
    """What the command needs from folders that servers do not otherwise see."""
    network: Network = "none"
    hosts: dict[str, int] = {}
    package: Package | None = None
    remote: Remote | None = None
    roots: tuple[str, ...] = ()
    sampling: bool = False
    limits: ServerLimits | msgspec.UnsetType = msgspec.UNSET
    """Unset at the defaults, which keeps the fingerprints of older locks."""
    cwd: str | msgspec.UnsetType = msgspec.UNSET
    projects: Projects | msgspec.UnsetType = msgspec.UNSET
    image: Image | msgspec.UnsetType = msgspec.UNSET
    started_as: tuple[str, ...] | msgspec.UnsetType = msgspec.UNSET
    """The command behind a prelude that fills in the secrets among its arguments."""
    secret_files: dict[str, str] | msgspec.UnsetType = msgspec.UNSET
    """The secrets that it gets as files, each with its place below `~/`."""
    private_hosts: dict[str, Zone] | msgspec.UnsetType = msgspec.UNSET
    """The entries of `hosts` that the review found not to be public."""
    project: tuple[str, ...] | msgspec.UnsetType = msgspec.UNSET
    """Never in a lock: the folders of one connection's project, the working folder first."""
    reviewed_as: str | msgspec.UnsetType = msgspec.UNSET
    """Never in a lock: the fingerprint that it had before it was given a project."""

    def folders(self) -> tuple[str, ...]:
        """Its shares, and the folders that hold its projects."""
        return (*self.share, *(self.projects.within if self.projects else ()))

    def in_project(self, folders: Sequence[str]) -> "Launch":
        """With these folders as shares, and the first as its root and working folder."""
        if not self.projects:
            return self
        folders = folders or [self.projects.empty]
        modes = dict(map(split_share, self.projects.within))
        shares, is_real = [*self.share], folders[0] != self.projects.empty
        for folder in sorted(folders) if is_real else ():
            read_only = modes[max((e for e in modes if f"{folder}/".startswith(f"{e}/")), key=len)]
            # One inside another gets no mount of its own, since no file can be moved across one.
            given = (f for f, ro in map(split_share, shares) if read_only or not ro)
            if not any(f"{folder}/".startswith(f"{each}/") for each in given):
                shares.append(folder + ":ro" * read_only)
                shares += (f"{e}:ro" for e in modes if modes[e] and e.startswith(f"{folder}/"))
        # Some servers take roots in place of the folders in their arguments.
        others = self.roots or [split_share(each)[0] for each in self.share]
        return msgspec.structs.replace(
            self,
            share=tuple(shares),
            roots=(folders[0], *others) if is_real else (*others, folders[0]),
            cwd=self.cwd or folders[0],
            project=tuple(folders),
        )

    def request(self) -> bytes:
        """What asks the spawner for it."""
        return "\0".join((self.reviewed_as or self.fingerprint(), *(self.project or ()))).encode()

    def root_list(self) -> list[dict[str, str]]:
        return [{"uri": PurePosixPath(folder).as_uri()} for folder in self.roots]

    def fingerprint(self) -> str:
        from ecl_sidecar.ecl.models.common import Digest

        return Digest.of_json(msgspec.to_builtins(self)).value


def split_share(share: str) -> tuple[str, bool]:
    """The folder that an entry of `share` names, and whether it is read-only."""
    folder = share.removesuffix(":ro").removesuffix(":rw").removesuffix(ITSELF)
    return folder, share.endswith(":ro")


def marks_of(share: str) -> str:
    """What follows the folder in an entry of `share` or `projects`, less a needless `:rw`."""
    return share.removeprefix(split_share(share)[0]).removesuffix(":rw")
