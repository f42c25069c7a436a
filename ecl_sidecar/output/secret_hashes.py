"""Hashes by which the launcher finds a secret in a text without holding the secret.

Hashing every window of a text would be slow, so each hash comes with an anchor: a few bytes from
near the secret's end. Only the windows that hold the anchor are hashed.
"""

import bisect
import functools
import hashlib
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import orjson

from ecl_sidecar.credentials import maskable_parts, searchable_forms

_LARGE_BYTES = 256 << 10
_MAX_CANDIDATES = 1_000_000
"""About a second of hashing. Only a text made of one secret's anchor has more."""
_MAX_REPLACED_BYTES = 1 << 30
"""Each way in which a secret is wrapped costs the masker a pass over the text."""

# The end of a long line of base64, in JSON or in JSON within JSON, with the next line's
# indentation, quotation marks or number. It starts with a literal, which keeps the search fast.
_BREAK = rb"\\(?<=[\w+/-]{40}\\)\\*+[rn](?:\\++[rnt]|[ >]|\d{1,9}(?:\\++t|: |\xe2\x86\x92))*+"
_LINE_BREAK = re.compile(rb"(%b)" % _BREAK)
_DIFF_LINE_BREAK = re.compile(rb"(%b(?:[+-] *)?)" % _BREAK)
"""A diff starts its lines with characters that base64 has too, so both readings are searched."""


class SecretHash(msgspec.Struct, frozen=True, array_like=True):
    """One encoded form of a secret, as it is written inside a JSON string."""

    server: str
    variable: str
    digest: bytes
    length: int
    anchor: bytes
    anchor_offset: int


class TooManyCandidates(Exception):
    """A text could not be searched in reasonable time, so it must be taken to hold a secret."""


def _digest(data: bytes) -> bytes:
    return hashlib.blake2s(data).digest()


def _anchor(form: bytes) -> tuple[bytes, int]:
    """The last window that cannot overlap itself, so that a run of one byte holds none."""
    size = min(max(len(form) // 5, 3), 6)
    starts = range(len(form) - size, -1, -1)
    start = next((at for at in starts if form[at] not in form[at + 1 : at + size]), starts[0])
    return form[start : start + size], start


def hash_secret(server: str, variable: str, value: str) -> list[SecretHash]:
    """Empty for a setting or a weak password. Lower case is how a host name would carry it."""
    forms = {*searchable_forms(variable, value), *map(str.lower, maskable_parts(variable, value))}
    written = (orjson.dumps(form)[1:-1] for form in forms)
    return [SecretHash(server, variable, _digest(e), len(e), *_anchor(e)) for e in written]


@functools.lru_cache(maxsize=4)
def _anchor_set(anchors: tuple[bytes, ...]) -> Any:
    import re2  # type: ignore[import-untyped]

    options = re2.Options()
    options.encoding, options.literal, options.max_mem = re2.Options.Encoding.LATIN1, True, 64 << 20
    patterns = re2.Set.SearchSet(options)
    for anchor in (*anchors, b""):
        patterns.Add(anchor)
    patterns.Compile()
    return patterns


def _with_anchor_in(hashes: Sequence[SecretHash], text: bytes) -> Sequence[SecretHash]:
    """One pass over a large text, however many secrets there are."""
    matched = _anchor_set(tuple(each.anchor for each in hashes)).Match(text)
    # The empty pattern always matches, so no match at all means that RE2 gave up.
    return [hashes[n] for n in sorted(matched) if n < len(hashes)] if matched else hashes


def find_secrets(hashes: Sequence[SecretHash], json_text: bytes) -> dict[str, SecretHash]:
    """The forms of secrets that occur in JSON as `verbatim` writes it, each with its hash.

    A form that is wrapped across lines is given as it stands in the text, with its line breaks.
    """
    found = _find_unbroken(hashes, json_text)
    if not (hashes and _LINE_BREAK.search(json_text)):
        return found
    pieces = _LINE_BREAK.split(json_text)
    readings = [pieces]
    if any(line.startswith((b"+", b"-")) for line in pieces[2::2]):
        readings.append(_DIFF_LINE_BREAK.split(json_text))
    wrapped = (each for pieces in readings for each in _find_wrapped(hashes, json_text, pieces))
    for count, (form, each) in enumerate(wrapped):
        found[form] = each
        if count > _MAX_CANDIDATES or len(found) * len(json_text) > _MAX_REPLACED_BYTES:
            raise TooManyCandidates
    return found


def _find_wrapped(
    hashes: Sequence[SecretHash], json_text: bytes, pieces: list[bytes]
) -> Iterator[tuple[str, SecretHash]]:
    """`pieces` are the text's lines and the breaks between them, in turn."""
    joined = b"".join(pieces[::2])
    if not (found := _find_unbroken(hashes, joined)):
        return
    line_ends = list(itertools.accumulate(map(len, pieces[::2])))
    removed = list(itertools.accumulate(map(len, pieces[1::2]), initial=0))
    for form, each in found.items():
        for place in re.finditer(re.escape(orjson.dumps(form)[1:-1]), joined):
            start = place.start() + removed[bisect.bisect_right(line_ends, place.start())]
            end = place.end() + removed[bisect.bisect_left(line_ends, place.end())]
            yield orjson.loads(b'"%b"' % json_text[start:end]), each


def _find_unbroken(hashes: Sequence[SecretHash], json_text: bytes) -> dict[str, SecretHash]:
    found, budget = {}, _MAX_CANDIDATES
    if hashes and len(json_text) > _LARGE_BYTES:
        hashes = _with_anchor_in(hashes, json_text)
    for each in hashes:
        at = json_text.find(each.anchor, each.anchor_offset)
        while at >= 0:
            start = at - each.anchor_offset
            if _digest(window := json_text[start : start + each.length]) == each.digest:
                found[orjson.loads(b'"%b"' % window)] = each
                break
            if (budget := budget - 1) < 0:
                raise TooManyCandidates
            at = json_text.find(each.anchor, at + 1)
    return found
