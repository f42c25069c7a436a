"""`halt`, `resume`, `acknowledge` and `quarantine`."""

import click

from ecl_sidecar.cli.common import (
    json_option,
    local_time,
    on_instance,
    print_json,
    print_table,
    warn,
)
from ecl_sidecar.control import messages as api
from ecl_sidecar.control.client import halt_calls, open_client
from ecl_sidecar.errors import Problem
from ecl_sidecar.evidence.entries import History
from ecl_sidecar.instance import Instance
from ecl_sidecar.text import json_for_terminal

_identifier = click.argument("identifier", metavar="ID", type=str.lower)


@click.command()
@click.argument("reason", nargs=-1)
@on_instance
def halt(instance: Instance, reason: tuple[str, ...]) -> None:
    """Stop every call that has not yet been written to a server, until `resume`."""
    if cause := halt_calls(instance, " ".join(reason)):
        warn(f"{cause} The halt holds even across a restart, and is entered in the chain later.")
    click.echo(f"Halted. To lift it: {instance.command('resume')}")


@click.command()
@on_instance
def resume(instance: Instance) -> None:
    """Lift a halt."""
    with open_client(instance) as client:
        client.request(api.ResumeCalls())
    click.echo("Resumed.")


@click.command()
@_identifier
@on_instance
def acknowledge(instance: Instance, identifier: str) -> None:
    """Record that you looked into the unknown outcome of ID. That call may then be repeated."""
    with open_client(instance) as client:
        client.request(api.AcknowledgeUnknown(identifier))
    click.echo("Acknowledged.")


@click.group()
def quarantine() -> None:
    """Read and release the results that are kept from the agent."""


@quarantine.command("list")
@json_option
@on_instance
def list_(instance: Instance, as_json: bool) -> None:
    """List the results that are neither released nor dismissed."""
    with open_client(instance) as client:
        held = sorted(client.request(api.GetStatus()).quarantined, key=lambda each: each.at)
    if as_json:
        return print_json(held)
    rows = [
        (each.id[:8], local_time(each.at), each.server, each.tool, str(each.bytes)) for each in held
    ]
    return print_table([("ID", "TIME", "SERVER", "TOOL", "BYTES"), *rows])


@quarantine.command()
@_identifier
@on_instance
def show(instance: Instance, identifier: str) -> None:
    """Print a result, with hidden and control characters made visible."""
    with open_client(instance) as client:
        stored = client.request(api.FindEntry(identifier))
    if (body := stored.body()) is None:
        raise Problem(f"The content of {stored.id} was pruned.", "`log` still has its outcome.")
    if (result := History.of(stored.id, body).note.quarantined) is None:
        raise Problem(f"{stored.id} has no quarantined result.", "`quarantine list` shows those.")
    click.echo(json_for_terminal(result.encode()))


@quarantine.command()
@_identifier
@on_instance
def release(instance: Instance, identifier: str) -> None:
    """Let the agent fetch a result."""
    with open_client(instance) as client:
        released = client.request(api.EndQuarantine(identifier, release=True))
    click.echo(f"Released. The agent can now fetch {released}.")


@quarantine.command()
@_identifier
@on_instance
def dismiss(instance: Instance, identifier: str) -> None:
    """Take a result off the list without releasing it."""
    with open_client(instance) as client:
        client.request(api.EndQuarantine(identifier, release=False))
    click.echo("Dismissed.")
