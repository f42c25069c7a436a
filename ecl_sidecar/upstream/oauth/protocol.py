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
from ecl_sidecar.upstream.oauth.network_zones import Zone, zone_of
from ecl_sidecar.upstream.transport import ServerFault
from ecl_sidecar.wire import https

NAME_ISSUER = "--oauth-issuer, or `oauth_issuer` in the claim"
_TIMEOUT_SECONDS, _MAX_BYTES = 20, 256 << 10
_RENEW_EARLY_SECONDS = 60
_FINAL_ERRORS = {
    "invalid_grant": "Sign in again.",
    "invalid_client": f"If the client has a secret, give it with --secret {CLIENT_SECRET}.",
    "unauthorized_client": "Let the client use authorization codes and refresh tokens.",
}
_ERROR_CODE = re.compile(r"[a-z]{1,16}(_[a-z]{1,16}){1,4}")

Document = TypeVar("Document")


class Route(NamedTuple):
    """How a sign-in's hosts are reached: as `remote` is, and only at addresses in `zones`."""

    remote: Remote
    zones: tuple[Zone, ...]


class SignIn(msgspec.Struct, frozen=True, kw_only=True):
    """A stored sign-in: the tokens and all that a refresh needs, so it repeats no discovery."""

    issuer: str
    token_endpoint: str
    zones: tuple[Zone, ...]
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


class ResourceMetadata(msgspec.Struct):
    """What an MCP server publishes about its authorization (RFC 9728)."""

    resource: str
    authorization_servers: Annotated[list[str], msgspec.Meta(min_length=1)]
    scopes_supported: list[str] | None = None


class IssuerMetadata(msgspec.Struct):
    """What an authorization server publishes about itself (RFC 8414)."""

    issuer: str
    authorization_endpoint: str
    token_endpoint: str
    registration_endpoint: str | None = None
    scopes_supported: list[str] | None = None
    code_challenge_methods_supported: list[str] | None = None
    token_endpoint_auth_methods_supported: list[str] | None = None
    authorization_response_iss_parameter_supported: bool | None = None


class Registration(msgspec.Struct):
    """The gateway's identity as a client of one authorization server (RFC 7591)."""

    client_id: str
    client_secret: str | None = None
    token_endpoint_auth_method: str | None = None


class _TokenResponse(msgspec.Struct):
    access_token: Annotated[str, msgspec.Meta(pattern=r"^[!-~]{6,16384}\Z")]
    token_type: Annotated[str, msgspec.Meta(pattern=r"^(?i:bearer)\Z")]
    expires_in: Annotated[float, msgspec.Meta(ge=0, le=1e12)] | None = None
    refresh_token: str | None = None


class _ErrorResponse(msgspec.Struct):
    error: str
    error_description: str | None = None


class GrantRefused(ServerFault):
    """The authorization server refused a code or refresh token for good."""


class Challenge(msgspec.Struct):
    """The parameters of the Bearer challenge in `WWW-Authenticate` (RFC 6750)."""

    error: str = ""
    scope: str = ""
    resource_metadata: str = ""


def bearer_challenge(response: https.Response) -> Challenge:
    found, scheme = {}, ""
    for item in parse_http_list(response.headers.get("www-authenticate", "")):
        if part := re.fullmatch(r"(?:([\w-]++) ++(?!=))?([\w-]++) *+(?:= *+(.*))?", item):
            scheme = (part[1] or scheme) if part[3] is not None else part[2]
            if scheme.lower() == "bearer" and part[3]:
                found[part[2].lower()] = part[3].strip('"')
    return msgspec.convert(found, Challenge)


def check_url(remote: Remote, url: str) -> None:
    """Requires HTTPS, except on loopback when the server itself uses `plain_http_for_testing`."""
    scheme = urlsplit(url).scheme if is_uri(url) else ""
    testing = scheme == urlsplit(remote.url).scheme == "http" and https.is_loopback(url)
    if not (scheme == "https" or testing) or "@" in urlsplit(url).netloc:
        raise ServerFault("The sign-in names an address that is not an https URL.", detail=url)


async def fetch(
    route: Route, url: str, headers: https.Headers, body: bytes | None = None
) -> https.Response:
    check_url(route.remote, url)
    anchors, why = route.remote.anchors, f"gave no answer in {_TIMEOUT_SECONDS} s"
    fix = "Check the network, and that any `ca_file` covers the authorization server too."
    client = https.Client(url, anchors, allow_address=lambda ip: zone_of(ip) in route.zones)
    try:
        with anyio.move_on_after(_TIMEOUT_SECONDS):
            method, accept = "GET" if body is None else "POST", {"accept": "application/json"}
            async with client.stream(method, {**accept, **headers}, body) as response:
                await response.read(_MAX_BYTES)
            return response
    except https.AddressNotAllowed as failure:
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
        response = await fetch(route, url, {})
        if response.status == 200 and (document := _decode(response, kind)):
            return document
    return None


def _origin_and_path(url: str) -> tuple[str, str]:
    parts = urlsplit(url)
    origin = f"{parts.scheme}://{parts.netloc.lower()}"
    return origin.removesuffix(":443" if parts.scheme == "https" else ""), parts.path.rstrip("/")


async def find_resource(route: Route, named: str) -> ResourceMetadata:
    """Fetches the server's metadata. `named` is the URL that its challenge gave, if any."""
    origin, path = _origin_and_path(route.remote.url)
    usual = f"{origin}/.well-known/oauth-protected-resource"
    places = [named] if named else [usual + path, usual]
    found = await _first_document(route, places, ResourceMetadata)
    if found is None:
        if named:
            raise ServerFault("The server's OAuth metadata cannot be read.", detail=named)
        # In revision 2025-03-26 the server is its own issuer, with or without a final slash.
        return ResourceMetadata(origin + path, [origin, f"{origin}/"])
    check_url(route.remote, found.resource)
    its_origin, its_path = _origin_and_path(found.resource)
    if its_origin != origin or not f"{path}/".startswith(f"{its_path}/"):
        raise ServerFault(
            "The server asks for a token that is meant for another resource.",
            "If that resource is the server you mean, give its URL.",
            found.resource,
        )
    return found


async def find_issuer(route: Route, issuer: str, named: list[str]) -> IssuerMetadata:
    """Fetches the metadata, whose issuer may be any of `named` that differs by a final slash."""
    check_url(route.remote, issuer)
    origin, path = _origin_and_path(issuer)
    places = [
        f"{origin}/.well-known/oauth-authorization-server{path}",
        f"{origin}/.well-known/openid-configuration{path}",
        f"{origin}{path}/.well-known/openid-configuration",
    ]
    found = await _first_document(route, places, IssuerMetadata)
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


async def register(route: Route, issuer: IssuerMetadata, redirect: str, scope: str) -> Registration:
    fix = "Register a client with its provider, and give --oauth-client-id."
    if not issuer.registration_endpoint:
        raise ServerFault("The authorization server does not let clients register.", fix)
    offered = issuer.token_endpoint_auth_methods_supported or ["none"]
    known = ("none", "client_secret_basic", "client_secret_post")
    method = next((each for each in known if each in offered), "none")
    metadata: Json = {
        "client_name": "ecl-sidecar",
        "application_type": "native",
        "redirect_uris": [redirect],
        "grant_types": ["authorization_code", "refresh_token"],
        "response_types": ["code"],
        "token_endpoint_auth_method": method,
    }
    body = msgspec.json.encode(metadata | {"scope": scope} if scope else metadata)
    headers = {"content-type": "application/json"}
    response = await fetch(route, issuer.registration_endpoint, headers, body)
    if response.status in (200, 201) and (client := _decode(response, Registration)):
        method = client.token_endpoint_auth_method or method
        return replace(client, token_endpoint_auth_method=method)
    cause = f"The authorization server refused to register the gateway (HTTP {response.status})."
    refusal = _decode(response, _ErrorResponse)
    detail = f"{refusal.error}: {refusal.error_description}" if refusal else ""
    raise ServerFault(cause, fix, detail)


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
    response = await fetch(route, sign_in.token_endpoint, headers, urlencode(form).encode())
    if response.status != 200 or not (tokens := _decode(response, _TokenResponse)):
        raise _token_failure(response)
    life = tokens.expires_in
    return replace(
        sign_in,
        access_token=tokens.access_token,
        refresh_token=tokens.refresh_token or sign_in.refresh_token,
        renew_at=asked_at + max(life - _RENEW_EARLY_SECONDS, life / 2) if life else None,
        expires_at=asked_at + life if life else None,
    )


def _token_failure(response: https.Response) -> ServerFault:
    """Only the error's code is shown, because its description may repeat a token."""
    code = refusal.error if (refusal := _decode(response, _ErrorResponse)) else ""
    if code in _FINAL_ERRORS:
        cause = f"The authorization server refused the sign-in ({code})."
        return GrantRefused(cause, _FINAL_ERRORS[code])
    cause = f"The authorization server gave no bearer token (HTTP {response.status})."
    return ServerFault(cause, "Try again later.", code if _ERROR_CODE.fullmatch(code) else "")
