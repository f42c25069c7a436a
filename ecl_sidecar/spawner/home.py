"""What a server finds in its home at each start. All of it runs under the server's own account."""

import contextlib
import fcntl
import os
from pathlib import Path

from ecl_sidecar.claim.launch import Launch, split_share
from ecl_sidecar.errors import Problem
from ecl_sidecar.spawner.sandbox import is_within

_ORIGINALS = ".brokered"
"""Holds each secret file as it was given, by which a new value is told from the server's edits."""
_DEEPEST_LINK = 6


def furnish(home: Path, launch: Launch, user_home: str, secrets: dict[str, str]) -> dict[str, str]:
    """Returns the variables that take the place of those secrets that are files."""
    files = {home / path[2:]: secrets[name] for name, path in (launch.secret_files or {}).items()}
    folders = {f for f, _ in map(split_share, launch.folders()) if is_within(f, [user_home])}
    # Programs write their caches in a home, and run what they find there.
    if launch.secrets or (user_home, False) not in map(split_share, launch.share):
        folders -= {user_home}
    lock = os.open(home, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)  # several may start at once
        _remove_links(home, Path(user_home), folders, {*files}, _DEEPEST_LINK)
        _write_files(home, files)
        for folder in map(Path, sorted(folders)):
            with contextlib.suppress(OSError):  # a file of its own is in the way
                _link(home / folder.relative_to(user_home), folder, {*files}, _DEEPEST_LINK)
        if launch.projects and launch.project == (launch.projects.empty,):
            _make_repository(Path(launch.projects.empty, ".git"))
    except OSError as error:
        raise Problem(f"The home of {launch.name} could not be set up: {error}.") from None
    finally:
        os.close(lock)
    return {name: str(home / path[2:]) for name, path in (launch.secret_files or {}).items()}


def _link(place: Path, target: Path, files: set[Path], depth: int) -> None:
    """Where the server has a folder of that name, its own files stay, and the rest are linked."""
    if place.resolve() != place:  # it is a link already, or lies in a share
        return
    if not (place.exists() or (_is_named_after(place, files) and not target.is_dir())):
        place.parent.mkdir(parents=True, exist_ok=True)
        place.symlink_to(target)
    elif depth and place.is_dir() and target.is_dir():
        for each in target.iterdir():
            _link(place / each.name, each, files, depth - 1)


def _is_named_after(place: Path, files: set[Path]) -> bool:
    """As a secret file's drafts and backups are, which a link would put in the agent's reach."""
    return any(each.parent == place.parent and each.stem in place.name for each in files)


def _remove_links(own: Path, users: Path, folders: set[str], files: set[Path], depth: int) -> None:
    """Those to what is no longer shared, and those that would lead a secret into a share."""
    with contextlib.suppress(OSError), os.scandir(own) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False) and depth:
                _remove_links(own / entry.name, users / entry.name, folders, files, depth - 1)
            elif entry.is_symlink() and os.readlink(entry) == (target := str(users / entry.name)):
                in_the_way = any(each.is_relative_to(entry.path) for each in files)
                if in_the_way or not is_within(target, folders):
                    os.unlink(entry)


def _write_files(home: Path, files: dict[Path, str]) -> None:
    """What a server has made of a file, such as a refreshed token, lasts until the value is new."""
    for original in filter(Path.is_file, list((home / _ORIGINALS).rglob("*"))):
        if (path := home / original.relative_to(home / _ORIGINALS)) not in files:
            if path.parent.resolve() == path.parent:
                path.unlink(missing_ok=True)
            original.unlink()
    for path, text in files.items():
        # `secret set` drops a final line break, without which OpenSSH refuses a key.
        data = text.encode() + b"\n" * text.endswith("-----")
        original = home / _ORIGINALS / path.relative_to(home)
        if not (path.exists() and original.exists() and original.read_bytes() == data):
            for each in path, original:
                if each.parent.resolve() != each.parent:
                    raise OSError(f"a link leads {each} out of its home")
                each.parent.mkdir(0o700, parents=True, exist_ok=True)
                (draft := each.with_name(f".{each.name}.new")).unlink(missing_ok=True)
                draft.touch(0o600, exist_ok=False)
                draft.write_bytes(data)
                draft.replace(each)


def _make_repository(folder: Path) -> None:
    """The least that git accepts, since some servers will not start outside a repository."""
    for name in "objects", "refs":
        (folder / name).mkdir(parents=True, exist_ok=True)
    if not (folder / "HEAD").exists():
        (folder / "HEAD").write_text("ref: refs/heads/main\n")
