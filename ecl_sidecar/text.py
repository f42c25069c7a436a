"""Escapes text from an agent or a server, so that it can neither hide in nor drive a terminal."""

import re
import unicodedata

import msgspec

# Letters and marks by category that draw nothing: fillers, joiners and variation selectors.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0"
    "\U000e0100-\U000e01ef]"
)


def _escaped(character: str) -> str:
    if (unicodedata.category(character)[0] in "CZ" and character != " ") or _BLANK.match(character):
        return "\\n" if character == "\n" else f"<U+{ord(character):04X}>"
    return character


def visible(text: str) -> str:
    """One line in which every control, format and blank character is spelled out."""
    if text.isascii() and text.isprintable():
        return text
    return text.translate({ord(each): _escaped(each) for each in set(text)})


def visible_lines(text: str, indent: str = "") -> str:
    """The same, keeping line breaks. The indent stops a line from posing as the product's own."""
    return "\n".join(indent + visible(line) for line in text.split("\n"))


def brief(text: str, limit: int = 80) -> str:
    return visible(text[:limit]) + ("…" if len(text) > limit else "")


def json_for_terminal(data: bytes, indent: str = "") -> str:
    """JSON text laid out over lines, with every digit as it was written."""
    return visible_lines(msgspec.json.format(data, indent=2).decode(), indent)
