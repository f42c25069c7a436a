"""The launcher's two sockets. Who is calling is the kernel's word alone (MG1-001)."""

import contextlib
import inspect
import logging
import os
import pwd
import re
import socket
import struct
from typing import Any, NamedTuple

import anyio
import msgspec

from ecl_sidecar.control.handlers import Desk
from ecl_sidecar.ecl.canonical import Json, digest_of, verbatim
from ecl_sidecar.errors import Problem
from ecl_sidecar.gateway.connection import Connection
from ecl_sidecar.gateway.context import Gateway
from ecl_sidecar.instance import Instance
from ecl_sidecar.wire import mcp, rpc
from ecl_sidecar.wire.channel import Channel, NotWritten, PartlyWritten

_GREETING = re.compile(f"{mcp.GREETING}({mcp.SERVER_NAME})".encode())
_GREETING_SECONDS = 10
_REQUEST_BYTES = 1 << 20

log = logging.getLogger(__name__)


class Caller(NamedTuple):
    pid: int
    uid: int
    gid: int

    @classmethod
    def of(cls, connection: socket.socket) -> "Caller":
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        return cls(*struct.unpack("iII", credentials))


class AgentDoor:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self.connections: set[Connection] = set()
        self.count = 0
        """Includes those that have not yet greeted, and those whose calls are still ending."""

    async def admit(self, connection: socket.socket) -> None:
        gateway, caller = self._gateway, Caller.of(connection)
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
                await self._serve(channel, name, caller)
            else:
                await _turn_away(channel, "Use `ecl-sidecar connect NAME` of the same release.")
        except Exception:
            log.exception("a connection failed inside the gateway")
        finally:
            self.count -= 1
            channel.close()

    async def _serve(self, channel: Channel, name: str, caller: Caller) -> None:
        reference = {
            "uri": f"{self._gateway.instance.actor['id']}:pid:{caller.pid}",
            "digest": digest_of(caller._asdict()),
        }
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


class _Request(msgspec.Struct):
    do: str
    arguments: list[Any]
    by: str
    """Believed only from root, for whom it is the person behind `sudo`."""


def _operator(instance: Instance, uid: int) -> str | None:
    """The account's name if it may operate this gateway."""
    try:
        user = pwd.getpwuid(uid)
        name, groups = user.pw_name, os.getgrouplist(user.pw_name, user.pw_gid)
    except KeyError:
        name, groups = str(uid), []
    if uid == instance.agent.uid:
        return name if instance.same_account else None
    return name if uid == 0 or instance.operator_gid() in groups else None


async def attend_operator(gateway: Gateway, connection: socket.socket, serving: bool) -> None:
    uid = Caller.of(connection).uid
    descriptor = connection.detach()
    channel = Channel(descriptor, descriptor, _REQUEST_BYTES)
    try:
        while isinstance(line := await channel.receive(), bytes):
            if (operator := _operator(gateway.instance, uid)) is None:
                reply = {"cause": "This account is not an operator.", "fix": "Use sudo."}
                return await channel.send(msgspec.json.encode(reply))
            request = msgspec.json.decode(line, type=_Request)
            desk = Desk(gateway, request.by[:64] if uid == 0 else operator, serving)
            await channel.send(msgspec.json.encode(await _reply(desk, request)))
    except (EOFError, NotWritten, PartlyWritten, msgspec.DecodeError):
        pass
    except Exception:
        log.exception("an operator's request failed inside the gateway")
    finally:
        channel.close()


async def _reply(desk: Desk, request: _Request) -> Json:
    handler = None if request.do.startswith("_") else getattr(desk, request.do, None)
    try:
        if handler is None:
            raise TypeError
        kinds = [each.annotation for each in inspect.signature(handler).parameters.values()]
        arguments = [msgspec.convert(*each) for each in zip(request.arguments, kinds, strict=True)]
    except (TypeError, ValueError):
        return {"cause": "The running gateway is of another release.", "fix": "Restart it."}
    try:
        return {"value": await handler(*arguments)}
    except Problem as problem:
        return {"cause": problem.cause, "fix": problem.fix}
