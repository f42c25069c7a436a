"""Installing the service: its units, and a copy of the code that only root can change."""
