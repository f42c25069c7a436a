"""How far inside an address lies. A sign-in goes no further in than its server is."""

from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address

from ecl_sidecar.claim.hosts import is_public

PUBLIC = "public"
EVERYWHERE = (PUBLIC, "private", "local")
_NAT64 = IPv6Network("64:ff9b::/96")


def zone_of(address: str) -> str:
    parsed = ip_address(address)
    if isinstance(parsed, IPv6Address) and (parsed.ipv4_mapped or parsed in _NAT64):
        parsed = IPv4Address(parsed.packed[-4:])
    if parsed.is_loopback or parsed.is_link_local or parsed.is_unspecified:
        return "local"
    if isinstance(parsed, IPv4Address):
        return PUBLIC if is_public(str(parsed)) else "private"
    return PUBLIC if parsed.is_global and not parsed.is_multicast else "private"
