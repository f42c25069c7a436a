"""What only the older revisions of Streamable HTTP have: a session, and streams got by GET."""

import contextlib
from collections.abc import Awaitable, Callable

import anyio
import msgspec

from ecl_sidecar.upstream.http.credentials import Credentials
from ecl_sidecar.upstream.transport import ServerFault
from ecl_sidecar.wire import https, sse
from ecl_sidecar.wire.rpc import Oversize

SESSION_ID = "mcp-session-id"
_SHORTEST_PAUSE, _LONGEST_PAUSE, _RESUMES = 0.1, 30, 3

Take = Callable[[bytes | Oversize], Awaitable[None]]


class _Version(msgspec.Struct, rename="camel"):
    protocol_version: str


class _Hello(msgspec.Struct):
    result: _Version


async def read_events(response: https.Response, events: sse.EventParser, take: Take) -> None:
    events.restart()
    while piece := await response.read_chunk():
        for message in events.feed(piece):
            await take(message)


class Session:
    def __init__(
        self, client: https.Client, credentials: Credentials, freshen: Callable[[], Awaitable[None]]
    ) -> None:
        self._client, self._credentials, self._freshen = client, credentials, freshen
        self.headers: dict[str, str] = {}

    def note_id(self, response: https.Response) -> None:
        if SESSION_ID in response.headers:
            self.headers[SESSION_ID] = response.headers[SESSION_ID]

    def note_version(self, answer: bytes | Oversize) -> None:
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            hello = msgspec.json.decode(answer, type=_Hello)  # type: ignore[arg-type]
            self.headers["mcp-protocol-version"] = hello.result.protocol_version

    async def resume(
        self, events: sse.EventParser, take: Take, answered: Callable[[], bool]
    ) -> None:
        """Asks for the rest of a stream that was cut. The request itself is not sent again."""
        failures = 0
        while not answered() and failures < _RESUMES:
            await anyio.sleep(max(events.retry_seconds, _SHORTEST_PAUSE))
            status = await self._get(events, take, renew=not failures)
            failures = 0 if status == 200 else failures + 1

    async def listen(self, max_bytes: int, take: Take) -> None:
        """The stream for what belongs to no request, unless the server offers none."""
        events, pause, status = sse.EventParser(max_bytes), _SHORTEST_PAUSE, 0
        while True:
            began = anyio.current_time()
            status = await self._get(events, take, renew=status == 200)
            if status == 400 and events.last_id:
                events = sse.EventParser(max_bytes)
            elif 200 < status < 500 and status not in (401, 408, 409, 429):
                return
            lasted = anyio.current_time() - began > _LONGEST_PAUSE
            pause = _SHORTEST_PAUSE if lasted else min(pause * 2, _LONGEST_PAUSE)
            await anyio.sleep(max(events.retry_seconds, pause))

    async def _get(self, events: sse.EventParser, take: Take, renew: bool) -> int:
        """Reads one connection of a stream. Returns its status, or 0 if there was none.

        Only with `renew` does a 401 spend a refresh token: some servers give it to every GET.
        """
        status = 0
        with contextlib.suppress(ServerFault, https.Failure):
            await self._freshen()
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
                    await read_events(response, events, take)
        return status

    async def end(self) -> None:
        if SESSION_ID in self.headers:
            with contextlib.suppress(https.Failure):
                async with self._client.stream("DELETE", self._credentials.headers | self.headers):
                    pass
