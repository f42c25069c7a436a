"""`pending`, `approve`, `reject`, `watch`, `remembered` and `forget`."""

import contextlib
import os
import select
import sys
import termios
import time
import tty
from collections.abc import Iterator
from typing import Literal

import click

from ecl_sidecar.cli.common import (
    json_option,
    local_time,
    on_instance,
    print_json,
    print_table,
    seconds_in,
    warn,
)
from ecl_sidecar.cli.completion import complete_server
from ecl_sidecar.cli.request_view import show_request
from ecl_sidecar.control import messages as api
from ecl_sidecar.control.client import Client, Stopped, client_if_running, open_client
from ecl_sidecar.decision.destinations import spelt_out
from ecl_sidecar.decision.verdict import GRANT_ASKS
from ecl_sidecar.ecl.models.common import Digest
from ecl_sidecar.errors import Problem
from ecl_sidecar.evidence.queries import only_match
from ecl_sidecar.instance import Instance
from ecl_sidecar.text import visible

_LOOK_SECONDS = 0.25
_READING_SECONDS = 0.5
"""A key pressed sooner than this after a request appears was meant for something else."""
_TOOL_SECONDS, _REMEMBER_SECONDS = 900, 90 * 86_400
_KEYS = "[a]pprove, [r]eject, {}[s]kip, [q]uit"
_TOOL_KEY = "approve this [t]ool for 15 minutes, "
_REMEMBER_KEY = "approve and re[m]ember, "


@click.command()
@json_option
@on_instance
def pending(instance: Instance, as_json: bool) -> None:
    """List the calls that wait for approval, with their arguments."""
    with open_client(instance) as client:
        waiting = client.request(api.ShowPending([]))
    if as_json:
        print_json(waiting)
    elif not waiting:
        click.echo("No call is waiting.")
    else:
        for request in waiting:
            show_request(request)


def _answer(
    client: Client, request: api.PendingView, operation: Literal["approve", "reject"]
) -> None:
    shown = Digest.of(request.text.encode()).value
    client.request(api.AnswerPending(request.id, operation, shown, request.shown_at))
    click.echo("Approved." if operation == "approve" else "Rejected.")


def _remember(client: Client, request: api.PendingView, seconds: int) -> None:
    shown = Digest.of(request.text.encode()).value
    kept = client.request(api.ApproveAndRemember(request.id, shown, request.shown_at, seconds))
    click.echo("Approved.")
    for each in kept:
        about = f"{each.id[:8]}, `{each.argument}`: {spelt_out(each.value)}"
        click.echo(visible(f"Remembered until {local_time(each.until)} as {about}"))


def _approve_for(client: Client, request: api.ApproveFor | api.ApproveServerFor) -> None:
    until = client.request(request)
    tool = f" / {request.tool}" if isinstance(request, api.ApproveFor) else ""
    ending = f"is approved until {local_time(until)}" if request.seconds else "needs approval again"
    click.echo(visible(f"{request.server}{tool} {ending}."))


def _show_one(client: Client, prefix: str) -> api.PendingView:
    fix = "`ecl-sidecar pending` lists those that still wait."
    identifier = only_match(client.request(api.ListPendingIds()), prefix, "waiting call", fix)
    if not (found := client.request(api.ShowPending([identifier]))):
        raise Problem("That call no longer waits.", fix)
    show_request(found[0])
    return found[0]


@click.command()
@click.argument("identifier", metavar="[ID]", required=False)
@click.option("--remember", is_flag=True, help="Ask no more about the values that made it ask.")
@click.option("--tool", nargs=2, metavar="SERVER TOOL", help="With --for, in place of an ID.")
@click.option(
    "--server",
    metavar="NAME",
    shell_complete=complete_server,
    help="With --for: every tool of a server.",
)
@click.option(
    "--for",
    "time_",
    metavar="TIME",
    help="Approve the tool for 30m, 2h…; 0s ends that. With --remember: how long (90d).",
)
@on_instance
def approve(
    instance: Instance,
    identifier: str | None,
    remember: bool,
    tool: tuple[str, str] | None,
    server: str | None,
    time_: str | None,
) -> None:
    """Let the waiting call ID through, once."""
    seconds = seconds_in(time_ or "")
    if time_ is not None and seconds is None:
        raise click.BadParameter("write a time such as 90s, 30m, 2h or 1d.", param_hint="--for")
    if sum(map(bool, (identifier, tool, server))) != 1 or not (identifier or time_):
        raise click.UsageError(
            "Give an ID, or --tool SERVER TOOL or --server NAME with --for TIME."
        )
    if remember and not identifier:
        raise click.UsageError("--remember goes with an ID.")
    with open_client(instance) as client:
        if identifier:
            request = _show_one(client, identifier.lower())
            if remember:
                return _remember(client, request, _REMEMBER_SECONDS if seconds is None else seconds)
            _answer(client, request, "approve")
            tool = request.server, request.tool
        if seconds is not None:
            _approve_for(
                client,
                api.ApproveFor(*tool, seconds)
                if tool
                else api.ApproveServerFor(server or "", seconds),
            )
    return None


@click.command()
@json_option
@on_instance
def remembered(instance: Instance, as_json: bool) -> None:
    """List the remembered answers that are in force."""
    with open_client(instance) as client:
        answers = client.request(api.ListRemembered())
    if as_json:
        print_json(answers)
    elif not answers:
        click.echo("No answer is remembered.")
    else:
        rows = [
            (a.id[:8], a.server, a.tool, a.argument, local_time(a.until), a.by, spelt_out(a.value))
            for a in answers
        ]
        print_table([("ID", "SERVER", "TOOL", "ARGUMENT", "UNTIL", "BY", "VALUE"), *rows])


@click.command()
@click.argument("identifiers", metavar="[ID]...", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Forget every one.")
@on_instance
def forget(instance: Instance, identifiers: tuple[str, ...], everything: bool) -> None:
    """Forget remembered answers, so that their values ask again."""
    if bool(identifiers) == everything:
        raise click.UsageError("Give IDs from `remembered`, or --all.")
    with open_client(instance) as client:
        count = client.request(api.ForgetAnswers([each.lower() for each in identifiers] or None))
    click.echo(f"Answers forgotten: {count}.")


@click.command()
@click.argument("identifier", metavar="ID")
@on_instance
def reject(instance: Instance, identifier: str) -> None:
    """Refuse the waiting call ID."""
    with open_client(instance) as client:
        _answer(client, _show_one(client, identifier.lower()), "reject")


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
            waiting = _poll(instance, api.ListPendingIds())
            if running != (running := waiting is not None):
                warn(f"The gateway is {'running' if running else 'not running. Waiting for it'}.")
            seen = [each for each in waiting or () if each in seen]
            if new := [each for each in waiting or () if each not in seen][:1]:
                for request in _poll(instance, api.ShowPending(new)) or ():
                    seen += new
                    _prompt(instance, request)
            else:
                _key(_LOOK_SECONDS)


def _poll(instance: Instance, request: api.OperatorRequest[api.Reply]) -> api.Reply | None:
    """None while no gateway runs, so that `watch` outlasts a restart."""
    with contextlib.suppress(Stopped), client_if_running(instance) as client:
        return client.request(request) if client else None
    return None


def _prompt(instance: Instance, request: api.PendingView) -> None:
    click.echo("\a")
    show_request(request)
    termios.tcdrain(0)
    time.sleep(_READING_SECONDS)
    termios.tcflush(0, termios.TCIFLUSH)
    # A timed approval answers no rule, and is too wide an answer to one new value.
    offers_tool = request.grant == "ask" and request.why == GRANT_ASKS
    # Long arguments can push the first line off the screen, so this one repeats it.
    about = visible(f"{request.id[:8]}  {request.server}: {request.tool}")
    more = _REMEMBER_KEY * request.can_remember + _TOOL_KEY * offers_tool
    click.secho(f"{about}\n{_KEYS.format(more)}", bold=True)
    while (key := _key(_LOOK_SECONDS)) != "s":
        if (
            key in ("a", "r")
            or (key == "t" and offers_tool)
            or (key == "m" and request.can_remember)
        ):
            try:
                with open_client(instance) as client:
                    if key == "m":
                        return _remember(client, request, _REMEMBER_SECONDS)
                    _answer(client, request, "reject" if key == "r" else "approve")
                    if key == "t":
                        _approve_for(
                            client, api.ApproveFor(request.server, request.tool, _TOOL_SECONDS)
                        )
            except Problem as problem:
                warn(str(problem))
            return None
        if request.id not in (_poll(instance, api.ListPendingIds()) or ()):
            return click.echo("It no longer waits.")
    return click.echo(f"Skipped. `approve {request.id[:8]}` can still let it through.")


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
