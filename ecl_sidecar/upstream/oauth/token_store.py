"""The file that holds a sign-in, which the launcher rewrites when a refresh token rotates.

The file belongs to the gateway's account. Its key is a secret in the store that only root can open,
and reaches the launcher as any other secret does.
"""

import contextlib
import fcntl
import hashlib
import os
from collections.abc import AsyncIterator

import anyio
import msgspec

from ecl_sidecar.files import replace_file
from ecl_sidecar.instance import Instance, change_stamp
from ecl_sidecar.keystore.encryption import seal, unseal
from ecl_sidecar.upstream.oauth.protocol import SignIn

_FORMAT = b"ecl-sidecar sign-in 1\n"


class TokenStore:
    """The encrypted sign-in of one server at one URL. A new URL never gets the old tokens."""

    def __init__(self, instance: Instance, name: str, url: str, key: str) -> None:
        self._path = instance.sign_ins / f"{name}.{hashlib.sha256(url.encode()).hexdigest()[:16]}"
        self._key = hashlib.sha256(key.encode()).digest()
        self._owner = f"{name} {url}".encode()

    def file_version(self) -> object:
        return change_stamp(self._path)

    def read(self) -> SignIn | None:
        try:
            plain = unseal(self._key, _FORMAT, self._path.read_bytes(), self._owner)
            return msgspec.json.decode(plain, type=SignIn)
        except (FileNotFoundError, ValueError):
            return None

    async def write(self, sign_in: SignIn) -> None:
        sealed = seal(self._key, _FORMAT, msgspec.json.encode(sign_in), self._owner)
        await anyio.to_thread.run_sync(replace_file, self._path, sealed, 0o600)

    @contextlib.asynccontextmanager
    async def lock(self) -> AsyncIterator[None]:
        """Excludes every other connection and process, since a refresh token may work only once."""
        descriptor = os.open(f"{self._path}.lock", os.O_RDONLY | os.O_CREAT, 0o600)
        try:
            while True:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                await anyio.sleep(0.02)
            yield
        finally:
            os.close(descriptor)
