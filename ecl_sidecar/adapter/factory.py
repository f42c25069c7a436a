"""Choosing the adapter for a server's settings."""

from ecl_sidecar.adapter.interface import Adapter, Settings
from ecl_sidecar.adapter.legacy import LegacyAdapter


def create_adapter(settings: Settings) -> Adapter:
    return LegacyAdapter(settings.roots)
