"""Classifies IP addresses, so that a public server's metadata cannot lead to private ones."""

from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address
from typing import Literal, get_args

from ecl_sidecar.claim.hosts import is_public

Zone = Literal["public", "private", "local"]
ALL: tuple[Zone, ...] = get_args(Zone)
_NAT64 = IPv6Network("64:ff9b::/96")


def zone_of(address: str) -> Zone:
    parsed = ip_address(address)
    if isinstance(parsed, IPv6Address) and (parsed.ipv4_mapped or parsed in _NAT64):
        parsed = IPv4Address(parsed.packed[-4:])
    if parsed.is_loopback or parsed.is_link_local or parsed.is_unspecified:
        return "local"
    if isinstance(parsed, IPv4Address):
        return "public" if is_public(str(parsed)) else "private"
    return "public" if parsed.is_global and not parsed.is_multicast else "private"
