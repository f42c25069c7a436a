"""The spawner: the only code that runs as root while the gateway serves."""
