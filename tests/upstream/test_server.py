"""How long a server's tool list is reused."""

from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import anyio
import pytest

from ecl_sidecar.claim.launch import Launch, Remote
from ecl_sidecar.claim.lock import LockedServer
from ecl_sidecar.claim.model import Limits
from ecl_sidecar.ecl.models.record import Server
from ecl_sidecar.ecl.timestamps import SECOND
from ecl_sidecar.upstream import server as module


@pytest.mark.anyio
async def test_time_asleep_counts_towards_the_age_of_a_listing(monkeypatch):
    launch = Mock(Launch, remote=Mock(Remote), projects=None)
    identity = Server("urn:test:server", "unreported", "unreported")
    about = {"instructions": None, "features": (), "tools": {}, "methods": {}}
    server = LockedServer(launch=launch, era="modern", identity=identity, **about)
    session = AsyncMock(usable=True, launch=launch, tools_changed=0)
    session.request.return_value = {"tools": []}
    monkeypatch.setattr(module, "start_session", AsyncMock(return_value=session))
    clock = SimpleNamespace(monotonic=lambda: 0)  # unlike the event loop's, it counts sleep
    async with anyio.create_task_group() as tasks:
        upstream = module.Upstream(None, tasks, None, Mock(), None, clock)
        await upstream.refresh_tools(server, Limits())
        tasks.cancel_scope.cancel()
    clock.monotonic = lambda: 299 * SECOND
    assert upstream.current(server)
    clock.monotonic = lambda: 301 * SECOND
    assert upstream.current(server) is None
