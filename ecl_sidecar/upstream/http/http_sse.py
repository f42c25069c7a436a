"""The HTTP+SSE transport of revision 2024-11-05.

One event stream carries all that the server says. Its first event names the URL to post to.
"""

from typing import NamedTuple
from urllib.parse import urljoin, urlsplit

from ecl_sidecar.wire import https, sse
from ecl_sidecar.wire.rpc import Oversize

WRONG_TRANSPORT = (400, 404, 405)
"""What such a server answers when `initialize` is posted to the URL of its stream."""


class Opening(NamedTuple):
    endpoint: str
    messages: list[bytes | Oversize]
    """Those that arrived together with the endpoint."""


async def read_opening(response: https.Response, events: sse.EventParser) -> Opening | None:
    """Reads a GET's response up to its `endpoint` event. None if it starts with anything else."""
    if response.status != 200 or response.media_type != sse.MEDIA_TYPE:
        return None
    while chunk := await response.read_chunk():
        messages = list(events.feed(chunk))
        if events.endpoint:
            return Opening(events.endpoint.decode(errors="replace").strip(), messages)
        if messages:
            break
    return None


def resolve_endpoint(stream_url: str, endpoint: str) -> str | None:
    """Its full URL. None if it is on another origin, which must never get the credential."""
    try:
        url = urljoin(stream_url, endpoint)
        return url if _origin(url) == _origin(stream_url) else None
    except ValueError:
        return None


def _origin(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
