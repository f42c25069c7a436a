"""The parts of Streamable HTTP that only older revisions have: a session, and GET streams."""

import contextlib
from collections.abc import Awaitable, Callable

import anyio
import msgspec

from ecl_sidecar.upstream.http.credentials import Credentials
from ecl_sidecar.upstream.transport import ServerFault
from ecl_sidecar.wire import https, sse
from ecl_sidecar.wire.rpc import Oversize

SESSION_ID = "mcp-session-id"
_MIN_PAUSE, _MAX_PAUSE, _RESUMES = 0.1, 30, 3
_FRAMING_BYTES = 1 << 20
_LINE_COST = 32
"""What each line counts for, in bytes, since empty ones compress well and are slow to parse."""

OnMessage = Callable[[bytes | Oversize], Awaitable[None]]


class _InitializeResult(msgspec.Struct, rename="camel"):
    protocol_version: str


class _InitializeResponse(msgspec.Struct):
    result: _InitializeResult


async def read_events(
    response: https.Response, events: sse.EventParser, on_message: OnMessage
) -> None:
    """Reads to the end. A compression bomb is refused, where a long event is only skipped."""
    cost = 0
    while chunk := await response.read_chunk():
        if response.decompressed_bytes:
            cost += len(chunk) + _LINE_COST * max(chunk.count(b"\n"), chunk.count(b"\r"))
        if cost > events.max_bytes + _FRAMING_BYTES:
            raise https.TooLarge(f"sent an event of more than {events.max_bytes} bytes")
        for message in events.feed(chunk):
            cost = 0
            await on_message(message)


class LegacySession:
    """The session that `initialize` began. `headers` name it and its revision."""

    def __init__(
        self, client: https.Client, credentials: Credentials, refresh: Callable[[], Awaitable[None]]
    ) -> None:
        self._client, self._credentials, self._refresh = client, credentials, refresh
        self.headers: dict[str, str] = {}

    def note_id(self, response: https.Response) -> None:
        if SESSION_ID in response.headers:
            self.headers[SESSION_ID] = response.headers[SESSION_ID]

    def note_version(self, answer: bytes | Oversize) -> None:
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            hello = msgspec.json.decode(answer, type=_InitializeResponse)  # type: ignore[arg-type]
            self.headers["mcp-protocol-version"] = hello.result.protocol_version

    async def resume(
        self, events: sse.EventParser, on_message: OnMessage, answered: Callable[[], bool]
    ) -> None:
        """Asks for the rest of a stream that was cut. The request itself is not sent again."""
        failures = 0
        while not answered() and failures < _RESUMES:
            await anyio.sleep(max(events.retry_seconds, _MIN_PAUSE))
            status = await self._get(events, on_message, renew=not failures)
            failures = 0 if status == 200 else failures + 1

    async def listen(
        self, max_bytes: int, on_message: OnMessage, on_gap: Callable[[], Awaitable[None]]
    ) -> None:
        """Reads the stream for what belongs to no request, unless the server offers none.

        `on_gap` is called when the stream ends and cannot be opened again at once.
        """
        events, pause, status = sse.EventParser(max_bytes), _MIN_PAUSE, 0
        while True:
            began = anyio.current_time()
            was_open = status == 200
            status = await self._get(events, on_message, renew=was_open)
            if was_open and status != 200:
                await on_gap()
            if status == 400 and events.last_id:
                events = sse.EventParser(max_bytes)
            elif 200 < status < 500 and status not in (401, 408, 409, 429):
                return
            lasted = anyio.current_time() - began > _MAX_PAUSE
            pause = _MIN_PAUSE if lasted else min(pause * 2, _MAX_PAUSE)
            await anyio.sleep(max(events.retry_seconds, pause))

    async def _get(self, events: sse.EventParser, on_message: OnMessage, renew: bool) -> int:
        """Reads one connection of a stream. Returns its status, or 0 if there was none.

        Only with `renew` does a 401 spend a refresh token: some servers give it to every GET.
        """
        status = 0
        with contextlib.suppress(ServerFault, https.Failure):
            await self._refresh()
            headers = self._credentials.headers | self.headers | {"accept": sse.MEDIA_TYPE}
            if events.last_id:
                headers["last-event-id"] = events.last_id
            async with self._client.stream("GET", headers) as response:
                status = response.status
                if status == 401 and renew:
                    await self._credentials.refused(response, headers)
                elif status == 200 and response.media_type != sse.MEDIA_TYPE:
                    return 405
                elif status == 200:
                    events.restart()
                    try:
                        await read_events(response, events, on_message)
                    except https.TooLarge:
                        return 413
        return status

    async def end(self) -> None:
        if SESSION_ID in self.headers:
            with contextlib.suppress(https.Failure):
                async with self._client.stream("DELETE", self._credentials.headers | self.headers):
                    pass
