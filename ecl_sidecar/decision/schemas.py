"""Checking a value against a server's JSON Schema without letting either stall the launcher.

A plain schema costs at most its size times the value's, and is checked in place. One with
references or patterns can cost anything, so it goes to a child process that can be killed.
"""

import gc
import os
import re
import resource
import signal
import socket
import warnings
from functools import lru_cache
from typing import Any, NoReturn

import anyio
import jsonschema_rs
import orjson

from ecl_sidecar.linux import close_all_but
from ecl_sidecar.text import brief
from ecl_sidecar.wire.channel import Channel, NotWritten, PartlyWritten

CHECK_SECONDS = 2
_PLAIN_WORK = 200_000_000
_PLAIN_SCHEMA_BYTES = 64 << 10
_CHILD_MEMORY = 1 << 30
_COSTLY = re.compile(
    rb'"(\$ref|\$dynamicRef|\$recursiveRef|pattern|format|contentMediaType)":"'
    rb'|"(patternProperties|unevaluatedProperties|unevaluatedItems|uniqueItems|multipleOf)":'
)


@lru_cache(maxsize=2048)
def _validator(schema: bytes) -> Any:
    """`offline` means that no `$ref` is ever fetched, from the network or from a file."""
    return jsonschema_rs.validator_for(orjson.loads(schema), offline=True, validate_formats=False)


@lru_cache(maxsize=2048)
def _is_plain(schema: bytes) -> bool:
    return len(schema) < _PLAIN_SCHEMA_BYTES and not _COSTLY.search(schema)


def flaw_in(schema: bytes) -> str | None:
    try:
        _validator(schema)
    except (ValueError, jsonschema_rs.ReferencingError) as flaw:
        return f"its schema cannot be used ({brief(str(flaw).splitlines()[0], 200)})"
    return None


def _mismatch(schema: bytes, value: bytes) -> str | None:
    """Where the value departs from the schema, in words that do not repeat the value."""
    if flaw := flaw_in(schema):
        return flaw
    validator, instance = _validator(schema), orjson.loads(value)
    if validator.is_valid(instance):
        return None
    error = next(validator.iter_errors(instance))
    place = brief("/".join(map(str, error.instance_path)))
    keyword = error.schema_path[-1] if error.schema_path else "false"
    if keyword == "required":
        return f"`{brief(f'{place}/{error.kind.property}'.lstrip('/'))}` is missing"
    return f"{f'`{place}`' if place else 'the whole'} fails the schema's `{brief(str(keyword))}`"


class SchemaChecker:
    """One for each server, so that a slow schema holds up no other server's calls."""

    def __init__(self) -> None:
        self._child: tuple[int, Channel] | None = None
        self._turn = anyio.Lock(fast_acquire=True)

    async def mismatch(self, schema: bytes, value: bytes) -> str | None:
        """Both are canonical JSON. None means that the value is valid."""
        if _is_plain(schema) and len(schema) * len(value) < _PLAIN_WORK:
            return _mismatch(schema, value)
        async with self._turn:
            answer = None
            try:
                with anyio.move_on_after(CHECK_SECONDS):
                    self._child = self._child or _fork()
                    await self._child[1].send(schema + b"\n" + value)
                    answer = await self._child[1].receive()
            except (EOFError, NotWritten, PartlyWritten, OSError):
                pass
            finally:
                if not isinstance(answer, bytes):
                    self.close()
        if not isinstance(answer, bytes):
            return f"the check did not finish within {CHECK_SECONDS} s and its memory limit"
        mismatch: str | None = orjson.loads(answer)
        return mismatch

    def close(self) -> None:
        if self._child:
            (pid, channel), self._child = self._child, None
            channel.close()
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _fork() -> tuple[int, Channel]:
    """Not a new interpreter: the gateway's account may be unable to run one."""
    ours, theirs = socket.socketpair()
    with theirs, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        pid = os.fork()  # the child takes no lock that another thread could hold
        if pid == 0:
            _check_for_ever(theirs.fileno())
    descriptor = ours.detach()
    return pid, Channel(descriptor, descriptor, 1 << 16)


def _check_for_ever(parent: int) -> NoReturn:
    try:
        gc.disable()  # finalizers would close descriptors that are no longer theirs
        signal.set_wakeup_fd(-1)
        close_all_but(parent)
        with open("/proc/self/statm") as usage:
            limit = int(usage.read().split()[0]) * resource.getpagesize() + _CHILD_MEMORY
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with open(parent, "rb") as lines:
            while schema := lines.readline():
                signal.alarm(2 * CHECK_SECONDS)  # in case the launcher is gone
                answer = _mismatch(schema, lines.readline())
                signal.alarm(0)
                os.write(parent, orjson.dumps(answer) + b"\n")
    finally:
        os._exit(0)
