"""JSON Pointer (RFC 6901)."""

import re
from typing import Any
from urllib.parse import unquote

_INDEX = re.compile("[0-9]{1,18}")


def resolve(document: Any, pointer: str) -> Any:
    """The value at a pointer such as `/items/0`. Raises `LookupError` if there is none."""
    first, *steps = pointer.split("/")
    if first:
        raise LookupError(pointer)
    for step in steps:
        if isinstance(document, list) and _INDEX.fullmatch(step):
            document = document[int(step)]
        elif isinstance(document, dict):
            document = document[step.replace("~1", "/").replace("~0", "~")]
        else:
            raise LookupError(pointer)
    return document


def resolve_fragment(document: Any, fragment: str) -> Any:
    """The value at a URI fragment such as `#/$defs/a%20b`, or None."""
    try:
        return resolve(document, unquote(fragment.removeprefix("#")))
    except LookupError:
        return None
