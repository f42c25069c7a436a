"""Matches what arrives on a remote server's streams to the requests that were posted."""

import contextlib
from dataclasses import dataclass, field

import anyio
import msgspec

from ecl_sidecar.upstream.http.legacy_session import LegacySession
from ecl_sidecar.upstream.transport import Lost
from ecl_sidecar.wire import https
from ecl_sidecar.wire.rpc import Oversize, outline, unbatched

LINGER_SECONDS = 2
_MAX_QUESTIONS = 1000

Id = str | int


class Outline(msgspec.Struct):
    id: str | int | float | None = None
    method: str | None = None


@dataclass(eq=False)
class Posted:
    """A request that was posted, and whose answer is awaited."""

    id: Id
    method: str
    headers: https.Headers
    handshake: bytes = b""
    """The text of an `initialize`, for the fallback to HTTP+SSE."""
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    answered: bool = False
    questions: set[object] = field(default_factory=set)
    """The ids of the requests that the server has made on its stream."""


class Router:
    """The open requests of one transport, and the queue from which its session reads."""

    def __init__(self) -> None:
        self.open: dict[object, Posted] = {}
        self.session: LegacySession | None = None
        self.one_stream = False
        """Every answer comes on the same stream, as in HTTP+SSE."""
        self._arrivals, self.inbox = anyio.create_memory_object_stream[bytes | Oversize | Lost]()

    def close(self) -> None:
        self._arrivals.close()

    async def dispatch(self, text: bytes | Oversize, request: Posted | None = None) -> None:
        """Delivers what came on the stream of `request`, but for an answer to another request."""
        for message in unbatched(text) if self.session else [text]:
            if request and request.answered:
                return
            found = read_outline(message)
            if found.method is None and found.id is not None:
                asker = self.open.get(found.id) if self.one_stream else request
                if asker and found.id == asker.id:
                    await self._deliver_answer(message, asker)
                continue
            if request and found.id is not None and len(request.questions) < _MAX_QUESTIONS:
                request.questions.add(found.id)
            await self.deliver(message)

    async def _deliver_answer(self, answer: bytes | Oversize, request: Posted) -> None:
        if request.method == "initialize" and self.session:
            self.session.note_version(answer)
        self._settle(request)
        await self.deliver(answer)
        # If the stream ends soon, its connection can be kept.
        request.scope.deadline = anyio.current_time() + LINGER_SECONDS

    def _settle(self, request: Posted) -> bool:
        """False if it was cancelled, or if its id now belongs to a later request."""
        request.answered = True
        return self.open.get(request.id) is request and bool(self.open.pop(request.id))

    async def give_up(self, request: Posted, lost: Lost) -> None:
        if self._settle(request):
            await self.deliver(lost)

    async def deliver(self, item: bytes | Oversize | Lost) -> None:
        with contextlib.suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
            await self._arrivals.send(item)


def read_outline(message: bytes | Oversize) -> Outline:
    """The id and method, which tell whose message it is. The session parses it in full."""
    if isinstance(message, bytes):
        with contextlib.suppress(ValueError, RecursionError):
            return msgspec.json.decode(message, type=Outline)
    with contextlib.suppress(ValueError):
        return msgspec.convert(outline(message), Outline)
    return Outline()
