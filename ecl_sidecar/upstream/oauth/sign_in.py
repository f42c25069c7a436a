"""The operator's sign-in: an authorization code with PKCE, returned by loopback or a paste."""

import asyncio
import base64
import contextlib
import hashlib
import os
import secrets
import socket
from collections.abc import Callable
from urllib.parse import parse_qsl, urlencode

import anyio
from anyio.abc import SocketListener, SocketStream
from anyio.streams.buffered import BufferedByteReceiveStream

from ecl_sidecar.claim.headers import CLIENT_SECRET
from ecl_sidecar.claim.lock import Remote
from ecl_sidecar.claim.model import Server
from ecl_sidecar.ecl.canonical import verbatim
from ecl_sidecar.upstream.http.credentials import filled
from ecl_sidecar.upstream.oauth import network_zones, protocol
from ecl_sidecar.upstream.oauth.token_store import TokenStore
from ecl_sidecar.upstream.transport import ServerFault
from ecl_sidecar.wire import https, rpc

_TIMEOUT_MINUTES = 10
_MAX_BYTES = 64 << 10

Say = Callable[[str], None]


async def sign_in(
    server: Server, remote: Remote, stored: dict[str, str], store: TokenStore, say: Say
) -> None:
    """Signs in, given the server's `stored` secrets. On failure an earlier sign-in stays."""
    url, headers, proxy = filled(remote, stored)
    anywhere = protocol.Route(remote, network_zones.ALL, proxy)
    refusal = await _probe(anywhere, url, headers)
    challenge = protocol.bearer_challenge(refusal)
    own_zone = network_zones.zone_of(refusal.address) if refusal.address else "public"
    route = anywhere._replace(zones=("public", own_zone))
    resource = await protocol.find_resource(route, challenge.resource_metadata)
    earlier, named = store.read(), resource.authorization_servers
    if server.oauth_issuer:
        route, named = anywhere, [server.oauth_issuer]
    known = earlier and earlier.issuer.rstrip("/") in (each.rstrip("/") for each in named)
    if not server.oauth_issuer:
        _check_client_issuer(server, stored, None if known else earlier, named[0])
    earlier = earlier if known else None
    location = earlier.issuer if earlier else named[0]
    issuer = await protocol.find_issuer(route, location, server)
    indicator = "" if server.oauth_omit_resource else resource.resource
    scopes = _choose_scopes(server, challenge, resource, issuer, earlier)
    with _listener(server.oauth_port or 0) as listener:
        redirect = f"http://127.0.0.1:{listener.getsockname()[1]}/callback"
        client = await _client(server, route, stored, issuer, redirect, " ".join(scopes))
        state, verifier = secrets.token_urlsafe(32), secrets.token_urlsafe(64)
        code_challenge = base64.urlsafe_b64encode(hashlib.sha256(verifier.encode()).digest())
        query = {
            "response_type": "code",
            "client_id": client.client_id,
            "redirect_uri": redirect,
            "state": state,
            "code_challenge": code_challenge.decode().rstrip("="),
            "code_challenge_method": "S256",
            "resource": indicator,
            "scope": " ".join(scopes),
        }
        query = {name: value for name, value in query.items() if value}
        page = issuer.authorization_endpoint
        say(f"Open this in a browser, to sign in at {issuer.issuer}:")
        say(f"  {page}{'&' if '?' in page else '?'}{urlencode(query)}")
        say(f"It asks for: {' '.join(scopes) or 'the default access'}.")
        if left_out := [each for each in (earlier.scopes if earlier else ()) if each not in scopes]:
            say(f"Wanted before, but not in `oauth_scopes`: {' '.join(left_out)}.")
        say("If the browser is on another machine, paste here the address that it ends at.")
        code = _authorization_code(await _RedirectListener(state, say).wait(listener), issuer)
    begun = protocol.SignIn(
        issuer=location,
        token_endpoint=issuer.token_endpoint,
        zones=route.zones,
        resource=indicator,
        client_id=client.client_id,
        client_secret=client.client_secret or "",
        secret_in_body=client.token_endpoint_auth_method == "client_secret_post",
        scopes=scopes,
    )
    grant = {"code": code, "redirect_uri": redirect, "code_verifier": verifier}
    done = await protocol.get_tokens(remote, proxy, begun, grant_type="authorization_code", **grant)
    async with store.lock():
        await store.write(done)
    lasts = done.refresh_token or not done.expires_at
    say("Signed in." if lasts else "Signed in, until the token expires: it cannot be refreshed.")


async def _probe(route: protocol.Route, url: str, headers: dict[str, str]) -> https.Response:
    """What the server answers to a request without a token."""
    headers |= {"content-type": "application/json", "accept": "application/json, text/event-stream"}
    probe = verbatim(rpc.request(1, "ping", {}))
    return await protocol.fetch(route, url, headers, probe)


def _check_client_issuer(
    server: Server, stored: dict[str, str], elsewhere: protocol.SignIn | None, named: str
) -> None:
    """A client registered beforehand belongs to one issuer, which the server cannot choose.

    `elsewhere` is an earlier sign-in, if it was at another issuer than the one now `named`.
    """
    if not (client := server.oauth_client_id):
        return
    fix = f"If the client is registered with this one, name it with {protocol.NAME_ISSUER}."
    if CLIENT_SECRET in stored:
        cause = "A client's secret goes only to an authorization server that you have named."
        raise ServerFault(cause, fix, named)
    portable = client.startswith("https://")  # a metadata document, which any issuer can read
    if elsewhere and elsewhere.client_id == client and not portable:
        cause = "The server now names another authorization server than its client is for."
        raise ServerFault(cause, fix, named)


def _choose_scopes(
    server: Server,
    challenge: protocol.Challenge,
    resource: protocol.ResourceMetadata,
    issuer: protocol.IssuerMetadata,
    earlier: protocol.SignIn | None,
) -> tuple[str, ...]:
    if server.oauth_scopes:
        return server.oauth_scopes
    scopes = [*(challenge.scope.split() or resource.scopes_supported or ())]
    scopes += earlier.scopes if earlier else ()
    if scopes and "offline_access" in (issuer.scopes_supported or ()):
        scopes.append("offline_access")
    return tuple(dict.fromkeys(scopes))


async def _client(
    server: Server,
    route: protocol.Route,
    stored: dict[str, str],
    issuer: protocol.IssuerMetadata,
    redirect: str,
    scope: str,
) -> protocol.Registration:
    if not server.oauth_client_id:
        return await protocol.register(route, issuer, redirect, scope)
    basic = "client_secret_basic"
    offered = issuer.token_endpoint_auth_methods_supported or [basic]
    method = basic if basic in offered else "client_secret_post"
    return protocol.Registration(server.oauth_client_id, stored.get(CLIENT_SECRET), method)


def _listener(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError as error:
        cause = f"Port {port} cannot take the browser's return: {os.strerror(error.errno or 0)}."
        raise ServerFault(cause, "Free it, or choose another `oauth_port`.") from None


def _authorization_code(answer: dict[str, str], issuer: protocol.IssuerMetadata) -> str:
    """The redirect's code. Not even an error is read if it names another issuer (RFC 9207)."""
    unstated = None if issuer.authorization_response_iss_parameter_supported else issuer.issuer
    if answer.get("iss", unstated) != issuer.issuer:
        raise ServerFault("The browser came back from another issuer than it was sent to.")
    if "error" in answer or not answer.get("code"):
        said = f"{answer.get('error', '')} {answer.get('error_description', '')}".strip()
        fix = protocol.OMIT_RESOURCE if "invalid_target" in said or "'resource'" in said else ""
        raise ServerFault("The authorization server did not grant the sign-in.", fix, said)
    return answer["code"]


class _RedirectListener:
    """Waits for the browser's redirect, on loopback or pasted. One without `state` is ignored."""

    def __init__(self, state: str, say: Say) -> None:
        self._state, self._say = state.encode(), say
        self._answer: dict[str, str] = {}
        self._arrived = anyio.Event()
        self._typed = b""

    async def wait(self, listener: socket.socket) -> dict[str, str]:
        loop = asyncio.get_running_loop()
        with anyio.move_on_after(_TIMEOUT_MINUTES * 60):
            async with (
                await SocketListener.from_socket(listener.dup()) as visits,
                anyio.create_task_group() as tasks,
            ):
                tasks.start_soon(visits.serve, self._serve_browser)
                with contextlib.suppress(OSError):  # standard input may be closed, or a file
                    loop.add_reader(0, self._read_pasted)
                try:
                    await self._arrived.wait()
                finally:
                    loop.remove_reader(0)
                tasks.cancel_scope.cancel()
        if not self._answer:
            raise ServerFault(f"Nobody signed in within {_TIMEOUT_MINUTES} minutes.", "Try again.")
        return self._answer

    def _accept(self, address: bytes) -> bool:
        query = address.decode(errors="replace").partition("?")[2].partition("#")[0]
        pairs = parse_qsl(query, keep_blank_values=True)
        answer = dict(pairs)
        ours = secrets.compare_digest(answer.get("state", "").encode(), self._state)
        if ours := ours and len(answer) == len(pairs):
            self._answer = self._answer or answer
        return ours

    def _read_pasted(self) -> None:
        if not (chunk := os.read(0, _MAX_BYTES)):
            asyncio.get_running_loop().remove_reader(0)
        *lines, self._typed = (self._typed[-_MAX_BYTES:] + (chunk or b"\n")).split(b"\n")
        for line in filter(bytes.strip, lines):
            if self._accept(line.strip(b" \t\r\"'<>")):
                self._arrived.set()
            else:
                self._say("That is not the address from this sign-in. Paste the whole of it.")

    async def _serve_browser(self, browser: SocketStream) -> None:
        gone = (anyio.BrokenResourceError, anyio.IncompleteRead, anyio.DelimiterNotFound)
        async with browser:
            with contextlib.suppress(*gone), anyio.move_on_after(30):
                head = await BufferedByteReceiveStream(browser).receive_until(
                    b"\r\n\r\n", _MAX_BYTES
                )
                ours = self._accept(head.partition(b" ")[2].partition(b" ")[0])
                text = b"Go back to the terminal." if ours else b"This is not the awaited sign-in."
                await browser.send(
                    b"HTTP/1.1 %b\r\ncontent-type: text/plain\r\nconnection: close\r\n\r\n%b"
                    % (b"200 OK" if ours else b"404 Not Found", text)
                )
        if self._answer:
            self._arrived.set()
