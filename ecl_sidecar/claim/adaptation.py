"""What reviewed definitions declare about numbers that cross the gateway as strings."""

from functools import lru_cache
from typing import Any

from ecl_sidecar.claim.lock import LockedServer, Mapped
from ecl_sidecar.ecl.canonical import Json, canonical, parse, read_number, verbatim
from ecl_sidecar.wire import json_edit, numbers
from ecl_sidecar.wire.numbers import Positions


@lru_cache(maxsize=8192)
def _positions(definition: str) -> Positions | None:
    if numbers.KEYWORD not in definition:
        return None
    return numbers.positions_of(parse(definition.encode()))


def positions(mapped: Mapped) -> Positions | None:
    """None if the tool is not adapted."""
    return _positions(mapped.definition)


def adapted_tools(server: LockedServer) -> list[str]:
    """If there are any, the server runs behind the adapter."""
    return [name for name, mapped in server.tools.items() if positions(mapped) is not None]


def without_declaration(definition: str) -> str:
    """The server's own definition, in RFC 8785 form."""
    return canonical(numbers.without_declaration(parse(definition.encode()))).decode()


def decoded(params: Json, declared: Positions | None) -> Json:
    """The params of a call as its server gets them."""

    def decode(value: Any, at: Positions) -> Any:
        return numbers.decode(value, at, read_number)

    result: Json = numbers.in_params(params, declared, decode)
    return result


def encoded(params: Json, declared: Positions | None) -> Json:
    """For a call of the gateway's own, which no `connect` has converted."""
    plain = json_edit.loads(verbatim(params).decode())
    result: Json = parse(
        json_edit.dumps(numbers.in_params(plain, declared, numbers.encode)).encode()
    )
    return result
