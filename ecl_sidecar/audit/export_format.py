"""The layout of an export, and the lines of its `chain.jsonl`."""

from collections.abc import Iterator
from typing import Annotated, BinaryIO, Literal

import msgspec
import orjson

from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.errors import Problem
from ecl_sidecar.evidence.chain import Entry, Summary
from ecl_sidecar.evidence.entries import RECORD_VERSION, Trail
from ecl_sidecar.evidence.queries import Filter
from ecl_sidecar.evidence.summary import QUARANTINED

CHAIN, POLICY, EARLIER, REPORT = (
    "chain.jsonl",
    "trust-policy.json",
    "earlier-policies",
    "report.html",
)
RECORDS, OTHER_RECORDS, BUNDLES = FOLDERS = "records", "other-records", "bundles"
MOST_BYTES = 1 << 30
"""Of one line of the chain. It is above what the largest `message_bytes` gives."""


class Header(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    format: Literal[1]
    trust_policy: Json
    head: Json | None
    pruned_before: str
    filter: dict[Literal["server", "tool", "outcome", "since", "until"], str]

    def includes(self, summary: Summary) -> bool:
        return not self.filter or Filter(**self.filter).matches(summary)  # type: ignore[arg-type]


_Digest = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{64}\Z")]


class _Line(msgspec.Struct, forbid_unknown_fields=True):
    position: int
    summary: str
    body_digest: _Digest
    link: _Digest
    body: str | None


_read_line = msgspec.json.Decoder(_Line).decode


def is_withheld(summary: Summary) -> bool:
    """Such a body holds a quarantined result, which neither its record nor an export shows."""
    return summary.kind == "call" and QUARANTINED + summary.id in summary.sets


def files_of(trail: Trail) -> tuple[Json, bytes, bytes]:
    """An exchange's record, then the text of the record and of the bundle."""
    record = trail.record()
    return record, orjson.dumps(record), orjson.dumps(trail.bundle())


def folder_of(record: Json) -> str:
    return RECORDS if record["schema_version"] == RECORD_VERSION else OTHER_RECORDS


def line_of(entry: Entry) -> bytes:
    body = None if entry.body is None else entry.body.decode()
    line = _Line(entry.position, entry.summary, entry.body_digest.hex(), entry.link.hex(), body)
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
    while text := chain.readline(MOST_BYTES):
        try:
            line = _read_line(text)
            digests = bytes.fromhex(line.body_digest), bytes.fromhex(line.link)
        except (ValueError, RecursionError):
            yield None
        else:
            body = None if line.body is None else line.body.encode()
            yield Entry(line.position, line.summary, *digests, body)
