"""A server's sandbox: a read-only system, its own home, and what it was given."""

import contextlib
import errno
import grp
import os
import pwd
import re
import stat
from collections.abc import Iterable, Iterator
from itertools import pairwise

from ecl_sidecar import linux
from ecl_sidecar.claim.launch import Launch, ServerLimits, split_share
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Account, Instance
from ecl_sidecar.paths import CONFIG_ROOT, STATE_ROOT
from ecl_sidecar.process import idle_child
from ecl_sidecar.spawner import netfilter

_SCRATCH = ("/tmp", "/var/tmp", "/dev/shm")
_PRIVATE = ("/home", "/root", "/run", "/media", "/mnt", CONFIG_ROOT, STATE_ROOT)
_FILES_PER_MIB = 256
_FIRST_USER_UID, _NOBODY_UID = 1000, 65534
_SPARE_GIDS = range(65520, 65534)  # systemd's list of ranges leaves these unused
_NO_SUID_DEV = linux.NO_SUID | linux.NO_DEVICES

Mounts = list[tuple[str, int]]
"""Detached mount trees, each with the path at which it belongs."""


def is_within(path: str, folders: Iterable[str]) -> bool:
    return any(path == folder or path.startswith(folder + "/") for folder in folders)


def personal_homes(instance: Instance) -> set[str]:
    people = [
        user
        for user in pwd.getpwall()
        if user.pw_uid == 0 or _FIRST_USER_UID <= user.pw_uid < _NOBODY_UID
    ]
    with contextlib.suppress(KeyError):  # a directory such as SSSD lists none of its users
        people.append(pwd.getpwuid(instance.agent.uid))
    return {os.path.realpath(user.pw_dir) for user in people} - {"/"}


def hidden_folders(instance: Instance) -> list[str]:
    """The folders that a server finds empty, outermost only."""
    named = (*_SCRATCH, *_PRIVATE, instance.layout.config, instance.layout.state)
    hidden: list[str] = []
    for folder in sorted({*map(os.path.realpath, named), *personal_homes(instance)}):
        if os.path.isdir(folder) and not is_within(folder, hidden):
            hidden.append(folder)
    return hidden


def hidden_paths(instance: Instance, paths: set[str]) -> tuple[str, ...]:
    """Those of the paths that lie in a hidden folder, and so must be mounted. Outermost only."""
    hidden = hidden_folders(instance)
    return tuple(sorted(p for p in paths if is_within(p, hidden) and not is_within(p, paths - {p})))


def namespaces(launch: Launch) -> int:
    network = 0 if launch.network == "any" else linux.NEW_NETWORK
    return linux.NEW_MOUNTS | linux.NEW_PIDS | linux.NEW_IPC | network


def share_groups(instance: Instance, launch: Launch) -> dict[int, int]:
    """Those of the user's other groups that own a share, each with the gid that stands for it.

    The server joins only these stand-ins, which own nothing outside its shares.
    """
    folders = (split_share(each)[0] for each in launch.share)
    owners = {os.stat(each).st_gid for each in folders if os.path.isdir(each)}
    if not (owners := owners - {instance.agent.gid}):
        return {}
    owners &= {*os.getgrouplist(instance.agent.name, instance.agent.gid)}
    spare = sorted({*_SPARE_GIDS} - {each.gr_gid for each in grp.getgrall()})
    return dict(zip(sorted(owners), spare, strict=False))


def clone_mounts(
    instance: Instance, launch: Launch, account: Account, home: str, groups: dict[int, int]
) -> Mounts:
    """Detached copies of all that the server is given, taken before anything is hidden."""
    # The agent's own files may be closed to other accounts.
    owned = {
        p for p in launch.code if os.path.exists(p) and os.stat(p).st_uid == instance.agent.uid
    }
    as_agent = _id_map(instance.agent, account, groups) if owned or launch.share else None
    mounts = [(home, _tree(home, _NO_SUID_DEV))]
    for path in launch.code:
        id_map = as_agent if path in owned else None
        mounts.append((path, _tree(path, _NO_SUID_DEV | linux.READ_ONLY, id_map)))
    for path, read_only in map(split_share, launch.share):
        owner = instance.agent if path in (launch.project or ()) else None
        flags = _NO_SUID_DEV | (linux.READ_ONLY * read_only)
        mounts.append((path, _tree(path, flags, as_agent, owner)))
    if as_agent is not None:
        os.close(as_agent)
    resolver = os.path.realpath("/etc/resolv.conf")
    is_hidden = is_within(resolver, ["/run", "/mnt"])  # as with systemd-resolved, and on WSL2
    if launch.network == "any" and is_hidden and os.path.exists(resolver):
        mounts.append((resolver, _tree(resolver, _NO_SUID_DEV | linux.READ_ONLY)))
    return sorted(mounts, key=lambda tree: tree[0])


def _tree(path: str, flags: int, id_map: int | None = None, owner: Account | None = None) -> int:
    try:
        tree = linux.clone_tree(path)
    except OSError as error:
        became = "now leads through a symbolic link" if error.errno == errno.ELOOP else None
        raise Problem(
            f"{path} {became or f'cannot be opened: {error.strerror}'}.",
            "Put it back, or correct the claim and review it.",
        ) from None
    found = os.fstat(tree)
    if owner and not (stat.S_ISDIR(found.st_mode) and found.st_uid == owner.uid):
        fix = "To use it all the same, give it with `share`."
        raise Problem(f"The project {path} is not a folder that {owner.name} owns.", fix)
    try:
        linux.restrict_tree(tree, flags, id_map)
    except OSError:
        raise Problem(
            f"The filesystem of {path} cannot show your files as another account's"
            " (it has no idmapped mounts).",
            "Share a folder on ext4, XFS or Btrfs.",
        ) from None
    return tree


def _id_map(owner: Account, server: Account, groups: dict[int, int]) -> int:
    """The user namespace of an idmapped mount that shows the owner's files as the server's."""
    with idle_child(lambda: linux.unshare(linux.NEW_USER)) as child:
        changes = {"uid": {owner.uid: server.uid}, "gid": {owner.gid: server.gid} | groups}
        for kind, changed in changes.items():
            with (
                open(f"/proc/self/{kind}_map") as ours,
                open(f"/proc/{child}/{kind}_map", "w") as f,
            ):
                f.write("".join(_map_lines(changed, ours)))
        return os.open(f"/proc/{child}/ns/user", os.O_RDONLY)


def _map_lines(changed: dict[int, int], known: Iterable[str]) -> Iterator[str]:
    """Every other id stays as it is, since no file of an unmapped id can be changed."""
    yield from (f"{on_disk} {shown} 1\n" for on_disk, shown in changed.items())
    for first, _, count in (map(int, line.split()) for line in known):
        taken = (e for e in {*changed, *changed.values()} if first <= e < first + count)
        for low, high in pairwise([first - 1, *sorted(taken), first + count]):
            if high - low > 1:
                yield f"{low + 1} {low + 1} {high - low - 1}\n"


def build(launch: Launch, hidden: list[str], mounts: Mounts) -> list[int]:
    """Builds the server's view. Runs as the first process of the new namespaces.

    Returns the sockets that its traffic is redirected to, if the launcher is to proxy it.
    """
    os.umask(0o022)
    root = os.open("/", os.O_PATH)
    linux.restrict_tree(root, linux.READ_ONLY | linux.NO_SUID)
    os.close(root)
    linux.mount("proc", "/proc", flags=_NO_SUID_DEV | linux.NO_EXEC)
    scratch = _scratch_mounts(hidden, (launch.limits or ServerLimits()).temp_mib)
    for folder in hidden:
        linux.mount("tmpfs", folder, "mode=755")
    proxied = launch.network in ("public", "hosts")
    _attach(scratch)
    _attach(mounts + (_substitutes(netfilter.FILES) if proxied else []))
    if launch.network != "any":
        linux.enable_loopback()
    return netfilter.redirect_traffic(launch) if proxied else []


def _attach(mounts: Mounts) -> None:
    """Every mount point is made before any mount, so that root makes nothing inside a share."""
    for path, tree in mounts:
        if not os.path.lexists(path):
            is_folder = stat.S_ISDIR(os.fstat(tree).st_mode)
            os.makedirs(path if is_folder else os.path.dirname(path), exist_ok=True)
            if not is_folder:
                os.mknod(path)
    for path, tree in mounts:
        linux.attach_tree(tree, path)
        os.close(tree)


def _scratch_mounts(hidden: list[str], mib: int) -> Mounts:
    """The temporary folders, all on one tmpfs so that one limit covers them."""
    linux.mount("tmpfs", hidden[0], f"size={mib}m,nr_inodes={mib * _FILES_PER_MIB}")
    mounts = []
    for index, path in enumerate(sorted({*map(os.path.realpath, _SCRATCH)})):
        os.mkdir(folder := f"{hidden[0]}/{index}")
        os.chmod(folder, 0o1777)
        mounts.append((path, linux.clone_tree(folder)))
    return mounts


def share_mounts(launch: Launch) -> tuple[str, ...]:
    """The start of each share's line in `mountinfo`, which changes if it is moved or deleted."""
    shares = {os.fsencode(split_share(share)[0]) for share in launch.share}
    with open("/proc/self/mountinfo", "rb") as file:
        mounts = [line.split(b" ")[:5] for line in file]
    return tuple(
        b" ".join(fields).decode("latin-1")
        for fields in mounts
        if re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), fields[4]) in shares
    )


def _substitutes(files: dict[str, str]) -> Mounts:
    """Mounts that replace the text of some of the machine's files."""
    mounts = []
    for path, text in files.items():
        if os.path.lexists(path):
            draft = f"/run/.{os.path.basename(path)}"
            with open(draft, "x") as file:
                file.write(text)
            mounts.append((os.path.realpath(path), _tree(draft, _NO_SUID_DEV | linux.READ_ONLY)))
    return mounts
