"""The short form of a review: a summary of what is new, and a diff of what has changed."""

import shlex
import shutil
import sys
import textwrap
from collections.abc import Iterator

import click

from ecl_sidecar.admin.review.scan import scan_server
from ecl_sidecar.admin.review.suggestions import bounded_arguments
from ecl_sidecar.claim.launch import Launch, split_share
from ecl_sidecar.claim.lock import Lock, LockedServer, Mapped
from ecl_sidecar.instance import Instance
from ecl_sidecar.text import brief, visible

_COLOURS = {"allow": "green", "ask once": "cyan", "ask": "yellow", "deny": "red", "look": "yellow"}
_NETWORKS = {"none": "no network", "any": "any network", "public": "the public internet"}


def row(label: str, text: str) -> list[str]:
    """On a terminal it is wrapped under its label, so that no server's text can start a line."""
    width = max(shutil.get_terminal_size().columns, 40) - 13 if sys.stdout.isatty() else sys.maxsize
    first, *rest = textwrap.wrap(visible(text), width, break_on_hyphens=False) or [""]
    styled = click.style(f"{label:9}", fg=_COLOURS.get(label))
    return [f"  {styled} {first}", *(" " * 12 + line for line in rest)]


def server_rows(instance: Instance, lock: Lock, server: LockedServer) -> Iterator[str]:
    launch, declared = server.launch, lock.claim.servers[server.launch.name]
    if launch.package:
        given = (*filter(None, [declared.program]), *declared.command, *declared.args)
        source = f"{launch.package.source} (version {launch.package.version})"
        yield from row("runs", " ".join(filter(None, (source, shlex.join(given)))))
    elif launch.command:
        yield from row("runs", shlex.join(launch.command))
    yield from row("reaches", reach(instance, launch))
    if server.instructions:
        words = len(server.instructions.split())
        yield from row("gives", f"{words} words of instructions to the model")


def reach(instance: Instance, launch: Launch) -> str:
    if launch.remote:
        parts = [launch.remote.url, launch.remote.proxy and f"through {launch.remote.proxy}"]
    elif not launch.command:
        parts = ["the gateway's own records"]
    elif instance.same_account:
        parts = ["all that you can"]
    else:
        shares = [f"{f} ({'read' if ro else 'write'})" for f, ro in map(split_share, launch.share)]
        for folder, ro in map(split_share, launch.projects.within if launch.projects else ()):
            shares.append(f"the client's project in {folder} ({'read' if ro else 'write'})")
        parts = [
            *(shares or ["no folder"]),
            _NETWORKS.get(launch.network) or " ".join(launch.hosts),
        ]
    parts += [f"the secret {name}" for name in launch.secrets]
    parts += ["the client's model"] * launch.sampling
    return ", ".join(part for part in parts if part)


def grant_rows(tools: list[Mapped]) -> Iterator[str]:
    """The tools by the grant that the lock gives them, each with the arguments that are bounded."""
    groups: dict[str, dict[str, list[str]]] = {"allow": {}, "ask once": {}, "ask": {}, "deny": {}}
    for tool in tools:
        bounded = ", ".join(map(brief, bounded_arguments(tool.controls)))
        groups[group_of(tool)].setdefault(bounded, []).append(_name(tool.mapping.tool))
    for label, by_bounds in groups.items():
        for bounded, names in sorted(by_bounds.items()):
            joint = "for each new" if label == "ask once" else "with bounds on"
            yield from row(label, ", ".join(names) + (bounded and f": {joint} {bounded}"))


def group_of(tool: Mapped) -> str:
    controls = tool.controls
    once = controls.grant == "allow" and controls.otherwise == "ask" and bounded_arguments(controls)
    return "ask once" if once else str(controls.grant)


def finding_rows(
    lock: Lock, server: LockedServer, notes: dict[str | None, list[str]]
) -> Iterator[str]:
    """`notes` has a key for each tool that is under review, and None for the instructions."""
    scanned, places = scan_server(lock, server), dict[str, list[str]]()
    for name, own in notes.items():
        for note in (*scanned.get(name, ()), *own):
            places.setdefault(note, []).append("its instructions" if name is None else _name(name))
    for note, names in places.items():
        yield from row("look", f"{', '.join(names)}: {note}")


def _name(name: str) -> str:
    """Quoted unless it is one word, so that it cannot pose as several tools or as a bound."""
    return brief(name) if not set(name) & set(' ,:"') else repr(brief(name))
