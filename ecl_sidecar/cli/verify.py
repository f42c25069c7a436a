"""The `verify` command: checking the archive, an export or single files."""

import re
import sys
import textwrap
from pathlib import Path

import click

from ecl_sidecar.audit import tally as tallying
from ecl_sidecar.audit import verify as verifying
from ecl_sidecar.audit.chain_verifier import KeptHeads
from ecl_sidecar.audit.exchange_verifier import read_input
from ecl_sidecar.audit.export_format import CHAIN, POLICY
from ecl_sidecar.audit.heads import read_heads
from ecl_sidecar.audit.tally import Result, Tally
from ecl_sidecar.cli.common import chosen_instance, home_option, json_option, print_json, warn
from ecl_sidecar.cli.filters import moment
from ecl_sidecar.cli.progress import progress
from ecl_sidecar.clock import Clock
from ecl_sidecar.control.client import open_client
from ecl_sidecar.control.messages import GetEnds
from ecl_sidecar.ecl.basis import DeclaredInputs
from ecl_sidecar.ecl.findings import Invalid
from ecl_sidecar.ecl.report import NEVER_ESTABLISHED
from ecl_sidecar.ecl.timestamps import instant
from ecl_sidecar.ecl.trust import Trust
from ecl_sidecar.errors import Problem
from ecl_sidecar.text import brief, visible

_ACCEPT = "--accept-current-trust-failures"
_MAX_SHOWN = 20
_COLOURS = {"verified": "green", "invalid": "red"}
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def _head(context: click.Context, option: click.Parameter, text: str | None) -> object:
    if text is None:
        return None
    if not (match := re.fullmatch(r"([0-9]{1,18}):([0-9a-f]{64})", text.strip().lower())):
        raise click.BadParameter("give it as `verify` printed it: a length, `:` and 64 digits.")
    return int(match[1]), match[2]


def _register(context: click.Context, option: click.Parameter, path: Path | None) -> object:
    try:
        return path and DeclaredInputs.load(read_input(path))
    except Invalid as invalid:
        raise click.BadParameter(visible(str(invalid))) from None


@click.command()
@click.argument("paths", metavar="[FILE]…", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option("--trust-policy", type=_FILE, help="The trust policy that lists the accepted keys.")
@click.option(
    "--earlier-policies",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Earlier versions that you trust, even for keys that the policy lacks.",
)
@click.option("--at", metavar="TIME", callback=moment, help="When keys must still be valid. [now]")
@click.option(
    "--head",
    "kept",
    metavar="HEAD",
    callback=_head,
    help="An earlier head that the chain must hold.",
)
@click.option("--heads", type=_FILE, help="Telemetry, all of whose heads the chain must hold.")
@click.option(
    _ACCEPT, "accept", is_flag=True, help="Pass evidence whose key was later revoked or retired."
)
@click.option("--accept-partial", is_flag=True, help="Pass an export that was made with filters.")
@click.option(
    "--register",
    type=_FILE,
    callback=_register,
    help="A version of the action register, with which each decision's basis must agree.",
)
@click.option(
    "--require-trusted-time", is_flag=True, help="Fail a signature that no time authority attests."
)
@json_option
@home_option
def verify(
    paths: tuple[Path, ...],
    trust_policy: Path | None,
    earlier_policies: Path | None,
    at: str | None,
    kept: tuple[int, str] | None,
    heads: Path | None,
    accept: bool,
    accept_partial: bool,
    register: DeclaredInputs | None,
    require_trusted_time: bool,
    as_json: bool,
    home: str | None,
) -> None:
    """Check files of evidence or an export's folder offline. With no FILE, check the archive."""
    export = next((path for path in paths if path.is_dir()), None)
    if export and len(paths) > 1:
        raise click.UsageError("Name one folder, or only files.")
    if export:
        verifying.require_export(export)
    if (kept or heads) and paths and not (export and (export / CHAIN).is_file()):
        raise click.UsageError(f"A head needs the archive, or an export with its {CHAIN}.")
    tally = Tally(lists_all=bool(paths) and not export)

    def trust_in(path: Path, source: Path | None, trusted: Path | None) -> Trust:
        policy, earlier = verifying.policies(path, source, earlier_policies or trusted)
        return Trust(
            policy,
            earlier,
            instant(at) if at else Clock().wall(),
            accept,
            require_trusted_time,
            register,
        )

    def all_kept(trust: Trust) -> KeptHeads:
        return (read_heads(heads, trust) if heads else {}) | ({kept: None} if kept else {})

    trust: Trust | None
    if not paths:
        instance = chosen_instance(home)
        # Before the archive is read, because a file that is still being written runs ahead of it.
        held = all_kept(trust_in(trust_policy or instance.trust_policy_file, None, None))
        with open_client(instance) as client:
            ends = client.request(
                GetEnds()
            )  # first, so that no entry is later than the policy or the time
            if trust_policy:
                trust = trust_in(trust_policy, instance.config, None)
            else:
                trust = trust_in(instance.trust_policy_file, None, instance.earlier_policies)
            with progress("Verifying", ends.last) as advance:
                tally.watch = lambda result: advance()
                verifying.check_archive(client, ends, trust, held, tally)
    else:
        own = export / POLICY if export and (export / POLICY).is_file() else None
        trust = trust_in(path, export, None) if (path := trust_policy or own) else None
        with progress("Verifying", verifying.size_of(paths)) as advance:
            tally.watch = lambda result: advance()
            if export is None:
                verifying.check_files(paths, trust, tally)
            elif trust is None:
                raise Problem(f"{export} has no {POLICY}.", "Name one with --trust-policy FILE.")
            elif not (export / CHAIN).is_file():
                verifying.check_chainless(export, trust, tally)
            else:
                verifying.check_export(
                    export, trust, all_kept(trust), tally, accept_partial=accept_partial
                )
    found = tallying.run_report(tally, trust, from_export=bool(export and not trust_policy))
    print_json(found) if as_json else _print_outcome(tally, found)
    sys.exit(0 if tally.verdict == "verified" else 1)


def _print_outcome(tally: Tally, found: tallying.RunReport) -> None:
    shown = tally.listed
    if len(shown) > _MAX_SHOWN:
        failures = [each for each in shown if each.status != "verified"]
        worst_first = sorted(failures, key=lambda each: tallying.VERDICTS.index(each.status))
        shown = failures if tally.lists_all else worst_first[:_MAX_SHOWN]
    for result in shown:
        _print_result(result)
    if not tally.lists_all and (more := len(tally.listed) + tally.unlisted - len(shown)):
        click.echo(f"… and {more:,} more. --json lists up to 1,000 of each verdict.")
    if shown:
        click.echo()
    counts = ", ".join(f"{count:,} {name}" for name, count in found.totals.items() if count)
    _field("Result", counts or "nothing")
    if chain := found.chain:
        holds = ", and holds the kept head" if chain.kept_head else ""
        _field("Chain", f"intact{holds}" if chain.intact else "BROKEN")
        if chain.intact:
            _field("Head", chain.head)
    if policy := found.trust_policy:
        _field("Policy", f"version {policy.version}, {policy.digest.value}")
    if found.profile:
        _field("Judged", f"at {found.evaluation_time}, by {found.profile}")
    if levels := found.evidence_levels:
        counts = ", ".join(f"{count:,} {level}" for level, count in levels.items())
        _field("Effects", f"{counts} (one for each attempt; an approved call has two)")
    if tally.established:
        _field("Checked", ", ".join(tallying.counted(tally.established, tally.examined)))
    unchecked = tallying.counted(tally.unchecked, tally.examined) or NEVER_ESTABLISHED
    _field("Unchecked", ", ".join(unchecked))
    for note in [*tallying.counted(tally.notes, tally.examined)[:_MAX_SHOWN], *found.limits]:
        _field("Note", note)
    if tally.totals["current-trust-failed"]:
        warn(
            "What is current-trust-failed was validly signed, by a key that has since been revoked"
            f" or retired. If you still rely on it, add {_ACCEPT}."
        )
    colour = _COLOURS.get(tally.verdict, "yellow")
    click.secho(f"Verdict: {tally.verdict}", fg=colour, bold=True)


def _print_result(result: Result) -> None:
    verdict = click.style(result.status, fg=_COLOURS.get(result.status, "yellow"))
    click.echo(f"{visible(result.subject)}: {verdict}")
    if result.report and result.report.primary:
        for finding in (result.report.primary, *result.report.secondary):
            click.echo(f"    {finding.id}: {brief(finding.detail, 600)}")


def _field(name: str, text: str) -> None:
    lines = textwrap.wrap(visible(text), 89, break_long_words=False, break_on_hyphens=False)
    click.echo(click.style(f"{name:11}", bold=True) + f"\n{'':11}".join(lines))
