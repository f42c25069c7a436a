"""The official SDK's HTTP server, over TLS on loopback.

For a benchmark, in a process of its own:

    with remote_echo("modern") as echo:
        deployment.declare(echo.claim)  # the server `remote`, with the tool `echo(text)`
"""

import contextlib
import json
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace

import uvicorn
from mcp.server.mcpserver import MCPServer
from starlette.responses import PlainTextResponse

from harness.client import eventually
from harness.tls import Authority


def remote(url, ca_file, name="remote", more='grant = "allow"'):
    """The claim's table for a remote server. `more` is further TOML."""
    return f'[servers.{name}]\nurl = "{url}"\nca_file = "{ca_file}"\n{more}\n'


def echo_server(**options):
    server = MCPServer("echo", version="1", log_level=None, **options)

    @server.tool(structured_output=False)
    async def echo(text: str) -> str:
        return text

    return server


def only_legacy(app):
    """The SDK speaks both eras. This turns the newer away, as its earlier releases do."""

    async def guarded(scope, receive, send):
        is_modern = (b"mcp-protocol-version", b"2026-07-28") in scope.get("headers", ())
        await (PlainTextResponse("No session", 400) if is_modern else app)(scope, receive, send)

    return guarded


class Site:
    """Serves an ASGI application from a thread. Its `origin` is known before `serve`."""

    def __init__(self, certificate):
        self._certificate, self._socket = certificate, socket.create_server(("127.0.0.1", 0))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.origin = f"https://127.0.0.1:{self._socket.getsockname()[1]}"
        self.url = f"{self.origin}/mcp"

    def serve(self, app):
        quiet = {"log_config": None, "access_log": False, "timeout_graceful_shutdown": 0}
        self._server = uvicorn.Server(uvicorn.Config(app, ssl_certfile=self._certificate, **quiet))
        self._thread = threading.Thread(target=self._server.run, args=([self._socket],))
        self._thread.daemon = True
        self._thread.start()
        eventually(lambda: self._server.started)
        return self

    def drop_connections(self):
        for connection in list(self._server.server_state.connections):
            connection.loop.call_soon_threadsafe(connection.transport.abort)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.should_exit = True
        self._thread.join(30)


@contextlib.contextmanager
def remote_echo(era="modern", json_response=False):
    """Gives its `url`, `ca_file` and `claim`."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        authority = Authority(folder)
        settings = json.dumps([str(authority.issue()), era, json_response])
        with subprocess.Popen(
            [sys.executable, "-m", __name__, settings],
            cwd=Path(__file__).parents[1],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process:
            url, ca_file = process.stdout.readline().strip(), authority.ca_file
            yield SimpleNamespace(url=url, ca_file=ca_file, claim=remote(url, ca_file))


def _serve_until_input_ends(certificate, era, json_response):
    app = echo_server().streamable_http_app(json_response=json_response)
    with Site(certificate).serve(only_legacy(app) if era == "legacy" else app) as site:
        print(site.url, flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    _serve_until_input_ends(*json.loads(sys.argv[1]))
