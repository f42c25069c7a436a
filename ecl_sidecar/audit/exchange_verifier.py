"""The verdict on one exchange of a chain, or on loose files. It runs in worker processes."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import orjson

from ecl_sidecar.audit.chain_verifier import (
    BODY_EDITED,
    BODY_MISSING,
    FILE_DIFFERS,
    SUMMARY_DISAGREES,
    VERDICT_OF,
    Trust,
)
from ecl_sidecar.audit.export_format import BUNDLES, OTHER_RECORDS, RECORDS, files_of
from ecl_sidecar.claim.register import server_uri
from ecl_sidecar.ecl.bundle import verify_bundle
from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.findings import SCHEMA_INVALID, Finding, Invalid
from ecl_sidecar.ecl.messages import binding_of
from ecl_sidecar.ecl.record import check_record
from ecl_sidecar.ecl.report import NEVER_ESTABLISHED, Report
from ecl_sidecar.ecl.strict_json import MAX_BYTES
from ecl_sidecar.ecl.verification import verify_exchange
from ecl_sidecar.errors import Problem
from ecl_sidecar.evidence.chain import Summary
from ecl_sidecar.evidence.entries import OWN_RECORD_VERSION, RECORD_VERSION, Damaged, Trail

BODY_DIGEST = "chain-body-digest"


class _Outline(msgspec.Struct):
    schema_version: Any = None
    envelopes: msgspec.Raw = msgspec.Raw()


class Chained(NamedTuple):
    """Without a body, the export's files are all there is to judge."""

    summary: Summary
    body: bytes | None
    export: Path | None

    def judge(self, trust: Trust | None) -> Report:
        assert trust
        try:
            if self.body is None:
                record, bundle = self._files()
            else:
                record, bundle, members = self._derived(self.body)
            report = _together(record, bundle, trust)
            if report.verdict == "invalid":
                return report
            if self.body is None:
                members = orjson.loads(record)
                report = _unbound(report)
            elif self.export and members is None:
                detail = "Its record or bundle is not the one that the chain's body gives."
                raise Invalid(FILE_DIFFERS, detail)
            if member := _disagreement(self.summary, members or {}):
                detail = f"The summary's `{member}` is not that of the signed evidence."
                raise Invalid(SUMMARY_DISAGREES, detail)
        except Invalid as invalid:
            return failed(invalid.finding)
        return report

    def _derived(self, body: bytes) -> tuple[bytes, bytes, Json | None]:
        """Files that differ are judged first, since a registered finding says more than ours."""
        try:
            members, record, bundle = files_of(Trail.of(self.summary.id, body))
        except (Damaged, KeyError, TypeError, AttributeError, ValueError) as damage:
            raise Invalid(BODY_EDITED, f"The body is not this exchange's: {damage}.") from None
        if self.export and (held := self._files()) != (record, bundle):
            return *held, None
        return record, bundle, members

    def _files(self) -> tuple[bytes, bytes]:
        name, folder = f"{self.summary.id}.json", self.export
        try:
            try:
                record = read_input(f"{folder}/{RECORDS}/{name}")
            except FileNotFoundError:
                record = read_input(f"{folder}/{OTHER_RECORDS}/{name}")
            return record, read_input(f"{folder}/{BUNDLES}/{name}")
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            raise Invalid(BODY_MISSING, "Its record or bundle is not in the export.") from None


class Loose(NamedTuple):
    """A record or a bundle. With `bundle`, a record and the bundle that goes with it."""

    path: Path
    bundle: Path | None

    def judge(self, trust: Trust | None) -> Report:
        try:
            data = read_input(self.path)
            if self.bundle:
                return _together(data, read_input(self.bundle), self._needed(trust))
        except Invalid as invalid:
            return failed(invalid.finding)
        try:
            outline = msgspec.json.decode(data, type=_Outline)
        except (ValueError, RecursionError):
            return check_record(data)  # the strict reader names the cause
        if outline.schema_version == "ecl_evidence_bundle_v1" or (
            outline.envelopes and outline.schema_version != RECORD_VERSION
        ):
            policy, earlier, at, accept = self._needed(trust)
            return verify_bundle(data, policy, earlier, at=at, accept_retired_keys=accept)
        if outline.schema_version == OWN_RECORD_VERSION:
            raise Problem(
                f"{self.path} can be checked only with its bundle.",
                f"Also name its file in {BUNDLES}/, or name the export's folder.",
            )
        report = check_record(data)
        if outline.schema_version != RECORD_VERSION and report.primary:
            detail = "The file is neither an exchange record nor an evidence bundle."
            return failed(Finding(SCHEMA_INVALID, detail)) if _is_shape(report) else report
        return report

    def _needed(self, trust: Trust | None) -> Trust:
        if trust is None:
            raise Problem(
                f"The signatures in {self.bundle or self.path} need a trust policy.",
                "Name one with --trust-policy FILE.",
            )
        return trust


def failed(finding: Finding) -> Report:
    return Report(VERDICT_OF.get(finding.id, "invalid"), finding, unchecked=NEVER_ESTABLISHED)


def read_input(path: Path | str) -> bytes:
    """Stops once past the limit, which the strict reader then reports (TP1-007)."""
    data = bytearray()
    with open(path, "rb", buffering=0) as file:
        while len(data) <= MAX_BYTES and (part := file.read(1 << 16)):
            data += part
    return bytes(data)


def _is_shape(report: Report) -> bool:
    return report.primary is not None and report.primary.id == SCHEMA_INVALID


def _together(record: bytes, bundle: bytes, trust: Trust) -> Report:
    policy, earlier, at, accept = trust
    return verify_exchange(record, bundle, policy, earlier, at=at, accept_retired_keys=accept)


def _unbound(report: Report) -> Report:
    note = "The export does not hold its body, so only its id and summary tie it to the chain."
    return replace(report, unchecked=(*report.unchecked, BODY_DIGEST), notes=(*report.notes, note))


def _disagreement(summary: Summary, record: Json) -> str | None:
    """`record` has been found to agree with its bundle."""
    terminal = record["terminal"]
    _, binding = binding_of(terminal) or ("", {})
    mapped = "mapping_id" in binding
    agrees = {
        "id": f":{summary.id}:" in terminal["object_id"],
        "outcome": summary.outcome == terminal["event"]["state"],
        "at": summary.at == record["received_at"],
        "server": binding.get("server_id", record["server"]["id"])
        == server_uri(summary.server or ""),
        "method": not mapped or summary.method == binding["method"],
        "tool": not mapped
        or summary.method != "tools/call"
        or summary.tool == binding["tool"][:128],
    }
    return next((name for name, holds in agrees.items() if not holds), None)
