"""The layout of an export, and the lines of its `chain.jsonl`."""

from collections.abc import Iterator
from typing import Annotated, BinaryIO, Literal

import msgspec
import orjson

from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.errors import Problem
from ecl_sidecar.evidence.chain import Entry
from ecl_sidecar.evidence.entries import RECORD_VERSION, History
from ecl_sidecar.evidence.queries import Filter
from ecl_sidecar.evidence.state import starts_quarantine
from ecl_sidecar.evidence.summary import Summary

CHAIN, REPORT = "chain.jsonl", "report.html"
POLICY, EARLIER = "trust-policy.json", "earlier-policies"
RECORDS, OTHER_RECORDS, BUNDLES = FOLDERS = "records", "other-records", "bundles"
_MAX_LINE_BYTES = 1 << 30
"""More than the largest `message_bytes` can make one line of the chain."""


class Header(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The first line of the chain. `head` is verified later, so any JSON is read here."""

    format: Literal[1]
    trust_policy: Json
    head: Json | None
    pruned_before: str
    filter: dict[Literal["server", "tool", "outcome", "since", "until"], str]

    def includes(self, summary: Summary) -> bool:
        return not self.filter or Filter(**self.filter).matches(summary)  # type: ignore[arg-type]


_Digest = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{64}\Z")]


class _ChainLine(msgspec.Struct, forbid_unknown_fields=True):
    position: int
    summary: str
    body_digest: _Digest
    link: _Digest
    body: str | None


_read_line = msgspec.json.Decoder(_ChainLine).decode


def is_withheld(summary: Summary) -> bool:
    """Whether the body holds a quarantined result, which an export must leave out."""
    return summary.kind == "call" and starts_quarantine(summary.sets, summary.id)


def files_of(history: History) -> tuple[str, bytes, bytes]:
    """The folder of an exchange's record, and the text of the record and of the bundle."""
    record = history.record()
    folder = RECORDS if record["schema_version"] == RECORD_VERSION else OTHER_RECORDS
    return folder, orjson.dumps(record), orjson.dumps(history.bundle())


def line_of(entry: Entry) -> bytes:
    body = None if entry.body is None else entry.body.decode()
    line = _ChainLine(
        entry.position, entry.summary, entry.body_digest.hex(), entry.link.hex(), body
    )
    return msgspec.json.encode(line) + b"\n"


def read_header(chain: BinaryIO) -> Header:
    try:
        return msgspec.json.decode(chain.readline(1 << 16), type=Header)
    except (ValueError, RecursionError) as error:
        raise Problem(
            f"The first line of {CHAIN} is damaged or from a later release: {error}.",
            "Export again to a new folder, or upgrade ecl-sidecar.",
        ) from None


def read_entries(chain: BinaryIO) -> Iterator[Entry | None]:
    """After the header. None stands for a line that cannot be read."""
    while text := chain.readline(_MAX_LINE_BYTES):
        try:
            line = _read_line(text)
            digests = bytes.fromhex(line.body_digest), bytes.fromhex(line.link)
        except (ValueError, RecursionError):
            yield None
        else:
            body = None if line.body is None else line.body.encode()
            yield Entry(line.position, line.summary, *digests, body)
