"""Makes arguments that a JSON Schema accepts, with fractions and wide integers where it allows."""

from functools import cache
from random import Random

import hypothesis
from hypothesis import strategies
from jsonschema.validators import Draft202012Validator, validator_for

INTEGERS = [0, 1, 7, 100, -3, 2**53 + 1, 2**63 - 1, -(2**63), 2**64 - 1]
FRACTIONS = [0.5, 0.1, 19.99, -122.419416, 0.30000000000000004, 1e-7, 2.0, 1.5e300]
TEXTS = ["plain", 'héllo 😀 "q"\n', "1.5", "12", "true", '{"a": 1}', "9007199254740993", ""]
ANYTHING = [*INTEGERS, *FRACTIONS, *TEXTS, None, True, [0.25, "0.25"], {"$number": "1.5"}]
_DEEPEST = 6


def valid_arguments(schema, random, whole):
    """`jsonschema` is the judge, which the gateway does not use for calls. None if none was found.

    With `whole`, every optional member is given.
    """
    validator = validator_for(schema, default=Draft202012Validator)(schema)
    for _ in range(200):
        if validator.is_valid(value := _Maker(schema, random, whole).make(schema, 0)):
            return value
    return None


class _Maker:
    def __init__(self, root, random, whole):
        self.root, self.random, self.whole = root, random, whole

    def make(self, schema, depth):
        choose = self.random.choice
        if not isinstance(schema, dict):
            return choose(ANYTHING)
        if "$ref" in schema:
            target = self.root
            for step in schema["$ref"].split("/")[1:]:
                target = target[int(step) if isinstance(target, list) else step]
            return self.make(target, depth)
        if "const" in schema or "enum" in schema:
            return choose(schema.get("enum") or [schema["const"]])
        for keyword in {"anyOf", "oneOf"} & schema.keys():
            rest = {key: each for key, each in schema.items() if key != keyword}
            return self.make(rest | choose(schema[keyword]), depth)
        kind = schema.get("type", "object" if "properties" in schema else None)
        match choose(kind) if isinstance(kind, list) else kind:
            case "object":
                return self._object(schema, depth + 1)
            case "array":
                return self._array(schema, depth + 1)
            case "string":
                return self._string(schema)
            case "integer":
                return choose(_within(schema, INTEGERS, 1))
            case "number":
                return choose(_within(schema, FRACTIONS * 2 + INTEGERS, 0.25))
            case "boolean":
                return choose([True, False])
            case "null":
                return None
        return choose(ANYTHING)

    def _object(self, schema, depth):
        members, required = schema.get("properties", {}), schema.get("required", [])
        share = 0 if depth > _DEEPEST else 1 if self.whole else 0.5
        names = [name for name in members if self.random.random() < share] + required
        value = {name: self.make(members.get(name), depth) for name in dict.fromkeys(names)}
        others = schema.get("additionalProperties", not members and depth > 1)
        if others is not False and share:
            value[self._string(schema.get("propertyNames", {"pattern": "^more$"}))] = self.make(
                others, depth
            )
        return value

    def _array(self, schema, depth):
        items = schema.get("prefixItems", schema.get("items"))
        if isinstance(items, list):
            return [self.make(each, depth) for each in items]
        count = min(0 if depth > _DEEPEST else self.random.randint(1, 2), schema.get("maxItems", 2))
        return [self.make(items, depth) for _ in range(max(count, schema.get("minItems", 0)))]

    def _string(self, schema):
        if "enum" in schema:
            return self.random.choice(schema["enum"])
        if "pattern" in schema:
            return _matching(schema["pattern"])
        text = self.random.choice(TEXTS).ljust(schema.get("minLength", 0), "x")
        return text[: schema.get("maxLength")]


def _within(schema, numbers, step):
    low = schema.get("minimum", schema.get("exclusiveMinimum", float("-inf")) + step)
    high = schema.get("maximum", schema.get("exclusiveMaximum", float("inf")) - step)
    ends = [each for each in (low, low + step, high) if abs(each) != float("inf")]
    return [each for each in numbers + ends if low <= each <= high]


@cache
def _matching(pattern):
    """Printable ASCII, on which Python and JavaScript read a pattern alike."""
    texts = strategies.from_regex(pattern, alphabet=list(map(chr, range(32, 127))))
    settings = hypothesis.settings(database=None, phases=[hypothesis.Phase.generate])
    return hypothesis.find(texts, bool, settings=settings, random=Random(0))
