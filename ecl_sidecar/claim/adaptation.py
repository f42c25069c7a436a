"""What reviewed definitions declare about numbers that cross the gateway as strings."""

from functools import lru_cache
from typing import Any

from ecl_sidecar.claim.lock import LockedServer, Mapped
from ecl_sidecar.claim.model import Server
from ecl_sidecar.ecl.canonical import Json, canonical, parse, read_number, verbatim
from ecl_sidecar.wire import json_edit, numbers
from ecl_sidecar.wire.numbers import Positions
from ecl_sidecar.wire.schema_types import has_open_object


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


def unchecked_tools(server: LockedServer) -> tuple[str, ...]:
    """Those that the adapter must declare although it cannot tell so from their schemas."""
    return tuple(n for n in adapted_tools(server) if server.tools[n].controls.check_schema is False)


def open_to_numbers(tools: dict[str, str], declared: Server) -> list[str]:
    """The tools that declare no such number, and are to be adapted all the same.

    Nearly every schema allows undeclared members, so that alone puts no server behind an adapter.
    """
    plain = [name for name, definition in tools.items() if _positions(definition) is None]
    schemas = {name: parse(tools[name].encode()).get("inputSchema") for name in plain}
    schemas = {name: each for name, each in schemas.items() if isinstance(each, dict)}
    unchecked = {n for n in schemas if declared.controls("tools/call", n).check_schema is False}
    if declared.scopes or (len(plain) == len(tools) and not unchecked):
        return []
    return [name for name, each in schemas.items() if name in unchecked or has_open_object(each)]


def with_general_form(definition: str) -> str:
    """With a declaration that lists no position, in the definition's own order and digits."""
    schema = json_edit.Members(definition, within=("inputSchema",)).inner
    declaration = {numbers.KEYWORD: json_edit.dumps(numbers.declaration({}))}
    return schema.with_members(declaration) if schema else definition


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
