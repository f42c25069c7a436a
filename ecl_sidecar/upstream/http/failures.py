"""Why a remote server gave no answer, in words that hold none of its own."""

from ecl_sidecar.upstream.http.advice import network_advice
from ecl_sidecar.upstream.http.credentials import Credentials
from ecl_sidecar.wire import https


def unreached(failure: https.NotSent, credentials: Credentials) -> str:
    wants_login = isinstance(failure, https.ProxyFailure) and failure.status == 407
    fix = credentials.proxy_refused() if wants_login else ""
    return f"The server {failure}. {fix or network_advice(failure)}"


async def explain(response: https.Response, sent: https.Headers, credentials: Credentials) -> str:
    status, said = response.status, f"(HTTP {response.status})"
    if status in (401, 403):
        advice = await credentials.refused(response, sent)
        return f"The server refused the gateway's credential, or wants one {said}. {advice}"
    if 300 <= status < 400:
        return f"The server redirects {said}, and no redirect is followed. Give its final URL."
    if status == 413:
        return f"The server finds the request too large {said}."
    if status == 429:
        return f"The server is limiting the rate of requests {said}. Wait a while."
    if status >= 500:
        return f"The server failed {said}. Its operator may know why."
    return (
        f"The server gave no MCP answer {said}. Check that the URL is its Streamable HTTP"
        " endpoint, which often ends in /mcp; one that ends in /sse is an older transport."
    )
