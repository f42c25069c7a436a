"""What the commands say of an archive that is lost or damaged."""

from ecl_sidecar.control.messages import Status
from ecl_sidecar.errors import Problem
from ecl_sidecar.evidence.queries import Damage
from ecl_sidecar.instance import Instance


def archive_trouble(instance: Instance, status: Status, damage: Damage) -> Problem | None:
    save, anew = instance.command("export", "DIR"), instance.command("recover", "--new-chain")
    fix = f"save what is left with `{save}`, and run `{anew}`."
    found = damage.describe()
    if status.archive_loss:
        return Problem(
            f"Every call is refused, because the archive cannot be used: {status.archive_loss}."
            + f" As for what is left, {found}." * bool(damage.unreadable),
            f"If you have it whole, put it back in {instance.evidence} and restart the gateway."
            f" Otherwise {fix}",
        )
    if found:
        return Problem(f"The archive is not whole: {found}.", f"Check its disk, {fix}")
    return None
