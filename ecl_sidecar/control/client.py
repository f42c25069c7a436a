"""The operator's line to the launcher. If none is running, one is started that takes no calls."""

import contextlib
import os
import socket
from collections.abc import Iterator
from typing import Any

import msgspec

from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.errors import Problem
from ecl_sidecar.evidence.entries import Trail
from ecl_sidecar.evidence.queries import FIRST, PAGE_ROWS, Ends, Stored
from ecl_sidecar.instance import Instance
from ecl_sidecar.paths import OPERATOR_SOCKET, SocketAddress, person
from ecl_sidecar.spawner.main import evidence_mutex, serve_one_operator


class Stopped(Problem):
    """The launcher ended while a request waited."""


class _Reply(msgspec.Struct):
    value: msgspec.Raw = msgspec.Raw(b"null")
    cause: str = ""
    fix: str = ""


class Line:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._replies = connection.makefile("rb", 1 << 18)

    def ask(self, request: str, *arguments: object, kind: Any = Any) -> Any:
        """Calls that method of `gateway.desk.Desk`, and reads its answer as `kind`."""
        message = {"do": request, "arguments": arguments, "by": person()}
        try:
            self._connection.sendall(msgspec.json.encode(message) + b"\n")
            reply = msgspec.json.decode(self._replies.readline(), type=_Reply)
        except (OSError, msgspec.DecodeError):
            raise Stopped("The gateway stopped before it answered.", "Try again.") from None
        except UnicodeEncodeError:
            raise Problem("An argument is not UTF-8 text.", "Type it again.") from None
        if reply.cause:
            raise Problem(reply.cause, reply.fix)
        return msgspec.json.decode(reply.value, type=kind)

    def ends(self) -> Ends:
        ends: Ends = self.ask("ends", kind=Ends)
        return ends

    def entries(self, ends: Ends) -> Iterator[Stored]:
        """The archive in the order of its chain, up to where it ended then."""
        after = FIRST
        while after < ends.last and (page := self.ask("page", after, kind=list[Stored])):
            yield from (each for each in page if each.position <= ends.last)
            after = page[-1].position

    def summaries(self, wanted: Json, last: int) -> list[Json]:
        """Oldest first. They are asked for in pages, so that the launcher stays small."""
        pages: list[list[Json]] = []
        while last > 0:
            pages.append(page := self.ask("log", wanted | {"last": min(last, PAGE_ROWS)}))
            if len(page) < PAGE_ROWS:
                break
            last, wanted = last - PAGE_ROWS, wanted | {"before": page[0]["position"]}
        return [row for page in reversed(pages) for row in page]

    def trail(self, prefix: str) -> Trail:
        stored: Stored = self.ask("find", prefix, kind=Stored)
        if (body := stored.body()) is None:
            raise Problem(f"The content of {stored.id} was pruned.", "`log` still has its outcome.")
        return Trail.of(stored.id, body)

    def close(self) -> None:
        self._replies.close()
        self._connection.close()


def _to_running(instance: Instance) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX)
    try:
        with SocketAddress(instance.layout.run, OPERATOR_SOCKET) as address:
            connection.connect(address)
    except OSError as error:
        connection.close()
        if isinstance(error, PermissionError):
            raise Problem("This account is not an operator.", "Run it again with sudo.") from None
        return None
    return connection


@contextlib.contextmanager
def line_to(instance: Instance) -> Iterator[Line]:
    """Keep it briefly: while no launcher runs, `serve` waits for it to end."""
    with contextlib.ExitStack() as stack:
        if (connection := _to_running(instance)) is None:
            instance.require_owner("use the evidence while the gateway is stopped")
            with contextlib.ExitStack() as turn:
                turn.enter_context(evidence_mutex(instance))
                if (connection := _to_running(instance)) is None:
                    connection = stack.enter_context(_own_launcher(instance, turn.pop_all()))
        yield stack.enter_context(contextlib.closing(Line(connection)))


def record_change(instance: Instance) -> str | None:
    """Has a launcher take up the lock and trust policy, and enter them in the chain.

    Returns why it could not. That must not stop a revocation or a removal, and the launcher enters
    whatever is in force as soon as it can.
    """
    try:
        with line_to(instance) as line:
            trouble: str | None = line.ask("status")["archive_problem"]
    except Problem as problem:
        return problem.cause
    return trouble and f"The archive cannot be written: {trouble}."


@contextlib.contextmanager
def line_if_running(instance: Instance) -> Iterator[Line | None]:
    if (connection := _to_running(instance)) is None:
        yield None
    else:
        with contextlib.closing(Line(connection)) as line:
            yield line


@contextlib.contextmanager
def sole_line_to(instance: Instance) -> Iterator[Line]:
    """For `recover`, which must stop if a gateway holds the evidence (MG1-016)."""
    instance.require_owner("recover the evidence")
    with (
        _own_launcher(instance, evidence_mutex(instance)) as connection,
        contextlib.closing(Line(connection)) as line,
    ):
        yield line


@contextlib.contextmanager
def _own_launcher(
    instance: Instance, turn: contextlib.AbstractContextManager[Any]
) -> Iterator[socket.socket]:
    with turn:
        connection, pid = serve_one_operator(instance)
        try:
            yield connection
        finally:
            connection.close()
            os.waitpid(pid, 0)
