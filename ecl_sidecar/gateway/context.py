"""The state that the launcher's connections share, and what the pipeline sees of each one."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import anyio

from ecl_sidecar.claim.lock import Launch
from ecl_sidecar.clock import Clock
from ecl_sidecar.decision.policy import Policies, Policy
from ecl_sidecar.decision.remote import FetchSecrets, ServiceClient
from ecl_sidecar.decision.replay import ReplayCache
from ecl_sidecar.decision.uses import UseCounter
from ecl_sidecar.decision.verdict import HALTED, STOPPING, Verdict, deny
from ecl_sidecar.ecl.canonical import Json, canonical
from ecl_sidecar.ecl.models.common import Digest, PinnedResource
from ecl_sidecar.ecl.timestamps import instant
from ecl_sidecar.evidence.archive import Item
from ecl_sidecar.evidence.store import Store
from ecl_sidecar.evidence.summary import control_summary
from ecl_sidecar.gateway.budgets import Budgets
from ecl_sidecar.gateway.pending import Approvals
from ecl_sidecar.instance import Instance
from ecl_sidecar.upstream.known_secrets import KnownSecrets
from ecl_sidecar.upstream.server import Upstream
from ecl_sidecar.upstream.stderr_log import StderrLog
from ecl_sidecar.upstream.transport import Connect

_MOST_TASKS, _LONGEST_TASK_ID = 10_000, 4096


class Task(NamedTuple):
    """What an MCP task inherits from the call that made it."""

    tool: str
    target: str


@dataclass(eq=False)
class ConnectionState:
    """One agent connection, as the pipeline and the operator see it."""

    id: str
    server: str
    since: str
    caller: PinnedResource
    """A reference to what the kernel said of the other end."""
    upstream: Upstream
    notify: Callable[[Json], None]
    """Sends the agent a notification, if it can go at once."""
    is_gone: Callable[[], bool]
    """Also withdraws each call whose cancellation has arrived and was not yet read."""
    on_policy_change: Callable[[Policy], None]
    calls: int = 0
    tasks: dict[str, Task] = field(default_factory=dict)

    def remember_task(self, task_id: object, task: Task) -> None:
        if isinstance(task_id, str) and len(task_id) <= _LONGEST_TASK_ID:
            self.tasks.setdefault(task_id, task)
            if len(self.tasks) > _MOST_TASKS:
                del self.tasks[next(iter(self.tasks))]


@dataclass(eq=False)
class Backends:
    """The way to servers and outside services, and what `status` reports of each server."""

    connect: Connect
    fetch_secrets: FetchSecrets
    problems: dict[str, str] = field(default_factory=dict)
    """Why it last failed to start, or how it differs from its review."""
    limits_reached: dict[str, tuple[str, int]] = field(default_factory=dict)
    """The last limit that it reached, and when."""
    stderr: dict[str, list[StderrLog]] = field(default_factory=dict)
    _services: dict[str, ServiceClient] = field(default_factory=dict)

    def service(self, launch: Launch) -> ServiceClient:
        """The client of a decision service, or of a source of proofs, as last reviewed."""
        if (client := self._services.get(launch.name)) is None or client.launch != launch:
            if client:
                client.http.close()
            client = self._services[launch.name] = ServiceClient(launch, self.fetch_secrets)
        return client


class Gateway:
    """The launcher's long-lived parts. Each kind of state has one owner, which is named here."""

    def __init__(
        self,
        instance: Instance,
        policies: Policies,
        store: Store,
        clock: Clock,
        backends: Backends,
        known_secrets: KnownSecrets,
    ) -> None:
        self.instance, self.clock, self.backends = instance, clock, backends
        self.policies = policies  # the lock and the trust policy
        self.store = store  # the evidence; halts, timed approvals, unknown outcomes and quarantine
        self.known_secrets = known_secrets  # MG1-009
        self.approvals = Approvals()  # calls that wait for the operator
        self.budgets = Budgets(clock)  # limits on rates and memory
        self.uses, self.used_proofs = UseCounter(), ReplayCache()  # MG1-005, MG1-013
        self.connections: set[ConnectionState] = set()
        self.policy_changed = anyio.Event()
        policies.on_change = self._adopt
        self._adopt(policies.current())

    def stop_verdict(self) -> Verdict | None:
        """The denial that every new call gets while the gateway is halted or stopping."""
        if halt := self.store.state.halt:
            return deny(HALTED, f"{halt.by} halted the gateway")
        return deny(STOPPING, "the gateway is stopping") if self.budgets.closed else None

    def begin_stop(self) -> None:
        """Calls in flight may finish. New ones are denied, and none goes on waiting."""
        self.budgets.close()  # which is also what `stop_verdict` reads
        for pending in self.approvals.waiting(self.clock.wall()):
            self.approvals.withdraw(pending)

    def _adopt(self, policy: Policy) -> None:
        self.store.signer = policy.signer
        self.backends.problems.clear()
        self.backends.limits_reached.clear()
        self.policy_changed.set()
        self.policy_changed = anyio.Event()
        trust, lock = policy.trust.document, policy.lock
        why = f"Version {trust.version} of the trust policy is in force."
        self._record_version("trust-policy", why, self.clock.wall(), trust)
        if not policy.problem:
            why = f"Version {lock.version} of the lock is in force. {lock.reviewed_by} signed it."
            at = instant(lock.reviewed_at)
            self._record_version("review", why, at, policy.signed_lock, lock.reviewed_by)
        for connection in self.connections:
            connection.on_policy_change(policy)

    def _record_version(
        self, outcome: str, why: str, at: int, document: object, by: str | None = None
    ) -> None:
        """The entry's id is the document's digest, so each version enters the chain once."""
        body, summary = canonical(document), control_summary(outcome, why, at)
        summary.id, summary.by = Digest.of(body).value[:24], by
        self.store.queue(Item(summary, body))
