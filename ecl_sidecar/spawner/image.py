"""The root folder of a server that runs from an image. Root opens none of the image's files."""

import os
from pathlib import Path

from ecl_sidecar import linux
from ecl_sidecar.claim.launch import Image, split_share
from ecl_sidecar.instance import Account
from ecl_sidecar.spawner.sandbox import is_within

_OURS, ROOT = "/run/.image/ours", "/run/.image/root"
_SCRATCH = ("/tmp", "/var/tmp")
_SYSTEM = ("/dev", "/proc", "/sys", *_SCRATCH)
_THIS_MACHINE = "\n127.0.0.1 host.docker.internal host.containers.internal\n"


def assemble(image: Image, account: Account, home: str, shares: tuple[str, ...]) -> None:
    """Mounts it at `ROOT`, with the home and shares of the finished sandbox.

    The mount points are in a layer above the image, so none of its links can redirect a mount.
    """
    given = [home, *(split_share(each)[0] for each in shares)]
    for target in image.volumes:
        if is_within(target, _SCRATCH) and not is_within(target, given):
            os.makedirs(target, exist_ok=True)
    places = {each: each for each in (*_SYSTEM, *given) if os.path.isdir(each)}
    trees = {
        target: linux.clone_tree(os.path.realpath(source) if source in _SYSTEM else source)
        for target, source in sorted((places | image.volumes).items())
    }
    for folder in (ROOT, f"{_OURS}/etc", *(_OURS + each for each in trees)):
        os.makedirs(folder, exist_ok=True)
    for name, more in ("/etc/resolv.conf", ""), ("/etc/hosts", _THIS_MACHINE):
        text = Path(name).read_bytes() if os.path.exists(name) else b""
        Path(_OURS + name).write_bytes(text + more.encode())
    entry = f"{account.name}:x:{account.uid}:{account.gid}::{home}:/bin/sh\n"
    Path(f"{_OURS}/etc/passwd").write_text(f"root:x:0:0::/root:/bin/sh\n{entry}")
    lower = os.open(image.root, os.O_PATH | os.O_NOFOLLOW | os.O_DIRECTORY)
    linux.mount("overlay", ROOT, f"lowerdir={_OURS}:/proc/self/fd/{lower}")
    os.close(lower)
    for target, tree in trees.items():
        linux.attach_tree(tree, ROOT + target)
        os.close(tree)
