"""Requests to an OAuth authorization server: finding it, registering with it, getting tokens."""

import base64
import re
import time
from typing import Annotated, NamedTuple, TypeVar
from urllib.parse import quote_plus, urlencode, urlsplit
from urllib.request import parse_http_list

import anyio
import msgspec
from msgspec.structs import replace

from ecl_sidecar.claim.headers import CLIENT_SECRET
from ecl_sidecar.claim.lock import Remote
from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.models import is_uri
from ecl_sidecar.upstream.oauth import address_scope as zones
from ecl_sidecar.upstream.transport import ServerFault
from ecl_sidecar.wire import https

NAME_ISSUER = "--oauth-issuer, or `oauth_issuer` in the claim"
_SECONDS, _MAX_BYTES = 20, 256 << 10
_EARLY_SECONDS = 60
_FINAL_ERRORS = {
    "invalid_grant": "Sign in again.",
    "invalid_client": f"If the client has a secret, give it with --secret {CLIENT_SECRET}.",
    "unauthorized_client": "Let the client use authorization codes and refresh tokens.",
}
_ERROR_CODE = re.compile(r"[a-z]{1,16}(_[a-z]{1,16}){1,4}")

Document = TypeVar("Document")


class Route(NamedTuple):
    """The server's anchors, and the zones into which its metadata may send the gateway."""

    remote: Remote
    zones: tuple[str, ...]


class SignIn(msgspec.Struct, frozen=True, kw_only=True):
    """All that a refresh needs. It never looks for the authorization server again."""

    issuer: str
    token_endpoint: str
    zones: tuple[str, ...]
    resource: str
    client_id: str
    client_secret: str = ""
    secret_in_body: bool = False
    scopes: tuple[str, ...] = ()
    """Those asked for, and those that the server has since said it needs."""
    access_token: str = ""
    refresh_token: str = ""
    renew_at: float | None = None
    expires_at: float | None = None


class Resource(msgspec.Struct):
    """RFC 9728."""

    resource: str
    authorization_servers: Annotated[list[str], msgspec.Meta(min_length=1)]
    scopes_supported: list[str] | None = None


class Issuer(msgspec.Struct):
    """RFC 8414."""

    issuer: str
    authorization_endpoint: str
    token_endpoint: str
    registration_endpoint: str | None = None
    scopes_supported: list[str] | None = None
    code_challenge_methods_supported: list[str] | None = None
    token_endpoint_auth_methods_supported: list[str] | None = None
    authorization_response_iss_parameter_supported: bool | None = None


class Registration(msgspec.Struct):
    """RFC 7591."""

    client_id: str
    client_secret: str | None = None
    token_endpoint_auth_method: str | None = None


class _Tokens(msgspec.Struct):
    access_token: Annotated[str, msgspec.Meta(pattern=r"^[!-~]{6,16384}\Z")]
    token_type: Annotated[str, msgspec.Meta(pattern=r"^(?i:bearer)\Z")]
    expires_in: Annotated[float, msgspec.Meta(ge=0, le=1e12)] | None = None
    refresh_token: str | None = None


class _Error(msgspec.Struct):
    error: str
    error_description: str | None = None


class Revoked(ServerFault):
    """Asking again with the same grant will not help."""


def challenge(response: https.Response) -> dict[str, str]:
    """The parameters of the Bearer challenge in `WWW-Authenticate`."""
    found, scheme = {}, ""
    for item in parse_http_list(response.headers.get("www-authenticate", "")):
        if part := re.fullmatch(r"(?:([\w-]++) ++(?!=))?([\w-]++) *+(?:= *+(.*))?", item):
            scheme = (part[1] or scheme) if part[3] is not None else part[2]
            if scheme.lower() == "bearer" and part[3]:
                found[part[2].lower()] = part[3].strip('"')
    return found


def check_url(remote: Remote, url: str) -> None:
    """Plain HTTP passes only on loopback, and only if the server itself is under such a test."""
    scheme = urlsplit(url).scheme if is_uri(url) else ""
    testing = scheme == urlsplit(remote.url).scheme == "http" and https.is_loopback(url)
    if not (scheme == "https" or testing) or "@" in urlsplit(url).netloc:
        raise ServerFault("The sign-in names an address that is not an https URL.", detail=url)


async def exchange(
    route: Route, url: str, headers: https.Headers, body: bytes | None = None
) -> https.Response:
    check_url(route.remote, url)
    anchors, why = route.remote.anchors, f"gave no answer in {_SECONDS} s"
    fix = "Check the network, and that any `ca_file` covers the authorization server too."
    client = https.Client(url, anchors, allows=lambda at: zones.zone_of(at) in route.zones)
    try:
        with anyio.move_on_after(_SECONDS):
            method, accept = "GET" if body is None else "POST", {"accept": "application/json"}
            async with client.stream(method, {**accept, **headers}, body) as response:
                await response.read(_MAX_BYTES)
            return response
    except https.OutOfBounds as failure:
        why = f"{failure}, where the server itself is not"
        fix = f"If it is your own authorization server, name it with {NAME_ISSUER}."
    except https.Failure as failure:
        why = str(failure)
    finally:
        client.close()
    raise ServerFault(f"A host of the sign-in {why}.", fix, urlsplit(url).netloc)


def _decode(response: https.Response, kind: type[Document]) -> Document | None:
    try:
        return msgspec.json.decode(response.body, type=kind, strict=False)
    except (ValueError, RecursionError):
        return None


async def _first_document(route: Route, urls: list[str], kind: type[Document]) -> Document | None:
    for url in dict.fromkeys(urls):
        response = await exchange(route, url, {})
        if response.status == 200 and (document := _decode(response, kind)):
            return document
    return None


def _origin_and_path(url: str) -> tuple[str, str]:
    parts = urlsplit(url)
    origin = f"{parts.scheme}://{parts.netloc.lower()}"
    return origin.removesuffix(":443" if parts.scheme == "https" else ""), parts.path.rstrip("/")


async def find_resource(route: Route, named: str | None) -> Resource:
    """`named` is where the server's challenge says that its metadata is."""
    origin, path = _origin_and_path(route.remote.url)
    usual = f"{origin}/.well-known/oauth-protected-resource"
    found = await _first_document(route, [named] if named else [usual + path, usual], Resource)
    if found is None:
        if named:
            raise ServerFault("The server's OAuth metadata cannot be read.", detail=named)
        # In revision 2025-03-26 the server is its own issuer, and nothing says how that is spelt.
        return Resource(origin + path, [origin, f"{origin}/"])
    check_url(route.remote, found.resource)
    its_origin, its_path = _origin_and_path(found.resource)
    if its_origin != origin or not f"{path}/".startswith(f"{its_path}/"):
        raise ServerFault(
            "The server asks for a token that is meant for another resource.",
            "If that resource is the server you mean, give its URL.",
            found.resource,
        )
    return found


async def find_issuer(route: Route, issuer: str, named: list[str]) -> Issuer:
    """It may call itself by another of `named` that differs only in a last slash."""
    check_url(route.remote, issuer)
    origin, path = _origin_and_path(issuer)
    places = [
        f"{origin}/.well-known/oauth-authorization-server{path}",
        f"{origin}/.well-known/openid-configuration{path}",
        f"{origin}{path}/.well-known/openid-configuration",
    ]
    found = await _first_document(route, places, Issuer)
    if found is None:
        fix = "If the server takes a fixed token, use --token in place of --oauth."
        raise ServerFault("No authorization server was found.", fix, issuer)
    if found.issuer not in named or found.issuer.rstrip("/") != issuer.rstrip("/"):
        detail = f"{found.issuer} in place of {issuer}"
        fix = f"If you trust that one, name it with {NAME_ISSUER}."
        raise ServerFault("The authorization server's metadata names another issuer.", fix, detail)
    if "S256" not in (found.code_challenge_methods_supported or ()):
        raise ServerFault("The authorization server does not offer PKCE with S256, as MCP needs.")
    check_url(route.remote, found.authorization_endpoint)
    check_url(route.remote, found.token_endpoint)
    return found


async def register(route: Route, issuer: Issuer, redirect: str, scope: str) -> Registration:
    fix = "Register a client with its provider, and give --oauth-client-id."
    if not issuer.registration_endpoint:
        raise ServerFault("The authorization server does not let clients register.", fix)
    offered = issuer.token_endpoint_auth_methods_supported or ["none"]
    ways = (way for way in ("none", "client_secret_basic", "client_secret_post") if way in offered)
    way = next(ways, "none")
    wish: Json = {
        "client_name": "ecl-sidecar",
        "application_type": "native",
        "redirect_uris": [redirect],
        "grant_types": ["authorization_code", "refresh_token"],
        "response_types": ["code"],
        "token_endpoint_auth_method": way,
    }
    body = msgspec.json.encode(wish | {"scope": scope} if scope else wish)
    headers = {"content-type": "application/json"}
    response = await exchange(route, issuer.registration_endpoint, headers, body)
    if response.status in (200, 201) and (client := _decode(response, Registration)):
        return replace(client, token_endpoint_auth_method=client.token_endpoint_auth_method or way)
    cause = f"The authorization server refused to register the gateway (HTTP {response.status})."
    refusal = _decode(response, _Error)
    raise ServerFault(
        cause, fix, f"{refusal.error}: {refusal.error_description}" if refusal else ""
    )


async def get_tokens(remote: Remote, sign_in: SignIn, **grant: str) -> SignIn:
    form = grant | {"client_id": sign_in.client_id, "resource": sign_in.resource}
    headers = {"content-type": "application/x-www-form-urlencoded"}
    if sign_in.client_secret and sign_in.secret_in_body:
        form["client_secret"] = sign_in.client_secret
    elif sign_in.client_secret:
        pair = f"{quote_plus(sign_in.client_id)}:{quote_plus(sign_in.client_secret)}"
        headers["authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
    asked_at = time.time()
    route = Route(remote, sign_in.zones)
    response = await exchange(route, sign_in.token_endpoint, headers, urlencode(form).encode())
    if response.status != 200 or not (tokens := _decode(response, _Tokens)):
        raise _no_tokens(response)
    life = tokens.expires_in
    return replace(
        sign_in,
        access_token=tokens.access_token,
        refresh_token=tokens.refresh_token or sign_in.refresh_token,
        renew_at=asked_at + max(life - _EARLY_SECONDS, life / 2) if life else None,
        expires_at=asked_at + life if life else None,
    )


def _no_tokens(response: https.Response) -> ServerFault:
    """Only the error's code is shown, because its description may repeat a token."""
    code = refusal.error if (refusal := _decode(response, _Error)) else ""
    if code in _FINAL_ERRORS:
        cause = f"The authorization server refused the sign-in ({code})."
        return Revoked(cause, _FINAL_ERRORS[code])
    cause = f"The authorization server gave no bearer token (HTTP {response.status})."
    return ServerFault(cause, "Try again later.", code if _ERROR_CODE.fullmatch(code) else "")
