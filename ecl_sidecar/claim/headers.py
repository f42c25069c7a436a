"""The rules for a remote server's headers and URLs, which refer to secrets as `${VAR}`."""

import re
from collections.abc import Callable, Iterator
from urllib.parse import parse_qsl, urlsplit

from ecl_sidecar.claim.model import Server, Telemetry
from ecl_sidecar.credentials import (
    has_credential_syntax,
    is_certain_credential,
    is_named_credential,
)
from ecl_sidecar.wire.mcp_headers import HEADER_NAME

SIGN_IN_KEY = "SIGN_IN_KEY"
"""The secret under which a server's OAuth tokens are encrypted."""
CLIENT_SECRET = "OAUTH_CLIENT_SECRET"
REFERENCE = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)\}")

_PROXY = re.compile(
    r"(?i:http)://([^\s:@/?#\[\]]+(:(?P<password>.*))?@)?"
    r"([\w.-]+|\[[0-9A-Fa-f:.]+\])(:(?P<port>[0-9]{1,5}))?/?"
)
_RESERVED_HEADERS = re.compile(
    r"mcp-.*|content-.*|accept(-encoding)?|host|connection|transfer-encoding|te|upgrade|expect"
    r"|last-event-id"
)
# A claim that opened once must always open, so these two may never match more than they do.
_REFUSED_NAME = re.compile(r"(?i)auth|token|key|secret|passw|cookie|credential|signature")
_REFUSED_VALUE = re.compile(r"^(?i:bearer|basic) [^ $]|(?=[A-Za-z]{0,64}[0-9])[A-Za-z0-9]{24}")


def fill(text: str, value_of: Callable[[str], str]) -> str:
    return REFERENCE.sub(lambda reference: value_of(reference[1]), text)


def collector(telemetry: Telemetry) -> Server:
    """A collector is reached as a remote server is. A URL with no path gets OTLP's usual one."""
    url = telemetry.url or ""
    if re.fullmatch(r"[^/]*//[^/?#]*/?", url):
        url = f"{url.removesuffix('/')}/v1/logs"
    texts = " ".join((url, telemetry.proxy or "", *telemetry.headers.values()))
    return Server(
        url=url,
        ca_file=telemetry.ca_file,
        plain_http_for_testing=telemetry.plain_http_for_testing,
        headers=telemetry.headers,
        proxy=telemetry.proxy,
        secrets=tuple(sorted({*REFERENCE.findall(texts)})),
    )


def faults(server: Server) -> Iterator[tuple[tuple[str, ...], str, str]]:
    """Yields the key, the fault and the fix. No text repeats a value, which may be a credential."""
    url = urlsplit(server.url or "")
    if "$" in url.netloc:
        yield ("url",), "has a secret in its host", "Only the path and query may hold ${VAR}."
    if any(_is_literal_secret(name, value) for name, value in parse_qsl(url.query)):
        yield ("url",), "seems to hold a credential", "Write ${VAR} in its place, in single quotes."
    names = [name.lower() for name in server.headers]
    for name, value in server.headers.items():
        key = ("headers", name)
        if not HEADER_NAME.fullmatch(name):
            yield ("headers",), "has a name that no header can have", "Write it like X-Api-Key."
        elif _RESERVED_HEADERS.fullmatch(name.lower()) or names.count(name.lower()) > 1:
            yield key, "is set twice, or by the gateway itself", "Remove it."
        elif server.oauth and name.lower() == "authorization":
            yield key, "cannot go with `oauth`", "Keep one of them."
        elif not re.fullmatch(r"[\t -~]*", value):
            yield key, "has characters that a header cannot hold", "Use printable ASCII."
        elif _is_literal_secret(name, value):
            fix = "Write ${VAR} in its place, in single quotes, and store it with `secret set`."
            fix += " For a server's bearer token, `add --token` does both."
            yield key, "seems to hold a credential, which the claim must not", fix
    if server.oauth_issuer_alias and not server.oauth_issuer:
        yield ("oauth_issuer_alias",), "has no effect without `oauth_issuer`", "Add that too."
    if server.proxy:
        yield from ((("proxy",), *fault) for fault in _proxy_faults(server.proxy, url.scheme))
    texts = (server.url or "", server.proxy or "", *server.headers.values())
    for variable in REFERENCE.findall(" ".join(texts)):
        if variable == SIGN_IN_KEY:
            yield ("secrets",), f"cannot give out {SIGN_IN_KEY}", "Use another name."
        elif variable not in server.secrets:
            yield ("secrets",), f"lacks {variable}, which a header or a URL uses", "Add it."


def _proxy_faults(proxy: str, server_scheme: str) -> Iterator[tuple[str, str]]:
    found = _PROXY.fullmatch(proxy)
    if not found or int(found["port"] or 0) > 65535:
        fix = "Write it like http://proxy.example.com:3128. The tunnel through it has its own TLS."
        yield "must be the http:// URL of a proxy", fix
    elif found["password"] and not REFERENCE.fullmatch(found["password"]):
        fix = "Write ${PROXY_PASSWORD} in its place, in single quotes."
        yield "holds a password, which the claim must not", fix
    if server_scheme != "https":
        yield "would carry plain HTTP off this machine", "Remove it."


def _is_literal_secret(name: str, value: str) -> bool:
    """A fault stops the whole claim from opening, so only an evident credential is one.

    `add` and `verify-claim` report the rest.
    """
    is_literal = len(value) >= 6 and not REFERENCE.search(value)
    by_value = _REFUSED_VALUE.search(REFERENCE.sub("$", value))
    if not (by_value or (is_literal and _REFUSED_NAME.search(name))):
        return False
    named = is_named_credential(name, value) and is_certain_credential(name, value)
    return (named and is_literal) or has_credential_syntax(value.replace("${", " ${"))
