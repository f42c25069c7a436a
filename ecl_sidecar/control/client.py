"""The commands' client of the operator's API. If no launcher runs, it starts one for itself."""

import contextlib
import os
import socket
from collections.abc import Iterator
from typing import Any

import msgspec

from ecl_sidecar.control import messages as api
from ecl_sidecar.errors import Problem
from ecl_sidecar.evidence.checkpoint import HaltFile
from ecl_sidecar.evidence.queries import FIRST, PAGE_ROWS, Damage, Ends, Filter, Stored
from ecl_sidecar.evidence.summary import LogRow
from ecl_sidecar.instance import Instance
from ecl_sidecar.paths import CHECKPOINT_FOLDER, OPERATOR_SOCKET, SocketAddress, invoking_user
from ecl_sidecar.spawner.main import evidence_mutex, prepare_folders, serve_one_operator

_HALT_SECONDS = 2


class Stopped(Problem):
    """The launcher ended while a request waited."""


class Client:
    """One connection to the launcher."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._replies = connection.makefile("rb", 1 << 18)

    def request(self, request: api.OperatorRequest[api.Reply]) -> api.Reply:
        """Raises the `Problem` that the launcher replies with."""
        try:
            tag, *arguments = msgspec.to_builtins(request)
            line = msgspec.json.encode(api.RequestLine(tag, arguments, invoking_user()))
            self._connection.sendall(line + b"\n")
            reply = msgspec.json.decode(self._replies.readline(), type=api.ReplyLine)
        except TimeoutError:
            raise Stopped("The gateway does not answer.", "Restart it if that lasts.") from None
        except (OSError, msgspec.DecodeError):
            raise Stopped("The gateway stopped before it answered.", "Try again.") from None
        except UnicodeEncodeError:
            raise Problem("An argument is not UTF-8 text.", "Type it again.") from None
        if reply.cause:
            raise Problem(reply.cause, reply.fix)
        try:
            value: api.Reply = msgspec.json.decode(reply.value, type=request.reply_type())
        except msgspec.ValidationError:
            raise api.other_release() from None
        return value

    def entries(self, ends: Ends) -> Iterator[Stored]:
        """The archive in the order of its chain, up to where it ended then."""
        after = FIRST
        while after < ends.last and (page := self.request(api.GetPage(after))):
            yield from (each for each in page if each.position <= ends.last)
            after = page[-1].position

    def summaries(self, wanted: Filter) -> list[LogRow]:
        """Oldest first. They are asked for in pages, so that the launcher stays small."""
        pages: list[list[LogRow]] = []
        while wanted.last > 0:
            one_page = msgspec.structs.replace(wanted, last=min(wanted.last, PAGE_ROWS))
            pages.append(page := self.request(api.ListLog(one_page)))
            if len(page) < PAGE_ROWS:
                break
            left = wanted.last - PAGE_ROWS
            wanted = msgspec.structs.replace(wanted, last=left, before=page[0].position)
        return [row for page in reversed(pages) for row in page]

    def damage(self) -> Damage:
        """A launcher of 0.1.0 that still runs after an upgrade cannot look for any."""
        try:
            return self.request(api.CheckArchive())
        except Problem as problem:
            if problem.cause == api.other_release().cause:
                return Damage()
            raise

    def close(self) -> None:
        self._replies.close()
        self._connection.close()


def _connect(instance: Instance, seconds: float | None = None) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(seconds)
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
def open_client(instance: Instance) -> Iterator[Client]:
    """A client of the running launcher, or of a private one, which `serve` would wait for."""
    with contextlib.ExitStack() as stack:
        if (connection := _connect(instance)) is None:
            instance.require_owner("use the evidence while the gateway is stopped")
            with contextlib.ExitStack() as mutex:
                mutex.enter_context(evidence_mutex(instance))
                if (connection := _connect(instance)) is None:
                    connection = stack.enter_context(_own_launcher(instance, mutex.pop_all()))
        yield stack.enter_context(contextlib.closing(Client(connection)))


def halt_calls(instance: Instance, reason: str) -> str | None:
    """Halts without waiting long for a launcher. Returns why the chain does not yet record it."""
    try:
        with contextlib.ExitStack() as stack:
            if (connection := _connect(instance, _HALT_SECONDS)) is None:
                instance.require_owner("use the evidence while the gateway is stopped")
                mutex = evidence_mutex(instance, wait=False)
                connection = stack.enter_context(_own_launcher(instance, mutex))
            client = stack.enter_context(contextlib.closing(Client(connection)))
            client.request(api.HaltCalls(reason))
            return None
    except BlockingIOError:
        problem = Problem("Another command is using the evidence.")
    except Problem as error:
        problem = error
    try:
        prepare_folders(instance)
        HaltFile(instance.state / CHECKPOINT_FOLDER).leave(invoking_user(), reason)
    except OSError:
        raise problem from None
    return problem.cause


def record_change(instance: Instance) -> str | None:
    """Has a launcher take up the lock and trust policy, and enter them in the chain.

    Returns why it could not. That must not stop a revocation or a removal, and the launcher enters
    whatever is in force as soon as it can.
    """
    try:
        with open_client(instance) as client:
            cause = client.request(api.GetStatus()).archive_problem
    except Problem as problem:
        return problem.cause
    return cause and f"The archive cannot be written: {cause}."


@contextlib.contextmanager
def client_if_running(instance: Instance) -> Iterator[Client | None]:
    if (connection := _connect(instance)) is None:
        yield None
    else:
        with contextlib.closing(Client(connection)) as client:
            yield client


@contextlib.contextmanager
def exclusive_client(instance: Instance) -> Iterator[Client]:
    """For `recover`, which must stop if a gateway holds the evidence (MG1-016)."""
    instance.require_owner("recover the evidence")
    with (
        _own_launcher(instance, evidence_mutex(instance)) as connection,
        contextlib.closing(Client(connection)) as client,
    ):
        yield client


@contextlib.contextmanager
def _own_launcher(
    instance: Instance, mutex: contextlib.AbstractContextManager[Any]
) -> Iterator[socket.socket]:
    with mutex:
        connection, pid = serve_one_operator(instance)
        try:
            yield connection
        finally:
            connection.close()
            os.waitpid(pid, 0)
