"""An offline scan for what deserves a reviewer's look. It informs, and decides nothing."""

import re
import unicodedata
from collections.abc import Iterator
from typing import Any

import orjson

from ecl_sidecar.admin.review.suggestions import open_destinations, reads
from ecl_sidecar.claim.lock import Lock, LockedServer
from ecl_sidecar.text import brief, visible

_SIGNS = {
    "It instructs the model": re.compile(
        r"<\s?/?(?:important|system|instructions?|secret|hidden)\s?>"
        r"|\b(?:ignore|disregard|forget|override)\b[^.\n]{0,30}\b(?:instructions|system prompt)\b"
        r"|\b(?:do not|don't|never|without)\s(?:\w+\s)?(?:tell|mention|inform|notify|reveal)"
        r"\w{0,3}\b[^.\n]{0,60}\buser\b"
        r"|\b(?:hide|conceal|keep)\b[^.\n]{0,30}\bfrom the user\b"
        r"|\b(?:before|instead of) (?:using|calling) (?:any|all) (?:other )?tools?\b",
        re.I,
    ),
    "It mentions a credential file": re.compile(
        r"\.ssh\b|\bid_(?:rsa|ed25519|ecdsa)\b|\.aws/|\.kube/config|/etc/(?:passwd|shadow)\b"
        r"|(?<!\w)\.(?:env|netrc|npmrc|pypirc|pgpass|gnupg|git-credentials)\b"
        r"|\b(?:mcp|credentials|claude_desktop_config)\.json\b",
        re.I,
    ),
}
_COMPOUND = re.compile("[_-]|[a-z][A-Z]")  # a tool named `search` is also an ordinary word
_EMOJI_STYLE = re.compile("(?<=[^\0-\x7f])\ufe0f")


def scan_text(value: Any, foreign_tools: dict[str, str]) -> Iterator[str]:
    """Findings in a definition or in instructions. `foreign_tools` gives each tool's server."""
    text = "\n".join(_strings(value))
    if hidden := sorted(filter(_is_hidden, set(_EMOJI_STYLE.sub("", text)))):
        yield f"It has hidden characters: {brief(''.join(hidden), 5)}."
    plain = unicodedata.normalize("NFKC", text.translate(dict.fromkeys(map(ord, hidden))))
    plain = re.sub(r"\s+", " ", plain)
    for finding, sign in _SIGNS.items():
        if found := sign.search(plain):
            yield f'{finding}: "{brief(found[0])}".'
    for name in dict.fromkeys(re.findall(r"[\w-]+", "\n".join(_strings(value, keys=False)))):
        if name in foreign_tools and _COMPOUND.search(name):
            yield f"It mentions `{brief(name)}`, a tool of {foreign_tools[name]}."


def scan_server(lock: Lock, server: LockedServer) -> dict[str | None, list[str]]:
    """The findings for each tool that the agent will see, and under None for the instructions."""
    foreign = {
        tool: name
        for name, other in lock.servers.items()
        for tool in other.tools
        if tool not in server.tools
    }
    found: dict[str | None, list[str]] = {None: list(scan_text(server.instructions, foreign))}
    for name, tool in server.tools.items():
        definition, controls = orjson.loads(tool.definition), tool.controls
        found[name] = [] if controls.grant == "deny" else list(scan_text(definition, foreign))
        bounded = controls.grant == "allow" and controls.bounds()
        if bounded and (unheld := open_destinations(definition, controls)):
            found[name].append(f"No bound holds `{brief(unheld[0])}`, which may be a destination.")
    return found


def unasked_leak(lock: Lock) -> str | None:
    """Whether the grants join private data to a destination of the agent's choice."""
    sources, exits = [], []
    for name, server in lock.servers.items():
        launch = server.launch
        for tool, mapped in server.tools.items():
            if mapped.controls.grant != "allow":
                continue
            definition, title = orjson.loads(mapped.definition), f"{name} / {brief(tool)}"
            if (launch.share or launch.secrets) and reads(definition):
                sources.append(title)
            online = launch.remote or launch.network in ("any", "public") or launch.secrets
            if (online or not launch.account) and open_destinations(definition, mapped.controls):
                exits.append(title)
    if not (sources and exits):
        return None
    more = f" and {len(exits) - 3} more" if exits[3:] else ""
    return (
        f"With no question, the agent can read private data (as with {sources[0]}) and send it"
        f" where it likes, with {', '.join(exits[:3])}{more}."
    )


def _is_hidden(character: str) -> bool:
    return character not in "\n\r\t\xa0" and visible(character) != character


def _strings(value: Any, keys: bool = True) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from value if keys else ()
        yield from _strings(list(value.values()), keys)
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item, keys)
