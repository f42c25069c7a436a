"""Why a remote server gave no answer, and what to do about it. No text here quotes the server."""

import contextlib
import math
import re
import time
from email.utils import parsedate_to_datetime

from ecl_sidecar.upstream.http.advice import network_advice
from ecl_sidecar.upstream.http.credentials import Credentials
from ecl_sidecar.wire import https

REFUSED_UNRUN = (401, 403, 429)
"""The statuses with which a server turns a request away before it acts on it."""
_NO_MCP_ENDPOINT = (400, 404, 405, 406, 410, 415)


def unreached(failure: https.NotSent, credentials: Credentials) -> str:
    wants_login = isinstance(failure, https.ProxyFailure) and failure.status == 407
    fix = credentials.proxy_refused() if wants_login else ""
    return f"The server {failure}. {fix or network_advice(failure)}"


async def explain(response: https.Response, sent: https.Headers, credentials: Credentials) -> str:
    status, said = response.status, f"(HTTP {response.status})"
    seconds = retry_after(response)
    wait = "" if seconds is None else f" It asks for a wait of {seconds} s (Retry-After)."
    if status == 429 or (status == 403 and wait):  # some servers, such as GitHub's, limit by 403
        advice = f"{wait} Try again after that." if wait else " Wait a while, then try again."
        return f"The server is limiting the rate of requests {said}.{advice}"
    if status == 401:
        advice = await credentials.refused(response, sent)
        return f"The server refused the gateway's credential, or wants one {said}.{wait} {advice}"
    if status == 403:
        return f"The server does not permit it {said}. {await credentials.refused(response, sent)}"
    if status == 402:
        return f"The server wants payment {said}. Check the account's plan and credit."
    if 300 <= status < 400:
        return f"The server redirects {said}, and no redirect is followed. Give its final URL."
    if status == 413:
        return f"The server finds the request too large {said}."
    if status >= 500:
        return f"The server failed {said}.{wait} Its operator may know why."
    if status >= 400 and status not in _NO_MCP_ENDPOINT:
        return f"The server refused the request {said}.{wait} Its operator may know why."
    return (
        f"The server gave no MCP answer {said}. Check that the URL is its MCP endpoint, which"
        " often ends in /mcp or /sse."
    )


def retry_after(response: https.Response) -> int | None:
    """The seconds that `Retry-After` asks for, as a number or a date (RFC 9110)."""
    value = response.headers.get("retry-after", "")
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})?", value):
        return math.ceil(float(value))
    with contextlib.suppress(ValueError, OverflowError):
        return max(0, math.ceil(parsedate_to_datetime(value).timestamp() - time.time()))
    return None
