"""`install` and `uninstall`."""

import os
import shutil
import sys
from pathlib import Path
from typing import NoReturn

import click

from ecl_sidecar.admin.install import service, units
from ecl_sidecar.admin.install.init import create_instance
from ecl_sidecar.admin.wrap.undo import UndoLog
from ecl_sidecar.cli.common import chosen_home, chosen_instance, home_option, on_instance, warn
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Instance
from ecl_sidecar.paths import CONFIG_ROOT, IDENTITY_FILE, Layout, invoking_user

_WITH_THIS_PATH = "import sys; sys.path[:] = {!r}; from ecl_sidecar.__main__ import main; main()"


@click.command()
@click.option("--agent", metavar="USER", help="The account that runs the agent. [yours]")
@click.option("--operators", metavar="GROUP", help="As for init, if the gateway is new.")
@home_option
def install(agent: str | None, operators: str | None, home: str | None) -> None:
    """Run the gateway as a system service, from a copy of this code that only root can change.

    It makes the gateway first if there is none. Run it without sudo: it asks for sudo itself.
    Run it again to upgrade.
    """
    service.require_systemd("Run `sudo ecl-sidecar init`, then `serve` under its own manager.")
    home = chosen_home(home)
    agent = agent or click.get_current_context().find_root().params["user"]
    if os.geteuid() != 0:
        _again_as_root({"--agent": agent, "--operators": operators, "--home": home})
    instance = _existing_or_new(agent, operators, home)
    is_new = service.install(instance)
    click.echo(f"The gateway for {instance.agent.name} runs as {units.unit_name(instance)}.")
    if is_new:
        click.echo(f"Its code is a copy in {units.CODE_ROOT}, and so is `sudo ecl-sidecar`.")
    elif Path(sys.prefix).parent == units.CODE_ROOT:
        click.echo("This is the installed copy. To upgrade, run the newer one's `install`.")
    else:
        click.echo("Its code was up to date.")
    if str(units.PROGRAM.parent) not in os.get_exec_path():
        warn(f"sudo does not look in {units.PROGRAM.parent} here: type `sudo {units.PROGRAM}`.")
    if not agent and invoking_user() not in ("root", instance.agent.name):
        click.echo(f"For a gateway of your own: sudo ecl-sidecar install --agent {invoking_user()}")
    elif not any(instance.server_homes.iterdir()):
        click.echo(f"Next: {instance.command('add', 'NAME', '--', 'COMMAND')}")


def _again_as_root(options: dict[str, str | None]) -> NoReturn:
    """sudo drops the PATH and HOME by which an installation in a home is found."""
    if (sudo := shutil.which("sudo")) is None:
        raise Problem("Only root can install the service.", f"As root, run {sys.argv[0]} install.")
    click.echo("Installing the service needs root, so this goes on under sudo.", err=True)
    program = _WITH_THIS_PATH.format([os.path.abspath(each) for each in sys.path])
    given = [f"{option}={value}" for option, value in options.items() if value]
    # Without -B, root would leave bytecode that the installation's owner cannot remove.
    os.execv(sudo, [sudo, "--", sys.executable, "-IB", "-c", program, "install", *given])


def _existing_or_new(agent: str | None, operators: str | None, home: str | None) -> Instance:
    """Without options, a gateway is made only if it is the first on this machine."""
    name = agent or invoking_user()
    layout = Layout.under(home) if home else Layout.of_system(name)
    if layout.exists():
        instance = Instance.open(layout)
    elif not (agent or home) and any(Path(CONFIG_ROOT).glob(f"*/{IDENTITY_FILE}")):
        instance = chosen_instance(None)
    elif name == "root" and not agent:
        raise click.UsageError("Name the account that runs the agent, with --agent USER.")
    else:
        instance = create_instance(layout, name, operators)
        click.echo(f"Made a gateway for {name}. Its claim is {instance.claim_file}.")
    made_for = instance.agent.name, instance.identity.operator_group
    if agent not in (None, made_for[0]) or operators not in (None, made_for[1]):
        raise Problem(
            f"The gateway in {instance.config} was made with another agent or other operators.",
            "Leave out --agent and --operators.",
        )
    return instance


@click.command()
@on_instance
def uninstall(instance: Instance) -> None:
    """Stop and remove the service. Its evidence, claim, keys, secrets and accounts are kept."""
    instance.require_owner("remove the service")
    service.require_systemd("There is no service to remove.")
    was_installed = units.is_installed(instance)
    was_last = not instance.same_account and service.uninstall(instance)
    done = "is stopped and removed" if was_installed else "was not installed"
    click.echo(f"The service for {instance.agent.name} {done}.")
    click.echo(f"Its evidence stays in {instance.evidence}, and its claim in {instance.config}.")
    if was_installed and was_last:
        click.echo(f"It was the last, so {units.CODE_ROOT} and its `ecl-sidecar` are gone too.")
    if UndoLog.load(instance).entries:
        warn(
            "Wrapped entries still lead to this gateway. To put them back, run `unwrap` as root"
            " from the installation that you installed from."
        )
