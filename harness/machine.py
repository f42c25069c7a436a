"""A private view of this machine, in which accounts can be made and leave no trace."""

import os
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

from ecl_sidecar import linux
from ecl_sidecar.paths import RUN_ROOT, STATE_ROOT

CHECKOUT = Path(__file__).resolve().parents[1]
_UIDS_EACH = 500


def enter(*reachable):
    """Gives this process and its children their own /etc and /run. False without real root.

    Python, the checkout and the paths named become reachable for other accounts.
    """
    try:
        linux.unshare(linux.NEW_MOUNTS)
    except OSError:
        return False
    with tempfile.TemporaryDirectory() as spare:
        linux.mount("tmpfs", spare, "mode=755")
        subprocess.run(["cp", "-a", "/etc/.", spare], check=True)
        if os.path.exists("/etc/resolv.conf"):  # it may lead into /run
            resolver = Path(spare, "resolv.conf")
            resolver.unlink()
            resolver.write_bytes(Path("/etc/resolv.conf").read_bytes())
        subprocess.run(["mount", "--move", spare, "/etc"], check=True)
    linux.mount("tmpfs", os.path.dirname(RUN_ROOT), "mode=755")
    for installed in ("/etc/ecl-sidecar", STATE_ROOT):  # a real deployment stays out of sight
        if os.path.isdir(installed):
            linux.mount("tmpfs", installed, "mode=755")
    # Ids that no real account has, and no other private view either.
    first = 1_000_000 + os.getpid() % 100_000 * _UIDS_EACH
    with open("/etc/login.defs", "a") as settings:
        for kind in ("SYS_UID", "SYS_GID", "UID", "GID"):
            settings.write(f"\n{kind}_MIN {first}\n{kind}_MAX {first + _UIDS_EACH - 1}\n")
    _open_ways([Path(sys.base_prefix), CHECKOUT, *map(Path, reachable)])
    return True


def _open_ways(paths):
    """Puts an open folder with the same entries in place of each closed one above the paths."""
    closed = {
        folder
        for path in paths
        for folder in (path.resolve(), *path.resolve().parents)
        if folder.is_dir() and not folder.stat().st_mode & stat.S_IXOTH
    }
    for folder in sorted(closed):
        links = {each: each.readlink() for each in folder.iterdir() if each.is_symlink()}
        entries = [each for each in folder.iterdir() if each not in links]
        trees = [(each, each.is_dir(), linux.clone_tree(str(each))) for each in entries]
        linux.mount("tmpfs", str(folder), "mode=755")
        for link, target in links.items():
            link.symlink_to(target)
        for path, is_folder, tree in trees:
            path.mkdir() if is_folder else path.touch()
            linux.attach_tree(tree, str(path))
            os.close(tree)
    os.chdir(os.getcwd())


def make_user(name, home):
    """An ordinary user, for the agent. Only for use after `enter`."""
    options = ["--no-log-init", "--user-group", "--create-home", "--home-dir", str(home)]
    subprocess.run(["/usr/sbin/useradd", *options, name], check=True, capture_output=True)
