"""Rewriting the RPATH of a copied binary, so that it loads no library from the original.

pyenv builds Python with its own folder in the search path of every binary. Left so, a copy would
load `libpython`, or a planted `libc`, from the agent's home.
"""

import os
from collections.abc import Callable
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.dynamic import DynamicSegment
from elftools.elf.elffile import ELFFile

from ecl_sidecar.errors import Problem

_SEARCH_PATHS = ("DT_RPATH", "DT_RUNPATH")
_MAX_BYTES = 1 << 16


def is_binary(file: Path) -> bool:
    with file.open("rb") as opened:
        return opened.read(4) == b"\x7fELF"


def rewrite_rpath(binary: Path, place_for: Callable[[Path], Path | None]) -> None:
    """Rewrites the folders that it searches. `place_for` gives each one's substitute, if any."""
    with binary.open("r+b") as file:
        try:
            offsets = [
                int(segment.get_table_offset("DT_STRTAB")[1] or 0) + tag["d_val"]
                for segment in ELFFile(file).iter_segments("PT_DYNAMIC")
                if isinstance(segment, DynamicSegment)
                for kind in _SEARCH_PATHS
                for tag in segment.iter_tags(kind)
            ]
        except ELFError as error:
            raise Problem(f"{binary.name} is damaged: {error}.", "Install it afresh.") from None
        for offset in offsets:
            file.seek(offset)
            old = file.read(_MAX_BYTES).partition(b"\0")[0]
            new = b""
            for entry in os.fsdecode(old).split(":"):
                if substitute := _substitute(entry, binary.parent, place_for):
                    longer = b":".join(filter(None, (new, os.fsencode(substitute))))
                    new = longer if len(longer) <= len(old) else new  # it is written in place
            file.seek(offset)
            file.write(new + b"\0")


def _substitute(entry: str, origin: Path, place_for: Callable[[Path], Path | None]) -> str | None:
    named = entry.replace("${ORIGIN}", "$ORIGIN").replace("$ORIGIN", str(origin))
    if not os.path.isabs(named) or "$" in named:  # it depends on who runs it, and where
        return None
    folder = Path(os.path.normpath(named))
    place = place_for(folder)
    if place == folder:
        return entry
    return f"$ORIGIN/{os.path.relpath(place, origin)}" if place else None
