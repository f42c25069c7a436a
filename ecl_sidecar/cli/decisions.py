"""`serve-decisions` and `desktops`."""

import re
import sys
from pathlib import Path

import click

from ecl_sidecar.admin.review.workflow import changing, lock_in_force
from ecl_sidecar.admin.second_operator import confirm
from ecl_sidecar.claim.parser import suggestion
from ecl_sidecar.cli.common import json_option, on_instance, print_json, print_table
from ecl_sidecar.decision.restrictions import LOCAL
from ecl_sidecar.decision_service.desktops import enrol, read_desktops, write_desktops
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Instance
from ecl_sidecar.keystore import keys
from ecl_sidecar.text import brief
from ecl_sidecar.wire.mcp import SERVER_NAME

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command("serve-decisions")
@click.option("--listen", required=True, metavar="HOST:PORT", help="Such as 10.0.0.5:8443.")
@click.option("--cert", required=True, type=_FILE, help="The TLS certificate chain, in PEM.")
@click.option("--key", type=_FILE, help="Its private key, unless that is in the same file.")
@click.option(
    "--max-connections",
    type=click.IntRange(2, 1_000_000),
    default=2048,
    show_default=True,
    help="More than this wait their turn.",
)
@on_instance
def serve_decisions(
    instance: Instance, listen: str, cert: Path, key: Path | None, max_connections: int
) -> None:
    """Decide for the enrolled desktops, by this gateway's grants and rules, over HTTPS."""
    from ecl_sidecar.decision_service import server

    address = re.fullmatch(r"\[?([\w.:%-]+?)\]?:([0-9]{1,5})", listen)
    if not address or int(address[2]) > 65_535:
        raise click.BadParameter("write it as HOST:PORT.", param_hint="--listen")
    sys.exit(
        server.serve_decisions(instance, address[1], int(address[2]), cert, key, max_connections)
    )


@click.group()
def desktops() -> None:
    """Choose the desktops that `serve-decisions` answers."""


@desktops.command("add")
@click.argument("name")
@click.argument("file", type=_FILE)
@click.option("--new-token", is_flag=True, help="Replace the credential of an enrolled desktop.")
@on_instance
def add(instance: Instance, name: str, file: Path, new_token: bool) -> None:
    """Enrol the desktop whose trust policy is FILE, and print its credential.

    Run it again whenever that policy changes. The credential then stays the same.
    """
    if not re.fullmatch(SERVER_NAME, name) or name == LOCAL:
        hint = f"use up to 64 letters, digits, - and _, other than `{LOCAL}`."
        raise click.BadParameter(hint, param_hint="NAME")
    with changing(instance):
        theirs = keys.load_policy(file)
        change = name, theirs.reference, new_token
        confirm(instance, lock_in_force(instance), "desktops", f"enrol {name}", change)
        token = enrol(instance, name, theirs, new_token)
    if token is None:
        return click.echo(
            f"Took the trust policy of {name}. Its credential is unchanged.", err=True
        )
    click.echo(f"Enrolled {name}. Give this to `secret set _decision TOKEN` there:", err=True)
    return click.echo(token)


@desktops.command("list")
@json_option
@on_instance
def list_(instance: Instance, as_json: bool) -> None:
    """Show this service's principal, and the enrolled desktops."""
    principal = keys.DECISION.principal(instance).id
    rows = [
        {"name": name, "principal": each.principal, "trust_policy": each.trust_policy.version}
        for name, each in read_desktops(instance).items()
    ]
    if as_json:
        return print_json({"principal": principal, "desktops": rows})
    click.echo(f"This service's principal is {principal}")
    click.echo(f"Its trust policy is {instance.trust_policy_file}")
    if not rows:
        return click.echo("No desktop is enrolled.")
    return print_table([("NAME", "PRINCIPAL", "TRUST POLICY"), *([*r.values()] for r in rows)])


@desktops.command("remove")
@click.argument("name")
@on_instance
def remove(instance: Instance, name: str) -> None:
    """Stop deciding for a desktop. Its next call is refused."""
    with changing(instance):
        enrolled = read_desktops(instance)
        if enrolled.pop(name, None) is None:
            raise Problem(f"No desktop is named {brief(name)}.", suggestion(name, enrolled))
        write_desktops(instance, enrolled)
    click.echo(f"Removed {name}.")
