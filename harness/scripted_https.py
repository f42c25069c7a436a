"""An HTTPS server on loopback whose every answer the test writes."""

import contextlib
import http.server
import json
import socket
import threading


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.seen.append((self.command, self.path, self.headers, self.body))
        self.server.script(self)

    do_GET = do_POST = do_DELETE = serve

    def answer(self, status, body=b"", **headers):
        if not isinstance(body, bytes):
            body, headers = (
                json.dumps(body).encode(),
                {"content_type": "application/json"} | headers,
            )
        self.send_response(status)
        for name, value in (headers | {"content_length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)

    def raw(self, data):
        """Writes these bytes, and closes the connection afterwards."""
        self.wfile.write(data)
        self.close_connection = True

    def log_message(self, *_):
        pass


class Scripted(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, context, script=None, host="127.0.0.1"):
        super().__init__((host, 0), Handler)
        self.context, self.script, self.seen, self.connections = context, script, [], []
        self.accepted = 0
        self.origin = f"https://{host}:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def finish_request(self, request, address):
        self.accepted += 1
        with (
            contextlib.suppress(OSError),
            self.context.wrap_socket(request, server_side=True) as connection,
        ):
            self.connections.append(connection)
            Handler(connection, address, self)

    def drop_connections(self):
        for connection in self.connections:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)

    def __exit__(self, *_):
        self.shutdown()
        self.drop_connections()
        self.server_close()
