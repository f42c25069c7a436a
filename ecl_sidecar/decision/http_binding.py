"""What both ends of an exchange over HTTPS share (DCMP2-HTTP-1)."""

import base64
import contextlib

import anyio
from msgspec.structs import replace

from ecl_sidecar.clock import Clock
from ecl_sidecar.ecl.canonical import Json, OverLimit, Unreadable, parse
from ecl_sidecar.ecl.envelope import restore_signed
from ecl_sidecar.ecl.findings import LIMIT_EXCEEDED, SCHEMA_INVALID, Invalid
from ecl_sidecar.ecl.models import to_json
from ecl_sidecar.ecl.models.common import Payload
from ecl_sidecar.ecl.models.dcmp import DecisionRequest
from ecl_sidecar.ecl.signing import Signed
from ecl_sidecar.ecl.strict_json import parse_strict
from ecl_sidecar.ecl.timestamps import MILLISECOND, SECOND

ANSWER_BYTES = 262_144
SKEW_SECONDS = 2
_DEPTH, _NODES, _SIGNATURES = 32, 10_000, 16
_CONTINUED = ("action", "actor", "subject", "authority_request")


def read_envelope(data: bytes, max_bytes: int) -> Json:
    """Applies the limits of DHB1-003, each before the work that it bounds. Raises `Invalid`."""
    envelope = parse_strict(data, max_bytes, _NODES)
    try:
        parse(data, _DEPTH, _NODES)
    except Unreadable as error:
        raise Invalid(LIMIT_EXCEEDED, f"The body cannot be read: {error}.") from None
    if not isinstance(envelope, dict) or not isinstance(envelope.get("signatures"), list):
        raise Invalid(SCHEMA_INVALID, "The body is not one envelope.")
    if len(envelope["signatures"]) > _SIGNATURES:
        raise Invalid(LIMIT_EXCEEDED, f"The envelope has over {_SIGNATURES} signatures.")
    return envelope


def read_answer(data: bytes) -> Json:
    """A service's envelope, whose payload is held to the same limits. Raises `Invalid`."""
    envelope = read_envelope(data, ANSWER_BYTES)
    with contextlib.suppress(Unreadable, ValueError, TypeError):  # verification names these
        try:
            parse(base64.b64decode(envelope.get("payload", "")), _DEPTH, _NODES)
        except OverLimit as error:
            raise Invalid(LIMIT_EXCEEDED, f"The payload cannot be read: {error}.") from None
    return envelope


async def wait_out_skew(clock: Clock, stated: int) -> None:
    """The profile allows no skew (DCMP2-047), so the machine whose clock is behind waits."""
    if 0 < (ahead := stated - clock.wall()) <= SKEW_SECONDS * SECOND:
        await anyio.sleep((ahead + 2 * MILLISECOND) / SECOND)


def with_approval(
    request: DecisionRequest, asked: Signed[DecisionRequest], approval: Signed[Payload]
) -> DecisionRequest:
    """A continuation that shows a service the approval, and the rest of what was approved."""
    rest = {name: value for name, value in to_json(asked.payload).items() if name not in _CONTINUED}
    shown = {"event": approval.envelope(), "request": rest}
    return replace(request, constraints=request.constraints | {"approval": shown})


def approved_request(request: DecisionRequest, rest: Json) -> Signed[Payload]:
    """The request that was approved, if the continuation changed nothing of it (DCMP2-056)."""
    same = {name: value for name, value in to_json(request).items() if name in _CONTINUED}
    return restore_signed({k: v for k, v in rest.items() if k not in _CONTINUED} | same, [])
