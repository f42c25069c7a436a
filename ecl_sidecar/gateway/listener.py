"""The launcher's end of the agent's socket. Who is calling is the kernel's word alone (MG1-001)."""

import contextlib
import logging
import re
import socket
import struct
from typing import NamedTuple

import anyio

from ecl_sidecar.ecl.canonical import verbatim
from ecl_sidecar.ecl.models.common import Digest, PinnedResource
from ecl_sidecar.gateway.connection import Connection
from ecl_sidecar.gateway.context import Gateway
from ecl_sidecar.upstream.transport import ServerFault
from ecl_sidecar.wire import mcp, rpc
from ecl_sidecar.wire.channel import Channel, NotWritten, PartlyWritten

_GREETING = re.compile(f"{mcp.GREETING}({mcp.SERVER_NAME})".encode())
_GREETING_SECONDS = 10

log = logging.getLogger(__name__)


class PeerCredentials(NamedTuple):
    pid: int
    uid: int
    gid: int

    @classmethod
    def of(cls, connection: socket.socket) -> "PeerCredentials":
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        return cls(*struct.unpack("iII", credentials))


class AgentListener:
    """Checks and serves each connection to the agent's socket."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self.connections: set[Connection] = set()
        self.count = 0
        """Includes those that have not yet greeted, and those whose calls are still ending."""

    async def accept(self, connection: socket.socket) -> None:
        gateway, caller = self._gateway, PeerCredentials.of(connection)
        agent, limits = gateway.instance.agent, gateway.policies.current().limits
        descriptor = connection.detach()
        channel = Channel(descriptor, descriptor, limits.message_bytes)
        self.count += 1
        try:
            if caller.uid != agent.uid:
                await _turn_away(channel, f"This gateway serves only the account {agent.name}.")
            elif self.count > limits.connections:
                await _turn_away(channel, "The limit `connections` is reached. Close some clients.")
            elif name := await _greeting(channel):
                if (await gateway.known_secrets.masker()).secrets_in(verbatim(name)):
                    name = "secret-as-name"  # the evidence names the server that was asked for
                await self._serve(channel, name, caller)
            else:
                await _turn_away(channel, "Use `ecl-sidecar connect NAME` of the same release.")
        except ServerFault as fault:
            await _turn_away(channel, str(fault))
        except Exception:
            log.exception("a connection failed inside the gateway")
        finally:
            self.count -= 1
            channel.close()

    async def _serve(self, channel: Channel, name: str, caller: PeerCredentials) -> None:
        uri = f"{self._gateway.instance.actor.id}:pid:{caller.pid}"
        reference = PinnedResource(uri=uri, digest=Digest.of_json(caller._asdict()))
        async with anyio.create_task_group() as tasks:
            connection = Connection(self._gateway, channel, name, reference, tasks)
            self.connections.add(connection)
            try:
                await connection.serve()
                await connection.calls_ended()
            finally:
                self.connections.discard(connection)
            tasks.cancel_scope.cancel()


async def _greeting(channel: Channel) -> str | None:
    with anyio.move_on_after(_GREETING_SECONDS), contextlib.suppress(EOFError):
        line = await channel.receive()
        if isinstance(line, bytes) and (greeted := _GREETING.fullmatch(line)):
            return greeted[1].decode()
    return None


async def _turn_away(channel: Channel, why: str) -> None:
    with contextlib.suppress(NotWritten, PartlyWritten):
        await channel.send(verbatim(rpc.notification(mcp.TURNED_AWAY, {"why": why})))
