"""A line on standard error that shows how far a long job has come."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

import click


@contextlib.contextmanager
def progress(doing: str, total: int) -> Iterator[Callable[[], None]]:
    """A short job shows nothing. A terminal gets one line that changes, a log one every 10 s."""
    live = sys.stderr.isatty()
    pause, done, shown = 0.25 if live else 10, 0, False
    due = time.monotonic() + (1 if live else 3)

    def advance() -> None:
        nonlocal done, due, shown
        done += 1
        if (now := time.monotonic()) >= due:
            due, shown = now + pause, True
            text = f"{doing}: {done:,} of {max(done, total):,}"
            click.echo(f"\r{text}" if live else text, err=True, nl=not live)

    try:
        yield advance
    finally:
        if shown and live:
            click.echo("\r\x1b[K", err=True, nl=False)
