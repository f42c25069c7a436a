"""Servers that are reached over Streamable HTTP, and the credentials for them."""
