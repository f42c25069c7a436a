"""The chain's heads that were kept elsewhere, as a collector stores them."""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from ecl_sidecar.audit.chain_verifier import KeptHeads, SignedHead
from ecl_sidecar.ecl.models import decode_text
from ecl_sidecar.ecl.trust import Trust
from ecl_sidecar.errors import Problem
from ecl_sidecar.telemetry.records import HEAD

_FIX = f"Give OTLP JSON lines, or one value of `{HEAD}` on each line."


class _Value(msgspec.Struct, rename="camel"):
    string_value: str = ""


class _Attribute(msgspec.Struct):
    key: str = ""
    value: _Value = msgspec.field(default_factory=_Value)


class _Logs(msgspec.Struct, rename="camel"):
    """Any level of an OTLP `LogsData`."""

    resource_logs: list["_Logs"] = []
    scope_logs: list["_Logs"] = []
    log_records: list["_Logs"] = []
    attributes: list[_Attribute] = []

    def heads(self) -> Iterator[str]:
        yield from (each.value.string_value for each in self.attributes if each.key == HEAD)
        for inner in (*self.resource_logs, *self.scope_logs, *self.log_records):
            yield from inner.heads()


def read_heads(path: Path, trust: Trust) -> KeptHeads:
    """Those of the gateway that `trust` is for. The file may hold a whole fleet's logs."""
    gateway, found = trust.policy.reference.id.removesuffix("trust-policy"), KeptHeads()
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, 1):
            if "signature" not in line or gateway not in line:
                continue
            try:
                logs = msgspec.json.decode(line, type=_Logs)
                for text in logs.heads() if logs.resource_logs else [line]:
                    signed = msgspec.json.decode(text, type=SignedHead, dec_hook=decode_text)
                    if signed.signature.key_id.startswith(gateway):
                        found[signed.head.length, signed.head.link] = signed
            except (ValueError, RecursionError):
                cause = f"Line {number} of {path} seems to hold a head, but cannot be read."
                raise Problem(cause, f"If a crash tore it, remove it. {_FIX}") from None
    if not found:
        raise Problem(f"{path} holds no head of the gateway {gateway.rstrip(':')}.", _FIX)
    return found
