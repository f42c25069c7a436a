import gzip

import anyio
import pytest

from ecl_sidecar.wire import https
from harness.scripted_https import Scripted
from harness.tls import Authority

pytestmark = pytest.mark.anyio
OK = b"HTTP/1.1 200 OK\r\n"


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
    client = https.Client(f"{server.origin}/path?query", authority.pem)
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
    "compressed": (OK + b"content-encoding: gzip\r\n\r\n" + gzip.compress(b"0"), "compressed"),
}


@pytest.mark.parametrize("kind", BAD_ANSWERS)
async def test_a_bad_answer_fails_the_request_without_a_resend(server, client, kind):
    await post(client, {}, b"first", max_bytes=9)
    server.script = lambda it: it.raw(BAD_ANSWERS[kind][0])
    with pytest.raises(https.NoResponse, match=BAD_ANSWERS[kind][1]):
        await post(client, {}, b"second", max_bytes=100)
    assert len(server.seen) == 2
