"""Shell completion: the `completion` command, and the names that only the lock knows."""

import re
from typing import get_args

import click
from click.shell_completion import get_completion_class

from ecl_sidecar.claim.lock import LockedServer
from ecl_sidecar.claim.model import Grant
from ecl_sidecar.cli.common import chosen_instance
from ecl_sidecar.errors import Problem


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"], case_sensitive=False))
def completion(shell: str) -> None:
    """Print the script that makes SHELL complete commands, options, servers and tools."""
    root, kind = click.get_current_context().find_root().command, get_completion_class(shell)
    assert kind
    script = kind(root, {}, "ecl-sidecar", "_ECL_SIDECAR_COMPLETE").source()
    if shell == "zsh":  # `compdef` exists only after `compinit`. The first line must stay first.
        start = "(( $+functions[compdef] )) || { autoload -Uz compinit && compinit }"
        script = script.replace("\n", f"\n{start}\n", 1)
    click.echo(script)


def complete_server(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    return [name for name in _servers(context) if name.startswith(typed)]


def complete_grant(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    """A tool's name is its server's text, so only one that a shell takes as a word is offered."""
    server = None if context.params["words"] else _servers(context).get(context.params["name"])
    names = [*server.tools, *server.methods] if server else []
    plain = [name for name in names if re.fullmatch(r"\w[\w./-]*", name, re.ASCII)]
    return [word for word in (*plain, *get_args(Grant)) if word.startswith(typed)]


def complete_network(_: click.Context, __: click.Parameter, typed: str) -> list[str]:
    return [word for word in ("none", "public", "any") if word.startswith(typed)]


def _servers(context: click.Context) -> dict[str, LockedServer]:
    """None for an account that may not read the lock."""
    from ecl_sidecar.admin.review.workflow import lock_in_force

    try:
        with context:
            lock = lock_in_force(chosen_instance(context.params.get("home")))
    except (Problem, OSError):
        return {}
    return lock.servers if lock else {}
