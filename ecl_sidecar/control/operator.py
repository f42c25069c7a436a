"""Who makes a request of the operator's API, and how what they change enters the chain."""

from typing import NamedTuple

import msgspec

from ecl_sidecar.evidence.archive import Item
from ecl_sidecar.evidence.summary import Summary, control_summary
from ecl_sidecar.gateway.context import Gateway

SEE_STATUS = "`status` lists them."


class Operator(NamedTuple):
    """Who asks, on the kernel's word, and whether the launcher that they reached takes calls."""

    name: str
    serving: bool


def summary_of(gateway: Gateway, operator: Operator, outcome: str, did: str) -> Summary:
    summary = control_summary(outcome, f"{operator.name} {did}", gateway.clock.wall())
    summary.by = operator.name
    return summary


async def record_change(gateway: Gateway, summary: Summary, body: object) -> None:
    await gateway.store.record(Item(summary, msgspec.json.encode(body)))
