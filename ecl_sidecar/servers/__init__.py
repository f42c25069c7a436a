"""Reaching a server: its process, its era, its tool list and what it sends back."""
