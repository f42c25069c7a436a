"""What a review tells the operator about a tool's input and output schemas."""

import signal
from collections.abc import Iterator
from typing import Any

import orjson

from ecl_sidecar.decision.schema_normalizer import normalize
from ecl_sidecar.decision.schemas import UnusableSchema, compile_schema, is_plain
from ecl_sidecar.decision.worker import CHECK_SECONDS
from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.errors import Problem
from ecl_sidecar.process import call_in_child
from ecl_sidecar.text import brief

_MOST_FLAWS = 10
_METASCHEMA_BYTES = 64 << 10  # `jsonschema` is slow, and its note is only advice


def schema_notes(definition: Json) -> list[str]:
    """A schema that the launcher would read in a worker is read in a child here too."""
    import jsonschema.validators  # noqa: F401  (slow, so only a review imports it, and only once)

    schemas = [definition.get("inputSchema", {}), definition.get("outputSchema", {})]
    if is_plain(orjson.dumps(schemas)):
        return list(_notes(*schemas))

    def within_time() -> list[str]:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(5 * CHECK_SECONDS)
        return list(_notes(*schemas))

    try:
        return call_in_child(within_time, list[str])
    except Problem:
        return ["Its schemas are too costly to read, so its calls may be denied."]


def _notes(input_schema: Any, output_schema: Any) -> Iterator[str]:
    normalized = normalize(input_schema)
    for flaw in normalized.flaws[:_MOST_FLAWS]:
        yield f"In its input schema, {flaw}, so that keyword is not checked."
    if more := normalized.flaws[_MOST_FLAWS:]:
        yield f"Its input schema has {len(more)} more such flaws."
    try:
        compile_schema(normalized)
    except UnusableSchema as error:
        yield f"Every call will be denied, because {error}."
    if not normalized.flaws and (where := _breach_of_draft(input_schema)):
        yield f"Its input schema {where}. The gateway can read it, but a strict client may not."
    flaws = normalize(output_schema).flaws
    if where := f"has a flaw: {flaws[0]}" if flaws else _breach_of_draft(output_schema):
        yield f"Its output schema {where}. A client that checks results may refuse them."


def _breach_of_draft(schema: Any) -> str | None:
    """By the metaschema of the draft that it declares. MCP's default is 2020-12."""
    from jsonschema.validators import Draft202012Validator, validator_for

    if not schema or len(orjson.dumps(schema)) > _METASCHEMA_BYTES:
        return None
    draft = validator_for(schema, default=Draft202012Validator)
    try:
        error = next(draft(draft.META_SCHEMA).iter_errors(schema), None)
    except RecursionError:
        return None
    if error is None:
        return None
    name, place = draft.__name__.removesuffix("Validator"), "/".join(map(str, error.absolute_path))
    name = name.replace("Draft", "draft ").replace(" 2020", " 2020-").replace(" 2019", " 2019-")
    return f"breaks JSON Schema {name} at `{brief(place, 200)}`"
