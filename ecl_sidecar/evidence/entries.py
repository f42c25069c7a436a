"""The entries of one exchange, and the record and bundle that they add up to.

An entry is one line of JSON. It holds members of the exchange record, signed objects under the
role that each plays, and a note for the log. Nothing is held twice.
"""

from typing import Any

import orjson

from ecl_sidecar.ecl.canonical import Json, canonical, digest, verbatim
from ecl_sidecar.ecl.signing import Signed

FORMAT = 1
OPENING = "open"
RECORD_VERSION = "ecl_mcp_gateway_exchange_v1"
OWN_RECORD_VERSION = "ecl_sidecar_exchange_v1"
"""The same members, for an exchange that the published format cannot hold."""

_MAX_ENCODED = 1_398_104
_CONTENT = ("call", "tool_definition", "server_response", "returned")
_OPENING_ROLES = ("decision_request", "unasked")
_RECORD_ROLES = ("decision_request", "prepared", "released", "terminal")

Roles = list[tuple[str, Signed]]


class Damaged(Exception):
    """A journal from which nothing may be settled (MG1-016)."""


def entry(exchange: str, number: int, kind: str, record: Json, signed: Roles, note: Json) -> bytes:
    """The number comes last, so that the remains of a torn line still say which line it was."""
    objects = [
        {"role": role, "payload": orjson.Fragment(each.data), "signatures": each.signatures}
        for role, each in signed
    ]
    line = {
        "format": FORMAT,
        "exchange": exchange,
        "kind": kind if number else OPENING,
        "note": note,
        "record": record,
        "signed": objects,
        "number": number,
    }
    return verbatim(line) + b"\n"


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


class Trail:
    def __init__(self, exchange: str, lines: list[bytes]) -> None:
        self.id = exchange
        self.kinds: list[str] = []
        self.note: Json = {}
        self._members: Json = {}
        self._signed: Roles = []
        for line in lines:
            self.add(line)

    @classmethod
    def of(cls, exchange: str, body: bytes) -> "Trail":
        """From the lines as the archive holds them."""
        return cls(exchange, whole_lines(body))

    def add(self, line: bytes) -> None:
        number = len(self.kinds)
        try:
            read = orjson.loads(line)
            if read["format"] != FORMAT:
                raise Damaged("it is in the format of a later release")
            if number == 0 and read["kind"] != OPENING:
                raise Damaged("it does not start with the entry that opens an exchange")
            if read["exchange"] != self.id or (number and read["kind"] == OPENING):
                raise Damaged("it holds entries of another exchange")
            if read["number"] != number:
                raise Damaged(f"entry {number} is missing")
            for each in read["signed"]:
                if each["role"] in _OPENING_ROLES:  # a record shows only the last attempt
                    self._signed = [("earlier", signed) for _, signed in self._signed]
                self._signed.append((each["role"], _signed(each)))
            self._members |= read["record"]
            self.note |= read["note"]
            self.kinds.append(read["kind"])
        except (ValueError, KeyError, TypeError):
            raise Damaged(f"entry {number} cannot be read") from None

    def signed(self, *roles: str) -> Signed | None:
        """The last object in any of these roles."""
        return next((each for role, each in reversed(self._signed) if role in roles), None)

    def record(self) -> Json:
        record = {name: value for name, value in self._members.items() if value is not None}
        for role in _RECORD_ROLES:
            if each := self.signed(role):
                record[role] = each.payload
        if response := self.signed("decision_response"):
            record["decision"] = {"status": "answered", "response": response.payload}
        if "forwarded" in record:
            record["forwarded"] = {"request": record["call"]} | record["forwarded"]
        if "returned_at" in record and "returned" not in record:
            record["returned"] = record["server_response"]
        version = RECORD_VERSION if self._publishable(record) else OWN_RECORD_VERSION
        return {"schema_version": version} | record

    def _publishable(self, record: Json) -> bool:
        def too_large(held: Any) -> bool:
            return len(held) == 1 and len(held.get("rfc8785", "")) > _MAX_ENCODED

        return (
            not self.note.get("unpublishable")
            and ("returned" in record or "recovery" in record)
            and not any(too_large(record[name]) for name in _CONTENT if name in record)
        )

    def bundle(self) -> Json:
        parts: Json = {"schema_version": "ecl_evidence_bundle_v1"}
        for role, each in self._signed:
            part = "observations" if role == "observation" else "envelopes"
            parts.setdefault(part, []).append(each.envelope())
        return parts


def _signed(held: Json) -> Signed:
    if not isinstance(held["payload"], dict):
        raise TypeError
    data = canonical(held["payload"])
    return Signed(held["payload"], data, digest(data), held["signatures"])
