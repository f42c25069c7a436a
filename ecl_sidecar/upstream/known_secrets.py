"""Keeps the launcher's masker in step with the broker, from which it gets only hashes.

The launcher asks the spawner for them at its start, and whenever a secret or a sign-in changes.
"""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable, Sequence

import anyio
import msgspec

from ecl_sidecar import linux
from ecl_sidecar.claim.launch import Launch
from ecl_sidecar.instance import Instance
from ecl_sidecar.output.masker import Masker, ServerMasker
from ecl_sidecar.output.secret_hashes import SecretHash
from ecl_sidecar.spawner.messages import HASH_SECRETS
from ecl_sidecar.upstream.transport import ServerFault

_TIMEOUT_SECONDS = 30
_TICK_SECONDS = 0.02
"""Longer than a tick of file times, so that a change made after this wait has a later time."""


class KnownSecrets:
    """Every brokered secret, whether or not its server runs. `launches` name the sign-ins."""

    def __init__(
        self, instance: Instance, spawner: socket.socket, launches: Callable[[], Sequence[Launch]]
    ) -> None:
        self._instance, self._spawner, self._launches = instance, spawner, launches
        self._store, self._token_store = str(instance.secrets), str(instance.sign_ins)
        self._version: object = None
        self._last_launches: Sequence[Launch] = ()
        self._urls: dict[str, str] = {}
        self._fetching = asyncio.Lock()
        self.latest = Masker(instance.identity.id)

    async def masker(self) -> Masker:
        """Returns at once unless a secret has changed. Raises `ServerFault`."""
        if self._version != self._current_version():
            async with self._fetching:
                if self._version != (version := self._current_version()):
                    await anyio.sleep(_TICK_SECONDS)
                    self.latest = Masker(self._instance.identity.id, await self._fetch())
                    self._version = version
        return self.latest

    async def for_server(self, name: str) -> ServerMasker:
        return ServerMasker(name, await self.masker(), self.masker)

    async def prefetch(self) -> None:
        """Spares the first call the wait. If it fails, that call tries again."""
        with contextlib.suppress(ServerFault):
            await self.masker()

    def _sign_ins(self) -> dict[str, str]:
        """The URL of each server that uses OAuth."""
        if (launches := self._launches()) is not self._last_launches:
            self._urls = {e.name: e.remote.url for e in launches if e.remote and e.remote.oauth}
            self._last_launches = launches
        return self._urls

    def _current_version(self) -> object:
        sign_ins = self._sign_ins()
        return _changed_at(self._store), sign_ins, sign_ins and _changed_at(self._token_store)

    async def _fetch(self) -> list[SecretHash]:
        try:
            with open(linux.memfd_create("hashes"), "w+b", buffering=0) as file:
                file.write(msgspec.json.encode(self._sign_ins()))
                file.seek(0)
                ours, theirs = socket.socketpair()
                with ours, anyio.fail_after(_TIMEOUT_SECONDS):
                    with theirs:
                        descriptors = file.fileno(), theirs.fileno()
                        socket.send_fds(self._spawner, [HASH_SECRETS], descriptors)
                    await anyio.wait_readable(ours)  # it closes when the hashing process ends
                file.seek(0)
                return msgspec.json.decode(file.read(), type=list[SecretHash])
        except (OSError, msgspec.DecodeError):
            cause = "The gateway could not find out which secrets to mask."
            raise ServerFault(cause, "If that lasts, restart the gateway.") from None


def _changed_at(folder: str) -> int | None:
    try:
        return os.stat(folder).st_ctime_ns
    except FileNotFoundError:
        return None
