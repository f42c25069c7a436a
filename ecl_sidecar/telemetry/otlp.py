"""Log records in OTLP's two encodings. Only protobuf needs the extra `otel`."""

import gzip
import importlib
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import orjson

from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.errors import Problem
from ecl_sidecar.telemetry.records import SEVERITY_TEXT, LogRecord

HEADERS = {"content-type": "application/x-protobuf", "content-encoding": "gzip"}


def load_protobuf() -> None:
    try:
        importlib.import_module("opentelemetry.proto.collector.logs.v1.logs_service_pb2")
    except ImportError:
        raise Problem(
            "Sending to a collector needs OpenTelemetry's package, which is not installed.",
            "Install ecl-sidecar with the extra `otel`, and run `install` again if you use it.",
        ) from None


def _resource(gateway: str) -> dict[str, str | int]:
    return {"service.name": "ecl-sidecar", "service.instance.id": gateway}


def as_json_line(records: Sequence[LogRecord], gateway: str) -> bytes:
    """One `LogsData` (OE1-007)."""

    def pairs(attributes: dict[str, str | int]) -> list[Json]:
        return [
            {"key": key, "value": {"intValue" if type(value) is int else "stringValue": str(value)}}
            for key, value in attributes.items()
        ]

    def encoded(record: LogRecord) -> Json:
        return {
            "timeUnixNano": str(record.time),
            "observedTimeUnixNano": str(record.observed_time),
            "severityNumber": record.severity,
            "severityText": SEVERITY_TEXT[record.severity],
            "eventName": record.event_name,
            "attributes": pairs(record.attributes),
        }

    scopes = [
        {"scope": {"name": scope}, "logRecords": list(map(encoded, group))}
        for scope, group in groupby(records, lambda each: each.scope)
    ]
    logs = {"resource": {"attributes": pairs(_resource(gateway))}, "scopeLogs": scopes}
    return orjson.dumps({"resourceLogs": [logs]}, option=orjson.OPT_APPEND_NEWLINE)


def as_request(records: Sequence[LogRecord], gateway: str) -> bytes:
    """The body of an OTLP/HTTP request, to go with `HEADERS`."""
    from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

    def put(message: Any, attributes: dict[str, str | int]) -> None:
        for key, value in attributes.items():
            kind = "int_value" if type(value) is int else "string_value"
            setattr(message.attributes.add(key=key).value, kind, value)

    request = ExportLogsServiceRequest()
    logs = request.resource_logs.add()
    put(logs.resource, _resource(gateway))
    for scope, group in groupby(records, lambda each: each.scope):
        scoped = logs.scope_logs.add(scope={"name": scope})
        for record in group:
            added = scoped.log_records.add(
                time_unix_nano=record.time,
                observed_time_unix_nano=record.observed_time,
                severity_number=record.severity,
                severity_text=SEVERITY_TEXT[record.severity],
                event_name=record.event_name,
            )
            put(added, record.attributes)
    return gzip.compress(request.SerializeToString(), 1)


def rejected_in(answer: bytes) -> int:
    """How many records a collector's answer turns down for good. Raises ValueError."""
    from google.protobuf.message import DecodeError
    from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse

    try:
        return int(
            ExportLogsServiceResponse.FromString(answer).partial_success.rejected_log_records
        )
    except DecodeError:
        raise ValueError("it is not OTLP") from None
