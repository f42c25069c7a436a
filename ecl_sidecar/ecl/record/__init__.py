"""Checking an exchange record against the rules of the MCP gateway profile."""

from ecl_sidecar.ecl.record.checker import check_record

__all__ = ["check_record"]
