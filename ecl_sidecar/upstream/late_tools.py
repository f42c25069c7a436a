"""Tools that a server lists only after a while, or after a call, kept for the next review.

A review makes no calls, so it could never see these itself. Nothing here maps a tool.
"""

import contextlib
import logging
import threading
from typing import Literal

import msgspec

from ecl_sidecar.adapter.numbers import with_declaration
from ecl_sidecar.claim.launch import Launch
from ecl_sidecar.claim.lock import UNPINNED
from ecl_sidecar.claim.survey import Survey
from ecl_sidecar.ecl.canonical import canonical, parse
from ecl_sidecar.files import replace_file
from ecl_sidecar.instance import Instance
from ecl_sidecar.upstream.listing import MAX_BYTES, MAX_TOOLS

_WRITING = threading.Lock()

log = logging.getLogger(__name__)


class _File(msgspec.Struct):
    format: Literal[1]
    launch: str
    version: str
    tools: dict[str, str]
    """Each definition as the server wrote it."""


class LateTools:
    """The file of one server. What another command or version of it listed does not count."""

    def __init__(self, instance: Instance, launch: Launch) -> None:
        self._path, self._launch = instance.late_tools / f"{launch.name}.json", launch

    def _read(self, version: str) -> _File:
        with contextlib.suppress(OSError, ValueError):
            file = msgspec.json.decode(self._path.read_bytes(), type=_File)
            if file.launch == self._launch.fingerprint() and file.version in (version, UNPINNED):
                return file
        return _File(1, self._launch.fingerprint(), version, {})

    def _write(self, file: _File, tools: dict[str, str]) -> None:
        try:
            if tools != file.tools:
                file.tools = tools
                replace_file(self._path, msgspec.json.encode(file), 0o600)
        except OSError as error:
            log.warning("%s cannot be written: %s", self._path, error.strerror)

    def add(self, version: str, tools: dict[str, str]) -> None:
        with _WRITING:
            both = (file := self._read(version)).tools | tools
            fits = len(both) <= MAX_TOOLS and sum(map(len, both.values())) <= MAX_BYTES
            self._write(file, both if fits else tools)

    def added_to(self, seen: Survey) -> Survey:
        """Forgets those that the survey has seen for itself."""
        file = self._read(seen.version)
        self._write(file, {name: t for name, t in file.tools.items() if name not in seen.tools})
        listed = {name: with_declaration(text) for name, text in file.tools.items()}
        tools = {name: canonical(parse(text.encode())).decode() for name, text in listed.items()}
        return msgspec.structs.replace(
            seen, tools=seen.tools | tools, listed=seen.listed | listed, late=(*seen.late, *tools)
        )
