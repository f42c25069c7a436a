"""The rules for a remote server's headers and URL, which refer to secrets as `${VAR}`."""

import re
from collections.abc import Callable, Iterator
from urllib.parse import parse_qsl, urlsplit

from ecl_sidecar.claim.model import Server
from ecl_sidecar.credentials import has_credential_syntax, is_named_credential
from ecl_sidecar.wire.mcp_headers import HEADER_NAME

SIGN_IN_KEY = "SIGN_IN_KEY"
"""The secret under which a server's OAuth tokens are encrypted."""
CLIENT_SECRET = "OAUTH_CLIENT_SECRET"
REFERENCE = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)\}")

_RESERVED_HEADERS = re.compile(
    r"mcp-.*|content-.*|accept(-encoding)?|host|connection|transfer-encoding|te|upgrade|expect"
    r"|last-event-id"
)


def fill(text: str, value_of: Callable[[str], str]) -> str:
    return REFERENCE.sub(lambda reference: value_of(reference[1]), text)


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
            fix = "Write ${VAR} in its place, in single quotes, or use `add --token`."
            yield key, "seems to hold a credential, which the claim must not", fix
    for variable in REFERENCE.findall(" ".join((server.url or "", *server.headers.values()))):
        if variable == SIGN_IN_KEY:
            yield ("secrets",), f"cannot give out {SIGN_IN_KEY}", "Use another name."
        elif variable not in server.secrets:
            yield ("secrets",), f"lacks {variable}, which a header or the URL uses", "Add it."


def _is_literal_secret(name: str, value: str) -> bool:
    named = is_named_credential(name, value) and not REFERENCE.search(value)
    return named or has_credential_syntax(value.replace("${", " ${"))
