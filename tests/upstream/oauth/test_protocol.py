"""Finding the authorization server, and refusing one that does not keep to the rules."""

from types import SimpleNamespace

import pytest

from ecl_sidecar.claim.lock import Remote
from ecl_sidecar.claim.model import Server
from ecl_sidecar.upstream.oauth import protocol
from ecl_sidecar.upstream.transport import ServerFault
from harness.scripted_https import Scripted

pytestmark = pytest.mark.anyio
RESOURCE = "/.well-known/oauth-protected-resource"
ROOT_ISSUER = "/.well-known/oauth-authorization-server"


@pytest.fixture
def site(authority):
    """It has only the last of the places where each document may be."""

    def script(it):
        pages = {RESOURCE: site.resource, "/t/.well-known/openid-configuration": site.issuer}
        pages |= site.more
        it.answer(200, pages[it.path]) if it.path in pages else it.answer(404)

    with Scripted(authority.server_context(), script) as site:
        site.route = protocol.Route(
            Remote(f"{site.origin}/mcp", authority.pem, {}, True), ("local",)
        )
        site.more = {}
        site.resource = {"resource": site.origin, "authorization_servers": [f"{site.origin}/t"]}
        site.issuer = {
            "issuer": f"{site.origin}/t",
            "authorization_endpoint": f"{site.origin}/authorize",
            "token_endpoint": f"{site.origin}/token",
            "code_challenge_methods_supported": ["S256"],
        }
        yield site


async def discover(site, **settings):
    named = (await protocol.find_resource(site.route, "")).authorization_servers
    return await protocol.find_issuer(site.route, named[0], Server(**settings))


async def test_the_well_known_places_are_tried_in_order(site):
    assert (await discover(site)).token_endpoint == f"{site.origin}/token"
    assert [path for _, path, _, _ in site.seen] == [
        f"{RESOURCE}/mcp",
        RESOURCE,
        "/.well-known/oauth-authorization-server/t",
        "/.well-known/openid-configuration/t",
        "/t/.well-known/openid-configuration",
    ]


@pytest.mark.parametrize(
    ("member", "value", "cause"),
    [
        ("resource", "{origin}/other", "another resource"),
        ("resource", "{origin}/m", "another resource"),
        ("resource", "https://localhost:{port}/mcp", "another resource"),
        ("issuer", "{origin}/other", "another issuer"),
        ("issuer", "{origin}/t/inner", "another issuer"),
        ("issuer", "https://localhost:{port}/t", "another issuer"),
        ("issuer", "https://[unclosed/t", "another issuer"),
        ("code_challenge_methods_supported", None, "PKCE"),
        ("token_endpoint", "http://127.0.0.1:{port}/token", "not an https URL"),
        ("token_endpoint", "https://[unclosed/token", "not an https URL"),
        ("token_endpoint", "https://[bracketed]/token", "not an https URL"),
        ("authorization_endpoint", "javascript:void(0)", "not an https URL"),
    ],
)
async def test_bad_metadata_is_refused(site, member, value, cause):
    document = site.resource if member == "resource" else site.issuer
    document[member] = value and value.format(origin=site.origin, port=site.server_port)
    with pytest.raises(ServerFault, match=cause):
        await discover(site)


@pytest.mark.parametrize("path", ["/t/", "", "/"])
async def test_a_tenants_metadata_may_name_the_issuer_above_it(site, path):
    site.issuer["issuer"] = site.origin + path
    site.more = {ROOT_ISSUER: site.issuer}
    assert (await discover(site)).issuer == site.origin + path


@pytest.mark.parametrize("endpoint", ["token_endpoint", "authorization_endpoint"])
@pytest.mark.parametrize("url", ["https://localhost:{port}/e", "{origin}/t/e"])
async def test_but_not_with_an_endpoint_that_the_issuer_does_not_name(site, endpoint, url):
    site.issuer["issuer"] = site.origin
    site.more = {ROOT_ISSUER: dict(site.issuer)}
    site.issuer[endpoint] = url.format(origin=site.origin, port=site.server_port)
    with pytest.raises(ServerFault, match="another issuer"):
        await discover(site)


async def test_an_issuer_without_metadata_of_its_own_needs_the_operators_word(site):
    site.issuer["issuer"] = site.origin
    with pytest.raises(ServerFault, match="another issuer"):
        await discover(site)
    assert (await discover(site, oauth_issuer_alias=site.origin)).issuer == site.origin


async def test_pkce_is_not_assumed_of_a_server_that_offers_only_plain(site):
    site.issuer["code_challenge_methods_supported"] = ["plain"]
    with pytest.raises(ServerFault, match="S256"):
        await discover(site, oauth_assume_pkce=True)


async def token_from(site, answer):
    site.script = lambda it: it.answer(200, answer)
    ends = {"issuer": site.origin, "token_endpoint": f"{site.origin}/token", "resource": "r"}
    begun = protocol.SignIn(**ends, zones=("local",), client_id="ours")
    return (await protocol.get_tokens(site.route.remote, None, begun)).access_token


@pytest.mark.parametrize(
    "answer",
    [
        {"access_token": "a-token", "token_type": "bearer"},
        {"access_token": "a-token", "token_type": "user"},
        {"access_token": "a-token"},
        {"ok": True, "authed_user": {"access_token": "a-token", "token_type": "user"}},
    ],
)
async def test_a_token_is_taken_whatever_its_label(site, answer):
    assert await token_from(site, answer) == "a-token"


async def test_a_token_that_needs_a_proof_of_possession_is_refused(site):
    with pytest.raises(ServerFault, match="DPoP token, not a bearer"):
        await token_from(site, {"access_token": "a-token", "token_type": "DPoP"})


async def test_without_registration_the_operator_is_told_of_client_ids(site):
    with pytest.raises(ServerFault, match="--oauth-client-id"):
        await protocol.register(site.route, await discover(site), "http://127.0.0.1/callback", "")


@pytest.mark.parametrize(
    ("header", "found"),
    [
        ('Bearer scope="a b", error=x', {"scope": "a b", "error": "x"}),
        ('Basic realm="a, scope=b", bearer Scope = "c"', {"scope": "c"}),
        ('Bearer, DPoP scope="a"', {}),
        ("", {}),
    ],
)
def test_only_the_bearer_challenge_is_read(header, found):
    response = SimpleNamespace(headers={"www-authenticate": header})
    assert protocol.bearer_challenge(response) == protocol.Challenge(**found)
