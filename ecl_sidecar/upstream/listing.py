"""A server's tools and identity as it reports them now (MG1-008)."""

from typing import Any, NamedTuple

from ecl_sidecar.claim.definitions import are_equivalent
from ecl_sidecar.claim.lock import UNPINNED, LockedServer
from ecl_sidecar.ecl.canonical import Content, Json, Unreadable, canonical, content, parse
from ecl_sidecar.ecl.models.common import Digest
from ecl_sidecar.upstream.session import Refused, ServerSession
from ecl_sidecar.upstream.transport import ServerFault
from ecl_sidecar.wire import mcp, rpc

MAX_PAGES, MAX_TOOLS, MAX_BYTES = 200, 5000, 16 << 20
UNREPORTED = "unreported"


class Listing(NamedTuple):
    """All the pages of one answer to `tools/list`."""

    name: str
    version: str
    tools: dict[str, Content]
    ttl_ms: int
    text: bytes = b""
    """The canonical form of all the definitions."""

    def same_as(self, other: "Listing") -> bool:
        return (self.name, self.version, self.text) == (other.name, other.version, other.text)

    def has_identity(self, server: LockedServer) -> bool:
        return (self.name, self.version) == (server.identity.name, server.identity.version)


def identity_in(result: Json) -> tuple[str, str]:
    info = rpc.member(result, "_meta", mcp.SERVER_INFO)
    return _recordable(rpc.member(info, "name")), _recordable(rpc.member(info, "version"))


def _recordable(value: Any) -> str:
    """Evidence holds 1 to 256 characters of restricted JSON. Anything else goes by digest."""
    if value is None or value == "":
        return UNREPORTED
    is_plain = isinstance(value, str) and len(value) <= 256 and value != UNPINNED
    if is_plain and content(value).restricted:
        return str(value)
    return f"sha256:{Digest.of(repr(value).encode()).value}"


async def list_tools(session: ServerSession, before: Listing | None = None) -> Listing:
    """`before` saves taking apart a list that has not changed."""
    definitions: list[Any] = []
    identities, lifetimes, text = set(), [], b""
    params: Json = {}
    for _ in range(MAX_PAGES):
        try:
            page = await session.request("tools/list", params)
        except Refused as refusal:
            if refusal.error["code"] != mcp.METHOD_NOT_FOUND or params:
                raise
            page = {"tools": [], "_meta": (await session.describe()).get("_meta")}
        if not isinstance(page.get("tools"), list):
            raise ServerFault("The server's answer to tools/list holds no list of tools.")
        try:
            text += canonical(page["tools"])
        except Unreadable as error:
            raise ServerFault(f"The server's tool list cannot be used: {error}.") from None
        definitions += page["tools"]
        identities.add(identity_in(page))
        lifetimes.append(page["ttlMs"] if type(page.get("ttlMs")) is int else 0)
        if len(definitions) > MAX_TOOLS or len(text) > MAX_BYTES or len(identities) > 1:
            break
        if not page.get("nextCursor"):
            tools = before.tools if before and before.text == text else _by_name(definitions)
            session.transport.tools = tools
            return Listing(*identities.pop(), tools, min(lifetimes), text)
        params = {"cursor": page["nextCursor"]}
    raise ServerFault(
        f"The server's tool list does not end within {MAX_PAGES} pages, {MAX_TOOLS} tools and"
        f" {MAX_BYTES >> 20} MiB under one identity."
    )


def _by_name(definitions: list[Any]) -> dict[str, Content]:
    tools: dict[str, Content] = {}
    for definition in definitions:
        name = rpc.member(definition, "name")
        if not (isinstance(name, str) and 0 < len(name) <= 128 and content(name).restricted):
            raise ServerFault("The server lists a tool without a name of 1 to 128 characters.")
        first = tools.setdefault(name, tool := content(definition))
        if first is not tool and not are_equivalent(
            first.canonical.decode(), tool.canonical.decode()
        ):
            raise ServerFault("The server lists two different tools under one name.", detail=name)
    return tools


def in_reviewed_order(listing: Listing, server: LockedServer) -> Listing:
    """A definition that differs only in orders without meaning is given as it was reviewed."""
    reordered = {
        name: content(parse(known.definition.encode()))
        for name, tool in listing.tools.items()
        if (known := server.tools.get(name))
        and (text := tool.canonical.decode()) != known.definition
        and are_equivalent(text, known.definition)
    }
    return listing._replace(tools=listing.tools | reordered) if reordered else listing


def contradicts(listing: Listing, server: LockedServer) -> bool:
    """Whether its identity, or a tool that it has in common with the review, differs from that."""
    return not listing.has_identity(server) or any(
        tool.canonical.decode() != server.tools[name].definition
        for name, tool in listing.tools.items()
        if name in server.tools
    )


def differences(listing: Listing, server: LockedServer) -> str:
    """How the server differs from its review, in words for the operator; empty if it does not."""
    if not listing.has_identity(server):
        return "Its name or version has changed since its review."
    reviewed = {
        name: tool.definition
        for name, tool in server.tools.items()
        if not tool.builtin and (name in listing.tools or not tool.late)
    }
    current = {name: tool.canonical.decode() for name, tool in listing.tools.items()}
    changed = {name for name, _ in reviewed.items() ^ current.items()}
    return f"Tools new, changed or gone since its review: {len(changed)}." if changed else ""
