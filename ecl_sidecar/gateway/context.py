"""What all the connections of one launcher have in common."""

from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from ecl_sidecar.clock import Clock
from ecl_sidecar.decision.approvals import Approvals
from ecl_sidecar.decision.policy import Policies, Policy
from ecl_sidecar.decision.rate_limits import RateLimiter
from ecl_sidecar.decision.remote import ServiceClient
from ecl_sidecar.decision.replay import ReplayCache
from ecl_sidecar.decision.uses import UseCounter
from ecl_sidecar.ecl.canonical import Json, canonical, digest
from ecl_sidecar.ecl.timestamps import instant
from ecl_sidecar.evidence.archive import Item
from ecl_sidecar.evidence.store import Store
from ecl_sidecar.evidence.summary import control_summary
from ecl_sidecar.gateway.pipeline.bind import Task
from ecl_sidecar.gateway.pruner import Pruner
from ecl_sidecar.gateway.token_bucket import Allowance
from ecl_sidecar.instance import Instance
from ecl_sidecar.upstream.known_secrets import KnownSecrets
from ecl_sidecar.upstream.server import Upstream
from ecl_sidecar.upstream.transport import Connect, FetchSecrets


@dataclass(eq=False)
class Session:
    """One connection, as the pipeline and the operator see it."""

    id: str
    server: str
    since: str
    caller: Json
    """A reference to what the kernel said of the other end."""
    upstream: Upstream
    tell: Callable[[Json], None]
    """Sends the agent a notification, if it can go at once."""
    gone: Callable[[], bool]
    policy_changed: Callable[[Policy], None]
    calls: int = 0
    tasks: dict[str, Task] = field(default_factory=dict)


@dataclass(eq=False)
class Gateway:
    instance: Instance
    policies: Policies
    store: Store
    clock: Clock
    connect: Connect
    fetch_secrets: FetchSecrets
    known_secrets: KnownSecrets
    sessions: set[Session] = field(default_factory=set)
    uses: UseCounter = field(default_factory=UseCounter)
    used_proofs: ReplayCache = field(default_factory=ReplayCache)
    service_clients: dict[str, ServiceClient] = field(default_factory=dict)
    rates: RateLimiter = field(default_factory=RateLimiter)
    approvals: Approvals = field(default_factory=Approvals)
    refusals: Allowance = field(default_factory=lambda: Allowance(60))
    evidence_bytes: Allowance = field(default_factory=lambda: Allowance(3600))
    server_news: dict[str, str] = field(default_factory=dict)
    """By server: why it last failed to start, or how it differs from its review."""
    open_bytes: int = 0
    """Of the calls that all the connections hold."""
    stopping: bool = False

    def __post_init__(self) -> None:
        self.pruner = Pruner(self.policies, self.store, self.clock)
        self.policies.on_change = self.adopt
        self.adopt(self.policies.current())

    def adopt(self, policy: Policy) -> None:
        self.store.signer = policy.signer
        self.server_news.clear()
        self.pruner.look_again()
        for item in _policy_entries(policy, self.clock.wall()):
            self.store.queue(item)
        for session in self.sessions:
            session.policy_changed(policy)


def _policy_entries(policy: Policy, now: int) -> list[Item]:
    """The trust policy and the lock as chain entries. Ids are digests, so each is entered once."""
    trust, lock = policy.trust.document, policy.lock
    why = f"Version {trust['version']} of the trust policy is in force."
    items = [_change("trust-policy", why, now, trust)]
    if not policy.problem:
        why = f"Version {lock.version} of the lock is in force."
        body = msgspec.to_builtins(lock)
        at = instant(lock.reviewed_at)
        items.append(_change("review", why, at, body, by=lock.reviewed_by))
    return items


def _change(outcome: str, why: str, at: int, document: Json, by: str | None = None) -> Item:
    body = canonical(document)
    summary = control_summary(outcome, why, at)
    summary.id, summary.by = digest(body)["value"][:24], by
    return Item(summary, body)
