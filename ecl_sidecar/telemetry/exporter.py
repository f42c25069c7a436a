"""The exporter: it follows the archive, and moves its cursor once a batch has been delivered."""

import logging
import os
import stat
from pathlib import Path

import anyio
from anyio.to_thread import run_sync
from msgspec.structs import replace

from ecl_sidecar.claim.launch import Launch
from ecl_sidecar.claim.model import MIB, Telemetry
from ecl_sidecar.clock import Clock
from ecl_sidecar.decision.remote import FetchSecrets
from ecl_sidecar.ecl.timestamps import timestamp
from ecl_sidecar.errors import Problem
from ecl_sidecar.evidence.queries import Queries
from ecl_sidecar.files import flush_folder
from ecl_sidecar.telemetry import otlp
from ecl_sidecar.telemetry.cursor import Cursor, read_cursor, write_cursor
from ecl_sidecar.telemetry.encoder import Batch, Encoder
from ecl_sidecar.upstream.http.credentials import filled
from ecl_sidecar.wire import https
from ecl_sidecar.wire.rpc import member

_BATCH_ENTRIES = 100
"""About 1 MiB of records, well within the 4 MiB that collectors commonly take."""
_POLL_SECONDS, _LONGEST_PAUSE_SECONDS, _REQUEST_SECONDS = 1, 60, 30
_LEFT_FREE = 256 * MIB
"""The file may share a disk with the evidence, whose room it must not take (OE1-002)."""

log = logging.getLogger(__name__)


class Exporter:
    """Exports under one lock's settings. `launch` is the collector, or None for a file."""

    def __init__(
        self,
        gateway: str,
        settings: Telemetry,
        launch: Launch | None,
        queries: Queries,
        fetch_secrets: FetchSecrets,
        clock: Clock,
    ) -> None:
        self._gateway, self._settings, self._launch = gateway, settings, launch
        self._queries, self._fetch_secrets, self._clock = queries, fetch_secrets, clock
        self._encoder: Encoder | None = None
        self._collector: tuple[https.Client, dict[str, str]] | None = None
        self._retry_after = 0

    async def run(self) -> None:
        """Until cancelled. No failure of it reaches the gateway."""
        pause, last_problem = _POLL_SECONDS, None
        try:
            while True:
                try:
                    if not await self._export_batch():
                        await anyio.sleep(_POLL_SECONDS)
                    pause, last_problem = _POLL_SECONDS, None
                except Exception as error:
                    await self._close()  # which also has the secrets fetched anew
                    if (problem := _describe(error)) != last_problem:
                        log.warning("telemetry waits: %s", last_problem := problem)
                        await run_sync(self._store_problem, problem)
                    await anyio.sleep(max(pause, self._retry_after))
                    pause, self._retry_after = min(2 * pause, _LONGEST_PAUSE_SECONDS), 0
        finally:
            await self._close()

    async def _export_batch(self) -> bool:
        """Whether more entries may be waiting."""
        queries = self._queries
        cursor = await run_sync(read_cursor, queries)
        if not (entries := (await run_sync(queries.page, cursor.position))[:_BATCH_ENTRIES]):
            return False
        if self._encoder is None:
            if self._launch:
                await run_sync(otlp.load_protobuf)
            self._encoder = Encoder()
        head, now, file = await run_sync(queries.head), self._clock.wall(), self._settings.file
        batch = Batch(entries, head, list(self._settings.declare), self._gateway, now, bool(file))
        encoded, lost = await self._encoder.encode(batch), None
        if file:
            await run_sync(_append, Path(file), encoded.data)
        elif rejected := await self._post(encoded.data):  # OTLP forbids sending these again
            lost = f"the collector rejected {rejected} records"
        if encoded.damaged:
            lost = f"entry {encoded.damaged[0]} of the archive is damaged"
        if lost:
            log.error("telemetry is incomplete: %s", lost := f"at {timestamp(now)[:19]}Z {lost}")
        last = entries[-1]
        moved = Cursor(position=last.position, link=last.link.hex(), lost=lost or cursor.lost)
        with anyio.CancelScope(shield=True):
            await run_sync(write_cursor, queries, moved)
        return last.position < (member(head, "head", "length") or 0)

    async def _post(self, body: bytes) -> int:
        """Returns how many records the collector rejected."""
        with anyio.fail_after(_REQUEST_SECONDS):
            client, headers = self._collector = self._collector or await self._connect()
            async with client.stream("POST", headers | otlp.HEADERS, body) as response:
                if not 200 <= response.status < 300:
                    wait = response.headers.get("retry-after", "")[:9]
                    self._retry_after = min(int(wait), 3600) if wait.isdecimal() else 0
                    raise https.Failure(f"answered with HTTP {response.status}")
                answer = await response.read(MIB)
        try:
            return 0 if answer.strip() == b"{}" else otlp.rejected_in(answer)
        except ValueError:
            raise https.Failure("did not answer in OTLP") from None

    async def _connect(self) -> tuple[https.Client, dict[str, str]]:
        if not (self._launch and (remote := self._launch.remote)):
            raise Problem("The lock names no collector.", "Run `ecl-sidecar review`.")
        url, headers, proxy = filled(remote, await self._fetch_secrets(self._launch))
        return https.Client(url, remote.anchors, proxy=proxy, decompress=True), headers

    def _store_problem(self, problem: str) -> None:
        try:
            write_cursor(self._queries, replace(read_cursor(self._queries), problem=problem))
        except (Problem, OSError) as error:
            log.warning("the telemetry's cursor cannot be written: %s", error)

    async def _close(self) -> None:
        encoder, collector = self._encoder, self._collector
        self._encoder = self._collector = None
        if collector:
            collector[0].close()
        if encoder:
            await encoder.close()


def _describe(error: Exception) -> str:
    if isinstance(error, https.Failure):
        return f"The collector {error}."
    if isinstance(error, TimeoutError):
        return f"The collector did not answer within {_REQUEST_SECONDS} s."
    if isinstance(error, OSError):
        return f"{error.filename or 'The export'}: {error.strerror}."
    return str(error) if isinstance(error, Problem) else f"It failed with {type(error).__name__}."


def _append(path: Path, line: bytes) -> None:
    """Opens the file anew each time, so that it can be rotated."""
    flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
    with open(descriptor := os.open(path, flags, 0o600), "ab") as file:
        found, disk = os.fstat(descriptor), os.fstatvfs(descriptor)
        if not stat.S_ISREG(found.st_mode):
            raise Problem(f"{path} is not a plain file.", "Move it away.")
        if disk.f_bavail * disk.f_frsize < min(_LEFT_FREE, disk.f_blocks * disk.f_frsize // 4):
            raise Problem(f"The disk that holds {path} is nearly full.", "Make room.")
        if not found.st_size and found.st_uid == os.geteuid():
            os.fchmod(descriptor, 0o640)  # a log shipper reads it through the folder's group
        if found.st_size and os.pread(descriptor, 1, found.st_size - 1) != b"\n":
            file.write(b"\n")  # a crash tore the last line, whose records now come again
        file.write(line)
        file.flush()
        os.fsync(descriptor)
    flush_folder(path.parent)
