"""`log`."""

import contextlib
import json
import sys
import time
from typing import Any

import click
import msgspec

from ecl_sidecar.cli.archive_trouble import archive_trouble
from ecl_sidecar.cli.common import json_option, local_time, on_instance, print_json
from ecl_sidecar.cli.filters import filter_options
from ecl_sidecar.control.client import Stopped, client_if_running, open_client
from ecl_sidecar.control.messages import GetStatus
from ecl_sidecar.evidence.queries import Filter
from ecl_sidecar.evidence.summary import LogRow, Summary
from ecl_sidecar.instance import Instance
from ecl_sidecar.text import brief, visible

_FOLLOW_SECONDS = 0.5
_EVERYTHING = 2**62
_COLOURS = {
    "succeeded": "green",
    "confirmed": "green",
    "challenged": "yellow",
    "unknown": "magenta",
}


@click.command()
@filter_options
@click.option("--last", "-n", type=click.IntRange(0, _EVERYTHING), help="How many. [50; 0 is all]")
@click.option("--follow", "-f", is_flag=True, help="Keep printing. With --json, one object a line.")
@json_option
@on_instance
def log(instance: Instance, last: int | None, follow: bool, as_json: bool, **wanted: Any) -> None:
    """List calls and control changes: ids and outcomes, never arguments or results."""
    if last is None:
        last = 0 if wanted["since"] else 50
    with open_client(instance) as client:
        rows = client.summaries(Filter(**wanted, last=last or _EVERYTHING))
        status, trouble = client.request(GetStatus()), None
        if status.archive_loss or status.met_damage:
            trouble = archive_trouble(instance, status, client.damage())
            click.echo(visible(str(trouble)), err=True)
    if as_json and not follow:
        print_json(rows)
    elif not follow:
        click.echo("\n".join(map(_as_text, rows)) or "Nothing matches.", err=not rows)
    if not follow:
        sys.exit(bool(trouble))
    while True:
        if rows:
            click.echo("\n".join(map(_as_json if as_json else _as_text, rows)))
            wanted["after"] = rows[-1].position
        time.sleep(_FOLLOW_SECONDS)
        rows = []
        # It outlasts a restart of the launcher, and never starts one of its own.
        with client_if_running(instance) as running, contextlib.suppress(Stopped):
            rows = running.summaries(Filter(**wanted, last=_EVERYTHING)) if running else []


def outcome_of(row: Summary) -> str:
    """A write that has a read-back is done only if that matched."""
    return row.read_back or row.outcome


def _as_json(row: LogRow) -> str:
    return json.dumps(msgspec.to_builtins(row))


def _as_text(row: LogRow) -> str:
    outcome = outcome_of(row)
    colour = _COLOURS.get(outcome, "red") if row.kind == "call" else "cyan"
    subject = " / ".join(filter(None, (row.server, row.tool or row.method)))
    if row.tool and (row.method or "").startswith("tasks/"):
        subject += f" ({row.method})"
    why = row.why + (" LOOK: it may have run." if row.needs_a_look else "")
    parts = [local_time(row.at), row.id[:8], click.style(f"{brief(outcome):12}", fg=colour)]
    return "  ".join(
        [*parts, f"{brief(subject):24}", visible(why)] if subject else [*parts, visible(why)]
    )
