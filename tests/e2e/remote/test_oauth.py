"""Signing in and staying signed in, against the official SDK's authorization server."""

import contextlib
import re
import shlex
import socket
import subprocess
import time

import httpx2
import pytest
from mcp.server.auth.settings import AuthSettings
from mcp.shared.auth import OAuthClientInformationFull
from starlette.responses import JSONResponse, Response

from harness.client import code_of, eventually, text_of
from harness.http_proxy import Proxy
from harness.sdk_http_server import Authorizer, Official

METADATA = "/.well-known/oauth-authorization-server"
NARROW = Response("", 403, {"www-authenticate": 'Bearer error="insufficient_scope", scope="write"'})


@pytest.fixture(scope="module")
def sites(authority):
    with Authorizer(authority.issue()).start() as authorizer, Official(authority.issue()) as server:
        settings = AuthSettings(
            issuer_url=authorizer.issuer,
            resource_server_url=server.url,
            required_scopes=["notes"],
            validate_token_resource=True,
        )
        yield authorizer, server.start("modern", auth=settings, token_verifier=authorizer)


@pytest.fixture
def authorizer(sites):
    return sites[0]


@pytest.fixture
def server(sites):
    return sites[1]


@pytest.fixture(scope="module")
def operator(authority):
    """Runs a command, and follows the link that it prints. Gives its status and output."""

    def run(gateway, *words, paste=False, alter=lambda address: address):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with (
            subprocess.Popen([*gateway.command, *map(str, words)], text=True, **pipes) as process,
            httpx2.Client(verify=authority.client_context(), trust_env=False) as browser,
            contextlib.ExitStack() as stack,
        ):
            stack.callback(process.kill)
            said = ""
            for line in process.stdout:
                said += line
                if link := re.fullmatch(r"  (https://\S+)\n", line):
                    back = alter(browser.get(link[1]).headers["location"])
                    if paste:
                        print("not it", back, sep="\n", file=process.stdin, flush=True)
                    else:
                        assert browser.get(back.replace("state=", "state=x")).status_code == 404
                        assert browser.get(back).status_code == 200
            assert "Traceback" not in said, said
            return process.wait(), said

    return run


@pytest.fixture(scope="module")
def gateway(sites, deploy_for_module, operator, authority):
    gateway = deploy_for_module()
    where = ["--url", sites[1].url, "--ca-file", authority.ca_file]
    status, said = operator(gateway, "add", "p", *where, "--oauth", "--grant", "allow", "--yes")
    assert status == 0, said
    gateway.adding = said, list(sites[0].seen)
    return gateway


@pytest.fixture(autouse=True)
def afresh(gateway, sites):
    for site in sites:
        site.seen.clear()
        site.intercept = lambda _: None
    sites[0].lifetime = 3600


def works(client):
    return text_of(client.call("echo", text="hi")) == "hi"


def test_add_discovers_registers_and_signs_in_with_pkce(gateway, server):
    said, seen = gateway.adding
    assert [each.path for each in seen] == [METADATA, "/register", "/authorize", "/token"]
    _, registered, asked, redeemed = seen
    assert registered.fields["application_type"] == "native"
    assert (asked.query["code_challenge_method"], asked.query["scope"]) == ("S256", "notes")
    assert asked.query["resource"] == redeemed.fields["resource"] == server.url
    assert "It asks for: notes." in said
    assert works(gateway.client())


def test_a_rejected_token_is_refreshed_once_for_all_connections(gateway, authorizer, server):
    clients = [gateway.client() for _ in range(3)]
    assert all(map(works, clients))
    authorizer.access.clear()
    waiting = [(client, client.start("echo", text="hi")) for client in clients]
    refused = [client for client, each in waiting if "Try again" in str(client.answer(each))]
    assert refused  # a connection that sees the new token before it writes is spared
    assert all(map(works, refused))
    assert [grant["resource"] for grant in authorizer.grants("refresh_token")] == [server.url]
    assert len(server.got()) == 6 + len(refused)


def test_a_token_is_refreshed_before_it_expires_and_outlasts_a_restart(gateway, authorizer):
    authorizer.lifetime = 1
    authorizer.access.clear()
    client = gateway.client()
    assert works(client)
    authorizer.lifetime, before = 3600, len(authorizer.grants("refresh_token"))
    time.sleep(0.5)
    assert works(client)
    gateway.stop()
    gateway.serve()
    authorizer.access.clear()
    assert works(gateway.client())
    spent = [grant["refresh_token"] for grant in authorizer.grants("refresh_token")]
    assert len(set(spent)) == len(spent) == before + 2


def test_an_outage_of_the_authorization_server_does_not_end_the_sign_in(gateway, authorizer):
    authorizer.intercept = lambda _: Response(status_code=503)
    authorizer.access.clear()
    refused = (client := gateway.client()).call("echo", text="hi")
    assert "HTTP 503" in refused["error"]["message"]
    authorizer.intercept = lambda _: None
    assert works(client)


def test_a_refusal_in_the_providers_own_words_names_the_command(gateway, authorizer):
    authorizer.intercept = lambda _: JSONResponse({"error": "bad_refresh_token"})
    authorizer.access.clear()
    assert "sign-in p" in gateway.client().call("echo", text="hi")["error"]["message"]


def test_an_ended_sign_in_names_the_command_that_mends_it(gateway, authorizer, server, operator):
    client = gateway.client()
    assert works(client)
    authorizer.revoke_all()
    assert "Try again" in client.call("echo", text="hi")["error"]["message"]
    for each in (client, gateway.client()):
        refused = each.call("echo", text="hi")
        assert code_of(refused) == -31008
        assert re.search(
            r"sign-in to the server has ended.*sign-in p`", refused["error"]["message"]
        )
    assert len(server.got()) == 2
    status, said = operator(gateway, "sign-in", "p", paste=True)
    assert (status, said.count("That is not the address")) == (0, 1)
    assert works(client)


def test_a_call_refused_for_its_scope_widens_the_next_sign_in(gateway, server, operator):
    server.intercept = lambda it: NARROW if b"widen" in it.body else None
    refused = (client := gateway.client()).call("echo", text="widen")
    assert re.search(r"wider scope.*sign-in p`.*without running it", refused["error"]["message"])
    assert len(server.got()) == 1
    assert "It asks for: notes write." in operator(gateway, "sign-in", "p")[1]
    server.intercept = lambda _: None
    assert text_of(client.call("echo", text="widen")) == "widen"


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [("iss=https", "iss=http", "another issuer"), ("code=", "error=", "did not grant")],
)
def test_a_bad_return_keeps_the_earlier_sign_in(gateway, authorizer, operator, old, new, cause):
    status, said = operator(gateway, "sign-in", "p", alter=lambda back: back.replace(old, new))
    assert status == 1
    assert cause in said
    assert not authorizer.grants("authorization_code")
    assert works(gateway.client())


def test_a_client_registered_beforehand(gateway, authorizer, server, operator, authority):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    authorizer.clients["ours"] = OAuthClientInformationFull(
        client_id="ours",
        client_secret="client-9e1f:/+",
        token_endpoint_auth_method="client_secret_basic",
        redirect_uris=[f"http://127.0.0.1:{port}/callback"],
        scope="notes more",
    )
    gateway.run("secret", "set", "own", "OAUTH_CLIENT_SECRET", stdin="client-9e1f:/+")
    options = ["--url", server.url, "--ca-file", authority.ca_file, "--grant", "allow", "--yes"]
    options += ["--oauth-client-id", "ours", "--oauth-scope", "notes more", "--oauth-port", port]
    assert "--secret OAUTH_CLIENT_SECRET" in operator(gateway, "add", "own", *options)[1]
    options += ["--secret", "OAUTH_CLIENT_SECRET", "--oauth-issuer", authorizer.origin]
    status, said = operator(gateway, "add", "own", *options)
    assert status == 0, said
    assert "It asks for: notes more." in said
    assert "/register" not in [each.path for each in authorizer.seen]
    authorizer.access.clear()
    client = gateway.client("own")
    assert works(client)
    server.intercept = lambda it: NARROW if b"widen" in it.body else None
    client.call("echo", text="widen")
    assert "not in `oauth_scopes`: write." in operator(gateway, "sign-in", "own")[1]


@pytest.fixture
def add(gateway, server, operator, authority):
    where = ["--url", server.url, "--ca-file", authority.ca_file, "--oauth", "--grant=allow"]
    return lambda name, *options: operator(gateway, "add", name, *where, "--yes", *options)


def test_a_providers_habits_are_met_by_the_options_that_the_errors_name(gateway, authorizer, add):
    """Like Microsoft Entra ID, it names another issuer, is silent on PKCE and takes no resource."""
    metadata = {"issuer": f"{authorizer.origin}/{{tenantid}}/v2.0"}
    for name, path in {"authorization": "authorize", "token": "token"}.items():
        metadata[f"{name}_endpoint"] = f"{authorizer.origin}/{path}"
    metadata["registration_endpoint"] = f"{authorizer.origin}/register"

    def habits(it):
        if it.path == "/authorize" and "resource" in it.query:
            back = f"{it.query['redirect_uri']}?error=invalid_target&state={it.query['state']}"
            return Response(status_code=302, headers={"location": back})
        return JSONResponse(metadata) if it.path == METADATA else None

    authorizer.intercept, options = habits, []
    authorizer.issuer, issuer = metadata["issuer"], authorizer.issuer
    authorizer.audience = gateway.adding[1][-1].fields["resource"]
    try:
        for advice in (r"\| (--oauth-issuer .*)", r"give (--oauth-\S+),", r"give (--oauth-\S+),"):
            status, said = add("habits", *options)
            assert status == 1
            options += shlex.split(re.search(advice, said)[1])
        status, said = add("habits", *options)
        assert status == 0, said
        authorizer.access.clear()
        assert works(gateway.client("habits"))
    finally:
        authorizer.issuer, authorizer.audience = issuer, None
    assert authorizer.grants("authorization_code")[0]["code_verifier"]
    assert not any("resource" in each for each in authorizer.grants("refresh_token"))


def test_sign_in_refresh_and_calls_go_through_the_proxy(gateway, sites, add, places_holding):
    def store(password):
        gateway.run("secret", "set", "far", "PROXY_PASSWORD", stdin=password)

    for client in gateway.clients:  # their subscriptions go direct
        client.close()
    eventually(lambda: not any(each["connections"] for each in gateway.json("status")["servers"]))
    for site in sites:
        site.seen.clear()
    with Proxy(*(site.origin for site in sites), login="al:first p@ss") as proxy:
        refused = add("far", "--proxy", f"http://al:first-pass@{proxy.address}")[1]
        assert "${PROXY_PASSWORD}" in refused
        assert "first-pass" not in refused
        assert "HTTP 407" in add("far", "--proxy", f"http://{proxy.address}")[1]
        store("first p@ss")
        status, said = add("far", "--proxy", f"http://al:${{PROXY_PASSWORD}}@{proxy.address}")
        assert status == 0, said
        sites[0].access.clear()
        proxy.login, client = "al:second-pass", gateway.client("far")
        message = client.call("echo", text="hi")["error"]["message"]
        assert "secret set far PROXY_PASSWORD" in message
        store("second-pass")
        assert works(client)
        assert sites[0].grants("refresh_token")
        direct = [each for site in sites for each in site.seen if each.port not in proxy.sources]
        assert [each.path for each in direct] == ["/authorize"]  # that is the browser
        ports, proxy.ports = proxy.ports, {int(sites[1].origin.rpartition(":")[2])}
        sites[0].access.clear()
        client.call("echo", text="hi")
        message = client.call("echo", text="hi")["error"]["message"]
        assert "proxy answered HTTP 403" in message
        assert "`sudo" not in message  # no command mends a proxy's rules
        proxy.ports = ports
        assert works(client)
    assert places_holding(gateway, ["first p@ss", "second-pass"]) == []


def test_a_server_that_wants_a_sign_in_says_so_when_added(gateway, server, authority):
    where = ["--url", server.url, "--ca-file", authority.ca_file]
    assert "--oauth" in gateway.run("add", "bare", *where, "--yes", check=False).stderr


def test_no_token_shows_anywhere(gateway, authorizer, places_holding):
    assert "Bearer [secret ACCESS_TOKEN]" in text_of(gateway.client().call("blab"))
    assert places_holding(gateway, authorizer.issued) == []
    assert not any(token in gateway.adding[0] for token in authorizer.issued)


def test_only_the_gateways_account_can_open_the_sign_ins(root, gateway):
    folder = gateway.home / "sign-ins"
    assert list(folder.iterdir())
    assert folder.stat().st_uid not in (0, gateway.agent.uid)
    assert subprocess.run([*gateway.as_agent, "ls", folder], capture_output=True).returncode
