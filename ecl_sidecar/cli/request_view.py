"""Fitting a waiting call to a terminal, so that a long argument can hide no other."""

import shutil
import sys
from collections.abc import Iterator

import click

from ecl_sidecar.control.messages import PendingView
from ecl_sidecar.ecl.canonical import Json, parse, verbatim
from ecl_sidecar.text import visible

_INDENT = "    "
_ROWS_BELOW = 6
"""For the heading of an outline, and the prompt."""


def show_request(request: PendingView) -> None:
    """All of its text, which the answer binds, and then an outline if that ran off the screen."""
    if not sys.stdout.isatty():
        return click.echo(request.text)
    columns, height = shutil.get_terminal_size()
    width, room = max(columns - len(_INDENT), 20), max(height - _ROWS_BELOW, 3)
    title, *lines = request.text.split("\n")
    # Left to the terminal, a wrapped argument could start a row and pose as the product's own.
    rows = [row for line in lines for row in _indented(line, width)]
    click.echo("\n".join([title, *rows]))
    if len(rows) > room:
        click.secho(f"That is {len(rows):,} rows: scroll up for them all. In short:", fg="yellow")
        outline = _outline(parse(bytes(request.params)), width, room)
        new = (row for line in lines if line.startswith("  new") for row in _indented(line, width))
        click.echo("\n".join([*(_INDENT + row for row in outline), *new]))
    return None


def _indented(line: str, width: int) -> Iterator[str]:
    """Only the first row of a fact starts further left than the arguments."""
    indent = _INDENT if line.startswith(_INDENT) else ""
    for row in _wrapped(line.removeprefix(indent), width):
        yield indent + row
        indent = _INDENT


def _wrapped(line: str, width: int) -> Iterator[str]:
    start = 0
    while start < len(line):
        row = line[start : start + width]
        row = row if row.isascii() else row[: width // 2]  # a character may be two columns wide
        start += len(row)
        yield row


def _outline(params: Json, width: int, room: int) -> Iterator[str]:
    """A row for each argument."""
    arguments = params.get("arguments")
    members = list(arguments.items()) if isinstance(arguments, dict) else []
    members += (each for each in params.items() if each[0] not in ("name", "arguments"))
    for name, value in members[:room]:
        whole = f"{verbatim(name).decode()}: {verbatim(value).decode()}"
        row = next(_wrapped(shown := visible(whole[: width + 1]), width))
        if row != shown:
            size = f"… {len(whole):,} characters"
            row = next(_wrapped(shown, max(width - len(size), 2))) + size
        yield row
    if len(members) > room:
        yield f"… and {len(members) - room:,} more arguments"
