"""Newline-delimited messages: splitting a stream into them, and pipes to carry them."""

import contextlib
import fcntl
import os
import re
from collections import deque

from ecl_sidecar.wire.rpc import EDGE_BYTES, Oversize

PIPE_BYTES = 256 << 10
_BLANK_LINES = re.compile(rb"\s*\n")


def wide_pipe() -> tuple[int, int]:
    """A pipe with a larger buffer, so that a large message takes fewer wake-ups."""
    reader, writer = os.pipe()
    with contextlib.suppress(OSError):  # the account's allowance may be used up
        fcntl.fcntl(reader, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    return reader, writer


class Lines:
    """Splits a stream at newlines. Of a line over the limit it keeps only the two ends."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.ready: deque[bytes | Oversize] = deque()
        self.dropped = 0
        """Counts the bytes of blank lines, and those past the limit."""
        self._pieces: list[bytes] = []
        self._size = 0
        self._head = b""

    @property
    def in_line(self) -> bool:
        """Whether it holds the start of a line that has yet to end."""
        return bool(self._pieces)

    def read_size(self, usual: int) -> int:
        """How much to read next: more within a long line, and little enough to split otherwise."""
        return PIPE_BYTES if self._size >= usual else usual

    def feed(self, chunk: bytes) -> None:
        start = 0
        while (end := chunk.find(b"\n", start)) >= 0:
            line = chunk[start:end]
            if self._pieces or end - start > self.max_bytes:
                self._keep(line)
                line = b"".join(self._pieces)
            if self._head:
                self.ready.append(Oversize(self._head, line))
            elif line and not line.isspace():
                self.ready.append(line)
            elif blanks := _BLANK_LINES.match(chunk, end):  # all at once, in case of a flood
                self.dropped += len(line) + blanks.end() - end
                end = blanks.end() - 1
            self._pieces, self._size, self._head, start = [], 0, b"", end + 1
        if start < len(chunk):
            self._keep(chunk[start:])

    def _keep(self, piece: bytes) -> None:
        self._pieces.append(piece)
        self._size += len(piece)
        if self._size > self.max_bytes:
            self.dropped += len(piece)
            kept = b"".join(self._pieces)
            self._head = self._head or kept[:EDGE_BYTES]
            self._pieces = [kept[-EDGE_BYTES:]]
