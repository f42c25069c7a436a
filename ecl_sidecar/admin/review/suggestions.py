"""Suggests a tool's controls: allow it, ask once for each destination, or ask at every call.

A tool's name, schema and annotations are its server's own word (MG1-003), so only a person can
accept an `allow` that rests on them. `known_servers.toml` is this project's word.
"""

import re
from collections.abc import Iterator
from typing import Any

import msgspec
import orjson

from ecl_sidecar.admin.packages.known_servers import KnownServer, known_server, vouched_for
from ecl_sidecar.claim.model import Bound, Server, Tool
from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.wire import rpc

ASK = Tool(grant="ask")

_READS = re.compile(
    r"get|list|read|search|find|fetch|describe|show|view|lookup|count|check|retrieve|geocode"
)
_SENDS = re.compile(r"send|post|reply|forward|share|invite|create|add|schedule|navigate|open")
_CHANGES = re.compile(
    r"update|edit|set|write|put|patch|move|upload|merge|push|publish|mark|apply|rename|replace|stop"
)
_RUNS = re.compile(r"run|exec|execute|eval|evaluate|start|trigger|deploy|install|book|reserve|buy")
_HARMS = re.compile(
    r"delete|remove|drop|destroy|purge|clear|reset|kill|cancel|revoke|pay|refund|transfer"
    r"|passwords?"
)
_PAYMENT = re.compile(r"(.*_)?(amount|price|iban)")
_CODE = re.compile(r"code|(.*_)?(script|command|cmd|sql|function|expression|javascript)")
_URL = re.compile(r"(.*_)?(url|uri|href|endpoint|webhook|host|hostname)s?|links?")
_ADDRESS = re.compile(r"to|b?cc|(.*_)?(email|recipient|participant|attendee)s?(_address(es)?)?")
_PLACE = re.compile(
    r"(.*_)?(channel|chat|room|user|username|member|assignee|reviewer|phone|owner|repo|repository"
    r"|project|organization|namespace|branch|path|destination)s?(_(id|name|number)s?)?"
)
_SAVED_FILE = re.compile(r"filename|(save|out|output|download)_?(path|file|dir|to|as)(_.*)?")
_MESSAGE = re.compile(r"body|text|message|subject|title|description|comment|html|content")
_PLAIN_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)


def suggestions_for(server: Server, definitions: dict[str, str], attended: bool) -> dict[str, Tool]:
    """For the tools that have no stated grant. Bounds that the operator wrote are left alone."""
    known, found = known_server(server) or KnownServer(), {}
    vouched = {*known.allow, *known.ask_once} if vouched_for(server) else ()
    for name, text in definitions.items():
        own = server.tools.get(name)
        if not (server.grant or (own and own.grant)):
            controls = suggest(orjson.loads(text), known) if attended or name in vouched else ASK
            found[name] = ASK if own and controls.bounds() else controls
    return found


def suggest(definition: Json, known: KnownServer = KnownServer()) -> Tool:  # noqa: B008
    """Even for a known tool the schema counts, where it makes the suggestion stricter."""
    name, arguments = definition["name"], _arguments(definition)
    listed = known.ask_once.get(name, [])
    trusted = name in known.allow or bool(listed)
    only_reads = name in known.allow or (reads(definition) and not listed)
    if not (trusted or only_reads or _sends(definition)) or _is_harmful(definition, trusted):
        return ASK
    bounds: dict[Bound, dict[str, list[str]]] = {}
    for argument, schema in arguments.items():
        word = _snake_case(argument)
        bound = _bound_for(word, only_reads or trusted) or (
            "one_of" if argument in listed else None
        )
        if bound and rpc.member(schema, "type") == "boolean":
            if bound == "url_host" and not listed:  # another argument may then be a URL
                return ASK
        elif bound:
            bounds.setdefault(bound, {})[argument] = []
    bounded = [argument for table in bounds.values() for argument in table]
    free = [arguments[each] for each in arguments.keys() - bounded]
    if any(_leads_out(inner, only_reads) for inner in _inner_names(free, definition)):
        return ASK  # a bound reaches only whole arguments
    if not all(map(_PLAIN_NAME.fullmatch, (name, *bounded))) or set(listed) - set(bounded):
        return ASK
    if not bounded:
        return Tool(grant="allow") if only_reads else ASK
    required = rpc.member(definition, "inputSchema", "required")
    needed = set(map(str, required if isinstance(required, list) else ()))
    optional = [each for each in bounded if each not in needed]
    if optional == bounded and not only_reads:  # a write that names no destination still asks
        optional.remove(min(optional, key=lambda each: each in ("cc", "bcc")))
    table: dict[str, Any] = {"grant": "allow", "otherwise": "ask"}
    if optional:
        table["optional"] = optional
    if not (trusted or only_reads) and (texts := list(filter(_MESSAGE.fullmatch, arguments))):
        bounds["link_hosts"] = {each: [] for each in texts}
    table.update(bounds.items())
    return msgspec.convert(table, Tool)


def reads(definition: Json) -> bool:
    """By its annotation, or else by its name. A name that says otherwise overrules the first."""
    hint, verb = rpc.member(definition, "annotations", "readOnlyHint"), _verb(definition["name"])
    if hint is True:
        return verb in (_READS, None)
    words = _words(definition["name"])
    if hint is not None or verb is not _READS or {"and", "or"} & set(words):
        return False
    return bool(_READS.fullmatch(words[0])) or words[-1] != "list"  # as in `archive_list`


def bounded_arguments(controls: Tool) -> list[str]:
    parts = {"link_hosts": "link in ", "url_host": "host in "}
    names = (parts.get(kind, "") + name for kind, name, _ in controls.bounds())
    return list(dict.fromkeys(names))


def open_destinations(definition: Json, controls: Tool) -> list[str]:
    """The arguments that no bound holds, and that can choose where data goes."""
    held = {name for kind, name, _ in controls.bounds() if kind != "link_hosts"}
    only_reads, free = reads(definition), _arguments(definition).keys() - held
    return sorted(name for name in free if _leads_out(_snake_case(name), only_reads))


def _sends(definition: Json) -> bool:
    destroys = rpc.member(definition, "annotations", "destructiveHint") is True
    return _verb(definition["name"]) is _SENDS and not destroys


def _is_harmful(definition: Json, trusted: bool) -> bool:
    """It destroys, pays or runs code."""
    words = list(map(_snake_case, _arguments(definition)))
    if any(map(_CODE.fullmatch, words)):
        return True
    pays = not reads(definition) and any(map(_PAYMENT.fullmatch, words))
    return not trusted and (pays or any(map(_HARMS.fullmatch, _words(definition["name"]))))


def _bound_for(word: str, urls_and_files_only: bool) -> Bound | None:
    if _URL.fullmatch(word):
        return "url_host"
    if _SAVED_FILE.fullmatch(word):
        return "one_of"
    if not urls_and_files_only and (_ADDRESS.fullmatch(word) or _PLACE.fullmatch(word)):
        return "one_of"
    return None


def _leads_out(word: str, only_reads: bool) -> bool:
    return any(each.fullmatch(word) for each in (_URL, _CODE, *([] if only_reads else [_ADDRESS])))


def _inner_names(schemas: list[Any], definition: Json) -> Iterator[str]:
    """The members of the objects within arguments. A `$ref` may lead to any that are defined."""
    defined = [rpc.member(definition, "inputSchema", key) for key in ("$defs", "definitions")]
    waiting = list(schemas)
    while waiting:
        if isinstance(item := waiting.pop(), list):
            waiting += item
        elif isinstance(item, dict):
            if isinstance(item.get("properties"), dict):
                yield from map(_snake_case, item["properties"])
            if "$ref" in item:
                waiting, defined = waiting + defined, []
            waiting += item.values()


def _arguments(definition: Json) -> Json:
    declared = rpc.member(definition, "inputSchema", "properties")
    return declared if isinstance(declared, dict) else {}


def _verb(name: str) -> re.Pattern[str] | None:
    """The kind of the first verb in a name: `get_workflow_run` reads."""
    kinds = (_READS, _SENDS, _CHANGES, _RUNS, _HARMS)
    return next((kind for word in _words(name) for kind in kinds if kind.fullmatch(word)), None)


def _words(name: str) -> list[str]:
    return re.findall("[a-z0-9]+", re.sub("(?<=[a-z0-9])(?=[A-Z])", "_", name).lower())


def _snake_case(name: str) -> str:
    return "_".join(_words(name))
