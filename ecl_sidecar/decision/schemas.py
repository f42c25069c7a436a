"""Checks a value against a server's JSON Schema without letting either stall the launcher.

A plain schema costs at most its size times the value's, and is checked in place. One with
references or patterns can cost anything, so it goes to a worker process that can be killed.
"""

import contextlib
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import jiter
import jsonschema_rs
import orjson

from ecl_sidecar.decision.schema_errors import describe
from ecl_sidecar.decision.schema_normalizer import Normalized, compile_pattern, normalize
from ecl_sidecar.decision.worker import CheckAborted, Worker
from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.text import brief

_PLAIN_WORK = 200_000_000
_PLAIN_SCHEMA_BYTES = 64 << 10
_COSTLY = re.compile(
    rb'"(\$ref|\$dynamicRef|\$recursiveRef|pattern)":"'
    rb'|"(patternProperties|unevaluatedProperties|unevaluatedItems|uniqueItems|multipleOf)":'
)
_CHARACTER_CLASS = re.compile(rb"\\\\[wWdDbB]")


class SchemaChecker:
    """One for each server, so that a slow schema holds up no other server's calls."""

    def __init__(self) -> None:
        self._worker = Worker(find_mismatch)
        self._unicode_worker = Worker(_is_valid_with_unicode_classes)

    async def argument_mismatch(self, schema: bytes, value: bytes) -> str | None:
        """Also passes what a server in Python or Rust would, to which `é` is a word character."""
        mismatch = await self.mismatch(schema, value)
        if mismatch and not value.isascii() and _CHARACTER_CLASS.search(schema):
            with contextlib.suppress(CheckAborted):
                return None if await self._unicode_worker.ask(schema, value) else mismatch
        return mismatch

    async def mismatch(self, schema: bytes, value: bytes) -> str | None:
        """Both are compact JSON. None means that the value is valid."""
        if is_plain(schema) and len(schema) * len(value) < _PLAIN_WORK:
            return find_mismatch(schema, value)
        try:
            mismatch: str | None = await self._worker.ask(schema, value)
        except CheckAborted as error:
            return f"the check {error}"
        return mismatch

    def close(self) -> None:
        self._worker.close()
        self._unicode_worker.close()


@lru_cache(maxsize=2048)
def is_plain(schema: bytes) -> bool:
    return len(schema) < _PLAIN_SCHEMA_BYTES and not _COSTLY.search(schema)


def find_mismatch(schema: bytes, value: bytes) -> str | None:
    """Where the value departs from the schema, with no limit on the time that this takes."""
    instance = jiter.from_json(value, float_mode="decimal")
    try:
        validator = _validator(schema) or compile_schema(normalize(orjson.loads(schema)), instance)
        if not validator.is_valid(instance):
            validator.validate(instance)
    except jsonschema_rs.ValidationError as error:
        return describe(error)
    except UnusableSchema as error:
        return str(error)
    return None


def _is_valid_with_unicode_classes(schema: bytes, value: bytes) -> bool:
    """With every pattern read by the validator's own engine, whose dialect is Pydantic's."""
    try:
        validator = jsonschema_rs.Draft202012Validator(
            normalize(orjson.loads(schema)).schema,
            offline=True,
            validate_formats=False,
            pattern_options=jsonschema_rs.FancyRegexOptions(syntax="engine"),
        )
    except (ValueError, jsonschema_rs.ReferencingError):
        return False
    return validator.is_valid(jiter.from_json(value, float_mode="decimal"))


class UnusableSchema(Exception):
    """Even its normalized form cannot be compiled, so no value is taken as valid."""


class _JavaScriptPattern:
    """The keyword `pattern`, in the place of the validator's own dialect."""

    def __init__(self, parent_schema: Json, value: str, schema_path: list[str | int]) -> None:
        self._text, self._regex = value, compile_pattern(value)

    def validate(self, instance: Any) -> None:
        if isinstance(instance, str) and self._regex.find(instance) is None:
            raise ValueError(self._text)


@lru_cache(maxsize=2048)
def _validator(schema: bytes) -> jsonschema_rs.Draft202012Validator | None:
    """None if each value needs a validator of its own."""
    normalized = normalize(orjson.loads(schema))
    return None if normalized.pattern_holders else compile_schema(normalized)


def compile_schema(
    normalized: Normalized, instance: Any = None
) -> jsonschema_rs.Draft202012Validator:
    """Raises `UnusableSchema`.

    The validator has no hook for `patternProperties`, so each of those patterns is replaced, in
    `normalized` itself, by a list of the names in `instance` that JavaScript would match with it.
    """
    names = set(_member_names(instance))
    for holder in normalized.pattern_holders:
        holder["patternProperties"] = {
            f"{_listing(pattern, names)}(?#{number})": schema
            for number, (pattern, schema) in enumerate(holder["patternProperties"].items())
        }
    try:
        return jsonschema_rs.Draft202012Validator(
            normalized.schema,
            offline=True,
            validate_formats=False,
            keywords={"pattern": _JavaScriptPattern},
            pattern_options=jsonschema_rs.FancyRegexOptions(syntax="engine"),
        )
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        why = brief(str(error).splitlines()[0], 200)
        raise UnusableSchema(f"its schema cannot be used ({why})") from None


def _member_names(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _member_names(child)


def _listing(pattern: str, names: set[str]) -> str:
    """A regular expression that lists the names that match, or those that do not if fewer."""
    regex = compile_pattern(pattern)
    matching = {name for name in names if regex.find(name) is not None}
    negated = 2 * len(matching) > len(names)
    listed = names - matching if negated else matching
    spelt = ("".join(rf"\x{{{ord(each):x}}}" for each in name) for name in listed)
    either = rf"(?:{'|'.join(spelt)})\z" if listed else r"[^\s\S]"
    return rf"\A(?!{either})" if negated else rf"\A{either}"
