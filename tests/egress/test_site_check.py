import contextlib
import ssl

import pytest

from ecl_sidecar.egress.site_check import SiteCheck, WrongSite


def hello(name):
    context, sent = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
    context.check_hostname = False
    with contextlib.suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname=name).do_handshake()
    return sent.read()


def request(host, target="/", more="\r\n"):
    return f"POST {target} HTTP/1.1\r\nHost: {host}\r\n{more}".encode()


GOOD, BAD = request("Site.test.:80"), request("other.test")
UPGRADE = request("site.test", more="Upgrade: websocket\r\n\r\n")
CHUNKED = request("site.test", more="Transfer-Encoding: chunked\r\n\r\n2\r\nab\r\n0\r\n\r\n")
CASES = {  # what passes, what follows it and is refused, and whether the port is the web's
    "tls": (hello("site.test") + b"anything", b"", True),
    "tls for another": (b"", hello("other.test"), True),
    "tls for another, elsewhere": (b"", hello("other.test"), False),
    "tls with no name": (b"", hello(None), True),
    "tls with no name, elsewhere": (hello(None), b"", False),
    "broken tls": (b"", b"\x16\x03\x01\x00\x04\x09\0\0\0", False),
    "later request": (GOOD + CHUNKED + GOOD, BAD, True),
    "request, elsewhere": (GOOD, BAD, False),
    "body": (request("site.test", more=f"Content-Length: {len(BAD)}\r\n\r\n") + BAD, b"", True),
    "whole url": (b"", request("site.test", "http://other.test/"), True),
    "no host": (b"", b"GET / HTTP/1.0\r\n\r\n", True),
    "websocket": (UPGRADE + b"\x81\x00" + BAD, b"", True),
    "refused upgrade": (UPGRADE, BAD, True),
    "ssh": (b"SSH-2.0-client\r\n\0\0", b"", True),
    "postgres": (b"\0\0\0\x08\x04\xd2\x16\x2f", b"", False),
    "smtp": (b"EHLO here\r\n", b"", False),
    "unknown": (b"", b"\0\0\0\x08", True),
}


@pytest.mark.parametrize("size", [1, 9, 10_000])
@pytest.mark.parametrize("case", CASES)
def test_only_what_asks_for_a_listed_site_passes(case, size):
    good, bad, is_web_port = CASES[case]
    check, sent = SiteCheck("site.test".__eq__, is_web_port), []

    def send(data):
        for at in range(0, len(data), size):
            sent.append(check.passed(data[at : at + size]))

    send(good)
    with pytest.raises(WrongSite) if bad else contextlib.nullcontext():
        send(bad)
    assert b"".join(sent) == good


def test_an_endless_start_is_refused():
    with pytest.raises(WrongSite):
        SiteCheck(bool, is_web_port=False).passed(b"GET /" + b"a" * 100_000)
