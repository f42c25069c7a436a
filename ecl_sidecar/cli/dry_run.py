"""The command `dry-run`."""

import anyio
import click

from ecl_sidecar.admin.review.dry_run import both_locks, replay
from ecl_sidecar.cli.common import json_option, local_time, on_instance, print_json, print_table
from ecl_sidecar.control.client import open_client
from ecl_sidecar.evidence.queries import Filter
from ecl_sidecar.instance import Instance


@click.command("dry-run")
@click.option("--server", metavar="NAME")
@click.option("--tool", metavar="NAME")
@click.option("--last", "-n", type=click.IntRange(0, 2**62), default=1000, help="[1000; 0 is all]")
@json_option
@on_instance
def dry_run(
    instance: Instance, server: str | None, tool: str | None, last: int, as_json: bool
) -> None:
    """Replay recorded calls against the edited claim and rules, and list what would change.

    Nothing is signed, and no server runs.
    """
    before, draft = both_locks(instance)
    wanted = Filter(kind="call", server=server, tool=tool, last=last or 2**62)
    with open_client(instance) as client:
        found = anyio.run(replay, client, before, draft, wanted)
    if as_json:
        return print_json(found)
    rows = [
        (e.id[:8], local_time(e.at), e.server or "", e.tool, e.now, e.draft, e.why)
        for e in found.changes
    ]
    if rows:
        print_table([("ID", "TIME", "SERVER", "TOOL", "NOW", "DRAFT", "BECAUSE"), *rows])
    skipped = f" Not replayed: {found.skipped}." if found.skipped else ""
    return click.echo(f"Of {found.replayed} recorded calls, {len(rows)} would change.{skipped}")
