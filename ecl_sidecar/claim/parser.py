"""Reads `claim.toml`, and reports a mistake by its key with a suggestion."""

import difflib
import json
import re
import tomllib
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin
from urllib.parse import urlsplit

import msgspec

from ecl_sidecar.claim import headers
from ecl_sidecar.claim.launch import ServerLimits
from ecl_sidecar.claim.model import (
    Choice,
    Claim,
    Digits,
    Endpoint,
    Grant,
    Number,
    Obligation,
    Server,
    Telemetry,
    Tool,
)
from ecl_sidecar.ecl.dcmp import OBLIGATION_OF_VERIFIER
from ecl_sidecar.ecl.models import is_uri
from ecl_sidecar.errors import Problem
from ecl_sidecar.text import brief
from ecl_sidecar.wire.numbers import is_decimal, needs_encoding

MAX_BYTES = 4 << 20

Key = tuple[str, ...]


class Mistake(Exception):
    """A mistake at one key. `wrong` completes a sentence about that key."""

    def __init__(self, key: Key, wrong: str, fix: str = "") -> None:
        self.cause, self.fix = f"`{_dotted(key)}` {wrong}.", fix


def _dotted(key: Key) -> str:
    parts = (part if re.fullmatch(r"[\w-]+", part) else json.dumps(part) for part in key)
    return brief(".".join(parts), 200)


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise Problem(f"{path} is larger than {MAX_BYTES >> 20} MiB.", "Check that it is a claim.")
    try:
        return path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise Problem(f"{path} is not UTF-8 (byte {error.start}).", "Save it as UTF-8.") from None


def read_claim(path: Path) -> Claim:
    return parse_claim(read_text(path), str(path))


def parse_claim(text: str, source: str) -> Claim:
    if re.search("[\ud800-\udfff]", text):  # from an argument or a file's name
        raise Problem(f"{source} cannot hold text that is not UTF-8.", "Retype or rename it.")
    try:
        data = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        usual = 'Correct that line. Text goes in straight quotes, as in grant = "allow".'
        fix = syntax_fix(text, error) or usual
        raise Problem(f"{source} is not valid TOML: {brief(str(error), 200)}.", fix) from None
    try:
        claim: Claim = _read(data, Claim, ())
        _check(claim)
    except Mistake as error:
        raise Problem(f"{source}: {error.cause}", error.fix) from None
    return claim


def syntax_fix(text: str, error: Exception) -> str:
    """For what pasting leaves in TOML or JSON. It never quotes the line, which may be secret."""
    if not (place := re.search(r"line (\d+),? column (\d+)", str(error))):
        return ""
    found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :].removesuffix("\r")
    if found.startswith("\r"):
        return "Its lines end in a bare CR. Save it with LF or CRLF."
    if found.startswith("```"):
        return "Remove the ``` lines that came with it from Markdown."
    if found and not found[0].isascii():
        name = unicodedata.name(found[0], "character").lower()
        return f"Replace the {name} (U+{ord(found[0]):04X}) there with plain ASCII."
    return ""


def suggestion(word: object, choices: Iterable[str]) -> str:
    """Names the closest choice, or all of them."""
    by_spelling = {choice.lower(): choice for choice in choices}
    if close := difflib.get_close_matches(str(word)[:200].lower(), by_spelling, n=1):
        return f"Did you mean `{brief(by_spelling[close[0]])}`?"
    return f"Choose from: {brief(', '.join(by_spelling.values()), 400)}." if by_spelling else ""


def _read(value: Any, kind: Any, key: Key) -> Any:
    """msgspec would do this in one call, but its errors leave out the names of table keys."""
    if type(None) in get_args(kind) or msgspec.UnsetType in get_args(kind):
        kind = get_args(kind)[0]
    if kind == Digits and type(value) in (int, float):
        value = str(value)
    if kind is Tool and isinstance(value, str):
        return Tool(grant=_read(value, Grant, key))
    if (
        kind is Choice
        and (type(value) is float or needs_encoding(value))
        and is_decimal(str(value))
    ):
        return Number(digits=str(value))
    is_struct = isinstance(kind, type) and issubclass(kind, msgspec.Struct)
    if (is_struct or get_origin(kind) is dict) and not isinstance(value, dict):
        raise Mistake(key, "must be a table", f"Write it as [{_dotted(key)}] with keys below.")
    if is_struct:
        return _read_table(value, kind, key)
    if get_origin(kind) is dict:
        names, values = get_args(kind)
        table = {
            _read(name, names, (*key, name)): _read(item, values, (*key, name))
            for name, item in value.items()
        }
        if len(table) < len(value):
            raise Mistake(key, "has one key in two spellings", "Keep one of them.")
        return table
    if get_origin(kind) is tuple:
        if not isinstance(value, list):
            raise Mistake(key, "must be a list", f"Write it as [{_shown(value)}].")
        return tuple(_read(item, get_args(kind)[0], key) for item in value)
    if get_origin(kind) is Literal and isinstance(value, str) and value.lower() in get_args(kind):
        return value.lower()
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError:
        raise Mistake(key, f"cannot be {_shown(value)}", _expected(value, kind)) from None


def _read_table(table: dict[str, Any], kind: type[msgspec.Struct], key: Key) -> msgspec.Struct:
    fields = {field.name: field for field in msgspec.structs.fields(kind)}
    for name in (name for name in table if name not in fields):
        fix = "Move it above the first table." if name == "rules" else suggestion(name, fields)
        raise Mistake((*key, name), "is not a setting", fix)
    for field in fields.values():
        if field.required and field.name not in table:
            raise Mistake((*key, field.name), "is missing", _expected(None, field.type))
    values = {name: _read(value, fields[name].type, (*key, name)) for name, value in table.items()}
    return kind(**values)


def _shown(value: Any) -> str:
    return brief(json.dumps(value, default=str, ensure_ascii=False))


def _expected(value: Any, kind: Any) -> str:
    if get_origin(kind) is Literal and isinstance(only := get_args(kind)[0], int):
        return f"This release reads only {only}, written without quotes."
    if get_origin(kind) is Literal:
        return suggestion(value, map(str, get_args(kind)))
    if get_origin(kind) is Annotated:
        return f"It must be {get_args(kind)[1].description}."
    if kind is bool:
        return "It must be true or false, without quotes."
    return "Add it."


def _check(claim: Claim) -> None:
    """The mistakes that involve more than one value."""
    if claim.limits.release_guard_ms >= claim.limits.authorization_seconds * 1000:
        raise Mistake(
            ("limits", "release_guard_ms"),
            "leaves no time in which a call could be released",
            "Make it shorter than `authorization_seconds`.",
        )
    if claim.decision:
        _check_endpoint(claim.decision, ("decision",))
    if claim.telemetry:
        _check_telemetry(claim.telemetry, ("telemetry",))
    for kind, obligation in claim.obligations.items():
        key: Key = ("obligations", kind)
        if obligation.url or obligation.verifier == "witness":
            _check_endpoint(obligation, key)
            if not obligation.issuers:
                raise Mistake((*key, "issuers"), "is missing", "List who may sign these proofs.")
        _check_obligation(kind, obligation, key)
    for name, server in claim.servers.items():
        key = ("servers", name)
        _check_server(server, key)
        for table, tools in ("tools", server.tools), ("methods", server.methods):
            for tool_name, tool in tools.items():
                _check_tool(tool, (*key, table, tool_name))
                _check_proofs(claim, tool, (*key, table, tool_name))


def _check_telemetry(telemetry: Telemetry, key: Key) -> None:
    if bool(telemetry.url) == bool(telemetry.file):
        raise Mistake(key, "needs one destination", "Give either `url` or `file`.")
    if telemetry.url:
        _check_remote(headers.collector(telemetry), key)
    elif telemetry != Telemetry(file=telemetry.file, declare=telemetry.declare):
        raise Mistake(key, "has settings that only a `url` uses", "Keep `file` and `declare`.")


def _check_remote(server: Server, key: Key) -> None:
    url = headers.fill(server.url or "", lambda _: "$")
    _check_endpoint(msgspec.structs.replace(server, url=url), key)
    for place, wrong, fix in headers.faults(server):
        raise Mistake((*key, *place), wrong, fix)


def _check_obligation(kind: str, obligation: Obligation, key: Key) -> None:
    for verifier, registered in OBLIGATION_OF_VERIFIER.items():
        if kind == registered and obligation.verifier != verifier:
            raise Mistake((*key, "verifier"), "cannot prove this type", f'Write "{verifier}".')
    if bool(obligation.url) == bool(obligation.approvers):
        fix = 'Give a `url`, or for the operator approvers = { "urn:example:alice" = "alice" }.'
        raise Mistake(key, "needs one source of proofs", fix)
    if obligation.issuers and not obligation.url:
        raise Mistake((*key, "issuers"), "has no effect without `url`", "Remove it.")
    for name in ("issuers", "witnesses", "approvers"):
        if not all(map(is_uri, getattr(obligation, name))):
            raise Mistake((*key, name), "must list URIs", "Write each as in urn:example:alice.")


def _check_proofs(claim: Claim, tool: Tool, key: Key) -> None:
    for name, verifier in ("witness", "witness"), ("approver", "approval"):
        if (uri := getattr(tool, name)) is None:
            continue
        kind = OBLIGATION_OF_VERIFIER[verifier]
        if claim.decision:
            fix = "Only a decision can carry an obligation, so set it in the service's claim."
            raise Mistake((*key, name), "cannot go with `decision`", fix)
        if (declared := claim.obligations.get(kind)) is None:
            raise Mistake((*key, name), "could never be proven", f'Add [obligations."{kind}"].')
        if (listed := declared.witnesses or declared.approvers) and uri not in listed:
            raise Mistake((*key, name), "is not listed in `obligations`", suggestion(uri, listed))


def _check_endpoint(endpoint: Endpoint | Server, key: Key) -> None:
    """MG1-011: TLS, or plain HTTP on loopback when it is enabled for testing."""
    key = (*key, "url")
    try:
        url = urlsplit(endpoint.url or "")
        usable = is_uri(endpoint.url or "") and url.hostname and url.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise Mistake(key, "must be a URL", 'Write one such as "https://example.com/mcp".')
    if "@" in url.netloc:
        raise Mistake(key, "holds a credential", "Store it with `ecl-sidecar secret set`.")
    loopback = url.scheme == "http" and url.hostname in ("127.0.0.1", "::1", "localhost")
    if url.scheme != "https" and not (loopback and endpoint.plain_http_for_testing):
        fix = "To test on loopback, set plain_http_for_testing = true." if loopback else ""
        raise Mistake(key, "must start with https://", fix)


_KINDS = ("npm", "pypi", "image", "url", "scopes", "command")
_LOCAL_KEYS = ("env", "share", "code", "hosts", "projects", "cwd", "secret_files")


def _check_server(server: Server, key: Key) -> None:
    kinds = [name for name in _KINDS if getattr(server, name)]
    if not kinds:
        raise Mistake((*key, "command"), "is missing", 'Add command = ["/path/to/server"].')
    if len(kinds) > 1:
        raise Mistake((*key, kinds[0]), f"cannot go with `{kinds[1]}`", "Keep one of them.")
    if server.url:
        _check_remote(server, key)
    for name in () if server.oauth else server.__struct_fields__:
        if name.startswith("oauth_") and getattr(server, name):
            raise Mistake((*key, name), "has no effect without `oauth`", "Add oauth = true.")
    elsewhere = _LOCAL_KEYS if server.url or server.scopes else ()
    package: Key = () if server.pypi else ("python", "extra_registries")
    if not (server.npm or server.pypi):
        package += ("with_packages", "registry", *(() if server.image else ("program", "args")))
    package += ("code",) if server.image else ("volumes",)
    package += () if server.command else ("copy",)
    remote = () if server.url else ("headers", "oauth", "ca_file", "proxy")
    for name in elsewhere + package + remote:
        if getattr(server, name):
            raise Mistake((*key, name), f"has no effect with `{kinds[0]}`", "Remove it.")
    if (server.url or server.scopes) and server.limits != ServerLimits():
        raise Mistake((*key, "limits"), f"has no effect with `{kinds[0]}`", "Remove it.")
    if not (server.pin_version or server.url):
        raise Mistake((*key, "pin_version"), "is only for a remote server", "Remove it.")
    if bool(server.hosts) != (server.network == "hosts"):
        raise Mistake((*key, "hosts"), 'goes with network = "hosts"', "Write both, or neither.")
    for variable in server.secret_files.keys() - server.secrets:
        raise Mistake((*key, "secret_files", variable), "is no secret", "List it in `secrets` too.")
    for variable in server.env.keys() & server.secrets:
        raise Mistake((*key, "env", variable), "is also a secret", "Remove it from `env`.")


def _check_bounds(tool: Tool, key: Key) -> None:
    bounded = [argument for _, argument, _ in tool.bounds()]
    if tool.otherwise and not bounded:
        raise Mistake(
            (*key, "otherwise"), "has no effect without a bound", "Add one, such as `one_of`."
        )
    for name in set(tool.optional or ()).difference(bounded):
        fix = suggestion(name, bounded) or "Remove it."
        raise Mistake((*key, "optional"), f"names `{brief(name)}`, which has no bound", fix)
    for name, ends in (tool.range or {}).items():
        if ends.min and ends.max and Decimal(ends.min) > Decimal(ends.max):
            raise Mistake((*key, "range", name), "has a `min` above its `max`", "Swap them.")


def _check_tool(tool: Tool, key: Key) -> None:
    _check_bounds(tool, key)
    if tool.target_uri and tool.target_argument:
        raise Mistake((*key, "target_uri"), "cannot go with `target_argument`", "Keep one of them.")
    for name in ("target_uri", "witness", "approver"):
        if (uri := getattr(tool, name)) is not None and not is_uri(uri):
            raise Mistake((*key, name), "is not a URI", "Write one such as file:///srv/data.")
    if tool.read_back and not tool.read_back.match:
        raise Mistake((*key, "read_back", "match"), "is empty", "Say what the read must return.")
