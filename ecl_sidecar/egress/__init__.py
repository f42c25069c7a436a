"""The proxy and the DNS responder through which a server reaches its allowed hosts."""
