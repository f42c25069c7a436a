"""The launcher's end of the operator's socket. Who is asking is the kernel's word alone."""

import logging
import os
import pwd
import socket

import msgspec

from ecl_sidecar.control.handlers import handle
from ecl_sidecar.control.messages import ReplyLine, RequestLine
from ecl_sidecar.control.operator import Operator
from ecl_sidecar.errors import Problem
from ecl_sidecar.gateway.context import Gateway
from ecl_sidecar.gateway.listener import PeerCredentials
from ecl_sidecar.instance import Instance
from ecl_sidecar.wire.channel import Channel, NotWritten, PartlyWritten

_REQUEST_BYTES = 1 << 20

log = logging.getLogger(__name__)


async def serve_operator(gateway: Gateway, connection: socket.socket, serving: bool) -> None:
    """Answers one connection's requests. The account is checked again for each."""
    uid = PeerCredentials.of(connection).uid
    descriptor = connection.detach()
    channel = Channel(descriptor, descriptor, _REQUEST_BYTES)
    try:
        while isinstance(line := await channel.receive(), bytes):
            if (name := _operator_name(gateway.instance, uid)) is None:
                reply = ReplyLine(cause="This account is not an operator.", fix="Use sudo.")
                return await channel.send(msgspec.json.encode(reply))
            request = msgspec.json.decode(line, type=RequestLine)
            operator = Operator(request.by[:64] if uid == 0 else name, serving)
            try:
                value = await handle(gateway, operator, request.do, request.arguments)
                reply = ReplyLine(msgspec.Raw(msgspec.json.encode(value)))
            except Problem as problem:
                reply = ReplyLine(cause=problem.cause, fix=problem.fix)
            await channel.send(msgspec.json.encode(reply))
    except (EOFError, NotWritten, PartlyWritten, msgspec.DecodeError):
        pass
    except Exception:
        log.exception("an operator's request failed inside the gateway")
    finally:
        channel.close()


def _operator_name(instance: Instance, uid: int) -> str | None:
    """The account's name, if it may operate this gateway (MG1-001)."""
    try:
        user = pwd.getpwuid(uid)
        name, groups = user.pw_name, os.getgrouplist(user.pw_name, user.pw_gid)
    except KeyError:
        name, groups = str(uid), []
    if uid == instance.agent.uid:
        return name if instance.same_account else None
    return name if uid == 0 or instance.operator_gid() in groups else None
