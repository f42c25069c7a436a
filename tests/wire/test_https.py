import contextlib
import gzip
import socket
import time
import zlib
from types import SimpleNamespace

import anyio
import pytest

from ecl_sidecar.wire import https, tcp
from harness.http_proxy import Proxy
from harness.scripted_https import Scripted
from harness.tls import Authority

pytestmark = pytest.mark.anyio
OK = b"HTTP/1.1 200 OK\r\n"
GZIP = OK + b"content-encoding: gzip\r\n\r\n"


async def post(client, headers, body, max_bytes):
    async with client.stream("POST", headers, body) as response:
        await response.read(max_bytes)
    return response


@pytest.fixture
def server(authority):
    with Scripted(authority.server_context(), lambda it: it.answer(200, it.body)) as server:
        yield server


@pytest.fixture
async def client(server, authority):
    client = https.Client(f"{server.origin}/path?query", authority.pem, decompress=True)
    yield client
    client.close()


async def test_a_connection_is_kept_until_it_goes_stale(server, client):
    for body in (b"small", bytes(5 << 20)):
        assert (await post(client, {}, body, max_bytes=len(body))).body == body
    assert len(server.connections) == 1
    server.drop_connections()
    while client.is_connected():
        await anyio.sleep(0.01)
    assert (await post(client, {}, b"again", max_bytes=5)).body == b"again"
    assert [path for _, path, _, _ in server.seen] == ["/path?query"] * 3


async def test_the_last_check_runs_on_an_open_connection_and_can_stop_the_request(server, client):
    def refuse():
        raise PermissionError

    with pytest.raises(PermissionError):
        await client.send("POST", {}, b"stopped", refuse)
    assert client.is_connected()
    await post(client, {}, b"sent", max_bytes=9)
    assert [body for *_, body in server.seen] == [b"sent"]


@pytest.mark.parametrize("fault", ["other authority", "other host", "expired", "system anchors"])
async def test_nothing_is_sent_under_a_wrong_certificate(authority, fault, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(authority.ca_file))
    issuer = Authority(tmp_path) if fault == "other authority" else authority
    hosts = ["other.test"] if fault == "other host" else []
    with Scripted(issuer.server_context(*hosts, days=-1 if fault == "expired" else 1)) as server:
        client = https.Client(server.origin, None if fault == "system anchors" else authority.pem)
        with pytest.raises(https.UntrustedCertificate):
            await post(client, {}, b"", max_bytes=1)
    assert not server.seen


async def test_a_redirect_is_not_followed(server, client):
    server.script = lambda it: it.answer(307, location=f"{server.origin}/elsewhere")
    assert (await post(client, {}, b"", max_bytes=1)).status == 307
    assert len(server.seen) == 1


async def test_a_header_cannot_carry_another(server, client):
    with pytest.raises(https.NotSent) as refusal:
        await post(client, {"a": "hidden\r\nb: c"}, b"", max_bytes=1)
    assert "hidden" not in str(refusal.value)
    assert not server.connections


BAD_ANSWERS = {
    "nothing": (b"", "before it had answered"),
    "cut short": (OK + b"content-length: 9\r\n\r\nhalf", "before it had answered"),
    "not HTTP": (b"hello\r\n\r\n", "not HTTP"),
    "declared too long": (OK + b"content-length: 101\r\n\r\n", "more than 100 bytes"),
    "too long": (OK + b"\r\n" + bytes(101), "more than 100 bytes"),
    "long head": (OK + b"a: b\r\n" * 20_000 + b"\r\n", "headers"),
    "endless 1xx": (b"HTTP/1.1 103 Hint\r\n\r\n" * 20_000, "headers"),
    "unknown encoding": (OK + b"content-encoding: br\r\n\r\n0", "compressed"),
    "damaged gzip": (GZIP + b"not gzip", "damaged"),
    "gzip cut short": (GZIP + gzip.compress(b"0")[:-4], "too early"),
    "gzip too long": (GZIP + gzip.compress(bytes(101)), "more than 100 bytes"),
}


@pytest.mark.parametrize("kind", BAD_ANSWERS)
async def test_a_bad_answer_fails_the_request_without_a_resend(server, client, kind):
    await post(client, {}, b"first", max_bytes=9)
    server.script = lambda it: it.raw(BAD_ANSWERS[kind][0])
    with pytest.raises(https.NoResponse, match=BAD_ANSWERS[kind][1]):
        await post(client, {}, b"second", max_bytes=100)
    assert len(server.seen) == 2


TEXT = b"".join(b"%d " % n for n in range(100_000))


@pytest.mark.parametrize(
    ("encoding", "body"),
    [
        ("gzip", gzip.compress(TEXT)),
        ("GZIP", gzip.compress(TEXT[:9]) + gzip.compress(b"") + gzip.compress(TEXT[9:])),
        ("deflate", zlib.compress(TEXT)),
    ],
    ids=["gzip", "several members", "deflate"],
)
async def test_a_compressed_answer_is_taken(server, client, encoding, body):
    server.script = lambda it: it.answer(200, body, content_encoding=encoding)
    for _ in range(2):
        assert (await post(client, {}, b"", max_bytes=len(TEXT))).body == TEXT
    assert server.accepted == 1


async def test_a_bomb_is_refused_before_much_of_it_is_unpacked(server, client):
    server.script = lambda it: it.raw(GZIP + gzip.compress(bytes(8 << 20)) * 100)
    async with client.stream("POST", {}, b"") as response:
        with pytest.raises(https.TooLarge):
            await response.read(1 << 20)
    assert response.decompressed_bytes < 2 << 20


async def test_only_a_client_that_allows_compression_takes_it(server, authority):
    server.script = lambda it: it.raw(GZIP + gzip.compress(b"0"))
    with pytest.raises(https.NoResponse, match="compressed"):
        await post(https.Client(server.origin, authority.pem), {}, b"", max_bytes=9)


@pytest.mark.parametrize(
    ("pause", "suspended", "headers", "kept"),
    [
        (6, 0, {}, True),
        (60, 0, {}, True),
        (241, 0, {}, True),
        (301, 0, {}, False),
        (4.6, 0, {}, False),
        (59.6, 0, {}, False),
        (1, 20, {}, False),
        (1.6, 0, {"keep_alive": "timeout=2, max=100"}, False),
    ],
)
async def test_a_connection_outlives_a_pause_unless_it_may_be_closing(
    server, client, monkeypatch, pause, suspended, headers, kept
):
    def set_clocks(awake, asleep):
        clocks = {"monotonic": lambda: awake, "clock_gettime": lambda _: awake + asleep}
        fake = SimpleNamespace(**clocks, CLOCK_BOOTTIME=time.CLOCK_BOOTTIME)
        monkeypatch.setattr(https.connection, "time", fake)

    server.script = lambda it: it.answer(200, **headers)
    set_clocks(0, 0)
    await post(client, {}, b"", max_bytes=0)
    set_clocks(pause, suspended)
    await post(client, {}, b"", max_bytes=0)
    assert (server.accepted, len(server.seen)) == (1 if kept else 2, 2)


@contextlib.contextmanager
def dropping_packets(host, port):
    """A listener whose queue is full leaves every further SYN unanswered."""
    with socket.create_server((host, port), backlog=0), socket.create_connection((host, port)):
        yield


async def test_an_address_that_drops_packets_does_not_hold_up_the_next(server, client, monkeypatch):
    monkeypatch.setattr(tcp, "CONNECT_SECONDS", 3600)
    monkeypatch.setattr(tcp, "resolve", lambda _: ["127.0.0.2", "127.0.0.1"])
    with dropping_packets("127.0.0.2", server.server_port), anyio.fail_after(60):
        assert (await post(client, {}, b"", max_bytes=0)).address == "127.0.0.1"
        client.close()
        monkeypatch.setattr(tcp, "CONNECT_SECONDS", 0.1)
        monkeypatch.setattr(tcp, "resolve", lambda _: ["127.0.0.2"])
        with pytest.raises(https.NotSent, match="no answer"):
            await post(client, {}, b"", max_bytes=0)


def test_the_address_families_take_turns(monkeypatch):
    found = [(socket.AF_INET6, 0, 0, "", (each, 0)) for each in ("::a", "::b", "::c")]
    found.append((socket.AF_INET, 0, 0, "", ("127.0.0.1", 0)))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
    assert tcp.resolve("a.test") == ["::a", "127.0.0.1", "::b", "::c"]


async def test_a_proxy_looks_up_the_host_and_sees_only_a_tunnel(authority):
    with (
        Scripted(authority.server_context("far.test"), lambda it: it.answer(200)) as server,
        Proxy(server.origin, login="al:p@ss") as proxy,
    ):

        async def through(login, target=f"far.test:{server.server_port}"):
            proxy_url = f"http://{login}{proxy.address}"
            client = https.Client(f"https://{target}", authority.pem, proxy=proxy_url)
            with contextlib.closing(client):
                return await post(client, {}, b"", max_bytes=0)

        assert (await through("al:p%40ss@")).status == 200
        assert "proxy-authorization" not in server.seen[0][2]
        with pytest.raises(https.ProxyFailure, match="407"):
            await through("")
        with pytest.raises(https.UntrustedCertificate):
            await through("al:p%40ss@", f"other.test:{server.server_port}")
        assert len(server.seen) == 1


async def test_a_proxy_is_not_asked_for_an_address_that_is_not_allowed(server):
    with Proxy(server.origin) as proxy:
        options = {"proxy": f"http://{proxy.address}", "allow_address": lambda _: False}
        with pytest.raises(https.AddressNotAllowed):
            await https.Client(server.origin, **options).connect()
    assert not proxy.tunnels
