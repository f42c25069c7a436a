"""The NAT rules that send a server's TCP connections and DNS queries to the launcher's proxy.

The namespace has no interface but loopback, so these rules are not what confines the server.
They only let it use the proxy without knowing that there is one.
"""

import os
import socket
import struct

from ecl_sidecar.claim.launch import Launch
from ecl_sidecar.errors import Problem

FILES = {"/etc/resolv.conf": "nameserver 127.0.0.1\n", "/etc/hosts": "127.0.0.1 localhost\n"}

_OWN_ADDRESS = socket.inet_aton("192.0.0.8")  # the dummy address of RFC 7600
_LOOPBACK, _DNS_PORT, _CLOSED_PORT = 1, 53, 9
_ROUTING, _NETFILTER = 0, 12
_REQUEST, _CREATE_AND_CONFIRM, _APPEND = 0x1, 0x1 | 0x4 | 0x400, 0x800
_NEW_ADDRESS, _NEW_ROUTE = 20, 24
_BEGIN, _END, _NFTABLES = 0x10, 0x11, 10
_NEW_TABLE, _NEW_CHAIN, _NEW_RULE = 0xA00, 0xA03, 0xA06
_IP_HEADER, _TRANSPORT_HEADER = 1, 2
_EQUAL, _UNEQUAL = 0, 1
_REGISTER, _OUTPUT_HOOK = 1, 3


def redirect_traffic(launch: Launch) -> list[int]:
    """Returns the listener for connections and the socket for lookups."""
    zones = launch.private_hosts or {}
    local = {int(entry.rpartition(":")[2]) for entry in zones if zones[entry] == "loopback"}
    connections = socket.create_server(("127.0.0.1", 0), backlog=512)
    lookups = socket.socket(type=socket.SOCK_DGRAM)
    lookups.bind(("127.0.0.1", 0))
    try:
        _route_to_loopback()
        _add_nat_rules(connections.getsockname()[1], lookups.getsockname()[1], local)
    except OSError as error:
        raise Problem(
            f"The kernel would not set up the server's network: {error.strerror}.",
            "`public` and `hosts` need nftables NAT. Run `modprobe -a nft_chain_nat nft_redir`.",
        ) from None
    return [connections.detach(), lookups.detach()]


def _route_to_loopback() -> None:
    """`ip address add 192.0.0.8/32 dev lo`, then `ip route add default dev lo`."""
    address = struct.pack("BBBBI", socket.AF_INET, 32, 0, 0, _LOOPBACK) + _field(2, _OWN_ADDRESS)
    route = struct.pack("8BI", socket.AF_INET, 0, 0, 0, 254, 3, 253, 1, 0)
    route += _field(4, struct.pack("I", _LOOPBACK))
    _apply(_ROUTING, [_message(_NEW_ADDRESS, address), _message(_NEW_ROUTE, route)], 2)


def _add_nat_rules(tcp_port: int, udp_port: int, local_ports: set[int]) -> None:
    """In nft's words, with the field numbers of linux/netfilter/nf_tables.h:

    table ip egress { chain egress { type nat hook output priority 0
        ip protocol tcp ip daddr != 127.0.0.0/8 redirect to :tcp_port
        ip protocol tcp tcp dport local_ports redirect to :tcp_port
        ip protocol udp udp dport 53 redirect to :udp_port
        ip protocol udp ip daddr != 127.0.0.0/8 redirect to :9 } }
    """
    table = struct.pack("B3x", socket.AF_INET) + _field(1, "egress")
    chain = _field(3, "egress") + _field(4, _field(1, _OUTPUT_HOOK), _field(2, 0))
    changes = [_message(_NEW_TABLE, table), _message(_NEW_CHAIN, table + chain + _field(7, "nat"))]
    leaving = _match(_IP_HEADER, 16, _UNEQUAL, bytes([127]))
    for protocol, condition, port in (
        (socket.IPPROTO_TCP, leaving, tcp_port),
        *((socket.IPPROTO_TCP, _to_port(each), tcp_port) for each in local_ports),
        (socket.IPPROTO_UDP, _to_port(_DNS_PORT), udp_port),
        (socket.IPPROTO_UDP, leaving, _CLOSED_PORT),  # so that it fails at once
    ):
        steps = _match(_IP_HEADER, 9, _EQUAL, bytes([protocol])) + condition
        steps += _step("immediate", _REGISTER, _field(1, port.to_bytes(2)))
        steps += _step("redir", _REGISTER)
        rule = table + _field(2, "egress") + _field(4, steps)
        changes.append(_message(_NEW_RULE, rule, _CREATE_AND_CONFIRM | _APPEND))
    begin, end = (
        _message(kind, struct.pack("!2xH", _NFTABLES), _REQUEST) for kind in (_BEGIN, _END)
    )
    _apply(_NETFILTER, [begin, *changes, end], len(changes))


def _to_port(port: int) -> bytes:
    return _match(_TRANSPORT_HEADER, 2, _EQUAL, port.to_bytes(2))


def _match(header: int, offset: int, comparison: int, value: bytes) -> bytes:
    load = _step("payload", _REGISTER, header, offset, len(value))
    return load + _step("cmp", _REGISTER, comparison, _field(1, value))


def _step(name: str, *values: int | bytes) -> bytes:
    fields = (_field(number, value) for number, value in enumerate(values, 1))
    return _field(1, _field(1, name), _field(2, *fields))


def _field(number: int, *values: bytes | str | int) -> bytes:
    data = b"".join(map(_encoded, values))
    return struct.pack("HH", 4 + len(data), number) + data + bytes(-len(data) % 4)


def _encoded(value: bytes | str | int) -> bytes:
    if isinstance(value, str):
        return value.encode() + b"\0"
    return value.to_bytes(4) if isinstance(value, int) else value


def _message(kind: int, body: bytes, flags: int = _CREATE_AND_CONFIRM) -> bytes:
    return struct.pack("IHHII", 16 + len(body), kind, flags, 0, 0) + body


def _apply(protocol: int, messages: list[bytes], confirmations: int) -> None:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol) as kernel:
        kernel.send(b"".join(messages))
        for _ in range(confirmations):
            if error := -struct.unpack_from("16xi", kernel.recv(4096, socket.MSG_DONTWAIT))[0]:
                raise OSError(error, os.strerror(error))
