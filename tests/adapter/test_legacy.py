"""The answer to an older server's question, when the connection breaks under it."""

import anyio
import pytest

from ecl_sidecar.adapter.legacy import LegacyPeer
from ecl_sidecar.claim.lock import Launch
from ecl_sidecar.ecl.canonical import verbatim
from ecl_sidecar.wire import rpc
from ecl_sidecar.wire.channel import PartlyWritten
from harness.client import META


class Breaking:
    """Asks one question, and breaks while the answer is being written."""

    def __init__(self):
        self.secrets, self.answers = {}, 0
        self._arrivals = [verbatim(rpc.request("q", "elicitation/create", {}))]

    async def send(self, message, line, last_check=None):
        if "result" in message:
            self.answers += 1
            raise PartlyWritten
        if last_check:
            last_check()

    async def receive(self):
        return self._arrivals.pop() if self._arrivals else await anyio.sleep_forever()

    async def ending(self):
        return "ended", ""


@pytest.mark.anyio
async def test_it_fails_the_call_and_cannot_be_sent_again():
    async def forward(identifier, **more):
        call = rpc.request(identifier, "tools/call", {"name": "t", "_meta": META} | more)
        reply = await peer.forward(call, b"", lambda: None, True)
        await reply.done.wait()
        return reply

    transport = Breaking()
    async with anyio.create_task_group() as tasks:
        peer = LegacyPeer(transport, Launch(name="p"), tasks, None)
        state = (await forward(1)).response["result"]["requestState"]
        retry = {"requestState": state, "inputResponses": {"input": {"action": "decline"}}}
        broken, again = await forward(2, **retry), await forward(3, **retry)
        tasks.cancel_scope.cancel()
    assert (broken.response, broken.arrived) == (None, False)
    assert "error" in again.response
    assert transport.answers == 1
