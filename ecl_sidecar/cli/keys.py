"""The commands `keys list`, `keys rotate`, `keys revoke` and `keys trust`."""

from pathlib import Path

import click

from ecl_sidecar.admin import trust as trust_policy
from ecl_sidecar.admin.review.workflow import lock_in_force
from ecl_sidecar.cli.common import (
    json_option,
    local_time,
    on_instance,
    print_json,
    print_table,
    warn,
)
from ecl_sidecar.cli.filters import moment
from ecl_sidecar.clock import Clock
from ecl_sidecar.ecl.models import to_json
from ecl_sidecar.ecl.timestamps import instant, timestamp
from ecl_sidecar.ecl.trust import Key
from ecl_sidecar.instance import Instance
from ecl_sidecar.keystore.keys import load_policy, read_trust_policy, rotate_by
from ecl_sidecar.text import visible


@click.group()
def keys() -> None:
    """List, rotate, revoke and trust signing keys."""


@keys.command("list")
@json_option
@on_instance
def list_keys(instance: Instance, as_json: bool) -> None:
    """List the keys of the trust policy."""
    trust, now = read_trust_policy(instance), Clock().wall()
    used = list(trust_policy.in_use(instance, trust).values())
    rows = [(e, *_status(trust.keys[e.key_id], instance, used, now)) for e in trust.document.keys]
    ends = {key_id: timestamp(rotate_by(trust.keys[key_id])) for key_id in used}
    if as_json:
        listed = [
            to_json(key) | {"status": status, "since": since, "rotate_by": ends.get(key.key_id)}
            for key, status, since in rows
        ]
        return print_json({"trust_policy": trust.reference, "keys": listed})
    table = [
        (
            trust_policy.short_name(instance, key.key_id),
            status,
            local_time(since) if status in ("revoked", "retired") else "",
            ends.get(key.key_id, "")[:10],
            ", ".join(purpose.split(".")[2] for purpose in key.purposes),
            "this gateway" if key.principal.startswith(instance.urn) else key.principal,
        )
        for key, status, since in rows
    ]
    print_table([("KEY", "STATUS", "SINCE", "ROTATE BY", "SIGNS", "HELD BY"), *table])
    return _print_version(instance)


def _status(key: Key, instance: Instance, used: list[str], now: int) -> tuple[str, str]:
    if key.revoked_at is not None and key.revoked(now):
        return "revoked", timestamp(key.revoked_at)
    if key.valid_until is not None and key.valid_until <= now:
        return "retired", timestamp(key.valid_until)
    status = "in use" if key.key_id in used else "replaced"
    if not key.principal.startswith(instance.urn):
        status = "trusted" if now >= key.valid_from else "not yet valid"
    return status, timestamp(key.valid_from)


@keys.command()
@click.option(
    "--retire", is_flag=True, help="Also end the old keys: their evidence is current-trust-failed."
)
@on_instance
def rotate(instance: Instance, retire: bool) -> None:
    """Replace the gateway's keys. Calls go on, and earlier evidence still verifies."""
    _print_new(instance, trust_policy.rotate(instance, retire))
    click.echo("The old private keys are deleted. If one may have been copied, revoke it too.")
    _print_change(instance)


@keys.command()
@click.argument("key")
@click.option(
    "--since", metavar="TIME", callback=moment, help="When it may first have leaked. [now]"
)
@click.option("--reason", default="Revoked by the operator.", help="Kept in the trust policy.")
@on_instance
def revoke(instance: Instance, key: str, since: str | None, reason: str) -> None:
    """Stop trusting KEY for good. If the gateway signs with it, it gets a new one."""
    if not 0 < len(reason) <= 2048 or visible(reason) != reason:
        raise click.BadParameter("write one line of up to 2048 characters.", param_hint="--reason")
    revocation, made = trust_policy.revoke(instance, key, instant(since) if since else None, reason)
    name = visible(trust_policy.short_name(instance, revocation.key_id))
    click.echo(
        f"Revoked {name} from {local_time(revocation.effective_at)}. What it signed since then"
        " is invalid; what it signed before is current-trust-failed."
    )
    _print_new(instance, made)
    _print_change(instance)


@keys.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--principal", required=True, metavar="URI", help="Whose keys to take.")
@click.option(
    "--purpose",
    "uses",
    required=True,
    multiple=True,
    type=click.Choice(list(trust_policy.PURPOSES), case_sensitive=False),
    help="What they may sign. Repeat it for several.",
)
@on_instance
def trust(instance: Instance, file: Path, principal: str, uses: tuple[str, ...]) -> None:
    """Take another party's public keys, and their revocations, from its trust policy FILE."""
    theirs = load_policy(file, "Ask that party for its trust-policy.json.")
    changed = trust_policy.trust_keys(instance, theirs, principal, uses)
    for key_id in changed:
        click.echo(f"Took {visible(key_id)}.")
    _print_change(instance) if changed else click.echo("The trust policy has those keys already.")


def _print_new(instance: Instance, made: list[str]) -> None:
    if made:
        click.echo(
            f"Now in use: {', '.join(trust_policy.short_name(instance, key) for key in made)}."
        )


def _print_version(instance: Instance) -> None:
    reference = read_trust_policy(instance).reference
    click.echo(f"Trust policy version {reference.version}: {reference.digest.value}")


def _print_change(instance: Instance) -> None:
    _print_version(instance)
    trusted = read_trust_policy(instance).keys.values()
    if any(not key.principal.startswith(instance.urn) for key in trusted):
        warn(f"Give {instance.trust_policy_file} to each service that signs for this gateway.")
    if lock_in_force(instance) is None:
        warn(f"No lock is in force. Run `{instance.command('review')}`.")
