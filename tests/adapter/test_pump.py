"""The pump, between real pipes."""

import json
import os
import select
import threading
from types import SimpleNamespace

import msgspec
import pytest

from ecl_sidecar.adapter.interface import Settings
from ecl_sidecar.adapter.pump import interpose
from ecl_sidecar.wire import numbers, rpc

LIMIT = 2_000_000


@pytest.fixture
def ends(request):
    (stdin, to_pump), (from_pump, stdout) = os.pipe(), os.pipe()
    settings = msgspec.json.encode(getattr(request, "param", Settings(LIMIT, legacy=True)))
    server_in, server_out, thread = interpose(settings, stdin, stdout)
    thread.start()
    with (
        open(to_pump, "wb", 0) as calls,
        open(from_pump, "rb") as answers,
        open(server_in, "rb") as requests,
        open(server_out, "wb", 0) as replies,
    ):
        yield SimpleNamespace(calls=calls, answers=answers, requests=requests, replies=replies)
    thread.join(10)
    assert not thread.is_alive()


def write(pipe, *messages):
    data = b"".join(json.dumps(each).encode() + b"\n" for each in messages)
    writer = threading.Thread(target=pipe.write, args=[data], daemon=True)
    writer.start()
    return writer


def test_a_server_that_writes_before_it_reads_is_not_stuck(ends):
    large = {"text": "x" * 1_500_000}
    write(ends.calls, rpc.request(1, "tools/call", large)).join(10)
    write(ends.replies, rpc.request("p", "ping", {}), rpc.notification("n", large))
    assert json.loads(ends.answers.readline())["params"] == large
    assert [json.loads(ends.requests.readline())["id"] for _ in range(2)] == [1, "p"]


@pytest.mark.parametrize(
    ("pipe", "message"),
    [
        ("replies", rpc.notification("n", {"text": "x" * 3000})),
        ("replies", rpc.request("x" * 3000, "ping", {})),
        ("calls", rpc.request(1, "tools/call", {"text": "x" * 3000})),
    ],
)
def test_a_flood_that_nobody_reads_has_to_wait(ends, pipe, message):
    pipe, line, written = getattr(ends, pipe), json.dumps(message).encode() + b"\n", 0
    while written < 3 * LIMIT and select.select([], [pipe], [], 0.3)[1]:
        written += pipe.write(line)
    assert written < 3 * LIMIT


def test_an_answer_over_the_limit_is_still_over_it_for_the_gateway(ends):
    write(ends.calls, rpc.request(7, "tools/call", {}))
    ends.requests.readline()
    write(ends.replies, rpc.result(7, {"text": "x" * LIMIT}))
    passed = ends.answers.readline().removesuffix(b"\n")
    assert (len(passed) > LIMIT, rpc.outline(passed)["id"]) == (True, 7)


def test_each_side_sees_the_others_end(ends):
    ends.calls.close()
    assert ends.requests.read() == b""
    ends.replies.write(b'{"method":"last"}')
    ends.replies.close()
    assert ends.answers.read() == b'{"method":"last"}\n'


def test_a_call_that_the_server_has_not_been_given_can_be_cancelled(ends):
    calls = [rpc.request(n, "tools/call", {"text": "x" * 600_000}) for n in (1, 2, 3)]
    write(ends.calls, *calls, rpc.notification("notifications/cancelled", {"requestId": 2}))
    assert json.loads(ends.answers.readline())["id"] == 2
    assert [json.loads(ends.requests.readline())["id"] for _ in range(2)] == [1, 3]


NUMBERS = pytest.mark.parametrize("ends", [Settings(LIMIT, numbers=True)], indirect=True)


@NUMBERS
def test_a_listing_is_declared_even_behind_a_line_that_is_half_passed_on(ends):
    ends.replies.write(b'{"id":1,')
    assert ends.answers.read(8) == b'{"id":1,'
    write(ends.calls, rpc.request(2, "tools/list", {}))
    ends.requests.readline()
    tool = {"name": "t", "inputSchema": {"properties": {"x": {"type": "number"}}}}
    ends.replies.write(
        b'"result":{}}\n%b\n' % msgspec.json.encode(rpc.result(2, {"tools": [tool]}))
    )
    assert ends.answers.readline() == b'"result":{}}\n'
    assert numbers.KEYWORD.encode() in ends.answers.readline()
    write(ends.calls, rpc.request(3, "tools/call", {"name": "t", "arguments": {"x": "0.5"}}))
    assert json.loads(ends.requests.readline())["params"]["arguments"] == {"x": 0.5}


@NUMBERS
def test_the_pumps_own_answer_never_lands_inside_a_line_of_the_servers(ends):
    ends.replies.write(b'{"id":0,')
    assert ends.answers.read(8) == b'{"id":0,'
    calls = [rpc.request(n, "tools/call", {"text": "x" * 600_000}) for n in (1, 2, 3)]
    cancel = rpc.notification("notifications/cancelled", {"requestId": 2})
    write(ends.calls, *calls[:2], cancel, calls[2]).join(10)
    ends.replies.write(b'"result":{}}\n')
    assert ends.answers.readline() == b'"result":{}}\n'
    assert json.loads(ends.answers.readline())["id"] == 2
    assert [json.loads(ends.requests.readline())["id"] for _ in range(2)] == [1, 3]
