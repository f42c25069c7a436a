"""Agents' configs: finding the servers in them, and routing those through the gateway."""

from ecl_sidecar.host.agents.finding import Entry, configured_servers

__all__ = ["Entry", "configured_servers"]
