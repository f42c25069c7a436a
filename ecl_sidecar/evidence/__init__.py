"""The journal, its recovery and the archive."""
