"""What `network = "public"` and the entries of `hosts` let a server reach."""

import contextlib
import re
import socket
from ipaddress import IPv4Address, IPv4Network
from typing import NamedTuple

from ecl_sidecar.claim.launch import Zone
from ecl_sidecar.errors import Problem

WEB_PORTS = (80, 443)
USUAL_RATE = 600
"""Connections a minute."""
# Global to some releases of `ipaddress`: IETF assignments, 6to4 relays and Azure's host agent.
_ALSO_PRIVATE = tuple(map(IPv4Network, ("192.0.0.0/24", "192.88.99.0/24", "168.63.129.16/32")))
_PRIVATE = tuple(
    map(IPv4Network, ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10"))
)
_USUAL_PORTS = {
    "http": 80,
    "https": 443,
    "ws": 80,
    "wss": 443,
    "postgres": 5432,
    "postgresql": 5432,
}
_USUAL_PORTS |= {"mysql": 3306, "mariadb": 3306, "redis": 6379, "rediss": 6379, "mongodb": 27017}
_URL = re.compile(r"(?<![a-z+])([a-z]+)(?:\+\w+)?://(?:[^\s/]*@)?([^\s/?#]*)", re.IGNORECASE)


def is_public(address: str) -> bool:
    parsed = IPv4Address(address)
    special = parsed.is_multicast or any(parsed in each for each in _ALSO_PRIVATE)
    return parsed.is_global and not special


def zone_of(address: str) -> Zone | None:
    """None for a public address, and for one that no entry may open, such as a link-local one."""
    parsed = IPv4Address(address)
    if parsed.is_loopback:
        return "loopback"
    return "private" if any(parsed in each for each in _PRIVATE) else None


def addresses_of(name: str) -> list[str]:
    found = socket.getaddrinfo(name.encode(), None, socket.AF_INET, socket.SOCK_STREAM)
    return list(dict.fromkeys(str(each[4][0]) for each in found))


class HostRule(NamedTuple):
    """One entry of `hosts`, as the claim spells it and as it was parsed."""

    entry: str
    host: str
    ports: tuple[int, ...]
    per_minute: int

    def covers(self, name: str) -> bool:
        return name.endswith(self.host[1:]) if self.host[0] == "*" else name == self.host


def rules_of(hosts: dict[str, int]) -> list[HostRule]:
    """The most specific first."""
    rules = []
    for entry, per_minute in hosts.items():
        host, _, port = entry.lower().partition(":")
        ports = (int(port),) if port else WEB_PORTS
        rules.append(HostRule(entry, host.removesuffix("."), ports, per_minute))
    return sorted(rules, key=lambda rule: (rule.host[:1] == "*", -len(rule.host), len(rule.ports)))


def literal_address(host: str) -> str | None:
    """The address that a host stands for without a lookup."""
    try:
        return "127.0.0.1" if host == "localhost" else str(IPv4Address(host))
    except ValueError:
        return None


def is_local(host: str) -> bool:
    """Whether it is plain without a lookup that the host is not public."""
    return (address := literal_address(host)) is not None and not is_public(address)


def entry_of(host: str, port: int, with_port: bool = False) -> str:
    """The entry of `hosts` that opens this. Empty if none can."""
    host = "localhost" if host == "127.0.0.1" else host.lower()
    entry = f"{host}:{port}" if with_port or port not in WEB_PORTS or is_local(host) else host
    with contextlib.suppress(Problem):
        if re.fullmatch(r"[a-z0-9][a-z0-9.-]{0,252}", host):
            check_hosts({entry: 1})
            return entry
    return ""


def entries_in_urls(text: str, with_port: bool = False) -> list[str]:
    """`entry_of` each host of each web or database URL in the text."""
    entries = []
    for scheme, places in _URL.findall(text):
        for place in places.split(",") if scheme.lower() in _USUAL_PORTS else ():
            host, _, port = place.partition(":")
            number = int(port) if re.fullmatch("[0-9]{1,5}", port) else 0
            number = number if port else _USUAL_PORTS[scheme.lower()]
            entries.append(entry_of(host, number, with_port))
    return entries


def check_hosts(hosts: dict[str, int]) -> None:
    """Refuses an entry through which nothing could ever be reached."""
    for rule in rules_of(hosts):
        if not all(rule.host.split(".")) or not all(0 < port < 65_536 for port in rule.ports):
            raise Problem(f"{rule.entry} is not a host.", "Write example.com or example.com:8443.")
        if (address := literal_address(rule.host)) is None or is_public(address):
            continue
        if not zone_of(address):
            raise Problem(
                f"{rule.entry} is not an address that `hosts` can reach.",
                'If the server must reach it, use network = "any".',
            )
        if ":" not in rule.entry:
            raise Problem(
                f"{rule.entry} is not a public address, so it needs a port.",
                f"Write it as in {rule.entry}:5432.",
            )


def private_hosts(hosts: dict[str, int], before: dict[str, Zone]) -> dict[str, Zone]:
    """The entries with a port that lead to this machine or a private network, as a review finds.

    A name that does not resolve, as when a VPN is down, stays as it was `before`.
    """
    zones: dict[str, Zone | None] = {}
    for rule in (each for each in rules_of(hosts) if ":" in each.entry and each.host[0] != "*"):
        try:
            address = literal_address(rule.host) or addresses_of(rule.host)[0]
            zones[rule.entry] = zone_of(address)
        except OSError:
            zones[rule.entry] = before.get(rule.entry)
    return {entry: zone for entry, zone in zones.items() if zone}
