"""The commands `secret set`, `secret list` and `secret remove`."""

import os
import re
import sys

import click

from ecl_sidecar.admin.review.workflow import lock_in_force
from ecl_sidecar.cli.common import json_option, on_instance, print_json, print_table, warn
from ecl_sidecar.credentials import maskable_parts, too_weak_to_mask
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Instance
from ecl_sidecar.keystore.secrets import MAX_BYTES, Secrets, as_secret
from ecl_sidecar.wire.mcp import SERVER_NAME


@click.group()
def secret() -> None:
    """Store the credentials that servers get. They are encrypted, and never shown."""


def _check_names(name: str, variable: str) -> None:
    if not re.fullmatch(f"_?{SERVER_NAME}", name):
        raise click.BadParameter("it is not the name of a server.", param_hint="NAME")
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,127}", variable):
        hint = "give only the variable's name. Its value is read from standard input."
        raise click.BadParameter(hint, param_hint="VAR")


def read_secret(prompt: str) -> bytes:
    """From a prompt that hides what is typed, or else from standard input."""
    if sys.stdin.isatty():
        return os.fsencode(click.prompt(prompt, hide_input=True))
    return sys.stdin.buffer.read(MAX_BYTES + 1)


def store_secret(instance: Instance, name: str, variable: str, data: bytes) -> None:
    Secrets(instance).set(name, variable, value := as_secret(data, variable))
    if not maskable_parts(variable, value):
        warn(too_weak_to_mask(variable))


def _needed(instance: Instance) -> set[tuple[str, str]]:
    lock = lock_in_force(instance)
    return {(e.name, name) for e in lock.launches() for name in e.secrets} if lock else set()


def _is_remote(instance: Instance, name: str) -> bool:
    lock = lock_in_force(instance)
    return lock is not None and any(each.remote and each.name == name for each in lock.launches())


@secret.command("set", context_settings={"allow_extra_args": True})
@click.argument("name")
@click.argument("variable", metavar="VAR")
@on_instance
def set_(instance: Instance, name: str, variable: str) -> None:
    """Store the value on standard input as the variable VAR of the server NAME."""
    instance.require_owner("use the secrets")
    _check_names(name, variable)
    if click.get_current_context().args:
        raise click.UsageError(
            "Leave out the value, which is asked for or read from standard input."
            " The one that you typed may now be in your shell's history."
        )
    store_secret(instance, name, variable, read_secret(f"Value of {variable}"))
    if name.startswith("_"):
        click.echo("Stored. The gateway sends it to the service that the claim names.")
    elif (name, variable) in _needed(instance):
        when = "the next time that it starts"
        if _is_remote(instance, name):
            when = "on new connections, and on open ones once it has refused the old value"
        click.echo(f"Stored. {name} gets it {when}.")
    else:
        add = f"add {name} --secret {variable}"
        click.echo(f"Stored. {name} gets it once the claim lists it: `{add}`.")


@secret.command("list")
@json_option
@on_instance
def list_(instance: Instance, as_json: bool) -> None:
    """List the secrets that are stored or needed."""
    instance.require_owner("use the secrets")
    stored, needed = set(Secrets(instance).names()), _needed(instance)
    rows = [
        (*key, "not stored" if key not in stored else "in use" if key in needed else "unused")
        for key in sorted(stored | needed)
    ]
    if as_json:
        print_json([dict(zip(("server", "variable", "state"), row, strict=True)) for row in rows])
    else:
        print_table([("SERVER", "VARIABLE", "STATE"), *rows])


@secret.command("remove")
@click.argument("name")
@click.argument("variable", metavar="VAR")
@on_instance
def remove(instance: Instance, name: str, variable: str) -> None:
    """Delete a stored secret."""
    instance.require_owner("use the secrets")
    _check_names(name, variable)
    if not Secrets(instance).remove(name, variable):
        raise Problem(f"{name} has no stored secret {variable}.", "`secret list` shows them.")
    click.echo(f"Removed {variable} of {name}.")
