"""What is exported of a signed object, and of the chain's head. This module has no I/O."""

import base64
from collections.abc import Collection, Iterator
from typing import NamedTuple

import orjson

from ecl_sidecar.ecl.canonical import Json, verbatim
from ecl_sidecar.ecl.extensions import OUTCOME_REASON
from ecl_sidecar.ecl.models.ebmp import NON_RELEASE_STATES
from ecl_sidecar.ecl.timestamps import instant
from ecl_sidecar.evidence.entries import History
from ecl_sidecar.evidence.queries import Stored
from ecl_sidecar.evidence.summary import read_summary
from ecl_sidecar.wire.rpc import member

PROFILE = "OTEL-EVIDENCE-EXPORT-1/1.0"
HEAD = "ecl_sidecar.chain.head"
"""The name of the head's event, of its one attribute, and of its scope outside the profile."""

INFO, WARN, ERROR = 9, 13, 17
SEVERITY_TEXT = {INFO: "INFO", WARN: "WARN", ERROR: "ERROR"}

_ONLY_IF_DECLARED = {"ecl.action.target", "ecl.actor.id", "ecl.subject.id"}
# For each sort of object: its attributes, less `ecl.`, and the path to the member that each copies.
# There is no export key, so no digest but the policy's is among them (OE1-004, OE1-010).
_SOURCES = {
    "any": {
        "protocol": "protocol",
        "workflow.id": "workflow.workflow_id",
        "workflow.root_trace_id": "workflow.root_trace_id",
        "workflow.attempt": "workflow.attempt",
        "workflow.sequence": "workflow.sequence",
    },
    "DCMP-2": {"object.id": "message_id", "object.type": "message_type", "issuer.id": "issuer.id"},
    "decision_request": {
        "action.id": "action.action_id",
        "action.class": "action.action_class",
        "action.operation": "action.operation",
        "action.target": "action.target.uri",
        "actor.id": "actor.id",
        "subject.id": "subject.id",
    },
    "decision_response": {
        "request.id": "request_id",
        "decision.id": "decision_id",
        "decision.outcome": "outcome",
        "decision.safe_state": "safe_state",
        "policy.id": "policy.id",
        "policy.version": "policy.version",
        "policy.digest": "policy.digest.value",
        "authorization.id": "authorization.authorization_id",
    },
    "challenge": {"request.id": "request_id"},
    "challenge_response": {"request.id": "request_id"},
    "EBMP-2": {
        "object.id": "object_id",
        "object.type": "event_type",
        "producer.id": "producer.id",
        "event.kind": "event.kind",
        "event.state": "event.state",
    },
    "request": {"request.id": "event.request.uri"},
    "decision": {"event.decision_id": "event.decision.uri"},
    "authority": {"authorization.id": "event.authorization_id"},
    "execution": {
        "action.id": "event.action_id",
        "action.operation": "event.operation",
        "action.target": "event.target.uri",
        "event.decision_id": "event.decision.uri",
    },
}


class LogRecord(NamedTuple):
    scope: str
    event_name: str
    time: int
    observed_time: int
    severity: int
    attributes: dict[str, str | int]


def signed_objects(stored: Stored) -> Iterator[Json]:
    """The messages and events in one entry of the chain. A pruned one has none left."""
    if (body := stored.body()) is None:
        return
    if read_summary(stored.summary).kind == "call":
        bundle = History.of(stored.id, body).bundle()
        envelopes = [*bundle.get("envelopes", ()), *bundle.get("observations", ())]
    else:
        envelopes = list(filter(None, [member(orjson.loads(body), "event")]))
    yield from (orjson.loads(base64.b64decode(each["payload"])) for each in envelopes)


def log_record(signed: Json, declared: Collection[str], now: int) -> LogRecord:
    """OE1-003. `declared` names the identifiers of people and records that may leave (OE1-005)."""
    if signed["protocol"] == "DCMP-2":
        name, sort = f"ecl.dcmp.{signed['message_type']}", signed["message_type"]
        time = instant(signed["issued_at"])
    else:
        name, sort = f"ecl.ebmp.{signed['event_type']}", signed["event"]["kind"]
        time = instant(signed["observed_at"])
    sources = _SOURCES["any"] | _SOURCES[signed["protocol"]] | _SOURCES.get(sort, {})
    found = {f"ecl.{key}": member(signed, *path.split(".")) for key, path in sources.items()}
    found["ecl.export.profile"] = PROFILE
    severity = INFO
    if name == "ecl.dcmp.decision_response":
        severity = INFO if signed["outcome"] == "admit" else WARN
        found["ecl.decision.reason_code"] = next((e["code"] for e in signed["reasons"]), None)
    elif name == "ecl.ebmp.execution_terminal":
        state = signed["event"]["state"]
        harmless = state in NON_RELEASE_STATES or state in ("rolled_back", "compensated")
        severity = INFO if state == "succeeded" else WARN if harmless else ERROR
        reasons = (
            each["value"] for each in signed["extensions"] if each["id"] == OUTCOME_REASON.id
        )
        found["ecl.event.reason_code"] = member(next(reasons, None), "code")
    elif name == "ecl.dcmp.control" and signed["operation"] in ("halt", "quarantine"):
        severity = ERROR
    attributes = {
        key: value
        for key, value in sorted(found.items())
        if value is not None and (key not in _ONLY_IF_DECLARED or key in declared)
    }
    return LogRecord(PROFILE, name, time, max(now, time), severity, attributes)


def head_record(head: Json, now: int) -> LogRecord:
    time = instant(head["head"]["at"])
    return LogRecord(HEAD, HEAD, time, max(now, time), INFO, {HEAD: verbatim(head).decode()})
