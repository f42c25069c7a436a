"""The options that choose entries of the archive, and times as people type them."""

import time
from collections.abc import Callable
from datetime import UTC, datetime

import click

from ecl_sidecar.cli.common import seconds_in
from ecl_sidecar.ecl.timestamps import SECOND, timestamp


def moment(context: click.Context, option: click.Parameter, text: str | None) -> str | None:
    """An ECL timestamp. A time with no zone is local."""
    if text is None:
        return None
    if (seconds := seconds_in(text)) is not None:
        return timestamp(max(0, time.time_ns() - seconds * SECOND))
    try:
        utc = datetime.fromisoformat(text.strip().upper()).astimezone(UTC)
    except (ValueError, OverflowError):
        raise click.BadParameter(
            "write a time such as 2h, 2027-01-31 or 2027-01-31T14:00."
        ) from None
    return utc.replace(tzinfo=None).isoformat(timespec="microseconds") + "Z"


def _name(text: str) -> str:
    """Raises ValueError, which click reports, for bytes that are not UTF-8."""
    if not 0 < len(text.encode()) <= 512:
        raise ValueError("give a name of 1 to 512 bytes.")
    return text


def filter_options(command: Callable[..., None]) -> Callable[..., None]:
    options = [
        click.option("--server", metavar="NAME", type=_name),
        click.option("--tool", metavar="NAME", type=_name),
        click.option(
            "--outcome",
            metavar="WORD",
            type=lambda text: _name(text).lower(),
            help="succeeded, failed, denied, unknown…",
        ),
        click.option(
            "--since", metavar="TIME", callback=moment, help="Such as 2h or 2027-01-31T14:00."
        ),
        click.option("--until", metavar="TIME", callback=moment),
    ]
    for option in reversed(options):
        command = option(command)
    return command
