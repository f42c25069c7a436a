"""Event streams, header marks and what the claim may say of headers."""

import pytest

from ecl_sidecar.claim.parser import parse_claim
from ecl_sidecar.errors import Problem
from ecl_sidecar.wire import mcp_headers
from ecl_sidecar.wire.rpc import Oversize
from ecl_sidecar.wire.sse import EventParser

STREAM = (
    b"\xef\xbb\xbfdata: one\n\n: comment\n\nevent: other\ndata: no\n\n"
    b"id: 4\nretry: 250\nevent: message\ndata:two\ndata:  lines\n\nid: 5\ndata: cut short\n"
)


@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r"])
def test_events_do_not_depend_on_how_the_stream_is_cut(ending):
    stream = STREAM.replace(b"\n", ending)
    for size in range(1, len(stream) + 1):
        events, pieces = (
            EventParser(100),
            (stream[n : n + size] for n in range(0, len(stream), size)),
        )
        assert [each for piece in pieces for each in events.feed(piece)] == [b"one", b"two\n lines"]
        assert (events.last_id, events.retry_seconds) == ("4", 0.25)


@pytest.mark.parametrize("long", [b"x" * 101, b"x" * 100_000, b"x\ndata: " * 51])
def test_an_event_over_the_limit_costs_only_itself(long):
    first, second = EventParser(100).feed(b"data: %b\n\ndata: %b\n\n" % (long, b"y" * 100))
    assert isinstance(first, Oversize)
    assert second == b"y" * 100


def marked(name="A", kind="string"):
    return {"type": kind, "x-mcp-header": name}


@pytest.mark.parametrize(
    "properties",
    [
        {"a": marked("")},
        {"a": marked("A\n")},
        {"a": marked(7)},
        {"a": marked(kind="number")},
        {"a": marked("A"), "b": marked("a")},
        {"a": {"items": marked()}},
        {"a": {"anyOf": [{"properties": {"b": marked()}}]}},
        {"a": {"$defs": {"b": marked()}}},
    ],
)
def test_invalid_marks(properties):
    assert mcp_headers.flaw({"inputSchema": {"properties": properties}})


def test_nested_values_are_mirrored_and_absent_ones_are_not():
    inner = {"b": marked("B", "boolean"), "c": marked("C"), "d": marked("D")}
    schema = {"properties": {"a": {"properties": inner, "default": marked()}}}
    params = {"name": "é", "arguments": {"a": {"b": False, "c": None}}}
    request = {"method": "tools/call", "params": params}
    assert mcp_headers.mirrored_headers(request, {"inputSchema": schema}) == {
        "mcp-protocol-version": "2026-07-28",
        "mcp-method": "tools/call",
        "mcp-name": "=?base64?w6k=?=",
        "mcp-param-b": "false",
    }


@pytest.mark.parametrize(
    ("url", "more", "cause"),
    [
        ("https://a.test/?api_key=hidden", "", "credential"),
        ("https://me:hidden@a.test/", "", "credential"),
        ("https://${HOST}/", 'secrets = ["HOST"]', "secret in its host"),
        ("https://[a.test]/", "", "must be a URL"),
        ("https://[a.test/", "", "must be a URL"),
        ("http://a.test/", "plain_http_for_testing = true", "https://"),
        ("https://a.test/", 'headers.X-Api-Key = "hidden"', "credential"),
        ("https://a.test/", 'headers.Host = "b.test"', "by the gateway"),
        ("https://a.test/", 'headers.Mcp-Name = "b"', "by the gateway"),
        ("https://a.test/", 'headers.A = "${KEY}"', "lacks KEY"),
        ("https://a.test/", 'headers.A = "${SIGN_IN_KEY}"', "cannot give out"),
        ("https://a.test/", 'oauth = true\nheaders.authorization = "a"', "cannot go with"),
    ],
)
def test_what_a_claim_cannot_say_of_a_remote_server(url, more, cause):
    with pytest.raises(Problem, match=cause) as refusal:
        parse_claim(f'[servers.a]\nurl = "{url}"\n{more}\n', "claim.toml")
    assert "hidden" not in str(refusal.value)
