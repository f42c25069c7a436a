"""The entries of one exchange, and the record and bundle that they add up to.

An entry is one line of JSON. It holds members of the exchange record, signed objects under the
role that each plays, and a note for the log. Nothing is held twice.
"""

from typing import Any, Generic, Literal, TypeVar

import msgspec
from msgspec import UNSET, Struct, UnsetType

from ecl_sidecar.ecl.canonical import Json, canonical, verbatim
from ecl_sidecar.ecl.envelope import restore_signed
from ecl_sidecar.ecl.findings import Invalid
from ecl_sidecar.ecl.models import decode_text
from ecl_sidecar.ecl.models.common import Digest, Payload
from ecl_sidecar.ecl.models.extensions import Discharge
from ecl_sidecar.ecl.models.record import MAX_BASE64, OWN_VERSION, Mapping, Recovery, Server
from ecl_sidecar.ecl.signing import Signed, envelope_of
from ecl_sidecar.evidence.state import Changes, UnknownOutcome, set_unknown_outcome
from ecl_sidecar.evidence.summary import Summary

FORMAT = 1
OPENING = "open"
RECORD_VERSION = "ecl_mcp_gateway_exchange_v1"

_CONTENT = ("call", "tool_definition", "server_response", "returned")

Role = Literal[
    "decision_request",
    "unasked",  # the request of a call that was refused before any decision
    "decision_response",
    "consumed",
    "prepared",
    "proof",
    "observation",
    "released",
    "read_back",
    "terminal",
    "earlier",  # belongs to an earlier attempt
]
Roles = list[tuple[Role, Signed[Payload]]]
_OPENING_ROLES: tuple[Role, ...] = ("decision_request", "unasked")
_RECORD_ROLES: tuple[Role, ...] = ("decision_request", "prepared", "released", "terminal")

Members = TypeVar("Members")


class Damaged(Exception):
    """A journal from which nothing may be settled (MG1-016)."""


class Forwarded(Struct, omit_defaults=True):
    forwarded_at: str
    forward_completed_at: str | None = None


class NoDecision(Struct, omit_defaults=True):
    status: Literal["unavailable", "invalid"]
    error: str | None = None


class RecordMembers(Struct, omit_defaults=True):
    """The members of the exchange record that one entry sets, other than signed objects.

    Those of type `Any` are MCP content as MG1-012 holds it. Where a member can be UNSET, None
    removes what an earlier entry set.
    """

    mcp_revision: str | None = None
    received_at: str | None = None
    call: Any = None
    server: Server | None = None
    mapping: Mapping | UnsetType | None = UNSET
    tool_definition: Any = UNSET
    decision: NoDecision | None = None
    release_guard_milliseconds: int | None = None
    prior_uses: int | None = None
    obligation_discharge: Discharge | None = None
    recovery: Recovery | None = None
    forwarded: Forwarded | None = None
    server_response: Any = None
    returned: Any = None
    returned_at: str | None = None


class Note(Struct, omit_defaults=True):
    """What an entry says beside the record: the parts of the summary, and private data."""

    at: str | None = None
    method: str | None = None
    server: str | None = None
    connection: str | None = None
    related: str | None = None
    tool: str | None = None
    fingerprint: str | None = None
    outcome: str | None = None
    why: str | None = None
    code: int | None = None
    ms: int | None = None
    read_back: str | None = None
    unpublishable: bool | None = None
    unknown_outcome: bool | None = msgspec.field(default=None, name="uncertain")
    sets: Changes | None = None
    digest_salt: str | None = None
    quarantined: str | None = None
    recovered: bool | None = None
    writes: list[str] | None = None

    def updated(self, later: "Note") -> "Note":
        return msgspec.convert(msgspec.to_builtins(self) | msgspec.to_builtins(later), Note)

    def summary(self, exchange_id: str) -> Summary:
        """Of an exchange that has ended. Raises ValueError if the note is incomplete."""
        at, outcome, why = self.at, self.outcome, self.why
        if at is None or outcome is None or why is None or None in (self.server, self.method):
            raise ValueError("the note is incomplete")
        sets = self.sets or {}
        if self.unknown_outcome:
            if self.fingerprint is None:
                raise ValueError("the note has no fingerprint")
            unknown = UnknownOutcome(exchange_id, at, self.server, self.method, self.tool)
            sets = sets | set_unknown_outcome(self.fingerprint, unknown)
        return Summary(
            id=exchange_id,
            kind="call",
            at=at,
            server=self.server,
            method=self.method,
            outcome=outcome,
            why=why,
            tool=self.tool,
            code=self.code,
            ms=self.ms,
            connection=self.connection,
            related=self.related,
            read_back=self.read_back,
            recovered=bool(self.recovered),
            sets=sets,
        )


class _SignedObject(Struct):
    role: Role
    payload: msgspec.Raw
    signatures: list[Any]


class _Versioned(Struct):
    format: int


class _Entry(_Versioned, Generic[Members]):
    exchange: str
    kind: str
    note: Note
    record: Members
    signed: list[_SignedObject]
    number: int
    """Last, so that the remains of a torn line still say which line it was."""


_encode = msgspec.json.Encoder(enc_hook=lambda held: msgspec.Raw(verbatim(held))).encode
# The record's members are read in their stored order, which an export must repeat byte for byte.
_decode = msgspec.json.Decoder(_Entry[Json]).decode


def entry_line(
    exchange_id: str, number: int, kind: str, record: RecordMembers, signed: Roles, note: Note
) -> bytes:
    objects = [_SignedObject(role, msgspec.Raw(one.data), one.signatures) for role, one in signed]
    kind = kind if number else OPENING
    return _encode(_Entry(FORMAT, exchange_id, kind, note, record, objects, number)) + b"\n"


def whole_lines(data: bytes) -> list[bytes]:
    """The lines of a journal file, less its blank space and a last line that was torn.

    One flush writes one line, so a crash can leave holes only in the line after the last whole one.
    """
    *lines, _ = data.partition(b"\0")[0].split(b"\n")
    rest = data[sum(map(len, lines)) + len(lines) :].rstrip(b"\0")
    if b"\n" in rest:
        ending, expected = rest.rpartition(b"\0")[2], b'"number":%d}\n' % len(lines)
        if rest.count(b"\n") > 1 or not (ending.endswith(expected) or expected.endswith(ending)):
            raise Damaged("it has a hole before its last entry")
    return [line + b"\n" for line in lines]


class History:
    """One exchange, read back from its entries. Raises `Damaged`."""

    def __init__(self, exchange_id: str, lines: list[bytes]) -> None:
        self.id = exchange_id
        self.kinds: list[str] = []
        self.note = Note()
        self._members: Json = {}
        self._signed: list[tuple[Role, Json, list[Json]]] = []
        """Each object as stored. An export copies it unparsed, for the verifier to check."""
        for line in lines:
            self.add(line)

    @classmethod
    def of(cls, exchange_id: str, body: bytes) -> "History":
        """From the lines as the archive holds them."""
        return cls(exchange_id, whole_lines(body))

    def add(self, line: bytes) -> None:
        number = len(self.kinds)
        try:
            if msgspec.json.decode(line, type=_Versioned).format != FORMAT:
                raise Damaged("it is in the format of a later release")
            entry = _decode(line)
            if number == 0 and entry.kind != OPENING:
                raise Damaged("it does not start with the entry that opens an exchange")
            if entry.exchange != self.id or (number and entry.kind == OPENING):
                raise Damaged("it holds entries of another exchange")
            if entry.number != number:
                raise Damaged(f"entry {number} is missing")
            for each in entry.signed:
                if each.role in _OPENING_ROLES:  # a record shows only the last attempt
                    self._signed = [("earlier", *stored[1:]) for stored in self._signed]
                payload = msgspec.json.decode(each.payload, type=Json)
                self._signed.append((each.role, payload, each.signatures))
        except (ValueError, TypeError, RecursionError):
            raise Damaged(f"entry {number} cannot be read") from None
        self._members |= entry.record
        self.note = self.note.updated(entry.note)
        self.kinds.append(entry.kind)

    def members(self) -> RecordMembers:
        return msgspec.convert(self._members, RecordMembers, dec_hook=decode_text)

    def signed(self, *roles: Role) -> Signed[Payload] | None:
        """The last object in any of these roles."""
        last = next((each for each in reversed(self._signed) if each[0] in roles), None)
        try:
            return restore_signed(*last[1:]) if last else None
        except Invalid:
            raise Damaged("a signed object in it is malformed") from None

    def record(self) -> Json:
        """The exchange record, as the document that is exported and verified (MG1-012)."""
        record = {name: value for name, value in self._members.items() if value is not None}
        latest = {role: payload for role, payload, _ in self._signed}
        record |= {role: latest[role] for role in _RECORD_ROLES if role in latest}
        if "decision_response" in latest:
            record["decision"] = {"status": "answered", "response": latest["decision_response"]}
        if "forwarded" in record:
            record["forwarded"] = {"request": record["call"]} | record["forwarded"]
        if "returned_at" in record and "returned" not in record:
            record["returned"] = record["server_response"]
        version = RECORD_VERSION if self._publishable(record) else OWN_VERSION
        return {"schema_version": version} | record

    def _publishable(self, record: Json) -> bool:
        def too_large(held: Any) -> bool:
            return len(held) == 1 and len(held.get("rfc8785", "")) > MAX_BASE64

        return (
            not self.note.unpublishable
            and ("returned" in record or "recovery" in record)
            and not any(too_large(record[name]) for name in _CONTENT if name in record)
        )

    def bundle(self) -> Json:
        parts: Json = {"schema_version": "ecl_evidence_bundle_v1"}
        for role, payload, signatures in self._signed:
            part = "observations" if role == "observation" else "envelopes"
            data = canonical(payload)
            envelope = envelope_of(payload["protocol"], data, Digest.of(data), signatures)
            parts.setdefault(part, []).append(envelope)
        return parts
