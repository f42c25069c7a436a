"""The adapter: it presents a server to the gateway as one that speaks MCP 2026-07-28,
and that takes fractions and large integers as strings.

It is a part of the in-scope server, not of the gateway. For a local server it runs in the
supervisor, under the server's account (`pump`). For a remote one it runs in the launcher
(`upstream.adapted`). The supervisor loads this package, so its imports stay light.
"""
