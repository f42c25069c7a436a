"""`verify-claim`."""

import shutil
import sys
import textwrap
from collections import Counter
from pathlib import Path
from typing import Any

import click

from ecl_sidecar.admin.assessment.core_standard import OF_EVERY_DEPLOYMENT
from ecl_sidecar.admin.assessment.documents import CONFORMANCE_CLAIM, REGISTER, documents
from ecl_sidecar.admin.assessment.report import Assessment, assess
from ecl_sidecar.admin.assessment.requirements import NOT_CHECKABLE, RequirementResult
from ecl_sidecar.admin.assessment.target import NotCheckable, Target
from ecl_sidecar.cli.common import chosen_instance, home_option, json_option, print_json
from ecl_sidecar.clock import Clock
from ecl_sidecar.errors import Problem
from ecl_sidecar.paths import invoking_user
from ecl_sidecar.private_folder import PrivateFolder
from ecl_sidecar.text import visible

_SEARCHES = ("MG1-001", "MG1-009")  # a pass means little without what was not searched
_COLOURS = {"pass": "green", "fail": "red", NOT_CHECKABLE: "yellow"}


@click.command("verify-claim")
@click.argument("claim", required=False, type=click.Path(dir_okay=False, path_type=Path))
@click.option("--verbose", "-v", is_flag=True, help="Add the declarations and each check.")
@click.option(
    "--write",
    "folder",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="Write the action register and the draft of a conformance claim.",
)
@json_option
@home_option
def verify_claim(
    claim: Path | None, verbose: bool, folder: Path | None, as_json: bool, home: str | None
) -> None:
    """Check the claim, this host and each server against MG1-001 to MG1-017.

    With CLAIM, check only that file, which needs no gateway and no root.
    """
    if claim and folder:
        raise click.UsageError("--write describes a deployment, so leave out CLAIM.")
    if claim:
        target = Target(claim, None, Clock().wall())
    else:
        instance = chosen_instance(home)
        instance.require_owner("probe this host; anyone can check a claim file by naming it")
        target = Target(instance.claim_file, instance, Clock().wall())
    report = assess(target)
    if as_json:
        print_json(report)
    else:
        _print(report, verbose)
    if folder:
        _write(folder, target, report)
    sys.exit(report.failed)


def _write(path: Path, target: Target, report: Assessment) -> None:
    try:
        files = documents(target.instance, target.lock, report, invoking_user())
    except NotCheckable as why:
        raise Problem(f"Nothing was written. {why}", target.fix_by_running("review")) from None
    with PrivateFolder.opened(path) as folder:
        for earlier in {CONFORMANCE_CLAIM, REGISTER} - files.keys():
            folder.remove(earlier)
        for name, data in files.items():
            folder.write(name, data)
    withheld = " A deployment that fails gets no conformance claim." * report.failed
    click.echo(visible(f"Wrote {', '.join(files)} to {path}.{withheld}"), err=True)


def _say(text: str, depth: int) -> None:
    width, indent = min(shutil.get_terminal_size((100, 0)).columns, 120), "  " * depth
    wrapper = textwrap.TextWrapper(
        width, indent, indent + "    ", break_long_words=False, break_on_hyphens=False
    )
    click.echo(wrapper.fill(visible(text)))


def _print_tree(table: dict[str, Any], depth: int) -> None:
    for key, value in table.items():
        if isinstance(value, dict) and value:
            _say(f"{key}:", depth)
            _print_tree(value, depth + 1)
        elif isinstance(value, list | dict):
            _say(f"{key}: {', '.join(value) or 'none'}", depth)
        elif isinstance(value, bool):
            _say(f"{key}: {'yes' if value else 'no'}", depth)
        else:
            _say(f"{key}: {value}", depth)


def _print(report: Assessment, verbose: bool) -> None:
    """The rows come last, so that they are what stays on the screen."""
    alone = report.instance is None
    lock = f", version {report.lock_version} of its lock," if report.lock_version else ""
    click.echo(visible(f"Checked {report.claim}{' alone' if alone else f'{lock} and this host'}."))
    if verbose and report.declarations:
        _heading("Declarations")
        _print_tree(report.declarations, 1)
        _heading("Decisions where the profile is silent")
        _print_tree({each.topic: each.text for each in report.decisions}, 1)
    elif disclosures := report.declarations.get("negative_boundary_annex"):
        _heading("Open paths, as disclosed")
        _print_tree(disclosures, 1)
    if report.controls:
        _heading("Controls beyond the profile")
        for each in report.controls:
            _say(f"{each.control}, for {'; '.join(each.used_by)}", 1)
            _say(f"Does not cover: {each.does_not_cover}", 2)
    if report.departures:
        _heading("Departures from the standard")
        for departure in report.departures:
            if verbose or departure not in OF_EVERY_DEPLOYMENT:
                _say(departure, 1)
        if not verbose:
            _say(f"--verbose adds {len(OF_EVERY_DEPLOYMENT)} more, which every deployment has.", 1)
    _heading("Requirements")
    for row in report.rows:
        _print_row(row, verbose, alone)
    _print_summary(report, verbose, alone)


def _heading(text: str) -> None:
    click.secho(f"\n{text}", bold=True)


def _print_summary(report: Assessment, verbose: bool, alone: bool) -> None:
    counts = Counter[str](row.status for row in report.rows)
    click.echo(f"\n{', '.join(f'{counts[status]} {status}' for status in _COLOURS)}.")
    if not alone:
        click.echo("What happens during a call is checked in its evidence, by `verify`.")
    else:
        found = "" if report.failed else "No fault was found in the file. "
        click.echo(f"{found}A row passes only on the host, with `sudo ecl-sidecar verify-claim`.")
    if not verbose:
        click.echo("--verbose adds the declarations, each check, and what a pass does not show.")


def _print_row(row: RequirementResult, verbose: bool, alone: bool) -> None:
    status = click.style(row.status.ljust(len(NOT_CHECKABLE)), fg=_COLOURS[row.status])
    click.echo(f"{row.requirement}  {status}  {row.title}")
    for outcome in row.checks:
        if verbose:
            _say(f"{outcome.status}: {outcome.statement} {outcome.why_unchecked or ''}", 2)
        for fault in outcome.faults:
            click.echo(f"    {visible(fault.cause)}")
            if fault.fix:  # on one line, so that a command in it can be copied
                click.echo(f"      Fix: {visible(fault.fix)}")
    if verbose or (row.requirement in _SEARCHES and not alone):
        _say(f"Not shown: {row.not_shown}", 2)
    if not (verbose or alone):
        for why in dict.fromkeys(filter(None, (each.why_unchecked for each in row.checks))):
            _say(f"Not checked: {why}", 2)
