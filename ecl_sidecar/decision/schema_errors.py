"""Says where a value departs from its schema and what was wanted, without repeating the value."""

from typing import Any, NamedTuple

import orjson
from jsonschema_rs import ValidationError

from ecl_sidecar.text import brief

_MOST_OPTIONS = 5
_TYPE_NAMES = {
    "string": "a string",
    "integer": "an integer",
    "number": "a number",
    "boolean": "a boolean",
    "object": "an object",
    "array": "an array",
    "null": "null",
}
_WANTED = {
    "minimum": "be at least {}",
    "maximum": "be at most {}",
    "exclusiveMinimum": "be more than {}",
    "exclusiveMaximum": "be less than {}",
    "multipleOf": "be a multiple of {}",
    "minLength": "have a length of at least {}",
    "maxLength": "have a length of at most {}",
    "minItems": "have a length of at least {}",
    "maxItems": "have a length of at most {}",
    "minProperties": "have at least {} members",
    "maxProperties": "have at most {} members",
    "const": "be {}",
    "enum": "be one of {}",
    "uniqueItems": "not repeat an item",
    "falseSchema": "be left out",
}


class _Demand(NamedTuple):
    """Reads "PATH must WANTED"."""

    path: tuple[str | int, ...]
    wanted: str


def describe(error: ValidationError) -> str:
    """Such as "`size` must be an integer or null"."""
    options: dict[tuple[str | int, ...], list[str]] = {}
    demands = list(dict.fromkeys(_demands(error)))
    for path, wanted in demands[:_MOST_OPTIONS]:
        earlier = options.setdefault(path, [])
        same_verb = earlier and earlier[-1].startswith("be ") and wanted.startswith("be ")
        if same_verb:
            earlier[-1] += f" or {wanted.removeprefix('be ')}"
        else:
            earlier.append(wanted)
    text = ", or ".join(
        f"{_place(path)} must {' or '.join(each)}" for path, each in options.items()
    )
    return text + (", or another form that the schema lists" if demands[_MOST_OPTIONS:] else "")


def _place(path: tuple[str | int, ...]) -> str:
    return f"`{brief('/'.join(map(str, path)), 200)}`" if path else "the whole"


def _demands(error: ValidationError) -> list[_Demand]:
    """Alternatives: to meet any one of them is a step towards a valid value."""
    path, keyword, about = tuple(error.instance_path), error.kind.name, error.kind.as_dict()
    if "context" in about:
        return [
            each for cause in _likeliest(about["context"], path) for each in _demands(cause)
        ] or [
            _Demand(
                path, "fit exactly one form in `oneOf`" if keyword == "oneOf" else "be left out"
            )
        ]
    if keyword == "type":
        names = (name for kind, name in _TYPE_NAMES.items() if kind in about["types"])
        return [_Demand(path, f"be {name}") for name in names]
    if keyword == "required":
        return [_Demand((*path, about["property"]), "be given")]
    if keyword in ("additionalProperties", "unevaluatedProperties"):
        return [_Demand((*path, about["unexpected"][0]), "be left out, as the schema lacks it")]
    if keyword == "propertyNames":
        inner = _demands(about["error"])
        return [_Demand(path, f"have only member names that {each.wanted}") for each in inner]
    if keyword == "pattern":
        return [_Demand(path, f"match the pattern {brief(about['message'], 200)}")]
    if keyword in _WANTED:
        return [_Demand(path, _WANTED[keyword].format(*map(_shown, about.values())))]
    return [_Demand(path, f"meet the schema's `{keyword}`")]


def _likeliest(
    forms: list[list[ValidationError]], path: tuple[str | int, ...]
) -> list[ValidationError]:
    """One error from each form of an `anyOf` that the value was most likely meant to have.

    A form is unlikely if a constant that tags it differs, and more so if its type does.
    """

    def distance(error: ValidationError) -> int:
        if inner := error.kind.as_dict().get("context"):
            return min(max(map(distance, errors), default=0) for errors in inner)
        deeper = len(error.instance_path) - len(path)
        if not deeper and error.kind.name in ("type", "const", "enum"):
            return 2
        return int(deeper == 1 and error.kind.name == "const")

    possible = [max(errors, key=distance) for errors in forms if errors]
    possible = [
        each
        for each in possible
        if (each.kind.name, tuple(each.instance_path)) != ("falseSchema", path)
    ]
    nearest = min(map(distance, possible), default=0)
    return [each for each in possible if distance(each) == nearest] if all(forms) else []


def _shown(value: Any) -> str:
    return brief(orjson.dumps(value).decode(), 200)
