"""Helpers that commands share: choosing the instance, reading options and printing."""

import functools
import json
import os
import re
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any

import click
import msgspec

from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Instance
from ecl_sidecar.paths import CONFIG_ROOT, Layout, invoking_user, locate
from ecl_sidecar.text import visible

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
yes_option = click.option("--yes", "-y", is_flag=True, help="Accept without being asked.")
home_option = click.option("--home", metavar="DIR", help="The gateway's folder, if it has one.")

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


def chosen_home(home: str | None) -> str | None:
    """`--home` may stand before the command or after it."""
    return home or click.get_current_context().find_root().params["home"]


def chosen_instance(home: str | None) -> Instance:
    """Without options: the caller's own, or else the only one on this machine."""
    home, user = chosen_home(home), click.get_current_context().find_root().params["user"]
    layout = Layout.of_system(user) if user and not home else locate(home, invoking_user())
    if not (home or user or layout.exists()) and os.path.isdir(CONFIG_ROOT):
        users = [name for name in os.listdir(CONFIG_ROOT) if Layout.of_system(name).exists()]
        if len(users) > 1:
            raise Problem(
                f"There are gateways for {', '.join(sorted(users))}.",
                "Choose one with `ecl-sidecar --for USER …`.",
            )
        layout = Layout.of_system(users[0]) if users else layout
    return Instance.open(layout)


def on_instance(command: Callable[..., None]) -> Callable[..., None]:
    """Passes the instance as the command's first argument."""

    @home_option
    @functools.wraps(command)
    def chosen(home: str | None, **options: Any) -> None:
        command(chosen_instance(home), **options)

    return chosen


def seconds_in(text: str) -> int | None:
    match = re.fullmatch(r"([0-9]{1,6}) ?([smhd])", text.strip().lower())
    return int(match[1]) * _UNITS[match[2]] if match else None


def local_time(stamp: str) -> str:
    return datetime.fromisoformat(stamp).astimezone().strftime("%Y-%m-%d %H:%M:%S")


def print_json(value: object) -> None:
    """Escaped, so that it too is safe on a terminal."""
    text = msgspec.json.format(msgspec.json.encode(value), indent=2).decode()
    click.echo(re.sub(r"[^\n -~]", lambda found: json.dumps(found[0])[1:-1], text))


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """The first row is the heading."""
    shown = [[visible(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    for number, row in enumerate(shown):
        click.secho("  ".join(map(str.ljust, row, widths)).rstrip(), bold=number == 0)


def warn(text: str) -> None:
    click.secho(visible(text), fg="yellow")
