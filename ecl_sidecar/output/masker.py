"""Taking a server's own credentials out of whatever it says (MG1-009)."""

import base64
import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from ecl_sidecar.ecl.canonical import Json, verbatim
from ecl_sidecar.keystore.secrets import MIN_LENGTH

_LONG_LINE = 16
_LONG_PART = 10  # a shorter password, such as `postgres`, is often an ordinary word
_CREDENTIAL = re.compile(r"(?i)[\w+:.-]+://[^:/@]*:([^/]+)@|(?:bearer|basic|token) +(\S+)\Z")
_AS_GO_ESCAPES = {ord(each): f"\\u{ord(each):04x}" for each in "<>&"}


def _parts(secret: str) -> Iterator[str]:
    """The value, and what a program takes out of it: lines, a URL's password, a header's token."""
    yield from (secret, secret.strip())
    yield from (line for line in map(str.strip, secret.splitlines()) if len(line) >= _LONG_LINE)
    if found := _CREDENTIAL.match(secret.strip()):
        inner = found[1] or found[2]
        yield from (each for each in (inner, unquote(inner)) if len(each) >= _LONG_PART)


def _spellings(secret: str) -> Iterator[str]:
    """The forms in which a program repeats a value without meaning to hide it."""
    yield secret
    for plain in (True, False):
        escaped = json.dumps(secret, ensure_ascii=plain)[1:-1]
        yield from (escaped, json.dumps(escaped, ensure_ascii=plain)[1:-1])
        yield from (escaped.replace("/", "\\/"), escaped.translate(_AS_GO_ESCAPES))
    yield from (quote(secret, safe=""), quote(secret), quote_plus(secret), repr(secret)[1:-1])
    data = secret.encode()
    for before in range(3):  # inside longer base64, such as a Basic header, at each alignment
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            own = slice((before * 8 + 5) // 6, (before + len(data)) * 8 // 6)
            yield encode(bytes(before) + data).decode()[own]


class Masker:
    def __init__(self, secrets: dict[str, str]) -> None:
        masks = {
            spelling: f"[secret {name}]"
            for name, secret in secrets.items()
            for part in dict.fromkeys(_parts(secret))
            if len(part) >= MIN_LENGTH
            for spelling in _spellings(part)
            if len(spelling) >= MIN_LENGTH
        }
        self._masks = sorted(masks.items(), key=lambda pair: -len(pair[0]))
        self._as_json = [verbatim(spelling)[1:-1] for spelling in masks]
        self.longest = max(map(len, masks), default=0)

    def text(self, text: str) -> str:
        for spelling, mask in self._masks:
            text = text.replace(spelling, mask)
        return text

    def message(self, message: Json) -> Json:
        if not self._masks:
            return message
        written = verbatim(message)
        if not any(spelling in written for spelling in self._as_json):
            return message
        bodies = message.keys() & {"result", "error", "params"}
        return message | {name: self._value(message[name]) for name in bodies}

    def _value(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, list):
            return [self._value(item) for item in value]
        if isinstance(value, dict):
            return {self.text(name): self._value(item) for name, item in value.items()}
        digits = verbatim(value).decode()
        return value if self.text(digits) == digits else self.text(digits)
