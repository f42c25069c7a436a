"""The adapter that gives a server the fractions and large integers that crossed as strings.

It declares the conversion in each tool that needs it, as the tools are listed. The gateway holds a
listing to the review before it sends a call, so calls are decoded by the reviewed declaration.
"""

import contextlib
from typing import NamedTuple

import msgspec

from ecl_sidecar.adapter import translate
from ecl_sidecar.adapter.interface import Adapter, Output, Prepared, Settings
from ecl_sidecar.adapter.positions import decimal_positions
from ecl_sidecar.wire import numbers, rpc
from ecl_sidecar.wire.json_edit import Members, dumps
from ecl_sidecar.wire.numbers import Positions
from ecl_sidecar.wire.rpc import Lost, Oversize
from ecl_sidecar.wire.schema_types import has_open_object


class _Result(msgspec.Struct):
    tools: msgspec.Raw
    cursor: object = msgspec.field(name="nextCursor", default=None)


class _Answer(msgspec.Struct):
    result: _Result


class _Params(msgspec.Struct):
    name: msgspec.Raw = msgspec.Raw(b"null")
    cursor: msgspec.Raw = msgspec.Raw()


class _Request(msgspec.Struct):
    """What says whether a message needs converting. The rest of it is skipped."""

    id: msgspec.Raw = msgspec.Raw(b"null")
    method: object = None
    params: _Params | None = None


_read_request = msgspec.json.Decoder(_Request).decode


class _Page(NamedTuple):
    """The tools of one answer to `tools/list`, with their declarations added."""

    text: bytes
    positions: dict[str, Positions]


class NumberAdapter:
    """An `Adapter` around the one that speaks the server's revision."""

    def __init__(self, inner: Adapter, settings: Settings) -> None:
        self._inner, self._settings = inner, settings
        self._listing: str | int | None = None
        """The id of the open `tools/list`. The gateway makes one at a time."""
        self._pages: dict[bytes, _Page] = {}
        """The last whole listing, by the server's text, which seldom changes."""
        self._arriving: dict[bytes, _Page] = {}
        self._positions: dict[str, Positions] = {}

    def from_gateway(self, line: bytes) -> Prepared:
        request = _read_request(line)
        if request.params and request.method == "tools/list":
            self._listing = rpc.id_of({"id": msgspec.json.decode(request.id)})
            if not request.params.cursor:
                self._arriving = {}
        elif request.params and request.method == "tools/call":
            name = str(msgspec.json.decode(request.params.name))
            if (positions := self._positions.get(name)) is not None:
                line = _decoded(line, positions)
        return self._inner.from_gateway(line)

    def from_server(self, item: bytes | Oversize | Lost) -> Output:
        out = self._inner.from_server(item)
        for at, each in enumerate(out.to_gateway if self._listing is not None else ()):
            if each.answers == self._listing and isinstance(each.item, bytes):
                # A list that cannot be read goes on as it is, and so does not match its review.
                with contextlib.suppress(ValueError, RecursionError):
                    out.to_gateway[at] = each._replace(item=self._declared(each.item))
                self._listing = None
                break
        return out

    def is_transparent(self) -> bool:
        return self._listing is None and self._inner.is_transparent()

    def cancel(self, identifier: object, reason: str) -> Output:
        return self._inner.cancel(identifier, reason)

    def _declared(self, answer: bytes) -> bytes:
        result = msgspec.json.decode(answer, type=_Answer).result
        tools = bytes(result.tools)
        page = self._arriving[tools] = self._pages.get(tools) or _page(tools, self._settings)
        if not result.cursor:
            self._pages, self._positions = self._arriving, {}
            for each in self._pages.values():
                self._positions |= each.positions
        return answer.replace(tools, page.text) if page.positions else answer


def _decoded(call: bytes, positions: Positions) -> bytes:
    if not positions and b"number" not in call and b"\\u" not in call:  # no form can be in it
        return call
    if not (params := translate.read(call, "params").inner):
        return call
    decoded = numbers.in_params(params.values, positions, numbers.decode)
    return call if decoded is params.values else translate.to_bytes(params.with_values(decoded))


def with_declaration(definition: str) -> str:
    """A definition as this adapter would list it, if the adapter was not there to."""
    if numbers.KEYWORD in definition:
        return definition
    return _page(f"[{definition}]".encode(), Settings(0)).text[1:-1].decode()


def _positions(name: str, schema: Members, budget: int, settings: Settings) -> Positions | None:
    if (places := decimal_positions(schema.values, budget)) is not None:
        return places
    is_open = settings.open_objects and has_open_object(schema.values)
    return {} if is_open or name in settings.unchecked else None


def _page(tools: bytes, settings: Settings) -> _Page:
    texts, found = [], {}
    for raw in msgspec.json.decode(tools, type=list[msgspec.Raw]):
        tool = Members(bytes(raw).decode(), within=("inputSchema",))
        text, name = tool.text, str(rpc.member(tool.values, "name"))
        if tool.inner and (places := _positions(name, tool.inner, len(text), settings)) is not None:
            found[name] = places
            text = tool.inner.with_members({numbers.KEYWORD: dumps(numbers.declaration(places))})
        texts.append(text)
    return _Page(f"[{','.join(texts)}]".encode(), found)
