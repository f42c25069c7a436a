"""The built-in, read-only server."""

import contextlib
import sqlite3

import pytest

from harness.client import code_of, text_of
from harness.gateway import puppet

ALL = '[servers.all]\ngrant = "allow"\nscopes = ["session", "exchange", "evidence", "budget"]\n'


@pytest.fixture(scope="module")
def gateway(deploy_for_module):
    gateway = deploy_for_module(puppet(more='grant = "allow"\ncalls_per_minute = 50') + ALL)
    gateway.run("add", "one", "--scope", "session", "--grant", "allow", "--yes")
    gateway.client().call("echo", text="private words")
    return gateway


def data(answer):
    return answer["result"]["structuredContent"]


def test_each_tool_needs_its_own_scope(gateway):
    client = gateway.client("one", "legacy")
    assert [tool["name"] for tool in client.request("tools/list")["result"]["tools"]] == [
        "session_get"
    ]
    assert code_of(client.call("evidence_query")) == -31007
    assert code_of(gateway.client().call("session_get")) == -31007
    assert data(client.call("session_get"))["calls"] == 2


def test_answers_hold_metadata_only(gateway):
    client = gateway.client("all")
    (row,) = data(client.call("evidence_query", server="p", outcome="succeeded"))["calls"]
    assert data(client.call("exchange_get", id=row["id"])) == row
    assert row.keys() == {"id", "at", "server", "method", "tool", "outcome", "ms"}
    (rate,) = data(client.call("budget_get"))["rates"]
    assert (rate["of"], rate["per_minute"]) == ("the server p", 50)
    assert b"private words" not in b"".join(client.lines)
    review = gateway.json("log", "--outcome", "review")[0]
    assert client.call("exchange_get", id=review["id"])["result"]["isError"]


@pytest.mark.parametrize("arguments", [{"account": "root"}, {"limit": 101}, {"server": ["p"]}])
def test_schemas_are_closed_and_rows_capped(gateway, arguments):
    assert code_of(gateway.client("all").call("evidence_query", **arguments)) == -31001


def test_a_query_ends_at_its_time_limit_while_the_archive_is_stuck(gateway):
    client = gateway.client("all")
    with contextlib.closing(sqlite3.connect(gateway.home / "evidence" / "archive.sqlite")) as db:
        db.execute("BEGIN IMMEDIATE")
        client.call("session_get")
        assert "took too long" in text_of(client.call("evidence_query"))
    assert data(client.call("evidence_query"))["calls"]


def test_another_instance_reveals_nothing(gateway, deploy):
    theirs = deploy(ALL).client("all")
    assert theirs.call("exchange_get", id=gateway.calls()[0]["id"])["result"]["isError"]
    assert data(theirs.call("evidence_query", server="p"))["calls"] == []
