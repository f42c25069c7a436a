"""Where a sign-in is kept, so that the launcher can replace it when a refresh token rotates.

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
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from ecl_sidecar.claim.instance import Instance
from ecl_sidecar.files import replace_file
from ecl_sidecar.servers.remote.oauth import SignIn

_FORMAT = b"ecl-sidecar sign-in 1\n"
_NONCE_BYTES = 12


class Vault:
    """One server's, at one URL: a server that moves is never sent the old place's tokens."""

    def __init__(self, instance: Instance, name: str, url: str, key: str) -> None:
        self._path = instance.sign_ins / f"{name}.{hashlib.sha256(url.encode()).hexdigest()[:16]}"
        self._cipher = AESGCM(hashlib.sha256(key.encode()).digest())
        self._context = _FORMAT + f"{name} {url}".encode()

    def stamp(self) -> object:
        """Changes whenever the file does."""
        with contextlib.suppress(OSError):
            status = self._path.stat()
            return status.st_ino, status.st_ctime_ns
        return None

    def read(self) -> SignIn | None:
        try:
            stored = self._path.read_bytes().removeprefix(_FORMAT)
            nonce, sealed = stored[:_NONCE_BYTES], stored[_NONCE_BYTES:]
            plain = self._cipher.decrypt(nonce, sealed, self._context)
            return msgspec.json.decode(plain, type=SignIn)
        except (FileNotFoundError, InvalidTag, ValueError):
            return None

    async def write(self, sign_in: SignIn) -> None:
        nonce = os.urandom(_NONCE_BYTES)
        sealed = self._cipher.encrypt(nonce, msgspec.json.encode(sign_in), self._context)
        await anyio.to_thread.run_sync(replace_file, self._path, _FORMAT + nonce + sealed, 0o600)

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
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
