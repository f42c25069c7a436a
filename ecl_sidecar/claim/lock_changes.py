"""What differs between two locks, in sentences, for the HTML report and a second operator.

Grants, folders and hosts are told. Any other setting is only named, as its value can be private.
"""

from collections import Counter
from collections.abc import Iterator

import msgspec

from ecl_sidecar.claim.launch import Launch
from ecl_sidecar.claim.lock import Lock, LockedServer, Mapped
from ecl_sidecar.ecl.canonical import Json


def lock_changes(before: Lock | None, after: Lock) -> Iterator[str]:
    old = before.servers if before else {}
    yield from (f"Removed the server `{name}`." for name in old if name not in after.servers)
    for name, server in after.servers.items():
        if not before or name not in old:
            grants = Counter(each.controls.grant for each in server.tools.values())
            tools = ", ".join(f"{n} `{grant}`" for grant, n in grants.items()) or "none"
            yield f"Added the server `{name}`. Its tools: {tools}."
            yield from _reach_changes(Launch(name=name), server.launch)
            continue
        yield from _reach_changes(old[name].launch, server.launch)
        if keys := _differing(_server_settings(before, name), _server_settings(after, name)):
            yield f"Changed {keys} of `{name}`."
        yield from _tool_changes(name, _by_name(old[name]), _by_name(server))
    if before and (keys := _differing(_settings(before), _settings(after))):
        yield f"Changed {keys}."


def _reach_changes(was: Launch, now: Launch) -> Iterator[str]:
    name = f"`{now.name}`"
    if was.network != now.network:
        yield f"Changed the network of {name} from `{was.network}` to `{now.network}`."
    for kind, old, new in (("folder", was.share, now.share), ("host", was.hosts, now.hosts)):
        yield from (f"Took the {kind} `{each}` from {name}." for each in old if each not in new)
        yield from (f"Gave {name} the {kind} `{each}`." for each in new if each not in old)
    for host, rate in now.hosts.items():
        if was.hosts.get(host, rate) != rate:
            yield f"Changed the rate of {name} at `{host}` from {was.hosts[host]} to {rate}."


def _tool_changes(server: str, old: dict[str, Mapped], new: dict[str, Mapped]) -> Iterator[str]:
    yield from (f"Removed `{server} / {name}`." for name in old if name not in new)
    for name, now in new.items():
        tool, grant = f"`{server} / {name}`", now.controls.grant
        if (was := old.get(name)) is None:
            yield f"Added {tool}, as `{grant}`."
            continue
        if was.controls.grant != grant:
            yield f"Changed {tool} from `{was.controls.grant}` to `{grant}`."
        if was.definition != now.definition:
            yield f"Accepted a new definition of {tool}."
        if keys := _differing(*(_members(each.controls, "grant") for each in (was, now))):
            yield f"Changed {keys} of {tool}."


def _by_name(server: LockedServer) -> dict[str, Mapped]:
    return {each.mapping.tool: each for each in server.all_mapped()}


def _members(value: object, *without: str) -> Json:
    return {key: item for key, item in msgspec.to_builtins(value).items() if key not in without}


def _settings(lock: Lock) -> Json:
    return _members(lock.claim, "servers") | {
        "rules": lock.rules,
        "services": _members(lock.services),
    }


def _server_settings(lock: Lock, name: str) -> Json:
    """What its tools inherit is told with each tool, and what it reaches is told apart."""
    server, declared = lock.servers[name], lock.claim.servers[name]
    reviewed = _members(server, "launch", "tools", "methods")
    told = "grant", "tools", "methods", "share", "network", "hosts"
    return _members(declared, *told) | _members(server.launch, *told) | reviewed


def _differing(old: Json, new: Json) -> str:
    """The keys whose values differ. A table's are named one level down."""
    names = []
    for key in old | new:
        was, now = old.get(key), new.get(key)
        if isinstance(was, dict) and isinstance(now, dict):
            names += [f"{key}.{inner}" for inner in was | now if was.get(inner) != now.get(inner)]
        elif was != now:
            names.append(key)
    return ", ".join(f"`{name}`" for name in names)
