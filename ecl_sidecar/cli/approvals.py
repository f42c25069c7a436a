"""`pending`, `approve`, `reject` and `watch`."""

import contextlib
import os
import select
import sys
import termios
import time
import tty
from collections.abc import Iterator
from typing import Any

import click

from ecl_sidecar.cli.common import (
    json_option,
    local_time,
    on_instance,
    print_json,
    seconds_in,
    warn,
)
from ecl_sidecar.cli.request_view import show_request
from ecl_sidecar.control.client import Line, Stopped, line_if_running, line_to
from ecl_sidecar.decision.verdict import GRANT_ASKS
from ecl_sidecar.ecl.canonical import Json, digest
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Instance
from ecl_sidecar.text import brief, visible

_LOOK_SECONDS = 0.25
_READING_SECONDS = 0.5
"""A key pressed sooner than this after a request appears was meant for something else."""
_STANDING_SECONDS = 900
_KEYS = "[a]pprove, [r]eject, {}[s]kip, [q]uit"
_TOOL_KEY = "approve this [t]ool for 15 minutes, "


@click.command()
@json_option
@on_instance
def pending(instance: Instance, as_json: bool) -> None:
    """List the calls that wait for approval, with their arguments."""
    with line_to(instance) as line:
        waiting = line.ask("pending", [])
    if as_json:
        print_json(waiting)
    elif not waiting:
        click.echo("No call is waiting.")
    else:
        for request in waiting:
            show_request(request)


def _answer(line: Line, request: Json, operation: str) -> None:
    shown = digest(request["text"].encode())["value"]
    line.ask("answer", request["id"], operation, shown, request["shown_at"])
    click.echo("Approved." if operation == "approve" else "Rejected.")


def _stand(line: Line, server: str, tool: str, seconds: int) -> None:
    until = line.ask("stand", server, tool, seconds)
    ending = f"is approved until {local_time(until)}" if seconds else "needs approval again"
    click.echo(visible(f"{server} / {tool} {ending}."))


def _show_one(line: Line, prefix: str) -> Json:
    named = [each for each in line.ask("waiting") if prefix and each.startswith(prefix)]
    found: list[Json] = line.ask("pending", named) if len(named) == 1 else []
    if not found:
        raise Problem(
            f"{'More than one' if named[1:] else 'No'} waiting call has the id {brief(prefix)}.",
            "`ecl-sidecar pending` lists those that still wait.",
        )
    show_request(found[0])
    return found[0]


@click.command()
@click.argument("identifier", metavar="[ID]", required=False)
@click.option("--tool", nargs=2, metavar="SERVER TOOL", help="With --for, in place of an ID.")
@click.option("--for", "time_", metavar="TIME", help="Approve the tool for 30m, 2h…; 0s ends that.")
@on_instance
def approve(
    instance: Instance, identifier: str | None, tool: tuple[str, str] | None, time_: str | None
) -> None:
    """Let the waiting call ID through, once."""
    seconds = seconds_in(time_ or "")
    if time_ and seconds is None:
        raise click.BadParameter("write a time such as 90s, 30m, 2h or 1d.", param_hint="--for")
    if bool(identifier) == bool(tool) or (tool and not time_):
        raise click.UsageError("Give an ID, or --tool SERVER TOOL with --for TIME.")
    with line_to(instance) as line:
        if identifier:
            request = _show_one(line, identifier.lower())
            _answer(line, request, "approve")
            tool = request["server"], request["tool"]
        if tool and seconds is not None:
            _stand(line, *tool, seconds)


@click.command()
@click.argument("identifier", metavar="ID")
@on_instance
def reject(instance: Instance, identifier: str) -> None:
    """Refuse the waiting call ID."""
    with line_to(instance) as line:
        _answer(line, _show_one(line, identifier.lower()), "reject")


@click.command()
@on_instance
def watch(instance: Instance) -> None:
    """Show each call that needs approval as it arrives, and take one key for it."""
    if not sys.stdin.isatty():
        raise Problem("`watch` needs a terminal.", "Scripts use `pending`, `approve` and `reject`.")
    click.echo("Waiting for calls that need approval. Press q to quit.")
    seen: list[str] = []
    running = True
    with _single_keys(), contextlib.suppress(KeyboardInterrupt):
        while True:
            waiting = _ask(instance, "waiting")
            if running != (running := waiting is not None):
                warn(f"The gateway is {'running' if running else 'not running. Waiting for it'}.")
            seen = [each for each in waiting or () if each in seen]
            if new := [each for each in waiting or () if each not in seen][:1]:
                for request in _ask(instance, "pending", new) or ():
                    seen += new
                    _put(instance, request)
            else:
                _key(_LOOK_SECONDS)


def _ask(instance: Instance, request: str, *arguments: object) -> list[Any] | None:
    """None while no gateway runs, so that `watch` outlasts a restart."""
    with contextlib.suppress(Stopped), line_if_running(instance) as line:
        return line.ask(request, *arguments) if line else None
    return None


def _put(instance: Instance, request: Json) -> None:
    click.echo("\a")
    show_request(request)
    termios.tcdrain(0)
    time.sleep(_READING_SECONDS)
    termios.tcflush(0, termios.TCIFLUSH)
    # An approval for a time stands in only for the gateway's own grant.
    can_stand = request["grant"] == "ask" and request["why"] == GRANT_ASKS
    # Long arguments can push the first line off the screen, so this one repeats it.
    about = visible(f"{request['id'][:8]}  {request['server']}: {request['tool']}")
    click.secho(f"{about}\n{_KEYS.format(_TOOL_KEY if can_stand else '')}", bold=True)
    while (key := _key(_LOOK_SECONDS)) != "s":
        if key in ("a", "r") or (key == "t" and can_stand):
            try:
                with line_to(instance) as line:
                    _answer(line, request, "reject" if key == "r" else "approve")
                    if key == "t":
                        _stand(line, request["server"], request["tool"], _STANDING_SECONDS)
            except Problem as problem:
                warn(str(problem))
            return None
        if request["id"] not in (_ask(instance, "waiting") or ()):
            return click.echo("It no longer waits.")
    return click.echo(f"Skipped. `approve {request['id'][:8]}` can still let it through.")


def _key(seconds: float) -> str:
    if not select.select([0], [], [], seconds)[0]:
        return ""
    key = os.read(0, 64).decode(errors="replace")  # an arrow key is several bytes, and matches none
    if key.lower() in ("q", "", "\x04"):
        raise KeyboardInterrupt
    return key.lower()


@contextlib.contextmanager
def _single_keys() -> Iterator[None]:
    before = termios.tcgetattr(0)
    tty.setcbreak(0)
    try:
        yield
    finally:
        termios.tcsetattr(0, termios.TCSAFLUSH, before)
