"""Choosing the transport for a server."""

import functools
import socket
from collections.abc import Callable

from anyio.abc import TaskGroup

from ecl_sidecar.adapter.factory import create_adapter
from ecl_sidecar.adapter.interface import Settings
from ecl_sidecar.claim.launch import Launch
from ecl_sidecar.egress.proxy import EgressLimits, OnRefusal
from ecl_sidecar.instance import Instance
from ecl_sidecar.upstream.adapted import AdaptedTransport
from ecl_sidecar.upstream.known_secrets import KnownSecrets
from ecl_sidecar.upstream.stderr_log import StderrLog
from ecl_sidecar.upstream.stdio import StdioTransport, fetch_secrets
from ecl_sidecar.upstream.transport import Connect, Transport


def connector(
    instance: Instance,
    spawner: socket.socket,
    known: KnownSecrets,
    on_refusal: OnRefusal | None = None,
    on_limit: Callable[[str, str], None] = lambda server, limit: None,
    stderr: dict[str, list[StderrLog]] | None = None,
) -> Connect:
    egress = EgressLimits(on_refusal)

    async def connect(launch: Launch, settings: Settings, tasks: TaskGroup) -> Transport:
        masker = await known.for_server(launch.name)
        if launch.remote:
            from ecl_sidecar.upstream.http.credentials import Credentials
            from ecl_sidecar.upstream.http.streamable import Streamable

            fetch = functools.partial(fetch_secrets, spawner)
            credentials = Credentials(instance, launch, launch.remote, fetch)
            await credentials.freshen()
            http = Streamable(credentials, launch.remote.anchors, settings.max_bytes, tasks, masker)
            if settings.needs_adapter:
                return AdaptedTransport(create_adapter(settings), http, tasks)
            return http
        reached = functools.partial(on_limit, launch.name)
        recent = [] if stderr is None else stderr.setdefault(launch.name, [])
        return await StdioTransport.start(
            spawner, launch, settings, tasks, egress, masker, reached, recent
        )

    return connect
