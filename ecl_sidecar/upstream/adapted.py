"""A remote server behind an adapter that runs in the launcher, since nothing else can host it."""

import contextlib
import json
from dataclasses import dataclass
from weakref import WeakValueDictionary

import anyio
from anyio.abc import TaskGroup

from ecl_sidecar.adapter.interface import Adapter, Output, Superseded
from ecl_sidecar.ecl.canonical import Content, Json, read_number
from ecl_sidecar.ecl.extensions import WIRE_DIGESTS
from ecl_sidecar.ecl.models.common import Digest, Extension
from ecl_sidecar.ecl.models.own_extensions import WireDigests
from ecl_sidecar.upstream.transport import LastCheck, Transport
from ecl_sidecar.wire.channel import NotWritten, PartlyWritten
from ecl_sidecar.wire.rpc import Lost, Oversize


@dataclass
class Wire:
    """The messages that a remote server really got and gave for one call. None if it did not."""

    request: bytes | None = None
    response: bytes | None = None

    def extension(self, salt: str = "") -> Extension:
        """For the terminal event. The salt keeps redacted text from being guessed."""
        messages = {"request_digest": self.request}
        messages["response_digest"] = self.response and salt.encode() + self.response
        value = {name: Digest.of(data) for name, data in messages.items() if data}
        return WIRE_DIGESTS.entry(WireDigests(**value))


def _parsed(line: bytes) -> Json:
    message: Json = json.loads(line.decode(errors="replace"), parse_float=read_number)
    return message


class AdaptedTransport:
    """A `Transport` that speaks 2026-07-28, over one that speaks the server's own revision."""

    def __init__(self, adapter: Adapter, inner: Transport, tasks: TaskGroup) -> None:
        self._adapter, self._inner = adapter, inner
        self.masker = inner.masker
        self.tools: dict[str, Content] = {}
        self._watched: WeakValueDictionary[object, Wire] = WeakValueDictionary()
        self._arrivals, self._inbox = anyio.create_memory_object_stream[bytes | Oversize | Lost]()
        tasks.start_soon(self._read_all)

    def watch(self, identifier: str | int) -> Wire:
        """Filled in as the call with this id is sent and answered."""
        wire = self._watched[identifier] = Wire()
        return wire

    def is_ready(self) -> bool:
        return self._inner.is_ready()

    async def ready(self) -> None:
        await self._inner.ready()

    def hang_up(self) -> None:
        self._inner.hang_up()

    async def send(self, message: Json, line: bytes, last_check: LastCheck | None = None) -> None:
        self._inner.tools = self.tools
        *_, (lines, commit) = map(self._adapter.from_gateway, line.split(b"\n"))
        out: Output | None = None

        def check() -> None:
            nonlocal out
            if last_check:
                last_check()
            try:
                out = out or commit()
            except Superseded:
                raise NotWritten("The server no longer waits for this input.") from None
            if lines and (wire := self._watched.get(message.get("id"))):
                wire.request = lines[-1]

        await self._post(lines[:-1])
        try:
            if lines:
                await self._inner.send(_parsed(lines[-1]), lines[-1], check)
            else:
                check()
        except BaseException:
            if out and "id" in message:
                self._adapter.cancel(message["id"], "The request could not be sent.")
            raise
        await self._pass_on(out or Output())

    async def receive(self) -> bytes | Oversize | Lost:
        try:
            return await self._inbox.receive()
        except anyio.EndOfStream:
            raise EOFError from None

    async def ending(self) -> tuple[str, str]:
        self._inbox.close()
        return await self._inner.ending()

    async def _read_all(self) -> None:
        """A message nested to the limit of the stack ends this session, and not the launcher."""
        ends = EOFError, anyio.ClosedResourceError, ValueError, RecursionError
        with self._arrivals, contextlib.suppress(*ends):
            while True:
                await self._pass_on(self._adapter.from_server(await self._inner.receive()))

    async def _post(self, lines: list[bytes]) -> None:
        for line in lines:
            with contextlib.suppress(NotWritten, PartlyWritten):
                await self._inner.send(_parsed(line), line)

    async def _pass_on(self, out: Output) -> None:
        await self._post(out.to_server)
        for item, answers, source in out.to_gateway:
            if wire := self._watched.get(answers):
                wire.response = source
            with contextlib.suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
                await self._arrivals.send(item)
