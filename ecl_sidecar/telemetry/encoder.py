"""The child process that turns entries into OTLP, so that calls never wait for that (OE1-002)."""

import contextlib
import gc
import os
import signal
from multiprocessing.connection import Connection, Pipe

import anyio.to_thread
import msgspec

from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.errors import Problem
from ecl_sidecar.evidence.entries import Damaged
from ecl_sidecar.evidence.queries import Stored
from ecl_sidecar.linux import close_all_but
from ecl_sidecar.process import fork
from ecl_sidecar.telemetry import otlp, records

_UNREADABLE = (Problem, Damaged, ValueError, LookupError, TypeError, RecursionError)


class Batch(msgspec.Struct):
    entries: list[Stored]
    head: Json | None
    declared: list[str]
    gateway: str
    now: int
    for_file: bool


class Encoded(msgspec.Struct):
    data: bytes
    damaged: list[int]
    """The positions of the entries that could not be read."""


def encode(batch: Batch) -> Encoded:
    by_id, damaged = {}, []
    for stored in batch.entries:
        try:
            for signed in records.signed_objects(stored):
                record = records.log_record(signed, batch.declared, batch.now)
                by_id[record.attributes["ecl.object.id"]] = record  # an approval is in two entries
        except _UNREADABLE:
            damaged.append(stored.position)
    found = list(by_id.values())
    with contextlib.suppress(*_UNREADABLE):  # `verify` reports a damaged head
        found.append(records.head_record(batch.head or {}, batch.now))
    as_bytes = otlp.as_json_line if batch.for_file else otlp.as_request
    return Encoded(as_bytes(found, batch.gateway), damaged)


class Encoder:
    """Runs `encode` in its child, which lives until `close`."""

    def __init__(self) -> None:
        self._pipe, theirs = Pipe()
        with theirs:
            self._pid = fork(lambda: _serve(theirs))

    async def encode(self, batch: Batch) -> Encoded:
        """Raises OSError or EOFError if the child has ended."""

        def ask() -> Encoded:
            self._pipe.send_bytes(msgspec.msgpack.encode(batch))
            return msgspec.msgpack.decode(self._pipe.recv_bytes(), type=Encoded)

        return await anyio.to_thread.run_sync(ask, abandon_on_cancel=True)

    async def close(self) -> None:
        os.kill(self._pid, signal.SIGKILL)
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(os.waitpid, self._pid, 0)


def _serve(parent: Connection) -> None:
    gc.freeze()  # finalizers would close descriptors that are no longer theirs
    signal.set_wakeup_fd(-1)
    close_all_but(parent.fileno())
    os.nice(10)
    with contextlib.suppress(EOFError, OSError):
        while True:
            batch = msgspec.msgpack.decode(parent.recv_bytes(), type=Batch)
            parent.send_bytes(msgspec.msgpack.encode(encode(batch)))
