"""`export`."""

from pathlib import Path

import click
import orjson

from ecl_sidecar.claim.instance import Instance
from ecl_sidecar.cli.common import on_instance
from ecl_sidecar.evidence.trail import RECORD_VERSION, Trail
from ecl_sidecar.host.operating import line_to


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@on_instance
def export(instance: Instance, folder: Path) -> None:
    """Write every record and bundle, and the trust policy, to DIR."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    count = 0
    with line_to(instance) as line:
        for stored in line.entries():
            if orjson.loads(stored.summary)["kind"] == "call" and (body := stored.body()):
                trail = Trail.of(stored.id, body)
                record = trail.record()
                kind = "records" if record["schema_version"] == RECORD_VERSION else "other-records"
                for name, value in (kind, record), ("bundles", trail.bundle()):
                    (folder / name).mkdir(0o700, exist_ok=True)
                    (folder / name / f"{stored.id}.json").write_bytes(orjson.dumps(value))
                count += 1
    (folder / "trust-policy.json").write_bytes(instance.trust_policy_file.read_bytes())
    click.echo(f"Exported {count} exchanges to {folder}.")
