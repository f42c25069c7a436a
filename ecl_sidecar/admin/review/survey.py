"""Runs servers for a review, through the same spawner and accounts as `serve`."""

from collections.abc import Callable

from ecl_sidecar.claim.lock import Launch
from ecl_sidecar.claim.model import Limits
from ecl_sidecar.claim.survey import Failure, Survey
from ecl_sidecar.instance import Instance
from ecl_sidecar.process import collect
from ecl_sidecar.spawner import monitor

Surveys = dict[str, Survey | Failure]


def survey_all(instance: Instance, launches: list[Launch], limits: Limits) -> Surveys:
    """What a server says is read only by a process that has given up root."""
    if not launches:
        return {}
    by_fingerprint = {launch.fingerprint(): launch for launch in launches}

    def run(save: Callable[[Callable[[], Surveys]], None]) -> None:
        def load() -> monitor.Worker:
            from ecl_sidecar.upstream.survey import survey_each

            return lambda spawner: save(lambda: survey_each(instance, spawner, launches, limits))

        monitor.split(instance, by_fingerprint.__getitem__, load)

    return collect(run, Surveys)
