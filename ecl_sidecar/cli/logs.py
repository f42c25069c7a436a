"""`logs`."""

import click

from ecl_sidecar.admin.review.workflow import lock_in_force, require_server
from ecl_sidecar.cli.common import json_option, local_time, on_instance, print_json
from ecl_sidecar.cli.completion import complete_server
from ecl_sidecar.control import messages as api
from ecl_sidecar.control.client import client_if_running
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Instance
from ecl_sidecar.text import visible_lines


@click.command()
@click.argument("name", shell_complete=complete_server)
@click.option("-n", "lines", type=click.IntRange(0), default=50, help="So many lines. 0 is all.")
@json_option
@on_instance
def logs(instance: Instance, name: str, lines: int, as_json: bool) -> None:
    """Show what the last few processes of the server NAME wrote to standard error."""
    with client_if_running(instance) as client:
        if client is None:
            raise Problem("The gateway is not running, and it keeps no server's output on disk.")
        found = client.request(api.ReadStderr(name, lines))
    if not found and (lock := lock_in_force(instance)):
        require_server(name, lock.servers)
        if not lock.servers[name].launch.command:
            raise Problem(f"{name} is not a local server, so it has no standard error.")
    if as_json:
        print_json(found)
    elif not found:
        click.echo(f"{name} has written nothing since the gateway started.")
    else:
        for each in found:
            end = f"ended {local_time(each.ended_at)}" if each.ended_at else "running"
            click.secho(f"Started {local_time(each.started_at)}, {end}", bold=True)
            click.echo(quoted(each))


def quoted(stderr: api.Stderr) -> str:
    return visible_lines(stderr.text.replace("\r\n", "\n").expandtabs(), "  | ")
