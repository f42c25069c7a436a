"""Validating evidence against the published schemas, wherever they are at hand."""

import base64
import functools
import json

import jsonschema_rs

from harness.shared import SHARED

_PREFIX = "https://externalcontrollayer.ai/ns/schema/"
_PUBLISHED = {
    schema["$id"]: schema
    for schema in (json.loads(path.read_bytes()) for path in SHARED.glob("ecl-1/schemas/*.json"))
}


@functools.cache
def _validator(name):
    registry = jsonschema_rs.Registry(list(_PUBLISHED.items()))
    return jsonschema_rs.validator_for(
        _PUBLISHED[_PREFIX + name], registry=registry, validate_formats=True, offline=True
    )


def check(name, value):
    """`name` is the end of the schema's `$id`, such as `trust-policy/1`."""
    if _PUBLISHED:
        for error in _validator(name).iter_errors(value):
            raise AssertionError(f"{name} at {error.instance_path}: {error.message[:2000]}")


def check_trust_policy(policy):
    check("trust-policy/1", policy)


def check_record(record):
    check("binding/mcp-gateway-exchange/1", record)


def check_bundle(bundle):
    check("evidence-bundle/1", bundle)
    for envelope in bundle["envelopes"] + bundle.get("observations", []):
        check("integrity-envelope/1", envelope)
        payload = json.loads(base64.b64decode(envelope["payload"]))
        check("dcmp/2" if payload["protocol"] == "DCMP-2" else "ebmp/2", payload)
        for extension in payload["extensions"]:
            if extension["id"].startswith("ecl.ext."):
                check(f"extension/{extension['id'].split('.')[2]}/1", extension["value"])
