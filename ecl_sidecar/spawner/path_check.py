"""Follows symbolic links for the bounds on paths, in a server's supervisor.

It runs under the server's account and in its mount namespace, so it sees what the server would and
no more. It opens no file, and the launcher learns only yes or no for each path.
"""

import contextlib
import errno
import os
import socket
import threading
import unicodedata
from urllib.parse import unquote

import msgspec

_MOST_LINKS, _PATH_MAX = 40, 4096
_NOT_A_LINK = (errno.EINVAL, errno.ENOENT, errno.ENOTDIR)


def answer_soon(descriptor: int) -> None:
    """In a thread, because a filesystem can hang. The launcher takes no answer for a no."""
    link = socket.socket(fileno=descriptor)
    try:
        threading.Thread(target=_answer, args=[link], daemon=True).start()
    except RuntimeError:  # the server has used up its processes
        link.close()


def _answer(link: socket.socket) -> None:
    with contextlib.suppress(OSError, ValueError), link, link.makefile("rb") as lines:
        pairs = msgspec.json.decode(lines.readline(), type=list[tuple[str, str]])
        link.sendall(bytes(b"ny"[stays_inside(*pair)] for pair in pairs) + b"\n")


def stays_inside(path: str, folder: str) -> bool:
    """Also as a server would read the path that trims, decodes or normalizes it."""
    if len(path) > _PATH_MAX:
        return False
    forms = {path, path.rstrip().rstrip("\"'"), unquote(path), path.replace("\\", "/")}
    forms |= {unicodedata.normalize(form, path) for form in ("NFC", "NFD")}
    try:
        within = _resolve(folder, only_roots=True) + "/"
        return all(
            (_resolve(form) + "/").startswith(within)
            # Another reading counts only where a link changes it.
            or (form != path and _resolve(form) == os.path.normpath(form))
            for form in forms
        )
    except (OSError, ValueError):
        return False


def _resolve(path: str, only_roots: bool = False) -> str:
    """Unlike `realpath`, it raises where it cannot tell. The end of the path need not exist.

    With `only_roots` it follows only root's links in root's folders, which no agent can move.
    """
    done, left, links = "", path.split("/")[::-1], 0
    while left:
        if (name := left.pop()) == "..":
            os.stat(done + "/")  # what is made there later could be a link
            done = done.rpartition("/")[0]
        elif name not in ("", "."):
            try:
                target = os.readlink(f"{done}/{name}")
            except OSError as error:
                if error.errno not in _NOT_A_LINK:
                    raise
                done += f"/{name}"
                continue
            links += 1
            untrusted = only_roots and not _is_roots_alone(f"{done}/{name}")
            # The links in /proc lead elsewhere for each process.
            if untrusted or links > _MOST_LINKS or f"{done}/".startswith("/proc/"):
                raise OSError(errno.ELOOP, "the link cannot be followed")
            done = "" if target.startswith("/") else done
            left += target.split("/")[::-1]
    return done


def _is_roots_alone(link: str) -> bool:
    """Whoever owns a folder can rename a link of root's in it."""
    owners = {os.lstat(each).st_uid for each in (link, os.path.dirname(link))}
    return owners == {0} and os.getuid() != 0
