"""`init`, `serve`, `connect` and `recover`."""

import os
import sys

import click

from ecl_sidecar.cli.common import (
    chosen_home,
    home_option,
    json_option,
    on_instance,
    print_json,
    warn,
)
from ecl_sidecar.instance import Instance
from ecl_sidecar.paths import Layout
from ecl_sidecar.text import visible


@click.command()
@click.option("--agent", metavar="USER", help="The account that runs the agent.")
@click.option("--same-account", is_flag=True, help="Try it without root, and without separation.")
@click.option(
    "--operators", metavar="GROUP", help="Who may approve and read evidence, besides root."
)
@home_option
def init(agent: str | None, same_account: bool, operators: str | None, home: str | None) -> None:
    """Make the gateway's accounts, keys, trust policy and an empty claim."""
    from ecl_sidecar.admin.install.init import create_instance

    if bool(agent) == same_account or (operators and same_account):
        raise click.UsageError("Give either --agent USER or --same-account.")
    if home := chosen_home(home):
        layout = Layout.under(home)
    else:
        layout = Layout.of_system(agent) if agent else Layout.of_trial()
    instance = create_instance(layout, agent, operators)
    click.echo(f"Made a gateway for {instance.agent.name}. Its claim is {instance.claim_file}.")
    if same_account:
        warn("Everything runs as you, so your agent can read its secrets and go round it.")
    click.echo(f"Next: {instance.command('add', 'NAME', '--', 'COMMAND')}")


@click.command()
@click.option(
    "--idle-exit", type=click.FloatRange(min=0.1), metavar="SECONDS", help="Stop when unused."
)
@on_instance
def serve(instance: Instance, idle_exit: float | None) -> None:
    """Run the gateway until it is sent SIGTERM, and then let calls in flight finish."""
    program = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    words = [*instance.layout.options, "serve"]
    words += ["--idle-exit", f"{min(1e9, idle_exit):f}"] if idle_exit else []
    os.execv(sys.executable, [sys.executable, *program, *words])  # root keeps none of this code


@click.command()
@click.argument("name")
@home_option
def connect(name: str, home: str | None) -> None:
    """Speak MCP on standard input and output with the server NAME, through the gateway."""
    from ecl_sidecar.relay import main

    main.connect(name, chosen_home(home))


@click.command()
@click.option("--new-chain", is_flag=True, help="Give up a lost or damaged archive, and go on.")
@json_option
@on_instance
def recover(instance: Instance, new_chain: bool, as_json: bool) -> None:
    """Settle the journals that a crash left. `serve` does the same when it starts."""
    from ecl_sidecar.control.client import exclusive_client, open_client
    from ecl_sidecar.control.messages import GetStatus, StartNewChain
    from ecl_sidecar.errors import Problem

    with (open_client if new_chain else exclusive_client)(instance) as client:
        kept = client.request(StartNewChain()) if new_chain else None
        status = client.request(GetStatus())
    if new_chain and not as_json:
        click.echo("A new chain has begun, and its first entry records the loss.")
        if kept:
            click.echo(f"What was left of the old archive is in {visible(kept)}.")
        click.echo("Timed approvals and held results have ended. Unknown outcomes still wait.")
        if status.halted:
            warn(f"Calls are halted. To lift that: {instance.command('resume')}")
    if status.archive_problem:
        cause = f"Recovery could not write the archive: {status.archive_problem}."
        if status.archive_loss:
            raise Problem(cause, f"`{instance.command('status')}` says what to do.")
        raise Problem(cause, "Make room on the disk, then run it again.")
    settled, damaged = status.recovered, status.damaged
    if as_json:
        print_json({"settled": settled, "damaged": damaged} | ({"kept": kept} if kept else {}))
    else:
        for each in settled:
            click.echo(f"{each.id[:8]}  {each.outcome}")
        for one in damaged:
            warn(f"{one.journal} is damaged, and kept: {one.reason}.")
        click.echo(f"Journals settled: {len(settled)}. Damaged: {len(damaged)}.")
    sys.exit(bool(damaged))
