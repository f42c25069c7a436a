"""Reading the command of a bridge such as `mcp-remote`, which only relays to a remote server."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from ecl_sidecar.admin.packages.programs import downloader_in
from ecl_sidecar.errors import Problem
from ecl_sidecar.text import brief

_BRIDGE = re.compile(r"(?:@[\w-]+/)?(mcp-remote|mcp-proxy|supergateway)(?:[@=<>~].*)?")
_URL = re.compile(r"(?i)https?://|\$|\{env:")
_URL_OPTIONS = ("--sse", "--streamableHttp")
_IGNORED_FLAGS = re.compile(r"--(allow-http|debug|silent|no-oauth|keep-alive)|[0-9]+")
_IGNORED_OPTIONS = re.compile(
    r"--(transport|host|log-?[lL]evel|outputTransport|ping-interval|\w+-timeout)"
)
_SIGN_IN_OPTIONS = re.compile(r"--(static-oauth-.*|client-.*|resource|device-code|auth.*)")


class Bridge(NamedTuple):
    program: str
    url: str
    headers: dict[str, str]


def parse_bridge(command: Sequence[str]) -> Bridge | None:
    """None for any other command, and for a bridge that serves a local program."""
    found = downloader_in(command)
    words = list(found[1]) if found else [os.path.basename(command[0]), *command[1:]]
    while words and (words[0].startswith("-") or (words[1:] and _BRIDGE.fullmatch(words[1]))):
        del words[0]
    if not (words and (named := _BRIDGE.fullmatch(words[0]))):
        return None
    url, headers, unknown, remaining = "", {}, [], iter(words[1:])
    for word in remaining:
        option, given, value = word.partition("=")
        if not url and _URL.match(word):
            url = word
        elif option in _URL_OPTIONS:
            url = value if given else next(remaining, "")
        elif option == "--header":
            name, _, value = (value if given else next(remaining, "")).partition(":")
            headers[name.strip()] = value.strip()
        elif option in ("-H", "--headers"):
            name = next(remaining, "")
            headers[name] = next(remaining, "")
        elif option == "--oauth2Bearer":
            headers["Authorization"] = f"Bearer {value if given else next(remaining, '')}"
        elif _IGNORED_OPTIONS.fullmatch(option):
            _ = given or next(remaining, "")
        elif word != "--" and not _IGNORED_FLAGS.fullmatch(word):
            unknown.append(option if word.startswith("-") else "an argument")
    for option in unknown if url else ():
        signs_in = _SIGN_IN_OPTIONS.fullmatch(option)
        raise Problem(
            f"It gives {named[1]} {brief(option)}, which `wrap` cannot carry over.",
            f"Use `add --url URL{' --oauth' if signs_in else ''}`, and then remove that.",
        )
    if not all(headers.values()):
        raise Problem(f"It gives {named[1]} a header with no value.", "Write it as NAME:VALUE.")
    return Bridge(named[1], url, headers) if url else None
