"""The transparent proxy: the only way out for a server whose network is `public` or `hosts`.

Its lookups and connections arrive here (see `spawner/netfilter.py`). A connection is judged by the
address that it is for, and goes to that same address, so no later lookup can change where it ends.
Where a listed name led to a public address, the site that the connection asks for is checked too.
"""

import contextlib
import errno
import logging
import socket
import struct
import time
from collections import Counter
from collections.abc import Callable

import anyio
import anyio.to_thread

from ecl_sidecar.claim.hosts import (
    WEB_PORTS,
    HostRule,
    addresses_of,
    is_public,
    literal_address,
    rules_of,
    zone_of,
)
from ecl_sidecar.claim.launch import Launch
from ecl_sidecar.decision.rate_limits import RateLimiter
from ecl_sidecar.egress import dns
from ecl_sidecar.egress.site_check import SiteCheck, WrongSite
from ecl_sidecar.output.masker import ServerMasker

LOGGED_PER_MINUTE = 20
_CONNECTIONS_PER_SERVER, _CONNECTIONS_TOTAL = 256, 2048
_LOOKUPS_PER_SERVER, _LOOKUPS_TOTAL = 8, 32
_ADDRESSES_KEPT, _CONNECT_SECONDS, _CHUNK = 4096, 30, 64 << 10
_ORIGINAL_DESTINATION = 80
_RESET_ON_CLOSE, _FLUSH_ON_CLOSE = struct.pack("ii", 1, 0), struct.pack("ii", 0, 0)

log = logging.getLogger(__name__)

OnRefusal = Callable[[str, str], None]
"""Given the server, and what it was refused."""


class EgressLimits:
    """The limits and the log of refusals that all proxies share. They outlast a server."""

    def __init__(self, on_refusal: OnRefusal | None = None) -> None:
        self._on_refusal = on_refusal
        self._rates = RateLimiter()
        self._suppressed: Counter[str] = Counter()
        self.open = 0
        self.lookups = anyio.CapacityLimiter(_LOOKUPS_TOTAL)

    def try_spend(self, budget: str, per_minute: int) -> bool:
        now = time.monotonic_ns()
        if not self._rates.left(budget, per_minute, now):
            return False
        self._rates.spend({budget: per_minute}, now)
        return True

    def refused(self, server: str, why: str) -> None:
        if not self.try_spend(server, LOGGED_PER_MINUTE):
            self._suppressed[server] += 1
        else:
            self.log_suppressed(server)
            self._log(server, why)

    def log_suppressed(self, server: str) -> None:
        if count := self._suppressed.pop(server, 0):
            self._log(server, f"{count} more lookups or connections were refused.")

    def _log(self, server: str, why: str) -> None:
        log.warning("egress of %s: %s", server, why)
        if self._on_refusal:
            self._on_refusal(server, why)


class EgressProxy:
    """The proxy and DNS responder of one running server."""

    def __init__(self, egress: EgressLimits, launch: Launch, masker: ServerMasker) -> None:
        self._egress, self._server = egress, launch.name
        self._rules = rules_of(launch.hosts) if launch.network == "hosts" else None
        self._masker, self._zones = masker, launch.private_hosts or {}
        self._names: dict[str, dict[tuple[HostRule, ...], str]] = {}
        """By address: the rules of the names that led to it, the latest last."""

    async def serve(self, connections: socket.socket, lookups: socket.socket) -> None:
        connections.setblocking(False)
        lookups.setblocking(False)
        try:
            async with anyio.create_task_group() as self._tasks:
                self._tasks.start_soon(self._serve_dns, lookups)
                await self._serve_tcp(connections)
        finally:
            self._egress.log_suppressed(self._server)

    def _refuse(self, what: str, why: str) -> None:
        self._egress.refused(self._server, f"{self._masker.latest.text(what)} was refused: {why}.")

    def _rules_for(self, name: str) -> tuple[HostRule, ...]:
        return tuple(rule for rule in self._rules or () if rule.covers(name))

    def _opens(self, rule: HostRule, address: str) -> bool:
        """Only an entry that the review found to be private opens such an address."""
        zone = self._zones.get(rule.entry)
        return is_public(address) or (zone is not None and zone == zone_of(address))

    async def _serve_dns(self, lookups: socket.socket) -> None:
        slots = anyio.Semaphore(_LOOKUPS_PER_SERVER)

        async def answer(question: dns.Question, asker: tuple[str, int]) -> None:
            with contextlib.suppress(OSError):
                lookups.sendto(await self._look_up(question), asker)
            slots.release()

        while True:
            await anyio.wait_readable(lookups)
            with contextlib.suppress(OSError):
                packet, asker = lookups.recvfrom(512)
                if question := dns.read_question(packet):
                    await slots.acquire()
                    self._tasks.start_soon(answer, question, asker)

    async def _look_up(self, question: dns.Question) -> bytes:
        """A name that is not listed never reaches the real resolver, where it could carry data."""
        name, rules = question.name, self._rules_for(question.name)
        if not question.wants_addresses:
            return question.answer(dns.FOUND)
        if self._rules is not None and not rules:
            self._refuse(name, "it is not in `hosts`")
            return question.answer(dns.NO_SUCH_NAME)
        try:
            found = await anyio.to_thread.run_sync(
                addresses_of, name, abandon_on_cancel=True, limiter=self._egress.lookups
            )
        except OSError as error:
            temporary = error.errno == socket.EAI_AGAIN
            return question.answer(dns.TRY_AGAIN if temporary else dns.NO_SUCH_NAME)
        usable = [a for a in found if is_public(a) or any(self._opens(e, a) for e in rules)]
        if not usable:
            self._refuse(name, f"it resolves to {found[0]}, which is not public")
            return question.answer(dns.NO_SUCH_NAME)
        for address in usable:
            names = self._names[address] = self._names.pop(address, {})
            names.pop(rules, None)
            names[rules] = name
            if len(self._names) > _ADDRESSES_KEPT:
                del self._names[next(iter(self._names))]
        return question.answer(dns.FOUND, usable)

    async def _serve_tcp(self, listener: socket.socket) -> None:
        slots = anyio.Semaphore(_CONNECTIONS_PER_SERVER)

        async def carry(inner: socket.socket) -> None:
            with inner, contextlib.suppress(OSError):
                _prepare(inner)
                await self._connect(inner)
            slots.release()

        while True:
            await slots.acquire()
            await anyio.wait_readable(listener)
            try:
                self._tasks.start_soon(carry, listener.accept()[0])
            except OSError:  # out of descriptors, or the server has given up
                slots.release()
                await anyio.sleep(0.05)

    async def _connect(self, inner: socket.socket) -> None:
        destination = inner.getsockopt(socket.SOL_IP, _ORIGINAL_DESTINATION, 16)
        address, port = socket.inet_ntoa(destination[4:8]), int.from_bytes(destination[2:4])
        name = next(reversed(self._names.get(address, {}).values()), address)
        rule = self._rule_for(address, port)
        if why := self._why_refused(address, rule):
            self._refuse(f"{name}:{port}", why)
            return
        shared = rule and is_public(address) and not self._lists(address, port)
        passed = self._site_check(name, port) if shared else bytes
        # A service on `localhost` may listen on either family's address.
        places = [address, "::1"] if rule and rule.host == "localhost" else [address]
        self._egress.open += 1
        try:
            for place in places:
                with socket.socket(socket.AF_INET6 if ":" in place else socket.AF_INET) as outer:
                    _prepare(outer)
                    if outer.connect_ex((place, port)) not in (0, errno.EINPROGRESS):
                        continue
                    with anyio.fail_after(_CONNECT_SECONDS):
                        await anyio.wait_writable(outer)
                    if not outer.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                        await _relay(inner, outer, passed)
                        return
        finally:
            self._egress.open -= 1

    def _lists(self, name: str, port: int) -> bool:
        return any(port in rule.ports for rule in self._rules_for(name))

    def _rule_for(self, address: str, port: int) -> HostRule | None:
        literal = [rule for rule in self._rules or () if literal_address(rule.host) == address]
        rules = (rule for way in (*reversed(self._names.get(address, {})), literal) for rule in way)
        return next((e for e in rules if port in e.ports and self._opens(e, address)), None)

    def _site_check(self, name: str, port: int) -> Callable[[bytes], bytes]:
        check = SiteCheck(lambda asked: self._lists(asked, port), port in WEB_PORTS)

        def passed(data: bytes) -> bytes:
            try:
                return check.passed(data)
            except WrongSite as wrong:
                why = "it is not in `hosts`" if wrong.name else "it names no site in TLS or HTTP"
                self._refuse(f"{wrong.name or name}:{port}", why)
                raise ConnectionAbortedError from None

        return passed

    def _why_refused(self, address: str, rule: HostRule | None) -> str | None:
        if not (rule or is_public(address)):
            return "that address is not public"
        if is_public(address) and _is_own(address):
            return "that address is this machine's own"
        if self._egress.open >= _CONNECTIONS_TOTAL:
            return f"the servers have {_CONNECTIONS_TOTAL} connections open"
        if rule is None:
            return None if self._rules is None else "it is not in `hosts`"
        if not self._egress.try_spend(f"{self._server} {rule.entry}", rule.per_minute):
            return f"{rule.entry} has had its {rule.per_minute} connections a minute"
        return None


def _is_own(address: str) -> bool:
    """Whether it is this machine's. Binding also finds local routes, which no interface lists."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        try:
            probe.bind((address, 0))
            probe.connect((address, 9))  # sends nothing; `ip_nonlocal_bind` lets any bind succeed
        except OSError as error:
            return error.errno not in (errno.EADDRNOTAVAIL, errno.ENETUNREACH, errno.EINVAL)
    return True


def _prepare(end: socket.socket) -> None:
    """Until both sides have finished, closing resets, so a cut stream never looks complete."""
    end.setblocking(False)
    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)


async def _relay(
    inner: socket.socket, outer: socket.socket, passed: Callable[[bytes], bytes]
) -> None:
    async def pump(source: socket.socket, sink: socket.socket) -> None:
        try:
            while True:
                await anyio.wait_readable(source)
                data = source.recv(_CHUNK)
                rest = memoryview(passed(data) if source is inner else data)
                if not data:
                    sink.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _FLUSH_ON_CLOSE)
                    return sink.shutdown(socket.SHUT_WR)
                while rest:
                    try:
                        rest = rest[sink.send(rest) :]
                    except BlockingIOError:
                        await anyio.wait_writable(sink)
        except OSError:
            both.cancel_scope.cancel()

    async with anyio.create_task_group() as both:
        both.start_soon(pump, inner, outer)
        both.start_soon(pump, outer, inner)
