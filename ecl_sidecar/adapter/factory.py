"""Choosing the adapter for a server's settings."""

from ecl_sidecar.adapter.current import CurrentAdapter
from ecl_sidecar.adapter.interface import Adapter, Settings
from ecl_sidecar.adapter.legacy import LegacyAdapter
from ecl_sidecar.adapter.numbers import NumberAdapter


def create_adapter(settings: Settings) -> Adapter:
    adapter = LegacyAdapter(settings.roots) if settings.legacy else CurrentAdapter()
    return NumberAdapter(adapter, settings) if settings.numbers else adapter
