"""Where a sign-in may lead the gateway, and who may be given the client's secret."""

import contextlib

import pytest

from ecl_sidecar.claim.headers import CLIENT_SECRET
from ecl_sidecar.claim.lock import Remote
from ecl_sidecar.claim.model import Server
from ecl_sidecar.upstream.oauth import network_zones, protocol
from ecl_sidecar.upstream.oauth.sign_in import sign_in
from ecl_sidecar.upstream.transport import ServerFault
from harness.scripted_https import Scripted

pytestmark = pytest.mark.anyio
RESOURCE, ISSUER = (
    f"/.well-known/oauth-{n}" for n in ("protected-resource", "authorization-server")
)
OUTSIDE = "127.0.0.2"


class Linked(Exception):
    """The sign-in got as far as the link for the browser."""


class Kept:
    def __init__(self, earlier):
        self.read = lambda: earlier


@contextlib.contextmanager
def site(authority, host):
    def script(it):
        if it.path in pages:
            return it.answer(200, pages[it.path])
        return it.answer(401 if it.path == "/mcp" else 404, **it.server.challenge)

    with Scripted(authority.server_context(host), script, host) as site:
        site.challenge = {}
        pages = site.pages = {
            "/register": {"client_id": "registered"},
            RESOURCE: {"resource": site.origin, "authorization_servers": [site.origin]},
            ISSUER: {
                "issuer": site.origin,
                "authorization_endpoint": f"{site.origin}/authorize",
                "token_endpoint": f"{site.origin}/token",
                "registration_endpoint": f"{site.origin}/register",
                "code_challenge_methods_supported": ["S256"],
            },
        }
        yield site


@pytest.fixture
def server(authority, monkeypatch):
    """It is on loopback too, at an address that stands for a public one."""
    real = network_zones.zone_of
    for module in (network_zones, protocol):
        monkeypatch.setattr(module, "zone_of", lambda at: "public" if at == OUTSIDE else real(at))
    with site(authority, OUTSIDE) as server:
        yield server


@pytest.fixture
def inner(authority):
    with site(authority, "127.0.0.1") as inner:
        yield inner


@pytest.fixture
def link(server, authority):
    def say(line):
        if line.startswith("  https://"):
            raise Linked(line.strip())

    async def begin(secret=None, earlier=None, **settings):
        remote = Remote(f"{server.origin}/mcp", authority.pem, {}, True)
        stored = {CLIENT_SECRET: secret} if secret else {}
        with pytest.raises(Linked) as linked:
            await sign_in(Server(**settings), remote, stored, Kept(earlier), say)
        return str(linked.value)

    return begin


def signed_in_at(site, **more):
    ends = {"issuer": site.origin, "token_endpoint": f"{site.origin}/token", "resource": "r"}
    return protocol.SignIn(**ends, **{"client_id": "ours", "zones": ("public",)} | more)


@pytest.mark.parametrize("way", ["challenge", "issuer", "registration"])
async def test_a_public_server_cannot_lead_the_gateway_inside(server, inner, link, way):
    if way == "challenge":
        named = f'Bearer resource_metadata="{inner.origin}{RESOURCE}"'
        server.challenge = {"www_authenticate": named}
    elif way == "issuer":
        server.pages[RESOURCE]["authorization_servers"] = [inner.origin]
    else:
        server.pages[ISSUER]["registration_endpoint"] = f"{inner.origin}/register"
    with pytest.raises(ServerFault, match=r"private.*--oauth-issuer"):
        await link()
    assert inner.accepted == 0


async def test_nor_can_a_token_endpoint_whose_name_moves_there(server, inner, authority):
    remote = Remote(f"{server.origin}/mcp", authority.pem, {}, True)
    with pytest.raises(ServerFault, match="private"):
        await protocol.get_tokens(remote, None, signed_in_at(inner), grant_type="refresh_token")
    assert inner.accepted == 0


async def test_an_issuer_that_the_operator_names_may_be_inside(inner, link):
    assert (await link(oauth_issuer=f"{inner.origin}/")).startswith(f"{inner.origin}/authorize?")


async def test_a_clients_secret_is_only_for_an_issuer_that_the_operator_names(server, link):
    with pytest.raises(ServerFault, match="--oauth-issuer"):
        await link("a secret", oauth_client_id="ours")
    assert await link("a secret", oauth_client_id="ours", oauth_issuer=server.origin)


async def test_only_a_metadata_documents_client_follows_the_server_to_a_new_issuer(inner, link):
    with pytest.raises(ServerFault, match="another authorization server"):
        await link(earlier=signed_in_at(inner), oauth_client_id="ours")
    document = "https://example.com/client.json"
    assert await link(earlier=signed_in_at(inner, client_id=document), oauth_client_id=document)


@pytest.mark.parametrize("ending", ["", "/"])
async def test_a_server_of_2025_03_26_is_its_own_issuer(server, link, ending):
    del server.pages[RESOURCE]
    server.pages[ISSUER]["issuer"] += ending
    assert (await link()).startswith(f"{server.origin}/authorize?")


@pytest.mark.parametrize(
    ("zone", "addresses"),
    [
        ("public", "1.1.1.1 2606:4700::1 64:ff9b::1.1.1.1"),
        ("private", "10.0.0.1 100.64.0.1 fd00::1 ::ffff:192.168.0.1 64:ff9b::10.0.0.1 ff0e::1"),
        ("local", "127.0.0.9 0.0.0.0 :: ::1 169.254.0.1 fe80::1%lo ::ffff:127.0.0.1"),
    ],
)
def test_zones(zone, addresses):
    assert set(map(network_zones.zone_of, addresses.split())) == {zone}
