"""What an adapter is to its host: a state machine without I/O, with lines in and lines out."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import msgspec

from ecl_sidecar.wire.rpc import Lost, Oversize

NO_INPUT = b'{"jsonrpc":"2.0","method":"ecl-sidecar/noInput"}'
"""Precedes a call during which the server must not put questions to the agent."""


class Settings(msgspec.Struct, frozen=True):
    """How a server is to be spoken to. Each adaptation has a member here."""

    max_bytes: int
    """The limit on one message of the server's."""
    legacy: bool = False
    """It speaks a revision that begins with `initialize`."""
    roots: list[dict[str, str]] = []
    """The answer to a legacy server's `roots/list`."""
    numbers: bool = False
    """Its tools take fractions or large integers."""
    open_objects: bool = False
    """With `numbers`: so does each tool whose schema allows members that it does not declare."""
    unchecked: tuple[str, ...] = ()
    """With `numbers`: so do these tools, whatever their schemas say."""

    @property
    def needs_adapter(self) -> bool:
        return self.legacy or self.numbers


class ToGateway(NamedTuple):
    """A message for the gateway, or the news that a request has no usable answer."""

    item: bytes | Oversize | Lost
    answers: str | int | None = None
    """The id of the gateway's request, if this is its answer."""
    source: bytes | None = None
    """The server's message from which that answer was made, if there is one."""


class Output(msgspec.Struct):
    """What the host is to send, in order: first to the server, then to the gateway."""

    to_server: list[bytes] = []
    to_gateway: list[ToGateway] = []


class Prepared(NamedTuple):
    """A message of the gateway's, translated but not yet in effect.

    The host calls `commit` just before it writes the last line, or at once if there is none. So a
    call that is stopped at the release boundary (MG1-014) leaves no trace in the adapter.
    """

    to_server: list[bytes]
    commit: Callable[[], Output] = Output


class Superseded(Exception):
    """Raised by `commit` if another message has made the prepared one invalid."""


class Adapter(Protocol):
    """One adaptation. A further one can wrap an adapter and offer the same methods."""

    def from_gateway(self, line: bytes) -> Prepared: ...

    def from_server(self, item: bytes | Oversize | Lost) -> Output: ...

    def is_transparent(self) -> bool:
        """Whether a line that the server begins now could go to the gateway unread."""

    def cancel(self, identifier: object, reason: str) -> Output:
        """Gives up the call that the gateway knows by this id."""
