"""Running servers for a review, through the same spawner and accounts as `serve`."""

import socket

import msgspec

from ecl_sidecar import linux
from ecl_sidecar.claim.lock import Launch
from ecl_sidecar.claim.model import Limits
from ecl_sidecar.claim.survey import Failure, Survey
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Instance
from ecl_sidecar.spawner import monitor


def survey_all(
    instance: Instance, launches: list[Launch], limits: Limits
) -> dict[str, Survey | Failure]:
    """What a server says is read only by a process that has given up root."""
    if not launches:
        return {}
    by_fingerprint = {launch.fingerprint(): launch for launch in launches}
    with open(linux.memfd_create("surveys"), "w+b") as findings:

        def load() -> monitor.Worker:
            from ecl_sidecar.upstream.survey import survey_each

            def work(spawner: socket.socket) -> int:
                findings.write(
                    msgspec.json.encode(survey_each(instance, spawner, launches, limits))
                )
                findings.flush()
                return 0

            return work

        monitor.split(instance, by_fingerprint.__getitem__, load)
        findings.seek(0)
        try:
            return msgspec.json.decode(findings.read(), type=dict[str, Survey | Failure])
        except msgspec.DecodeError:
            raise Problem("The servers could not be examined.", "Nothing was changed.") from None
