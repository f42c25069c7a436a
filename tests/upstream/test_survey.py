"""Finding the era of a server that answers later than the probe waits."""

import anyio
import pytest

from ecl_sidecar.adapter.factory import create_adapter
from ecl_sidecar.claim.lock import Launch
from ecl_sidecar.claim.model import Limits
from ecl_sidecar.ecl.canonical import verbatim
from ecl_sidecar.upstream import survey
from ecl_sidecar.upstream.adapted import AdaptedTransport
from ecl_sidecar.wire import mcp, rpc
from harness.rig import masker_without_secrets


class Slow:
    """Speaks only the newer revision, and leaves the first `server/discover` unanswered."""

    def __init__(self, is_first):
        self.masker, self._is_first = masker_without_secrets(), is_first
        self._out, self._in = anyio.create_memory_object_stream(8)

    async def send(self, message, line, last_check=None):
        if self._is_first or "id" not in message:
            return
        last_check()
        answer = rpc.result(message["id"], {"supportedVersions": [mcp.REVISION], "tools": []})
        if message["method"] == "initialize":
            answer = rpc.error(message["id"], mcp.UNSUPPORTED_VERSION, "Unsupported")
        await self._out.send(verbatim(answer))

    async def receive(self):
        try:
            return await self._in.receive()
        except anyio.EndOfStream:
            raise EOFError from None

    def hang_up(self):
        self._out.close()

    async def ending(self):
        self._in.close()
        return "ended", ""


@pytest.mark.anyio
async def test_a_newer_server_that_is_slow_to_start_is_not_taken_for_an_older_one(monkeypatch):
    async def connect(launch, settings, tasks):
        started.append(server := Slow(is_first=not started))
        if settings.needs_adapter:
            return AdaptedTransport(create_adapter(settings), server, tasks)
        return server

    started = []
    monkeypatch.setattr(survey, "_PROBE_SECONDS", 0.01)
    found = await survey.survey(connect, Launch(name="p"), Limits())
    assert getattr(found, "era", found) == "modern"
