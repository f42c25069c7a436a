"""`serve-decisions`: the decision point behind an HTTPS server, as the gateway's account."""

import logging
import os
import resource
import signal
import socket
import ssl
from collections.abc import Awaitable, Callable
from pathlib import Path

import anyio
import orjson

from ecl_sidecar.clock import Clock
from ecl_sidecar.decision.policy import Policies
from ecl_sidecar.decision_service.service import Caller, Service
from ecl_sidecar.ecl.canonical import Json
from ecl_sidecar.ecl.findings import Invalid
from ecl_sidecar.errors import Problem
from ecl_sidecar.instance import Instance
from ecl_sidecar.spawner.monitor import fork_worker
from ecl_sidecar.text import brief

log = logging.getLogger(__name__)

PATH = "/decide"
_BODY_SECONDS = 20
_BYTES_IN_FLIGHT = 128 << 20
_OWN_FILES = 64

Receive = Callable[[], Awaitable[Json]]
Send = Callable[[Json], Awaitable[None]]


class _Refused(Exception):
    """An unsigned answer, with the status that DHB1-006 gives its cause."""

    def __init__(self, status: int, error: str, detail: str = "") -> None:
        self.status = status
        self.body = {"error": error} | ({"detail": detail} if detail else {})


class Endpoint:
    """The ASGI application: HTTP's checks before `Service` decides."""

    def __init__(self, instance: Instance, clock: Clock, is_full: Callable[[], bool]) -> None:
        self._policies, self._service = Policies(instance, clock), Service(instance, clock)
        self._in_flight, self._is_full = 0, is_full

    async def __call__(self, scope: Json, receive: Receive, send: Send) -> None:
        headers = [(b"content-type", b"application/json")]
        try:
            status, body = 200, await self._answer(scope, receive)
        except _Refused as refused:
            status, body = refused.status, refused.body
            log.warning("%d: %s", status, brief(" ".join(body.values()), 300))
        except Problem as problem:
            status, body = 500, {"error": "internal", "detail": "The service's log says why."}
            log.error("%s", problem)
        data = orjson.dumps(body)
        headers.append((b"content-length", b"%d" % len(data)))
        if status == 401:
            headers.append((b"www-authenticate", b"Bearer"))
        if status != 200 or self._is_full():  # the body may be unread, or others may be waiting
            headers.append((b"connection", b"close"))
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": data})

    async def _answer(self, scope: Json, receive: Receive) -> Json:
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        caller = self._service.authenticate(token) if scheme.lower() == b"bearer" else None
        if caller is None:
            raise _Refused(401, "unauthenticated", "No desktop is enrolled with that credential.")
        if b"transfer-encoding" in headers or b"content-length" not in headers:
            raise _Refused(411, "length-required")
        size = int(headers[b"content-length"])
        if size > self._policies.current().limits.decision_bytes:
            raise _Refused(413, "too-large", "The request is over the limit `decision_bytes`.")
        kind = headers.get(b"content-type", b"").partition(b";")[0].strip().lower()
        if (scope["method"], scope["path"], kind) != ("POST", PATH, b"application/json"):
            raise _Refused(400, "invalid", f"Send application/json by POST to {PATH}.")
        if self._in_flight + size > _BYTES_IN_FLIGHT:
            raise _Refused(503, "retry")
        self._in_flight += size
        try:
            return await self._decide(caller, await _body(receive))
        finally:
            self._in_flight -= size

    async def _decide(self, caller: Caller, body: bytes) -> Json:
        policy = self._policies.current()
        if policy.problem:
            raise policy.problem
        try:
            request, response = await self._service.decide(caller, body, policy)
        except Invalid as invalid:
            version = caller.enrolled.trust_policy.version
            enrolled = f"{caller.name} is enrolled with version {version} of its trust policy."
            raise _Refused(400, invalid.id, f"{invalid.detail[:300]} {enrolled}") from None
        outcome, why = response.payload.outcome, response.payload.reasons[0].detail or ""
        asked = f"{request.id} {request.payload.action.operation}"
        log.info("%s %s: %s, because %s", caller.name, brief(asked, 300), outcome, brief(why, 300))
        return response.envelope()


async def _body(receive: Receive) -> bytes:
    pieces = []
    with anyio.move_on_after(_BODY_SECONDS):
        while (message := await receive())["type"] == "http.request":
            pieces.append(message["body"])
            if not message.get("more_body"):
                return b"".join(pieces)
    raise _Refused(400, "invalid", "The body did not arrive in time.")


def serve_decisions(
    instance: Instance, host: str, port: int, certificate: Path, key: Path | None, connections: int
) -> int:
    """Root only opens the port and reads the TLS key. Returns when the service has ended."""
    instance.require_owner("serve decisions")
    context = _context(certificate, key)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    if connections > (room := most_files - _OWN_FILES):
        raise Problem(
            f"This process may open {most_files} files, too few for {connections} connections.",
            f"Raise that limit, or give --max-connections {room}.",
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=1024)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def load() -> Callable[[], int]:
        import uvicorn

        from ecl_sidecar.decision_service.http_limits import ConnectionLimit, LimitedProtocol

        limit = ConnectionLimit(connections)

        async def serve(server: uvicorn.Server) -> None:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(limit.accept, server, listener, context)
                await server.serve(sockets=[])
                tasks.cancel_scope.cancel()

        def work() -> int:
            logging.basicConfig(level=logging.INFO, format="%(message)s")
            config = uvicorn.Config(
                Endpoint(instance, Clock(), limit.is_full),
                interface="asgi3",
                http=LimitedProtocol,
                ws="none",
                lifespan="off",
                log_config=None,
                log_level="warning",
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=75,  # so that a busy desktop needs few handshakes
                timeout_graceful_shutdown=2,
            )
            config.load()
            where = f"[{host}]" if ":" in host else host
            log.info("Deciding at https://%s:%d%s", where, listener.getsockname()[1], PATH)
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # uvicorn raises it again as it ends
            anyio.run(serve, uvicorn.Server(config), backend_options={"use_uvloop": True})
            return 0

        return work

    with listener:
        worker = fork_worker(instance, load)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: os.kill(worker, signal.SIGTERM))
    return min(abs(os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])), 1)


def _context(certificate: Path, key: Path | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    try:
        context.load_cert_chain(certificate, key, password="")
    except ssl.SSLError:
        raise Problem(
            f"{certificate} and {key or 'the key in it'} are not a certificate and its key.",
            "Give both in PEM format, the key without a passphrase.",
        ) from None
    return context
