"""The operator's API: its table, and what a command of another release is told."""

import socket
import typing

import pytest

from ecl_sidecar.control import messages
from ecl_sidecar.control.client import Client
from ecl_sidecar.control.handlers import HANDLERS
from ecl_sidecar.errors import Problem
from harness.rig import Rig


def test_each_request_has_one_handler_that_gives_its_reply():
    assert set(HANDLERS) == set(messages.OperatorRequest.__subclasses__())
    for kind, handler in HANDLERS.items():
        *_, request, reply = typing.get_type_hints(handler).values()
        assert (request, reply) == (kind, kind.reply_type())


def test_a_request_that_is_not_in_the_table_asks_for_a_restart():
    with Rig() as rig:
        for request in (["new"], ["_record"], ["halt"], ["halt", 1], ["halt", "", "more"]):
            with pytest.raises(Problem, match=r"another release\. Restart it"):
                rig.ask(*request)
        assert rig.ask("status")["halted"] is None


def test_a_reply_of_another_shape_asks_for_a_restart():
    ours, theirs = socket.socketpair()
    with theirs:
        client = Client(ours)
        theirs.sendall(b'{"value": {"serving": true}}\n')
        with pytest.raises(Problem, match=r"another release\. Restart it"):
            client.request(messages.GetStatus())
        assert theirs.recv(100).startswith(b'{"do":"status","arguments":[],"by":')
        client.close()
