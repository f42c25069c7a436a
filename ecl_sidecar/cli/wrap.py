"""`wrap` and `unwrap`."""

import contextlib
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, get_args

import click

from ecl_sidecar.admin.review.workflow import Review
from ecl_sidecar.admin.wrap import clients, secret_copies
from ecl_sidecar.admin.wrap.convert import Choices
from ecl_sidecar.admin.wrap.entries import Entry, config_files, entries_of
from ecl_sidecar.admin.wrap.migration import Plan, Wrapping
from ecl_sidecar.admin.wrap.projects import known_configs
from ecl_sidecar.admin.wrap.scrub import Blanking
from ecl_sidecar.admin.wrap.undo import Rewrite
from ecl_sidecar.admin.wrap.unwrap import Unwrapping
from ecl_sidecar.admin.wrap.user import User
from ecl_sidecar.admin.wrap.variables import unknowns
from ecl_sidecar.claim.model import Grant
from ecl_sidecar.claim.parser import suggestion
from ecl_sidecar.cli.common import on_instance, warn, yes_option
from ecl_sidecar.cli.servers import conclude, network_settings, share_setting
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Instance
from ecl_sidecar.text import brief, visible, visible_lines

_files_argument = click.argument("files", nargs=-1, metavar="[FILE…]")
_only_option = click.option("--only", multiple=True, metavar="NAME", help="Just this server.")
_dry_run_option = click.option("--dry-run", "-n", is_flag=True, help="Only show the change.")
_SCOPED = ("share", "network", "grant", "plain")


@click.command()
@_files_argument
@_only_option
@click.option("--skip", multiple=True, metavar="NAME", help="Leave this server as it is.")
@click.option(
    "--client",
    type=click.Choice(list(clients.BY_OPTION), case_sensitive=False),
    help="Just this client's configs, or whose each FILE is.",
)
@click.option("--share", multiple=True, metavar="[NAME=]DIR[:ro]|none", help="Its folders.")
@click.option("--network", multiple=True, metavar="[NAME=]none|any|public|HOST,…")
@click.option("--grant", multiple=True, metavar="[NAME=]allow|ask|deny", help="For every tool.")
@click.option("--plain", multiple=True, metavar="[NAME=]VAR", help="This is no secret.")
@click.option("--set", "values", multiple=True, metavar="VAR=VALUE", help="What ${VAR} stands for.")
@click.option("--plain-http-for-testing", is_flag=True, help="Allow http on loopback.")
@click.option("--keep-env-files", is_flag=True, help="Leave the secrets in each `envFile` too.")
@_dry_run_option
@yes_option
@on_instance
def wrap(instance: Instance, dry_run: bool, yes: bool, **options: Any) -> None:
    """Move the servers in your agents' configs behind the gateway.

    Without FILE, it takes the configs of Claude Desktop, Claude Code, Cursor, VS Code, Codex and
    Gemini CLI, in the home folder and in the current one. An option that starts with NAME= holds
    for that server alone.
    """
    with Review.opened(instance) as review:
        user = User(instance.agent)
        files = _chosen_files(user, options["files"], options["client"])
        entries = entries_of(user, files)
        _check_options(entries, options)
        with contextlib.closing(Wrapping(review, user)) as wrapping:
            for entry in _to_wrap(entries, options["only"], options["skip"], review):
                choices = _choices(instance, entry.name, options)
                if entry.disabled and not options["only"]:
                    click.echo(f"{_title(entry)} is disabled, so only --only wraps it.")
                    wrapping.pass_over(entry, choices)
                else:
                    wrapping.plan(entry, choices)
            for plan in wrapping.plans:
                _preview(instance, wrapping, plan, options["keep_env_files"])
            env_files = (each.env_file for plan in wrapping.plans for each in plan.conversions)
            more = [*filter(None, env_files), *wrapping.ledger.env_files(), *known_configs(user)]
            blanking = Blanking(user, config_files(user) | files, more)
            unmoved = not options["keep_env_files"] and _preview_unmoved(wrapping, entries)
            if copies := blanking.preview(wrapping.secrets()):
                click.echo("\nThe secrets will also be blanked in these records and comments:")
                click.echo("\n".join(f"  {visible(path)}" for path in copies))
            failed = _report_left(wrapping) or any(entry.problem for entry in entries)
            if not (wrapping.plans or copies or unmoved):
                click.echo("Nothing to wrap." if entries else "No agent's config has a server.")
            elif not dry_run:
                runs = any(plan.is_new for plan in wrapping.plans)
                _confirm("Run these servers, to review what they offer?" if runs else "Do it?", yes)
                wrapping.try_servers(lambda name, variable: _ask(name, variable, yes))
                failed |= _report_left(wrapping)
                if any(plan.is_new for plan in wrapping.plans):
                    conclude(review, yes)
                wrapping.commit(blanking)
                failed |= _report_left(wrapping)
                if not options["keep_env_files"]:
                    failed |= not _empty_env_files(wrapping, entries)
                _report_done(instance, user, wrapping)
            if not dry_run:
                failed |= _report_copies(blanking.remaining(wrapping.secrets()))
    sys.exit(1 if failed else 0)


def _chosen_files(
    user: User, named: Iterable[str], chosen: str | None
) -> dict[Path, clients.Client]:
    client = clients.BY_OPTION[chosen] if chosen else None
    usual = config_files(user)
    if not named:
        return {
            path: each for path, each in usual.items() if not client or each.name == client.name
        }
    files = {}
    for path in (Path(os.path.abspath(each)) for each in named):
        if not (dialect := client or usual.get(path) or clients.client_of(path)):
            raise Problem(
                f"The name of {path} does not say whose config it is.",
                "Say so with --client, since each client writes variables in its own way.",
            )
        files[path] = dialect
    return files


def _scoped(text: str) -> tuple[str | None, str]:
    named = re.fullmatch(r"([^=/][^=]*)=(.*)", text, re.DOTALL)
    return (named[1], named[2]) if named else (None, text)


def _check_options(entries: list[Entry], options: dict[str, Any]) -> None:
    names = {entry.name for entry in entries}
    scopes = (_scoped(text)[0] for option in _SCOPED for text in options[option])
    for name in (*options["only"], *options["skip"], *filter(None, scopes)):
        if name not in names and not any(entry.problem for entry in entries):
            raise Problem(f"No config has a server {brief(name)}.", suggestion(name, names))
    if not all("=" in text for text in options["values"]):
        raise click.BadParameter("write it as VAR=VALUE.", param_hint="--set")
    if any(_scoped(text)[1].lower() not in get_args(Grant) for text in options["grant"]):
        raise click.BadParameter("choose allow, ask or deny.", param_hint="--grant")


def _choices(instance: Instance, name: str, options: dict[str, Any]) -> Choices:
    def given(option: str, scope: str | None) -> list[str]:
        return [value for each, value in map(_scoped, options[option]) if each == scope]

    shares, network, grant = (given(each, name) or given(each, None) for each in _SCOPED[:3])
    settings: dict[str, Any] = network_settings(network[-1]) if network else {}
    if shares:
        settings["share"] = [share_setting(instance, each) for each in shares if each != "none"]
    settings["plain_http_for_testing"] = options["plain_http_for_testing"]
    if grant:
        settings["grant"] = grant[-1].lower()
    plain = frozenset(given("plain", name) + given("plain", None))
    return Choices(settings, plain, dict(text.split("=", 1) for text in options["values"]))


def _title(entry: Entry) -> str:
    scope = f", project {brief(entry.key[1], 200)}" if entry.key[0] == "projects" else ""
    return visible(f"{brief(entry.name)} ({entry.client}, {entry.path}{scope})")


def _to_wrap(
    entries: list[Entry], only: list[str], skip: list[str], review: Review
) -> Iterator[Entry]:
    servers = review.draft.claim.servers
    for entry in entries:
        if entry.problem:
            click.echo(visible(f"Error: {entry.problem}"), err=True)
        elif entry.name in skip or (only and entry.name not in only):
            continue
        elif entry.wrapped and entry.connects_to not in servers:
            warn(f"{_title(entry)} connects to a server that this gateway does not have.")
        elif entry.wrapped:
            click.echo(f"{_title(entry)} is already wrapped.")
        else:
            yield entry


def _preview(instance: Instance, wrapping: Wrapping, plan: Plan, keep_env_files: bool) -> None:
    server, rows = plan.server, [("from", _title(each.entry)) for each in plan.conversions]
    if plan.is_new:
        package = f"npm {server.npm}" if server.npm else server.pypi and f"PyPI {server.pypi}"
        rows.append(("installs", f"{package}, locked" if package else ""))
        rows += [("runs", shlex.join(server.command)), ("program", server.program or "")]
        rows += [("args", shlex.join(server.args)), ("url", server.url or "")]
        rows += [("header", f"{name}: {value}") for name, value in server.headers.items()]
        rows += [("env", f"{name}={value}") for name, value in server.env.items()]
        for variable, value in plan.secrets.items():
            source = "moves to the broker"
            if unknowns(value):
                stored = wrapping.is_stored(plan.name, variable)
                source = "is the one already stored" if stored else "will be asked for"
            rows.append(("secret", f"{variable} {source}"))
        rows += [("share", each) for each in server.share] + [("code", e) for e in server.code]
        rows.append(("network", "" if server.url else ", ".join(server.hosts) or server.network))
        rows.append(("grant", server.grant or ""))
        if (home := instance.server_homes / plan.name).exists():
            rows.append(("note", f"It gets the files that an earlier server left in {home}."))
    for each in plan.conversions:
        rows += [("note", note) for note in each.notes if plan.is_new]
        if each.env_lines and not keep_env_files:
            names = ", ".join(line.name for line in each.env_lines)
            rows.append(("note", f"{names} will be taken out of {each.env_file}."))
    click.secho(f"\n{plan.name}" + ("" if plan.is_new else " (already in the gateway)"), bold=True)
    for label, text in dict.fromkeys(rows):
        if text:
            click.echo(f"  {label:8}  {visible(text)}")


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


def _report_left(wrapping: Wrapping) -> bool:
    left, wrapping.left = wrapping.left, []
    for entry, failure in left:
        click.echo(f"\nNot wrapped: {_title(entry)}", err=True)
        click.echo(f"  {visible(f'{failure.cause} {failure.fix}'.strip())}", err=True)
        if failure.detail:
            click.echo(f"  It said:\n{visible_lines(failure.detail, '  | ')}", err=True)
    return bool(left)


def _env_files_of(entries: Iterable[Entry]) -> set[str]:
    """Only their names, since the rest may be written with variables."""
    return {os.path.basename(str(entry.members.get("envFile"))) for entry in entries}


def _preview_unmoved(wrapping: Wrapping, entries: list[Entry]) -> bool:
    """What an earlier run left in an `envFile`."""
    still_read = _env_files_of(entries)
    unmoved = {
        p: lines for p, lines in wrapping.unmoved_lines().items() if p.name not in still_read
    }
    for path, lines in unmoved.items():
        names = ", ".join(dict.fromkeys(each.name for each in lines))
        click.echo(visible(f"{names} will be taken out of {path}."))
    return bool(unmoved)


def _empty_env_files(wrapping: Wrapping, entries: list[Entry]) -> bool:
    done, succeeded = [each.entry for each in wrapping.done], True
    still_read = _env_files_of(entry for entry in entries if entry not in done)
    for path, lines in wrapping.unmoved_lines().items():
        try:
            if path.name in still_read:
                warn(f"{path} is left as it is, since an entry that is not wrapped may read it.")
            else:
                wrapping.empty_env_file(path, lines)
        except Problem as problem:
            click.echo(visible(f"Error: {problem}"), err=True)
            succeeded = False
    return succeeded


def _report_done(instance: Instance, user: User, wrapping: Wrapping) -> None:
    for conversion in wrapping.done:
        click.echo(f"Wrapped {_title(conversion.entry)}.")
    for path in dict.fromkeys(each.entry.path for each in wrapping.done):
        if repository := secret_copies.repository_of(user, path):
            warn(
                f"{path} is in the repository {repository}. It now names this machine's gateway,"
                " and any secret that was committed is still in the history."
            )
    if wrapping.done:
        names = ", ".join(dict.fromkeys(each.entry.client for each in wrapping.done))
        click.echo(visible(f"Restart {names}. To undo this, run `{instance.command('unwrap')}`."))


def _report_copies(found: dict[str, list[str]]) -> bool:
    if found:
        warn("The agent can still read these copies. Delete them, or replace the secrets:")
    for path, labels in found.items():
        warn(f"  {path}: {', '.join(labels)}")
    return bool(found)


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
        unwrapping = Unwrapping(review, User(instance.agent))
        chosen = {
            visible(
                f"{brief(' / '.join(each.key[1::2][:-1] + each.key[-1:]), 200)} ({each.path})"
            ): each
            for each in reversed(unwrapping.ledger.rewrites)
            if (not paths or each.path in paths)
            and (not only or {each.key[-1], each.server} & {*only})
        }
        everything = not (paths or only)
        if chosen:
            click.echo("These will run outside the gateway, and the agent will have their secrets:")
            click.echo("\n".join(f"  {title}" for title in reversed(chosen)))
        elif unused := unwrapping.unused_servers(everything):  # an earlier run was cut short
            click.echo(f"No entry uses these, which `wrap` added: {', '.join(unused)}.")
        else:
            click.echo("Nothing to unwrap.")
            return
        if dry_run:
            return
        _confirm("Undo the wrapping?", yes)
        restored = [_restore(unwrapping, title, each) for title, each in chosen.items()]
        unwrapping.fill_blanks()
        unused = unwrapping.unused_servers(everything)
        if keep_servers:
            unwrapping.keep_servers(unused)
        elif unused:
            unwrapping.remove_servers(unused)
            click.echo(f"Removed from the gateway: {', '.join(unused)}.")
    sys.exit(0 if all(restored) else 1)


def _restore(unwrapping: Unwrapping, title: str, rewrite: Rewrite) -> bool:
    try:
        if unwrapping.restore(rewrite):
            click.echo(f"Restored {title}.")
        else:
            warn(f"{title} is gone or has changed. `remove {rewrite.server}` drops its server.")
    except Problem as problem:
        click.echo(f"Not restored: {title}\n  {visible(str(problem))}", err=True)
        return False
    return True
