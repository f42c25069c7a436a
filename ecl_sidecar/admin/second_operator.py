"""Which of the commands' changes loosen a control, and asking for a second operator for those."""

import msgspec
from msgspec.structs import replace

from ecl_sidecar.claim.lock import Lock, LockedServer, Mapped
from ecl_sidecar.claim.lock_changes import lock_changes
from ecl_sidecar.claim.model import Server
from ecl_sidecar.control.client import open_client
from ecl_sidecar.control.messages import ConfirmChange
from ecl_sidecar.ecl.models.common import Digest
from ecl_sidecar.instance import Instance
from ecl_sidecar.text import brief

_STRICTNESS = {"allow": 0, "ask": 1, "deny": 2, None: 1}


def confirm(instance: Instance, lock: Lock | None, control: str, what: str, change: object) -> None:
    """Raises `Problem` if `lock` wants a second operator, and none has asked for this change."""
    if lock and lock.claim.needs_second_operator:
        content = Digest.of_json(msgspec.to_builtins(change)).value
        with open_client(instance) as client:
            client.request(ConfirmChange(control, brief(what, 300), content))


def confirm_lock(instance: Instance, before: Lock | None, after: Lock) -> None:
    if before and before.claim.needs_second_operator and (parts := loosened(before, after)):
        # A new account's number and a package's folder differ from one run to the next.
        servers = {
            name: [
                *(each.identity, each.instructions, each.features, each.tools, each.methods),
                each.launch.package and each.launch.package.version,
                each.launch.remote,
            ]
            for name, each in after.servers.items()
        }
        change = before.version, after.claim, after.services, after.rules, servers
        told = "; ".join(each.removesuffix(".") for each in lock_changes(before, after))
        what = f"change {', '.join(parts)} in the lock" + (f" ({told})" if told else "")
        confirm(instance, before, "lock", what, change)


def loosened(before: Lock, after: Lock) -> list[str]:
    """The parts that changed, other than by losing a server or a tool, or by a stricter grant."""

    def settings(lock: Lock) -> object:
        return replace(lock.claim, servers={}), lock.services, lock.rules

    def own(server: LockedServer, declared: Server) -> object:
        bare = replace(declared, grant=None, tools={}, methods={})
        return replace(server, tools={}, methods={}), bare

    parts = ["the settings"] * (settings(before) != settings(after))
    for name, now in after.servers.items():
        was = before.servers.get(name)
        if not (
            was
            and own(was, before.claim.servers[name]) == own(now, after.claim.servers[name])
            and all(_is_as_strict(was.tools.get(key), each) for key, each in now.tools.items())
            and all(_is_as_strict(was.methods.get(key), each) for key, each in now.methods.items())
        ):
            parts.append(f"the server {name}")
    return parts


def _is_as_strict(was: Mapped | None, now: Mapped) -> bool:
    if now.controls.grant == "deny":
        return True
    if was is None or _STRICTNESS[now.controls.grant] < _STRICTNESS[was.controls.grant]:
        return False
    return was == replace(now, controls=replace(now.controls, grant=was.controls.grant))
