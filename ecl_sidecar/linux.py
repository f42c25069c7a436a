"""The Linux system calls that Python 3.11 does not wrap, or that builds such as conda's lack."""

import contextlib
import ctypes
import fcntl
import os
import socket
import struct
from collections.abc import Iterator, Sequence

NEW_MOUNTS, NEW_IPC, NEW_USER = 0x00020000, 0x08000000, 0x10000000
NEW_PIDS, NEW_NETWORK = 0x20000000, 0x40000000
NO_SUID, NO_DEVICES, NO_EXEC = 0x2, 0x4, 0x8
READ_ONLY = 0x1

_RECURSIVE_PRIVATE = 0x4000 | 0x40000
_ID_MAPPED = 0x100000
_EMPTY_PATH, _RECURSIVE, _CWD = 0x1000, 0x8000, -100
# These calls have the same numbers on every architecture.
_OPEN_TREE, _MOVE_MOUNT, _OPENAT2, _MOUNT_SETATTR = 428, 429, 437, 442
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN, _CLOSE_RANGE = 424, 434, 436
_SET_PDEATHSIG, _SET_DUMPABLE, _CAPBSET_READ, _CAPBSET_DROP = 1, 4, 23, 24
_SET_KEEPCAPS, _SET_SECCOMP, _SET_CHILD_SUBREAPER, _SET_NO_NEW_PRIVS = 8, 22, 36, 38
_DAC_OVERRIDE, _DAC_READ_SEARCH, _SYS_CHROOT = 1, 2, 18
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8

_libc = ctypes.CDLL(None, use_errno=True)


def _call(function: str, *arguments: int | bytes | None, about: str | None = None) -> int:
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    outcome: int = getattr(_libc, function)(*words)
    if outcome < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), about or function)
    return outcome


def _prctl(option: int, value: int) -> None:
    _call("prctl", option, value, 0, 0, 0)


def memfd_create(name: str) -> int:
    return _call("memfd_create", name.encode(), 1)  # MFD_CLOEXEC


def pidfd_open(pid: int) -> int:
    """Unlike a pid, the descriptor is never reused for another process."""
    return _call("syscall", _PIDFD_OPEN, pid, 0)


def pidfd_send_signal(handle: int, number: int) -> None:
    _call("syscall", _PIDFD_SEND_SIGNAL, handle, number, None, 0)


def unshare(namespaces: int) -> None:
    _call("unshare", namespaces)
    if namespaces & NEW_MOUNTS:
        _call("mount", None, b"/", None, _RECURSIVE_PRIVATE, None)


def mount(kind: str, target: str, options: str = "", flags: int = NO_SUID | NO_DEVICES) -> None:
    name = kind.encode()
    _call("mount", name, os.fsencode(target), name, flags, os.fsencode(options), about=target)


@contextlib.contextmanager
def _open_without_symlinks(path: str) -> Iterator[int]:
    how = struct.pack("QQQ", os.O_PATH | os.O_CLOEXEC, 0, 0x04)  # RESOLVE_NO_SYMLINKS
    found = _call("syscall", _OPENAT2, _CWD, os.fsencode(path), how, len(how), about=path)
    try:
        yield found
    finally:
        os.close(found)


def clone_tree(path: str) -> int:
    """A detached copy of the mounts at `path`, which must not lead through a symbolic link."""
    with _open_without_symlinks(path) as found:
        flags = 0x1 | os.O_CLOEXEC | _EMPTY_PATH | _RECURSIVE  # OPEN_TREE_CLONE
        return _call("syscall", _OPEN_TREE, found, b"", flags, about=path)


def restrict_tree(tree: int, flags: int, id_map: int | None = None) -> None:
    """Sets mount flags on every mount of a tree. `id_map` is a user namespace."""
    attributes = struct.pack("QQQQ", flags | (_ID_MAPPED if id_map else 0), 0, 0x40000, id_map or 0)
    _call("syscall", _MOUNT_SETATTR, tree, b"", _EMPTY_PATH | _RECURSIVE, attributes, 32)


def attach_tree(tree: int, target: str) -> None:
    """A link in `target` would let its owner lay the tree over anything, such as `/usr/lib`."""
    with _open_without_symlinks(target) as found:
        _call("syscall", _MOVE_MOUNT, tree, b"", found, b"", 0x4 | 0x40, about=target)


def enable_loopback() -> None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
        fcntl.ioctl(control, 0x8914, struct.pack("16sH22x", b"lo", 0x1))  # SIOCSIFFLAGS, IFF_UP


def drop_privileges(
    uid: int,
    gid: int,
    keep_reading: bool = False,
    groups: Sequence[int] = (),
    keep_chroot: bool = False,
) -> None:
    """Leaves root for good: no other group, no capability in any set, and no way to gain one.

    With `keep_reading`, the capability to read any file stays until `drop_capabilities`, as the one
    to change the root folder does with `keep_chroot`.
    """
    held = [_libc.prctl(_CAPBSET_READ, ctypes.c_long(each), 0, 0, 0) for each in range(64)]
    for capability in range(held.index(-1)):
        _prctl(_CAPBSET_DROP, capability)
    _prctl(_SET_KEEPCAPS, keep_reading or keep_chroot)
    os.setgroups(groups)
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)
    reading = _DAC_READ_SEARCH if held[_DAC_READ_SEARCH] else _DAC_OVERRIDE  # as in a container
    drop_capabilities(keep_reading * held[reading] << reading | keep_chroot << _SYS_CHROOT)
    _prctl(_SET_NO_NEW_PRIVS, 1)
    _prctl(_SET_DUMPABLE, 0)


def drop_capabilities(kept: int = 0) -> None:
    """This empties the ambient set too."""
    _call("capset", struct.pack("Ii", 0x20080522, 0), struct.pack("II16x", kept, kept))


def filter_system_calls(steps: Sequence[bytes]) -> None:
    """Installs a seccomp filter, of classic BPF instructions."""
    program = ctypes.create_string_buffer(b"".join(steps))
    header = struct.pack("HP", len(steps), ctypes.addressof(program))
    _call("prctl", _SET_SECCOMP, 2, header, 0, 0)  # SECCOMP_MODE_FILTER


def keep_freed_memory() -> None:
    """Makes glibc reuse the memory of large messages, which saves faulting in every page anew."""
    _set_malloc_options({_TRIM_THRESHOLD: 64 << 20, _MMAP_THRESHOLD: 16 << 20})


def return_freed_memory() -> None:
    """Makes glibc give back what a large message took, now and from now on."""
    # With one arena for all threads, since `malloc_trim` does not shrink the others.
    _set_malloc_options({_TRIM_THRESHOLD: 1 << 20, _MMAP_THRESHOLD: 1 << 20, _ARENA_MAX: 1})
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def _set_malloc_options(options: dict[int, int]) -> None:
    for option, value in options.items() if hasattr(_libc, "mallopt") else ():
        _libc.mallopt(option, value)


def watch_folder(folder: str) -> int:
    """A descriptor that becomes readable when a file is moved into the folder."""
    events = _call("inotify_init1", os.O_CLOEXEC | os.O_NONBLOCK)
    _call("inotify_add_watch", events, os.fsencode(folder), 0x80)  # IN_MOVED_TO
    return events


def swap_files(one: str, other: str) -> bool:
    """Swaps two files' names in one step. False where the system cannot."""
    try:
        _call("renameat2", _CWD, os.fsencode(one), _CWD, os.fsencode(other), 0x2)
    except (OSError, AttributeError):
        return False
    return True


def set_subreaper() -> None:
    _prctl(_SET_CHILD_SUBREAPER, 1)


def signal_when_orphaned(signal_number: int) -> None:
    _prctl(_SET_PDEATHSIG, signal_number)


def close_all_but(*keep: int) -> None:
    """Closes every descriptor above the standard three, except those named."""
    low = 3
    for descriptor in (*sorted(keep), 2**31 - 1):
        if descriptor > low:  # `os.closerange` may try each number in turn
            _call("syscall", _CLOSE_RANGE, low, descriptor - 1, 0)
        low = max(low, descriptor + 1)
