"""The commands `add`, `remove` and `review`."""

import contextlib
import json
import os
import re
import sys
from typing import Any, get_args

import click

from ecl_sidecar.admin.access import resolved
from ecl_sidecar.admin.packages.programs import connect_command, locate_program, refuse_downloader
from ecl_sidecar.admin.review.launch_plan import hidden_path_hints
from ecl_sidecar.admin.review.validation import plain_credentials
from ecl_sidecar.admin.review.workflow import Review
from ecl_sidecar.admin.sign_in import sign_in_to
from ecl_sidecar.admin.wrap.undo import UndoLog
from ecl_sidecar.admin.wrap.user import AgentUser
from ecl_sidecar.claim.editor import declare_server
from ecl_sidecar.claim.launch import marks_of, split_share
from ecl_sidecar.claim.model import Grant, Output, Scope
from ecl_sidecar.cli import remote
from ecl_sidecar.cli.common import on_instance, warn, yes_option
from ecl_sidecar.cli.completion import complete_server
from ecl_sidecar.cli.secret import read_secret, store_secret
from ecl_sidecar.cli.signing import conclude, full_option, suggest_option, warn_if_unrecorded
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Instance
from ecl_sidecar.keystore.secrets import Secrets
from ecl_sidecar.text import visible, visible_lines
from ecl_sidecar.wire import mcp


def _choice(kind: Any) -> click.Choice[str]:
    return click.Choice(get_args(kind), case_sensitive=False)


class _TakesCommand(click.Command):
    """A command that ends in a server's own command, and explains a forgotten `--`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        has_separator = "--" in args
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            if has_separator or error.possibilities:
                raise
            hint = "If it is the server's, put -- before the server's command."
            raise click.UsageError(f"{error.message} {hint}", ctx) from None


@click.command(cls=_TakesCommand)
@click.argument("name")
@click.argument("command", nargs=-1, metavar="[-- COMMAND…]")
@click.option("--npm", metavar="PKG", help="Install a locked copy of this npm package.")
@click.option("--pypi", metavar="PKG", help="Install a locked copy of this PyPI package.")
@click.option("--image", metavar="REF", help="Unpack a locked copy of this container image.")
@click.option("--volume", multiple=True, metavar="DIR:PLACE[:ro]", help="A share in the image.")
@click.option("--copy", is_flag=True, help="Run COMMAND from a locked copy of its own files.")
@click.option("--with", "with_packages", multiple=True, metavar="PKG", help="Install this too.")
@click.option("--python", metavar="3.N", help="With --pypi: the version of Python to run it on.")
@click.option("--registry", metavar="URL", help="Install from this registry.")
@click.option("--extra-registry", "extra_registries", multiple=True, metavar="URL")
@click.option("--program", metavar="NAME", help="Which of the package's programs to run.")
@click.option("--url", metavar="URL", help="A remote server, over Streamable HTTP.")
@click.option("--scope", multiple=True, type=_choice(Scope), help="A tool of the built-in server.")
@click.option("--grant", type=_choice(Grant), help="For every tool that has no grant of its own.")
@click.option("--share", multiple=True, metavar="DIR[:ro]", help="A folder that it may use.")
@click.option("--projects", multiple=True, metavar="DIR[:ro]", help="Where its projects lie.")
@click.option("--cwd", metavar="DIR", help="Where it starts. [its project, or its own home]")
@click.option("--code", multiple=True, metavar="DIR", help="More of its own code to read.")
@click.option("--secret", multiple=True, metavar="VAR", help="A secret that it gets.")
@click.option("--secret-file", multiple=True, metavar="VAR=~/PATH", help="A secret that is a file.")
@click.option("--env", multiple=True, metavar="VAR=VALUE", help="A setting that is no secret.")
@click.option("--network", metavar="none|any|public|HOST,…", help="What it may reach. [none]")
@click.option("--output", type=_choice(Output), help="What the agent gets of its results. [pass]")
@click.option("--token", is_flag=True, help="With --url: ask for a bearer token, or read stdin.")
@click.option("--header", multiple=True, metavar="NAME:VALUE", help="With --url. May hold ${VAR}.")
@click.option("--oauth", is_flag=True, help="With --url: sign in now, and refresh from then on.")
@click.option("--oauth-client-id", metavar="ID", help="A client that you registered beforehand.")
@click.option("--oauth-issuer", metavar="URL", help="The only authorization server to use.")
@click.option("--oauth-issuer-alias", metavar="URL", help="Another issuer that it may name.")
@click.option("--oauth-assume-pkce", is_flag=True, help="Go on if its metadata is silent on PKCE.")
@click.option("--oauth-omit-resource", is_flag=True, help="Send it no resource indicator.")
@click.option("--oauth-scope", "oauth_scopes", multiple=True, help="In place of the server's own.")
@click.option("--oauth-port", type=int, metavar="PORT", help="Where the browser comes back to.")
@click.option("--proxy", metavar="URL", help="With --url: an HTTP proxy. Its password is ${VAR}.")
@click.option("--ca-file", metavar="PEM", help="With --url: trust only these certificates.")
@click.option("--plain-http-for-testing", is_flag=True, help="With --url: allow http on loopback.")
@suggest_option
@full_option
@yes_option
@on_instance
def add(
    instance: Instance, name: str, yes: bool, suggest: bool, full: bool, token: bool, **options: Any
) -> None:
    """Declare the server NAME, run it, and review what it offers.

    After --npm, --pypi or --image, the words that follow -- are the server's arguments.
    """
    if not re.fullmatch(mcp.SERVER_NAME, name):
        raise click.BadParameter("use up to 64 letters, digits, - and _.", param_hint="NAME")
    if any("=" in each for each in options["secret"]):
        hint = "give only the variable's name. Its value is asked for, or set with `secret set`."
        raise click.BadParameter(hint, param_hint="--secret")
    settings = _settings(instance, **options)
    remote.add_implied_settings(settings, token)
    with Review.opened(instance) as review:
        if name in review.draft.claim.servers:
            raise Problem(
                f"The claim already has a server {name}.",
                f"Edit {instance.claim_file} and run `review`, or `remove` it first.",
            )
        declare_server(review.draft, name, settings)
        declared = review.draft.claim.servers[name]
        for place in plain_credentials(declared):
            raise Problem(
                f"There seems to be a credential in {place}, where it would be kept in the clear.",
                "Give --secret VAR, and in an argument or a header write '${VAR}' in its place.",
            )
        if token:
            remote.store_token(instance, name)
        for variable in declared.secrets if sys.stdin.isatty() and not yes else ():
            is_stored = (name, variable) in Secrets(instance).names()
            if not (is_stored or variable in declared.secret_files):
                store_secret(instance, name, variable, read_secret(f"Value of {visible(variable)}"))
        if declared.oauth and not sign_in_to(instance, name, declared):
            click.echo("Nothing was added.", err=True)
            sys.exit(1)
        review.examine([name])
        _report_failures(review, "Nothing was added.")
        conclude(review, yes, suggest, full)
    command, *arguments = connect_command(instance, name)
    click.echo("In the agent's config, under mcpServers:")
    click.echo(f"  {json.dumps(name)}: {json.dumps({'command': command, 'args': arguments})}")


def _settings(instance: Instance, **options: Any) -> dict[str, Any]:
    """The server's table in the claim."""
    command, network = list(options.pop("command")), options.pop("network")
    sources = [options[kind] for kind in ("npm", "pypi", "image", "url", "scope") if options[kind]]
    installed = options["npm"] or options["pypi"] or options["image"]
    if len(sources) + bool(command and not installed) != 1:
        raise click.UsageError("Give one of: -- COMMAND, --npm, --pypi, --image, --url or --scope.")
    if command and not installed:
        refuse_downloader(command)
        command[0] = locate_program(command[0])
        # The server starts in its own home, so a script named from here would not be found.
        command[1:2] = [
            os.path.abspath(word) if os.path.isfile(word) else word for word in command[1:2]
        ]
    files = _pairs(options.pop("secret_file"), "=", "--secret-file")
    home = f"{AgentUser(instance.agent).home}/"  # a shell may have expanded the ~
    volumes = {}
    for text in options.pop("volume"):
        place, read_only = split_share(text)
        folder, _, target = place.rpartition(":")
        if not folder:
            raise click.BadParameter("write it as DIR:PLACE.", param_hint="--volume")
        volumes[target] = share_setting(instance, folder)
        options["share"] += (folder + ":ro" * read_only,)
    settings = {
        "volumes": volumes,
        "args" if installed else "command": command,
        "scopes": list(options.pop("scope")),
        "secrets": list(dict.fromkeys([*options.pop("secret"), *files])),
        "secret_files": {n: re.sub(f"^{re.escape(home)}", "~/", e) for n, e in files.items()},
        "projects": [share_setting(instance, each) for each in options.pop("projects")],
        "cwd": (cwd := options.pop("cwd")) and share_setting(instance, cwd),
        "share": [share_setting(instance, each) for each in options.pop("share")],
        "code": [resolved(instance.agent, each) for each in options.pop("code")],
        **network_settings(network or ""),
        "ca_file": (ca_file := options.pop("ca_file")) and os.path.abspath(ca_file),
        "env": _pairs(options.pop("env"), "=", "--env"),
        "headers": _pairs(options.pop("header"), ":", "--header"),
    }
    return {key: value for key, value in (options | settings).items() if value}


def network_settings(text: str) -> dict[str, Any]:
    if text.lower() in ("", "none", "any", "public"):
        return {"network": text.lower()}
    return {"network": "hosts", "hosts": dict.fromkeys(text.replace(",", " ").split(), 600)}


def share_setting(instance: Instance, text: str) -> str:
    folder, _ = split_share(text)
    if folder.startswith("~/"):  # no shell expands the ~ in --share=~/folder
        folder = f"{AgentUser(instance.agent).home}{folder[1:]}"
    return resolved(instance.agent, folder) + marks_of(text)


def _pairs(texts: tuple[str, ...], mark: str, option: str) -> dict[str, str]:
    if not all(mark in text for text in texts):
        raise click.BadParameter(f"write it as NAME{mark}VALUE.", param_hint=option)
    pairs = (text.split(mark, 1) for text in texts)
    return {name.strip(): value.strip() if mark == ":" else value for name, value in pairs}


@click.command()
@click.argument("name", shell_complete=complete_server)
@on_instance
def remove(instance: Instance, name: str) -> None:
    """Drop the server NAME. Its evidence, its secrets and any files in its home are kept."""
    with Review.opened(instance) as review:
        review.remove(name)
    warn_if_unrecorded(review)
    click.echo(f"Removed {name}.")
    if (home := instance.server_homes / name).exists():
        click.echo(f"Its files are still in {home}.")
    with contextlib.suppress(Problem):
        if any(each.server == name for each in UndoLog.load(instance).entries):
            undo = instance.command("unwrap", "--only", name)
            warn(f"It was wrapped. To put back its entries and their secrets, run `{undo}`.")


@click.command()
@click.argument("name", required=False, shell_complete=complete_server)
@click.option("--upgrade", is_flag=True, help="Make each locked copy afresh.")
@suggest_option
@full_option
@yes_option
@on_instance
def review(
    instance: Instance, name: str | None, upgrade: bool, yes: bool, suggest: bool, full: bool
) -> None:
    """Run each server, or only NAME, show what differs from the last review, and sign it."""
    with Review.opened(instance) as opened:
        opened.examine([name] if name else opened.draft.claim.servers, upgrade)
        if name:
            _report_failures(opened, "Nothing was changed.")
        conclude(opened, yes, suggest, full)
        _report_failures(opened, "What the claim now says of it is not in force.")


def _report_failures(review: Review, outcome: str) -> None:
    for name, failure in review.failures.items():
        click.echo(visible(f"Error: {name}: {failure.cause} {failure.fix}".strip()), err=True)
        if failure.detail:
            click.echo(f"It said:\n{visible_lines(failure.detail, '  | ')}", err=True)
            server = review.draft.claim.servers[name]
            words, given = (*server.command, *server.args), (*server.share, *server.code)
            for hint in hidden_path_hints(review.instance, words, given, bool(server.command)):
                click.echo(visible(hint), err=True)
    if review.failures:
        click.echo(outcome, err=True)
        sys.exit(1)
