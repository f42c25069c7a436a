"""What the launcher asks of the spawner, and what a supervisor tells the launcher."""

import contextlib
import os
import socket

import msgspec

HASH_SECRETS = b"hash-secrets"
"""The launcher's request for hashes of the secrets. Any other is a `Launch.request`."""


class SupervisorMessage(msgspec.Struct, omit_defaults=True):
    secrets: dict[str, str] | None = None
    """The server is ready. Only a remote one's values are given, for the launcher to send."""
    cause: str | None = None
    """It could not start."""
    fix: str = ""
    status: int | None = None
    """It has ended."""
    limit: str | None = None
    """It has reached one of its limits, which this sentence names."""
    share_mounts: tuple[str, ...] = ()
    """At the start: how each share begins its line in the `mountinfo` that is sent along."""

    def send(self, control: socket.socket, *descriptors: int) -> None:
        """Hands over the descriptors. A launcher that has gone is no error."""
        with contextlib.suppress(OSError):
            socket.send_fds(control, [msgspec.json.encode(self)], descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
