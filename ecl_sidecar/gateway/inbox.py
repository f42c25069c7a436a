"""An agent's messages that wait their turn. A cancellation never waits behind them."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import compress, repeat
from operator import contains

from ecl_sidecar.claim.model import MIB
from ecl_sidecar.gateway.budgets import Budgets
from ecl_sidecar.gateway.request import Malformed
from ecl_sidecar.wire import mcp, rpc
from ecl_sidecar.wire.channel import Channel

_MOST_BYTES, _ASSURED_BYTES, _MOST_SHARED_BYTES = 64 * MIB, 4 * MIB, 256 * MIB
_ENTRY_BYTES = 1024


@dataclass(eq=False)
class Waiting:
    """A message that has yet to be parsed."""

    line: bytes | rpc.Oversize
    id: str | int | None
    cancelled: bool = False

    @property
    def size(self) -> int:
        return _ENTRY_BYTES + (len(self.line) if isinstance(self.line, bytes) else 0)


class Inbox:
    """Reads on however much waits, and so refuses what would take too much memory."""

    def __init__(
        self, channel: Channel, budgets: Budgets, on_cancel: Callable[[str | int], None]
    ) -> None:
        self._channel, self._budgets, self._on_cancel = channel, budgets, on_cancel
        self._waiting: deque[Waiting] = deque()
        self._by_id: dict[str | int | None, Waiting] = {}
        self._bytes = 0
        self._arrived = asyncio.Event()
        self._ended = False

    async def fill(self, send: Callable[[rpc.Json], Awaitable[None]]) -> None:
        """Returns when the agent has finished sending. `send` gets the refusals."""
        try:
            while True:
                if refused := self._add(await self._channel.receive()):
                    error = Malformed(refused.id, mcp.INTERNAL_ERROR, mcp.TOO_MANY_WAIT)
                    await send(error.response)
        except EOFError:
            self._ended = True
            self._arrived.set()

    def catch_up(self) -> None:
        """Acts on the cancellations that the socket holds now, for a call about to be written."""
        self._channel.read_ahead()
        lines = self._channel.lines.ready  # `fill` meets them again, to no further effect
        for line in compress(lines, map(contains, lines, repeat(b"cancelled"))):
            if (target := rpc.heading(line).cancels) is not None:
                self._cancel(target)

    def _has_room(self) -> bool:
        crowded = self._budgets.waiting_bytes > _MOST_SHARED_BYTES
        return self._bytes < (_ASSURED_BYTES if crowded else _MOST_BYTES)

    def _add(self, line: bytes | rpc.Oversize) -> Waiting | None:
        """Returns a request for which there is no room."""
        identifier, target = rpc.heading(line)
        if target is not None:
            self._cancel(target)
            return None
        entry = Waiting(line, identifier)
        if not self._has_room():
            return None if identifier is None else entry
        self._waiting.append(entry)
        self._by_id.setdefault(identifier, entry)
        self._count(entry.size)
        self._arrived.set()
        return None

    def _cancel(self, target: str | int) -> None:
        if entry := self._by_id.get(target):
            entry.cancelled = True
        self._on_cancel(target)

    def _count(self, size: int) -> None:
        self._bytes += size
        self._budgets.waiting_bytes += size

    async def first(self) -> Waiting | None:
        """The oldest, which can be cancelled until `remove_first`. None after the last."""
        if self._waiting:
            await asyncio.sleep(0)  # a flood on one connection must not starve the others
        while not (self._waiting or self._ended):
            self._arrived.clear()
            await self._arrived.wait()
        return self._waiting[0] if self._waiting else None

    def remove_first(self) -> None:
        entry = self._waiting.popleft()
        self._count(-entry.size)
        if self._by_id.get(entry.id) is entry:
            del self._by_id[entry.id]

    def clear(self) -> None:
        while self._waiting:
            self.remove_first()
