"""The real gateway in this process, with a simulated disk, clock and server.

    with Rig() as rig:
        rig.disk.when("flush", "prepared", lambda: rig.clock.advance(60))
        assert code_of(rig.call("echo", text="hi")) == -31006
        assert rig.server.received == []

Its event loop runs in another thread. When it closes, all its evidence is checked.
"""

import contextlib
import functools
import itertools
import json
import math
import os
import shutil
import socket
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import anyio
import anyio.from_thread
import msgspec

from ecl_sidecar import launcher
from ecl_sidecar.admin.install.init import create_instance
from ecl_sidecar.admin.review.launch_plan import plan_launch
from ecl_sidecar.admin.review.workflow import Review
from ecl_sidecar.claim.lock import write_lock
from ecl_sidecar.claim.survey import Survey
from ecl_sidecar.clock import Clock
from ecl_sidecar.control.handlers import Operator, handle
from ecl_sidecar.ecl.canonical import canonical, verbatim
from ecl_sidecar.ecl.models.common import Digest, PinnedResource
from ecl_sidecar.ecl.timestamps import SECOND
from ecl_sidecar.ecl.trust import Trust
from ecl_sidecar.ecl.verification import verify_exchange
from ecl_sidecar.evidence.entries import RECORD_VERSION, History
from ecl_sidecar.evidence.queries import Stored
from ecl_sidecar.files import lock_folder
from ecl_sidecar.gateway.connection import Connection
from ecl_sidecar.gateway.context import Backends
from ecl_sidecar.gateway.pipeline.call import handle_call
from ecl_sidecar.gateway.request import read_message
from ecl_sidecar.keystore.keys import read_trust_policy
from ecl_sidecar.output.masker import Masker, ServerMasker
from ecl_sidecar.paths import Layout
from ecl_sidecar.spawner.main import prepare_folders
from ecl_sidecar.wire.channel import Channel
from harness import schemas
from harness.client import META, NS, PATIENCE
from harness.storage import CHECKPOINT, SimulatedDisk

TOOLS = [{"name": name, "inputSchema": {"type": "object"}} for name in ("echo", "asks", "denied")]
CLAIM = """\
format = 1
[servers.p]
command = ["/bin/true"]
grant = "allow"
tools = { asks = "ask", denied = "deny" }
"""
"""The command is never run. `Rig(CLAIM + more)` adds tables, such as `[limits]`."""

_CALLER = PinnedResource(uri="urn:test:caller", digest=Digest.of(b"caller"))


class StillClock(Clock):
    """It moves only when the test moves it."""

    def __init__(self):
        self.now, self.uptime = super().wall(), 0

    def wall(self):
        return self.now

    def monotonic(self):
        return self.uptime

    def advance(self, seconds):
        self.uptime += round(seconds * 1e6) * 1000
        self.step(seconds)

    def step(self, seconds):
        """Sets the wall clock alone."""
        self.now += round(seconds * 1e6) * 1000


class Server:
    """`received` holds every call. A test may replace the three methods."""

    def __init__(self):
        self.received = []

    def opening(self):
        """Runs before the gateway's last check, as a slow connection would."""

    def written(self):
        """Runs when the call has arrived, before the write returns."""

    async def answer(self, call):
        """The result. None makes the server exit."""
        return {"content": [{"type": "text", "text": call["params"]["arguments"].get("text", "")}]}


def masker_without_secrets():
    """For a transport that a test stands in for."""
    masker = Masker("test")

    async def source():
        return masker

    return ServerMasker("p", masker, source)


class _Wire:
    """A `Transport` to a `Server`."""

    def __init__(self, server, tasks):
        self._server, self._tasks, self.masker = server, tasks, masker_without_secrets()
        self._lines, self._incoming = anyio.create_memory_object_stream(math.inf)

    def is_ready(self):
        return True

    async def ready(self):
        pass

    async def send(self, message, line, last_check=None):
        if is_call := message["method"] == "tools/call":
            self._server.opening()
        if last_check:
            last_check()
        if is_call:
            self._server.received.append(json.loads(line))
            self._server.written()
            self._tasks.start_soon(self._answer, message)
        elif message["method"] == "tools/list":
            self._reply(message, {"tools": TOOLS, "ttlMs": 0, "cacheScope": "private"})

    async def _answer(self, call):
        result = await self._server.answer(call)
        self.hang_up() if result is None else self._reply(call, result)

    def _reply(self, request, result):
        usual = {"resultType": "complete"}
        usual["_meta"] = {NS + "serverInfo": {"name": "rig", "version": "1"}}
        with contextlib.suppress(anyio.ClosedResourceError):
            response = {"jsonrpc": "2.0", "id": request["id"], "result": usual | result}
            self._lines.send_nowait(verbatim(response))

    async def receive(self):
        try:
            return await self._incoming.receive()
        except anyio.EndOfStream:
            raise EOFError from None

    def hang_up(self):
        self._lines.close()

    async def ending(self):
        self.hang_up()
        self._incoming.close()
        return "exited with status 1", ""


class Evidence(NamedTuple):
    """One archived exchange, which has passed the schemas and the verifier."""

    summary: dict
    history: History
    record: dict
    report: object

    @property
    def terminal(self):
        return self.record["terminal"]["event"]

    def extension(self, name):
        """Of the terminal event, by a name such as `mcp-binding`."""
        found = self.record["terminal"]["extensions"]
        return next(each for each in found if each["id"] == f"ecl.ext.{name}.v1")


class Rig:
    """`prepare` gets the instance before its review. Nothing is archived until a test looks."""

    def __init__(self, claim=CLAIM, clock=None, *, prepare=None, start=True):
        fast = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
        self.folder = Path(tempfile.mkdtemp(prefix="ecl-rig-", dir=fast))
        self.instance = create_instance(Layout.under(str(self.folder / "gateway")), None, None)
        if prepare:
            prepare(self.instance)
        self.review(claim)
        self.clock, self.server = clock or StillClock(), Server()
        self.secrets = {"TOKEN": "token-of-the-rig"}
        self.evidence_is_sound = True
        self.gateway = None
        self._ids, self._running = itertools.count(1), contextlib.ExitStack()
        self._loop = contextlib.ExitStack()
        self.portal = self._loop.enter_context(anyio.from_thread.start_blocking_portal())
        if start:
            self.start()

    def review(self, claim):
        self.instance.claim_file.write_text(claim)
        tools = {each["name"]: canonical(each).decode() for each in TOOLS}
        survey = Survey(era="modern", name="rig", version="1", tools=tools)
        with Review.opened(self.instance) as review:
            for name, server in review.draft.claim.servers.items():
                review.seen[name] = plan_launch(self.instance, name, server, None), survey
            write_lock(self.instance, review.proposal())  # `accept` would start a real launcher

    def start(self, *hooks):
        """Takes the lock and recovers, on a new `disk` that has these hooks."""
        prepare_folders(self.instance)
        lock = lock_folder(self.instance.evidence)
        self._running.callback(os.close, lock)
        self.disk = SimulatedDisk(self.instance.evidence)
        self.disk.hooks += hooks
        self._running.enter_context(self.portal.wrap_async_context_manager(self._serving(lock)))

    @contextlib.asynccontextmanager
    async def _serving(self, lock):
        async def connect(launch, max_bytes, tasks):
            return _Wire(self.server, tasks)

        async def fetch_secrets(launch):
            return self.secrets

        with mock.patch.object(launcher, "Archive", self.disk.archive), socket.socket() as spawner:
            gateway = await launcher.open_gateway(
                self.instance, lock, spawner, self.disk, self.clock, blanks=16
            )
        gateway.backends, self.gateway = Backends(connect, fetch_secrets), gateway
        ours, theirs = socket.socketpair()
        channel = Channel(ours.fileno(), ours.detach(), 1 << 20)
        async with anyio.create_task_group() as tasks:
            self.connection = Connection(gateway, channel, "p", _CALLER, tasks).state
            try:
                yield
            finally:
                tasks.cancel_scope.cancel()
                channel.close()
                theirs.close()
        await gateway.store.close()
        gateway.policies.current().point.close()

    def stop(self):
        self._running.close()
        self.gateway = None

    def restart(self, image=None, *hooks):
        """In good order or, given a `disk.image`, as after the crash that left those files."""
        self.stop()
        if image is not None:
            self.restore(image)
        self.start(*hooks)

    def restore(self, image):
        shutil.rmtree(self.instance.evidence)
        self.instance.evidence.mkdir(0o700)
        (self.instance.evidence / CHECKPOINT).unlink(missing_ok=True)
        for name, data in image.items():
            path = self.instance.evidence / name
            path.parent.mkdir(0o700, exist_ok=True)
            path.write_bytes(data)

    def begin(self, tool="echo", /, **arguments):
        """A `concurrent.futures.Future` of the response."""
        params = {"name": tool, "arguments": arguments, "_meta": META}
        call = {"jsonrpc": "2.0", "id": next(self._ids), "method": "tools/call", "params": params}
        call = read_message(json.dumps(call).encode())
        return self.portal.start_task_soon(handle_call, self.gateway, self.connection, call)

    def call(self, tool="echo", /, **arguments):
        return self.begin(tool, **arguments).result(PATIENCE)

    def call_and_approve(self, tool="asks", /, **arguments):
        return self.approve(self.begin(tool, **arguments))

    def approve(self, response):
        """Approves whatever comes to wait for that, until this call ends."""
        deadline = time.monotonic() + PATIENCE
        while not response.done():
            assert time.monotonic() < deadline
            for each in self.ask("pending", []):
                shown = Digest.of(each["text"].encode()).value
                self.ask("answer", each["id"], "approve", shown, each["shown_at"])
        return response.result()

    def ask(self, tag, *arguments, by="root"):
        """A request of the operator's API, and its reply as JSON. An entry stays a `Stored`."""
        reply = self.portal.call(handle, self.gateway, Operator(by, True), tag, arguments)
        return reply if isinstance(reply, Stored) else json.loads(msgspec.json.encode(reply))

    def maintain(self):
        self.portal.call(self.gateway.store.maintain)

    def evidence(self):
        """Every exchange, oldest first."""
        rows = self.ask("log", {"kind": "call", "last": 10_000})
        return [self._checked(row, self.ask("find", row["id"]).body()) for row in rows]

    def last(self):
        return self.evidence()[-1]

    def _checked(self, row, body):
        history = History.of(row["id"], body)
        record, bundle = history.record(), history.bundle()
        if record["schema_version"] == RECORD_VERSION:
            schemas.check_record(record)
        schemas.check_bundle(bundle)
        texts = verbatim(record), verbatim(bundle)
        at = max(self.clock.wall(), time.time_ns()) + 86_400 * SECOND
        report = verify_exchange(*texts, Trust(self._trust, [], at))
        assert report.passed, (report.primary, row)
        return Evidence(row, history, record, report)

    @functools.cached_property
    def _trust(self):
        return read_trust_policy(self.instance)

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        try:
            if self.gateway and self.evidence_is_sound and kind is None:
                self.disk.hooks.clear()
                self.evidence()
        finally:
            self.stop()
            self.portal.call(self.portal.stop, True)
            self._loop.close()
            shutil.rmtree(self.folder)
