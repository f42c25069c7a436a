"""A control group for each server process, where systemd has delegated the service's own."""

import contextlib
import os
from pathlib import Path

from ecl_sidecar.claim.launch import ServerLimits

_ROOT = "/sys/fs/cgroup"
_GATEWAY = "ecl-gateway"
_DELEGATED = {"trusted.delegate", "user.delegate"}  # the attributes by which systemd says so


def _own() -> Path:
    return Path(_ROOT + Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip())


def take_over() -> None:
    """Moves this process into a subgroup, since a group with limited children must be empty."""
    with contextlib.suppress(OSError):  # `is_available` then says no, and so does `status`
        service = _own()
        offered = set((service / "cgroup.controllers").read_text().split())
        if _DELEGATED & set(os.listxattr(service)) and {"memory", "pids"} <= offered:
            _enter(service / _GATEWAY)
            (service / "cgroup.subtree_control").write_text("+memory +pids")


def is_available() -> bool:
    """Whether `take_over` succeeded, in this process or the one that forked it."""
    with contextlib.suppress(OSError):
        return _own().name == _GATEWAY and (_own() / "memory.max").exists()
    return False


def confine(server: str, limits: ServerLimits) -> Path:
    """Moves this process into a new group with the server's limits, and removes ended ones."""
    service = _own().parent
    for old in service.glob("server-*"):
        if not os.path.exists(f"/proc/{old.suffix[1:]}"):  # else its maker is about to enter it
            with contextlib.suppress(OSError):  # it is still in use
                old.rmdir()
    _enter(group := service / f"server-{server}-{os.urandom(4).hex()}.{os.getpid()}")
    (group / "pids.max").write_text(str(limits.processes))
    (group / "memory.max").write_text(f"{limits.memory_mib}M")
    if (swap := group / "memory.swap.max").exists():
        swap.write_text(f"{limits.memory_mib}M")
    return group


def count_events(group: Path, controller: str, event: str) -> int:
    words = (group / f"{controller}.events").read_text().split()
    return int(words[words.index(event) + 1])


def _enter(group: Path) -> None:
    group.mkdir()
    group.chmod(0o755)
    (group / "cgroup.procs").write_text("0")
