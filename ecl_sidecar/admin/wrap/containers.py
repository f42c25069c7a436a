"""Parsing `docker run` or `podman run` into an image, its variables and its volumes."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from ecl_sidecar.errors import Problem
from ecl_sidecar.text import brief

_IGNORED_FLAGS = re.compile(r"-[itq]+|--(rm|init|interactive|tty|quiet|read-only)")
_IGNORED_OPTIONS = re.compile(r"-[ul]|--(name|pull|user|userns|label|cap-drop|platform|stop-\w+)")
_NEEDS_NOTHING = ("no-new-privileges", "label=disable", "host.docker.internal:host-gateway")


@dataclass
class Container:
    """Its words are as the entry wrote them, with the client's variables not yet expanded."""

    image: str = ""
    args: list[str] = field(default_factory=list)
    entrypoint: str = ""
    env: dict[str, str | None] = field(default_factory=dict)
    """None where the value is that of the entry's own variable."""
    env_file: str = ""
    volumes: list[str] = field(default_factory=list)
    """Each as SOURCE:TARGET, perhaps with options after another colon."""
    offline: bool = False


def parse_container(command: Sequence[str]) -> Container | None:
    words = [each for n, each in enumerate(command) if (n, each) != (1, "container")]
    program = os.path.basename(words[0])
    if program not in ("docker", "podman", "nerdctl") or words[1:2] != ["run"]:
        return None
    found, remaining = Container(), iter(words[2:])
    for word in remaining:
        if not word.startswith("-"):
            found.image, found.args = word, list(remaining)
            return found
        option, given, value = word.partition("=")
        if re.match(r"-[ev][^=]", word):
            option, given, value = word[:2], "=", word[2:]
        if _IGNORED_FLAGS.fullmatch(option):
            continue
        value = value if given else next(remaining, "")
        if option in ("-e", "--env"):
            name, is_set, text = value.partition("=")
            found.env[name] = text if is_set else None
        elif option in ("-v", "--volume"):
            found.volumes.append(value)
        elif option == "--mount":
            found.volumes.append(_as_volume(value))
        elif option == "--env-file" and not found.env_file:
            found.env_file = value
        elif option == "--entrypoint" and value:
            found.entrypoint = value
        elif option in ("--network", "--net") and value in ("host", "bridge", "none"):
            found.offline = value == "none"
        elif not (_IGNORED_OPTIONS.fullmatch(option) or value.startswith(_NEEDS_NOTHING)):
            raise Problem(
                f"The sandbox has nothing like `{program} run {brief(option)}`.",
                "Remove that if the server does not need it.",
            )
    raise Problem(f"`{program} run` is given no image.", "Correct the entry.")


def _as_volume(mount: str) -> str:
    parts = dict(each.partition("=")[::2] for each in mount.split(","))
    source = parts.get("src") or parts.get("source", "")
    target = parts.get("dst") or parts.get("destination") or parts.get("target", "")
    read_only = parts.get("ro", parts.get("readonly")) not in (None, "false", "0")
    return f"{source}:{target}" + ":ro" * read_only
