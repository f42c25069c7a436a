"""The diff between two locks, as a reviewer reads it."""

import difflib
from collections.abc import Iterator
from typing import Any

import click
import msgspec
import orjson

from ecl_sidecar.admin.review.certificates import subjects_of
from ecl_sidecar.admin.review.launch_plan import launch_cautions
from ecl_sidecar.admin.review.schema_notes import schema_notes
from ecl_sidecar.admin.review.validation import cautions
from ecl_sidecar.claim.lock import Launch, Lock, LockedServer, Mapped
from ecl_sidecar.claim.model import Claim, Tool
from ecl_sidecar.claim.register import annex, annex_has_expired
from ecl_sidecar.cli.review_summary import finding_rows, grant_rows, group_of, row, server_rows
from ecl_sidecar.clock import Clock
from ecl_sidecar.ecl.canonical import parse, read_number, verbatim
from ecl_sidecar.instance import Instance
from ecl_sidecar.text import visible, visible_lines
from ecl_sidecar.wire import numbers


def changes(
    instance: Instance, before: Lock | None, after: Lock, full: bool = False, only: str = ""
) -> list[str]:
    """Styled lines, in which no text of a server's can hide. Empty if nothing would change.

    A change is a diff. What is new is summarized, unless it is wanted in `full`.
    """
    # Each setting stands alone, but a line of a rule needs those around it.
    context = 2 if before and before.rules != after.rules else 0
    lines = _section("Settings", _settings(before), _settings(after), context)
    if before and annex_has_expired(before, Clock().wall()):
        paths = [visible(f"{path}: {why}") for path, why in annex(after.claim).items()]
        lines += _section("Open paths: last reviewed over a year ago", [], paths)
    old = before.servers if before else {}
    for name in old.keys() - after.servers:
        lines.append(click.style(f"Server {name}: removed", bold=True))
    for name, server in after.servers.items():
        if only in ("", name):
            lines += _server(instance, before, after, server, full)
    return lines


def _server(
    instance: Instance, before: Lock | None, after: Lock, server: LockedServer, full: bool
) -> list[str]:
    name = server.launch.name
    was = before.servers.get(name) if before else None
    about = _server_lines(instance, before, was) if before and was else []
    title = f"Server {name}: {'changed' if was else 'new'}"
    lines = _section(title, about, _server_lines(instance, after, server))
    warnings = list(launch_cautions(instance, server.launch)) if lines else []
    if not (was or full):
        lines[1:] = server_rows(instance, after, server)
    old, new = _by_name(was), _by_name(server)
    diffs = {tool: _tool(name, old.get(tool), mapped) for tool, mapped in new.items()}
    touched = [new[tool] for tool, diff in diffs.items() if diff]
    notes: dict[str | None, list[str]] = {None: []} if lines else {}
    for each in touched:
        notes[each.mapping.tool] = [*cautions(each), *schema_notes(orjson.loads(each.definition))]
    details = [click.style(f"{name} / {visible(t)}: gone", bold=True) for t in old.keys() - new]
    details += (line for tool, diff in diffs.items() if full or tool in old for line in diff)
    summary = [*grant_rows(touched), *finding_rows(after, server, notes)]
    summary += (line for warning in warnings for line in row("look", warning))
    if touched and (details or was):
        summary.insert(0, click.style(f"Server {name}: its new and changed tools", bold=True))
    if was and _is_reordered(was, server):
        summary.append(f"Server {name}: its tools get the server's own order and digits")
    return lines + details + summary


def _is_reordered(before: LockedServer, after: LockedServer) -> bool:
    """A lock of an earlier release holds only the RFC 8785 form."""
    listed = {each.definition: each.listed for each in before.tools.values()}
    return any(listed.get(e.definition, e.listed) != e.listed for e in after.tools.values())


def _section(title: str, old: list[str], new: list[str], context: int = 2) -> list[str]:
    if old == new:
        return []
    heading = click.style(title, bold=True)
    if not old:
        return [heading, *(f"    {line}" for line in new)]
    lines = list(difflib.unified_diff(old, new, n=context, lineterm=""))[2:]
    colours = {"+": "green", "-": "red"}
    return [heading] + [
        "    …"
        if line[0] == "@"
        else click.style(f"  {line[0]} {line[1:]}", fg=colours.get(line[0]))
        for line in lines[1:]
        if context or line[0] != "@"
    ]


def _non_default(value: Any, defaults: Any, key: str = "") -> Iterator[str]:
    """`key = value` for each setting that differs from its default."""
    if isinstance(value, dict):
        for name, item in value.items():
            default = defaults.get(name) if isinstance(defaults, dict) else None
            yield from _non_default(item, default, f"{key}.{name}".lstrip("."))
    elif value != defaults and value not in (None, [], ()):
        yield visible(f"{key} = {verbatim(value).decode()}")


def _settings(lock: Lock | None) -> list[str]:
    if lock is None:
        return ["The last lock cannot be verified, so everything is shown as new."]
    claim = msgspec.to_builtins(lock.claim) | {"servers": {}}
    lines = list(_non_default(claim, msgspec.to_builtins(Claim())))
    lines += _non_default(
        {key: _launch(each) for key, each in lock.services.items()}, {}, "services"
    )
    return lines + (visible_lines(lock.rules, "rule | ").split("\n") if lock.rules else [])


def _launch(launch: Launch) -> dict[str, Any]:
    shown: dict[str, Any] = msgspec.to_builtins(launch)
    if launch.remote and launch.remote.anchors:
        shown["remote"]["anchors"] = subjects_of(launch.remote.anchors)
    return shown


def _server_lines(instance: Instance, lock: Lock, server: LockedServer) -> list[str]:
    launch, declared = _launch(server.launch), lock.claim.servers[server.launch.name]
    launch |= {"name": None, "account": server.launch.account and server.launch.account.name}
    launch |= {"require_read_back": declared.require_read_back, "features": server.features}
    if not server.launch.command:
        launch["network"] = None
    elif instance.same_account:  # nothing confines it, so no limit is shown as if it held
        for key in ("network", "hosts", "share", "code"):
            launch[f"{key} (not enforced)"] = launch.pop(key)
    launch["calls_per_minute"] = declared.calls_per_minute
    identity = f"{server.identity.name} {server.identity.version}"
    lines = [visible(f"It calls itself {identity}, and speaks {server.era} MCP.")]
    lines += _non_default(launch, {"sampling": False, "require_read_back": False})
    if server.instructions:
        lines.append("Its instructions to the model:")
        lines += visible_lines(server.instructions, "| ").split("\n")
    return lines


def _by_name(server: LockedServer | None) -> dict[str, Mapped]:
    return {each.mapping.tool: each for each in server.all_mapped()} if server else {}


def _tool(server: str, old: Mapped | None, new: Mapped) -> list[str]:
    if old == new:
        return []
    title = f"{server} / {visible(new.mapping.tool)}: {'changed' if old else 'new'}"
    return _section(f"{title}, {group_of(new)}", _tool_lines(old) if old else [], _tool_lines(new))


def _tool_lines(mapped: Mapped) -> list[str]:
    """Every member of the definition: a model reads the schema as well as the description."""
    definition = parse(mapped.definition.encode())
    del definition["name"]
    lines = []
    if isinstance(definition.get("description"), str):
        lines += visible_lines(definition.pop("description"), "| ").split("\n")
    for name, value in definition.items():
        lines += _member(name, value, "")
    defaults = msgspec.to_builtins(Tool(output="pass"))
    controls = msgspec.to_builtins(mapped.controls)
    for name, choices in controls["one_of"].items():
        controls["one_of"][name] = numbers.decode(list(choices), False, read_number)
    empty = [(kind, name) for kind, name, limit in mapped.controls.bounds() if limit == ()]
    lines += (visible(f"{kind}.{name} = []") for kind, name in empty)
    return [*lines, *_non_default(controls, defaults)]


def _member(name: str, value: Any, indent: str) -> Iterator[str]:
    line = visible(f"{indent}{verbatim(name).decode()}: {verbatim(value).decode()}")
    if len(line) <= 110 or not isinstance(value, dict) or len(indent) > 16:
        yield line
        return
    yield visible(f"{indent}{verbatim(name).decode()}:")
    for inner, item in value.items():
        yield from _member(inner, item, indent + "  ")
