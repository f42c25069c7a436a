"""The launcher, the unprivileged process that reads every message: its start and its stop."""

import contextlib
import functools
import gc
import logging
import signal
import socket
import sys
from collections.abc import Callable, Coroutine
from typing import NamedTuple

import anyio
from anyio.abc import TaskGroup

from ecl_sidecar import linux
from ecl_sidecar.claim.launch import Launch
from ecl_sidecar.claim.model import Telemetry
from ecl_sidecar.clock import Clock
from ecl_sidecar.control.listener import serve_operator
from ecl_sidecar.decision.policy import Policies
from ecl_sidecar.errors import Problem
from ecl_sidecar.evidence.aio import ConcurrentDisk
from ecl_sidecar.evidence.archive import Archive, Item
from ecl_sidecar.evidence.ballast import Ballast
from ecl_sidecar.evidence.disk import Disk
from ecl_sidecar.evidence.store import BLANKS, Store
from ecl_sidecar.evidence.summary import control_summary
from ecl_sidecar.gateway.context import Backends, Gateway
from ecl_sidecar.gateway.listener import AgentListener
from ecl_sidecar.gateway.pruner import prune_forever
from ecl_sidecar.instance import Instance
from ecl_sidecar.upstream.connector import connector
from ecl_sidecar.upstream.known_secrets import KnownSecrets
from ecl_sidecar.upstream.stderr_log import StderrLog
from ecl_sidecar.upstream.stdio import fetch_secrets

DRAIN_SECONDS = 25
_KEEP_MEMORY_SECONDS = 10

log = logging.getLogger(__name__)


class Listeners(NamedTuple):
    agent: socket.socket
    operator: socket.socket
    ready: Callable[[], None]
    """Called once the journals are settled and calls can be taken."""
    idle_seconds: float | None = None
    """Stop after so long without a connection."""


def run(
    instance: Instance, lock: int, spawner: socket.socket, sockets: Listeners | socket.socket
) -> int:
    """`lock` is the evidence folder's. Given one operator's connection, it serves only that."""
    serving = isinstance(sockets, Listeners)
    level = logging.INFO if serving else logging.CRITICAL
    logging.basicConfig(level=logging.WARNING, format="%(levelname)s %(message)s")
    logging.getLogger("ecl_sidecar").setLevel(level)

    linux.return_freed_memory()

    async def main() -> None:
        disk, blanks = (ConcurrentDisk(), BLANKS) if serving else (Disk(), 0)
        gateway = await open_gateway(instance, lock, spawner, disk, Clock(), blanks)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(gateway.store.archive_forever)
            if isinstance(sockets, Listeners):
                with contextlib.suppress(OSError):  # a full or read-only disk has none to hold
                    gateway.store.hold_space(Ballast(instance.evidence))
                tasks.start_soon(prune_forever, gateway)
                tasks.start_soon(_export_forever, gateway)
                tasks.start_soon(_return_memory_forever, gateway)
                await _Service(gateway, sockets, tasks).until_stopped()
            else:
                await serve_operator(gateway, sockets, serving=False)
            tasks.cancel_scope.cancel()
        await gateway.store.close()
        gateway.policies.current().point.close()

    try:
        anyio.run(main, backend_options={"use_uvloop": True})
    except (Problem, OSError) as problem:
        print(f"ecl-sidecar: {problem}", file=sys.stderr, flush=True)
        return 1
    return 0


async def open_gateway(
    instance: Instance, lock: int, spawner: socket.socket, disk: Disk, clock: Clock, blanks: int
) -> Gateway:
    """Settles what an earlier run left before anything else is done (MG1-016)."""
    policies = Policies(instance, clock)
    store = Store(lock, instance.evidence, disk, Archive, policies.current().signer, clock, blanks)
    await store.maintain()
    secrets = functools.partial(fetch_secrets, spawner)

    def refused(server: str, why: str) -> None:
        summary = control_summary("egress-refused", why, clock.wall())
        summary.server = server
        store.queue(Item(summary, b"{}"))

    def reached(server: str, limit: str) -> None:
        log.warning("%s: %s", server, limit)
        backends.limits_reached[server] = limit, clock.wall()

    known = KnownSecrets(instance, spawner, lambda: policies.latest.launches)
    stderr: dict[str, list[StderrLog]] = {}
    connect = connector(instance, spawner, known, refused, reached, stderr)
    backends = Backends(connect, secrets, stderr=stderr)
    return Gateway(instance, policies, store, clock, backends, known)


async def _return_memory_forever(gateway: Gateway) -> None:
    """Large messages come in bursts. Their memory is reused for a while, and then given back."""
    had_large_message = gateway.budgets.had_large_message
    while True:
        await had_large_message.wait()
        had_large_message.clear()
        linux.keep_freed_memory()
        await anyio.sleep(_KEEP_MEMORY_SECONDS)
        gc.collect()
        linux.return_freed_memory()


async def _export_forever(gateway: Gateway) -> None:
    """Runs an exporter for as long as the lock in force asks for that one."""

    def wanted() -> tuple[Telemetry | None, Launch | None]:
        lock = gateway.policies.latest.lock
        return lock.claim.telemetry or None, lock.services.get("telemetry")

    while True:
        settings, collector = running = wanted()
        async with anyio.create_task_group() as tasks:
            if settings:
                from ecl_sidecar.telemetry.exporter import Exporter  # few gateways need it

                parts = gateway.store.queries, gateway.backends.fetch_secrets, gateway.clock
                tasks.start_soon(Exporter(gateway.instance.urn, settings, collector, *parts).run)
            while wanted() == running:
                await gateway.policy_changed.wait()
            tasks.cancel_scope.cancel()


class _Service:
    """Accepts connections on both sockets until a signal comes, and then drains them."""

    def __init__(self, gateway: Gateway, listeners: Listeners, tasks: TaskGroup) -> None:
        self._gateway, self._listeners, self._tasks = gateway, listeners, tasks
        self._agents = AgentListener(gateway)

    async def until_stopped(self) -> None:
        listeners, gateway = self._listeners, self._gateway
        operator = functools.partial(serve_operator, gateway, serving=True)
        with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            self._tasks.start_soon(self._accept, listeners.operator, operator)
            self._tasks.start_soon(gateway.policies.watch)
            self._tasks.start_soon(gateway.known_secrets.prefetch)
            async with anyio.create_task_group() as taking:
                taking.start_soon(self._accept, listeners.agent, self._agents.accept)
                if listeners.idle_seconds:
                    taking.start_soon(self._stop_when_idle, listeners.idle_seconds)
                gc.freeze()  # what is loaded by now never needs collecting
                log.info("serving %s", gateway.instance.agent.name)
                listeners.ready()
                await anext(signals)
                taking.cancel_scope.cancel()
            await self._drain()

    async def _accept(
        self, listener: socket.socket, serve: Callable[[socket.socket], Coroutine[None, None, None]]
    ) -> None:
        listener.setblocking(False)
        while True:
            await anyio.wait_readable(listener)
            try:
                connection, _ = listener.accept()
            except OSError:  # out of descriptors, or the caller has gone
                await anyio.sleep(0.05)
            else:
                self._tasks.start_soon(serve, connection)

    async def _stop_when_idle(self, seconds: float) -> None:
        gateway, idle = self._gateway, 0
        while idle < 2:
            await anyio.sleep(seconds / 2)
            busy = self._agents.count or gateway.approvals.current(gateway.clock.wall())
            idle = 0 if busy else idle + 1
        signal.raise_signal(signal.SIGTERM)

    async def _drain(self) -> None:
        connections = self._agents.connections
        log.info("stopping")
        self._gateway.begin_stop()
        await _until(lambda: not any(each.busy for each in connections), DRAIN_SECONDS)
        for connection in connections:
            connection.withdraw_all()
        await _until(lambda: not any(each.busy for each in connections), 2)
        for connection in connections:
            connection.hang_up()
        await _until(lambda: not connections, 2)


async def _until(done: Callable[[], bool], seconds: float) -> None:
    with anyio.move_on_after(seconds):
        while not done():
            await anyio.sleep(0.01)
