"""The operator's API: its requests, their handlers and the client that sends them."""
