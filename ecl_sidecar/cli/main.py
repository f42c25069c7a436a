"""The entry point and the table of commands. Each is imported when run, so `--help` is quick."""

import atexit
import gc
import importlib
import os
import sys
from typing import TYPE_CHECKING

import click

from ecl_sidecar.errors import Problem

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

_SECTIONS = {
    "Set up": {
        "init": ("setup", "Make the gateway's accounts, keys and an empty claim."),
        "install": ("install", "Run it as a system service. Does `init` first if need be."),
        "uninstall": ("install", "Remove the service, and keep the evidence."),
        "add": ("servers", "Declare a server and review it."),
        "wrap": ("wrap", "Move the servers in your agents' configs behind the gateway."),
        "unwrap": ("wrap", "Put those configs' entries back as they were."),
        "remove": ("servers", "Drop a server."),
        "review": ("servers", "Show what has changed, and sign it."),
        "grant": ("amend", "Allow, ask about or deny a tool, or a whole server."),
        "share": ("amend", "Give a server a folder, or take one away."),
        "network": ("amend", "Say what a server may reach."),
        "dry-run": ("dry_run", "List the recorded calls that an edit would decide differently."),
        "sign-in": ("remote", "Sign in to a remote server with OAuth."),
        "secret": ("secret", "Store the credentials that servers get."),
        "verify-claim": ("verify_claim", "Check the claim and this host before relying on them."),
        "completion": ("completion", "Print a completion script for bash, zsh or fish."),
    },
    "Run": {
        "serve": ("setup", "Run the gateway."),
        "connect": ("setup", "Reach a server. This is the command in the agent's config."),
        "status": ("status", "Show what runs and what waits."),
        "logs": ("logs", "Show what a server wrote to standard error."),
    },
    "Decide": {
        "watch": ("approvals", "Approve or reject each call as it arrives."),
        "pending": ("approvals", "List the calls that wait for approval."),
        "approve": ("approvals", "Let a waiting call through, or a tool or server for a time."),
        "reject": ("approvals", "Refuse a waiting call."),
        "remembered": ("approvals", "List the values that no longer ask."),
        "forget": ("approvals", "Make remembered values ask again."),
        "halt": ("controls", "Stop every call at once."),
        "resume": ("controls", "Lift a halt."),
        "acknowledge": ("controls", "Mark an unknown outcome as looked into."),
        "quarantine": ("controls", "Read and release quarantined results."),
    },
    "For a team": {
        "serve-decisions": ("decisions", "Decide for other desktops, over HTTPS."),
        "desktops": ("decisions", "Enrol the desktops that may ask."),
    },
    "Evidence": {
        "log": ("log", "List calls and control changes."),
        "show": ("show", "Show what one call asked, and what came of it."),
        "export": ("export", "Write the evidence, and a report, to a folder."),
        "verify": ("verify", "Check the archive, an export or single files, offline."),
        "keys": ("keys", "List, rotate, revoke and trust signing keys."),
        "recover": ("setup", "Settle the journals that a crash left."),
    },
}
_COMMANDS = {name: entry for section in _SECTIONS.values() for name, entry in section.items()}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in _COMMANDS:
            return None
        module = importlib.import_module(f"ecl_sidecar.cli.{_COMMANDS[name][0]}")
        command: click.Command = getattr(module, name.replace("-", "_"))
        return command

    def shell_complete(self, ctx: click.Context, incomplete: str) -> "list[CompletionItem]":
        """From the table, since click would import each command that it offers."""
        from click.shell_completion import CompletionItem

        found = [
            CompletionItem(name, help=line)
            for name, (_, line) in _COMMANDS.items()
            if name.startswith(incomplete)
        ]
        return found + click.Command.shell_complete(self, ctx, incomplete)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(12), line) for name, (_, line) in commands.items()])


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--home", metavar="DIR", envvar="ECL_SIDECAR_HOME", help="Keep everything here.")
@click.option("--for", "user", metavar="USER", help="Choose among several users' gateways.")
@click.version_option(package_name="ecl-sidecar")
def commands(home: str | None, user: str | None) -> None:
    """A gateway between desktop agents and their MCP servers."""


def main() -> None:
    gc.set_threshold(100_000)  # most of a command is imports, which leave little garbage
    atexit.register(gc.freeze)  # the last collection would only delay the exit
    try:
        commands(prog_name="ecl-sidecar")
    except KeyboardInterrupt:  # click handles it everywhere but in a completion
        sys.exit(130)
    except Problem as problem:
        _fail(problem.cause, problem.fix)
    except OSError as error:
        denied = isinstance(error, PermissionError) and os.geteuid() != 0
        place = f"{error.filename}: " if error.filename else ""
        _fail(f"{place}{error.strerror or error}.", "Run it again with sudo." if denied else "")


def _fail(cause: str, fix: str) -> None:
    from ecl_sidecar.text import visible

    click.echo(f"{click.style('Error:', fg='red', bold=True)} {visible(cause)}", err=True)
    if fix:
        click.echo(visible(fix), err=True)
    sys.exit(1)
