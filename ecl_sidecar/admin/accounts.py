"""The system accounts of the launcher and of each server."""

import hashlib
import pwd
import re
import shutil
import subprocess

from ecl_sidecar.errors import Problem
from ecl_sidecar.files import make_folder
from ecl_sidecar.instance import Account, Instance
from ecl_sidecar.spawner.git_config import is_git_copy
from ecl_sidecar.text import brief


def find_account(name: str) -> Account | None:
    try:
        user = pwd.getpwnam(name)
    except (KeyError, ValueError):
        return None
    return Account(user.pw_name, user.pw_uid, user.pw_gid)


def account_name(instance_id: str, server: str = "") -> str:
    """At most 32 characters, and different for each server of each instance."""
    if server and not re.fullmatch(r"[a-z0-9_-]{1,20}", server):
        server = f"{server[:12].lower()}-{hashlib.sha256(server.encode()).hexdigest()[:8]}"
    return "-".join(filter(None, ("ecl", instance_id[:6], server)))


def make_account(name: str) -> Account:
    """One that cannot log in, with a group of its own. It is left as it is if it exists."""
    if not find_account(name):
        options = ["--system", "--user-group", "--no-create-home", "--home-dir", "/nonexistent"]
        options += ["--shell", "/usr/sbin/nologin", "--comment", "ecl-sidecar"]
        run_admin_tool("useradd", *options, name)
    if account := find_account(name):
        return account
    raise Problem(f"The account {name} was made but cannot be looked up.", "Check nsswitch.conf.")


def remove_account(name: str) -> None:
    if find_account(name):
        run_admin_tool("userdel", name)


def server_account(instance: Instance, server: str) -> Account:
    """Makes the server's account and home if they are missing."""
    account = instance.agent
    if not instance.same_account:
        account = make_account(account_name(instance.identity.id, server))
    make_folder(instance.server_homes / server, 0o700, account.uid, account.gid)
    return account


def forget_unused_account(instance: Instance, server: str) -> None:
    """An account whose home holds files stays, so that its uid never passes to someone else."""
    try:
        files = list((home := instance.server_homes / server).iterdir())
        for copy in files if all(map(is_git_copy, files)) else ():
            copy.unlink()
        home.rmdir()
    except FileNotFoundError:
        pass
    except OSError:
        return
    if not instance.same_account:
        remove_account(account_name(instance.identity.id, server))


def run_admin_tool(name: str, *arguments: str) -> str:
    """The output of a system program, which is never looked for on the caller's PATH."""
    if (path := shutil.which(name, path="/usr/sbin:/sbin:/usr/bin:/bin")) is None:
        raise Problem(f"{name} is not installed.", "Install it with the system's package manager.")
    done = subprocess.run([path, *arguments], capture_output=True, text=True, check=False)
    if done.returncode:
        raise Problem(f"`{name} {arguments[0]}` failed: {brief(done.stderr.strip(), 400)}")
    return done.stdout
