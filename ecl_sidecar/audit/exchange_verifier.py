"""The verdict on one exchange of a chain, or on loose files. It runs in worker processes."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from ecl_sidecar.audit import chain_verifier
from ecl_sidecar.audit.export_format import BUNDLES, OTHER_RECORDS, RECORDS, files_of
from ecl_sidecar.claim.register import server_uri
from ecl_sidecar.ecl.bundle import verify_bundle, verify_envelope
from ecl_sidecar.ecl.extensions import MCP_BINDING, METHOD_BINDING
from ecl_sidecar.ecl.findings import SCHEMA_INVALID, Finding, Invalid
from ecl_sidecar.ecl.models import decode_text
from ecl_sidecar.ecl.models.ebmp import Event, Execution
from ecl_sidecar.ecl.models.record import OWN_VERSION, Server
from ecl_sidecar.ecl.record import check_record
from ecl_sidecar.ecl.report import NEVER_ESTABLISHED, VerificationReport
from ecl_sidecar.ecl.strict_json import MAX_BYTES
from ecl_sidecar.ecl.trust import Trust
from ecl_sidecar.ecl.verification import check_message, verify_exchange
from ecl_sidecar.errors import Problem
from ecl_sidecar.evidence.entries import RECORD_VERSION, Damaged, History
from ecl_sidecar.evidence.summary import Summary

BODY_DIGEST = "chain-body-digest"


class _Outline(msgspec.Struct):
    schema_version: Any = None
    protocol: Any = None
    envelope_version: Any = None
    envelopes: msgspec.Raw = msgspec.Raw()


class _Summarized(msgspec.Struct):
    """The members of a record that its summary in the chain repeats."""

    received_at: str
    server: Server
    terminal: Event[Execution]


class ChainedExchange(NamedTuple):
    """An exchange in a chain. If its body is absent, the export's files are verified instead."""

    summary: Summary
    body: bytes | None
    export: Path | None

    def verify(self, trust: Trust | None) -> VerificationReport:
        assert trust
        try:
            derived = None if self.body is None else self._derive(self.body)
            # Files that differ are verified first, since a registered finding says more than ours.
            record, bundle = files = derived if derived and not self.export else self._files()
            report = verify_exchange(record, bundle, trust)
            if report.verdict == "invalid":
                return report
            if derived and derived != files:
                detail = "Its record or bundle is not the one that the chain's body gives."
                raise Invalid(chain_verifier.FILE_DIFFERS, detail)
            if member := _disagreement(self.summary, record):
                detail = f"The summary's `{member}` is not that of the signed evidence."
                raise Invalid(chain_verifier.SUMMARY_DISAGREES, detail)
        except Invalid as invalid:
            return failed(invalid.finding)
        return report if derived else _without_body(report)

    def _derive(self, body: bytes) -> tuple[bytes, bytes]:
        try:
            return files_of(History.of(self.summary.id, body))[1:]
        except (Damaged, KeyError, TypeError, AttributeError, ValueError) as damage:
            detail = f"The body is not this exchange's: {damage}."
            raise Invalid(chain_verifier.BODY_EDITED, detail) from None

    def _files(self) -> tuple[bytes, bytes]:
        name, folder = f"{self.summary.id}.json", self.export
        try:
            try:
                record = read_input(f"{folder}/{RECORDS}/{name}")
            except FileNotFoundError:
                record = read_input(f"{folder}/{OTHER_RECORDS}/{name}")
            return record, read_input(f"{folder}/{BUNDLES}/{name}")
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            raise Invalid(
                chain_verifier.BODY_MISSING, "Its record or bundle is not in the export."
            ) from None


class LooseFile(NamedTuple):
    """A record, bundle, envelope or message in no chain. With `bundle`, a record and its bundle."""

    path: Path
    bundle: Path | None

    def verify(self, trust: Trust | None) -> VerificationReport:
        try:
            data = read_input(self.path)
            if self.bundle:
                return verify_exchange(data, read_input(self.bundle), self._require(trust))
        except Invalid as invalid:
            return failed(invalid.finding)
        try:
            outline = msgspec.json.decode(data, type=_Outline)
        except (ValueError, RecursionError):
            return check_record(data)  # the strict reader names the cause
        if outline.schema_version == "ecl_evidence_bundle_v1" or (
            outline.envelopes and outline.schema_version != RECORD_VERSION
        ):
            return verify_bundle(data, self._require(trust))
        if outline.envelope_version:
            return verify_envelope(data, self._require(trust))
        if outline.protocol:
            return check_message(data)
        if outline.schema_version == OWN_VERSION:
            raise Problem(
                f"{self.path} can be checked only with its bundle.",
                f"Also name its file in {BUNDLES}/, or name the export's folder.",
            )
        report = check_record(data)
        malformed = report.primary and report.primary.id == SCHEMA_INVALID
        if malformed and outline.schema_version != RECORD_VERSION:
            detail = (
                "The file is neither an exchange record nor a bundle, an envelope or a message."
            )
            return failed(Finding(SCHEMA_INVALID, detail))
        return report

    def _require(self, trust: Trust | None) -> Trust:
        if trust is None:
            raise Problem(
                f"The signatures in {self.bundle or self.path} need a trust policy.",
                "Name one with --trust-policy FILE.",
            )
        return trust


def failed(finding: Finding) -> VerificationReport:
    return VerificationReport(
        chain_verifier.VERDICT_OF.get(finding.id, "invalid"), finding, unchecked=NEVER_ESTABLISHED
    )


def read_input(path: Path | str) -> bytes:
    """Stops once past the limit, which the strict reader then reports (TP1-007)."""
    data = bytearray()
    with open(path, "rb", buffering=0) as file:
        while len(data) <= MAX_BYTES and (part := file.read(1 << 16)):
            data += part
    return bytes(data)


def _without_body(report: VerificationReport) -> VerificationReport:
    note = "The export does not hold its body, so only its id and summary tie it to the chain."
    return replace(report, unchecked=(*report.unchecked, BODY_DIGEST), notes=(*report.notes, note))


def _disagreement(summary: Summary, text: bytes) -> str | None:
    """The first member of a summary that differs from a verified record."""
    record = msgspec.json.decode(text, type=_Summarized, dec_hook=decode_text)
    terminal = record.terminal
    binding = MCP_BINDING.members(terminal) or METHOD_BINDING.members(terminal)
    mapped = "mapping_id" in binding
    agrees = {
        "id": f":{summary.id}:" in terminal.object_id,
        "outcome": summary.outcome == terminal.event.state,
        "at": summary.at == record.received_at,
        "server": binding.get("server_id", record.server.id) == server_uri(summary.server or ""),
        "method": not mapped or summary.method == binding["method"],
        "tool": not mapped
        or summary.method != "tools/call"
        or summary.tool == binding["tool"][:128],
    }
    return next((name for name, holds in agrees.items() if not holds), None)
