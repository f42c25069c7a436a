"""The controls beyond the profile that a claim uses, each with what it leaves uncovered."""

from collections.abc import Iterator

import msgspec

from ecl_sidecar.claim.model import Claim, Controls, Server, Tool

_CHANNEL = "Status, size and digest still reach the agent, and a server can signal through them."
_NOT_COVERED = {
    "quarantine": f"What the call itself does or sends, and a result once released. {_CHANNEL}",
    "metadata_only": f"What the call itself does or sends. {_CHANNEL}",
    "strict_data": "Whether the data is true. A server still chooses its numbers and enum values.",
    "cap": "What the part that is kept says, and reading the rest in further calls.",
    "redaction": "A value that is encoded, split, in an image, or under another name.",
    "read-back": "A server that lies in both answers, other effects of the write, and later"
    " changes. The observation is the gateway's own, not an independent one, and undoes nothing.",
    "required read-back": "Tools marked `read_only`, which are taken at the claim's word.",
    "inside": "A symbolic link that is made during a call, or any at a remote server."
    " Only `share` confines a server.",
    "egress: none": "What a server passes on through its results or a shared folder.",
    "egress: any": "Any address: the server can reach this machine and its local network.",
    "egress: public": "Sending data to any public address, and the agent's own network.",
    "egress: hosts": "What is sent to a listed host, other sites at its address, and requests"
    " within one connection, since the rate counts connections.",
    "egress: remote": "Whatever the remote server reaches. It runs outside this machine.",
    "operator tools": "What the metadata tells: names, times and outcomes of this user's calls.",
}
OUTPUT_CONTROLS = ("quarantine", "metadata_only", "strict_data", "cap", "redaction")


class Control(msgspec.Struct):
    control: str
    used_by: list[str]
    does_not_cover: str


def controls_in_use(claim: Claim) -> list[Control]:
    used: dict[str, list[str]] = {}
    for name, server in claim.servers.items():
        tables: dict[str, Controls] = {name: server}
        tables |= {f"{name} / {k}": t for k, t in (*server.tools.items(), *server.methods.items())}
        for place, table in tables.items():
            for control, setting in _of_table(table, server):
                used.setdefault(control, []).append(f"{place} ({setting})" if setting else place)
    return [Control(name, used[name], text) for name, text in _NOT_COVERED.items() if name in used]


def _of_table(table: Controls, server: Server) -> Iterator[tuple[str, str]]:
    if table.output and table.output != "pass":
        tools = (*server.tools.items(), *server.methods.items()) if table is server else ()
        others = [name for name, tool in tools if tool.output not in (None, table.output)]
        yield table.output, f"except {', '.join(others)}" if others else ""
    caps = {"bytes": table.max_result_bytes, "characters": table.max_result_characters}
    if any(caps.values()):
        yield "cap", ", ".join(f"{size} {unit}" for unit, size in caps.items() if size)
    if table.redact_fields or table.redact_patterns:
        counts = len(table.redact_fields), len(table.redact_patterns)
        yield "redaction", "fields: {}, patterns: {}".format(*counts)
    if isinstance(table, Tool):
        if table.read_back:
            yield "read-back", f"by {table.read_back.tool}"
        if table.inside:
            yield "inside", ", ".join(table.inside)
    elif server.scopes:
        yield "operator tools", ", ".join(server.scopes)
    else:
        yield f"egress: {'remote' if server.url else server.network}", ", ".join(server.hosts)
    if table is server and server.require_read_back:
        yield "required read-back", ""
