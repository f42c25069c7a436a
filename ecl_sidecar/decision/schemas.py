"""Checking a value against a server's JSON Schema without letting either stall the launcher.

A plain schema costs at most its size times the value's, and is checked in place. One with
references or patterns can cost anything, so it goes to a child process that can be killed.
"""

import re
from functools import lru_cache
from typing import Any

import jsonschema_rs
import orjson

from ecl_sidecar.decision.worker import Child, Unfinished
from ecl_sidecar.text import brief

_PLAIN_WORK = 200_000_000
_PLAIN_SCHEMA_BYTES = 64 << 10
_COSTLY = re.compile(
    rb'"(\$ref|\$dynamicRef|\$recursiveRef|pattern|format|contentMediaType)":"'
    rb'|"(patternProperties|unevaluatedProperties|unevaluatedItems|uniqueItems|multipleOf)":'
)


@lru_cache(maxsize=2048)
def _validator(schema: bytes) -> Any:
    """`offline` means that no `$ref` is ever fetched, from the network or from a file."""
    return jsonschema_rs.validator_for(orjson.loads(schema), offline=True, validate_formats=False)


@lru_cache(maxsize=2048)
def _is_plain(schema: bytes) -> bool:
    return len(schema) < _PLAIN_SCHEMA_BYTES and not _COSTLY.search(schema)


def flaw_in(schema: bytes) -> str | None:
    try:
        _validator(schema)
    except (ValueError, jsonschema_rs.ReferencingError) as flaw:
        return f"its schema cannot be used ({brief(str(flaw).splitlines()[0], 200)})"
    return None


def _mismatch(schema: bytes, value: bytes) -> str | None:
    """Where the value departs from the schema, in words that do not repeat the value."""
    if flaw := flaw_in(schema):
        return flaw
    validator, instance = _validator(schema), orjson.loads(value)
    if validator.is_valid(instance):
        return None
    error = next(validator.iter_errors(instance))
    place = brief("/".join(map(str, error.instance_path)))
    keyword = error.schema_path[-1] if error.schema_path else "false"
    if keyword == "required":
        return f"`{brief(f'{place}/{error.kind.property}'.lstrip('/'))}` is missing"
    return f"{f'`{place}`' if place else 'the whole'} fails the schema's `{brief(str(keyword))}`"


class SchemaChecker:
    """One for each server, so that a slow schema holds up no other server's calls."""

    def __init__(self) -> None:
        self._child = Child(_mismatch)

    async def mismatch(self, schema: bytes, value: bytes) -> str | None:
        """Both are canonical JSON. None means that the value is valid."""
        if _is_plain(schema) and len(schema) * len(value) < _PLAIN_WORK:
            return _mismatch(schema, value)
        try:
            mismatch: str | None = await self._child.ask(schema, value)
        except Unfinished as error:
            return f"the check {error}"
        return mismatch

    def close(self) -> None:
        self._child.close()
