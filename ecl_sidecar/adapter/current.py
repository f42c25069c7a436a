"""The adapter for a server of 2026-07-28. It changes nothing, and is there to be wrapped."""

import msgspec

from ecl_sidecar.adapter.interface import Output, Prepared, ToGateway
from ecl_sidecar.wire import rpc
from ecl_sidecar.wire.rpc import Lost, Oversize


class _Heading(msgspec.Struct):
    id: object = None
    method: object = None


class CurrentAdapter:
    """An `Adapter` that only tells which request a message answers."""

    def from_gateway(self, line: bytes) -> Prepared:
        return Prepared([line])

    def from_server(self, item: bytes | Oversize | Lost) -> Output:
        if not isinstance(item, bytes):
            return Output(to_gateway=[ToGateway(item)])
        try:
            found = msgspec.structs.asdict(msgspec.json.decode(item, type=_Heading))
        except (ValueError, RecursionError):
            found = rpc.outline(item)
        answers = None if found.get("method") else rpc.id_of(found)
        return Output(to_gateway=[ToGateway(item, answers, item)])

    def is_transparent(self) -> bool:
        return True

    def cancel(self, identifier: object, reason: str) -> Output:
        return Output()
