"""MCP's Streamable HTTP transport. Each message is one POST, and is never posted again.

An `initialize` request turns on the session of the older revisions.
"""

import contextlib
import functools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import anyio
import msgspec
from anyio.abc import TaskGroup

from ecl_sidecar.ecl.canonical import Content, Json
from ecl_sidecar.output.masker import Masker
from ecl_sidecar.upstream.http.credentials import Credentials
from ecl_sidecar.upstream.http.failures import explain, unreached
from ecl_sidecar.upstream.http.legacy_session import SESSION_ID, Session, read_events
from ecl_sidecar.upstream.transport import LastCheck, Lost, ServerFault
from ecl_sidecar.wire import https, mcp_headers, sse
from ecl_sidecar.wire.channel import NotWritten, PartlyWritten
from ecl_sidecar.wire.rpc import Oversize, outline, unbatched

_JSON = "application/json"
_ERROR_BYTES, _SHOWN, _MOST_QUESTIONS = 64 << 10, 500, 1000
_MOST_UNCONFIRMED, _CONFIRM_SECONDS, _LINGER_SECONDS = 16, 30, 2

Id = str | int


class _Outline(msgspec.Struct):
    id: str | int | float | None = None
    method: str | None = None


@dataclass(eq=False)
class _Request:
    id: Id
    method: str
    headers: https.Headers
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    answered: bool = False
    questions: set[object] = field(default_factory=set)
    """The ids of the requests that the server has made on its stream."""


class Streamable:
    def __init__(
        self, credentials: Credentials, anchors: str | None, max_bytes: int, tasks: TaskGroup
    ) -> None:
        self._credentials, self._max_bytes, self._tasks = credentials, max_bytes, tasks
        self._client = https.Client(credentials.url, anchors, decompress=True)
        self.secrets = credentials.secrets
        self.tools: dict[str, Content] = {}
        self._session: Session | None = None
        self._requests: dict[Id, _Request] = {}
        self._scopes: set[anyio.CancelScope] = set()
        self._unconfirmed = anyio.Semaphore(_MOST_UNCONFIRMED, fast_acquire=True)
        self._arrivals, self._inbox = anyio.create_memory_object_stream[bytes | Oversize | Lost]()
        self._fate = ""

    def is_ready(self) -> bool:
        return self._credentials.are_fresh() and self._client.is_connected()

    async def ready(self) -> None:
        with contextlib.suppress(ServerFault, https.NotSent):  # `send` meets it again, and says so
            await self._freshen()
            await self._client.connect()

    async def _freshen(self) -> None:
        await self._credentials.freshen()
        self._client.set_path(self._credentials.url)  # a secret in it may have been replaced
        self._client.proxy = self._credentials.proxy

    async def send(self, message: Json, line: bytes, last_check: LastCheck | None = None) -> None:
        method = message.get("method")
        if method == "initialize":
            self._session = Session(self._client, self._credentials, self._freshen)
        if method and "id" in message:
            response, headers = await self._post(message, line, last_check)
            request = self._requests[message["id"]] = _Request(message["id"], method, headers)
            self._start(request.scope, functools.partial(self._follow, request, response))
            return
        if method == "notifications/cancelled" and (
            cancelled := self._requests.pop(message["params"]["requestId"], None)
        ):
            cancelled.scope.cancel()  # in revision 2026-07-28, closing the stream says it all
        if self._session is not None:
            await self._tell(message, line, last_check)

    async def receive(self) -> bytes | Oversize | Lost:
        try:
            return await self._inbox.receive()
        except anyio.EndOfStream:
            raise EOFError from None

    def hang_up(self, fate: str = "was disconnected") -> None:
        self._fate = self._fate or fate
        for scope in self._scopes:
            scope.cancel()
        self._arrivals.close()

    async def ending(self) -> tuple[str, str]:
        self.hang_up()
        self._inbox.close()
        if self._session:
            with anyio.move_on_after(_LINGER_SECONDS):
                await self._session.end()
        self._client.close()
        return self._fate, ""

    def _start(self, scope: anyio.CancelScope, work: Callable[[], Awaitable[None]]) -> None:
        async def run() -> None:
            try:
                with scope:
                    await work()
            finally:
                self._scopes.discard(scope)

        self._scopes.add(scope)
        if self._fate:
            scope.cancel()
        self._tasks.start_soon(run)

    async def _post(
        self, message: Json, line: bytes, last_check: LastCheck | None
    ) -> tuple[https.Response, https.Headers]:
        def check() -> None:
            if self._fate:
                raise NotWritten
            if last_check:
                last_check()

        try:
            if self._fate:
                raise NotWritten
            await self._freshen()
            own = {"content-type": _JSON, "accept": f"{_JSON}, {sse.MEDIA_TYPE}"}
            headers = self._credentials.headers | own | self._about(message)
            return await self._client.send("POST", headers, line, check), headers
        except ServerFault as fault:
            raise NotWritten(str(fault)) from None
        except mcp_headers.BadMark as flaw:
            raise NotWritten(f"The tool's x-mcp-header {flaw}.") from None
        except https.NotSent as failure:
            raise NotWritten(unreached(failure, self._credentials)) from None
        except https.NoResponse:
            raise PartlyWritten from None

    def _about(self, message: Json) -> dict[str, str]:
        if self._session is not None:
            return self._session.headers
        is_call = message["method"] == "tools/call"
        tool = self.tools.get(message["params"]["name"]) if is_call else None
        return mcp_headers.mirrored_headers(message, tool.value if tool else None)

    async def _tell(self, message: Json, line: bytes, last_check: LastCheck | None) -> None:
        """Posts a notification, or the answer to a request of the server's."""
        await self._unconfirmed.acquire()
        try:
            response, headers = await self._post(message, line, last_check)
        except BaseException:
            self._unconfirmed.release()
            raise
        confirm = functools.partial(self._confirm, message.get("id"), response, headers)
        if self._session and message.get("method") == "notifications/initialized":
            await confirm()  # or the next request could overtake it
            listen = functools.partial(self._session.listen, self._max_bytes, self._pass)
            self._start(anyio.CancelScope(), listen)
        else:
            self._start(anyio.CancelScope(), confirm)

    async def _confirm(
        self, question: object, response: https.Response, sent: https.Headers
    ) -> None:
        """A call whose question could not be answered would otherwise wait for its time-out."""
        try:
            with response, anyio.move_on_after(_CONFIRM_SECONDS):
                await response.read_head()
                await response.read(_ERROR_BYTES)
        except https.Failure:
            pass
        finally:
            self._unconfirmed.release()
        if response.status < 300:
            return
        why = await explain(response, sent, self._credentials)
        for request in [each for each in self._requests.values() if question in each.questions]:
            request.scope.cancel()
            await self._lose(request, Lost(request.id, why))

    async def _follow(self, request: _Request, response: https.Response) -> None:
        """Reads what comes back for one request, until it has an answer or never will."""
        events = sse.EventParser(self._max_bytes)
        lost = Lost(request.id, "The server ended its response without an answer.")
        try:
            with response:
                await response.read_head()
                lost = await self._read(request, response, events) or lost
        except https.TooLarge as failure:
            why = f"The server {failure}. See the limit `message_bytes`."
            lost = Lost(request.id, why, arrived=True)
        except https.Failure as failure:
            lost = Lost(request.id, f"The server {failure}.")
        if self._session is not None and events.last_id:
            take = functools.partial(self._pass, request=request)
            await self._session.resume(events, take, lambda: request.answered)
        await self._lose(request, lost)

    async def _read(
        self, request: _Request, response: https.Response, events: sse.EventParser
    ) -> Lost | None:
        status = response.status
        if request.method == "initialize" and self._session and status == 200:
            self._session.note_id(response)
        if status == 200 and response.media_type == sse.MEDIA_TYPE:
            await read_events(response, events, functools.partial(self._pass, request=request))
            return None
        if status == 200 and response.media_type == _JSON:
            await self._pass(await response.read(self._max_bytes), request)
            return Lost(request.id, "The server's response is no answer to the call.", True)
        with contextlib.suppress(https.Failure), anyio.move_on_after(_LINGER_SECONDS):
            await response.read(min(_ERROR_BYTES, self._max_bytes))
        # Many servers say 400, not 404, of a session that they lost. A listing comes before each
        # call, and when the transport ends under it, it is made again in a new session.
        listing = request.method == "tools/list"
        gone = SESSION_ID in request.headers and (status == 404 or (status == 400 and listing))
        final = gone or status < 400 or status in (401, 403)
        if not final and _outline(response.body) == _Outline(request.id):
            await self._pass(response.body, request)
            return None
        why = "The server ended the session." if gone else ""
        why = why or await explain(response, request.headers, self._credentials)
        said = Masker(self.secrets).text(_words(response))[:_SHOWN]
        lost = Lost(request.id, why, arrived=True, detail=said, may_recover=status == 401)
        if gone:
            if not listing:
                await self._lose(request, lost)
            self.hang_up("ended the session")
        return lost

    async def _pass(self, text: bytes | Oversize, request: _Request | None = None) -> None:
        """`request` is the one whose stream this came on. An answer to any other is dropped."""
        for message in unbatched(text) if self._session else [text]:
            if request and request.answered:
                return
            found = _outline(message)
            if found.method is None and found.id is not None:
                if request and found.id == request.id:
                    await self._pass_answer(message, request)
                continue
            if request and found.id is not None and len(request.questions) < _MOST_QUESTIONS:
                request.questions.add(found.id)
            await self._deliver(message)

    async def _pass_answer(self, answer: bytes | Oversize, request: _Request) -> None:
        if request.method == "initialize" and self._session:
            self._session.note_version(answer)
        self._settle(request)
        await self._deliver(answer)
        # If the stream ends soon, its connection can be kept.
        request.scope.deadline = anyio.current_time() + _LINGER_SECONDS

    def _settle(self, request: _Request) -> bool:
        """False if it was cancelled, or if its id now belongs to a later request."""
        request.answered = True
        return self._requests.get(request.id) is request and bool(self._requests.pop(request.id))

    async def _lose(self, request: _Request, lost: Lost) -> None:
        if self._settle(request):
            await self._deliver(lost)

    async def _deliver(self, item: bytes | Oversize | Lost) -> None:
        with contextlib.suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
            await self._arrivals.send(item)


def _outline(message: bytes | Oversize) -> _Outline:
    """Enough to tell which request a message is about. The peer reads it in full."""
    if isinstance(message, bytes):
        with contextlib.suppress(ValueError, RecursionError):
            return msgspec.json.decode(message, type=_Outline)
    with contextlib.suppress(ValueError):
        return msgspec.convert(outline(message), _Outline)
    return _Outline()


def _words(response: https.Response) -> str:
    return response.headers.get("location") or response.body.decode(errors="replace").strip()
