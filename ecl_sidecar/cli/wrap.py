"""`wrap` and `unwrap`."""

import contextlib
import os
import re
import sys
from dataclasses import dataclass
from typing import Any, get_args

import click
import msgspec

from ecl_sidecar.admin.review.workflow import Review
from ecl_sidecar.admin.second_operator import confirm
from ecl_sidecar.admin.wrap import clients, configs
from ecl_sidecar.admin.wrap.convert import Overrides
from ecl_sidecar.admin.wrap.entries import ServerEntry
from ecl_sidecar.admin.wrap.migration import Migration
from ecl_sidecar.admin.wrap.scrub import Scrubber
from ecl_sidecar.admin.wrap.undo import WrappedEntry
from ecl_sidecar.admin.wrap.unwrap import Rollback
from ecl_sidecar.admin.wrap.user import AgentUser
from ecl_sidecar.claim.model import Grant
from ecl_sidecar.claim.parser import suggestion
from ecl_sidecar.cli.common import on_instance, warn, yes_option
from ecl_sidecar.cli.servers import network_settings, share_setting
from ecl_sidecar.cli.signing import conclude, full_option, suggest_option
from ecl_sidecar.cli.wrap_output import print_copies, print_failures, print_plan, print_wrapped
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Instance
from ecl_sidecar.text import brief, visible

_files_argument = click.argument("files", nargs=-1, metavar="[FILE…]")
_only_option = click.option("--only", multiple=True, metavar="NAME", help="Just this server.")
_dry_run_option = click.option("--dry-run", "-n", is_flag=True, help="Only show the change.")


@dataclass(frozen=True)
class _Options:
    """The options of `wrap` that choose entries and override their settings."""

    only: tuple[str, ...]
    skip: tuple[str, ...]
    share: tuple[str, ...]
    projects: tuple[str, ...]
    broker_files: bool
    network: tuple[str, ...]
    grant: tuple[str, ...]
    plain: tuple[str, ...]
    values: tuple[str, ...]
    plain_http_for_testing: bool

    def check(self, scan: configs.ConfigScan) -> None:
        names = {entry.name for entry in scan.entries}
        scoped = self.share + self.projects + self.network + self.grant + self.plain
        scopes = (_scoped(text)[0] for text in scoped)
        for name in (*self.only, *self.skip, *filter(None, scopes)):
            if name not in names and not scan.errors:
                raise Problem(f"No config has a server {brief(name)}.", suggestion(name, names))
        if not all("=" in text for text in self.values):
            raise click.BadParameter("write it as VAR=VALUE.", param_hint="--set")
        if any(_scoped(text)[1].lower() not in get_args(Grant) for text in self.grant):
            raise click.BadParameter("choose allow, ask or deny.", param_hint="--grant")

    def overrides(self, instance: Instance, name: str) -> Overrides:
        def given(texts: tuple[str, ...], scope: str | None) -> list[str]:
            return [value for each, value in map(_scoped, texts) if each == scope]

        shares, projects, network, grant = (
            given(each, name) or given(each, None)
            for each in (self.share, self.projects, self.network, self.grant)
        )
        folders, within = (
            [share_setting(instance, each) for each in texts if each != "none"]
            for texts in (shares, projects)
        )
        return Overrides(
            share=folders if shares else None,
            projects=within if projects else None,
            has_own_projects=bool(given(self.projects, name)),
            broker_files=self.broker_files,
            grant=msgspec.convert(grant[-1].lower(), Grant) if grant else None,
            plain_http_for_testing=self.plain_http_for_testing,
            plain=frozenset(given(self.plain, name) + given(self.plain, None)),
            values=dict(text.split("=", 1) for text in self.values),
            **(network_settings(network[-1]) if network else {}),
        )


def _scoped(text: str) -> tuple[str | None, str]:
    """Splits `NAME=VALUE`. The name is None if the value is for every server."""
    named = re.fullmatch(r"([^=/][^=]*)=(.*)", text, re.DOTALL)
    return (named[1], named[2]) if named else (None, text)


@click.command()
@_files_argument
@_only_option
@click.option("--skip", multiple=True, metavar="NAME", help="Leave this server as it is.")
@click.option(
    "--client",
    type=click.Choice(list(clients.CLIENTS), case_sensitive=False),
    help="Just this client's configs, or whose each FILE is.",
)
@click.option("--share", multiple=True, metavar="[NAME=]DIR[:ro]|none", help="Its folders.")
@click.option("--projects", multiple=True, metavar="[NAME=]DIR[:ro]|none", help="Where they lie.")
@click.option("--broker-files", is_flag=True, help="Broker the credential files that `env` names.")
@click.option("--network", multiple=True, metavar="[NAME=]none|any|public|HOST,…")
@click.option("--grant", multiple=True, metavar="[NAME=]allow|ask|deny", help="For every tool.")
@click.option("--plain", multiple=True, metavar="[NAME=]VAR", help="This is no secret.")
@click.option("--set", "values", multiple=True, metavar="VAR=VALUE", help="What ${VAR} stands for.")
@click.option("--plain-http-for-testing", is_flag=True, help="Allow http on loopback.")
@click.option("--keep-env-files", is_flag=True, help="Leave the secrets in each `envFile` too.")
@_dry_run_option
@suggest_option
@full_option
@yes_option
@on_instance
def wrap(
    instance: Instance,
    files: tuple[str, ...],
    client: str | None,
    keep_env_files: bool,
    dry_run: bool,
    suggest: bool,
    full: bool,
    yes: bool,
    **options: Any,
) -> None:
    """Move the servers in your agents' configs behind the gateway.

    Without FILE, it takes every client's configs, in the home folder and in the current one.
    An option that starts with NAME= holds for that server alone.
    """
    user = AgentUser(instance.agent)
    with (
        Review.opened(instance) as review,
        contextlib.closing(Migration(review, user)) as migration,
    ):
        chosen = configs.choose_configs(user, files, clients.CLIENTS.get(client or ""))
        scan = configs.scan_configs(user, chosen)
        _plan(review, migration, scan, _Options(**options))
        for plan in migration.plans:
            print_plan(instance, user, migration, plan, keep_env_files)
        env_files = (each.env_file for plan in migration.plans for each in plan.conversions)
        more = [*filter(None, env_files), *migration.undo_log.env_files()]
        more += configs.find_configs(user, configs.known_projects(user))

        def scrubber() -> Scrubber:
            return Scrubber(user, configs.find_configs(user) | chosen, more, migration.secrets())

        unmoved = not keep_env_files and _print_env_lines(migration, scan.entries)
        if copies := scrubber().preview():
            click.echo("\nThe secrets will also be removed from these backups, logs and comments:")
            click.echo("\n".join(f"  {visible(str(path))}" for path in copies))
        failed = print_failures(migration) or bool(scan.errors)
        if not (migration.plans or copies or unmoved):
            found = scan.entries or scan.errors
            click.echo("Nothing to wrap." if found else "No agent's config has a server.")
        elif not dry_run:
            runs = any(plan.is_new for plan in migration.plans)
            _confirm("Run these servers, to review what they offer?" if runs else "Do it?", yes)
            migration.try_servers(lambda name, variable: _ask(name, variable, yes))
            failed |= print_failures(migration)
            if any(plan.is_new for plan in migration.plans):
                conclude(review, yes, suggest, full)
            migration.commit(scrubber())
            failed |= print_failures(migration)
            if not keep_env_files:
                failed |= not _move_env_lines(migration, scan.entries)
            print_wrapped(instance, user, migration.wrapped, migration.data_notes)
        if not dry_run:
            failed |= print_copies(scrubber().remaining())
    sys.exit(1 if failed else 0)


def _plan(
    review: Review, migration: Migration, scan: configs.ConfigScan, options: _Options
) -> None:
    options.check(scan)
    for error in scan.errors:
        click.echo(visible(f"Error: {error}"), err=True)
    for entry in scan.entries:
        if entry.name in options.skip or (options.only and entry.name not in options.only):
            continue
        if (server := entry.definition.connects_to) in review.draft.claim.servers:
            click.echo(f"{entry.title} is already wrapped.")
        elif server is not None:
            warn(f"{entry.title} connects to a server that this gateway does not have.")
        elif entry.disabled and not options.only:
            click.echo(f"{entry.title} is disabled, so only --only wraps it.")
            migration.skip_disabled(entry, options.overrides(review.instance, entry.name))
        else:
            migration.plan(entry, options.overrides(review.instance, entry.name))


def _confirm(question: str, yes: bool) -> None:
    click.echo()
    if not yes:
        if not sys.stdin.isatty():
            raise Problem("Nothing was changed.", "Run it in a terminal, or accept with --yes.")
        click.confirm(question, abort=True)


def _ask(name: str, variable: str, yes: bool) -> str | None:
    if yes or not sys.stdin.isatty():
        return None
    return str(click.prompt(f"Value of {brief(variable)} for {name}", hide_input=True))


def _print_env_lines(migration: Migration, entries: list[ServerEntry]) -> bool:
    """Prints what an earlier run left in an `envFile`, and returns whether it left any."""
    found = migration.env_lines_to_move()
    paths = [path for path in found if not migration.still_reads(entries, path)]
    for path in paths:
        names = ", ".join(dict.fromkeys(each.name for each in found[path]))
        click.echo(visible(f"{names} will be taken out of {path}."))
    return bool(paths)


def _move_env_lines(migration: Migration, entries: list[ServerEntry]) -> bool:
    succeeded = True
    for path, lines in migration.env_lines_to_move().items():
        try:
            if migration.still_reads(entries, path):
                warn(f"{path} is left as it is, since an entry that is not wrapped may read it.")
            else:
                migration.move_env_lines(path, lines)
        except Problem as problem:
            click.echo(visible(f"Error: {problem}"), err=True)
            succeeded = False
    return succeeded


@click.command()
@_files_argument
@_only_option
@click.option("--keep-servers", is_flag=True, help="Leave the servers in the gateway too.")
@_dry_run_option
@yes_option
@on_instance
def unwrap(
    instance: Instance,
    files: tuple[str, ...],
    only: tuple[str, ...],
    keep_servers: bool,
    dry_run: bool,
    yes: bool,
) -> None:
    """Put wrapped entries back as they were, secrets included, and drop their servers."""
    paths = set(map(os.path.abspath, files))
    with Review.opened(instance) as review:
        rollback = Rollback(review, AgentUser(instance.agent))
        chosen = rollback.select(paths, set(only))
        everything = not (paths or only)
        if chosen:
            click.echo("These will run outside the gateway, and the agent will have their secrets:")
            click.echo("\n".join(f"  {each.title}" for each in chosen))
        elif unused := rollback.unused_servers(everything):  # an earlier run was cut short
            click.echo(f"No entry uses these, which `wrap` added: {', '.join(unused)}.")
        else:
            click.echo("Nothing to unwrap.")
            return
        if dry_run:
            return
        _confirm("Undo the wrapping?", yes)
        if titles := [each.title for each in chosen]:
            confirm(instance, review.before, "wrap", f"unwrap {', '.join(titles)}", titles)
        restored = [_restore(rollback, each) for each in reversed(chosen)]
        rollback.restore_scrubbed()
        unused = rollback.unused_servers(everything)
        if keep_servers:
            rollback.keep_servers(unused)
        elif unused:
            rollback.remove_servers(unused)
            click.echo(f"Removed from the gateway: {', '.join(unused)}.")
    sys.exit(0 if all(restored) else 1)


def _restore(rollback: Rollback, entry: WrappedEntry) -> bool:
    try:
        for note in rollback.return_data(entry):
            click.echo(visible(note))
        if rollback.restore(entry):
            click.echo(f"Restored {entry.title}.")
        else:
            warn(f"{entry.title} is gone or changed. `remove {entry.server}` drops its server.")
    except Problem as problem:
        click.echo(f"Not restored: {entry.title}\n  {visible(str(problem))}", err=True)
        return False
    return True
