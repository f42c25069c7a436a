"""Choosing the transport for a server."""

import socket

from anyio.abc import TaskGroup

from ecl_sidecar.claim.instance import Instance
from ecl_sidecar.claim.lock import Launch
from ecl_sidecar.servers.egress import Egress, OnRefusal
from ecl_sidecar.servers.stdio import Process
from ecl_sidecar.servers.transport import Connect, Transport


def connector(
    instance: Instance, spawner: socket.socket, on_refusal: OnRefusal | None = None
) -> Connect:
    egress = Egress(on_refusal)

    async def connect(launch: Launch, max_bytes: int, tasks: TaskGroup) -> Transport:
        return await Process.start(spawner, launch, max_bytes, tasks, egress)

    return connect
