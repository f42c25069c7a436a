"""The `export` command: writing the archive to a folder for an auditor."""

import contextlib
from pathlib import Path

import click

from ecl_sidecar.audit.export import export_to
from ecl_sidecar.audit.export_format import REPORT
from ecl_sidecar.audit.verify import unarchived_calls
from ecl_sidecar.cli.archive_trouble import archive_trouble
from ecl_sidecar.cli.common import on_instance, warn
from ecl_sidecar.cli.filters import filter_options
from ecl_sidecar.cli.progress import progress
from ecl_sidecar.control.client import open_client
from ecl_sidecar.control.messages import GetEnds, GetStatus
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Instance
from ecl_sidecar.private_folder import PrivateFolder
from ecl_sidecar.text import visible


@click.command()
@click.argument("path", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@filter_options
@click.option("--html", is_flag=True, help=f"Also verify it, and write {REPORT} for an auditor.")
@on_instance
def export(instance: Instance, path: Path, html: bool, **filters: str | None) -> None:
    """Write records, bundles, the chain and the trust policy to DIR, readable only by you."""
    chosen = {name: value for name, value in filters.items() if value is not None}
    with contextlib.ExitStack() as stack:
        with open_client(instance) as client:
            ends = client.request(GetEnds())
            folder = stack.enter_context(PrivateFolder.opened(path))
            with progress("Exporting", ends.last) as advance:
                counts = export_to(folder, instance, client, ends, chosen, advance)
            status, damage = client.request(GetStatus()), client.damage()
        exchanges = f"{counts['exported']:,} exchange{'s' * (counts['exported'] != 1)}"
        pruned = f" The content of {counts['pruned']:,} more was pruned." * bool(counts["pruned"])
        click.echo(f"Exported {exchanges} to {visible(str(path))}.{pruned}")
        for finding in unarchived_calls(status):
            warn(f"The export may lack exchanges. {finding.detail}")
        if html:
            from ecl_sidecar.audit.html_report import write_report

            with progress("Verifying", ends.last) as advance:
                verdict = write_report(folder, instance, advance)
            click.echo(f"Wrote {visible(str(path / REPORT))}. Verdict: {verdict}.")
            if verdict != "verified":
                raise Problem("Not all of the evidence verifies.", "The report says why.")
    if trouble := archive_trouble(instance, status, damage):
        raise Problem(f"All that can be read was exported. {trouble.cause}", trouble.fix)
    if counts["damaged"]:
        raise Problem(
            f"Entries of the archive that are damaged were left out: {counts['damaged']:,}.",
            f"`{instance.command('verify')}` names them.",
        )
