"""Recognising a `connect` command line."""

import os


def connect_arguments(words: list[str]) -> tuple[str, str | None] | None:
    """The server's name and the home folder. None leaves the line to the full parser."""
    home, rest = os.environ.get("ECL_SIDECAR_HOME"), list(words)
    if "--home" in rest[:-1]:
        at = rest.index("--home")
        home = rest[at + 1]
        del rest[at : at + 2]
    if len(rest) == 2 and rest[0] == "connect" and not rest[1].startswith("-"):
        return rest[1], home
    return None
