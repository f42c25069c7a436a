"""The budgets that a call spends, whether or not it is then refused."""

import anyio

from ecl_sidecar.claim.model import MIB
from ecl_sidecar.decision.policy import Policy
from ecl_sidecar.decision.verdict import QUOTA_EXHAUSTED, Verdict, deny
from ecl_sidecar.gateway.context import Gateway, Session

LARGE_BYTES = 64 << 10
_OPEN_BYTES = 128 * MIB
_LOOK_SECONDS = 0.05


async def make_room(gateway: Gateway, size: int, turn: anyio.Lock) -> None:
    """A large message pays before it is parsed, or each new connection would get a burst free."""
    limit = gateway.policies.latest.limits.evidence_mib_per_hour * MIB
    if gateway.evidence_bytes.overdrawn(size, limit):
        await gateway.evidence_bytes.pay(size, limit, turn)
        if gateway.stopping:  # it was never paid for, so it stays unread
            await anyio.sleep_forever()
    while gateway.open_bytes + size > _OPEN_BYTES:
        await anyio.sleep(_LOOK_SECONDS)


def rate_limits(policy: Policy, server: str, tool: object) -> dict[str, int]:
    """Calls a minute, by the name of each budget that applies."""
    limits = {"the gateway": policy.limits.calls_per_minute}
    if declared := policy.lock.claim.servers.get(server):
        limits[f"the server {server}"] = declared.calls_per_minute
        if isinstance(tool, str) and (own := (declared.tools | declared.methods).get(tool)):
            limits[f"{tool} of {server}"] = own.calls_per_minute
    return {name: limit for name, limit in limits.items() if limit}


def spend(gateway: Gateway, session: Session, policy: Policy, tool: object) -> Verdict | None:
    """The denial that is due if the call goes over a limit."""
    session.calls += 1
    limits = rate_limits(policy, session.server, tool)
    if limits and (budget := gateway.rates.spend(limits, gateway.clock.monotonic())):
        return deny(QUOTA_EXHAUSTED, f"`calls_per_minute` of {budget} is used up")
    cap = policy.limits.calls_per_connection
    if cap and session.calls > cap:
        return deny(QUOTA_EXHAUSTED, "`calls_per_connection` is used up")
    return None
