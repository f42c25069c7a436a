"""What each review and each trust policy changed, in sentences for the HTML report."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator

import msgspec

from ecl_sidecar.claim.lock import Lock, LockedServer, Mapped
from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.models import decode_text
from ecl_sidecar.ecl.models.integrity import TrustDocument
from ecl_sidecar.evidence.chain import Entry
from ecl_sidecar.evidence.summary import read_summary
from ecl_sidecar.text import visible

_MOST_LINES = 40


def describe_changes(entries: Iterable[Entry | None]) -> dict[str, str]:
    """By the id of each entry. Settings are named without their values, which can be private."""
    described: dict[str, str] = {}
    lock: Lock | None = None
    policy: TrustDocument | None = None
    for entry in entries:
        if entry is None or '"control"' not in entry.summary:
            continue
        with contextlib.suppress(ValueError, RecursionError):  # its verdict says what is wrong
            summary = read_summary(entry.summary)
            if entry.body is None and summary.outcome == "review":
                lines = [f"{summary.by} signed a review, whose content is not in this export."]
            elif entry.body is None:
                continue
            elif summary.outcome == "review":
                before, lock = (
                    lock,
                    msgspec.json.decode(entry.body, type=Lock, dec_hook=decode_text),
                )
                lines = list(_review(before, lock))
            elif summary.outcome == "trust-policy":
                was = policy
                policy = msgspec.json.decode(entry.body, type=TrustDocument, dec_hook=decode_text)
                lines = list(_keys(was, policy))
            else:
                continue
            if len(lines) > _MOST_LINES:
                lines[_MOST_LINES:] = [f"And {len(lines) - _MOST_LINES:,} more changes."]
            described[summary.id] = "\n".join(map(visible, lines))
    return described


def _review(before: Lock | None, after: Lock) -> Iterator[str]:
    who = f"{after.reviewed_by} signed review {after.version}"
    if before is None:
        yield f"{who}, the first that this export holds."
    elif before.version != after.version - 1:
        yield f"{who}. Compared with review {before.version}, the last that this export holds:"
    else:
        yield f"{who}."
    yield from list(_lock_changes(before, after)) or ["No server, tool or setting changed."]


def _lock_changes(before: Lock | None, after: Lock) -> Iterator[str]:
    old = before.servers if before else {}
    yield from (f"Removed the server `{name}`." for name in old if name not in after.servers)
    for name, server in after.servers.items():
        if not before or name not in old:
            grants = Counter(each.controls.grant for each in server.tools.values())
            tools = ", ".join(f"{n} `{grant}`" for grant, n in grants.items()) or "none"
            yield f"Added the server `{name}`. Its tools: {tools}."
            continue
        if keys := _differing(_server_settings(before, name), _server_settings(after, name)):
            yield f"Changed {keys} of `{name}`."
        yield from _tool_changes(name, _by_name(old[name]), _by_name(server))
    if before and (keys := _differing(_settings(before), _settings(after))):
        yield f"Changed {keys}."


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
    """What its tools inherit is told with each tool."""
    server, declared = lock.servers[name], lock.claim.servers[name]
    reviewed = _members(server, "launch", "tools", "methods")
    return _members(declared, "grant", "tools", "methods") | _members(server.launch) | reviewed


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


def _keys(before: TrustDocument | None, after: TrustDocument) -> Iterator[str]:
    yield f"The list of trusted signing keys is now at version {after.version}."
    if before is None:
        return
    own = after.policy_id.rpartition(":")[0] + ":key:"
    old, new = ({key.key_id: key for key in each.keys} for each in (before, after))
    for name, key in (old | new).items():
        short = name.removeprefix(own)
        if name not in old or name not in new:
            yield f"{'Added' if name in new else 'Dropped'} the key `{short}`."
        elif key.valid_until != old[name].valid_until:
            yield f"Retired the key `{short}`."
    for each in after.revocations:
        if each not in before.revocations:
            yield f"Revoked `{each.key_id}` from {each.effective_at[:19]}Z: {each.reason}"
