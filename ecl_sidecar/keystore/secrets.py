"""The broker's store (MG1-009): one encrypted file for each secret, which only root can open."""

import contextlib
import os
from pathlib import Path

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from ecl_sidecar.errors import Problem
from ecl_sidecar.files import flush_folder, make_folder, replace_file
from ecl_sidecar.instance import Instance
from ecl_sidecar.keystore.encryption import seal, unseal

MAX_BYTES = 32 << 10
_FORMAT = b"ecl-sidecar secret 1\n"


def make_store(instance: Instance) -> None:
    make_folder(instance.secrets, 0o700)
    replace_file(instance.keys / "secrets.key", AESGCM.generate_key(256), 0o600)


def as_secret(data: bytes, variable: str) -> str:
    """The value in what a person typed, piped or saved: without its final line break."""
    try:
        value = data.decode("utf-8-sig").rstrip("\r\n")
    except UnicodeDecodeError:
        value = "\0"
    if "\0" in value or len(data) > MAX_BYTES:
        raise Problem(
            f"The value of {variable} is not UTF-8 text of up to {MAX_BYTES >> 10} KiB.",
            "An environment variable can hold only such text.",
        )
    if not value.strip():
        raise Problem(
            f"The value of {variable} is empty.", "Type it, or give it on standard input."
        )
    return value


class Secrets:
    """The broker's store: one encrypted file for each variable of each server."""

    def __init__(self, instance: Instance) -> None:
        self._instance = instance

    def _path(self, server: str, variable: str) -> Path:
        return self._instance.secrets / f"{server}.{variable}"

    def key(self) -> bytes:
        return (self._instance.keys / "secrets.key").read_bytes()

    def set(self, server: str, variable: str, value: str) -> None:
        path = self._path(server, variable)
        replace_file(path, seal(self.key(), _FORMAT, value.encode(), path.name.encode()), 0o600)

    def get(self, server: str, variable: str) -> str:
        """From the store, or else from the systemd credential `SERVER.VARIABLE`."""
        path = self._path(server, variable)
        fix = f"Run `{self._instance.command('secret', 'set', server, variable)}`."
        if path.exists():
            try:
                return unseal(self.key(), _FORMAT, path.read_bytes(), path.name.encode()).decode()
            except ValueError:
                raise Problem(f"The secret {variable} of {server} is damaged.", fix) from None
        if credential := self._systemd_credentials().get(path.name):
            return as_secret(credential.read_bytes(), variable)
        raise Problem(f"The secret {variable} of {server} is not set.", fix)

    def _systemd_credentials(self) -> dict[str, Path]:
        folder = os.environ.get("CREDENTIALS_DIRECTORY") or self._instance.credentials
        return {path.name: path for path in Path(folder).glob("?*.?*")} if folder else {}

    def all_values(self) -> list[tuple[str, str, str]]:
        """The server, variable and value of every secret that `get` could give."""
        found = []
        for name in {*os.listdir(self._instance.secrets), *self._systemd_credentials()}:
            server, _, variable = name.partition(".")
            with contextlib.suppress(Problem, FileNotFoundError):
                found.append((server, variable, self.get(server, variable)))
        return sorted(found)

    def remove(self, server: str, variable: str) -> bool:
        path = self._path(server, variable)
        if not path.exists():
            return False
        path.unlink()
        flush_folder(path.parent)
        return True

    def names(self) -> list[tuple[str, str]]:
        """The server and variable of each stored secret."""
        parts = (path.name.partition(".") for path in sorted(self._instance.secrets.iterdir()))
        return [(server, variable) for server, _, variable in parts if server]
