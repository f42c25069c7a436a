"""The commands `grant`, `share` and `network`, which each change one thing and sign it."""

import contextlib
from collections.abc import Iterator
from typing import get_args

import click
import msgspec

from ecl_sidecar.admin.review.amendments import Amendment
from ecl_sidecar.admin.review.git_notes import git_notes
from ecl_sidecar.admin.review.launch_plan import launch_cautions
from ecl_sidecar.admin.review.scan import unasked_leak
from ecl_sidecar.admin.review.workflow import Review
from ecl_sidecar.claim.launch import split_share
from ecl_sidecar.claim.model import Grant
from ecl_sidecar.claim.parser import suggestion
from ecl_sidecar.cli.common import on_instance, warn
from ecl_sidecar.cli.completion import complete_grant, complete_network, complete_server
from ecl_sidecar.cli.review_summary import grant_rows, reach, row
from ecl_sidecar.cli.servers import network_settings, share_setting
from ecl_sidecar.cli.signing import warn_if_unrecorded
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Instance

_name_argument = click.argument("name", shell_complete=complete_server)


@click.command()
@_name_argument
@click.argument("words", nargs=-1, metavar="[TOOL] allow|ask|deny", shell_complete=complete_grant)
@click.option("--unbounded", is_flag=True, help="Also take the bounds off TOOL's arguments.")
@on_instance
def grant(instance: Instance, name: str, words: tuple[str, ...], unbounded: bool) -> None:
    """Set the grant of one TOOL of the server NAME, or of the whole server.

    Without TOOL, a tool whose own grant is stricter keeps it.
    """
    if len(words) not in (1, 2) or words[-1].lower() not in get_args(Grant):
        raise click.UsageError("Give a server, perhaps one tool, and then allow, ask or deny.")
    if unbounded and len(words) == 1:
        raise click.UsageError("--unbounded needs a TOOL.")
    chosen = msgspec.convert(words[-1].lower(), Grant)
    with _amending(instance, name) as server:
        if len(words) == 2:
            server.grant_tool(words[0], chosen, unbounded)
        else:
            server.grant_server(chosen)
    own = server.locked.tools | server.locked.methods
    tool = own.get(words[0]) if len(words) == 2 and chosen == "allow" and not unbounded else None
    if tool and tool.controls.bounds():
        click.echo("It keeps its bounds. To allow any arguments, add --unbounded.")


@click.command()
@_name_argument
@click.argument("folder", metavar="DIR[:ro]", type=click.Path(file_okay=False, readable=False))
@click.option("--projects", is_flag=True, help="Only the project in DIR that the client is in.")
@click.option("--remove", is_flag=True, help="Take the folder away.")
@on_instance
def share(instance: Instance, name: str, folder: str, projects: bool, remove: bool) -> None:
    """Let the server NAME use a folder, or with :ro only read it."""
    with _amending(instance, name) as server:
        key = "projects" if projects else "share"
        shares = {split_share(each)[0]: each for each in getattr(server.declared, key)}
        listed = remove and split_share(folder)[0] in shares  # it may no longer exist
        setting = folder if listed else share_setting(instance, folder)
        path, words = split_share(setting)[0], (*server.declared.command, *server.declared.args)
        if not remove:
            if path not in shares and not shares.keys().isdisjoint(words):
                warn(f"Its arguments name its folders, so it may need {path} there too.")
            shares[path] = setting
        elif not shares.pop(path, None):
            raise Problem(f"{name} does not have {path}.", suggestion(path, shares))
        server.set_reach(**{key: list(shares.values())})


@click.command()
@_name_argument
@click.argument("setting", metavar="none|any|public|HOST,…", shell_complete=complete_network)
@on_instance
def network(instance: Instance, name: str, setting: str) -> None:
    """Say what the server NAME may reach. A list of hosts replaces the list that it had."""
    with _amending(instance, name) as server:
        settings = network_settings(setting)
        rates = server.declared.hosts
        hosts = {host: rates.get(host, rate) for host, rate in settings.get("hosts", {}).items()}
        server.set_reach(network=settings["network"], hosts=hosts)


@contextlib.contextmanager
def _amending(instance: Instance, name: str) -> Iterator[Amendment]:
    """Signs the edit made inside it, and shows what then holds."""
    with Review.opened(instance) as review:
        yield (amendment := Amendment(review, name))
        lock = amendment.proposal()
        was, now = amendment.locked, lock.servers[name]
        if changed := review.differs(lock):
            review.accept(lock)
    if click.get_current_context().command is grant:
        lines = list(grant_rows(now.all_mapped()))
    else:
        lines = row("reaches", reach(instance, now.launch))
    click.echo("\n".join([click.style(f"Server {name}", bold=True), *lines]))
    if now.launch != was.launch:
        known = set(() if instance.same_account else launch_cautions(instance, was.launch))
        for note in (*launch_cautions(instance, now.launch), *git_notes(instance, [now.launch])):
            if note not in known:
                warn(note)
    if changed and (leak := unasked_leak(lock)):
        warn(leak)
    warn_if_unrecorded(review)
    click.echo(f"Signed version {lock.version} of the lock." if changed else "That was already so.")
