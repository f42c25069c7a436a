"""Serving decisions to other desktops."""
