"""`log`."""

import json
import time
from datetime import datetime
from typing import Any

import click

from ecl_sidecar.claim.instance import Instance
from ecl_sidecar.cli.common import json_option, local_time, on_instance, print_json, seconds_in
from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.times import SECOND, timestamp
from ecl_sidecar.host.operating import line_to
from ecl_sidecar.text import brief, visible

_FOLLOW_SECONDS = 0.5
_EVERYTHING = 2**62
_COLOURS = {
    "succeeded": "green",
    "confirmed": "green",
    "challenged": "yellow",
    "unknown": "magenta",
}


def _moment(context: click.Context, option: click.Parameter, text: str | None) -> str | None:
    if text is None:
        return None
    if (seconds := seconds_in(text)) is not None:
        return timestamp(max(0, time.time_ns() - seconds * SECOND))
    try:
        return timestamp(int(datetime.fromisoformat(text.upper()).timestamp() * 1e6) * 1000)
    except (ValueError, OverflowError):
        raise click.BadParameter(
            "write a time such as 2h, 2027-01-31 or 2027-01-31T14:00."
        ) from None


@click.command()
@click.option("--server", metavar="NAME")
@click.option("--tool", metavar="NAME")
@click.option(
    "--outcome", metavar="WORD", type=str.lower, help="succeeded, failed, denied, unknown…"
)
@click.option("--since", metavar="TIME", callback=_moment, help="Such as 2h or 2027-01-31T14:00.")
@click.option("--until", metavar="TIME", callback=_moment)
@click.option("--last", "-n", type=click.IntRange(0, _EVERYTHING), help="How many. [50; 0 is all]")
@click.option("--follow", "-f", is_flag=True, help="Keep printing. With --json, one object a line.")
@json_option
@on_instance
def log(instance: Instance, last: int | None, follow: bool, as_json: bool, **wanted: Any) -> None:
    """List calls and control changes: ids and outcomes, never arguments or results."""
    if last is None:
        last = 0 if wanted["since"] else 50
    wanted["last"] = last or _EVERYTHING
    while True:
        with line_to(instance) as line:
            rows = line.ask("log", wanted)
        if as_json and not follow:
            return print_json(rows)
        if rows:
            click.echo("\n".join(map(json.dumps if as_json else line_of, rows)))
            wanted["after"] = rows[-1]["position"]
        if not follow:
            return None
        wanted["last"] = _EVERYTHING
        time.sleep(_FOLLOW_SECONDS)


def outcome_of(row: Json) -> str:
    """A write that has a read-back is done only if that matched."""
    return str(row.get("read_back", row["outcome"]))


def line_of(row: Json) -> str:
    outcome = outcome_of(row)
    colour = _COLOURS.get(outcome, "red") if row["kind"] == "call" else "cyan"
    subject = " / ".join(filter(None, (row.get("server"), row.get("tool") or row.get("method"))))
    why = row["why"] + (" LOOK: it may have run." if row.get("needs_a_look") else "")
    parts = [local_time(row["at"]), row["id"][:8], click.style(f"{outcome:12}", fg=colour)]
    return "  ".join(
        [*parts, f"{brief(subject):24}", visible(why)] if subject else [*parts, visible(why)]
    )
