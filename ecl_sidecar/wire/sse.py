"""A parser of server-sent events, with a limit on each one's size."""

from collections.abc import Iterator

from ecl_sidecar.wire.channel import Lines
from ecl_sidecar.wire.rpc import EDGE_BYTES, Oversize

MEDIA_TYPE = "text/event-stream"
_DATA = b"data: "
_BOM = b"\xef\xbb\xbf"


class EventParser:
    """Parses one event stream, which may be resumed on another connection from `last_id`."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.endpoint = b""
        """The data of the first `endpoint` event, which only the HTTP+SSE transport has."""
        self.last_id = ""
        self.retry_seconds = 1.0
        self.restart()

    def restart(self) -> None:
        """Drops an event that the end of a connection cut short."""
        self._lines = Lines(self.max_bytes + len(_BOM + _DATA) + 1)
        self._data, self._oversize_head = bytearray(), b""
        self._type, self._id = b"", self.last_id
        self._after_cr, self._first_line = False, True

    def feed(self, chunk: bytes) -> Iterator[bytes | Oversize]:
        """The data of each `message` event that this completes."""
        ends_in_cr = chunk.endswith(b"\r")
        chunk = chunk.removeprefix(b"\n") if self._after_cr else chunk
        self._after_cr = ends_in_cr
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        self._lines.feed(chunk.replace(b"\n", b".\n"))  # `Lines` would drop an empty line
        while self._lines.ready:
            line = self._lines.ready.popleft()
            if isinstance(line, Oversize):
                if line.head.startswith(b"data:"):
                    start = self._oversize_head or bytes(self._data) + line.head[5:]
                    self._oversize_head = start[:EDGE_BYTES]
                    self._data = bytearray(line.tail[:-1] + b"\n")
            elif line != b".":
                self._read_field(line[:-1].removeprefix(_BOM) if self._first_line else line[:-1])
            elif event := self._dispatch():
                yield event
            self._first_line = False

    def _read_field(self, line: bytes) -> None:
        name, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if name == b"data":
            self._data += value + b"\n"
            if len(self._data) > self.max_bytes + 1:
                self._oversize_head = self._oversize_head or bytes(self._data[:EDGE_BYTES])
                del self._data[:-EDGE_BYTES]
        elif name == b"event":
            self._type = value
        elif name == b"id" and b"\0" not in value:
            self._id = value.decode(errors="replace")
        elif name == b"retry" and value.isdigit() and len(value) < 10:
            self.retry_seconds = int(value) / 1000

    def _dispatch(self) -> bytes | Oversize | None:
        data, head, event_type = bytes(memoryview(self._data)[:-1]), self._oversize_head, self._type
        self._data, self._oversize_head, self._type, self.last_id = bytearray(), b"", b"", self._id
        if event_type == b"endpoint" and not head:
            self.endpoint = self.endpoint or data
        if event_type not in (b"", b"message"):
            return None
        return Oversize(head, data[-EDGE_BYTES:]) if head else data
