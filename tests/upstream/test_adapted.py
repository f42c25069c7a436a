"""A remote server behind the adapter: what was on the wire, and writes that fail."""

import contextlib
import json

import anyio
import pytest

from ecl_sidecar.adapter.legacy import LegacyAdapter
from ecl_sidecar.claim.lock import Launch
from ecl_sidecar.upstream.adapted import AdaptedTransport, Wire
from ecl_sidecar.upstream.session import ServerSession
from ecl_sidecar.wire import rpc
from ecl_sidecar.wire.channel import NotWritten, PartlyWritten
from harness.client import META
from harness.rig import masker_without_secrets

pytestmark = pytest.mark.anyio
QUESTION = b'{"jsonrpc":"2.0","id":"q\xc3\xa9","method":"elicitation/create"}'
DONE = b'{"jsonrpc":"2.0", "id":1, "result":{}}'


class Asking:
    """A transport to a server that asks one question during a call."""

    def __init__(self):
        self.masker, self.sent, self.failure = masker_without_secrets(), [], None
        self.arrivals, self._inbox = anyio.create_memory_object_stream(8)

    async def send(self, message, line, last_check=None):
        if self.failure is NotWritten:
            raise NotWritten
        if last_check:
            last_check()
        self.sent.append(line)
        if self.failure:
            raise self.failure
        hello = json.dumps(rpc.result(message.get("id"), {"protocolVersion": "2025-11-25"}))
        replies = {"initialize": hello.encode(), "tools/call": QUESTION, None: DONE}
        if reply := replies.get(message.get("method")):
            self.arrivals.send_nowait(reply)

    async def receive(self):
        return await self._inbox.receive()

    async def ending(self):
        self.arrivals.close()
        self._inbox.close()
        return "ended", ""


@contextlib.asynccontextmanager
async def asked():
    """The server, a way to call it, the reply that holds its question, and a retry's members."""

    async def forward(identifier, **more):
        call = rpc.request(identifier, "tools/call", {"name": "t", "_meta": META} | more)
        reply = await session.forward(call, json.dumps(call).encode(), lambda: None, True)
        await reply.done.wait()
        return reply

    async with anyio.create_task_group() as tasks:
        transport = AdaptedTransport(LegacyAdapter([]), server := Asking(), tasks)
        session = ServerSession(transport, Launch(name="p"), True, tasks, None)
        await session.open()
        first = await forward(1)
        retry = {"requestState": first.response["result"]["requestState"]}
        yield server, forward, first, retry | {"inputResponses": {"input": {"action": "decline"}}}
        tasks.cancel_scope.cancel()


async def test_each_round_names_what_was_on_the_wire():
    async with asked() as (server, forward, first, retry):
        second, stale = await forward(2, **retry), await forward(3, **retry)
    assert first.wire == Wire(server.sent[-2], QUESTION)
    assert second.wire == Wire(server.sent[-1], DONE)
    assert stale.wire == Wire(None, None)


async def test_an_answer_that_was_not_written_can_be_sent_again():
    async with asked() as (server, forward, _, retry):
        server.failure = NotWritten
        with pytest.raises(NotWritten):
            await forward(2, **retry)
        server.failure = None
        assert "result" in (await forward(3, **retry)).response


async def test_an_answer_that_was_partly_written_fails_the_call_and_is_not_sent_again():
    async with asked() as (server, forward, _, retry):
        server.failure, before = PartlyWritten, len(server.sent)
        broken, again = await forward(2, **retry), await forward(3, **retry)
    assert (broken.response, broken.arrived) == (None, False)
    assert "error" in again.response
    assert len(server.sent) == before + 1


async def test_a_request_that_is_not_utf_8_does_not_end_the_session():
    async with asked() as (server, forward, _, retry):
        server.arrivals.send_nowait(b'{"jsonrpc":"2.0","id":"\xff","method":"ping"}')
        assert "result" in (await forward(2, **retry)).response


async def test_two_messages_on_one_line_do_not_end_the_session():
    """The gateway takes the line for an unreadable request, and answers it with an error."""
    async with asked() as (server, forward, _, retry):
        log = b'{"jsonrpc":"2.0","method":"notifications/message","params":{}}'
        server.arrivals.send_nowait(log + b'{"result":{},"jsonrpc":"2.0","id":7}')
        await anyio.wait_all_tasks_blocked()
        assert "result" in (await forward(2, **retry)).response
