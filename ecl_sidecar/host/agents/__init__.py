"""Agents' configs: finding the servers in them, and routing those through the gateway."""

from ecl_sidecar.host.agents.finding import Entry, config_texts, configured_servers

__all__ = ["Entry", "config_texts", "configured_servers"]
