"""As much of DNS (RFC 1035) as it takes to answer a server's own resolver library."""

import re
import socket
import struct
from collections.abc import Sequence
from typing import NamedTuple

FOUND, TRY_AGAIN, NO_SUCH_NAME = 0, 2, 3

_HEADER = struct.Struct("!2sHHHHH")
_IPV4_ADDRESS = struct.pack("!HH", 1, 1)
_LABEL = re.compile(rb"[A-Za-z0-9_-]{1,63}")
_MAX_NAME, _MAX_ADDRESSES, _TTL_SECONDS = 253, 12, 10  # an answer fits in 512 bytes


class Question(NamedTuple):
    """A query for one name. `wire` is its question section, which the answer repeats."""

    id: bytes
    name: str
    wire: bytes

    @property
    def wants_addresses(self) -> bool:
        return self.wire.endswith(_IPV4_ADDRESS)

    def answer(self, code: int, addresses: Sequence[str] = ()) -> bytes:
        same_name = b"\xc0\x0c" + _IPV4_ADDRESS + struct.pack("!IH", _TTL_SECONDS, 4)
        records = [same_name + socket.inet_aton(each) for each in addresses[:_MAX_ADDRESSES]]
        header = _HEADER.pack(self.id, 0x8180 | code, 1, len(records), 0, 0)
        return b"".join([header, self.wire, *records])


def read_question(packet: bytes) -> Question | None:
    """None for anything but one standard query about a host name."""
    at, labels = _HEADER.size, []
    if len(packet) < at or packet[2] & 0xF8 or packet[4:6] != b"\0\1":
        return None
    while at < len(packet) and (length := packet[at]):
        labels.append(packet[at + 1 : at + 1 + length])
        at += 1 + length
    name = b".".join(labels)
    whole = at + 5 <= len(packet) and 0 < len(name) <= _MAX_NAME
    if not whole or not all(map(_LABEL.fullmatch, labels)):
        return None
    return Question(packet[:2], name.decode().lower(), packet[_HEADER.size : at + 5])
