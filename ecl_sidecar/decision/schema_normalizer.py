"""Rewrites a JSON Schema, as servers really write it, into plain draft 2020-12.

The result holds only keywords that constrain a value. Older drafts and OpenAPI's `nullable` are
translated, and every reference becomes `#/$defs/NUMBER`. A keyword with a flaw is left out and
reported, so a flaw can only let more values through. The reviewed definition never changes.
"""

import contextlib
import re
from collections import defaultdict
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import urljoin

import jsonschema_rs
import orjson
import regress

from ecl_sidecar.ecl.canonical import MAX_SAFE_INTEGER, Json
from ecl_sidecar.text import brief
from ecl_sidecar.wire import json_pointer

Schema = Json | bool

MAX_PATTERN_LENGTH = 8192  # `regress` overflows its stack on a very long list of alternatives
_DRAFT = re.compile(
    r"https?://json-schema\.org/(?:draft-0(?P<old>[3467])/|draft/20(?:19-09|20-12)/)?schema#?"
)
_TYPES = ("string", "integer", "number", "boolean", "object", "array", "null")
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_UPPER_COUNTS = {"maxLength", "maxItems", "maxProperties", "maxContains"}
_PLAIN_VALUES = _UPPER_COUNTS | {"minLength", "minItems", "minProperties", "minContains"}
_PLAIN_VALUES |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_PLAIN_VALUES |= {"enum", "const", "required", "dependentRequired", "uniqueItems"}
_SCHEMA_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_SCHEMA_MAPS = {"properties", "patternProperties", "dependentSchemas"}
_UNEVALUATED = ("unevaluatedProperties", "unevaluatedItems")
_SUBSCHEMAS = {"items", "contains", "additionalProperties", "propertyNames", *_UNEVALUATED}
_SUBSCHEMAS |= {"not", "if", "then", "else"}
_APPLIES_TO_THE_REST = {
    "properties": "additionalProperties",
    "patternProperties": "additionalProperties",
    "prefixItems": "items",
}
# Syntax of Python, Go, Rust or Java, which JavaScript without its `u` flag takes for plain text.
_FOREIGN_SYNTAX = re.compile(r"\\[xu]\{|\\[aeghijlmopqyzACE-RT-VX-Z]|\[:\^?[a-z]+:\]|\{,[0-9]+\}")
_FLAWED, _NULLABLE = "flawed", "nullable"


class Flaw(NamedTuple):
    """A keyword that is not checked."""

    place: str
    """Its path in the server's schema, such as `properties/size/type`."""
    why: str
    """Completes a sentence about the keyword."""

    def __str__(self) -> str:
        return f"`{brief(self.place, 200)}` {self.why}"


class Normalized(NamedTuple):
    schema: Schema
    flaws: list[Flaw]
    pattern_holders: list[Json]
    """The parts of `schema` that have `patternProperties`."""


def normalize(schema: Any) -> Normalized:
    """Compiles the schema's patterns, which can take long. The launcher does so in a worker."""
    return _Normalizer(schema).run()


@lru_cache(maxsize=4096)
def compile_pattern(text: str) -> regress.Regex:
    """As JavaScript reads it: with the `u` flag, or else without. Raises `ValueError`."""
    if len(text) > MAX_PATTERN_LENGTH:
        raise ValueError(f"is longer than {MAX_PATTERN_LENGTH} characters")
    with contextlib.suppress(regress.RegressError):
        return regress.Regex(text, "u")
    if not _FOREIGN_SYNTAX.search(text.replace("\\\\", "")):
        with contextlib.suppress(regress.RegressError):
            return regress.Regex(text)
    raise ValueError("is not a regular expression in JavaScript's syntax")


class _References:
    """Finds what each reference in a schema points to. Nothing is ever fetched."""

    def __init__(self, root: Any, ref_stands_alone: bool) -> None:
        self._root, self._named, self._ref_stands_alone = root, {"": root}, ref_stands_alone
        self.dynamic_anchors = 0
        self._found: list[tuple[Json, str, str]] = []
        self._scan(root, "")
        self.targets = {
            (id(node), keyword): self._resolve(node[keyword], base)
            for node, keyword, base in self._found
        }

    def _scan(self, node: Any, base: str) -> None:
        if isinstance(node, dict):
            self.dynamic_anchors += "$dynamicAnchor" in node or "$recursiveAnchor" in node
            ignored = self._ref_stands_alone and "$ref" in node and node is not self._root
            if isinstance(name := node.get("$id", node.get("id")), str) and not ignored:
                uri, fragment = _split(name, base)
                self._named.setdefault(f"{uri}#{fragment}" if fragment else uri, node)
                base = uri if "$id" in node else base  # Zod writes `id` as a mere label
            for keyword in ("$anchor", "$dynamicAnchor"):
                if isinstance(name := node.get(keyword), str):
                    self._named.setdefault(f"{base}#{name}", node)
            self._found += ((node, k, base) for k in _REFERENCES if isinstance(node.get(k), str))
        if isinstance(node, dict | list):
            for child in node.values() if isinstance(node, dict) else node:
                self._scan(child, base)

    def _resolve(self, reference: str, base: str) -> Any:
        uri, fragment = _split(reference, base)
        if fragment and not fragment.startswith("/"):
            return self._named.get(f"{uri}#{fragment}")
        target = json_pointer.resolve_fragment(self._named.get(uri), fragment)
        if target is None and reference.startswith("#"):  # bundlers ignore a nested `$id`
            return json_pointer.resolve_fragment(self._root, fragment)
        return target


def _split(reference: str, base: str) -> tuple[str, str]:
    """The URI of the document that a reference names, and its fragment."""
    path, _, fragment = reference.partition("#")
    try:
        return urljoin(base, path) if path else base, fragment
    except ValueError:
        return path, fragment


class _Normalizer:
    """One pass over the schema, and then `_relax` for the keywords that depend on exactness."""

    def __init__(self, root: Any) -> None:
        declared = root.get("$schema") if isinstance(root, dict) else None
        draft = _DRAFT.fullmatch(declared) if isinstance(declared, str) else None
        self._ref_stands_alone = bool(draft and draft["old"])  # its siblings are ignored
        self._references = _References(root, self._ref_stands_alone)
        self._root, self._targets = root, self._references.targets
        self._shared = {id(each) for each in self._targets.values() if isinstance(each, dict)}
        self._names: dict[int, str] = {}
        self._queue: list[tuple[Json, str, str]] = []
        self._flaws: list[Flaw] = []
        self._pattern_holders: list[Json] = []
        self._marks: list[str] = []
        """In order: each flaw, each added null, and the name of each definition referred to."""
        self._exact: list[tuple[Json, str, slice]] = []
        """Keywords that could refuse more once the schemas with these marks accept more."""
        if declared is not None and not draft:
            self._flaws.append(Flaw("$schema", "names no known draft"))

    def run(self) -> Normalized:
        schema = self._schema(self._root, "")
        definitions, referrers = {}, defaultdict(list)
        for node, name, place in self._queue:  # it grows as more references are met
            start = len(self._marks)
            definitions[name] = self._object(node, place)
            for mark in self._marks[start:]:
                referrers[mark].append(name)
        self._relax(referrers)
        if definitions and isinstance(schema, dict):
            schema["$defs"] = definitions
        return Normalized(schema, self._flaws, self._pattern_holders)

    def _flaw(self, place: str, why: str) -> None:
        self._flaws.append(Flaw(place.lstrip("/") or "the schema", why))
        self._marks.append(_FLAWED)

    def _schema(self, node: Any, place: str) -> Schema:
        if isinstance(node, bool):
            return node
        if not isinstance(node, dict):
            self._flaw(place, "is not a schema")
            return True
        if id(node) not in self._shared:
            return self._object(node, place)
        if id(node) not in self._names:
            self._names[id(node)] = str(len(self._names))
            self._queue.append((node, self._names[id(node)], place))
        self._marks.append(self._names[id(node)])
        return {"$ref": f"#/$defs/{self._names[id(node)]}"}

    def _object(self, node: Json, place: str) -> Schema:
        result: Json = {}
        start, referred, flawed = len(self._marks), [], []
        alone = self._ref_stands_alone and self._targets.get((id(node), "$ref")) is not None
        for keyword, value in ({"$ref": node["$ref"]} if alone else _in_2020_form(node)).items():
            before = len(self._marks)
            try:
                if keyword in _REFERENCES:
                    referred.append(self._referred(node, keyword))
                elif (read := self._keyword(keyword, value, f"{place}/{keyword}")) is not ...:
                    result[keyword] = read
            except ValueError as error:
                self._flaw(f"{place}/{keyword}", str(error))
                flawed.append(keyword)
            if keyword in result and keyword in ("oneOf", "not", "if", "contains"):
                self._exact.append((result, keyword, slice(before, len(self._marks))))
        if _type_excludes_enum(result):
            self._flaw(f"{place}/type", "fits no value of its `enum`")
            referred.append(_in_either_type(result.pop("enum"), result.pop("type")))
        for keyword in flawed:
            result.pop(_APPLIES_TO_THE_REST.get(keyword, ""), None)
        if result == {"not": {}} and len(self._marks) == start:  # Go's way to write `false`
            return False
        for target in referred:
            if isinstance(target, dict) and "$ref" not in result and target.keys() == {"$ref"}:
                result |= target
            else:
                result.setdefault("allOf", []).append(target)
        if "oneOf" in result and "discriminator" in node:  # which alone may tell the forms apart
            _one_of_to_any_of(result)
        if "patternProperties" in result:
            self._pattern_holders.append(result)
        self._exact += (
            (result, k, slice(start, len(self._marks))) for k in _UNEVALUATED if k in result
        )
        if node is self._root or not _is_nullable(node) or _plainly_takes_null(result):
            return result
        self._marks.append(_NULLABLE)
        return {"anyOf": [result, {"type": "null"}]}

    def _referred(self, node: Json, keyword: str) -> Schema:
        target = self._targets.get((id(node), keyword))
        if not isinstance(target, dict | bool):
            raise ValueError(f"points to nothing in the schema ({brief(str(node[keyword]))})")
        if keyword != "$ref" and self._references.dynamic_anchors > 1:
            raise ValueError("could point to several places")
        return self._schema(target, node[keyword].removeprefix("#"))

    def _keyword(self, keyword: str, value: Any, place: str) -> Any:
        """Its new value, or `...` if it constrains nothing. Raises `ValueError` for a flaw."""
        if keyword in _SUBSCHEMAS:
            return self._schema(value, place)
        if keyword in _SCHEMA_LISTS:
            if not isinstance(value, list) or not value:
                raise ValueError("is not a list of schemas")
            return [self._schema(each, f"{place}/{n}") for n, each in enumerate(value)]
        if keyword in _SCHEMA_MAPS:
            if not isinstance(value, dict):
                raise ValueError("is not an object")
            for name in value if keyword == "patternProperties" else ():
                compile_pattern(name)
            return {name: self._schema(each, f"{place}/{name}") for name, each in value.items()}
        if keyword == "type":
            names = value if isinstance(value, list) and value else [value]
            for name in (name for name in names if name not in _TYPES):
                raise ValueError(f"names an unknown type ({brief(str(name))})")
            return list(dict.fromkeys(names)) if isinstance(value, list) else value
        if keyword == "pattern":
            if not isinstance(value, str):
                raise ValueError("is not a string")
            compile_pattern(value)
        elif keyword not in _PLAIN_VALUES:
            return ...
        elif keyword in _UPPER_COUNTS and type(value) in (int, float) and value > MAX_SAFE_INTEGER:
            return ...  # another language's largest integer, which nothing here could reach
        elif not _compiles(orjson.dumps({keyword: value})):
            raise ValueError(f"cannot be {brief(orjson.dumps(value).decode())}")
        return value

    def _relax(self, referrers: dict[str, list[str]]) -> None:
        """Under `not` or `oneOf`, a schema that accepts more would make the whole accept less."""
        flawed, nullable = _reaching(_FLAWED, referrers), _reaching(_NULLABLE, referrers)
        for node, keyword, span in self._exact:
            marks = self._marks[span]
            has_flaw = not flawed.isdisjoint(marks)
            if keyword == "oneOf":
                if "oneOf" in node and (has_flaw or not nullable.isdisjoint(marks)):
                    _one_of_to_any_of(node)
            elif has_flaw and keyword == "if":
                del node["if"]
                either = [node.pop("then", True), node.pop("else", True)]
                node.setdefault("allOf", []).append({"anyOf": either})
            elif has_flaw:
                node.pop("maxContains" if keyword == "contains" else keyword, None)


def _in_2020_form(node: Json) -> Json:
    """One object's keywords under their present names. Go writes an empty list or map as null."""
    node = {name: value for name, value in node.items() if value is not None or name == "const"}
    for bound, flag in ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"):
        if isinstance(node.get(flag), bool) and node.pop(flag) and bound in node:
            node[flag] = node.pop(bound)
    if isinstance(node.get("items"), list):
        if places := node.pop("items"):
            node["prefixItems"] = places
        if "additionalItems" in node:
            node["items"] = node["additionalItems"]
    if isinstance(dependencies := node.get("dependencies"), dict):
        for keyword, of_names in ("dependentRequired", True), ("dependentSchemas", False):
            if part := {k: v for k, v in dependencies.items() if isinstance(v, list) == of_names}:
                node.setdefault(keyword, part)
    required = node.get("required")
    if required is False:
        del node["required"]
    elif isinstance(required, list) and all(isinstance(name, str) for name in required):
        node["required"] = list(dict.fromkeys(required))
    return node


def _type_excludes_enum(schema: Json) -> bool:
    """As in `{"type": "integer", "enum": ["1"]}`, which no value could meet."""
    if not (schema.get("enum") and "type" in schema):
        return False
    validator = jsonschema_rs.Draft202012Validator({"type": schema["type"]})
    return not any(map(validator.is_valid, schema["enum"]))


def _in_either_type(listed: list[Any], kind: object) -> Json:
    """The listed values, as they are or as the type would have them. Never any other value."""
    if kind == "array":
        return {"anyOf": [{"enum": listed}, {"type": "array", "items": {"enum": listed}}]}
    respelt = []
    for value in listed:
        with contextlib.suppress(ValueError, TypeError):
            is_text = isinstance(value, str)
            respelt.append(orjson.loads(value) if is_text else orjson.dumps(value).decode())
    return {"enum": listed + respelt}


def _is_nullable(node: Json) -> bool:
    flagged = node.get("nullable") is True or node.get("x-nullable") is True
    return flagged or node.get("default", ...) is None


def _plainly_takes_null(schema: Json) -> bool:
    """As Pydantic writes an optional value."""
    return not schema or (schema.keys() == {"anyOf"} and {"type": "null"} in schema["anyOf"])


@lru_cache(maxsize=4096)
def _compiles(schema: bytes) -> bool:
    try:
        jsonschema_rs.Draft202012Validator(orjson.loads(schema), offline=True)
    except ValueError:
        return False
    return True


def _one_of_to_any_of(node: Json) -> None:
    if "anyOf" in node:
        node.setdefault("allOf", []).append({"anyOf": node.pop("oneOf")})
    else:
        node["anyOf"] = node.pop("oneOf")


def _reaching(mark: str, referrers: dict[str, list[str]]) -> set[str]:
    """The mark, and the name of each definition that holds it or refers to one that does."""
    found, waiting = {mark}, [mark]
    while waiting:
        new = set(referrers[waiting.pop()]) - found
        found |= new
        waiting += new
    return found
