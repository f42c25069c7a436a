"""What `network = "public"` and the entries of `hosts` let a server reach."""

from ipaddress import IPv4Address, IPv4Network
from typing import NamedTuple

from ecl_sidecar.errors import Problem

_WEB_PORTS = (80, 443)
# Global to some releases of `ipaddress`: IETF assignments, 6to4 relays and Azure's host agent.
_ALSO_PRIVATE = tuple(map(IPv4Network, ("192.0.0.0/24", "192.88.99.0/24", "168.63.129.16/32")))


def is_public(address: str) -> bool:
    parsed = IPv4Address(address)
    special = parsed.is_multicast or any(parsed in each for each in _ALSO_PRIVATE)
    return parsed.is_global and not special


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
        ports = (int(port),) if port else _WEB_PORTS
        rules.append(HostRule(entry, host.removesuffix("."), ports, per_minute))
    return sorted(rules, key=lambda rule: (rule.host[:1] == "*", -len(rule.host), len(rule.ports)))


def check_hosts(hosts: dict[str, int]) -> None:
    """Refuses an entry through which nothing could ever be reached."""
    for rule in rules_of(hosts):
        if not all(rule.host.split(".")) or not all(0 < port < 65_536 for port in rule.ports):
            raise Problem(f"{rule.entry} is not a host.", "Write example.com or example.com:8443.")
        try:
            reachable = is_public(rule.host)
        except ValueError:
            reachable = rule.host != "localhost"
        if not reachable:
            raise Problem(
                f"{rule.entry} is not a public address, and `hosts` reaches only those.",
                'For this machine or a private network, use network = "any".',
            )
