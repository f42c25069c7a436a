"""Requests to an OAuth authorization server: finding it, registering with it, getting tokens."""

import base64
import re
import shlex
import time
from typing import Annotated, NamedTuple, TypeVar
from urllib.parse import quote_plus, urlencode, urlsplit
from urllib.request import parse_http_list

import anyio
import msgspec
from msgspec.structs import replace

from ecl_sidecar.claim.headers import CLIENT_SECRET
from ecl_sidecar.claim.lock import Remote
from ecl_sidecar.claim.model import Server
from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.models import is_uri
from ecl_sidecar.upstream.http.advice import network_advice
from ecl_sidecar.upstream.oauth.network_zones import Zone, zone_of
from ecl_sidecar.upstream.transport import ServerFault
from ecl_sidecar.wire import https

NAME_ISSUER = "--oauth-issuer, or `oauth_issuer` in the claim"
OMIT_RESOURCE = (
    "If the provider takes no resource indicator, give --oauth-omit-resource, or set"
    " `oauth_omit_resource = true` in the claim."
)
_USE_TOKEN = "If the server takes a fixed token, use --token in place of --oauth."
_NOT_BEARER = ("dpop", "mac", "pop", "n_a")
"""Token types that a Bearer header cannot carry. Others, such as Slack's `user`, are labels."""
_TIMEOUT_SECONDS, _MAX_BYTES = 20, 256 << 10
_RENEW_EARLY_SECONDS = 60
_FINAL_ERRORS = {
    "invalid_grant": "Sign in again.",
    "invalid_client": f"If the client has a secret, give it with --secret {CLIENT_SECRET}.",
    "unauthorized_client": "Let the client use authorization codes and refresh tokens.",
    "invalid_target": OMIT_RESOURCE,
}
_ERROR_CODE = re.compile(r"[a-z]{1,16}(_[a-z]{1,16}){1,4}")

Document = TypeVar("Document")


class Route(NamedTuple):
    """How a sign-in's hosts are reached: as `remote` is, and only at addresses in `zones`."""

    remote: Remote
    zones: tuple[Zone, ...]
    proxy: str | None = None
    """The URL of `remote`'s proxy, with its password in place."""


class SignIn(msgspec.Struct, frozen=True, kw_only=True):
    """A stored sign-in: the tokens and all that a refresh needs, so it repeats no discovery."""

    issuer: str
    """The URL under which its metadata was found."""
    token_endpoint: str
    zones: tuple[Zone, ...]
    resource: str
    """Empty under `oauth_omit_resource`."""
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
    token_type: str = "Bearer"
    expires_in: Annotated[float, msgspec.Meta(ge=0, le=1e12)] | None = None
    refresh_token: str | None = None


class _SlackTokenResponse(msgspec.Struct):
    """Slack gives a user's token under this member, from one of its two token endpoints."""

    authed_user: _TokenResponse


class _ErrorResponse(msgspec.Struct):
    error: str
    error_description: str | None = None


class Unreachable(ServerFault):
    """A host of the sign-in gave no answer, which signing in again would not change."""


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
    fix = "Check the network."
    client = https.Client(
        url,
        anchors,
        allow_address=lambda address: zone_of(address) in route.zones,
        proxy=route.proxy,
        decompress=True,
    )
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
        why, fix = str(failure), network_advice(failure)
    finally:
        client.close()
    raise Unreachable(f"A host of the sign-in {why}.", fix, urlsplit(url).netloc)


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
        return ResourceMetadata(origin + path, [origin])  # as in revision 2025-03-26
    check_url(route.remote, found.resource)
    its_origin, its_path = _origin_and_path(found.resource)
    if its_origin != origin or not f"{path}/".startswith(f"{its_path}/"):
        raise ServerFault(
            "The server asks for a token that is meant for another resource.",
            "If that resource is the server you mean, give its URL.",
            found.resource,
        )
    return found


async def _issuer_metadata(route: Route, issuer: str) -> IssuerMetadata | None:
    check_url(route.remote, issuer)
    origin, path = _origin_and_path(issuer)
    places = [
        f"{origin}/.well-known/oauth-authorization-server{path}",
        f"{origin}/.well-known/openid-configuration{path}",
        f"{origin}{path}/.well-known/openid-configuration",
    ]
    return await _first_document(route, places, IssuerMetadata)


async def find_issuer(route: Route, issuer: str, server: Server) -> IssuerMetadata:
    """Fetches and checks the metadata of `issuer`, allowing what the claim's `server` allows."""
    found = await _issuer_metadata(route, issuer)
    if found is None:
        raise ServerFault("No authorization server was found.", _USE_TOKEN, issuer)
    for url in (found.authorization_endpoint, found.token_endpoint):
        check_url(route.remote, url)
    if not (found.issuer == server.oauth_issuer_alias or await _describes(route, found, issuer)):
        raise ServerFault(
            "The authorization server's metadata names another issuer.",
            "If you trust that the two are one, give the options below, or set `oauth_issuer` and"
            " `oauth_issuer_alias` in the claim.",
            shlex.join(["--oauth-issuer", issuer, "--oauth-issuer-alias", found.issuer]),
        )
    offered = found.code_challenge_methods_supported
    if offered and "S256" not in offered:
        raise ServerFault("The authorization server does not offer PKCE with S256.", _USE_TOKEN)
    if not (offered or server.oauth_assume_pkce):  # MCP forbids going on without the promise
        raise ServerFault(
            "The authorization server does not say that it supports PKCE, which MCP requires.",
            "If it does, as Microsoft Entra ID and Amazon Cognito do, give --oauth-assume-pkce, or"
            " set `oauth_assume_pkce = true` in the claim.",
        )
    return found


async def _describes(route: Route, metadata: IssuerMetadata, issuer: str) -> bool:
    """Whether it names `issuer` (RFC 8414, section 3.3), or the issuer that has it as a tenant.

    That issuer's own metadata must give the same endpoints, or a tenant could collect its codes.
    """
    if not is_uri(metadata.issuer):
        return False
    (origin, path), (its_origin, its_path) = map(_origin_and_path, (issuer, metadata.issuer))
    if (origin, path) == (its_origin, its_path):
        return True
    if origin != its_origin or not path.startswith(f"{its_path}/"):
        return False
    own = await _issuer_metadata(route, metadata.issuer)
    return (
        own is not None
        and own.issuer.rstrip("/") == metadata.issuer.rstrip("/")
        and own.authorization_endpoint == metadata.authorization_endpoint
        and own.token_endpoint == metadata.token_endpoint
    )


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


async def get_tokens(remote: Remote, proxy: str | None, sign_in: SignIn, **grant: str) -> SignIn:
    form = grant | {"client_id": sign_in.client_id}
    if sign_in.resource:
        form["resource"] = sign_in.resource
    headers = {"content-type": "application/x-www-form-urlencoded"}
    if sign_in.client_secret and sign_in.secret_in_body:
        form["client_secret"] = sign_in.client_secret
    elif sign_in.client_secret:
        pair = f"{quote_plus(sign_in.client_id)}:{quote_plus(sign_in.client_secret)}"
        headers["authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
    asked_at = time.time()
    route = Route(remote, sign_in.zones, proxy)
    response = await fetch(route, sign_in.token_endpoint, headers, urlencode(form).encode())
    nested = _decode(response, _SlackTokenResponse)
    tokens = _decode(response, _TokenResponse) or (nested.authed_user if nested else None)
    if response.status != 200 or not tokens:
        raise _token_failure(response)
    if tokens.token_type.lower() in _NOT_BEARER:
        cause = f"The authorization server gave a {tokens.token_type} token, not a bearer token."
        raise ServerFault(cause, "Have its provider issue bearer tokens to this client.")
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
