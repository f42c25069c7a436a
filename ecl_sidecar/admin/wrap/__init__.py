"""Agents' configs: finding the servers in them, and routing those through the gateway."""
