"""Asking the decision service or a source of proofs: one POST, and no retry (MG1-011)."""

from typing import TYPE_CHECKING

import anyio
import orjson

from ecl_sidecar.claim.lock import Launch
from ecl_sidecar.decision.http_binding import ANSWER_BYTES, read_answer
from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.findings import LIMIT_EXCEEDED, Invalid
from ecl_sidecar.ecl.signing import Signed
from ecl_sidecar.ecl.trust import Key
from ecl_sidecar.errors import Problem
from ecl_sidecar.gateway.policy import Policies
from ecl_sidecar.gateway.request import Call
from ecl_sidecar.text import brief
from ecl_sidecar.upstream.transport import FetchSecrets
from ecl_sidecar.wire import rpc

if TYPE_CHECKING:
    from ecl_sidecar.wire.https import Response

_TOKEN_SECONDS = 30
_KEPT_CONNECTIONS = 64  # a client's calls in flight, so that its next burst needs no handshake


class NoAnswer(Exception):
    """Its text is for the operator, and completes a sentence about the service."""


class Link:
    """Keeps connections to one service open, and its credential for a short while."""

    def __init__(self, launch: Launch, fetch_secrets: FetchSecrets) -> None:
        from ecl_sidecar.wire.https import Client

        if launch.remote is None:
            raise NoAnswer("has no URL")
        self.launch, self._fetch_secrets = launch, fetch_secrets
        self._client = Client(launch.remote.url, launch.remote.anchors, _KEPT_CONNECTIONS)
        self._token, self._token_until = "", 0.0
        self._fetching = anyio.Lock(fast_acquire=True)

    async def ask(self, call: Call, message: Json, seconds: int) -> Json:
        """One envelope. Raises `NoAnswer`, or `Invalid` for a success that holds none."""
        from ecl_sidecar.wire.https import Failure, TooLarge

        try:
            with call.waiting(seconds):
                return read_answer(await self._post(orjson.dumps(message)))
        except TooLarge as error:
            raise Invalid(LIMIT_EXCEEDED, f"The service {error}.") from None
        except Failure as error:
            raise NoAnswer(str(error)) from None
        except Problem as problem:
            raise NoAnswer(f"was not asked. {problem}".rstrip(".")) from None
        raise NoAnswer("was not waited for" if call.withdrawn else f"gave no answer in {seconds} s")

    async def _post(self, body: bytes) -> bytes:
        async with self._fetching:
            if anyio.current_time() >= self._token_until:
                self._token = (await self._fetch_secrets(self.launch))["TOKEN"]
                self._token_until = anyio.current_time() + _TOKEN_SECONDS
        token = self._token
        headers = {"authorization": f"Bearer {token}", "content-type": "application/json"}
        async with self._client.stream("POST", headers, body) as response:
            if response.status == 200:
                return await response.read(ANSWER_BYTES)
            self._token_until = 0.0
            said = brief((await _detail(response)).replace(token, "[secret]"), 400).rstrip(".")
        raise NoAnswer(f"answered with HTTP {response.status}" + (f" ({said})" if said else ""))

    def close(self) -> None:
        self._client.close()


async def _detail(response: "Response") -> str:
    from ecl_sidecar.wire.https import Failure

    try:
        detail = rpc.member(orjson.loads(await response.read(4096)), "detail")
    except (Failure, ValueError):
        return ""
    return detail if isinstance(detail, str) else ""


def keys_now(policies: Policies, answer: Signed, purpose: str, now: int) -> list[Key]:
    """Its keys. Raises `Invalid` if one was revoked, even while the answer was awaited."""
    return policies.current().trust.acceptable_keys(answer.signatures, purpose=purpose, at=now)


def link_to(links: dict[str, Link], launch: Launch, fetch_secrets: FetchSecrets) -> Link:
    """The one in `links`, unless a review has changed the service."""
    if (link := links.get(launch.name)) is None or link.launch != launch:
        if link:
            link.close()
        link = links[launch.name] = Link(launch, fetch_secrets)
    return link
