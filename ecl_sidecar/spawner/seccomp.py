"""The seccomp filter that keeps a server from making a set-user-ID file.

What it writes in a share belongs to the user, and outside the sandbox that folder is not `nosuid`.
Set-group-ID stays, because a filter cannot tell a file from a folder, and git sets it on folders.
"""

import errno
import os
import stat
import struct
import sys

from ecl_sidecar import linux

_Calls = dict[int, tuple[int | None, int]]
"""By each call's number: the positions of its flags, if any, and its mode."""
_FCHMODAT2: _Calls = {452: (None, 2)}
_GENERIC: _Calls = {33: (None, 2), 52: (None, 1), 53: (None, 2), 56: (2, 3)}
"""mknodat, fchmod, fchmodat and openat."""
_X86_64: _Calls = {259: (None, 2), 91: (None, 1), 268: (None, 2), 257: (2, 3)}
_X86_64 |= {133: (None, 1), 90: (None, 1), 85: (None, 1), 2: (1, 2)}  # mknod, chmod, creat, open
_MACHINES = {
    "x86_64": (0xC000003E, _X86_64),
    "aarch64": (0xC00000B7, _GENERIC),
    "riscv64": (0xC00000F3, _GENERIC),
}
_UNREADABLE = (425, 437)
"""io_uring_setup and openat2 take a mode in memory. Programs fall back if a kernel lacks them."""
_X32, _CREATES = 0x40000000, os.O_CREAT | (os.O_TMPFILE & ~os.O_DIRECTORY)
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16
_ALLOW, _FAIL = 0x7FFF0000, 0x50000


def forbid_set_user_id() -> None:
    """For this process and all that it starts. It does nothing on another kind of processor."""
    if (machine := os.uname().machine) not in _MACHINES or sys.maxsize < 1 << 32:
        return
    architecture, calls = _MACHINES[machine]
    allow, absent = _step(_RETURN, _ALLOW), _step(_RETURN, _FAIL | errno.ENOSYS)
    steps = [_step(_LOAD, _ARCHITECTURE), _step(_IF_EQUAL, architecture, 1, 0), absent]
    steps += _step(_LOAD, _NUMBER), _step(_IF_ANY_BIT, _X32, 0, 1), absent
    for number in _UNREADABLE:
        steps += _step(_IF_EQUAL, number, 0, 1), absent
    for number, (flags, mode) in (*calls.items(), *_FCHMODAT2.items()):
        check = [_step(_LOAD, _ARGUMENTS + 8 * mode), _step(_IF_ANY_BIT, stat.S_ISUID, 0, 1)]
        check.append(_step(_RETURN, _FAIL | errno.EPERM))
        if flags is not None:  # where no file is made, the mode is whatever the register held
            check[:0] = _step(_LOAD, _ARGUMENTS + 8 * flags), _step(_IF_ANY_BIT, _CREATES, 0, 3)
        steps += _step(_IF_EQUAL, number, 0, len(check) + 1), *check, allow
    linux.filter_system_calls([*steps, allow])


def _step(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_true, skip_if_false, value)
