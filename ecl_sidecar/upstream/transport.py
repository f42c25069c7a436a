"""The interface of a transport, which carries messages to one running server."""

from collections.abc import Awaitable, Callable
from typing import Protocol

from anyio.abc import TaskGroup

from ecl_sidecar.adapter.interface import Settings
from ecl_sidecar.claim.lock import Launch
from ecl_sidecar.ecl.canonical import Content, Json
from ecl_sidecar.errors import Problem
from ecl_sidecar.output.masker import ServerMasker
from ecl_sidecar.wire.rpc import Lost as Lost
from ecl_sidecar.wire.rpc import Oversize

LastCheck = Callable[[], None]


class ServerFault(Problem):
    """A server failed. Only `detail`, which is for the operator, may hold text of the server's."""

    def __init__(self, cause: str, fix: str = "", detail: str = "") -> None:
        super().__init__(cause, fix)
        self.detail = detail


class Declined(ServerFault):
    """A remote server turned a request away before acting. The cause says what to do."""

    AGENT_ADVICE = "It is safe to repeat. If the user must act first, tell them."


class Transport(Protocol):
    """Pipes or HTTP, as a session uses them."""

    masker: ServerMasker
    tools: dict[str, Content]
    """The latest listing, from which HTTP learns which arguments go in headers too."""

    def is_ready(self) -> bool:
        """Whether a message could probably go at once."""

    async def ready(self) -> None:
        """Waits until it could."""

    async def send(self, message: Json, line: bytes, last_check: LastCheck | None = None) -> None:
        """Sends `line`, the text of `message`, at most once.

        `last_check` runs when the way is open, just before the first byte, and may raise to stop
        it. Raises `NotWritten` if no byte went, and `PartlyWritten` if some may have.
        """

    async def receive(self) -> bytes | Oversize | Lost:
        """Raises EOFError when the server is gone."""

    def hang_up(self) -> None:
        """Lets the server go. `receive` then raises EOFError."""

    async def ending(self) -> tuple[str, str]:
        """After EOFError: what became of the server, and the end of its stderr."""


Connect = Callable[[Launch, Settings, TaskGroup], Awaitable[Transport]]
"""Reaches a server, with an adapter if it needs one. The group is for the transport's tasks."""
