"""OAuth for remote servers: discovery, sign-in and the store of tokens."""
