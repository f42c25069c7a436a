"""MCP's Streamable HTTP transport. Each message is one POST, and a call is never posted again.

An `initialize` request turns on the session of the older revisions. If the server turns that POST
away, the transport falls back to HTTP+SSE, as the specification describes.
"""

import contextlib
import functools
import re
from collections.abc import Awaitable, Callable

import anyio
from anyio.abc import TaskGroup

from ecl_sidecar.ecl.canonical import Content, Json, Unreadable, parse
from ecl_sidecar.output.masker import ServerMasker
from ecl_sidecar.upstream.http import http_sse
from ecl_sidecar.upstream.http.credentials import Credentials
from ecl_sidecar.upstream.http.failures import REFUSED_UNRUN, explain, retry_after, unreached
from ecl_sidecar.upstream.http.legacy_session import SESSION_ID, LegacySession, read_events
from ecl_sidecar.upstream.http.router import LINGER_SECONDS, Outline, Posted, Router, read_outline
from ecl_sidecar.upstream.transport import LastCheck, Lost, ServerFault
from ecl_sidecar.wire import https, mcp, mcp_headers, sse
from ecl_sidecar.wire.channel import NotWritten, PartlyWritten
from ecl_sidecar.wire.rpc import Oversize, member

_JSON = "application/json"
_ERROR_BYTES, _DETAIL_CHARACTERS = 64 << 10, 500
_MAX_UNCONFIRMED, _CONFIRM_SECONDS = 16, 30
_ENDPOINT_SECONDS = 10
_UNKNOWN_SESSION = re.compile(rb"session|not initialized", re.IGNORECASE)
_LIST_CHANGED = b'{"jsonrpc":"2.0","method":"notifications/tools/list_changed"}'


class Streamable:
    """The `Transport` to one remote server."""

    def __init__(
        self,
        credentials: Credentials,
        anchors: str | None,
        max_bytes: int,
        tasks: TaskGroup,
        masker: ServerMasker,
    ) -> None:
        self._credentials, self._max_bytes, self._tasks = credentials, max_bytes, tasks
        self._client = https.Client(credentials.url, anchors, decompress=True)
        self.masker = masker
        self.tools: dict[str, Content] = {}
        self._session: LegacySession | None = None
        self._sse_endpoint = ""
        """Where messages are posted, if the server speaks HTTP+SSE."""
        self._router = Router()
        self._scopes: set[anyio.CancelScope] = set()
        self._unconfirmed = anyio.Semaphore(_MAX_UNCONFIRMED, fast_acquire=True)
        self._fate = ""

    def is_ready(self) -> bool:
        return self._credentials.are_fresh() and self._client.is_connected()

    async def ready(self) -> None:
        with contextlib.suppress(ServerFault, https.NotSent):  # `send` meets it again, and says so
            await self._refresh()
            await self._client.connect()

    async def _refresh(self) -> None:
        await self._credentials.freshen()
        await self.masker.current()  # an HTTP error may repeat a token that was just refreshed
        # A secret in either URL may have been replaced.
        self._client.set_path(self._sse_endpoint or self._credentials.url)
        self._client.proxy = self._credentials.proxy

    async def send(self, message: Json, line: bytes, last_check: LastCheck | None = None) -> None:
        method = message.get("method")
        if method == "initialize":
            self._session = LegacySession(self._client, self._credentials, self._refresh)
            self._router.session = self._session
        if method and "id" in message:
            response, headers = await self._post(message, line, last_check)
            request = self._router.open[message["id"]] = Posted(message["id"], method, headers)
            request.handshake = line if method == "initialize" else b""
            self._spawn(request.scope, functools.partial(self._await_answer, request, response))
            return
        if method == "notifications/cancelled" and (
            cancelled := self._router.open.pop(message["params"]["requestId"], None)
        ):
            cancelled.scope.cancel()  # in revision 2026-07-28, closing the stream says it all
        if self._session is not None:
            await self._post_one_way(message, line, last_check)

    async def receive(self) -> bytes | Oversize | Lost:
        try:
            return await self._router.inbox.receive()
        except anyio.EndOfStream:
            raise EOFError from None

    def hang_up(self, fate: str = "was disconnected") -> None:
        self._fate = self._fate or fate
        for scope in self._scopes:
            scope.cancel()
        self._router.close()

    async def ending(self) -> tuple[str, str]:
        self.hang_up()
        self._router.inbox.close()
        if self._session:
            with anyio.move_on_after(LINGER_SECONDS):
                await self._session.end()
        self._client.close()
        return self._fate, ""

    def _spawn(self, scope: anyio.CancelScope, work: Callable[[], Awaitable[None]]) -> None:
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
            await self._refresh()
            own = {"content-type": _JSON, "accept": f"{_JSON}, {sse.MEDIA_TYPE}"}
            headers = self._credentials.headers | own | self._mcp_headers(message)
            return await self._client.send("POST", headers, line, check), headers
        except ServerFault as fault:
            raise NotWritten(str(fault)) from None
        except mcp_headers.BadMark as flaw:
            raise NotWritten(f"The tool's x-mcp-header {flaw}.") from None
        except https.NotSent as failure:
            raise NotWritten(unreached(failure, self._credentials)) from None
        except https.NoResponse:
            raise PartlyWritten from None

    def _mcp_headers(self, message: Json) -> dict[str, str]:
        if self._session is not None:
            return self._session.headers
        is_call = message["method"] == "tools/call"
        tool = self.tools.get(message["params"]["name"]) if is_call else None
        return mcp_headers.mirrored_headers(message, tool.value if tool else None)

    async def _post_one_way(self, message: Json, line: bytes, last_check: LastCheck | None) -> None:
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
            if not self._sse_endpoint:
                hooks = (self._router.dispatch, self._expire_listing)
                listen = functools.partial(self._session.listen, self._max_bytes, *hooks)
                self._spawn(anyio.CancelScope(), listen)
        else:
            self._spawn(anyio.CancelScope(), confirm)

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
        for request in [each for each in self._router.open.values() if question in each.questions]:
            request.scope.cancel()
            await self._router.give_up(request, Lost(request.id, why))

    async def _await_answer(self, request: Posted, response: https.Response) -> None:
        """Reads what comes back for one request, until it has an answer or never will."""
        events, lost = sse.EventParser(self._max_bytes), None
        try:
            with response:
                await response.read_head()
                lost = await self._read(request, response, events)
        except https.TooLarge as failure:
            why = f"The server {failure}. See the limit `message_bytes`."
            lost, events.last_id = Lost(request.id, why, arrived=True), ""
        except https.Failure as failure:
            lost = Lost(request.id, f"The server {failure}.")
        if self._session is not None and events.last_id:
            on_message = functools.partial(self._router.dispatch, request=request)
            await self._session.resume(events, on_message, lambda: request.answered)
        if lost and not request.answered:
            if response.status == 200 and request.method != "tools/list":  # a stream was cut
                await self._expire_listing()
            await self._router.give_up(request, lost)

    async def _read(
        self, request: Posted, response: https.Response, events: sse.EventParser
    ) -> Lost | None:
        """Why there is no answer, if none was delivered. None if it may yet come by HTTP+SSE."""
        status = response.status
        if self._sse_endpoint and status // 100 == 2:
            with anyio.move_on_after(LINGER_SECONDS):
                await response.read(self._max_bytes)
            return None
        if request.method == "initialize" and self._session and status == 200:
            self._session.note_id(response)
        if status == 200 and response.media_type == sse.MEDIA_TYPE:
            await read_events(
                response, events, functools.partial(self._router.dispatch, request=request)
            )
            return Lost(request.id, "The server ended its response without an answer.")
        if status == 200 and response.media_type == _JSON:
            await self._router.dispatch(await response.read(self._max_bytes), request)
            return Lost(request.id, "The server's response is no answer to the call.", True)
        with contextlib.suppress(https.Failure), anyio.move_on_after(LINGER_SECONDS):
            await response.read(min(_ERROR_BYTES, self._max_bytes))
        if status != 429 and request.method not in ("tools/list", "subscriptions/listen"):
            await self._expire_listing()
        if _session_is_gone(request, response):
            await self._end_session(request)
            return None
        # A refusal with advice for the agent goes before an error in the server's own words.
        advises = status in (401, 403) or (status == 429 and retry_after(response) is not None)
        if status >= 400 and not advises and read_outline(response.body) == Outline(request.id):
            await self._router.dispatch(response.body, request)
            return None
        if request.handshake and status in http_sse.WRONG_TRANSPORT and not self._sse_endpoint:
            return await self._fall_back(request, response)
        return await self._refusal(request, response)

    async def _refusal(self, request: Posted, response: https.Response) -> Lost:
        why = await explain(response, request.headers, self._credentials)
        return Lost(
            request.id,
            why,
            arrived=True,
            detail=self._masked(_server_text(response)),
            may_recover=response.status == 401,
            declined=response.status in REFUSED_UNRUN,
        )

    def _masked(self, text: str) -> str:
        return self.masker.latest.text(text)[:_DETAIL_CHARACTERS]

    async def _end_session(self, request: Posted) -> None:
        """A listing that the transport's end cuts short is made again, in a new session."""
        if request.method != "tools/list":
            why = "The server ended the session. Try again, which starts a new one."
            await self._router.give_up(request, Lost(request.id, why, arrived=True, declined=True))
        self.hang_up("ended the session")

    async def _expire_listing(self) -> None:
        """Has the next call list the tools first, which also renews a lost session or token."""
        await self._router.deliver(_LIST_CHANGED)

    async def _fall_back(self, request: Posted, refusal: https.Response) -> Lost | None:
        """Opens an HTTP+SSE stream, if the server has one, and posts the handshake to it."""
        events, opening = sse.EventParser(self._max_bytes), None
        headers = self._credentials.headers | {"accept": sse.MEDIA_TYPE}
        with contextlib.ExitStack() as cleanup:
            with contextlib.suppress(https.Failure), anyio.move_on_after(_ENDPOINT_SECONDS):
                stream = cleanup.enter_context(await self._client.send("GET", headers))
                await stream.read_head()
                refusal = stream if stream.status in REFUSED_UNRUN else refusal
                opening = await http_sse.read_opening(stream, events)
            if opening is None:
                return await self._refusal(request, refusal)
            if not (url := http_sse.resolve_endpoint(self._credentials.url, opening.endpoint)):
                why = "The server wants messages posted to another origin, which is never done."
                return Lost(request.id, why, arrived=True, detail=self._masked(opening.endpoint))
            self._sse_endpoint, self._router.one_stream = url, True
            cleanup.pop_all()
        read = functools.partial(self._read_sse_stream, stream, events, opening.messages)
        self._spawn(anyio.CancelScope(), read)
        try:
            await self.send({"id": request.id, "method": request.method}, request.handshake)
        except (NotWritten, PartlyWritten) as error:
            return Lost(request.id, str(error) or "The server dropped the connection.")
        return None

    async def _read_sse_stream(
        self, stream: https.Response, events: sse.EventParser, first: list[bytes | Oversize]
    ) -> None:
        """The session lasts as long as the stream."""
        with stream, contextlib.suppress(https.Failure):
            for message in first:
                await self._router.dispatch(message)
            await read_events(stream, events, self._router.dispatch)
        self.hang_up("closed its event stream")


def _session_is_gone(request: Posted, response: https.Response) -> bool:
    """The specification asks for 404, and many servers say 400."""
    if response.status == 400 and SESSION_ID in request.headers:
        if request.method == "tools/list":
            return True
        return bool(_UNKNOWN_SESSION.search(response.body)) and not _blames_params(
            request, response
        )
    return response.status == 404 and SESSION_ID in request.headers


def _blames_params(request: Posted, response: https.Response) -> bool:
    """Such an error can speak of a session of the tool's own."""
    with contextlib.suppress(Unreadable):
        answer = parse(response.body)
        found = member(answer, "id"), member(answer, "error", "code")
        return found == (request.id, mcp.INVALID_PARAMS)
    return False


def _server_text(response: https.Response) -> str:
    return response.headers.get("location") or response.body.decode(errors="replace").strip()
