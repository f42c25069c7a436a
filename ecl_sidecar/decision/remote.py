"""The client of a decision service or a source of proofs: one POST, and no retry (MG1-011)."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio
import orjson

from ecl_sidecar.claim.launch import Launch
from ecl_sidecar.decision.http_binding import ANSWER_BYTES, read_answer
from ecl_sidecar.ecl.canonical import Json, verbatim
from ecl_sidecar.ecl.findings import LIMIT_EXCEEDED, Invalid
from ecl_sidecar.errors import Problem
from ecl_sidecar.text import brief
from ecl_sidecar.wire import rpc

FetchSecrets = Callable[[Launch], Awaitable[dict[str, str]]]
"""Asks the broker for the credentials of a remote service."""

_TOKEN_SECONDS = 30
_KEPT_CONNECTIONS = 64  # a client's calls in flight, so that its next burst needs no handshake


class NoAnswer(Exception):
    """Its text is for the operator, and completes a sentence about the service."""


class ServiceClient:
    """Keeps connections to one service open, and its bearer token for a short while."""

    def __init__(self, launch: Launch, fetch_secrets: FetchSecrets) -> None:
        from ecl_sidecar.wire.https import Client  # slow to import, and few claims need it

        if launch.remote is None:
            raise NoAnswer("has no URL")
        self.launch, self._fetch_secrets = launch, fetch_secrets
        self.http = Client(launch.remote.url, launch.remote.anchors, _KEPT_CONNECTIONS)
        self._token, self._token_until = "", 0.0
        self._fetching = anyio.Lock(fast_acquire=True)

    async def ask(self, message: Json) -> Json:
        """One envelope. Raises `NoAnswer`, or `Invalid` for a success that holds none."""
        from ecl_sidecar.wire.https import Failure, TooLarge

        try:
            token, detail = await self._bearer_token(), None
            headers = {"authorization": f"Bearer {token}", "content-type": "application/json"}
            async with self.http.stream("POST", headers, verbatim(message)) as response:
                if response.status == 200:
                    return read_answer(await response.read(ANSWER_BYTES))
                self._token_until = 0.0
                with suppress(Failure, ValueError):
                    detail = rpc.member(orjson.loads(await response.read(4096)), "detail")
        except TooLarge as error:
            raise Invalid(LIMIT_EXCEEDED, f"The service {error}.") from None
        except Failure as error:
            raise NoAnswer(str(error)) from None
        except Problem as problem:
            raise NoAnswer(f"was not asked. {problem}".rstrip(".")) from None
        said = brief(detail.replace(token, "[secret]"), 400) if isinstance(detail, str) else ""
        said = said and f" ({said.rstrip('.')})"
        raise NoAnswer(f"answered with HTTP {response.status}{said}")

    async def _bearer_token(self) -> str:
        async with self._fetching:
            if anyio.current_time() >= self._token_until:
                self._token = (await self._fetch_secrets(self.launch))["TOKEN"]
                self._token_until = anyio.current_time() + _TOKEN_SECONDS
            return self._token
